//! Reading and writing objects of any kind. Every call has a deadline.

use std::time::Duration;

use anyhow::{Context, Result};
use kube::api::{
    Api, ApiResource, DeleteParams, DynamicObject, ListParams, Patch, PatchParams, PostParams, Preconditions,
};
use kube::core::{GroupVersionKind, Request, Status};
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

#[derive(Clone, Copy, PartialEq)]
pub struct Kind {
    group: &'static str,
    version: &'static str,
    pub name: &'static str,
    plural: &'static str,
}

/// The API server's answer to a call that it would not carry out.
#[derive(Debug)]
pub struct Refusal(Box<Status>);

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

    pub const fn at(self, version: &'static str) -> Self {
        Self { version, ..self }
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

    pub fn resource(self) -> ApiResource {
        let kind = GroupVersionKind::gvk(self.group, self.version, self.name);
        ApiResource::from_gvk_with_plural(&kind, self.plural)
    }
}

impl Refusal {
    /// Whether what was sent is at fault, so that sending it again is of no use.
    pub fn is_invalid(&self) -> bool {
        self.0.is_invalid() || self.0.code == 400
    }
}

impl std::fmt::Display for Refusal {
    fn fmt(&self, out: &mut std::fmt::Formatter) -> std::fmt::Result {
        out.write_str(&self.0.message)
    }
}

impl std::error::Error for Refusal {}

impl Objects {
    pub async fn get(&self, name: &str) -> Result<Option<DynamicObject>> {
        self.call("read", name, self.api.get_opt(name)).await
    }

    /// Those that a label selector matches.
    pub async fn list(&self, labels: &str) -> Result<Vec<DynamicObject>> {
        Ok(self.call("list each", labels, self.api.list(&ListParams::default().labels(labels))).await?.items)
    }

    /// `None` if it exists already.
    pub async fn create(&self, name: &str, fields: Value) -> Result<Option<DynamicObject>> {
        let (url, object) = (self.api.resource_url(), serde_json::to_vec(&self.whole(name, fields))?);
        let mut request = Request::new(url).create(&PostParams::default(), object)?;
        // A misspelt field must not be dropped in silence, and `PostParams` cannot say so.
        *request.uri_mut() = format!("{url}?fieldValidation=Strict").parse()?;
        let create = async { unless_overtaken(self.api.clone().into_client().request(request).await) };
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
        let strictly = PatchParams::default().validation_strict();
        let change = async { unless_overtaken(self.api.patch(&name, &strictly, &patch).await) };
        self.call("change", &name, change).await
    }

    /// `None` if the object has changed or gone since it was read.
    pub async fn change_status(
        &self,
        object: &DynamicObject,
        status: Value,
    ) -> Result<Option<DynamicObject>> {
        let (name, patch) = (object.name_any(), guarded(object, json!({"status": status})));
        let change =
            async { unless_overtaken(self.api.patch_status(&name, &PatchParams::default(), &patch).await) };
        self.call("change the status of", &name, change).await
    }

    /// For a built-in kind, whose other conditions stay as their own writers have them.
    pub async fn set_condition(&self, object: &DynamicObject, condition: Value) -> Result<()> {
        let (name, options) = (object.name_any(), PatchParams::default());
        let patch = json!({"metadata": {"uid": object.uid()}, "status": {"conditions": [condition]}});
        let patch = Patch::Strategic(patch);
        self.call("change the status of", &name, self.api.patch_status(&name, &options, &patch))
            .await
            .map(drop)
    }

    /// Says whether it did, which it does not if the object has changed or gone since it was read.
    pub async fn delete(&self, object: &DynamicObject, mut how: DeleteParams) -> Result<bool> {
        let name = object.name_any();
        how.preconditions =
            Some(Preconditions { resource_version: object.resource_version(), uid: object.uid() });
        let delete = async { unless_overtaken(self.api.delete(&name, &how).await) };
        Ok(self.call("delete", &name, delete).await?.is_some())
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
            Ok(Err(kube::Error::Api(refusal))) => Err(anyhow::Error::new(Refusal(refusal))),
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

fn unless_overtaken<T>(reply: kube::Result<T>) -> kube::Result<Option<T>> {
    match reply {
        Err(kube::Error::Api(it)) if it.is_conflict() || it.is_already_exists() || it.is_not_found() => {
            Ok(None)
        }
        reply => reply.map(Some),
    }
}
