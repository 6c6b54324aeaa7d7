//! What the node and the guest say to each other: one JSON value a line.
//!
//! Requests arrive on the guest's standard input and statuses leave on its standard error. Both are
//! FIFOs on the host that gVisor binds anew at each restore, so there is no connection to lose, no
//! address that a workload could dial, and no credential. Snapshots keep old guests alive: add to
//! these types, and never change the meaning of what is here.

use serde::{Deserialize, Serialize};

/// The guest answers every request with its [`Status`], and sends it again whenever it changes.
#[derive(Debug, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Request {
    Start(Workload),
    Report,
}

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Workload {
    pub argv: Vec<String>,
    /// Later entries win.
    pub env: Vec<(String, String)>,
    /// An image's `USER`: empty, `user` or `user:group`, each a name or a number.
    pub user: String,
    pub working_dir: String,
    /// Names without `CAP_`.
    pub capabilities: Vec<String>,
    /// Paths and contents of files to put in place first, such as `/etc/hosts`.
    pub files: Vec<(String, String)>,
    /// Paths of text files that, if they are there, must come to hold the text of another.
    #[serde(default)]
    pub additions: Vec<(String, String)>,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Status {
    Idle,
    Running,
    /// The code is 128 plus the signal's number if a signal ended the workload.
    Exited {
        code: i32,
    },
    NotStarted {
        why: String,
    },
}

impl Status {
    pub fn is_over(&self) -> bool {
        matches!(self, Self::Exited { .. } | Self::NotStarted { .. })
    }
}
