//! Run as root, with Debian's umoci, skopeo, docker-registry and apache2-utils installed.

mod fixture;
mod fuzz;
mod hostile;
mod import;
mod listing;
mod pull;
mod servers;
mod trim;
mod unpack;
