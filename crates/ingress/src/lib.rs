//! The gateway that routes requests to actors and wakes them.
//!
//! There is one single-threaded runtime per core. A client's connection, its requests and the
//! connections to actors that serve them all stay on one thread, so a request for a running actor
//! wakes no other thread and sets no timer. Only parking is shared.

mod accept;
mod body;
mod connection;
mod gateway;
mod headers;
mod http1;
mod link;
mod parking;
mod pool;
mod proxy;
mod refusal;
mod socket;
mod target;
mod worker;

pub use gateway::{Config, Gateway, Listener};

/// The most that one read takes from an HTTP/1 connection, and that waits to be written to one.
const BUFFER_SIZE: usize = 256 << 10;
/// The largest head of an actor's reply, or of an HTTP/2 request.
const MAX_HEAD_SIZE: u32 = 64 << 10;
/// How far the sender of one HTTP/2 stream may run ahead of its receiver.
const STREAM_WINDOW: u32 = 1 << 20;
