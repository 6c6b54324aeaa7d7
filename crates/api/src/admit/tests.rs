use std::fmt::Debug;

use super::*;
use crate::{ate, hibernal, manifest};

const DIGEST: &str = "sha256:0123456789abcdef0123456789abcdef0123456789abcdef0123456789abcdef";
const UID: &str = "6f1c2a34-0b5d-4e7f-8a90-123456789abc";

const TEMPLATE: &str = "
metadata: {atespace: demo, name: app, uid: mine, version: 7}
status: {goldenSnapshotStatus: {errorMessage: mine}}
containers:
- name: main
  image: app@DIGEST
  wakeupProbe: {httpGet: {port: 80}}
  volumeMounts: [{name: data, mountPath: /data}, {name: info, mountPath: /run/ate}]
  #container
volumes:
- {name: data, durableDir: {}}
- name: info
  systemInfo: {dataSources: [{actorMetadata: {items: [{field: 1, path: me}, {field: 3, path: uid}]}}]}
resources: {limits: {cpuMillicores: 1000, memoryBytes: 1Gi}}
#template
";

/// The template above with one piece of text replaced.
fn create(from: &str, to: &str) -> ate::CreateActorTemplateRequest {
    assert!(TEMPLATE.contains(from), "{from}");
    let text = TEMPLATE.replacen(from, to, 1).replace("DIGEST", DIGEST);
    let template = manifest::read::<ate::ActorTemplate>("test", text.as_bytes()).unwrap().remove(0).message;
    ate::CreateActorTemplateRequest { actor_template: Some(template) }
}

fn plainly<R: Admit>(request: R) -> Result<R, Status> {
    admit(Request::new(request), &Gates::default())
}

#[track_caller]
fn assert_refused<R: Admit + Debug>(request: R, path: &str, fix: &str) {
    let status = plainly(request).expect_err(path);
    assert_eq!(status.code(), tonic::Code::InvalidArgument);
    let message = status.message();
    assert!(message.starts_with(&format!("{path}: ")) && message.contains(fix), "{path}, {fix}: {message}");
}

fn reference(atespace: &str, name: &str) -> Option<ate::ObjectRef> {
    Some(ate::ObjectRef { atespace: atespace.into(), name: name.into() })
}

fn metadata(atespace: &str, uid: &str, version: i64) -> Option<ate::ResourceMetadata> {
    let (atespace, name, uid) = (atespace.into(), "a".into(), uid.into());
    Some(ate::ResourceMetadata { atespace, name, uid, version, ..Default::default() })
}

#[test]
fn a_new_template_loses_server_fields_and_gains_defaults() {
    let template = plainly(create("", "")).unwrap().actor_template.unwrap();
    let metadata = template.metadata.unwrap();
    assert_eq!((metadata.uid.as_str(), metadata.version, template.status), ("", 0, None));
    let config = template.snapshot_config.unwrap();
    assert_eq!(config.preferred_fidelity(), ate::SnapshotFidelity::Memory);
    assert_eq!(config.golden_snapshot_config.unwrap().mode(), ate::GoldenSnapshotMode::Enabled);
    let probe = template.containers[0].wakeup_probe.clone().unwrap();
    assert_eq!((probe.timeout_seconds, probe.http_get.unwrap().path.as_str()), (30, "/"));
}

#[test]
fn templates_at_the_edge_of_the_rules_pass() {
    for (from, to) in [
        ("httpGet", "tcpSocket"),
        ("/data", "/dev/shm"),
        ("/data", "/run/ate2"),
        ("/data", "/system"),
        ("1Gi", "1, diskBytes: 1Ti, processes: 8"),
        ("durableDir: {}", "image: {reference: 'localhost:5000/a/b:v1@DIGEST'}"),
        ("#container", "resources: {limits: {}}"),
        ("#container", "securityContext: {capabilities: {add: [NET_RAW], drop: [ALL]}}"),
        ("#template", "workerSelector: {matchLabels: {example.com/Pool_1: ''}}"),
        ("#template", "snapshotsConfig: {storageLocation: 'gs://b/'}"),
        ("#template", "snapshotsConfig: {storageLocation: 's3://b/prefix'}"),
        ("#template", "policy: {freezeAfter: 100ms, suspendAfter: 0s, deleteAfter: 10y, keepSnapshots: 14}"),
    ] {
        plainly(create(from, to)).unwrap();
    }
}

#[test]
fn each_broken_template_rule_names_its_field() {
    let many_args = format!("args: [{}]", "a, ".repeat(65));
    let long_value = format!("env: [{{name: A, value: {}}}]", "v".repeat(32769));
    let deep_path = format!("path: {}a", "a/".repeat(16));
    let capabilities = |changes| format!("securityContext: {{capabilities: {{{changes}}}}}");
    #[rustfmt::skip]
    let cases = [
        ("atespace: demo, ", "", "metadata.atespace", "required"),
        ("name: app", "name: App", "metadata.name", "a-z"),
        ("app@DIGEST", "app:v1", "containers[0].image", "no digest"),
        ("app@DIGEST", "app@sha256:abc", "containers[0].image", "64"),
        ("app@DIGEST", "https://app@DIGEST", "containers[0].image", "not an image reference"),
        ("app@DIGEST", "${IMAGE}", "containers[0].image", "${IMAGE} was not expanded"),
        ("#container", &many_args, "containers[0].args", "0 to 64"),
        ("#container", r#"command: ["a\0"]"#, "containers[0].command[0]", "NUL"),
        ("#container", r#"env: [{name: A, value: "\0"}]"#, "containers[0].env[0].value", "NUL"),
        ("#container", &long_value, "containers[0].env[0].value", "32768"),
        ("#container", "env: [{name: A=b}]", "containers[0].env[0].name", "'='"),
        ("#container", "env: [{name: A}, {name: A}]", "containers[0].env[1].name", "repeats"),
        ("#container", "resources: {limits: {memoryBytes: 1}}", "containers[0].resources.limits.memory_bytes", "from 16777216"),
        ("#container", "resources: {limits: {memoryBytes: 2Gi}}", "containers[0].resources.limits.memory_bytes", "the template's limit"),
        ("#container", "resources: {limits: {cpuMillicores: 9}}", "containers[0].resources.limits.cpu_millicores", "from 10"),
        ("#container", "resources: {limits: {processes: 9}}", "containers[0].resources.limits", "not supported yet"),
        ("#container", &capabilities("add: [ALL]"), "containers[0].security_context.capabilities.add[0]", "list"),
        ("#container", &capabilities("add: [CAP_KILL]"), "containers[0].security_context.capabilities.add[0]", "prefix"),
        ("#container", &capabilities("drop: [net_raw]"), "containers[0].security_context.capabilities.drop[0]", "NET_RAW?"),
        ("  #container", "- {name: main, image: a@DIGEST}", "containers[1].name", "repeats"),
        ("httpGet: {port: 80}", "", "containers[0].wakeup_probe", "exactly one"),
        ("{port: 80}", "{port: 80}, tcpSocket: {port: 80}", "containers[0].wakeup_probe", "exactly one"),
        ("{port: 80}", "{port: 80}, timeoutSeconds: 3601", "containers[0].wakeup_probe.timeout_seconds", "3600"),
        ("port: 80", "port: 65536", "containers[0].wakeup_probe.http_get.port", "65535"),
        ("port: 80", "port: 80, path: up", "containers[0].wakeup_probe.http_get.path", "'/'"),
        ("port: 80", "port: 80, path: '/?a'", "containers[0].wakeup_probe.http_get.path", "query"),
        ("port: 80", "port: 80, path: /a b", "containers[0].wakeup_probe.http_get.path", "space"),
        ("name: data", "name: dta", "containers[0].volume_mounts[0].name", "did you mean data?"),
        ("/data", "/run", "containers[0].volume_mounts[1].mount_path", "overlaps"),
        ("{name: data, mountPath: /data}, ", "", "volumes[0]", "no container mounts"),
        ("name: info\n", "name: data\n", "volumes[1].name", "repeats"),
        ("durableDir: {}", "durableDir: null", "volumes[0]", "exactly one"),
        ("durableDir", "external", "volumes[0].external", "preview"),
        ("durableDir: {}", "image: {reference: a}", "volumes[0].image.reference", "no digest"),
        ("[{actorMetadata", "[{trustBundle: {}}, {actorMetadata", "volumes[1].system_info.data_sources[0].trust_bundle.names", "1 to 8"),
        ("]}}]", "]}}, {actorMetadata: {}}]", "volumes[1].system_info.data_sources[1].actor_metadata", "only one"),
        ("field: 3", "field: 1", "volumes[1].system_info.data_sources[0].actor_metadata.items[1].field", "repeats"),
        ("field: 3", "field: 0", "volumes[1].system_info.data_sources[0].actor_metadata.items[1].field", "required"),
        ("path: uid", "path: ../uid", "volumes[1].system_info.data_sources[0].actor_metadata.items[1].path", "relative"),
        ("path: uid", "path: me/uid", "volumes[1].system_info.data_sources[0].actor_metadata.items[1].path", "overlaps"),
        ("path: uid", &deep_path, "volumes[1].system_info.data_sources[0].actor_metadata.items[1].path", "16"),
        ("cpuMillicores: 1000, ", "", "resources.limits.cpu_millicores", "required"),
        ("1000", "1000000", "resources.limits.cpu_millicores", "999999"),
        ("1Gi", "0", "resources.limits.memory_bytes", "above 0"),
        ("1Gi", "1Gi, diskBytes: 15Mi", "resources.limits.disk_bytes", "16777216"),
        ("1Gi", "1Gi, processes: 7", "resources.limits.processes", "8 to 32768"),
        ("#template", "workerSelector: {}", "worker_selector.match_labels", "1 to 10"),
        ("#template", "workerSelector: {matchLabels: {a: b c}}", "worker_selector.match_labels[\"a\"]", "value"),
        ("#template", "workerSelector: {matchLabels: {A/b: c}}", "worker_selector.match_labels[\"A/b\"]", "key"),
        ("#template", "goldenEgressPolicy: {}", "golden_egress_policy", "in preview"),
        ("#template", "preV1: {sandboxClass: kata}", "pre_v1.sandbox_class", "gvisor or microvm"),
        ("#template", "snapshotsConfig: {storageLocation: 'https://b/'}", "snapshot_config.storage_location", "s3://BUCKET"),
        ("#template", "policy: {freezeAfter: 99ms}", "policy.freeze_after", "100ms to 10years"),
        ("#template", "policy: {suspendAfter: 3653d}", "policy.suspend_after", "100ms to 10years"),
        ("#template", "policy: {deleteAfter: 999ms}", "policy.delete_after", "1s to"),
        ("#template", "policy: {checkpointEvery: 999ms}", "policy.checkpoint_every", "1s to"),
        ("#template", "policy: {keepSnapshots: 15}", "policy.keep_snapshots", "0 to 14"),
        ("#template", "snapshotsConfig: {storageLocation: 'gs://${B}/'}", "snapshot_config.storage_location", "${B} was not"),
    ];
    for (from, to, path, fix) in cases {
        assert_refused(create(from, to), &format!("actor_template.{path}"), fix);
    }
    for bad in ["/", "data", "/a/", "/a//b", "/a/../b", "'/a:b'", "/dev", "/proc", "/sys/fs", "/.hibernal/a"]
    {
        assert_refused(create("/data", bad), "actor_template.containers[0].volume_mounts[0].mount_path", "");
    }
}

#[test]
fn a_storage_location_needs_both_the_gate_and_the_header() {
    let passes = |gates: &str, header: &str| {
        let mut request = Request::new(create("#template", "snapshotConfig: {storageLocation: 'file:///a'}"));
        request.metadata_mut().insert(PREVIEW_HEADER, header.parse().unwrap());
        admit(request, &gates.parse().unwrap()).is_ok()
    };
    assert!(passes("ALL", "true") && passes("ExternalVolumes,PerTemplateSnapshotLocation", "true"));
    assert!(!passes("ALL", "false") && !passes("", "true") && !passes("ExternalVolumes", "true"));
    let unknown = "ExternalVolume".parse::<Gates>().unwrap_err();
    assert!(unknown.to_string().ends_with("did you mean ExternalVolumes?"));
}

#[test]
fn references_are_checked_for_their_scope() {
    assert_refused(ate::GetActorRequest::default(), "actor", "required");
    assert_refused(ate::ResumeActorRequest { actor: reference("", "a") }, "actor.atespace", "required");
    assert_refused(ate::GetAtespaceRequest { atespace: reference("a", "a") }, "atespace.atespace", "global");
    assert_refused(ate::DrainWorkerRequest { worker: reference("", "A") }, "worker.name", "a-z");
    let logs = hibernal::StreamLogsRequest { actor: reference("a", "a"), ..Default::default() };
    assert_eq!(plainly(logs.clone()).unwrap().source(), hibernal::LogSource::Containers);
    assert_refused(hibernal::StreamLogsRequest { container: "../a".into(), ..logs }, "container", "a-z");
    assert_refused(hibernal::PullImageRequest::default(), "reference", "required");
}

#[test]
fn updates_need_a_uid_and_a_version() {
    let actor = |uid, version| {
        let (metadata, actor_template) = (metadata("demo", uid, version), reference("other", "t"));
        Some(ate::Actor { metadata, actor_template, ..Default::default() })
    };
    assert_refused(ate::UpdateActorRequest { actor: actor("", 1) }, "actor.metadata.uid", "required");
    assert_refused(ate::UpdateActorRequest { actor: actor(UID, 0) }, "actor.metadata.version", "required");
    assert_eq!(plainly(ate::UpdateActorRequest { actor: actor(UID, 1) }).unwrap().actor, actor(UID, 1));
    assert_eq!(plainly(ate::CreateActorRequest { actor: actor(UID, 1) }).unwrap().actor, actor("", 0));

    let worker = Some(ate::Worker { metadata: metadata("", UID, 1), ..Default::default() });
    assert_refused(ate::UpdateWorkerRequest { worker }, "worker.worker_namespace", "required");
}

#[test]
fn an_actors_policy_is_checked() {
    let create = |seconds, nanos| {
        let delete_after = Some(prost_types::Duration { seconds, nanos });
        let policy = Some(ate::Policy { delete_after, ..Default::default() });
        let (metadata, actor_template) = (metadata("demo", "", 0), reference("demo", "t"));
        ate::CreateActorRequest {
            actor: Some(ate::Actor { metadata, actor_template, policy, ..Default::default() }),
        }
    };
    plainly(create(1, 0)).unwrap();
    for (seconds, nanos) in [(-1, 0), (2, -1), (1, 1_000_000_000), (i64::MAX, 0)] {
        assert_refused(create(seconds, nanos), "actor.policy.delete_after", "use 0s, or");
    }
}

#[test]
fn a_tag_needs_a_scope_and_an_actor_beside_it() {
    let tag = |scope: ate::TagScope, source_actor| {
        let status = Some(ate::TagStatus::default());
        Some(ate::Tag { metadata: metadata("demo", "", 0), status, scope: scope.into(), source_actor })
    };
    let create = |scope, source| ate::CreateTagRequest { tag: tag(scope, source), ..Default::default() };
    let (published, source) = (ate::TagScope::Published, reference("demo", "a"));
    assert_eq!(plainly(create(published, source.clone())).unwrap().tag.unwrap().status, None);
    assert_refused(create(ate::TagScope::Unspecified, source.clone()), "tag.scope", "required");
    assert_refused(create(published, None), "tag.source_actor", "required");
    assert_refused(create(published, reference("other", "a")), "tag.source_actor.atespace", "publish");
    assert_refused(ate::UpdateTagRequest { tag: tag(published, source) }, "tag.metadata.uid", "required");
    assert_refused(ate::GetTagRequest { tag: reference("", "a") }, "tag.atespace", "required");
    assert_refused(ate::DeleteTagRequest::default(), "tag", "required");
}

#[test]
fn snapshot_and_tier_requests_are_bounded() {
    let actor = || reference("demo", "a");
    let checkpoint = plainly(hibernal::CheckpointActorRequest { actor: actor(), mode: 0 }).unwrap();
    assert_eq!(checkpoint.mode(), ate::DurabilityMode::Asynchronous);
    assert_refused(hibernal::RollBackActorRequest { actor: actor(), generation: 0 }, "generation", "above 0");

    let fork = |names| hibernal::ForkActorRequest { actor: actor(), names, ..Default::default() };
    let numbered = |count| (0..count).map(|number| format!("c{number}")).collect();
    plainly(fork(numbered(1000))).unwrap();
    assert_refused(fork(numbered(0)), "names", "1 to 1000");
    assert_refused(fork(numbered(1001)), "names", "1 to 1000");
    assert_refused(fork(vec!["b".into(), "b".into()]), "names[1]", "repeats");
    assert_refused(fork(vec!["B".into()]), "names[0]", "a-z");

    for tier in [ate::Tier::Unspecified, ate::Tier::Running, ate::Tier::Resident] {
        assert_refused(
            hibernal::DemoteActorRequest { actor: actor(), tier: tier.into() },
            "tier",
            "TIER_LOCAL",
        );
    }

    let hold = |name: &str, seconds| {
        let duration = Some(prost_types::Duration { seconds, nanos: 0 });
        hibernal::HoldActorRequest { actor: actor(), name: name.into(), duration }
    };
    plainly(hold("job", 0)).and(plainly(hold("job", 86_400))).unwrap();
    assert_refused(hold("job", 86_401), "duration", "1day");
    assert_refused(hold("", 1), "name", "required");

    let preview = hibernal::PreviewTemplateChangeRequest { actor: actor(), actor_template: None };
    assert_refused(preview, "actor_template", "required");
    plainly(hibernal::RetireRuntimeRequest { name: "guest-0a1b".into() }).unwrap();
    assert_refused(hibernal::RetireRuntimeRequest { name: "runsc-../a".into() }, "name", "get runtimes");
}

#[test]
fn options_are_bounded() {
    let list = |page_size| ate::ListActorsRequest {
        selector: None,
        uid: String::new(),
        atespace: String::new(),
        options: Some(ate::ListOptions { page_size, ..Default::default() }),
    };
    for (asked, given) in [(0, 1000), (1, 1), (1001, 1000)] {
        assert_eq!(plainly(list(asked)).unwrap(), list(given));
    }
    assert_refused(list(-1), "options.page_size", "negative");
    let options = Some(ate::DeleteOptions { version: 0, uid: "nope".into() });
    assert_refused(ate::DeleteActorRequest { actor: reference("a", "a"), options }, "options.uid", "UUID");
}

#[test]
fn environment_values_stay_out_of_debug_output() {
    let printed = format!("{:?}", create("#container", "env: [{name: KEY, value: hunter2}]"));
    assert!(printed.contains("KEY") && !printed.contains("hunter2"));
}
