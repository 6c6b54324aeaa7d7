//! Reading and writing objects of any kind. Every call has a deadline.

use std::time::Duration;

use anyhow::{Context, Result};
use kube::api::{Api, ApiResource, DynamicObject, Patch, PatchParams, PostParams};
use kube::core::GroupVersionKind;
use kube::{Client, ResourceExt};
use serde_json::{Value, json};

const TIMEOUT: Duration = Duration::from_secs(15);
const FIELD_MANAGER: &str = "hibernal-operator";

pub const CONFIG_MAP: Kind = Kind::new("", "ConfigMap", "configmaps");
pub const DEPLOYMENT: Kind = Kind::new("apps", "Deployment", "deployments");
pub const DISRUPTION_BUDGET: Kind = Kind::new("policy", "PodDisruptionBudget", "poddisruptionbudgets");
pub const LEASE: Kind = Kind::new("coordination.k8s.io", "Lease", "leases");
pub const NODE: Kind = Kind::new("", "Node", "nodes");
pub const POD: Kind = Kind::new("", "Pod", "pods");
pub const SECRET: Kind = Kind::new("", "Secret", "secrets");

#[derive(Clone, Copy)]
pub struct Kind {
    group: &'static str,
    version: &'static str,
    name: &'static str,
    plural: &'static str,
}

/// The objects of one kind, in a namespace or in the whole cluster.
#[derive(Clone)]
pub struct Objects {
    pub(super) api: Api<DynamicObject>,
    pub(super) resource: ApiResource,
}

impl Kind {
    pub const fn new(group: &'static str, name: &'static str, plural: &'static str) -> Self {
        Self { group, version: "v1", name, plural }
    }

    pub fn all(self, client: &Client) -> Objects {
        let resource = self.resource();
        Objects { api: Api::all_with(client.clone(), &resource), resource }
    }

    pub fn within(self, client: &Client, namespace: &str) -> Objects {
        let resource = self.resource();
        Objects { api: Api::namespaced_with(client.clone(), namespace, &resource), resource }
    }

    /// For the `ownerReferences` of what must go when `owner` does.
    pub fn owning(self, owner: &DynamicObject) -> Value {
        let (version, name) = (self.resource().api_version, owner.name_any());
        json!([{"apiVersion": version, "kind": self.name, "name": name, "uid": owner.uid(), "controller": true, "blockOwnerDeletion": true}])
    }

    fn resource(self) -> ApiResource {
        let kind = GroupVersionKind::gvk(self.group, self.version, self.name);
        ApiResource::from_gvk_with_plural(&kind, self.plural)
    }
}

impl Objects {
    pub async fn get(&self, name: &str) -> Result<Option<DynamicObject>> {
        self.call("read", name, self.api.get_opt(name)).await
    }

    /// `None` if it exists already.
    pub async fn create(&self, name: &str, fields: Value) -> Result<Option<DynamicObject>> {
        let object = serde_json::from_value(self.whole(name, fields))?;
        let create = async { unless_overtaken(self.api.create(&PostParams::default(), &object).await) };
        self.call("create", name, create).await
    }

    /// Makes the object if need be, and makes these the only fields that the operator has set.
    pub async fn apply(&self, name: &str, fields: Value) -> Result<DynamicObject> {
        let (options, patch) =
            (PatchParams::apply(FIELD_MANAGER).force(), Patch::Apply(self.whole(name, fields)));
        self.call("write", name, self.api.patch(name, &options, &patch)).await
    }

    /// `None` if the object has changed or gone since it was read.
    pub async fn change(&self, object: &DynamicObject, fields: Value) -> Result<Option<DynamicObject>> {
        let (name, patch) = (object.name_any(), guarded(object, fields));
        let change = async { unless_overtaken(self.api.patch(&name, &PatchParams::default(), &patch).await) };
        self.call("change", &name, change).await
    }

    /// It does nothing if the object has changed or gone since it was read.
    pub async fn change_status(&self, object: &DynamicObject, status: Value) -> Result<()> {
        let (name, patch) = (object.name_any(), guarded(object, json!({"status": status})));
        let change =
            async { unless_overtaken(self.api.patch_status(&name, &PatchParams::default(), &patch).await) };
        self.call("change the status of", &name, change).await.map(drop)
    }

    /// Says whether it is now as wanted, which it is not if it has changed since it was read.
    pub async fn set_finalizer(&self, object: &DynamicObject, name: &str, wanted: bool) -> Result<bool> {
        if object.finalizers().iter().any(|it| it == name) == wanted {
            return Ok(true);
        }
        let others = object.finalizers().iter().map(String::as_str).filter(|it| *it != name);
        let finalizers: Vec<_> = others.chain(wanted.then_some(name)).collect();
        Ok(self.change(object, json!({"metadata": {"finalizers": finalizers}})).await?.is_some())
    }

    fn whole(&self, name: &str, mut fields: Value) -> Value {
        fields["apiVersion"] = self.resource.api_version.as_str().into();
        fields["kind"] = self.resource.kind.as_str().into();
        fields["metadata"]["name"] = name.into();
        fields
    }

    async fn call<T>(
        &self,
        verb: &str,
        name: &str,
        call: impl Future<Output = kube::Result<T>>,
    ) -> Result<T> {
        let answer = match tokio::time::timeout(TIMEOUT, call).await {
            Ok(Err(kube::Error::Api(refusal))) => Err(anyhow::Error::msg(refusal.message)),
            Ok(answer) => answer.map_err(Into::into),
            Err(late) => Err(late.into()),
        };
        answer.with_context(|| format!("cannot {verb} {} {name}", self.resource.kind))
    }
}

pub fn is_deleting(object: &DynamicObject) -> bool {
    object.metadata.deletion_timestamp.is_some()
}

/// Empty for what is not a list.
pub fn items(list: &Value) -> &[Value] {
    list.as_array().map_or(&[], Vec::as_slice)
}

fn guarded(object: &DynamicObject, mut fields: Value) -> Patch<Value> {
    fields["metadata"]["resourceVersion"] = object.resource_version().into();
    Patch::Merge(fields)
}

fn unless_overtaken(reply: kube::Result<DynamicObject>) -> kube::Result<Option<DynamicObject>> {
    match reply {
        Err(kube::Error::Api(it)) if it.is_conflict() || it.is_already_exists() || it.is_not_found() => {
            Ok(None)
        }
        reply => reply.map(Some),
    }
}
