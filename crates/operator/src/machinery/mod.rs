//! What every controller is made of. Objects are dynamic, so each generic here is compiled once.

pub mod access;
pub mod cache;
pub mod conditions;
pub mod events;
pub mod leader;
pub mod mirror;
pub mod objects;
pub mod pace;
pub mod patch;
pub mod queue;
mod shallow;
