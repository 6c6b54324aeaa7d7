//! The machine's one link and one route, over netlink.

use std::fs;

use anyhow::{Context, Result};
use hibernal_vm::Plan;
use rustix::net::{self, AddressFamily, SocketType};

const NEW_LINK: u16 = 16;
const NEW_ADDRESS: u16 = 20;
const NEW_ROUTE: u16 = 24;
/// `NLM_F_REQUEST | NLM_F_ACK`, and `NLM_F_CREATE`.
const ASK: u16 = 0x5;
const CREATE: u16 = 0x400;
const HEADER_BYTES: usize = 16;
const INET: u8 = 2;
const UP: u32 = 1;
const LOOPBACK_INDEX: u32 = 1;
const LOCAL_ADDRESS: u8 = 2;
const GATEWAY: u8 = 5;

pub fn set_up(plan: &Plan) -> Result<()> {
    let socket = net::socket(AddressFamily::NETLINK, SocketType::RAW, None)?;
    let request = |kind: u16, flags: u16, body: &[u8]| -> Result<()> {
        let length = ((HEADER_BYTES + body.len()) as u32).to_ne_bytes();
        let message = [&length[..], &kind.to_ne_bytes(), &flags.to_ne_bytes(), &[0; 8], body].concat();
        rustix::io::write(&socket, &message)?;
        let mut answer = [0; 256];
        rustix::io::read(&socket, &mut answer)?;
        match i32::from_ne_bytes(answer[HEADER_BYTES..].as_chunks().0[0]) {
            0 => Ok(()),
            code => Err(std::io::Error::from_raw_os_error(-code).into()),
        }
    };
    let attribute = |kind: u8, [a, b, c, d]: [u8; 4]| [8, 0, kind, 0, a, b, c, d];

    // Nothing answers on IPv6. The setting is missing from kernels without it.
    let _ = fs::write("/proc/sys/net/ipv6/conf/eth0/disable_ipv6", "1");
    let index = fs::read_to_string("/sys/class/net/eth0/ifindex").context("there is no eth0")?;
    let index: u32 = index.trim().parse()?;
    for link in [LOOPBACK_INDEX, index] {
        request(NEW_LINK, ASK, [0, link, UP, UP].map(u32::to_ne_bytes).as_flattened())?;
    }
    let own = attribute(LOCAL_ADDRESS, plan.address.octets());
    request(
        NEW_ADDRESS,
        ASK | CREATE,
        &[&[INET, plan.prefix_length, 0, 0], &index.to_ne_bytes()[..], &own].concat(),
    )?;
    // To anywhere, in the main table, set at boot, of universal scope, unicast.
    let route = [INET, 0, 0, 0, 254, 3, 0, 1, 0, 0, 0, 0];
    request(NEW_ROUTE, ASK | CREATE, &[&route[..], &attribute(GATEWAY, plan.gateway.octets())].concat())
}
