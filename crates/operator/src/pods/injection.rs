//! A claim's own environment variables and volume claims, as far as its template allows them.

use kube::api::DynamicObject;
use serde_json::{Value, json};

use super::blueprint;
use super::resources::text;
use crate::machinery::conditions::Unmet;
use crate::machinery::objects::items;

/// Neither can be given to a Pod that runs already.
pub fn is_asked_for(claim: &DynamicObject) -> bool {
    ["env", "volumeClaimTemplates"].iter().any(|field| !items(&claim.data["spec"][field]).is_empty())
}

/// For a Sandbox that starts cold.
pub fn spec(claim: &DynamicObject, template: &DynamicObject) -> Result<Value, Unmet> {
    let (asked, policies, mut spec) =
        (&claim.data["spec"], &template.data["spec"], blueprint::spec(template));
    for variable in items(&asked["env"]) {
        add_variable(&mut spec["podTemplate"]["spec"], variable, text(&policies["envVarsInjectionPolicy"]))
            .map_err(|why| {
            Unmet::new("EnvVarsInjectionRejected", format!("variable {}: {why}", text(&variable["name"])))
        })?;
    }
    let entries = items(&asked["volumeClaimTemplates"]);
    for (index, entry) in entries.iter().enumerate() {
        let name = text(&entry["metadata"]["name"]);
        let is_namesake = |it: &Value| it["metadata"]["name"] == name;
        let policy = text(&policies["volumeClaimTemplatesPolicy"]);
        // An empty directory is a placeholder.
        let is_displaced = |it: &Value| it["name"] == name && it["emptyDir"].is_null();
        let added = if name.is_empty() || entries[..index].iter().any(is_namesake) {
            Err("each needs a name of its own".into())
        } else if policy == "Allowed"
            && items(&spec["podTemplate"]["spec"]["volumes"]).iter().any(is_displaced)
        {
            Err("the template has a volume of that name, and its policy is not Overrides".into())
        } else {
            add(&mut spec["volumeClaimTemplates"], entry, &is_namesake, policy)
        };
        added.map_err(|why| {
            Unmet::new("VolumeClaimTemplatesError", format!("volume claim {name:?}: {why}"))
        })?;
    }
    Ok(spec)
}

fn add_variable(pod: &mut Value, variable: &Value, policy: &str) -> Result<(), String> {
    let wanted = text(&variable["containerName"]);
    let place = ["containers", "initContainers"].into_iter().find_map(|list| {
        Some((list, items(&pod[list]).iter().position(|it| wanted.is_empty() || it["name"] == wanted)?))
    });
    let (list, index) = place.ok_or_else(|| format!("the template has no container {wanted}"))?;
    let container = &mut pod[list][index];
    if policy == "Allowed" && !items(&container["envFrom"]).is_empty() {
        return Err("it might replace one from envFrom, and the template's policy is not Overrides".into());
    }
    let entry = json!({"name": variable["name"], "value": variable["value"]});
    add(&mut container["env"], &entry, &|it| it["name"] == variable["name"], policy)
}

/// A namesake is replaced where it stands, since later variables may refer to it.
fn add(
    list: &mut Value,
    entry: &Value,
    is_namesake: &dyn Fn(&Value) -> bool,
    policy: &str,
) -> Result<(), String> {
    let is_new = !items(list).iter().any(is_namesake);
    match policy {
        "Allowed" if !is_new => Err("it is set already, and the template's policy is not Overrides".into()),
        "Allowed" | "Overrides" => {
            let replaced = items(list).iter().map(|it| if is_namesake(it) { entry } else { it });
            *list = replaced.chain(is_new.then_some(entry)).cloned().collect();
            Ok(())
        }
        _ => Err("the template's policy is Disallowed".into()),
    }
}
