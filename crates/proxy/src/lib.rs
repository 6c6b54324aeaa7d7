//! What both gateways are made of.
//!
//! Each thread has a runtime of its own. A client's connection, its requests and the links to
//! the servers that answer them all stay on one thread, so a request wakes no other thread and sets no timer.

mod body;
mod connection;
mod exchange;
pub mod headers;
mod http1;
mod link;
mod pool;
mod refusal;
mod socket;
mod stream;
mod threads;

pub use body::{Pieces, Reply, Upload};
pub use connection::{Busy, Http2Limits};
pub use exchange::Outgoing;
pub use link::Protocol;
pub use pool::{Lease, Pool, Pools, Upstream};
pub use refusal::Refusal;
pub use socket::Socket;
pub use stream::{Stream, read_ahead};
pub use threads::{Acceptor, Thread, Threads};

/// The most that one read takes from an HTTP/1 connection, and that waits to be written to one.
const BUFFER_SIZE: usize = 256 << 10;
/// The largest head of a reply, or of an HTTP/2 request.
const MAX_HEAD_SIZE: u32 = 64 << 10;
/// How far the sender of one HTTP/2 stream may run ahead of its receiver.
const STREAM_WINDOW: u32 = 1 << 20;
