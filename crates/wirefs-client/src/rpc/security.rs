//! The TLS and Kerberos that a URL asks for.

use wirefs_proto::gss::Flavor;
use wirefs_transport::client::Connection;
use wirefs_transport::tls::{Connector, Identity};

use crate::{Error, Result, Security, Url};

/// It holds for every address that serves the URL's host.
#[derive(Clone)]
pub(crate) struct Protection {
    pub flavor: Flavor,
    pub(super) tls: Option<Connector>,
    host: String,
}

impl Protection {
    pub fn of(url: &Url) -> Result<Self> {
        let flavor = match url.security {
            None | Some(Security::Sys) => Flavor::Sys,
            Some(Security::Krb5) => Flavor::Krb5,
            Some(Security::Krb5i) => Flavor::Krb5i,
            Some(Security::Krb5p) => Flavor::Krb5p,
        };
        let files = url.tls_certificate.as_deref().zip(url.tls_key.as_deref());
        let identity = files.map(|(certificate, key)| Identity { certificate, key });
        let tls =
            url.uses_tls().then(|| Connector::new(&url.host, url.tls_ca.as_deref(), identity));
        let tls = tls.transpose().map_err(|error| Error::from_io(&error))?;
        Ok(Self { flavor, tls, host: url.host.clone() })
    }

    pub(super) async fn authenticate(&self, connection: &Connection) -> std::io::Result<()> {
        match self.flavor {
            Flavor::Sys => Ok(()),
            flavor => connection.authenticate(&self.host, flavor).await,
        }
    }
}
