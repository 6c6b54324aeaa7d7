//! From --allow and --secret to egress rules, secrets and placeholders.

use std::collections::BTreeMap;
use std::num::NonZeroU16;

use anyhow::{Context, Result, anyhow, bail, ensure};
use hibernal_api::admit::{Gates, admit};
use hibernal_api::ate::{self, EgressRule, EnvVar, ObjectRef};
use hibernal_api::names::{ActorKey, ONLY_NAME};
use tonic::Code;

use super::plan;
use crate::client::calls::{self, unless};
use crate::client::{Connection, secret};

const PLACEHOLDER: &str = "injected-by-hibernal";
/// Where the common APIs take a key, each with what goes before it.
const KEY_HEADERS: [(&str, &str); 4] =
    [("authorization", "Bearer "), ("x-api-key", ""), ("x-goog-api-key", ""), ("api-key", "")];

#[derive(clap::Args)]
#[command(next_help_heading = "Egress (it reaches nothing else)")]
pub struct AllowArgs {
    /// Let it reach HOST (HTTPS and HTTP), HOST:PORT (HTTPS), http://HOST[:PORT] or tcp://HOST:PORT
    #[arg(long, value_name = "HOST", value_parser = destinations)]
    allow: Vec<Destinations>,
}

#[derive(clap::Args)]
pub struct EgressArgs {
    #[command(flatten)]
    allow: AllowArgs,
    /// Put the value that VAR has here into its HTTPS requests to HOST; it sees only a placeholder
    // Parsed later: clap's errors would repeat a value that was put here by mistake.
    #[arg(long, value_name = "VAR@HOST[:PORT]")]
    secret: Vec<String>,
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum Protocol {
    Http,
    Https,
    Tcp,
}

#[derive(Clone)]
struct Destinations {
    host: String,
    ports: Vec<(Protocol, u16)>,
}

/// What is asked for one host and port.
struct Opening<'a> {
    protocol: Protocol,
    allow_websocket: bool,
    variable: Option<&'a str>,
}

pub struct Egress {
    /// In an order that does not depend on that of the flags.
    pub rules: Vec<EgressRule>,
    /// By the name of the variable.
    secrets: BTreeMap<String, ObjectRef>,
}

impl AllowArgs {
    pub fn parse(hosts: &[String]) -> Result<Self> {
        let one = |host: &String| destinations(host).with_context(|| format!("cannot allow {host}"));
        Ok(Self { allow: hosts.iter().map(one).collect::<Result<_>>()? })
    }

    pub fn rules(&self) -> Result<Vec<EgressRule>> {
        self.rules_with(BTreeMap::new(), &BTreeMap::new())
    }

    fn rules_with(
        &self,
        mut openings: BTreeMap<(String, u16), Opening>,
        secrets: &BTreeMap<String, ObjectRef>,
    ) -> Result<Vec<EgressRule>> {
        for Destinations { host, ports } in &self.allow {
            for &(protocol, port) in ports {
                let wanted = Opening { protocol, allow_websocket: true, variable: None };
                let opening = openings.entry((host.clone(), port)).or_insert(wanted);
                ensure!(
                    opening.protocol == protocol,
                    "{host}:{port} is given two protocols; it can have one"
                );
                opening.allow_websocket = true;
            }
        }
        let rules = openings.into_iter().map(|((host, port), opening)| {
            let rule = rule(&host, port, &opening, opening.variable.map(|variable| &secrets[variable]));
            check(rule.clone()).with_context(|| format!("cannot allow {host}"))?;
            Ok(rule)
        });
        rules.collect()
    }
}

impl Egress {
    pub fn new(args: &EgressArgs, actor: &ActorKey) -> Result<Self> {
        let mut openings = BTreeMap::new();
        let mut secrets = BTreeMap::new();
        for text in &args.secret {
            let (variable, host, port) = secret_destination(text)?;
            let wanted =
                Opening { protocol: Protocol::Https, allow_websocket: false, variable: Some(variable) };
            let opening = openings.entry((host.clone(), port)).or_insert(wanted);
            ensure!(
                opening.variable == Some(variable),
                "{host}:{port} is given two secrets; it can have one"
            );
            secrets.insert(variable.to_owned(), secret_name(actor, variable));
        }
        Ok(Self { rules: args.allow.rules_with(openings, &secrets)?, secrets })
    }

    pub fn placeholders(&self) -> impl Iterator<Item = EnvVar> {
        self.secrets.keys().map(|name| EnvVar { name: name.clone(), value: PLACEHOLDER.into() })
    }

    /// The secrets that have a value here. Any other must be stored already.
    pub async fn values(&self, api: &Connection) -> Result<Vec<(ObjectRef, Vec<u8>)>> {
        let mut values = Vec::new();
        for (variable, name) in &self.secrets {
            match std::env::var_os(variable).filter(|value| !value.is_empty()) {
                Some(value) => values.push((name.clone(), value.into_encoded_bytes())),
                None => ensure!(
                    unless(Code::NotFound, api.secret(name).await)?.is_some(),
                    "{variable} is not set here, and no earlier run stored it; export it (sudo needs -E too)"
                ),
            }
        }
        Ok(values)
    }
}

fn rule(host: &str, port: u16, opening: &Opening, secret: Option<&ObjectRef>) -> EgressRule {
    let (hostnames, ports) = (vec![host.into()], Some(ate::Ports { all: None, numbers: vec![port.into()] }));
    let effects = secret.map(|secret| {
        let replace = |(header, prefix): (&str, &str)| ate::CredentialHeader {
            header: header.into(),
            prefix: prefix.into(),
            credential_uri: secret::uri(secret),
            actor_jwt: None,
        };
        ate::HttpRuleEffects { replace_headers: KEY_HEADERS.map(replace).into(), client_certificate: false }
    });
    let (mut rule, allow_websocket) = (EgressRule::default(), opening.allow_websocket);
    match opening.protocol {
        Protocol::Http => {
            rule.http = Some(ate::HttpRule { hostnames, ports, effects: None, allow_websocket })
        }
        Protocol::Https => rule.https = Some(ate::HttpsRule { hostnames, ports, effects, allow_websocket }),
        Protocol::Tcp => rule.tcp = Some(ate::TcpRule { hostnames, ports }),
    }
    rule
}

/// Applies the server's rules here, before any slow or lasting step.
fn check(rule: EgressRule) -> Result<()> {
    // The rules do not depend on whose policy it is.
    let anyone = ObjectRef { atespace: ONLY_NAME.into(), name: ONLY_NAME.into() };
    let egress_policy = Some(ate::EgressPolicy { metadata: calls::metadata(&anyone), rules: vec![rule] });
    let request = ate::CreateActorEgressPolicyRequest { actor: Some(anyone), egress_policy };
    admit(tonic::Request::new(request), &Gates::all()).map(drop).map_err(|status| {
        anyhow!("{}", status.message().split_once(": ").map_or(status.message(), |(_, problem)| problem))
    })
}

/// The hash keeps actor `a` with `B_KEY` apart from actor `a-b` with `KEY`.
fn secret_name(actor: &ActorKey, variable: &str) -> ObjectRef {
    let stem = format!("{}-{}", actor.name, variable.to_lowercase().replace('_', "-"));
    let name = plan::hashed_name(&stem, format!("{}/{variable}", actor.name).as_bytes());
    ObjectRef { name, ..actor.to_ref() }
}

fn destinations(text: &str) -> Result<Destinations> {
    let (scheme, rest) = text.split_once("://").unwrap_or(("", text));
    let (host, port) = host_and_port(rest)?;
    let ports = match (scheme, port) {
        ("", None) => vec![(Protocol::Https, 443), (Protocol::Http, 80)],
        ("" | "https", _) => vec![(Protocol::Https, port.unwrap_or(443))],
        ("http", _) => vec![(Protocol::Http, port.unwrap_or(80))],
        ("tcp", _) => vec![(Protocol::Tcp, port.context("write tcp://HOST:PORT, with the port")?)],
        _ => bail!("the scheme must be https, http or tcp"),
    };
    Ok(Destinations { host, ports })
}

fn secret_destination(text: &str) -> Result<(&str, String, u16)> {
    const FORM: &str = "write --secret as VAR@HOST[:PORT], with the variable's name and not its value";
    let is_name = |name: &str| {
        name.starts_with(|c: char| !c.is_ascii_digit())
            && name.chars().all(|c| c.is_ascii_alphanumeric() || c == '_')
    };
    let (variable, rest) = text.split_once('@').filter(|(name, _)| is_name(name)).context(FORM)?;
    let rest = rest.strip_prefix("https://").unwrap_or(rest);
    ensure!(!rest.contains("://"), "a secret goes only over HTTPS; {FORM}");
    let (host, port) = host_and_port(rest).context(FORM)?;
    ensure!(host != "*", "a secret for * could be sent to anyone; name its host");
    Ok((variable, host, port.unwrap_or(443)))
}

fn host_and_port(text: &str) -> Result<(String, Option<u16>)> {
    let text = text.strip_suffix('/').unwrap_or(text);
    ensure!(!text.contains('/'), "rules are for whole hosts; leave out the path");
    let (host, port) = text.rsplit_once(':').map_or((text, None), |(host, port)| (host, Some(port)));
    let port = port.map(|port| port.parse::<NonZeroU16>().ok().context("a port is a number from 1 to 65535"));
    Ok((host.to_ascii_lowercase(), port.transpose()?.map(NonZeroU16::get)))
}

#[cfg(test)]
mod tests {
    use hibernal_api::names::Label;

    use super::*;

    #[test]
    fn each_actor_and_variable_has_a_secret_of_its_own() {
        let name =
            |actor: &str, variable| secret_name(&format!("demo/{actor}").parse().unwrap(), variable).name;
        assert_ne!(name("a", "B_KEY"), name("a-b", "KEY"));
        assert_ne!(name("a", "KEY"), name("a", "key"));
        name(&"a".repeat(63), "_KEY_").parse::<Label>().unwrap();
    }
}
