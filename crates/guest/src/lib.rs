//! The guest's protocol, for the node, and its commands and files, for the two programs that serve them: the
//! guest in an actor, and `hibernal-sandboxd` in a Pod.

pub mod call;
pub mod commands;
pub mod container;
pub mod failure;
pub mod files;
pub mod frame;
pub mod ports;
pub mod proto;
mod protocol;
pub mod reseed;
pub mod service;
pub mod sync;
pub mod text;
pub mod threads;
pub mod user;

pub use protocol::*;
