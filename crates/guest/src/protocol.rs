//! What the node and the guest say to each other: JSON values, one a line, and the frames of calls.
//!
//! Requests arrive on the guest's standard input and statuses leave on its standard error. Both are
//! FIFOs on the host that gVisor binds anew at each restore, so there is no connection to lose, no
//! address that a workload could dial, and no credential. Snapshots keep old guests alive: add to
//! these types, and never change the meaning of what is here.

use serde::{Deserialize, Serialize};

/// The guest answers every request with a [`Report`], and sends one again whenever it changes. A guest
/// from before calls answers with a bare [`Status`], and must never be sent a frame.
#[derive(Debug, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Request {
    Start(Workload),
    Report,
    /// Ends every call, since whoever made them is gone.
    Greet {
        token: u64,
        incarnation: Option<Incarnation>,
    },
    /// No frame is sent from the answer until the next request, so a snapshot never holds half of one.
    Hush {
        token: u64,
    },
}

/// The default is a spare's: it is nobody's yet, and will only ever be one actor's.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Incarnation {
    pub uid: String,
    pub generation: i64,
}

impl Incarnation {
    /// If not, the same memory may be running elsewhere, or may have run before.
    pub fn continues(&self, last: &Self) -> bool {
        self.uid == last.uid && self.generation == last.generation + 1
    }
}

#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Report {
    pub status: Status,
    /// That of the last request that had one.
    pub token: u64,
    /// At the last greeting, its memory turned out to be a copy.
    pub is_clone: bool,
    /// At the last greeting, its workload had completed already.
    pub had_completed: bool,
    /// A command that nobody follows is running, and not in the background.
    pub is_busy: bool,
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
    pub additions: Vec<(String, String)>,
    pub kind: Kind,
    /// The container's place in its sandbox.
    pub index: usize,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Kind {
    /// It should never exit.
    #[default]
    Service,
    Job,
    /// There is no process to start.
    GuestOnly,
    /// Nor for a job that has completed, and whose memory was not kept.
    Completed {
        code: i32,
    },
}

#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Status {
    #[default]
    Idle,
    Running,
    /// The code is 128 plus the signal's number if a signal ended the workload.
    Exited {
        code: i32,
    },
    /// A job has exited, and the container goes on.
    Completed {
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
