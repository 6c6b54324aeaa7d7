//! The gateway between real clients and real apps on loopback. The node and the control plane are
//! stand-ins: see `rig::Node`.

mod app;
mod rig;

mod connections;
mod framing;
mod protocols;
mod relaying;
mod routing;
mod waking;
