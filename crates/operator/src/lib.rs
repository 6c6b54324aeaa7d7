//! Kubernetes: the controllers, and what the other roles ask of its API server.

mod credentials;
mod lookups;
mod machinery;
mod operator;
mod pods;
mod pools;
pub mod snapshots;

pub use lookups::Lookups;
pub use operator::{Controllers, Operator};
pub use pods::PodModel;
pub use pods::router::{RouteKeeper, SandboxWarden};
pub use pools::{Extras, Pools, Settings};
