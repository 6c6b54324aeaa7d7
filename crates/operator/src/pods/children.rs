//! Making, finding and taking over the objects that a Sandbox or a template owns.

use anyhow::{Result, bail, ensure};
use kube::ResourceExt;
use kube::api::{DeleteParams, DynamicObject};
use serde_json::{Value, json};

use super::resources::{ADOPTABLE, controller, controls, name_hash};
use crate::machinery::cache::{Cache, Key, Object, Overtaken};
use crate::machinery::objects::{is_deleting, items};

pub struct Parent<'a> {
    pub cache: &'a Cache,
    pub object: &'a DynamicObject,
    /// Its children are watched by this label, whose value is the hash of its name.
    pub label: &'static str,
}

impl Parent<'_> {
    /// The child of this name, made from `manifest` if there is none.
    pub async fn child(&self, children: &Cache, name: &str, manifest: &dyn Fn() -> Value) -> Result<Object> {
        let key = Key::beside(self.object, name);
        if let Some(child) = children.get(&key) {
            return self.take_over(children, child).await;
        }
        let mut manifest = manifest();
        manifest["metadata"]["labels"][self.label] = name_hash(self.object).into();
        manifest["metadata"]["ownerReferences"] = self.cache.kind.owning(self.object);
        match children.create(&key, manifest).await? {
            Some(child) => Ok(child),
            None => self.take_over(children, children.read(&key).await?.ok_or(Overtaken)?).await,
        }
    }

    async fn take_over(&self, children: &Cache, child: Object) -> Result<Object> {
        let hash = name_hash(self.object);
        let has = |label: &str, value: &str| child.labels().get(label).is_some_and(|it| it == value);
        let mut patch = json!({"metadata": {"labels": {self.label: hash}}});
        if controls(self.object, &child) {
            return if has(self.label, &hash) { Ok(child) } else { children.change(&child, patch).await };
        }
        if controller(&child).is_some() {
            bail!(in_the_way(children, &child));
        }
        if !has(self.label, &hash) && !has(ADOPTABLE, "true") {
            bail!("{}; delete it, or label it {ADOPTABLE}=true", in_the_way(children, &child));
        }
        // The child may have been orphaned on purpose, by a deletion that the watch has yet to show.
        let parent = self.cache.read(&Key::of(self.object)).await?;
        ensure!(parent.is_some_and(|it| it.uid() == self.object.uid() && !is_deleting(&it)), Overtaken);
        let owners = [json!(child.owner_references()), self.cache.kind.owning(self.object)];
        patch["metadata"]["ownerReferences"] = owners.iter().flat_map(items).cloned().collect();
        children.change(&child, patch).await
    }
}

/// From a cache that is grouped by controller.
pub fn children_of(owner: &DynamicObject, children: &Cache) -> Vec<Object> {
    children.group(&Key::beside(owner, owner.metadata.uid.as_deref().unwrap_or_default()))
}

pub async fn delete_children(owner: &DynamicObject, children: &Cache) -> Result<()> {
    for child in children_of(owner, children) {
        children.delete(&child, DeleteParams::background()).await?;
    }
    Ok(())
}

pub fn in_the_way(cache: &Cache, object: &DynamicObject) -> String {
    let owner =
        controller(object).map_or("has no owner".into(), |it| format!("belongs to {} {}", it.kind, it.name));
    format!("{} {} exists already, and {owner}", cache.kind.name, object.name_any())
}
