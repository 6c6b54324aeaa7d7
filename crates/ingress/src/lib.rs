//! The gateway that routes requests to actors and wakes them.

mod accept;
mod actor;
mod admission;
mod browser;
mod events;
mod front_end;
mod gateway;
mod parking;
mod session;
mod target;

pub use events::{EventSource, Events};
pub use front_end::{Claim, FrontEnd};
pub use gateway::{Config, Gateway, Listener};
pub use hibernal_proxy::Upload;
