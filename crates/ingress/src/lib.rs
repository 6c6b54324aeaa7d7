//! The gateway that routes requests to actors and wakes them.

mod accept;
mod actor;
mod admission;
mod browser;
mod gateway;
mod parking;
mod session;
mod target;

pub use gateway::{Config, Gateway, Listener};
