//! Finding a name's addresses, and dialling only those that actors may reach. The address that is
//! checked is the one that is dialled, so a name gains nothing by changing its answer.

use std::io;
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr, ToSocketAddrs, UdpSocket};
use std::sync::{Arc, LazyLock};
use std::time::Duration;

use hibernal_api::cached::{BRIEFLY, Cached, Epoch};
use hibernal_proxy::{Refusal, Socket};
use ipnet::IpNet;
use parking_lot::RwLock;
use socket2::{SockRef, TcpKeepalive};
use tokio::net::{TcpSocket, TcpStream};
use tokio::time::timeout;

use crate::descriptors;
use crate::exit::{MOST_LINKS, State, forbidden};

const CONNECT_TIMEOUT: Duration = Duration::from_secs(10);
const MOST_TRIED: usize = 3;
const MOST_NAMES: usize = 4096;
/// Keeps a NAT from forgetting a call that is silent for minutes.
const KEEPALIVE: TcpKeepalive =
    TcpKeepalive::new().with_time(Duration::from_secs(30)).with_interval(Duration::from_secs(15));

/// Link-local, the metadata services that lie outside it, "this host", and multicast.
static NEVER: LazyLock<Vec<IpNet>> = LazyLock::new(|| {
    ranges(
        "169.254.0.0/16 fe80::/10 100.100.100.200/32 168.63.129.16/32 192.0.0.192/32 fd00:ec2::/64 \
         fd20:ce::254/128 0.0.0.0/8 ::/128 224.0.0.0/4 255.255.255.255/32 ff00::/8",
    )
});
/// With all of IPv6 outside `PUBLIC_V6`. GKE takes its Services' addresses from 34.118.224.0/20.
static PRIVATE: LazyLock<Vec<IpNet>> = LazyLock::new(|| {
    ranges(
        "10.0.0.0/8 100.64.0.0/10 127.0.0.0/8 172.16.0.0/12 192.0.0.0/24 192.168.0.0/16 198.18.0.0/15 \
         240.0.0.0/4 34.118.224.0/20 2001::/32",
    )
});
const PUBLIC_V6: IpNet = IpNet::new_assert(IpAddr::V6(Ipv6Addr::new(0x2000, 0, 0, 0, 0, 0, 0, 0)), 3);

#[derive(Clone, Copy)]
pub struct Address {
    pub ip: IpAddr,
    is_own: bool,
}

pub struct Addresses {
    allow_private: Vec<IpNet>,
    control_ports: Vec<u16>,
    pub shunned: RwLock<Vec<SocketAddr>>,
    answers: Cached<String, Arc<[Address]>>,
}

impl Address {
    pub fn new(ip: IpAddr) -> Self {
        let ip = ip.to_canonical();
        Self { ip, is_own: is_own(carried(ip).map_or(ip, IpAddr::V4)) }
    }
}

/// Whether the kernel would send to `ip` from `ip`. Nothing is sent, and in doubt the answer is yes.
fn is_own(ip: IpAddr) -> bool {
    // A host may be set to bind any address. IPv4 then finds no route from it, and IPv6 must pick for itself.
    let from = if ip.is_ipv4() { ip } else { Ipv6Addr::UNSPECIFIED.into() };
    match UdpSocket::bind((from, 0)) {
        Ok(probe) => {
            probe.connect((ip, 1)).and_then(|()| probe.local_addr()).is_ok_and(|from| from.ip() == ip)
        }
        Err(error) => error.kind() != io::ErrorKind::AddrNotAvailable && ip.is_ipv4(),
    }
}

impl Addresses {
    pub fn new(allow_private: Vec<IpNet>, control_ports: Vec<u16>) -> Self {
        Self { allow_private, control_ports, shunned: RwLock::default(), answers: Cached::new(MOST_NAMES) }
    }

    /// The address is not named, since that would tell an actor about networks that it may not see.
    pub fn check(&self, Address { ip, is_own }: Address, port: u16) -> Result<(), Refusal> {
        let ip = carried(ip).map_or(ip, IpAddr::V4);
        let is_in = |ranges: &[IpNet]| ranges.iter().any(|range| range.contains(&ip));
        let is_private = is_own || is_in(&PRIVATE) || (ip.is_ipv6() && !PUBLIC_V6.contains(&ip));
        let is_it = |it: &SocketAddr| it.port() == port && (is_own || it.ip().to_canonical() == ip);
        if is_in(&NEVER) {
            Err(forbidden("its address is link-local or a metadata service's, which is never allowed"))
        } else if is_own && self.control_ports.contains(&port) {
            Err(forbidden("it is one of the server's own ports, which is never allowed"))
        } else if self.shunned.read().iter().any(is_it) {
            Err(forbidden("it is the control plane's port, which is never allowed"))
        } else if is_private && !is_in(&self.allow_private) {
            Err(forbidden("its address is private, or the node's; --egress-allow-private opens a range"))
        } else {
            Ok(())
        }
    }
}

impl State {
    /// IPv4 first, since a node's IPv6 route is more often broken.
    pub async fn resolve(&self, name: &str) -> Result<Arc<[Address]>, Refusal> {
        let look_up = async || {
            let (turn, name) = (self.lookups.clone().acquire_owned().await, name.to_owned());
            // The turn goes with the thread, which a cancelled request does not stop.
            let found =
                tokio::task::spawn_blocking(move || (name, 0).to_socket_addrs().inspect(|_| drop(turn)));
            let mut addresses: Vec<_> = found.await??.map(|found| Address::new(found.ip())).collect();
            addresses.sort_by_key(|address| address.ip.is_ipv6());
            io::Result::Ok((addresses.into(), Epoch::default().validity(BRIEFLY)))
        };
        let answer = self.egress.addresses.answers.get_or(name, look_up).await;
        answer.map(|(addresses, _)| addresses).map_err(|error| Refusal::unavailable(error.to_string()))
    }

    pub async fn connect(&self, addresses: &[Address], port: u16) -> Result<Socket, Refusal> {
        let crowded = |_| Refusal::unavailable("the actor has too many connections open");
        let slot = self.links.clone().try_acquire_owned().map_err(crowded)?;
        let held = MOST_LINKS - self.links.available_permits();
        let (mut refusal, mut tried) = (Refusal::unavailable("it has no address"), 0);
        for address in addresses {
            match self.egress.addresses.check(*address, port) {
                Err(forbidden) if tried == 0 => refusal = forbidden,
                Ok(()) if tried < MOST_TRIED => match dial((address.ip, port).into(), held).await {
                    Ok(stream) => return Ok(Socket::behind(stream, self.gate.clone(), slot)),
                    Err(error) => {
                        (refusal, tried) =
                            (Refusal::unavailable(format!("cannot connect: {error}")), tried + 1)
                    }
                },
                _ => {}
            }
        }
        Err(refusal)
    }
}

async fn dial(address: SocketAddr, held: usize) -> io::Result<TcpStream> {
    let socket = if address.is_ipv4() { TcpSocket::new_v4() } else { TcpSocket::new_v6() }?;
    descriptors::check(&socket, held).map_err(|refusal| io::Error::other(refusal.reason))?;
    let stream = timeout(CONNECT_TIMEOUT, socket.connect(address)).await??;
    stream.set_nodelay(true)?;
    SockRef::from(&stream).set_tcp_keepalive(&KEEPALIVE)?;
    Ok(stream)
}

/// The IPv4 address that a NAT64 or 6to4 address leads to.
fn carried(ip: IpAddr) -> Option<Ipv4Addr> {
    let IpAddr::V6(ip) = ip else { return None };
    match ip.octets() {
        [0, 0x64, 0xff, 0x9b, 0, 0, 0, 0, 0, 0, 0, 0, a, b, c, d] | [0x20, 2, a, b, c, d, ..] => {
            Some([a, b, c, d].into())
        }
        _ => None,
    }
}

fn ranges(list: &str) -> Vec<IpNet> {
    list.split_whitespace().map(|range| range.parse().expect("the lists above hold ranges")).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_flag_opens_private_ranges_and_nothing_opens_the_rest() {
        let (closed, open) =
            (Addresses::new(vec![], vec![8443]), Addresses::new(ranges("0.0.0.0/0 ::/0"), vec![8443]));
        let passes = |ip: &str, is_own, port| {
            let address = Address { ip: ip.parse::<IpAddr>().unwrap().to_canonical(), is_own };
            [&closed, &open].map(|addresses| addresses.check(address, port).is_ok())
        };
        for public in ["203.0.113.1", "2606:4700::1", "64:ff9b::203.0.113.1"] {
            assert_eq!(passes(public, false, 8443), [true, true], "{public}");
            assert_eq!(passes(public, true, 443), [false, true], "{public}");
            assert_eq!(passes(public, true, 8443), [false, false], "{public}");
        }
        open.shunned.write().push("10.1.1.1:7443".parse().unwrap());
        assert_eq!(passes("::ffff:10.1.1.1", false, 7443), [false, false]);
        assert_eq!(passes("10.1.1.2", false, 7443), [false, true]);
        for private in [
            "10.1.1.1",
            "127.0.0.2",
            "100.64.0.1",
            "::1",
            "fd00::1",
            "::ffff:192.168.0.1",
            "2002:a00:1::",
            "::a00:1",
        ] {
            assert_eq!(passes(private, false, 443), [false, true], "{private}");
        }
        for never in [
            "169.254.169.254",
            "::ffff:169.254.1.1",
            "64:ff9b::169.254.1.1",
            "fe80::1",
            "0.0.0.0",
            "::",
            "fd00:ec2::254",
        ] {
            assert_eq!(passes(never, false, 443), [false, false], "{never}");
        }
    }
}
