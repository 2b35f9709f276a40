//! The certificates and settings of RPC-with-TLS (RFC 9289), for both ends.

use std::fmt::Display;
use std::io;
use std::path::Path;
use std::sync::Arc;

use rustls::crypto::CryptoProvider;
use rustls::pki_types::pem::{self, PemObject};
use rustls::pki_types::{CertificateDer, PrivateKeyDer, ServerName};
use rustls::server::{NoServerSessionStorage, WebPkiClientVerifier};
use rustls::version::TLS13;
use rustls::{ClientConfig, ClientConnection, RootCertStore, ServerConfig, ServerConnection};
use wirefs_sys::sync::SharedMutex;

/// The ALPN name (§7.2). Linux may offer none, which is let pass.
const PROTOCOL: &[u8] = b"sunrpc";

#[allow(deprecated, reason = "it lacks post-quantum key exchange, but builds in seconds")]
fn provider() -> Arc<CryptoProvider> {
    rustls::crypto::ring::default_provider().into()
}

/// The PEM files by which one end proves who it is.
#[derive(Clone, Copy, Debug)]
pub struct Identity<'a> {
    /// Its own certificate first, and then any between that and the authority.
    pub certificate: &'a Path,
    pub key: &'a Path,
}

impl Identity<'_> {
    fn read(self) -> io::Result<(Vec<CertificateDer<'static>>, PrivateKeyDer<'static>)> {
        let chain = certificates_in(self.certificate)?;
        match PrivateKeyDer::from_pem_slice(&contents(self.key)?) {
            Ok(key) => Ok((chain, key)),
            Err(pem::Error::NoItemsFound) => {
                Err(unusable(self.key, "it holds no unencrypted private key in PEM"))
            }
            Err(error) => Err(unusable(self.key, error)),
        }
    }

    fn explain(self, error: rustls::Error) -> io::Error {
        let certificate = self.certificate.display();
        match error {
            rustls::Error::InconsistentKeys(_) => {
                unusable(self.key, format_args!("it is not the key of {certificate}"))
            }
            _ => unusable(self.key, format_args!("with {certificate}: {error}")),
        }
    }
}

fn unusable(file: &Path, cause: impl Display) -> io::Error {
    io::Error::new(io::ErrorKind::InvalidInput, format!("cannot use {}: {cause}", file.display()))
}

/// Without a byte-order mark, and without blanks at the ends of lines.
fn contents(file: &Path) -> io::Result<Vec<u8>> {
    let bytes = std::fs::read(file).map_err(|error| unusable(file, error))?;
    let text = bytes.strip_prefix("\u{feff}".as_bytes()).unwrap_or(&bytes);
    let lines = text.split(|byte| b"\r\n".contains(byte)).map(<[u8]>::trim_ascii);
    Ok(lines.collect::<Vec<_>>().join(&b'\n'))
}

fn certificates_in(file: &Path) -> io::Result<Vec<CertificateDer<'static>>> {
    match CertificateDer::pem_slice_iter(&contents(file)?).collect::<Result<Vec<_>, _>>() {
        Ok(none) if none.is_empty() => Err(unusable(file, "it holds no certificate in PEM")),
        found => found.map_err(|error| unusable(file, error)),
    }
}

fn authorities_in(file: &Path) -> io::Result<RootCertStore> {
    let mut authorities = RootCertStore::empty();
    for certificate in certificates_in(file)? {
        authorities.add(certificate).map_err(|error| unusable(file, error))?;
    }
    Ok(authorities)
}

/// What a server offers to clients that ask for TLS: at first nothing. Clones share it.
#[derive(Clone, Default)]
pub struct Acceptor(Arc<SharedMutex<Option<Arc<ServerConfig>>>>);

impl Acceptor {
    /// Reads the files, for the connections to come. After an error the earlier ones stay in force.
    /// Without `authorities`, no client is asked for a certificate.
    pub fn load(&self, identity: Identity<'_>, authorities: Option<&Path>) -> io::Result<()> {
        let provider = provider();
        let clients = match authorities {
            Some(file) => {
                let trusted = authorities_in(file)?.into();
                let verifier =
                    WebPkiClientVerifier::builder_with_provider(trusted, provider.clone());
                // With these hints, a client would withhold a certificate that ought to be refused.
                let verifier = verifier.clear_root_hint_subjects().allow_unauthenticated();
                verifier.build().map_err(|error| unusable(file, error))?
            }
            None => WebPkiClientVerifier::no_client_auth(),
        };
        let (chain, key) = identity.read()?;
        let mut config = ServerConfig::builder_with_provider(provider)
            .with_protocol_versions(&[&TLS13])
            .and_then(|it| it.with_client_cert_verifier(clients).with_single_cert(chain, key))
            .map_err(|error| identity.explain(error))?;
        config.alpn_protocols = vec![PROTOCOL.into()];
        // Linux resumes no session.
        (config.send_tls13_tickets, config.session_storage) =
            (0, Arc::new(NoServerSessionStorage {}));
        *self.0.lock() = Some(config.into());
        Ok(())
    }

    pub(crate) fn accept(&self) -> Option<io::Result<rustls::Connection>> {
        let config = self.0.lock().clone()?;
        Some(ServerConnection::new(config).map(Into::into).map_err(io::Error::other))
    }
}

/// What a client asks of a server.
#[derive(Clone)]
pub struct Connector {
    config: Arc<ClientConfig>,
    server: ServerName<'static>,
}

impl Connector {
    /// The server's certificate must name `host`, and come from `authorities` or else the system's.
    pub fn new(
        host: &str,
        authorities: Option<&Path>,
        identity: Option<Identity<'_>>,
    ) -> io::Result<Self> {
        let server = ServerName::try_from(host.to_owned()).map_err(|_| {
            io::Error::new(io::ErrorKind::InvalidInput, format!("no certificate can name {host:?}"))
        })?;
        let trusted = authorities.map(authorities_in).transpose()?.unwrap_or_else(|| {
            let mut system = RootCertStore::empty();
            system.add_parsable_certificates(rustls_native_certs::load_native_certs().certs);
            system
        });
        let builder = ClientConfig::builder_with_provider(provider())
            .with_protocol_versions(&[&TLS13])
            .map_err(io::Error::other)?
            .with_root_certificates(trusted);
        let mut config = match identity {
            Some(identity) => {
                let (chain, key) = identity.read()?;
                builder
                    .with_client_auth_cert(chain, key)
                    .map_err(|error| identity.explain(error))?
            }
            None => builder.with_no_client_auth(),
        };
        config.alpn_protocols = vec![PROTOCOL.into()];
        Ok(Self { config: config.into(), server })
    }

    pub(crate) fn connect(&self) -> io::Result<rustls::Connection> {
        let connection = ClientConnection::new(self.config.clone(), self.server.clone());
        connection.map(Into::into).map_err(io::Error::other)
    }
}
