//! From E2B's network options to an egress policy, within what the operator allows.

use hibernal_api::ate::{ActorTemplate, AllDestinations, EgressRule, HttpRule, Ports, TlsPassthroughRule};
use hibernal_api::egress::is_host_name;
use serde::{Deserialize, Serialize};
use tonic::Status;

use hibernal_api::client::Result;

const EVERYWHERE: &str = "0.0.0.0/0";

/// The most that a sandbox may reach at its maker's word.
#[derive(Clone, Copy, PartialEq, PartialOrd)]
pub enum Egress {
    None,
    /// The host names that it lists.
    Listed,
    /// Any public address, and that by default.
    All,
}

#[derive(Clone, Default, Deserialize, Serialize)]
#[serde(default, rename_all = "camelCase")]
pub struct Network {
    pub allow_out: Vec<String>,
    pub deny_out: Vec<String>,
    #[serde(rename = "allow_internet_access")]
    pub allow_internet_access: Option<bool>,
}

impl Network {
    /// `None` leaves the sandbox with its template's default.
    pub fn rules(&self, allowed: Egress, template: &ActorTemplate) -> Result<Option<Vec<EgressRule>>> {
        let has_everywhere = |list: &[String]| list.iter().any(|it| it == EVERYWHERE);
        let is_closed = self.allow_internet_access == Some(false) || has_everywhere(&self.deny_out);
        if !is_closed && !self.deny_out.is_empty() {
            return refuse(format!(
                "denyOut: rules here name hosts, so deny {EVERYWHERE} and list them in allowOut"
            ));
        }
        let everything = || vec![EgressRule { all: Some(AllDestinations {}), ..Default::default() }];
        if has_everywhere(&self.allow_out) || (self.allow_internet_access == Some(true) && !is_closed) {
            if allowed < Egress::All {
                return refuse("internet access needs a server that was started with `--e2b-egress all`");
            }
            return Ok(Some(everything()));
        }
        if !self.allow_out.is_empty() {
            if allowed < Egress::Listed {
                return refuse(
                    "allowOut needs a server that was started with `--e2b-egress listed` or `all`",
                );
            }
            return self.host_rules().map(Some);
        }
        if is_closed {
            return Ok(Some(Vec::new()));
        }
        Ok((allowed == Egress::All && template.default_egress_policy.is_none()).then(everything))
    }

    fn host_rules(&self) -> Result<Vec<EgressRule>> {
        let mut hostnames: Vec<_> = self.allow_out.iter().map(|host| host.to_ascii_lowercase()).collect();
        hostnames.sort();
        hostnames.dedup();
        if let Some(other) = hostnames.iter().find(|it| !is_host_name(it.strip_prefix("*.").unwrap_or(it))) {
            return refuse(format!(
                "allowOut: {other:?} is not a host name, and rules here cannot name addresses"
            ));
        }
        let http = HttpRule { hostnames: hostnames.clone(), allow_websocket: true, ..Default::default() };
        let tls = TlsPassthroughRule { hostnames, ports: Some(Ports { numbers: vec![443], all: None }) };
        Ok(vec![
            EgressRule { http: Some(http), ..Default::default() },
            EgressRule { tls_passthrough: Some(tls), ..Default::default() },
        ])
    }
}

fn refuse<T>(reason: impl Into<String>) -> Result<T> {
    Err(Status::invalid_argument(reason))
}
