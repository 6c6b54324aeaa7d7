//! Exit statuses of the verbs that pass on a command's or a job's own.

use std::fmt::{self, Display};

use anyhow::{Error, Result};

use super::output::ClosedStdout;

pub const CRASHED: u8 = 123;
/// These two are as in timeout(1).
pub const TIMED_OUT: u8 = 124;
const FAILED: u8 = 125;

/// As an error's outermost context, it sets the program's exit status. Alone, it prints nothing.
#[derive(Debug)]
pub struct ExitWith(pub u8);

impl Display for ExitWith {
    fn fmt(&self, _: &mut fmt::Formatter<'_>) -> fmt::Result {
        Ok(())
    }
}

pub fn with(code: i32) -> Result<()> {
    match u8::try_from(code).unwrap_or(u8::MAX) {
        0 => Ok(()),
        status => Err(Error::msg(ExitWith(status))),
    }
}

/// Keeps this program's own failures apart from a status of 1 that it passes on.
pub fn own_failure(error: Error) -> Error {
    if error.is::<ExitWith>() || error.is::<ClosedStdout>() { error } else { error.context(ExitWith(FAILED)) }
}
