//! Which objects a change concerns.

use kube::ResourceExt;
use kube::api::DynamicObject;

use super::Leader;
use super::pod::is_serving;
use super::resources::{
    CLAIM, NETWORK_POLICY, SANDBOX, SERVICE, TEMPLATE, VOLUME_CLAIM, WARM_POOL, controller_name,
};
use crate::machinery::cache::{Change, Key};
use crate::machinery::objects::{CONFIG_MAP, Kind, POD};
use crate::machinery::queue::Queue;

impl Leader<'_> {
    pub(super) fn wake(&self, Change { kind, old, new }: &Change) {
        let Some(object) = new.as_ref().or(old.as_ref()) else { return };
        let (queues, key, both) = (&self.queues, Key::of(object), old.as_ref().zip(new.as_ref()));
        // A controller's own report must not wake it, or a refusal whose text varies would never rest.
        let is_edited = both.is_none_or(|(old, new)| !differ_only_in_status(old, new));
        // With the former controller, which has just lost it.
        let wake_controllers =
            |kind, queue| old.iter().chain(new).for_each(|it| wake_controller(it, kind, queue));
        match *kind {
            POD | SERVICE | VOLUME_CLAIM => {
                wake_controllers(SANDBOX, &queues.sandboxes);
                if both.is_none_or(|(old, new)| is_serving(old) != is_serving(new))
                    && let Some(sandbox) = self.sandboxes.get(&key)
                {
                    // It may have been in this Sandbox's way. A claim looks at the Pod itself.
                    queues.sandboxes.add(key);
                    wake_controller(&sandbox, CLAIM, &queues.claims);
                }
            }
            SANDBOX => {
                wake_controllers(CLAIM, &queues.claims);
                wake_controllers(WARM_POOL, &queues.pools);
                if !object.data["status"]["podIPs"].is_null()
                    && let Some(pool) = controller_name(object, WARM_POOL)
                {
                    self.wake_unbound_claims(&Key::beside(object, pool));
                }
                if new.is_none() {
                    queues.claims.add(key.clone());
                }
                if is_edited {
                    queues.sandboxes.add(key);
                }
            }
            CLAIM if is_edited => queues.claims.add(key),
            WARM_POOL if is_edited => self.wake_pool(key),
            TEMPLATE => {
                self.wake_pools_of(&key);
                if is_edited {
                    self.written_policies.borrow_mut().remove(&key);
                    queues.templates.add(key);
                }
            }
            NETWORK_POLICY => {
                for name in old.iter().chain(new).filter_map(|it| controller_name(it, TEMPLATE)) {
                    self.wake_pools_of(&Key::beside(object, name));
                    queues.templates.add(Key::beside(object, name));
                }
            }
            CONFIG_MAP => self.claims.keys().into_iter().for_each(|claim| queues.claims.add(claim)),
            _ => {}
        }
    }

    fn wake_pools_of(&self, template: &Key) {
        self.pools.group(template).iter().for_each(|pool| self.wake_pool(Key::of(pool)));
    }

    fn wake_pool(&self, pool: Key) {
        self.wake_unbound_claims(&pool);
        self.queues.pools.add(pool);
    }

    fn wake_unbound_claims(&self, pool: &Key) {
        self.claims.group(pool).iter().for_each(|claim| self.queues.claims.add(Key::of(claim)));
    }
}

fn wake_controller(object: &DynamicObject, kind: Kind, queue: &Queue) {
    if let Some(name) = controller_name(object, kind) {
        queue.add(Key::beside(object, name));
    }
}

fn differ_only_in_status(old: &DynamicObject, new: &DynamicObject) -> bool {
    let (was, is) = (&old.metadata, &new.metadata);
    (&was.uid, was.generation, &was.deletion_timestamp) == (&is.uid, is.generation, &is.deletion_timestamp)
        && (old.labels(), old.annotations()) == (new.labels(), new.annotations())
        && old.owner_references() == new.owner_references()
}
