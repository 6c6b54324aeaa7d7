//! Connecting a call to a port, from inside, so that it reaches servers that listen only on loopback.

use std::io::{Read, Write};
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, Shutdown, SocketAddr, TcpStream};
use std::sync::{Arc, mpsc};

use bytes::Bytes;

use crate::call::Call;
use crate::failure::{About, Result};
use crate::proto::{Chunk, ForwardPortRequest};
use crate::service::Service;

const READ_BYTES: usize = 64 << 10;

pub fn forward(service: &'static Service, call: &Arc<Call>, request: ForwardPortRequest) -> Result {
    let to = |address: IpAddr| TcpStream::connect(SocketAddr::new(address, request.port as u16));
    let connected =
        to(Ipv4Addr::LOCALHOST.into()).or_else(|error| to(Ipv6Addr::LOCALHOST.into()).or(Err(error)));
    let socket = Arc::new(connected.about(format_args!("port {}", request.port))?);
    socket.set_nodelay(true)?;
    let hang_up = socket.clone();
    call.on_cancel(move || drop(hang_up.shutdown(Shutdown::Both)));
    call.send(&Chunk::default())?;

    let (inward, input, (sending, sent)) = (socket.clone(), call.clone(), mpsc::channel::<()>());
    service.threads.run(move || {
        while let Ok(Some(data)) = input.receive()
            && (&*inward).write_all(&data).is_ok()
        {}
        let _ = inward.shutdown(Shutdown::Write);
        drop(sending);
    })?;

    let mut buffer = vec![0; READ_BYTES];
    let mut relay = || loop {
        let length = (&*socket).read(&mut buffer)?;
        call.send(&Chunk { data: Bytes::copy_from_slice(&buffer[..length]) })?;
        if length == 0 {
            return Ok(());
        }
    };
    // The other thread would wait for ever for data from a call that is over.
    relay().inspect_err(|_| call.cancel()).map(|()| _ = sent.recv())
}
