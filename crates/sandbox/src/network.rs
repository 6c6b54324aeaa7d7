//! A sandbox's network: one veth pair between two namespaces of its own.
//!
//! gVisor owns the inner end. The outer end has no route anywhere, so nothing leaves, and the node
//! reaches the workload, and hears from it, by opening sockets there. Every sandbox has the same addresses.
//!
//! A microVM has a tap device in the outer namespace in place of the pair.

use std::fs::{self, File};
use std::io;
use std::net::{IpAddr, Ipv4Addr, TcpListener, UdpSocket};
use std::os::fd::{AsFd, AsRawFd, OwnedFd};
use std::os::unix::fs::MetadataExt;

use anyhow::{Context, Result};
use futures::TryStreamExt;
use hibernal_kernel::namespace::{ScratchThread, in_network};
use rtnetlink::packet_route::route::{RouteScope, RouteType};
use rtnetlink::{Handle, LinkUnspec, LinkVeth, RouteMessageBuilder};
use tokio::net::TcpSocket;

pub const ACTOR_ADDRESS: Ipv4Addr = Ipv4Addr::new(169, 254, 17, 2);
pub const GATEWAY_ADDRESS: Ipv4Addr = Ipv4Addr::new(169, 254, 17, 1);
pub(crate) const PREFIX_LENGTH: u8 = 30;
pub(crate) const OUTER_LINK: &str = "actor";
const LOOPBACK_INDEX: u32 = 1;
const DNS_PORT: u16 = 53;
const FIRST_MONITOR_USER: u32 = 0x7000_0000;

/// The outer namespace.
pub struct Network(File);

impl Network {
    pub(crate) fn new(outer: File) -> Self {
        Self(outer)
    }

    pub(crate) fn monitor_user(&self) -> io::Result<u32> {
        monitor_user(&self.0)
    }

    /// Runs `open` in the outer namespace; sockets that it makes stay there.
    pub fn enter<T>(&self, open: impl FnOnce() -> io::Result<T>) -> io::Result<T> {
        in_network(self.0.as_fd(), open)
    }

    /// A socket that can connect to [`ACTOR_ADDRESS`].
    pub fn socket(&self) -> io::Result<TcpSocket> {
        self.enter(TcpSocket::new_v4)
    }

    /// The resolver's two sockets, and what must stay open for its listener to get the workload's
    /// connections to every outside address too. Other UDP then vanishes.
    pub fn listen(&self) -> io::Result<(TcpListener, UdpSocket, Vec<OwnedFd>)> {
        let (tcp, dns, sink) = self.enter(|| {
            let resolver = (GATEWAY_ADDRESS, DNS_PORT);
            Ok((
                TcpListener::bind(resolver)?,
                UdpSocket::bind(resolver)?,
                UdpSocket::bind((Ipv4Addr::LOCALHOST, 0))?,
            ))
        })?;
        rustix::net::sockopt::set_socket_recv_buffer_size(&sink, 0)?;
        let spared = [(GATEWAY_ADDRESS, PREFIX_LENGTH), (Ipv4Addr::LOCALHOST, 8)];
        let steering = hibernal_kernel::steering::steer(self.0.as_fd(), tcp.as_fd(), sink.as_fd(), &spared)?;
        Ok((tcp, dns, vec![steering, sink.into()]))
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
        // Or every address would seem to answer a ping.
        fs::write("/proc/sys/net/ipv4/icmp_echo_ignore_all", "1")?;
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

pub(crate) async fn wire(inner: Side, outer: Side, is_for_machine: bool) -> Result<Network> {
    let route = RouteMessageBuilder::<Ipv4Addr>::new;
    if is_for_machine {
        let owner = monitor_user(&outer.namespace)?;
        in_network(outer.namespace.as_fd(), || hibernal_kernel::tap::create(OUTER_LINK, owner))
            .context("making a tap device")?;
    } else {
        // Made in the outer namespace, with the second name for the end that stays.
        let pair = LinkVeth::new("eth0", OUTER_LINK).setns_by_fd(inner.namespace.as_raw_fd()).build();
        outer.netlink.link().add(pair).execute().await.context("making a veth pair")?;
    }
    outer.bring_up(OUTER_LINK, GATEWAY_ADDRESS, ACTOR_ADDRESS).await?;
    if !is_for_machine {
        inner.bring_up("eth0", ACTOR_ADDRESS, GATEWAY_ADDRESS).await?;
        inner.netlink.route().add(route().gateway(GATEWAY_ADDRESS).build()).execute().await?;
    }
    // Every other address is the outer namespace itself, so the gateway can listen for all of them.
    let sink = route().output_interface(LOOPBACK_INDEX).kind(RouteType::Local).scope(RouteScope::Host);
    outer.netlink.route().add(sink.build()).execute().await?;
    Ok(Network(outer.namespace))
}

/// The owner of a microVM's tap device. No two namespaces on a host have the same number, so no two
/// monitors have the same user.
fn monitor_user(outer: &File) -> io::Result<u32> {
    Ok(FIRST_MONITOR_USER | (outer.metadata()?.ino() as u32 & 0x0fff_ffff))
}

pub(crate) fn actor_mac() -> String {
    Vec::from_iter(mac(ACTOR_ADDRESS).iter().map(|byte| format!("{byte:02x}"))).join(":")
}

fn mac(address: Ipv4Addr) -> Vec<u8> {
    [&[2, 0][..], &address.octets()].concat()
}

/// Whether this kernel lets the egress gateway take a sandbox's connections.
pub(crate) fn check_steering() -> io::Result<()> {
    hibernal_kernel::namespace::on_scratch_thread(|thread| {
        let (namespace, any) = (thread.new_network()?, (Ipv4Addr::UNSPECIFIED, 0));
        let (tcp, udp) = (TcpListener::bind(any)?, UdpSocket::bind(any)?);
        hibernal_kernel::steering::steer(namespace.as_fd(), tcp.as_fd(), udp.as_fd(), &[]).map(drop)
    })
}
