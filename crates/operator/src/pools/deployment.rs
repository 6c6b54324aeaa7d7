//! The objects that a pool is made of.

use kube::ResourceExt;
use kube::api::DynamicObject;
use serde_json::{Value, json};

use super::Settings;
use super::resources::{POD_FINALIZER, POOL_LABEL, PoolSpec, WORKER_POOL, worker_labels};
use super::supplies::{CA_FILE, CA_MAP, STORAGE_SECRET};
use crate::machinery::objects::{CONFIG_MAP, DEPLOYMENT, DISRUPTION_BUDGET, Kind};

/// A drain ends when the last snapshot is in the bucket, so this is how long an outage of it may be.
const GRACE_SECONDS: u32 = 3600;
const DATA_DIR: &str = "/var/lib/hibernal";
const IDENTITY_DIR: &str = "/run/hibernal";
const FLAGS: &str = "--in-container --health-addr=0.0.0.0:8081 --metrics-addr=0.0.0.0:9090 \
    --advertise=$(POD_IP) --cpu=$(MILLICORES)m --memory=$(MEMORY) --worker-label=$(WORKER_LABELS) \
    --worker-namespace=$(POD_NAMESPACE) --worker-pod=$(POD_NAME) --worker-pod-uid=$(POD_UID) \
    --node-name=$(NODE_NAME)";
const POD_FACTS: [(&str, &str); 5] = [
    ("POD_IP", "status.podIP"),
    ("POD_NAME", "metadata.name"),
    ("POD_NAMESPACE", "metadata.namespace"),
    ("POD_UID", "metadata.uid"),
    ("NODE_NAME", "spec.nodeName"),
];

/// By kind and name, in the order in which they must be made.
pub fn objects(
    pool: &DynamicObject,
    spec: &PoolSpec,
    runtime_flags: Vec<String>,
    settings: &Settings,
) -> [(Kind, String, Value); 3] {
    let name = pool.name_any();
    let helper = format!("hibernal-pool-{name}");
    let metadata = json!({"labels": {POOL_LABEL: name}, "ownerReferences": WORKER_POOL.owning(pool)});
    let selector = json!({"matchLabels": {POOL_LABEL: name}});
    // Outside the Pod's template, so that changing them moves no actor.
    let labels: Vec<_> = worker_labels(pool).iter().map(|(key, value)| format!("{key}={value}")).collect();
    let map = json!({"metadata": metadata, "data": {"labels": labels.join(",")}});
    let budget =
        json!({"maxUnavailable": 1, "unhealthyPodEvictionPolicy": "AlwaysAllow", "selector": selector});
    let deployment = json!({
        "replicas": spec.replicas,
        "selector": selector,
        "revisionHistoryLimit": 2,
        "strategy": {"rollingUpdate": {"maxUnavailable": 0, "maxSurge": "25%"}},
        "template": pod(&name, spec, container(&name, spec, &helper, runtime_flags, settings), settings),
    });
    [
        (CONFIG_MAP, helper.clone(), map),
        (DISRUPTION_BUDGET, helper, json!({"metadata": metadata, "spec": budget})),
        (DEPLOYMENT, name, json!({"metadata": metadata, "spec": without_nulls(deployment)})),
    ]
}

fn pod(pool: &str, spec: &PoolSpec, container: Value, settings: &Settings) -> Value {
    let (template, extras) = (&spec.template, &settings.extras);
    let (mut labels, mut annotations) = (template.labels.clone(), template.annotations.clone());
    labels.insert(POOL_LABEL.into(), pool.into());
    // The autoscaler would otherwise keep every Node that has a Pod with local storage.
    annotations.entry("cluster-autoscaler.kubernetes.io/safe-to-evict".into()).or_insert("true".into());
    let token = json!({"audience": hibernal_api::cluster::TOKEN_AUDIENCE, "expirationSeconds": 3600, "path": "token"});
    let identity = json!([{"serviceAccountToken": token}, {"configMap": {"name": CA_MAP}}]);
    let volumes = [
        json!({"name": "data", "emptyDir": {}}),
        json!({"name": "identity", "projected": {"sources": identity}}),
    ];
    json!({
        "metadata": {"labels": labels, "annotations": annotations, "finalizers": [POD_FINALIZER]},
        "spec": {
            "containers": [container],
            "volumes": ([&volumes, &extras.volumes[..]].concat()),
            "imagePullSecrets": extras.image_pull_secrets,
            "serviceAccountName": template.account(),
            "automountServiceAccountToken": false,
            "enableServiceLinks": false,
            // Sandboxes are nobody's children, and the Pod's first process reaps them.
            "shareProcessNamespace": true,
            "terminationGracePeriodSeconds": GRACE_SECONDS,
            "nodeSelector": template.node_selector,
            "tolerations": template.tolerations,
            "priorityClassName": template.priority_class_name,
            "affinity": {"nodeAffinity": template.node_affinity},
        },
    })
}

fn container(
    pool: &str,
    spec: &PoolSpec,
    map: &str,
    runtime_flags: Vec<String>,
    settings: &Settings,
) -> Value {
    let extras = &settings.extras;
    let mut args = vec![
        "node".into(),
        format!("--control={}", settings.control),
        format!("--worker-pool={pool}"),
        format!("--data-dir={DATA_DIR}"),
        format!("--ca-file={IDENTITY_DIR}/{CA_FILE}"),
        format!("--service-account-token-file={IDENTITY_DIR}/token"),
    ];
    args.extend(FLAGS.split_whitespace().map(String::from));
    // Passing the Pod's memory limit would end every actor in it.
    if !extras.args.iter().any(|flag| flag.starts_with("--overcommit")) {
        args.push("--overcommit=1".into());
    }
    // The kubelet would read a URL's `$` as its own.
    args.extend(runtime_flags.iter().map(|flag| flag.replace('$', "$$")).chain(extras.args.clone()));

    let variable = |name, source| json!({"name": name, "valueFrom": source});
    let limit = |name: &str, unit: &str| json!({"resourceFieldRef": {"resource": name, "divisor": unit}});
    let mut env: Vec<_> =
        POD_FACTS.map(|(name, path)| variable(name, json!({"fieldRef": {"fieldPath": path}}))).into();
    env.extend([
        variable("MILLICORES", limit("limits.cpu", "1m")),
        variable("MEMORY", limit("limits.memory", "1")),
        variable("WORKER_LABELS", json!({"configMapKeyRef": {"name": map, "key": "labels"}})),
    ]);
    let resources = &spec.template.resources;
    if let Some(bound) =
        ["limits", "requests"].iter().find(|it| !resources[it]["ephemeral-storage"].is_null())
    {
        env.push(variable("DISK", limit(&format!("{bound}.ephemeral-storage"), "1")));
        args.push("--disk=$(DISK)".into());
    }
    env.extend(extras.env.clone());
    let mounts = [
        json!({"name": "data", "mountPath": DATA_DIR}),
        json!({"name": "identity", "mountPath": IDENTITY_DIR, "readOnly": true}),
    ];
    let ports = [("health", 8081), ("calls", 8444), ("relay", 8445), ("metrics", 9090)];
    let ready = json!({"path": "/readyz", "port": "health"});
    json!({
        "name": "node",
        "image": spec.worker_image,
        "command": ["hibernal"],
        "args": args,
        "env": env,
        "envFrom": settings.storage_secret.as_ref().map(|_| json!([{"secretRef": {"name": STORAGE_SECRET}}])),
        "ports": ports.map(|(name, port)| json!({"name": name, "containerPort": port})),
        "resources": spec.template.resources,
        "securityContext": {"privileged": true, "runAsUser": 0},
        "terminationMessagePolicy": "FallbackToLogsOnError",
        "volumeMounts": ([&mounts, &extras.volume_mounts[..]].concat()),
        // There is no liveness probe: a restart ends every actor that it runs.
        "readinessProbe": {"httpGet": ready, "periodSeconds": 1, "timeoutSeconds": 5, "failureThreshold": 5},
    })
}

/// To apply a null is to claim the field.
fn without_nulls(value: Value) -> Value {
    match value {
        Value::Object(fields) => {
            let given = fields.into_iter().filter(|(_, value)| !value.is_null());
            given.map(|(name, value)| (name, without_nulls(value))).collect()
        }
        Value::Array(items) => items.into_iter().map(without_nulls).collect(),
        other => other,
    }
}
