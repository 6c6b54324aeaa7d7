//! Keeping a template's NetworkPolicy, and holding back its Sandboxes while it has none.

use anyhow::{Result, bail};
use kube::ResourceExt;
use kube::api::DynamicObject;
use serde_json::{Value, json};

use super::Leader;
use super::children::{Parent, children_of, delete_children};
use super::reporting::{CREATE_PENDING, INVALID_CONFIGURATION, fault_in, verdict};
use super::resources::{TEMPLATE_REF_HASH, name_hash, template_name, text};
use crate::machinery::cache::{Key, Object};
use crate::machinery::conditions::{Unmet, condition_of};
use crate::machinery::objects::is_deleting;
use crate::machinery::patch;

/// The template's generation, and the version that its policy then got.
pub type Written = (Option<i64>, Option<String>);

impl Leader<'_> {
    pub(super) async fn keep_template(&self, mut template: Object) -> Result<()> {
        if is_deleting(&template) {
            return Ok(());
        }
        let hash = name_hash(&template);
        if template.labels().get(TEMPLATE_REF_HASH) != Some(&hash) {
            let patch = json!({"metadata": {"labels": {TEMPLATE_REF_HASH: hash}}});
            template = self.templates.change(&template, patch).await?;
        }
        let outcome = self.keep_policy(&template).await;
        let ready = verdict(&template, "Ready", "TemplateReady", fault_in(&outcome)?.as_ref());
        self.report(&self.templates, &template, json!({"conditions": [ready]})).await?;
        outcome
    }

    async fn keep_policy(&self, template: &DynamicObject) -> Result<()> {
        if !is_managed(template) {
            return delete_children(template, &self.policies).await;
        }
        let (name, spec) = (format!("{}-network-policy", template.name_any()), policy_spec(template));
        let parent = Parent { cache: &self.templates, object: template, label: TEMPLATE_REF_HASH };
        let mut policy = parent.child(&self.policies, &name, &|| json!({"spec": spec})).await?;
        let written = |policy: &Object| (template.metadata.generation, policy.resource_version());
        if self.written_policies.borrow().get(&Key::of(template)) != Some(&written(&policy)) {
            if let Some(patch) = patch::between(&policy.data["spec"], &spec) {
                policy = self.policies.change(&policy, json!({"spec": patch})).await?;
            }
            self.written_policies.borrow_mut().insert(Key::of(template), written(&policy));
        }
        Ok(())
    }

    /// A pool's template, once Sandboxes may be made from it.
    pub(super) async fn template_of(&self, pool: &DynamicObject) -> Result<Object> {
        let name = template_name(pool);
        let found = self.templates.find(&Key::beside(pool, name)).await?.filter(|it| !is_deleting(it));
        let Some(template) = found else {
            bail!(Unmet::new("TemplateNotFound", format!("there is no SandboxTemplate {name}")));
        };
        if !is_managed(&template) || !children_of(&template, &self.policies).is_empty() {
            return Ok(template);
        }
        let ready = condition_of(&template, "Ready");
        if ready["status"] != "False" || ready["observedGeneration"].as_i64() != template.metadata.generation
        {
            bail!(Unmet::new(CREATE_PENDING, format!("SandboxTemplate {name} has no NetworkPolicy yet")));
        }
        let reason =
            if ready["reason"] == INVALID_CONFIGURATION { INVALID_CONFIGURATION } else { "ReconcilerError" };
        bail!(Unmet::new(reason, format!("SandboxTemplate {name}: {}", text(&ready["message"]))))
    }
}

fn is_managed(template: &DynamicObject) -> bool {
    template.data["spec"]["networkPolicyManagement"] != "Unmanaged"
}

pub fn has_default_policy(template: &DynamicObject) -> bool {
    is_managed(template) && template.data["spec"]["networkPolicy"].is_null()
}

fn policy_spec(template: &DynamicObject) -> Value {
    let rules =
        if has_default_policy(template) { &default_rules() } else { &template.data["spec"]["networkPolicy"] };
    json!({
        "podSelector": {"matchLabels": {TEMPLATE_REF_HASH: name_hash(template)}},
        "policyTypes": ["Ingress", "Egress"],
        "ingress": rules["ingress"],
        "egress": rules["egress"],
    })
}

/// In from the router, and out to public addresses.
fn default_rules() -> Value {
    let router = json!({
        "namespaceSelector": {"matchLabels": {"kubernetes.io/metadata.name": "agent-sandbox-system"}},
        "podSelector": {"matchLabels": {"app": "sandbox-router"}},
    });
    let private = ["10.0.0.0/8", "172.16.0.0/12", "192.168.0.0/16", "169.254.0.0/16"];
    let public = json!([
        {"ipBlock": {"cidr": "0.0.0.0/0", "except": private}},
        {"ipBlock": {"cidr": "::/0", "except": ["fc00::/7", "fe80::/10"]}},
    ]);
    json!({"ingress": [{"from": [router]}], "egress": [{"to": public}]})
}
