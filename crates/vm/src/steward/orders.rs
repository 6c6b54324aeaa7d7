//! The node's orders, which come on a socket that only it can reach.

use std::io::{self, IoSliceMut};
use std::mem::MaybeUninit;
use std::os::fd::{AsFd, OwnedFd};

use anyhow::Result;
use hibernal_vm::Order;
use rustix::event::{PollFd, PollFlags};
use rustix::net::{RecvAncillaryBuffer, RecvAncillaryMessage, RecvFlags, SendFlags};

pub struct Orders(OwnedFd);

pub struct Caller(OwnedFd);

impl Orders {
    pub fn open() -> io::Result<Self> {
        let listener = io::stdin().as_fd().try_clone_to_owned()?;
        rustix::io::ioctl_fionbio(&listener, true)?;
        Ok(Self(listener))
    }

    pub fn interest(&self) -> PollFd<'_> {
        PollFd::new(&self.0, PollFlags::IN)
    }

    pub fn next(&self) -> Option<(Order, Option<OwnedFd>, Caller)> {
        let connection = rustix::net::accept(&self.0).ok()?;
        let (mut text, mut space) = ([0; 256], [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(1))]);
        let mut rights = RecvAncillaryBuffer::new(&mut space);
        let parts = &mut [IoSliceMut::new(&mut text)];
        let length = rustix::net::recvmsg(&connection, parts, &mut rights, RecvFlags::empty()).ok()?.bytes;
        let descriptor = rights.drain().find_map(|message| match message {
            RecvAncillaryMessage::ScmRights(mut descriptors) => descriptors.next(),
            _ => None,
        });
        Some((serde_json::from_slice(&text[..length]).ok()?, descriptor, Caller(connection)))
    }
}

impl Caller {
    pub fn answer(self, outcome: Result<()>) {
        if let Ok(answer) = serde_json::to_vec(&outcome.map_err(|error| format!("{error:#}"))) {
            // The node may have given up.
            let _ = rustix::net::send(&self.0, &answer, SendFlags::NOSIGNAL);
        }
    }
}
