//! The messages of the `Workspace` service.

/// Which actor a request is for is the node's business.
mod unread {
    pub type ObjectRef = ();
}

include!(concat!(env!("OUT_DIR"), "/hibernal.v1.rs"));
