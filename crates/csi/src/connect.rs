//! Reaching a driver.

use std::time::Duration;

use anyhow::{Context, bail, ensure};
use rustls::RootCertStore;
use tonic::Code;
use tonic::transport::{Certificate, Channel, ClientTlsConfig, Endpoint, Identity};

use crate::Error;
use crate::catalog::Tls;

const TIMEOUT: Duration = Duration::from_secs(10);

/// For the drivers that speak TLS.
pub struct Trust {
    /// It is trusted beside the machine's roots.
    pub ca: Certificate,
    pub identity: Identity,
}

impl Trust {
    pub(crate) fn config(&self, tls: &Tls) -> ClientTlsConfig {
        let mut machine = RootCertStore::empty();
        machine.add_parsable_certificates(rustls_native_certs::load_native_certs().certs);
        let mut config = ClientTlsConfig::new()
            .trust_anchors(machine.roots)
            .ca_certificate(self.ca.clone())
            .timeout(TIMEOUT);
        if tls.use_pod_identity {
            config = config.identity(self.identity.clone());
        }
        if tls.server_name.is_empty() { config } else { config.domain_name(&tls.server_name) }
    }
}

pub(crate) fn endpoint(address: &str, is_tls: bool) -> anyhow::Result<Endpoint> {
    let url = match address.strip_prefix("tcp://").or_else(|| address.strip_prefix("dns:///")) {
        Some(host) => format!("{}://{host}", if is_tls { "https" } else { "http" }),
        None if address.starts_with("unix://") => {
            ensure!(!is_tls, "TLS is not used on {address:?}; turn it off");
            address.into()
        }
        None => bail!("write {address:?} as tcp://HOST:PORT, dns:///HOST:PORT or unix:///PATH"),
    };
    Endpoint::from_shared(url).with_context(|| format!("cannot use {address:?}"))
}

pub(crate) async fn channel(address: &str, tls: Option<ClientTlsConfig>) -> Result<Channel, Error> {
    let connect = async {
        let endpoint = endpoint(address, tls.is_some())?.connect_timeout(TIMEOUT);
        let endpoint = tls.into_iter().try_fold(endpoint, Endpoint::tls_config)?;
        anyhow::Ok(endpoint.connect().await?)
    };
    connect.await.map_err(|error| {
        Error::new(
            "cannot reach its driver",
            Code::Unavailable,
            &format!("{address}: {}", error.root_cause()),
        )
    })
}
