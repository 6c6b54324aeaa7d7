//! Giving a microVM's steward its orders.

use std::io::IoSlice;
use std::mem::MaybeUninit;
use std::os::fd::{AsFd, OwnedFd};
use std::path::Path;

use anyhow::{Context, Result, anyhow};
use hibernal_vm::Order;
use rustix::fs::CWD;
use rustix::net::{
    self, AddressFamily, SendAncillaryBuffer, SendAncillaryMessage, SendFlags, SocketAddrUnix, SocketFlags,
    SocketType,
};

use crate::disk::open_directory;
use crate::mounts::by_descriptor;

const BACKLOG: i32 = 8;

pub fn listen(dir: &Path) -> Result<OwnedFd> {
    let socket = socket(dir, |socket, address| net::bind(socket, address))?;
    Ok(net::listen(&socket, BACKLOG).map(|()| socket)?)
}

/// Blocks until it has been carried out.
pub fn order(dir: &Path, order: Order, descriptor: Option<OwnedFd>) -> Result<()> {
    let ask = || {
        let socket = socket(dir, |socket, address| net::connect(socket, address))?;
        let descriptors = Vec::from_iter(descriptor.iter().map(AsFd::as_fd));
        let mut space = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(1))];
        let mut rights = SendAncillaryBuffer::new(&mut space);
        rights.push(SendAncillaryMessage::ScmRights(&descriptors));
        net::sendmsg(
            &socket,
            &[IoSlice::new(&serde_json::to_vec(&order)?)],
            &mut rights,
            SendFlags::NOSIGNAL,
        )?;
        let mut answer = [0; 4096];
        let length = rustix::io::retry_on_intr(|| rustix::io::read(&socket, &mut answer))?;
        anyhow::Ok(serde_json::from_slice::<Result<(), String>>(&answer[..length]).ok())
    };
    ask().ok().flatten().context("the sandbox died")?.map_err(|why| anyhow!(why))
}

/// A socket's path is limited to 108 bytes, and the data directory's is not.
fn socket(dir: &Path, join: impl Fn(&OwnedFd, &SocketAddrUnix) -> rustix::io::Result<()>) -> Result<OwnedFd> {
    let dir = open_directory(CWD, dir)?;
    let socket = net::socket_with(AddressFamily::UNIX, SocketType::SEQPACKET, SocketFlags::CLOEXEC, None)?;
    join(&socket, &SocketAddrUnix::new(by_descriptor(&dir) + "/orders")?)?;
    Ok(socket)
}
