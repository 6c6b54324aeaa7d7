//! Rewrites a template's spellings from before v1, and marks it with `preV1` if there were any.

use super::Mistake;
use super::tree::{Node, Value};
use super::typed::{mismatch, text};
use crate::field::Field;
use crate::quantity;
use crate::suggest::suggest;

const SCOPES: [(&str, &str); 3] = [
    ("SNAPSHOT_CONTENT_SCOPE_UNSPECIFIED", "SNAPSHOT_FIDELITY_UNSPECIFIED"),
    ("SNAPSHOT_CONTENT_SCOPE_FULL", "SNAPSHOT_FIDELITY_MEMORY"),
    ("SNAPSHOT_CONTENT_SCOPE_DATA", "SNAPSHOT_FIDELITY_VOLUMES"),
];
const CLASSES: [(&str, &str); 3] = [
    ("SANDBOX_CLASS_UNSPECIFIED", ""),
    ("SANDBOX_CLASS_GVISOR", "gvisor"),
    ("SANDBOX_CLASS_MICROVM", "microvm"),
];
const LIMITS: [(&str, &str); 2] = [("cpu", "cpuMillicores"), ("memory", "memoryBytes")];

pub fn respell(template: &mut Node) -> Result<(), Mistake> {
    let top = Field::default();
    let mut old = limits(&top, template)? | snapshot_config(template)? | sandbox_config(template)?;
    for (index, container) in items(template, "containers").iter_mut().enumerate() {
        old |= rename(container, "readyz", "wakeupProbe");
        old |= limits(&top.child("containers").index(index), container)?;
    }
    for volume in items(template, "volumes") {
        old |= external_volume(volume);
    }
    if old {
        let mark = empty_map(template.line);
        match template.get("preV1") {
            None => template.push("preV1", mark),
            Some(given) if matches!(given.value, Value::Null) => *given = mark,
            Some(_) => {}
        }
    }
    Ok(())
}

/// `limits: [{name: cpu, quantity: "2"}]` becomes `limits: {cpuMillicores: 2000}`.
fn limits(at: &Field, owner: &mut Node) -> Result<bool, Mistake> {
    let limits = owner.get("resources").and_then(|resources| resources.get("limits"));
    let Some(limits) = limits.filter(|limits| matches!(limits.value, Value::List(_))) else {
        return Ok(false);
    };
    let mut respelled = empty_map(limits.line);
    for (index, limit) in limits.items().iter_mut().enumerate() {
        let at = at.child("resources.limits").index(index);
        let (name, amount) = (limit.take("name"), limit.take("quantity"));
        if let Value::Map(rest) = &limit.value
            && let Some(extra) = rest.first()
        {
            let problem = format!("unknown field; {}", suggest(&extra.key, ["name", "quantity"]));
            return Err(Mistake::new(extra.line, &at.child(&extra.key), problem));
        }
        let (Some(name), Some(amount)) = (name, amount) else {
            return Err(Mistake::new(
                limit.line,
                &at,
                "needs both fields, as in {name: memory, quantity: 1Gi}",
            ));
        };
        let key = translate(&at.child("name"), &name, &LIMITS)?;
        let parse =
            if name.text() == Some("cpu") { quantity::parse_millicores } else { quantity::parse_bytes };
        let at = at.child("quantity");
        let number = parse(text(&at, &amount)?).map_err(|error| Mistake::new(amount.line, &at, error))?;
        respelled.push(key, Node { line: amount.line, value: Value::Text(number.to_string()) });
    }
    *limits = respelled;
    Ok(true)
}

fn snapshot_config(template: &mut Node) -> Result<bool, Mistake> {
    let mut old = rename(template, "snapshotsConfig", "snapshotConfig");
    let Some(config) = template.get("snapshotConfig") else { return Ok(old) };
    let at = Field::root(if old { "snapshotsConfig" } else { "snapshotConfig" });
    // A pause became an asynchronous suspend, which keeps what any suspend keeps.
    if let Some(scope) = config.take("onPause") {
        translate(&at.child("onPause"), &scope, &SCOPES)?;
        old = true;
    }
    if let Some(mut scope) = config.take("onCommit") {
        scope.value = Value::Text(translate(&at.child("onCommit"), &scope, &SCOPES)?.into());
        config.push("preferredFidelity", scope);
        old = true;
    }
    Ok(old)
}

fn sandbox_config(template: &mut Node) -> Result<bool, Mistake> {
    let Some(mut config) = template.take("sandboxConfig") else { return Ok(false) };
    let at = Field::root("sandboxConfig");
    if !matches!(config.value, Value::Map(_) | Value::Null) {
        return Err(mismatch(&at, &config, "a map, such as `sandboxClass: SANDBOX_CLASS_GVISOR`"));
    }
    if let Some(class) = config.get("sandboxClass") {
        class.value = Value::Text(translate(&at.child("sandboxClass"), class, &CLASSES)?.into());
    }
    template.push("preV1", config);
    Ok(true)
}

fn external_volume(volume: &mut Node) -> bool {
    let Some(mut template) = volume.take("externalVolumeTemplate") else { return false };
    rename(&mut template, "capacity", "capacityBytes");
    let mut external = empty_map(template.line);
    external.push("template", template);
    volume.push("external", external);
    true
}

fn rename(map: &mut Node, old: &str, new: &str) -> bool {
    map.entry(old).map(|entry| entry.key = new.to_owned()).is_some()
}

fn translate(at: &Field, node: &Node, table: &[(&str, &'static str)]) -> Result<&'static str, Mistake> {
    let word = text(at, node)?;
    table.iter().find(|(old, _)| *old == word).map(|(_, new)| *new).ok_or_else(|| {
        let fix = suggest(word, table.iter().map(|(old, _)| old));
        Mistake::new(node.line, at, format_args!("{word:?} is not allowed here; {fix}"))
    })
}

fn items<'a>(map: &'a mut Node, key: &str) -> &'a mut [Node] {
    map.get(key).map(Node::items).unwrap_or_default()
}

fn empty_map(line: u64) -> Node {
    Node { line, value: Value::Map(Vec::new()) }
}
