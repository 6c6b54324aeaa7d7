//! The gateway that routes requests to actors and wakes them.

mod accept;
mod admission;
mod browser;
mod events;
mod finder;
mod front_end;
mod gateway;
mod nodes;
mod parking;
mod relay;
mod router;
mod server;
mod session;
mod target;

pub use events::{EventSource, Events};
pub use front_end::{Claim, FrontEnd};
pub use gateway::{Config, Gateway, Listener};
pub use hibernal_proxy::Upload;
pub use nodes::Toward;
pub use router::OpenTo;
