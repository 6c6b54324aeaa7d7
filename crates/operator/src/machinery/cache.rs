//! The objects of a kind that there are many of: indexed, and written through.
//!
//! A write shows here at once, so the next step need not wait for the watch. Resource versions order the
//! two sources. The copy may still be behind other writers, so every write names the version that it saw.

use std::cell::RefCell;
use std::collections::{BTreeMap, HashMap};
use std::convert::Infallible;
use std::fmt;
use std::rc::Rc;

use anyhow::{Result, ensure};
use futures::StreamExt;
use k8s_openapi::apimachinery::pkg::apis::meta::v1::Time;
use k8s_openapi::jiff::Timestamp;
use kube::api::{Api, DeleteParams, DynamicObject};
use kube::runtime::watcher::{Config, Event};
use kube::runtime::{WatchStreamExt, watcher};
use kube::{Client, ResourceExt};
use serde_json::Value;
use tokio::sync::SetOnce;
use tokio::sync::mpsc::UnboundedSender;

use super::objects::{Kind, Objects, is_deleting};
use super::patch;
use super::shallow::Shallow;

pub type Object = Rc<DynamicObject>;
/// Names the group, within its namespace, that an object can be found by.
pub type Grouping = fn(&DynamicObject) -> Option<&str>;

#[derive(Clone, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub struct Key {
    pub namespace: String,
    pub name: String,
}

pub struct Change {
    pub kind: Kind,
    pub old: Option<Object>,
    pub new: Option<Object>,
}

/// Another writer came first. It is no fault: the step is taken again, on what is then known.
#[derive(Debug)]
pub struct Overtaken;

pub struct Cache {
    pub kind: Kind,
    client: Client,
    grouping: Grouping,
    changes: UnboundedSender<Change>,
    contents: RefCell<Contents>,
    filled: SetOnce<()>,
}

#[derive(Default)]
struct Contents {
    objects: HashMap<Key, Object>,
    groups: HashMap<Key, BTreeMap<String, Object>>,
    /// The watch has told of everything up to this version.
    watched: u64,
}

impl Key {
    pub fn of(object: &DynamicObject) -> Self {
        Self::beside(object, &object.name_any())
    }

    /// In the namespace of `object`.
    pub fn beside(object: &DynamicObject, name: &str) -> Self {
        Self { namespace: object.namespace().unwrap_or_default(), name: name.into() }
    }
}

impl fmt::Display for Overtaken {
    fn fmt(&self, out: &mut fmt::Formatter) -> fmt::Result {
        out.write_str("another writer came first")
    }
}

impl std::error::Error for Overtaken {}

impl Cache {
    pub fn new(kind: Kind, client: Client, grouping: Grouping, changes: UnboundedSender<Change>) -> Self {
        Self { kind, client, grouping, changes, contents: RefCell::default(), filled: SetOnce::new() }
    }

    /// Keeps it current with what `selection` matches, in one namespace or in all.
    pub async fn follow(&self, namespace: Option<&str>, selection: Config) -> Infallible {
        let (client, resource) = (self.client.clone(), self.kind.resource());
        let api: Api<Shallow> = match namespace {
            Some(namespace) => Api::namespaced_with(client, namespace, &resource),
            None => Api::all_with(client, &resource),
        };
        let (mut events, mut listed) = (watcher(api, selection).default_backoff().boxed(), HashMap::new());
        while let Some(event) = events.next().await {
            match event {
                Ok(Event::Init) => listed.clear(),
                Ok(Event::InitApply(Shallow(it))) => drop(listed.insert(Key::of(&it), Rc::new(it))),
                Ok(Event::InitDone) => self.replace(std::mem::take(&mut listed)),
                Ok(Event::Apply(Shallow(it))) => self.note_watched(Rc::new(it), true),
                Ok(Event::Delete(Shallow(it))) => self.note_watched(Rc::new(it), false),
                Err(error) => tracing::warn!("cannot watch each {}: {error}", self.kind.name),
            }
        }
        unreachable!("a watcher does not end")
    }

    /// Until then, what is not there must not be taken for gone.
    pub async fn filled(&self) {
        self.filled.wait().await;
    }

    pub fn get(&self, key: &Key) -> Option<Object> {
        self.contents.borrow().objects.get(key).cloned()
    }

    pub fn keys(&self) -> Vec<Key> {
        self.contents.borrow().objects.keys().cloned().collect()
    }

    pub fn group(&self, group: &Key) -> Vec<Object> {
        self.contents.borrow().groups.get(group).map_or_else(Vec::new, |it| it.values().cloned().collect())
    }

    /// As `get`, but it asks the API server before it says that there is none.
    pub async fn find(&self, key: &Key) -> Result<Option<Object>> {
        match self.get(key) {
            None => self.read(key).await,
            found => Ok(found),
        }
    }

    /// From the API server.
    pub async fn read(&self, key: &Key) -> Result<Option<Object>> {
        Ok(self.objects(key).get(&key.name).await?.map(Rc::new))
    }

    /// `None` if it exists already. With an empty name, `fields` has a `generateName`.
    pub async fn create(&self, key: &Key, fields: Value) -> Result<Option<Object>> {
        Ok(self.objects(key).create(&key.name, fields).await?.map(|it| self.note_written(it)))
    }

    pub async fn change(&self, object: &Object, patch: Value) -> Result<Object> {
        let changed = self.objects(&Key::of(object)).change(object, patch).await?;
        Ok(self.note_written(changed.ok_or(Overtaken)?))
    }

    /// It writes only if that makes a difference.
    pub async fn set_status(&self, object: &Object, status: &Value) -> Result<Object> {
        let Some(patch) = patch::between(&object.data["status"], status) else { return Ok(object.clone()) };
        let changed = self.objects(&Key::of(object)).change_status(object, patch).await?;
        Ok(self.note_written(changed.ok_or(Overtaken)?))
    }

    pub async fn delete(&self, object: &Object, how: DeleteParams) -> Result<()> {
        if is_deleting(object) {
            return Ok(());
        }
        let key = Key::of(object);
        ensure!(self.objects(&key).delete(object, how).await?, Overtaken);
        if self.get(&key).is_some_and(|held| version(&held) == version(object)) {
            let mut deleting = DynamicObject::clone(object);
            deleting.metadata.deletion_timestamp = Some(Time(Timestamp::now()));
            self.put(key, Some(Rc::new(deleting)));
        }
        Ok(())
    }

    fn objects(&self, key: &Key) -> Objects {
        match key.namespace.as_str() {
            "" => self.kind.all(&self.client),
            namespace => self.kind.within(&self.client, namespace),
        }
    }

    fn replace(&self, listed: HashMap<Key, Object>) {
        self.contents.borrow_mut().watched = listed.values().map(|it| version(it)).max().unwrap_or_default();
        self.keys().into_iter().filter(|key| !listed.contains_key(key)).for_each(|key| self.put(key, None));
        for (key, object) in listed {
            // This process may have written it since the list was made.
            if self.get(&key).is_none_or(|held| version(&held) <= version(&object)) {
                self.put(key, Some(object));
            }
        }
        let _ = self.filled.set(());
    }

    fn note_watched(&self, object: Object, exists: bool) {
        let (key, watched) = (Key::of(&object), version(&object));
        self.contents.borrow_mut().watched = watched;
        if self
            .get(&key)
            .is_none_or(|held| version(&held) < watched || (version(&held) == watched && !exists))
        {
            self.put(key, exists.then_some(object));
        }
    }

    fn note_written(&self, mut object: DynamicObject) -> Object {
        object.metadata.managed_fields = None;
        let (key, written, object) = (Key::of(&object), version(&object), Rc::new(object));
        // If the watch is past it, the object may have been deleted since.
        let is_news = self.contents.borrow().watched < written;
        if is_news && self.get(&key).is_none_or(|held| version(&held) < written) {
            self.put(key, Some(object.clone()));
        }
        object
    }

    fn put(&self, key: Key, new: Option<Object>) {
        let Contents { objects, groups, .. } = &mut *self.contents.borrow_mut();
        let group_of = |object: &Object| Some(Key::beside(object, (self.grouping)(object)?));
        let old = objects.remove(&key);
        if let Some(group) = old.as_ref().and_then(group_of)
            && let Some(members) = groups.get_mut(&group)
        {
            members.remove(&key.name);
            if members.is_empty() {
                groups.remove(&group);
            }
        }
        if let Some(object) = &new {
            if let Some(group) = group_of(object) {
                groups.entry(group).or_default().insert(key.name.clone(), object.clone());
            }
            objects.insert(key, object.clone());
        }
        let _ = self.changes.send(Change { kind: self.kind, old, new });
    }
}

fn version(object: &DynamicObject) -> u64 {
    object.metadata.resource_version.as_deref().and_then(|it| it.parse().ok()).unwrap_or_default()
}
