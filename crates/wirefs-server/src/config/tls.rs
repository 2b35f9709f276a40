//! The server's TLS certificates, and where the kernel server has them (tlshd.conf(5)).

use std::path::{Path, PathBuf};

use wirefs_transport::tls::{Acceptor, Identity};

use super::nfs_conf_file::{Surroundings, Values};
use super::problem::Problem;

/// PEM files.
#[derive(Clone, Debug)]
pub struct TlsFiles {
    /// The server's certificate, and any between that and its authority.
    pub certificate: PathBuf,
    /// Its private key.
    pub key: PathBuf,
    /// The authorities whose certificates clients may show. Without it there is no `mtls`.
    pub authorities: Option<PathBuf>,
}

impl TlsFiles {
    /// Those that tlshd has for the kernel server, if `file` names any.
    pub fn of_tlshd(file: &Path) -> Result<Option<Self>, Problem> {
        let mut values =
            Values::new(Surroundings { read: &|file| std::fs::read(file), variable: &|_| None });
        let Ok(()) = values.read(file, None) else { return Ok(None) };
        let mut path = |key| values.get("authenticate.server", key);
        let Some(((certificate, origin), (key, _))) =
            path("x509.certificate").zip(path("x509.private_key"))
        else {
            return Ok(None);
        };
        let authorities = path("x509.truststore").map(|(file, _)| file.into());
        let files = Self { certificate: certificate.into(), key: key.into(), authorities };
        match files.check() {
            Ok(()) => Ok(Some(files)),
            Err(error) => Err(origin.error(format_args!("TLS is not offered: {error}"))),
        }
    }

    /// Says why they cannot be used.
    pub fn check(&self) -> std::io::Result<()> {
        self.load_into(&Acceptor::default())
    }

    pub(crate) fn load_into(&self, acceptor: &Acceptor) -> std::io::Result<()> {
        let identity = Identity { certificate: &self.certificate, key: &self.key };
        acceptor.load(identity, self.authorities.as_deref())
    }
}
