//! The gateway by which actors reach the hosts that their policies allow.
//!
//! Each instance has an `exit`: sockets in its own network, so the socket says who is calling. Its `dns`
//! answers with stand-in addresses. A `connection` is judged by the name that it presents, and the gateway
//! then finds that name's address itself, checks it against `addresses`, and dials from the node's network.

mod addresses;
mod audit;
mod connection;
mod descriptors;
mod dns;
mod exit;
mod gateway;
mod origins;
mod policy;
mod relay;
mod requests;
mod tls;

pub use exit::{Exit, Sockets};
pub use gateway::{Config, Egress};
pub use ipnet::IpNet;
