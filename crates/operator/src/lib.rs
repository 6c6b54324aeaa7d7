//! Kubernetes: the controllers, and what the other roles ask of its API server.

mod credentials;
mod lookups;
mod machinery;
mod operator;
mod pools;

pub use lookups::Lookups;
pub use operator::Operator;
pub use pools::{Extras, Pools, Settings};
