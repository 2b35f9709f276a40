//! `nfs://` URLs: where a file is, and how to reach it.

use std::ffi::OsString;
use std::fmt;
use std::os::unix::ffi::{OsStrExt, OsStringExt};
use std::path::PathBuf;
use std::str::FromStr;
use std::time::Duration;

use percent_encoding::{AsciiSet, CONTROLS, percent_decode_str, percent_encode};

use crate::{Error, Result};

pub(crate) const MAX_CONNECTIONS: usize = 64;
const MAX_TIMEOUT: Duration = Duration::from_secs(365 * 24 * 3600);

/// What a URL parser would trim or drop, though a file name may hold it.
const BLANKS: &AsciiSet = &CONTROLS.add(b' ');
const RESERVED: &AsciiSet = &BLANKS.add(b'%').add(b'?').add(b'#');
const RESERVED_IN_OPTIONS: &AsciiSet = &RESERVED.add(b'&').add(b'+');

/// A version of NFS.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
#[non_exhaustive]
pub enum Version {
    /// `3`
    V3,
    /// `4.1`
    V4_1,
    /// `4.2`
    V4_2,
}

/// What carries the calls.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Transport {
    /// `tcp`
    Tcp,
    /// `rdma`
    Rdma,
}

/// How calls prove their user.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Security {
    /// `sys`: they only name one.
    Sys,
    /// `krb5`: with the user's Kerberos ticket.
    Krb5,
    /// `krb5i`: their contents are signed too.
    Krb5i,
    /// `krb5p`: their contents are encrypted.
    Krb5p,
}

/// What protects the connections.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum TransportSecurity {
    /// `none`
    None,
    /// `tls`
    Tls,
    /// `mtls`: the client shows a certificate too.
    MutualTls,
}

macro_rules! spellings {
    ($kind:ty, $choices:literal, $($variant:ident = $word:literal),*) => {
        impl fmt::Display for $kind {
            fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
                formatter.pad(match self { $(Self::$variant => $word),* })
            }
        }

        impl FromStr for $kind {
            type Err = Error;

            fn from_str(text: &str) -> Result<Self> {
                match text.to_ascii_lowercase().as_str() {
                    $($word => Ok(Self::$variant),)*
                    _ => Err(Error::invalid($choices)),
                }
            }
        }
    };
}
spellings!(Version, "the versions are 3, 4.1 and 4.2", V3 = "3", V4_1 = "4.1", V4_2 = "4.2");
spellings!(Transport, "the transports are tcp and rdma", Tcp = "tcp", Rdma = "rdma");
spellings!(
    Security,
    "the flavours are sys, krb5, krb5i and krb5p",
    Sys = "sys",
    Krb5 = "krb5",
    Krb5i = "krb5i",
    Krb5p = "krb5p"
);
spellings!(
    TransportSecurity,
    "the choices are none, tls and mtls",
    None = "none",
    Tls = "tls",
    MutualTls = "mtls"
);

/// `nfs://HOST[:PORT]/PATH[?OPTION=VALUE&...]`. Each option sets the field of its name.
///
/// A `%`, `?` or `#` in the path is written `%25`, `%3F` or `%23`.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Url {
    /// A name or an address, without brackets.
    pub host: String,
    /// The TCP port, 2049 by default. With `proto=rdma` and no `rdma_port`, the RDMA port instead.
    pub port: Option<u16>,
    /// The path on the server.
    pub path: PathBuf,
    /// By default, the newest that the server has.
    pub version: Option<Version>,
    /// The option `proto`. By default RDMA if it connects, and otherwise TCP. A URL with a `port`
    /// and no `rdma_port` defaults to TCP, as the usual RDMA port may belong to another server.
    pub transport: Option<Transport>,
    /// How many connections to make in all, up to 64. There is at least one to each address.
    pub nconnect: Option<usize>,
    /// The most bytes in one READ or WRITE. By default the server's limit, up to 1 MiB.
    pub io_size: Option<usize>,
    /// The option `rail`, once for each further address of the same server.
    pub rails: Vec<String>,
    /// The RDMA port, 20049 by default.
    pub rdma_port: Option<u16>,
    /// The TCP port of NFSv3's MOUNT. By default the NFS port is tried, and then rpcbind is asked.
    pub mount_port: Option<u16>,
    /// How long to wait for a server that has gone silent, in seconds in a URL. 60 by default.
    pub timeout: Option<Duration>,
    /// How many written bytes the client may keep until they are committed. 128 MiB by default.
    pub uncommitted: Option<usize>,
    /// The user to act as. By default this process's.
    pub uid: Option<u32>,
    /// The group to act as. By default this process's, with its supplementary groups.
    pub gid: Option<u32>,
    /// The traffic class of RDMA connections, which picks RoCE's lossless queue.
    pub traffic_class: Option<u8>,
    /// Whether to follow the server's pNFS layouts, which is the default: `true` or `false`.
    pub pnfs: Option<bool>,
    /// Over RDMA, lets the server reach the client's buffers outside of calls too, which spares each
    /// call a memory window or a registration. By default false.
    pub trust_server: Option<bool>,
    /// The option `sec`. With Kerberos, the ticket decides the user. `sys` by default.
    pub security: Option<Security>,
    /// The option `xprtsec`. TLS runs over TCP only, and the server's certificate must name `host`.
    pub transport_security: Option<TransportSecurity>,
    /// A PEM file of the authorities to trust. By default the system's.
    pub tls_ca: Option<PathBuf>,
    /// A PEM file with the client's certificate, for `mtls`.
    pub tls_certificate: Option<PathBuf>,
    /// A PEM file with its private key.
    pub tls_key: Option<PathBuf>,
}

impl Url {
    /// A URL with every option at its default.
    pub fn new(host: impl Into<String>, path: impl Into<PathBuf>) -> Self {
        Self { host: host.into(), path: path.into(), ..Self::default() }
    }

    pub(crate) fn uses_tls(&self) -> bool {
        self.transport_security.is_some_and(|security| security != TransportSecurity::None)
    }

    /// Fields are public, so this runs again when connecting.
    pub(crate) fn check(&self) -> Result<()> {
        let is_mutual = self.transport_security == Some(TransportSecurity::MutualTls);
        let problem = if self.host.is_empty() {
            "the URL names no host"
        } else if self.nconnect.is_some_and(|count| !(1..=MAX_CONNECTIONS).contains(&count)) {
            "nconnect must be from 1 to 64"
        } else if self.rails.len() >= MAX_CONNECTIONS {
            "at most 63 rails can be added"
        } else if self.io_size == Some(0) {
            "io_size must be at least 1"
        } else if self.timeout.is_some_and(|timeout| timeout.is_zero() || timeout > MAX_TIMEOUT) {
            "timeout must be more than zero and at most a year"
        } else if self.uses_tls() && self.transport == Some(Transport::Rdma) {
            "TLS does not run over RDMA; sec=krb5p does"
        } else if self.tls_ca.is_some() && !self.uses_tls() {
            "tls_ca needs xprtsec=tls or xprtsec=mtls"
        } else if [&self.tls_certificate, &self.tls_key].iter().any(|it| it.is_some() != is_mutual)
        {
            "xprtsec=mtls, tls_certificate and tls_key go together"
        } else {
            return Ok(());
        };
        Err(Error::invalid(problem))
    }

    fn set(&mut self, option: &str, value: &str) -> std::result::Result<(), String> {
        fn parse<T: FromStr<Err: ToString>>(value: &str) -> std::result::Result<T, String> {
            value.parse().map_err(|error: T::Err| error.to_string())
        }
        match option {
            "version" => self.version = Some(parse(value)?),
            "proto" => self.transport = Some(parse(value)?),
            "nconnect" => self.nconnect = Some(parse(value)?),
            "io_size" => self.io_size = Some(parse(value)?),
            "rail" => self.rails.push(without_brackets(value)),
            "rdma_port" => self.rdma_port = Some(parse(value)?),
            "mount_port" => self.mount_port = Some(parse(value)?),
            "timeout" => {
                let timeout = Duration::try_from_secs_f64(parse(value)?);
                self.timeout = Some(timeout.map_err(|error| error.to_string())?);
            }
            "uncommitted" => self.uncommitted = Some(parse(value)?),
            "uid" => self.uid = Some(parse(value)?),
            "gid" => self.gid = Some(parse(value)?),
            "pnfs" => self.pnfs = Some(parse(value)?),
            "traffic_class" => self.traffic_class = Some(parse(value)?),
            "trust_server" => self.trust_server = Some(parse(value)?),
            "sec" => self.security = Some(parse(value)?),
            "xprtsec" => self.transport_security = Some(parse(value)?),
            "tls_ca" => self.tls_ca = Some(value.into()),
            "tls_certificate" => self.tls_certificate = Some(value.into()),
            "tls_key" => self.tls_key = Some(value.into()),
            _ => {
                return Err("no such option; there are version, proto, nconnect, io_size, rail, \
                    rdma_port, mount_port, timeout, uncommitted, pnfs, uid, gid, traffic_class, \
                    trust_server, sec, xprtsec, tls_ca, tls_certificate and tls_key, \
                    and a ? in a name is written %3F"
                    .into());
            }
        }
        Ok(())
    }

    fn options(&self) -> impl Iterator<Item = (&str, String)> {
        fn text(value: Option<impl ToString>) -> Option<String> {
            value.map(|value| value.to_string())
        }
        let single = [
            ("version", text(self.version)),
            ("proto", text(self.transport)),
            ("nconnect", text(self.nconnect)),
            ("io_size", text(self.io_size)),
            ("rdma_port", text(self.rdma_port)),
            ("mount_port", text(self.mount_port)),
            ("timeout", text(self.timeout.map(|timeout| timeout.as_secs_f64()))),
            ("uncommitted", text(self.uncommitted)),
            ("uid", text(self.uid)),
            ("gid", text(self.gid)),
            ("pnfs", text(self.pnfs)),
            ("traffic_class", text(self.traffic_class)),
            ("trust_server", text(self.trust_server)),
            ("sec", text(self.security)),
            ("xprtsec", text(self.transport_security)),
            ("tls_ca", text(self.tls_ca.as_ref().map(|file| file.display()))),
            ("tls_certificate", text(self.tls_certificate.as_ref().map(|file| file.display()))),
            ("tls_key", text(self.tls_key.as_ref().map(|file| file.display()))),
        ];
        let rails = self.rails.iter().map(|rail| ("rail", rail.clone()));
        single.into_iter().filter_map(|(option, value)| Some((option, value?))).chain(rails)
    }
}

fn without_brackets(host: &str) -> String {
    host.trim_start_matches('[').trim_end_matches(']').into()
}

/// With `.` and `..` resolved by name (RFC 3986 section 5.2.4). The `url` crate misses those beside
/// a `%2F`, and takes a folder such as `c:` for a drive that `..` cannot leave.
fn path_of(url: &str) -> OsString {
    let encoded = url.split('?').next().and_then(|address| address.splitn(4, '/').nth(3));
    let path: Vec<u8> = percent_decode_str(encoded.unwrap_or_default()).collect();
    let (mut names, mut ends_in_dots) = (Vec::new(), false);
    for name in path.split(|&byte| byte == b'/') {
        ends_in_dots = matches!(name, b"." | b"..");
        if name == b".." {
            names.pop();
        } else if name != b"." {
            names.push(name);
        }
    }
    names.extend(ends_in_dots.then_some(&b""[..]));
    OsString::from_vec([b"/", &names.join(&b'/')[..]].concat())
}

impl FromStr for Url {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        let wrong = |problem: &dyn fmt::Display| {
            Error::invalid(format!("{problem}; a URL looks like nfs://HOST[:PORT]/PATH"))
        };
        let encoded = percent_encode(text.as_bytes(), BLANKS).to_string();
        let parsed = ::url::Url::parse(&encoded).map_err(|error| wrong(&error))?;
        if parsed.scheme() != "nfs" {
            return Err(wrong(&"it does not start with nfs://"));
        }
        if !parsed.username().is_empty() || parsed.password().is_some() {
            return Err(wrong(&"NFS has no user name or password"));
        }
        if parsed.fragment().is_some() {
            return Err(Error::invalid("a # in a name is written %23"));
        }
        let host = parsed.host_str().ok_or_else(|| wrong(&"it names no host"))?;
        let path = path_of(&encoded);
        let mut url = Self { port: parsed.port(), ..Self::new(without_brackets(host), path) };
        for (option, value) in parsed.query_pairs() {
            url.set(&option, &value).map_err(|problem| {
                let (option, value) = (option.escape_debug(), value.escape_debug());
                Error::invalid(format!("{option}={value}: {problem}"))
            })?;
        }
        url.check().map(|()| url)
    }
}

impl fmt::Display for Url {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        let (open, close) = if self.host.contains(':') { ("[", "]") } else { ("", "") };
        write!(formatter, "nfs://{open}{}{close}", self.host)?;
        if let Some(port) = self.port {
            write!(formatter, ":{port}")?;
        }
        let slash = if self.path.has_root() { "" } else { "/" };
        write!(formatter, "{slash}{}", percent_encode(self.path.as_os_str().as_bytes(), RESERVED))?;
        for (index, (option, value)) in self.options().enumerate() {
            let value = percent_encode(value.as_bytes(), RESERVED_IN_OPTIONS);
            write!(formatter, "{}{option}={value}", if index == 0 { '?' } else { '&' })?;
        }
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_option_is_read_and_written_back() {
        let text = "nfs://[::1]:3049/a%20b/%FF%3F?version=4.1&proto=rdma&nconnect=4&io_size=4096\
            &rdma_port=1&mount_port=2&timeout=1.5&uncommitted=9&uid=3&gid=4&traffic_class=5\
            &trust_server=true&rail=b%26%2B&rail=::2%2512";
        let url: Url = text.parse().unwrap();
        assert_eq!((url.host.as_str(), url.port), ("::1", Some(3049)));
        assert_eq!(url.path.as_os_str().as_bytes(), b"/a b/\xff?");
        assert_eq!((url.version, url.transport), (Some(Version::V4_1), Some(Transport::Rdma)));
        assert_eq!(url.timeout, Some(Duration::from_millis(1500)));
        assert_eq!(url.to_string(), text);
        let text = "nfs://host/?sec=krb5p&xprtsec=mtls&tls_ca=/a&tls_certificate=b%20&tls_key=c";
        assert_eq!(text.parse::<Url>().unwrap().to_string(), text);
    }

    #[test]
    fn names_arrive_as_they_were_typed() {
        for path in ["/", "/a b ", "/tab\there", "/100%.txt", "/größe/", "/back\\slash", "/a&b=c"]
        {
            let url: Url = format!("NFS://host{path}").parse().unwrap();
            assert_eq!(url.path.as_os_str(), path);
            assert_eq!(url.to_string().parse::<Url>().unwrap(), url);
        }
    }

    #[test]
    fn dots_mean_the_same_however_they_are_spelled() {
        for (typed, path) in [
            ("", "/"),
            ("?rail=a/b", "/"),
            ("/../..", "/"),
            ("/a/./b/../c?nconnect=2", "/a/c"),
            ("/a/b/..", "/a/"),
            ("/a/b/%2E%2e/c", "/a/c"),
            ("/a/.%2Fb%2f../c", "/a/c"),
            ("/a/c:/../b", "/a/b"),
            ("/a//.../..b", "/a//.../..b"),
        ] {
            let url: Url = format!("nfs://host{typed}").parse().unwrap();
            assert_eq!(url.path.as_os_str(), path, "{typed}");
            assert_eq!(url.to_string().parse::<Url>().unwrap().path.as_os_str(), path, "{typed}");
        }
    }

    #[test]
    fn a_wrong_url_names_its_fault() {
        for (text, fault) in [
            ("host:/export", "nfs://"),
            ("nfs:/export", "no host"),
            ("nfs:///export", "no host"),
            ("nfs://host:99999/", "port"),
            ("nfs://me@host/", "user name"),
            ("nfs://host/a#b", "%23"),
            ("nfs://host/?version=4.0", "3, 4.1 and 4.2"),
            ("nfs://host/?proto=udp", "tcp and rdma"),
            ("nfs://host/?nconnect=0", "1 to 64"),
            ("nfs://host/?timeout=-1", "timeout=-1"),
            ("nfs://host/?proto=rdma&xprtsec=tls", "not run over RDMA"),
            ("nfs://host/?tls_ca=ca.pem", "needs xprtsec"),
            ("nfs://host/?xprtsec=mtls&tls_key=key.pem", "go together"),
            ("nfs://host/?sec=krb6", "krb5i"),
            ("nfs://host/?vers=3", "no such option"),
        ] {
            let message = text.parse::<Url>().unwrap_err().to_string();
            assert!(message.contains(fault), "{text}: {message}");
        }
    }
}
