//! A claim's `additionalPodMetadata`: what it may hold, and keeping its Sandbox in step with it.

use anyhow::Result;
use hibernal_api::names::{is_label_key, is_label_word};
use kube::ResourceExt;
use kube::api::DynamicObject;
use serde_json::{Value, json};

use super::Leader;
use super::resources::{GROUP, SAFE_TO_EVICT, SETTINGS, text, texts};
use crate::machinery::cache::{Key, Object};
use crate::machinery::conditions::Unmet;
use crate::machinery::objects::is_deleting;
use crate::machinery::patch;

/// An annotation of a Sandbox: the keys that came from its claim. So a bound claim needs no template.
pub const ADDED: &str = "hibernal.internal/claimed-pod-metadata";
const FIELDS: [&str; 2] = ["labels", "annotations"];
const DEFAULT_LABEL_DOMAIN: &str = "sandbox.users.io";
const RESERVED_DOMAINS: [&str; 3] = ["kubernetes.io", "k8s.io", GROUP];

pub struct Merged {
    pub metadata: Value,
    /// The value of `ADDED`.
    pub added: Option<String>,
}

impl Leader<'_> {
    pub(super) async fn keep_pod_metadata(&self, claim: &DynamicObject, sandbox: &Object) -> Result<()> {
        let (current, added) =
            (&sandbox.data["spec"]["podTemplate"]["metadata"], sandbox.annotations().get(ADDED));
        let mut base = json!({});
        for field in FIELDS {
            let is_added =
                |key: &str| added.is_some_and(|it| it.split(',').any(|it| it == format!("{field}:{key}")));
            base[field] = texts(&current[field]).into_iter().filter(|(key, _)| !is_added(key)).collect();
        }
        let merged = self.merge_pod_metadata(claim, &base)?;
        let whole = |added: Option<&String>, metadata: &Value| json!({"metadata": {"annotations": {ADDED: added}}, "spec": {"podTemplate": {"metadata": metadata}}});
        if let Some(patch) =
            patch::between(&whole(added, current), &whole(merged.added.as_ref(), &merged.metadata))
            && !is_deleting(sandbox)
        {
            self.sandboxes.change(sandbox, patch).await?;
        }
        Ok(())
    }

    /// `base` is the template's Pod metadata.
    pub(super) fn merge_pod_metadata(&self, claim: &DynamicObject, base: &Value) -> Result<Merged, Unmet> {
        let (mut metadata, mut added) = (json!({}), Vec::new());
        for field in FIELDS {
            let mut merged = texts(&base[field]);
            for (key, value) in texts(&claim.data["spec"]["additionalPodMetadata"][field]) {
                let invalid = |why| {
                    Unmet::new("InvalidMetadata", format!("additionalPodMetadata.{field}: {key} {why}"))
                };
                let checked =
                    if field == "labels" { self.check_label(&key, &value) } else { check_annotation(&key) };
                checked.map_err(invalid)?;
                match merged.insert(key.clone(), value.clone()) {
                    None => added.push(format!("{field}:{key}")),
                    Some(set) if set != value => return Err(invalid(format!("is {set:?} in the template"))),
                    Some(_) => {}
                }
            }
            metadata[field] = merged.into_iter().collect();
        }
        Ok(Merged { metadata, added: (!added.is_empty()).then(|| added.join(",")) })
    }

    fn check_label(&self, key: &str, value: &str) -> Result<(), String> {
        let namespace = self.model.operator.namespace.clone();
        let settings = self.settings.get(&Key { namespace, name: SETTINGS.into() });
        let listed =
            settings.as_ref().map_or("", |it| text(&it.data["data"]["allowed-label-domains"])).to_lowercase();
        let mut allowed: Vec<_> =
            listed.split([',', ' ', '\t', '\r', '\n']).filter(|it| !it.is_empty()).collect();
        if allowed.is_empty() {
            allowed.push(DEFAULT_LABEL_DOMAIN);
        }
        if !is_within(domain_of(key)?, &allowed) {
            return Err(format!("is not under {}", allowed.join(" or ")));
        }
        if !value.is_empty() && !is_label_word(value) {
            return Err(format!("cannot have the value {value:?}"));
        }
        Ok(())
    }
}

fn check_annotation(key: &str) -> Result<(), String> {
    if is_within(domain_of(key)?, &RESERVED_DOMAINS) && key != SAFE_TO_EVICT {
        return Err("is under a reserved domain".into());
    }
    Ok(())
}

/// Empty if it has none. A malformed key is refused here, before it costs the pool a member.
fn domain_of(key: &str) -> Result<&str, String> {
    let domain = key.split_once('/').map_or("", |(domain, _)| domain);
    if is_label_key(key) { Ok(domain) } else { Err("is not a valid key".into()) }
}

fn is_within(domain: &str, parents: &[&str]) -> bool {
    parents.iter().filter_map(|it| domain.strip_suffix(it)).any(|rest| rest.is_empty() || rest.ends_with('.'))
}
