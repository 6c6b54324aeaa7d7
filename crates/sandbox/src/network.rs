//! A sandbox's network: one veth pair between two namespaces of its own.
//!
//! gVisor owns the inner end. The outer end has no route anywhere, so nothing leaves, and the node
//! reaches the workload by opening sockets there. Every sandbox has the same addresses.

use std::fs::{self, File};
use std::io;
use std::net::{IpAddr, Ipv4Addr};
use std::os::fd::{AsFd, AsRawFd};

use anyhow::{Context, Result};
use futures::TryStreamExt;
use hibernal_kernel::namespace::{ScratchThread, in_network};
use rtnetlink::packet_route::route::{RouteScope, RouteType};
use rtnetlink::{Handle, LinkUnspec, LinkVeth, RouteMessageBuilder};
use tokio::net::TcpSocket;

pub const ACTOR_ADDRESS: Ipv4Addr = Ipv4Addr::new(169, 254, 17, 2);
pub const GATEWAY_ADDRESS: Ipv4Addr = Ipv4Addr::new(169, 254, 17, 1);
const PREFIX_LENGTH: u8 = 30;
const LOOPBACK_INDEX: u32 = 1;

/// The outer namespace.
pub struct Network(File);

impl Network {
    pub(crate) fn new(outer: File) -> Self {
        Self(outer)
    }

    /// Runs `open` in the outer namespace; sockets that it makes stay there.
    pub fn enter<T>(&self, open: impl FnOnce() -> io::Result<T>) -> io::Result<T> {
        in_network(self.0.as_fd(), open)
    }

    /// A socket that can connect to [`ACTOR_ADDRESS`].
    pub fn socket(&self) -> io::Result<TcpSocket> {
        self.enter(TcpSocket::new_v4)
    }
}

/// A fresh namespace and the means to configure it.
pub(crate) struct Side {
    pub(crate) namespace: File,
    netlink: Handle,
}

impl Side {
    /// Moves `thread` into the new namespace. It must have entered the Tokio runtime.
    pub(crate) fn create(thread: &ScratchThread) -> io::Result<Self> {
        let namespace = thread.new_network()?;
        // This setting belongs to the new namespace, and is missing on kernels without IPv6.
        let _ = fs::write("/proc/sys/net/ipv6/conf/all/disable_ipv6", "1");
        let (connection, netlink, _) = rtnetlink::new_connection()?;
        tokio::spawn(connection);
        Ok(Self { namespace, netlink })
    }

    /// Brings a link up with its address, and a fixed neighbour so that no wake waits for ARP.
    async fn bring_up(&self, link: &str, address: Ipv4Addr, neighbour: Ipv4Addr) -> Result<()> {
        let links = self.netlink.link();
        let found = links.get().match_name(link.to_owned()).execute().try_next().await?;
        let index = found.context("the new link is missing")?.header.index;
        links.set(LinkUnspec::new_with_index(LOOPBACK_INDEX).up().build()).execute().await?;
        links.set(LinkUnspec::new_with_index(index).address(mac(address)).up().build()).execute().await?;
        self.netlink.address().add(index, address.into(), PREFIX_LENGTH).execute().await?;
        let neighbours = self.netlink.neighbours();
        neighbours.add(index, IpAddr::V4(neighbour)).link_layer_address(&mac(neighbour)).execute().await?;
        Ok(())
    }
}

pub(crate) async fn wire(inner: Side, outer: Side) -> Result<Network> {
    // Made in the outer namespace, with the second name for the end that stays.
    let pair = LinkVeth::new("eth0", "actor").setns_by_fd(inner.namespace.as_raw_fd()).build();
    outer.netlink.link().add(pair).execute().await.context("making a veth pair")?;
    outer.bring_up("actor", GATEWAY_ADDRESS, ACTOR_ADDRESS).await?;
    inner.bring_up("eth0", ACTOR_ADDRESS, GATEWAY_ADDRESS).await?;

    let route = RouteMessageBuilder::<Ipv4Addr>::new;
    inner.netlink.route().add(route().gateway(GATEWAY_ADDRESS).build()).execute().await?;
    // Every other address is the outer namespace itself, where nothing listens: refusals are instant.
    let sink = route().output_interface(LOOPBACK_INDEX).kind(RouteType::Local).scope(RouteScope::Host);
    outer.netlink.route().add(sink.build()).execute().await?;
    Ok(Network(outer.namespace))
}

fn mac(address: Ipv4Addr) -> Vec<u8> {
    [&[2, 0][..], &address.octets()].concat()
}
