//! The stored form of a suspended actor.
