//! Kubernetes: the controllers, and what the other roles ask of its API server.

mod lookups;

pub use lookups::Lookups;
