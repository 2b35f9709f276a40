//! The options of one exports(5) entry.

use std::fmt;
use std::path::PathBuf;
use std::str::FromStr;

use super::text::escaped;

const NOBODY: u32 = 65534;

/// The options that may differ between security flavours.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Rights {
    pub writable: bool,
    pub secure: bool,
    pub root_squash: bool,
    pub all_squash: bool,
}

/// The value of `fsid=`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) enum Fsid {
    Number(u32),
    Uuid(u128),
}

/// Export options, in the words of exports(5).
///
/// The default, on which parsing builds, is that of a folder named on the command line:
/// `rw,sync,root_squash,secure`, or `insecure` when the process is not root.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Options {
    /// What the latest words say, for whichever flavours the latest `sec=` named.
    latest: Rights,
    /// What AUTH_SYS gets, once a `sec=` has named it.
    for_sys: Option<Rights>,
    sys_is_current: bool,
    /// A `sec=` word that names other flavours.
    other_flavours: Option<String>,
    /// A word that restricts access in a way that wirefs cannot, and what to do about it.
    unenforceable: Option<(String, &'static str)>,
    /// Set if the entry, or one that may come before it, could not be read.
    pub(super) is_in_doubt: bool,
    pub(crate) subtree_check: bool,
    pub(crate) exclusive: bool,
    pub(crate) delegates: bool,
    pub(crate) sync: bool,
    wdelay: bool,
    pub(crate) nohide: bool,
    pub(crate) crossmnt: bool,
    pub(crate) fsid: Option<Fsid>,
    /// An empty path stands for the export itself.
    pub(crate) mountpoint: Option<PathBuf>,
    pub(crate) anonuid: u32,
    pub(crate) anongid: u32,
}

impl Default for Options {
    fn default() -> Self {
        let mut options = Self::of_kernel();
        options.latest.writable = true;
        options.latest.secure = rustix::process::geteuid().is_root();
        options
    }
}

impl FromStr for Options {
    type Err = String;

    fn from_str(words: &str) -> Result<Self, String> {
        let mut options = Self::default();
        for warning in options.apply(words)? {
            tracing::warn!("{warning}");
        }
        options.refusal().map_or(Ok(options), Err)
    }
}

impl Options {
    /// The defaults in an exports file.
    pub(super) fn of_kernel() -> Self {
        Self {
            latest: Rights { writable: false, secure: true, root_squash: true, all_squash: false },
            for_sys: None,
            sys_is_current: false,
            other_flavours: None,
            unenforceable: None,
            is_in_doubt: false,
            subtree_check: false,
            exclusive: false,
            delegates: true,
            sync: true,
            wdelay: true,
            nohide: false,
            crossmnt: false,
            fsid: None,
            mountpoint: None,
            anonuid: NOBODY,
            anongid: NOBODY,
        }
    }

    pub(crate) fn rights(&self) -> Rights {
        self.for_sys.unwrap_or(self.latest)
    }

    pub(crate) fn is_root(&self) -> bool {
        self.fsid == Some(Fsid::Number(0))
    }

    /// Why an entry with these options must not be served.
    pub(crate) fn refusal(&self) -> Option<String> {
        if self.is_in_doubt {
            return Some("a mistake in the exports leaves its rights in doubt".into());
        }
        let (word, remedy) = match (&self.unenforceable, &self.other_flavours, self.for_sys) {
            (Some((word, remedy)), ..) => (word, *remedy),
            (None, Some(word), None) => (word, "it offers only sec=sys"),
            _ => return None,
        };
        Some(format!("wirefs cannot enforce {word:?}: {remedy}"))
    }

    /// Whether these options give a user no right that `other` denies.
    pub(crate) fn is_within(&self, other: &Self) -> bool {
        let (ours, theirs) = (self.rights(), other.rights());
        other.refusal().is_none()
            && ours.writable <= theirs.writable
            && ours.secure >= theirs.secure
            && ours.root_squash >= theirs.root_squash
            && ours.all_squash >= theirs.all_squash
            && (self.anonuid, self.anongid) == (other.anonuid, other.anongid)
    }

    /// Applies a comma-separated list, and returns warnings.
    pub(super) fn apply(&mut self, words: &str) -> Result<Vec<String>, String> {
        let mut warnings = Vec::new();
        self.sys_is_current = false;
        for word in words.split(',').map(str::trim).filter(|word| !word.is_empty()) {
            let (key, value) = word.split_once('=').map_or((word, None), |(k, v)| (k, Some(v)));
            if key.contains(|letter: char| letter.is_ascii_uppercase()) {
                warnings.push(format!("exportfs would reject {word:?}: it takes lower case only"));
            }
            let before = self.latest;
            let key = key.to_ascii_lowercase();
            let known = match value {
                None => self.apply_right(&key) || self.apply_flag(&key, &mut warnings),
                Some(value) => self.apply_value(&key, value, &mut warnings)?,
            };
            if !known {
                return Err(format!("unknown export option {word:?}; exports(5) lists them"));
            }
            if before != self.latest && self.for_sys.is_some() && !self.sys_is_current {
                warnings.push(format!("{word:?} has no effect: it must follow `sec=sys` directly"));
            }
        }
        Ok(warnings)
    }

    fn apply_right(&mut self, word: &str) -> bool {
        let set = |rights: &mut Rights| {
            match word {
                "rw" | "ro" => rights.writable = word == "rw",
                "secure" | "insecure" => rights.secure = word == "secure",
                "root_squash" | "no_root_squash" => rights.root_squash = word == "root_squash",
                "all_squash" | "no_all_squash" => rights.all_squash = word == "all_squash",
                _ => return false,
            }
            true
        };
        if let Some(rights) = self.for_sys.as_mut().filter(|_| self.sys_is_current) {
            set(rights);
        }
        set(&mut self.latest)
    }

    fn apply_flag(&mut self, word: &str, warnings: &mut Vec<String>) -> bool {
        match word {
            "sync" | "async" => self.sync = word == "sync",
            "wdelay" | "no_wdelay" => self.wdelay = word == "wdelay",
            "hide" | "nohide" => self.nohide = word == "nohide",
            "crossmnt" | "nocrossmnt" => self.crossmnt = word == "crossmnt",
            "mountpoint" | "mp" => self.mountpoint = Some(PathBuf::new()),
            "subtree_check" | "no_subtree_check" => self.subtree_check = word == "subtree_check",
            "exclusive" | "no_exclusive" => self.exclusive = word == "exclusive",
            "delegations" | "no_delegations" => self.delegates = word == "delegations",
            "security_label" | "nordirplus" => warnings.push(not_offered(word)),
            // These concern NLM and the ACL protocol, which wirefs does not speak.
            "auth_nlm" | "no_auth_nlm" | "secure_locks" | "insecure_locks" | "acl" | "no_acl" => {}
            // These choose the kernel's block layouts. A cluster always offers its own.
            "pnfs" | "no_pnfs" => {}
            _ => return false,
        }
        true
    }

    fn apply_value(
        &mut self,
        key: &str,
        value: &str,
        warnings: &mut Vec<String>,
    ) -> Result<bool, String> {
        let word = format!("{key}={value}");
        let invalid = |expected: &str| format!("bad option {word:?}: expected {expected}");
        match key {
            "anonuid" => self.anonuid = id(value).ok_or_else(|| invalid("a user number"))?,
            "anongid" => self.anongid = id(value).ok_or_else(|| invalid("a group number"))?,
            "fsid" => {
                self.fsid = Some(fsid(value).ok_or_else(|| invalid("root, a number or a UUID"))?);
            }
            "mountpoint" | "mp" => self.mountpoint = Some(value.into()),
            "sec" => {
                let is_sys = |flavour| matches!(flavour, "sys" | "unix");
                let is_other = |name| matches!(name, "krb5" | "krb5i" | "krb5p" | "none" | "null");
                if !value.split(':').all(|flavour| is_sys(flavour) || is_other(flavour)) {
                    return Err(invalid("sys, krb5, krb5i, krb5p or none, joined by colons"));
                }
                self.sys_is_current = value.split(':').any(is_sys);
                if self.sys_is_current {
                    self.for_sys.get_or_insert(self.latest);
                }
                if value.split(':').any(is_other) {
                    self.other_flavours = Some(word);
                }
                if self.for_sys.is_some() && self.other_flavours.is_some() {
                    warnings.push("of these security flavours, only sec=sys is offered".into());
                }
            }
            "xprtsec" if value.split(':').any(|mode| mode == "none") => {}
            "xprtsec" => self.cannot_enforce(&word, "it does not speak TLS"),
            "refer" => self.cannot_enforce(&word, "it makes no referrals"),
            "squash_uids" | "squash_gids" => self.cannot_enforce(&word, "use all_squash"),
            "replicas" | "reexport" => warnings.push(not_offered(key)),
            _ => return Ok(false),
        }
        Ok(true)
    }

    fn cannot_enforce(&mut self, word: &str, remedy: &'static str) {
        self.unenforceable = Some((word.to_owned(), remedy));
    }
}

fn not_offered(word: &str) -> String {
    format!("`{word}` is ignored: wirefs does not offer it")
}

/// Old files spell 4294967294 as -2. No process can take the id -1.
fn id(text: &str) -> Option<u32> {
    let id = text.parse().or_else(|_| text.parse().map(i32::cast_unsigned)).ok()?;
    (id != u32::MAX).then_some(id)
}

fn fsid(text: &str) -> Option<Fsid> {
    let number = match text.strip_prefix("0x") {
        _ if text.eq_ignore_ascii_case("root") => Ok(0),
        // `exportfs -s` prints a large number as negative.
        _ if text.starts_with('-') => text.parse().map(i32::cast_unsigned),
        Some(digits) => u32::from_str_radix(digits, 16),
        None => u32::from_str_radix(text, if text.starts_with('0') { 8 } else { 10 }),
    };
    let digits: String = text.chars().filter(char::is_ascii_hexdigit).collect();
    let uuid = u128::from_str_radix(&digits, 16).ok().filter(|_| digits.len() == 32);
    uuid.map(Fsid::Uuid).or(number.ok().map(Fsid::Number))
}

impl fmt::Display for Fsid {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Number(number) => write!(f, "{number}"),
            Self::Uuid(uuid) => write!(f, "{uuid:032x}"),
        }
    }
}

/// The words and the order of `exportfs -v`.
impl fmt::Display for Options {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let pick = |on: bool, yes: &'static str, no: &'static str| if on { yes } else { no };
        f.write_str(pick(self.sync, "sync", "async"))?;
        f.write_str(pick(self.wdelay, ",wdelay", ",no_wdelay"))?;
        f.write_str(pick(self.nohide, ",nohide", ",hide"))?;
        f.write_str(pick(self.crossmnt, ",crossmnt", ""))?;
        f.write_str(pick(self.subtree_check, "", ",no_subtree_check"))?;
        f.write_str(pick(self.exclusive, ",exclusive", ""))?;
        f.write_str(pick(self.delegates, "", ",no_delegations"))?;
        if let Some(fsid) = self.fsid {
            write!(f, ",fsid={fsid}")?;
        }
        if let Some(path) = &self.mountpoint {
            write!(
                f,
                ",mountpoint{}{}",
                pick(path.as_os_str().is_empty(), "", "="),
                escaped(path)
            )?;
        }
        for (key, id) in [("anonuid", self.anonuid), ("anongid", self.anongid)] {
            if id != NOBODY {
                write!(f, ",{key}={id}")?;
            }
        }
        let rights = self.rights();
        f.write_str(pick(rights.writable, ",sec=sys,rw", ",sec=sys,ro"))?;
        f.write_str(pick(rights.secure, ",secure", ",insecure"))?;
        f.write_str(pick(rights.root_squash, ",root_squash", ",no_root_squash"))?;
        f.write_str(pick(rights.all_squash, ",all_squash", ",no_all_squash"))
    }
}
