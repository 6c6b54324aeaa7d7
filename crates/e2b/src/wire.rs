//! What E2B's requests and errors add to plain HTTP.

use std::collections::BTreeMap;

pub use hibernal_rest::*;
use http::StatusCode;
use serde::Deserialize;
use serde_json::{Value, json};
use tonic::Status;

/// The fields of a request that nothing here reads.
#[derive(Default, Deserialize)]
pub struct Unserved(BTreeMap<String, Value>);

impl Unserved {
    /// Fails if any of them asks for something.
    pub fn refuse(&self) -> Result<()> {
        let nothing = [json!(null), json!(false), json!(""), json!([]), json!({})];
        match self.0.iter().find(|(_, value)| !nothing.contains(value)) {
            Some((name, _)) => {
                Err(Status::invalid_argument(format!("{name}: Hibernal does not serve this option")))
            }
            None => Ok(()),
        }
    }
}

pub fn error_body(code: StatusCode, status: &Status) -> Value {
    json!({"code": code.as_u16(), "message": status.message()})
}

pub fn error(code: StatusCode, status: &Status) -> Response {
    json(code, &error_body(code, status))
}

pub fn not_served(method: &http::Method, path: &str) -> Status {
    Status::unimplemented(format!("Hibernal does not serve {method} {path} of the E2B API"))
}
