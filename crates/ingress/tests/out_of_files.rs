//! In a process of its own, because the limit on open files is the whole process's.

use std::io::{Read, Write};
use std::net::{TcpListener, TcpStream};
use std::sync::Arc;
use std::time::Duration;

use hibernal_api::access::{Admission, Proof, Warden};
use hibernal_api::entrance::{Directory, Entrance, Waker};
use hibernal_api::names::ActorKey;
use hibernal_ingress::{Config, Gateway, Listener};
use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};

/// A stand-in for a node and a control plane that have no actors.
struct Empty;

impl Directory for Empty {
    fn entrance(&self, _: &ActorKey) -> Option<Entrance> {
        None
    }
}

#[async_trait::async_trait]
impl Waker for Empty {
    async fn wake(&self, _: &ActorKey) -> Result<(), tonic::Status> {
        Err(tonic::Status::not_found("no such actor"))
    }
}

#[async_trait::async_trait]
impl Warden for Empty {
    async fn admit(&self, _: Proof<'_>, _: Option<(&ActorKey, u16)>) -> Result<Admission, tonic::Status> {
        Err(tonic::Status::unauthenticated("nobody is known"))
    }
}

#[tokio::test]
async fn accepting_goes_on_after_running_out_of_files() {
    let socket = TcpListener::bind("127.0.0.1:0").unwrap();
    let address = socket.local_addr().unwrap();
    let listeners = vec![Listener { socket, tls: None, connect_only: false }];
    let _gateway =
        Gateway::start(listeners, Config::default(), Arc::new(Empty), Arc::new(Empty), Arc::new(Empty))
            .unwrap();

    let limit = getrlimit(Resource::Nofile);
    let client = socket2::Socket::new(socket2::Domain::IPV4, socket2::Type::STREAM, None).unwrap();
    setrlimit(Resource::Nofile, Rlimit { current: Some(0), ..limit }).unwrap();
    client.connect(&address.into()).unwrap();
    let mut client = TcpStream::from(client);
    client.write_all(b"GET / HTTP/1.1\r\n\r\n").unwrap();
    let mut status = [0; 12];
    client.set_read_timeout(Some(Duration::from_millis(300))).unwrap();
    assert_eq!(client.read(&mut status).unwrap_err().kind(), std::io::ErrorKind::WouldBlock);

    setrlimit(Resource::Nofile, limit).unwrap();
    client.set_read_timeout(Some(Duration::from_secs(30))).unwrap();
    client.read_exact(&mut status).unwrap();
    assert_eq!(&status, b"HTTP/1.1 401");
}
