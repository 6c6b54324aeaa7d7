//! What happens to a request between decoding and its handler.
//!
//! A handler may assume that required fields are present, names are labels and defaults are filled
//! in. Whatever needs the store (existence, immutability, page tokens) is left to it.

mod access;
mod actor;
mod common;
mod container;
mod egress;
mod gates;
mod jobs;
mod policy;
mod pre_v1;
mod requests;
mod template;
#[cfg(test)]
mod tests;
mod volume;
mod workspace;

pub use actor::check_own_data;
pub use gates::{Gate, Gates, PREVIEW_HEADER, UnknownGate};
pub use policy::check_policy;

use tonic::{Request, Status};

/// Implements [`Admit`] for each listed request with the rules that follow it.
macro_rules! rules {
    ($($($request:ty),+ => |$message:ident, $preview:pat_param| $body:block)*) => {$($(
        impl super::Admit for $request {
            fn admit(&mut self, preview: super::Preview<'_>) -> Result<(), tonic::Status> {
                fn check($message: &mut $request, $preview: super::Preview<'_>) -> Checked $body
                check(self, preview).map_err(|violation| tonic::Status::invalid_argument(violation.to_string()))
            }
        }
    )+)*};
}
use rules;

/// A request that [`admit`] knows the rules for.
pub trait Admit {
    /// Checks preview gates, drops what only the server may set, fills in defaults, and validates.
    fn admit(&mut self, preview: Preview<'_>) -> Result<(), Status>;
}

/// Preview fields need the consent of both the server and the caller.
#[derive(Debug, Clone, Copy)]
pub struct Preview<'a> {
    gates: &'a Gates,
    caller_agrees: bool,
}

/// The request as its handler should see it, or INVALID_ARGUMENT led by a field path.
pub fn admit<R: Admit>(request: Request<R>, gates: &Gates) -> Result<R, Status> {
    crate::codec::deferred_refusal()?;
    let caller_agrees = request.metadata().get(PREVIEW_HEADER).is_some_and(|value| value == "true");
    let mut message = request.into_inner();
    message.admit(Preview { gates, caller_agrees })?;
    Ok(message)
}
