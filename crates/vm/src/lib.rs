//! What the node tells the program `hibernal-vm`, which plays three parts for each microVM.
//!
//! ```text
//! node ─ FIFOs, orders ─► steward ─ link ─► [ monitor, in its cell: init ─ pipes, FUSE ─► guests ]
//! ```
//!
//! Snapshots keep old copies of the program alive: add to these types, and never change the meaning of what
//! is here. What the steward and the init say to each other may change, as they are always the same copy.

pub mod sparse;

use std::net::Ipv4Addr;
use std::path::PathBuf;

use serde::{Deserialize, Serialize};

/// In the sandbox's directory: the [`Household`], which the steward reads as it starts.
pub const HOUSEHOLD: &str = "household.json";
/// There too: a FIFO, on which the monitor prints the guest's console and its own complaints.
pub const CONSOLE: &str = "console";
/// The last that came through it.
pub const CONSOLE_TAIL: &str = "console.tail";
/// Empty, until the steward writes the [`Ending`] as it exits.
pub const ENDING: &str = "ending.json";
/// An empty directory, on which the steward and the monitor each build a root of their own.
pub const JAIL: &str = "jail";

/// On the kernel's command line, it has the init listen on [`VSOCK_PORT`] and not on a serial port.
pub const OVER_VSOCK: &str = "hibernal_link=vsock";
pub const VSOCK_PORT: u32 = 1024;
/// How long a running guest may say nothing.
pub const SILENT_SECONDS: u32 = 30;

#[derive(Serialize, Deserialize)]
pub struct Household {
    pub shares: Vec<Share>,
    /// Each container's FIFOs: its requests, its output and its statuses.
    pub streams: Vec<[PathBuf; 3]>,
    pub plan: Plan,
}

/// A directory of the host's that the guest is served.
#[derive(Serialize, Deserialize)]
pub struct Share {
    pub name: String,
    pub source: PathBuf,
    pub is_writable: bool,
    /// Others than the guest may change it, so the guest must not trust what it remembers.
    pub is_volatile: bool,
}

/// What the init sets up.
#[derive(Clone, Serialize, Deserialize)]
pub struct Plan {
    pub containers: Vec<Container>,
    pub address: Ipv4Addr,
    pub prefix_length: u8,
    pub gateway: Ipv4Addr,
    pub processes: u64,
}

#[derive(Clone, Serialize, Deserialize)]
pub struct Container {
    pub hostname: String,
    pub mounts: Vec<Mount>,
    /// Its PID 1.
    pub program: PathBuf,
    /// Names without `CAP_`: those of PID 1, among which are the workload's.
    pub capabilities: Vec<String>,
    pub open_files: u64,
    pub cpu_millicores: Option<u64>,
    pub memory_bytes: Option<u64>,
}

#[derive(Clone, Serialize, Deserialize)]
pub struct Mount {
    pub share: String,
    pub path: PathBuf,
    pub is_writable: bool,
}

/// One to a connection, as a packet that may carry a descriptor. The answer is a `Result<(), String>`.
#[derive(Debug, Serialize, Deserialize)]
pub enum Order {
    /// Answered once the steward is at work.
    Check,
    /// Boots the containers or lets them go on, with the right time and fresh randomness. The first
    /// carries the link.
    Run,
    /// Freezes the containers, has their changes written, and leaves nothing under way on the link.
    Park,
    /// Writes to the descriptor what the parked guest knows of its files.
    Save,
    Load,
}

#[derive(Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Ending {
    /// With the container whose own limit it was, if it was not the machine's.
    OutOfMemory(Option<usize>),
    /// Its kernel panicked, or its monitor exited.
    Stopped,
    Hung,
    Failed(String),
}

/// How a monitor is confined. It is the argument of `hibernal-vm confine`.
#[derive(Serialize, Deserialize)]
pub struct Cell {
    pub program: PathBuf,
    pub arguments: Vec<String>,
    /// And group.
    pub user: u32,
    pub network: PathBuf,
    pub has_kvm: bool,
    /// The only place where it can write: `/run`.
    pub scratch: PathBuf,
    /// Beside the host's programs and libraries: each source, and where it is seen.
    pub read_only: Vec<(PathBuf, PathBuf)>,
}

/// The name of the share that is a container's root.
pub fn root_share(index: usize) -> String {
    format!("root.{index}")
}
