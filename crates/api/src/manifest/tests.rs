use super::*;
use crate::admit::{Gates, admit};
use crate::ate;

const IMAGE: &str = "app@sha256:0123456789abcdef0123456789abcdef0123456789abcdef0123456789abcdef";

const OLD_SPELLING: &str = r#"
metadata: {atespace: books, name: writer}
workerSelector: {matchLabels: {pool: writers}}
containers:
- name: main
  image: ${IMAGE}
  readyz: {httpGet: {path: /up, port: 9000}, timeoutSeconds: 45}
resources:
  limits:
  - {name: cpu, quantity: "2"}
  - {name: memory, quantity: 4Gi}
snapshotsConfig:
  onPause: SNAPSHOT_CONTENT_SCOPE_FULL
  onCommit: SNAPSHOT_CONTENT_SCOPE_DATA
  storageLocation: file:///srv/books/
sandboxConfig: {sandboxClass: SANDBOX_CLASS_GVISOR, configName: books}
"#;

fn sample() -> String {
    include_str!("../../../../examples/counter/template.yaml").replace("${IMAGE}", IMAGE)
}

fn all(text: &str) -> Vec<ActorTemplate> {
    let documents =
        read::<ActorTemplate>("t.yaml", text.as_bytes()).unwrap_or_else(|error| panic!("{error}\n{text}"));
    documents.into_iter().map(|document| document.message).collect()
}

fn one(text: &str) -> ActorTemplate {
    let [template] = all(text).try_into().unwrap();
    template
}

fn refusal(text: impl AsRef<[u8]>) -> String {
    read::<ActorTemplate>("t.yaml", text.as_ref()).unwrap_err().to_string()
}

fn admitted(template: ActorTemplate) -> ActorTemplate {
    let request = tonic::Request::new(ate::CreateActorTemplateRequest { actor_template: Some(template) });
    admit(request, &Gates::default()).unwrap().actor_template.unwrap()
}

fn limits(text: &str) -> ate::Resources {
    one(&format!("resources: {{limits: {text}}}")).resources.unwrap().limits.unwrap()
}

#[test]
fn the_sample_is_a_valid_v1_template() {
    let template = admitted(one(&sample()));
    assert_eq!(template.pre_v1, None);
    assert_eq!(template.resources.unwrap().limits.unwrap().memory_bytes, 1 << 30);
    assert_eq!(template.volumes[0].durable_dir, Some(ate::DurableDirVolumeSource {}));
}

#[test]
fn how_a_file_was_saved_makes_no_difference() {
    let (text, clean) = (sample(), one(&sample()));
    let json = to_json(&clean).unwrap();
    for variant in [
        text.replace('\n', "\r\n"),
        format!("\u{feff}{text}"),
        format!("\u{feff}# caf\u{e9} \u{1f600}\r\n{}", text.replace('\n', "\r\n")),
        format!("---\n---\n# nothing\n---\n{text}...\n---\n"),
        text.replace("wakeupProbe", "wakeup_probe").replace("port: 80", "port: \"80\""),
        text.replace("1Gi", "1073741824").replace("2000", "2000m"),
        json.replace("  ", "\t"),
        json.replace(['\n', ' '], ""),
        format!("\u{feff}[{}]", json.replace('\n', "\r\n")),
    ] {
        assert_eq!(one(&variant), clean, "{variant}");
    }
    assert_eq!(all(&format!("{text}---\n{json}---\n{text}")), vec![clean; 3]);
}

#[test]
fn scalars_keep_the_text_that_was_typed() {
    let words =
        ["1.10", "010", "0x1F", "1e3", "1_000", "+5", "no", "TRUE", ".inf", "1e999", "-0", "2026-01-01"];
    let long = "123456789012345678901234567890123456789012345";
    let template = one(&format!(
        "# \u{e9}\ncontainers:\n- &base\n  args: [{}, {long}]\n  env: [{{name: V, value: &v 3.10 }}]\n\
         - <<: *base\n  command:\n  - *v # alias\n  - \"\\ud83d\\ude00\"",
        words.join(", ")
    ));
    for container in &template.containers {
        assert_eq!(container.args, [&words[..], &[long]].concat());
        assert_eq!(container.env[0].value, "3.10");
    }
    assert_eq!(template.containers[1].command, ["3.10", "\u{1f600}"]);
}

#[test]
fn limits_take_numbers_and_quantities() {
    let expected = ate::Resources { cpu_millicores: 500, memory_bytes: 512 << 20, ..Default::default() };
    assert_eq!(limits("{cpuMillicores: 500m, memoryBytes: 512Mi}"), expected);
    assert_eq!(limits("{cpuMillicores: '500', memoryBytes: 536870912}"), expected);
    assert_eq!(limits("[{name: cpu, quantity: 0.5}, {name: memory, quantity: 536870912}]"), expected);
    assert_eq!(limits("{diskBytes: 1e9}").disk_bytes, 1_000_000_000);
}

#[test]
fn old_spellings_become_v1() {
    let expected = format!(
        "metadata: {{atespace: books, name: writer}}
workerSelector: {{matchLabels: {{pool: writers}}}}
containers: [{{name: main, image: {IMAGE}, wakeupProbe: {{httpGet: {{path: /up, port: 9000}}, timeoutSeconds: 45}}}}]
resources: {{limits: {{cpuMillicores: 2000, memoryBytes: 4294967296}}}}
snapshotConfig: {{preferredFidelity: SNAPSHOT_FIDELITY_VOLUMES, storageLocation: 'file:///srv/books/'}}
preV1: {{sandboxClass: gvisor, configName: books}}"
    );
    assert_eq!(admitted(one(&OLD_SPELLING.replace("${IMAGE}", IMAGE))), admitted(one(&expected)));

    let external = one("volumes: [{externalVolumeTemplate: {capacity: 1Ki, storageClassName: ssd}}]");
    let v1 = "volumes: [{external: {template: {capacityBytes: 1024, storageClassName: ssd}}}]\npreV1: {}";
    assert_eq!(external, one(v1));
}

#[test]
fn any_one_old_spelling_marks_the_template() {
    for text in [
        "containers: [{readyz: {}}]",
        "resources: {limits: []}",
        "snapshotsConfig: {}",
        "snapshotConfig: {onPause: SNAPSHOT_CONTENT_SCOPE_FULL}",
        "sandboxConfig:",
    ] {
        assert!(one(text).pre_v1.is_some(), "{text}");
    }
}

#[test]
fn mistakes_name_the_file_line_field_and_fix() {
    #[rustfmt::skip]
    let cases = [
        ("containers:\n- name: a\n  imgae: b", "t.yaml:3: containers[0].imgae:", "did you mean image?"),
        ("metadata: {}\n---\nvolumse:\n- {}", "t.yaml:3: volumse:", "did you mean volumes?"),
        ("apiVersion: v1", "t.yaml:1: apiVersion:", "not a Kubernetes object"),
        ("metadata: {namespace: a}", "t.yaml:1: metadata.namespace:", "atespace?"),
        ("resources: {limits: {cpu: 2}}", "t.yaml:1: resources.limits.cpu:", "cpuMillicores?"),
        ("resources: {limits: {cpuMillicores: 0.5}}", "t.yaml:1: resources.limits.cpuMillicores:", "500m"),
        ("resources: {limits: {memoryBytes: 512m}}", "t.yaml:1: resources.limits.memoryBytes:", "Mi"),
        ("resources: {limits: {processes: 010}}", "t.yaml:1: resources.limits.processes:", "leading zero"),
        ("resources: {limits: {processes: 4294967304}}", "t.yaml:1: resources.limits.processes:", "range"),
        ("resources: {limits: [{name: gpu, quantity: 1}]}", "t.yaml:1: resources.limits[0].name:", "cpu"),
        ("resources: {limits: [{name: cpu, quantiy: 1}]}", "t.yaml:1: resources.limits[0].quantiy:", "quantity?"),
        ("resources: {limits: [{name: memory, quantity: 4GB}]}", "t.yaml:1: resources.limits[0].quantity:", "2G"),
        ("snapshotConfig: {preferredFidelity: memory}", "t.yaml:1: snapshotConfig.preferredFidelity:", "_MEMORY?"),
        ("snapshotConfig: {preferredFidelity: 9}", "t.yaml:1: snapshotConfig.preferredFidelity:", "one of"),
        ("snapshotsConfig: {onCommit: FULL}", "t.yaml:1: snapshotsConfig.onCommit:", "SCOPE_FULL?"),
        ("containers: [{command: python app.py}]", "t.yaml:1: containers[0].command:", "a list"),
        ("containers: [{args: [null]}]", "t.yaml:1: containers[0].args[0]:", "quotes"),
        ("containers: [{env: [A=b]}]", "t.yaml:1: containers[0].env[0]:", "`name: ...`"),
        ("containers: [{readyz: {}, wakeupProbe: {}}]", "t.yaml:1: containers[0].wakeupProbe:", "twice"),
        ("just words", "t.yaml:1: top level:", "a map"),
        ("metadata: {}\nmetadata: {}", "t.yaml: cannot be read", "line 2"),
        ("metadata:\n  atespace:\u{a0}a\n  name: b", "t.yaml: cannot be read", "line 2 has a non-breaking space"),
        ("// a\n{\n\"metadata\": {}}", "t.yaml: cannot be read", "line 1 with #"),
        ("metadata: [", "t.yaml: cannot be read", "line 1"),
        ("# nothing\n---\n", "t.yaml: holds no template", "metadata"),
    ];
    for (text, start, fix) in cases {
        let message = refusal(text);
        assert!(message.starts_with(start) && message.contains(fix), "{text}: {message}");
    }
}

#[test]
fn the_apis_complaints_get_their_lines() {
    let text = "# first\ncontainers:\n- name: a\n- name: b\n  readyz:\n    http_get: {}\nworkerSelector: {}";
    let origin = read::<ActorTemplate>("t.yaml", text.as_bytes()).unwrap().remove(0).origin;
    for (complaint, expected) in [
        (
            "actor_template.containers[1].wakeup_probe.http_get.port: a_b",
            "t.yaml:6: containers[1].wakeupProbe.httpGet.port: a_b",
        ),
        (
            r#"actor_template.worker_selector.match_labels["a_b:"]: bad"#,
            r#"t.yaml:7: workerSelector.matchLabels["a_b:"]: bad"#,
        ),
        ("actor_template.metadata: is required", "t.yaml:2: metadata: is required"),
        ("no atespace a_b", "t.yaml:2: no atespace a_b"),
    ] {
        assert_eq!(origin.locate(complaint).to_string(), expected);
    }
}

#[test]
fn oversized_input_is_refused() {
    assert!(refusal(" ".repeat(MAX_BYTES + 1)).contains("larger than 4 MiB"));
    assert!(refusal(b"\xff\xfem\0").contains("UTF-8"));
    assert!(refusal(format!("{}{}", "[".repeat(100), "]".repeat(100))).contains("cannot be read"));
    let doubling: String = (1..40).map(|n| format!("a{n}: &a{n} [*a{0}, *a{0}]\n", n - 1)).collect();
    assert!(refusal(format!("a0: &a0 x\n{doubling}")).contains("cannot be read"));
}

#[test]
fn output_can_be_read_back() {
    let mut template = admitted(one(&OLD_SPELLING.replace("${IMAGE}", IMAGE)));
    let awkward =
        ["", " a ", "null", "~", "no", "1.10", "a: b #c", "a\n b\n\n", "\r\t\u{1b}\u{feff}", "---", "*a"];
    template.containers[0].args = awkward.map(String::from).into();
    template.containers[0].args.push("word  ".repeat(100));
    template.metadata.as_mut().unwrap().create_time =
        Some(prost_types::Timestamp { seconds: 1 << 30, nanos: 5 });
    let labels = ["1", "<<", "a", "b", "null", "on"].map(|key| (key.to_owned(), String::new()));
    template.worker_selector = Some(ate::Selector { match_labels: labels.into() });

    assert_eq!(one(&to_yaml(&template).unwrap()), template);
    assert_eq!(one(&to_json(&template).unwrap()), template);
    assert_eq!(to_json(&template).unwrap(), to_json(&template).unwrap());
    let list = ate::ListActorTemplatesResponse { actor_templates: vec![template; 2], ..Default::default() };
    assert_eq!(all(&to_yaml(&list).unwrap()), list.actor_templates);
}

#[test]
fn durations_are_read_as_people_write_them() {
    let manifest = |text| format!("policy: {{suspendAfter: {text}}}");
    for (text, seconds, nanos) in
        [("0s", 0, 0), ("250ms", 0, 250_000_000), ("30s", 30, 0), ("1h30m", 5400, 0), ("7d", 604_800, 0)]
    {
        let template = one(&manifest(text));
        assert_eq!(template.policy.unwrap().suspend_after, Some(prost_types::Duration { seconds, nanos }));
        assert_eq!(one(&to_yaml(&template).unwrap()), template);
    }
    assert!(refusal(manifest("30")).starts_with("t.yaml:1: policy.suspendAfter: 30 has no unit; write 30s"));
    for text in ["soon", "-5s", "5M", "''", "99999999999999999999s"] {
        assert!(refusal(manifest(text)).contains("1h30m"), "{text}");
    }
}

#[test]
fn policies_are_read_as_templates_are() {
    let egress = |text: &str| read::<EgressPolicy>("p.yaml", text.as_bytes()).map(|mut all| all.remove(0));
    let Document { message, origin } =
        egress("rules:\n- all: {}\n- https: {hostnames: [a.test], allow_websocket: True, ports: {all: {}}}")
            .unwrap();
    assert!(message.rules[0].all.is_some() && message.rules[1].https.as_ref().unwrap().allow_websocket);
    assert_eq!(egress(&to_yaml(&message).unwrap()).unwrap().message, message);
    assert_eq!(
        origin.locate("egress_policy.rules[1].https: bad").to_string(),
        "p.yaml:3: rules[1].https: bad"
    );
    for (text, expected) in [
        ("", "holds no egress policy"),
        ("rules: [{http: {hostname: [a]}}]", "did you mean hostnames?"),
        ("rules: [{http: {allowWebsocket: maybe}}]", "neither true nor false"),
        ("sandboxConfig: {}", "sandboxConfig: unknown field"),
    ] {
        let error = egress(text).unwrap_err().to_string();
        assert!(error.contains(expected), "{error}");
    }
}
