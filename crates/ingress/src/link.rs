//! One connection to an actor.
//!
//! It carries one request at a time, on HTTP/2 too, so a stalled client holds up no other client's
//! stream. Every task that drives it ends when the entrance is cut.

use std::io;
use std::sync::Arc;

use hibernal_api::entrance::Entrance;
use http::{Request, Response};
use hyper::body::Incoming;
use hyper::client::conn::{TrySendError, http1, http2};
use hyper_util::rt::TokioIo;
use tokio::task::{JoinHandle, spawn_local};

use crate::body::Upload;
use crate::socket::Socket;
use crate::{BUFFER_SIZE, MAX_HEAD_SIZE, STREAM_WINDOW};

#[derive(Clone, Copy, PartialEq)]
pub enum Protocol {
    Http1,
    Http2,
}

/// What a request needs of its link.
#[derive(Clone, Copy, PartialEq)]
pub struct Service {
    pub port: u16,
    pub protocol: Protocol,
}

pub struct Link {
    pub service: Service,
    sender: Sender,
    driver: JoinHandle<()>,
}

enum Sender {
    Http1(http1::SendRequest<Upload>),
    Http2(http2::SendRequest<Upload>),
}

pub type SendError = Box<TrySendError<Request<Upload>>>;

impl Link {
    pub async fn dial(entrance: &Arc<Entrance>, service: Service) -> io::Result<Self> {
        let stream = TokioIo::new(Socket(entrance.connect(service.port).await?));
        let tasks = UntilCut(entrance.clone());
        let (sender, driver) = match service.protocol {
            Protocol::Http1 => {
                let mut client = http1::Builder::new();
                client.max_buf_size(BUFFER_SIZE).max_header_size(MAX_HEAD_SIZE as usize);
                let (sender, connection) = client.handshake(stream).await.map_err(io::Error::other)?;
                (Sender::Http1(sender), tasks.spawn(connection.with_upgrades()))
            }
            Protocol::Http2 => {
                let mut client = http2::Builder::new(tasks.clone());
                client
                    .max_header_list_size(MAX_HEAD_SIZE)
                    .max_send_buf_size(BUFFER_SIZE)
                    .initial_stream_window_size(STREAM_WINDOW)
                    .initial_connection_window_size(STREAM_WINDOW);
                let (sender, connection) = client.handshake(stream).await.map_err(io::Error::other)?;
                (Sender::Http2(sender), tasks.spawn(connection))
            }
        };
        Ok(Self { service, sender, driver })
    }

    /// Whether it is open and has finished its last exchange.
    pub fn is_ready(&self) -> bool {
        match &self.sender {
            Sender::Http1(sender) => sender.is_ready(),
            Sender::Http2(sender) => sender.is_ready(),
        }
    }

    /// The error gives the request back if none of it was sent.
    pub async fn send(&mut self, request: Request<Upload>) -> Result<Response<Incoming>, SendError> {
        match &mut self.sender {
            Sender::Http1(sender) => sender.try_send_request(request).await,
            Sender::Http2(sender) => sender.try_send_request(request).await,
        }
        .map_err(Box::new)
    }
}

/// A polite close would wait for ever on an actor that has stopped reading.
impl Drop for Link {
    fn drop(&mut self) {
        self.driver.abort();
    }
}

#[derive(Clone)]
struct UntilCut(Arc<Entrance>);

impl UntilCut {
    fn spawn(&self, task: impl Future + 'static) -> JoinHandle<()> {
        let entrance = self.0.clone();
        spawn_local(async move {
            entrance.unless_cut(task).await;
        })
    }
}

impl<F: Future + 'static> hyper::rt::Executor<F> for UntilCut {
    fn execute(&self, task: F) {
        self.spawn(task);
    }
}
