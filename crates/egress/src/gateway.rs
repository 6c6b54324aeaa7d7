//! What every actor's exit shares.

use std::io;
use std::net::SocketAddr;
use std::rc::Rc;
use std::sync::Arc;

use hibernal_api::egress::Authority;
use hibernal_api::node::ActorId;
use hibernal_proxy::{Http2Limits, Pools, Thread, Threads};
use ipnet::IpNet;
use rustls::pki_types::CertificateDer;
use tokio::sync::SetOnce;

use crate::addresses::Addresses;
use crate::origins::Origins;
use crate::tls::Tls;

/// Small, since they take the server's memory and not the actor's.
const HTTP2: Http2Limits = Http2Limits { streams: 128, windows: 1 };

pub struct Config {
    /// The ranges that are open although they are not public.
    pub allow_private: Vec<IpNet>,
    /// Closed on every address of this machine.
    pub control_ports: Vec<u16>,
    /// Trusted for origins, beside the host's roots.
    pub more_roots: Vec<CertificateDer<'static>>,
}

pub struct Egress {
    /// For listening, DNS and relaying, which are light: fewer threads do more for each wake-up.
    pub(crate) relays: Arc<Threads<()>>,
    /// For HTTP and TLS.
    pub(crate) proxies: Arc<Threads<Worker>>,
    pub(crate) addresses: Addresses,
    pub(crate) tls: Tls,
    authority: SetOnce<Arc<dyn Authority>>,
}

pub(crate) struct Worker {
    pub thread: Thread,
    pub pools: Rc<Pools<Origins>>,
}

impl Egress {
    pub fn start(config: Config) -> anyhow::Result<Arc<Self>> {
        Ok(Arc::new(Self {
            tls: Tls::new(config.more_roots)?,
            addresses: Addresses::new(config.allow_private, config.control_ports),
            authority: SetOnce::new(),
            relays: Threads::start("relay", hibernal_api::cores().div_ceil(2), HTTP2, drop)?,
            proxies: Threads::start("egress", hibernal_api::cores(), HTTP2, |thread| Worker {
                thread,
                pools: Rc::default(),
            })?,
        }))
    }

    /// Until this, the connections of adopted actors wait.
    pub fn obey(&self, authority: Arc<dyn Authority>) -> io::Result<()> {
        self.authority.set(authority).map_err(|_| io::ErrorKind::AlreadyExists.into())
    }

    /// Closes these, which are a cluster's control plane, in place of the last.
    pub fn shun(&self, replicas: Vec<SocketAddr>) {
        *self.addresses.shunned.write() = replicas;
    }

    /// The roots that it trusts for origins, each as PEM.
    pub fn roots(&self) -> &[String] {
        &self.tls.roots
    }

    pub(crate) fn expect(&self, actor: &ActorId) {
        self.authority.get().inspect(|authority| authority.expect(actor));
    }

    pub(crate) async fn authority(&self) -> &dyn Authority {
        &**self.authority.wait().await
    }
}
