//! The rules for egress policies, secrets and actors' identity.

use std::collections::HashMap;

use http::HeaderName;

use super::common::{self, Scope};
use super::requests::actor_reference;
use super::rules;
use crate::ate::{self, CredentialHeader, EgressRule, Ports};
use crate::egress::{CredentialUri, Protocol, RuleParts, header_safe, is_host_name};
use crate::field::{Checked, Field};
use crate::hibernal::{self, KeyPool};

const MAX_SECRET_BYTES: usize = 16 << 10;
/// A credential in one of these would route or frame the request, or never arrive.
const NOT_REPLACEABLE: [&str; 12] = [
    "connection",
    "content-length",
    "expect",
    "host",
    "keep-alive",
    "proxy-authenticate",
    "proxy-authorization",
    "proxy-connection",
    "te",
    "trailer",
    "transfer-encoding",
    "upgrade",
];

rules! {
    ate::CreateActorEgressPolicyRequest => |request, _| {
        let (at, policy) = addressed_policy(&request.actor, &mut request.egress_policy)?;
        common::new_metadata(&at, &mut policy.metadata, Scope::Atespace)?;
        admit_rules(&at, &mut policy.rules, 0)
    }
    ate::UpdateActorEgressPolicyRequest => |request, _| {
        let (at, policy) = addressed_policy(&request.actor, &mut request.egress_policy)?;
        common::updated_metadata(&at, &policy.metadata, Scope::Atespace)?;
        admit_rules(&at, &mut policy.rules, 0)
    }
    ate::GetActorEgressPolicyRequest => |request, _| {
        actor_reference(&request.actor)?;
        common::only_name(&Field::root("name"), &request.name)
    }
    ate::DeleteActorEgressPolicyRequest => |request, _| {
        actor_reference(&request.actor)?;
        common::only_name(&Field::root("name"), &request.name)?;
        common::delete_options(&request.options)
    }
    ate::MintActorJwtRequest => |request, _| {
        actor_reference(&request.actor)?;
        jwt(&Field::default(), &request.audiences, request.expiration_seconds)
    }

    hibernal::CreateSecretRequest => |request, _| {
        let at = Field::root("secret");
        let secret = at.required(request.secret.as_mut())?;
        common::new_metadata(&at, &mut secret.metadata, Scope::Atespace)?;
        grants(&at, secret)?;
        secret_value(&mut request.value)
    }
    hibernal::UpdateSecretRequest => |request, _| {
        let at = Field::root("secret");
        let secret = at.required(request.secret.as_ref())?;
        common::new_metadata(&at, &mut secret.metadata.clone(), Scope::Atespace)?;
        grants(&at, secret)?;
        if request.value.is_empty() { Ok(()) } else { secret_value(&mut request.value) }
    }
    hibernal::GetSecretRequest => |request, _| {
        common::reference(&Field::root("secret"), &request.secret, Scope::Atespace)
    }
    hibernal::DeleteSecretRequest => |request, _| {
        common::reference(&Field::root("secret"), &request.secret, Scope::Atespace)?;
        common::delete_options(&request.options)
    }

    hibernal::AddSigningKeyRequest => |request, _| {
        key_pool(request.pool())?;
        if request.algorithm.is_empty() {
            request.algorithm = "ES256".into();
        }
        let is_known = matches!((&*request.algorithm, request.pool()), ("ES256", _) | ("RS256", KeyPool::Jwt));
        Field::root("algorithm").ensure(is_known, "use ES256, or for a JWT key RS256")?;
        Field::root("id").at_most(&request.id, 128)?;
        Field::root("id").ensure(request.id.bytes().all(|byte| byte.is_ascii_graphic()), "use printable ASCII")
    }
    hibernal::ActivateSigningKeyRequest, hibernal::RemoveSigningKeyRequest => |request, _| {
        key_pool(request.pool())?;
        Field::root("id").text(&request.id, 128)
    }
}

fn addressed_policy<'a>(
    actor: &Option<ate::ObjectRef>,
    policy: &'a mut Option<ate::EgressPolicy>,
) -> Checked<(Field, &'a mut ate::EgressPolicy)> {
    actor_reference(actor)?;
    let at = Field::root("egress_policy");
    let policy = at.required(policy.as_mut())?;
    let metadata = at.child("metadata").required(policy.metadata.as_ref())?;
    common::only_name(&at.child("metadata.name"), &metadata.name)?;
    let is_actors = actor.as_ref().is_some_and(|actor| actor.atespace == metadata.atespace);
    at.child("metadata.atespace").ensure(is_actors, "must be the actor's")?;
    Ok((at, policy))
}

pub fn admit_rules(policy: &Field, rules: &mut [EgressRule], fewest: usize) -> Checked {
    let only = |port| Ports { numbers: vec![port], all: None };
    for rule in &mut *rules {
        rule.http.as_mut().map(|http| http.ports.get_or_insert_with(|| only(80)));
        rule.https.as_mut().map(|https| https.ports.get_or_insert_with(|| only(443)));
    }
    let tcp_names: usize = rules.iter().flat_map(|rule| &rule.tcp).map(|tcp| tcp.hostnames.len()).sum();
    policy
        .child("rules")
        .ensure(tcp_names <= 256, "its tcp rules have over 256 host names in all; use fewer")?;
    let (mut claimed, mut index) = (HashMap::new(), 0);
    policy.child("rules").each(rules, fewest..=256, |at, rule| {
        at.exactly_one(&[
            ("http", rule.http.is_some()),
            ("https", rule.https.is_some()),
            ("tls_passthrough", rule.tls_passthrough.is_some()),
            ("tcp", rule.tcp.is_some()),
            ("all", rule.all.is_some()),
        ])?;
        let Some(rule) = rule.parts() else {
            return at.child("all").ensure(rules.len() == 1, "must be the only rule");
        };
        let at = at.child(rule.protocol.field());
        check_rule(&at, &rule)?;
        for (place, pattern) in rule.hostnames.iter().enumerate() {
            if let Some(other) = rule.ports().find_map(|port| claimed.insert((pattern, port), index)) {
                let problem = format_args!("ties with rules[{other}] on a port; change or remove one");
                return Err(at.child("hostnames").index(place).violation(problem));
            }
        }
        index += 1;
        Ok(())
    })
}

fn check_rule(at: &Field, rule: &RuleParts<'_>) -> Checked {
    at.child("hostnames").each(rule.hostnames, 1..=256, |at, pattern| {
        let name = pattern.strip_prefix("*.").unwrap_or(pattern);
        at.ensure(
            pattern == "*" || is_host_name(name),
            format_args!(
                "{pattern:.300} is not a host pattern; use a lower-case name such as api.example.com, \
                 *.example.com or *, with no address, port, scheme or final dot"
            ),
        )?;
        at.ensure(rule.protocol != Protocol::Tcp || !pattern.contains('*'), "a tcp rule takes no wildcard")
    })?;
    at.child("hostnames").distinct("", rule.hostnames)?;

    let ports = at.child("ports").required(rule.ports)?;
    at.child("ports").exactly_one(&[("all", ports.all.is_some()), ("numbers", !ports.numbers.is_empty())])?;
    common::ports(&at.child("ports.numbers"), &ports.numbers, 0)?;

    let Some(effects) = rule.effects else { return Ok(()) };
    at.child("effects.client_certificate")
        .ensure(!effects.client_certificate || rule.protocol == Protocol::Https, "needs an https rule")?;
    let (at, headers) = (at.child("effects.replace_headers"), &effects.replace_headers);
    at.each(headers, usize::from(!effects.client_certificate)..=16, credential_header)?;
    at.distinct("header", headers.iter().map(|it| it.header.to_ascii_lowercase()))
}

fn credential_header(at: &Field, header: &CredentialHeader) -> Checked {
    let name_at = at.child("header");
    name_at.text(&header.header, 256)?;
    let name = name_at.parsed(header.header.parse::<HeaderName>())?;
    name_at.ensure(!NOT_REPLACEABLE.contains(&name.as_str()), "cannot carry a credential; name another")?;
    at.child("prefix").at_most(&header.prefix, 1024)?;
    let is_plain = !header.prefix.contains(|c: char| c.is_control() && c != '\t');
    at.child("prefix").ensure(is_plain, "holds a control character; remove it")?;
    let uri = &header.credential_uri;
    at.exactly_one(&[("credential_uri", !uri.is_empty()), ("actor_jwt", header.actor_jwt.is_some())])?;
    if let Some(source) = &header.actor_jwt {
        return jwt(&at.child("actor_jwt"), &source.audiences, source.expiration_seconds);
    }
    at.child("credential_uri").at_most(uri, 2048)?;
    at.child("credential_uri").parsed(uri.parse::<CredentialUri>()).map(drop)
}

fn jwt(at: &Field, audiences: &[String], seconds: i64) -> Checked {
    at.child("audiences").each(audiences, 1..=16, |at, audience| at.text(audience, 512))?;
    at.child("audiences").distinct("", audiences)?;
    at.child("expiration_seconds").within(seconds, 300..=3600)
}

fn grants(at: &Field, secret: &hibernal::Secret) -> Checked {
    at.child("granted_atespaces").each(&secret.granted_atespaces, 0..=100, |at, name| common::label(at, name))
}

/// A byte-order mark comes from an editor, as a last line end does.
fn secret_value(value: &mut Vec<u8>) -> Checked {
    let at = Field::root("value");
    at.ensure(value.len() <= MAX_SECRET_BYTES, format_args!("is over {MAX_SECRET_BYTES} bytes long"))?;
    let safe = header_safe(value.strip_prefix("\u{feff}".as_bytes()).unwrap_or(value));
    let problem = "is empty, or holds a control character or several lines, so it cannot go in a header";
    *value = at.parsed(safe.ok_or(problem))?.to_vec();
    Ok(())
}

fn key_pool(pool: KeyPool) -> Checked {
    let problem = "is required; use KEY_POOL_JWT, KEY_POOL_ACTOR_CA or KEY_POOL_EGRESS_CA";
    Field::root("pool").ensure(pool != KeyPool::Unspecified, problem)
}
