//! Which SandboxConfig a pool means, and what that gives its workers.

use std::cmp::Reverse;
use std::sync::Arc;

use kube::ResourceExt;
use kube::api::DynamicObject;

use super::resources::SandboxClass;
use crate::machinery::conditions::Unmet;
use crate::machinery::objects::{is_deleting, items};

pub const FINALIZER: &str = "sandboxconfig.ate.dev/workerpool-protection";
const IS_DEFAULT: &str = "sandboxconfig.ate.dev/is-class-default";
/// Each has a flag of its name. Hibernal serves files itself, and has no use for `virtiofsd`.
const MICROVM_ASSETS: [&str; 3] = ["cloud-hypervisor", "kata-kernel", "kata-image"];

pub fn named<'a>(configs: &'a [Arc<DynamicObject>], name: &str) -> Option<&'a DynamicObject> {
    configs.iter().map(AsRef::as_ref).find(|it| it.metadata.name.as_deref() == Some(name))
}

pub fn resolve<'a>(
    class: &SandboxClass,
    configs: &'a [Arc<DynamicObject>],
) -> Result<&'a DynamicObject, Unmet> {
    let is_of_class = |config: &DynamicObject| config.data["spec"]["sandboxClass"] == class.name;
    let config = match &class.config_ref {
        Some(wanted) => named(configs, &wanted.name).ok_or_else(|| {
            Unmet::new("SandboxConfigNotFound", format!("there is no SandboxConfig {}", wanted.name))
        })?,
        None => configs
            .iter()
            .map(AsRef::as_ref)
            .filter(|it| is_of_class(it) && it.annotations().get(IS_DEFAULT).is_some_and(|it| it == "true"))
            .max_by_key(|it| (!is_deleting(it), it.creation_timestamp(), Reverse(it.name_any())))
            .ok_or_else(|| {
                let message = format!("no SandboxConfig of class {} has {IS_DEFAULT}: \"true\"", class.name);
                Unmet::new("DefaultConfigNotFound", message)
            })?,
    };
    let name = config.name_any();
    if is_deleting(config) {
        Err(Unmet::new("SandboxConfigDeleting", format!("SandboxConfig {name} is being deleted")))
    } else if !is_of_class(config) {
        Err(Unmet::new(
            "SandboxClassMismatch",
            format!("SandboxConfig {name} is not of class {}", class.name),
        ))
    } else {
        Ok(config)
    }
}

/// The node's flags for the default version. With no assets, it uses what is in its image.
pub fn runtime_flags(config: &DynamicObject) -> Result<Vec<String>, Unmet> {
    let spec = &config.data["spec"];
    let (mut flags, names) = match spec["sandboxClass"] == "microvm" {
        true => (vec!["--sandbox-class=microvm".to_owned()], &MICROVM_ASSETS[..]),
        false => (Vec::new(), &["gvisor"][..]),
    };
    let version = items(&spec["versions"]).iter().find(|it| it["name"] == spec["defaultVersion"]);
    for (architecture, assets) in version.and_then(|it| it["assets"].as_object()).into_iter().flatten() {
        for name in names {
            let [url, sha256] =
                ["url", "sha256"].map(|field| assets[name][field].as_str().unwrap_or_default());
            let url = fetchable(url).ok_or_else(|| {
                let message = format!(
                    "the {name} asset of SandboxConfig {} for {architecture} must be the file itself, \
                     not a tar or zip archive, at an https:, http: or public gs: URL",
                    config.name_any()
                );
                Unmet::new("AssetNotServed", message)
            })?;
            flags.push(format!("--{name}={architecture},{sha256},{url}"));
        }
    }
    Ok(flags)
}

fn fetchable(url: &str) -> Option<String> {
    let file = url.split('?').next()?.rsplit('/').next()?;
    if file.split('.').skip(1).any(|suffix| matches!(suffix, "tar" | "tgz" | "zip")) {
        return None;
    }
    match url.split_once("://")? {
        ("http" | "https", _) => Some(url.into()),
        ("gs", path) => Some(format!("https://storage.googleapis.com/{path}")),
        _ => None,
    }
}
