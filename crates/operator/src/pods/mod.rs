//! Agent Sandbox's resources: a Sandbox is one Pod, and a claim takes one from a warm pool.
//!
//! Everything here runs on one task, so a pass is interleaved with others only where it awaits.

mod binding;
mod blueprint;
mod children;
mod claim;
mod idle;
mod injection;
mod members;
mod pod;
mod pod_metadata;
mod reporting;
pub(crate) mod resources;
pub mod router;
mod sandbox;
mod sandbox_status;
mod service;
mod template;
mod waking;
mod warm_pool;

use std::cell::RefCell;
use std::collections::{HashMap, HashSet};
use std::convert::Infallible;

use futures::stream::FuturesUnordered;
use futures::{FutureExt, StreamExt};
use k8s_openapi::jiff::Timestamp;
use kube::runtime::watcher::Config;
use tokio::sync::mpsc::{UnboundedSender, unbounded_channel};
use tokio_util::task::TaskTracker;

use self::resources::{
    CLAIM, NAME_HASH, NETWORK_POLICY, SANDBOX, SERVICE, SETTINGS, TEMPLATE, TEMPLATE_REF_HASH, VOLUME_CLAIM,
    WARM_POOL, awaited_pool, controller_uid, template_name,
};
use crate::Operator;
use crate::machinery::cache::{Cache, Change, Grouping, Key};
use crate::machinery::objects::{CONFIG_MAP, POD};
use crate::machinery::queue::{Pass, Queue};

pub struct PodModel {
    operator: Operator,
    cluster_domain: String,
}

/// What a replica knows while it leads.
struct Leader<'a> {
    model: &'a PodModel,
    since: Timestamp,
    sandboxes: Cache,
    templates: Cache,
    pools: Cache,
    claims: Cache,
    pods: Cache,
    services: Cache,
    volume_claims: Cache,
    policies: Cache,
    settings: Cache,
    queues: Queues,
    /// The members that claims are adopting, so that claims which come together seldom contend.
    reserved: RefCell<HashSet<Key>>,
    /// Has a token for each claim that is being bound.
    bindings: TaskTracker,
    /// By template. The API server fills in defaults, so a policy cannot be compared with what was sent.
    written_policies: RefCell<HashMap<Key, template::Written>>,
}

#[derive(Default)]
struct Queues {
    sandboxes: Queue,
    templates: Queue,
    pools: Queue,
    claims: Queue,
}

impl PodModel {
    pub fn new(operator: Operator, cluster_domain: String) -> Self {
        Self { operator, cluster_domain }
    }

    pub(crate) async fn control(&self) -> Infallible {
        let (sender, mut changes) = unbounded_channel();
        let leader = &Leader::new(self, sender);
        let labelled = |label| Config::default().labels(label);
        let settings = Config::default().fields(&format!("metadata.name={SETTINGS}"));
        let watches = [
            (&leader.sandboxes, None, Config::default()),
            (&leader.templates, None, Config::default()),
            (&leader.pools, None, Config::default()),
            (&leader.claims, None, Config::default()),
            (&leader.pods, None, labelled(NAME_HASH)),
            (&leader.services, None, labelled(NAME_HASH)),
            (&leader.volume_claims, None, labelled(NAME_HASH)),
            (&leader.policies, None, labelled(TEMPLATE_REF_HASH)),
            (&leader.settings, Some(self.operator.namespace.as_str()), settings),
        ];
        let caches = &watches.each_ref().map(|(cache, ..)| *cache);
        let controllers: [(_, _, Pass); 4] = [
            (&leader.queues.sandboxes, &leader.sandboxes, &|it| leader.keep_sandbox(it).boxed_local()),
            (&leader.queues.templates, &leader.templates, &|it| leader.keep_template(it).boxed_local()),
            (&leader.queues.pools, &leader.pools, &|it| leader.keep_pool(it).boxed_local()),
            (&leader.queues.claims, &leader.claims, &|it| leader.keep_claim(it).boxed_local()),
        ];

        let mut loops = FuturesUnordered::new();
        for (cache, namespace, selection) in watches {
            loops.push(cache.follow(namespace, selection).boxed_local());
        }
        for (queue, cache, pass) in controllers {
            let serve = async move {
                for cache in caches {
                    cache.filled().await;
                }
                queue.serve(cache, pass).await
            };
            loops.push(serve.boxed_local());
        }
        loop {
            tokio::select! {
                biased;
                Some(change) = changes.recv() => leader.wake(&change),
                Some(never) = loops.next() => match never {},
            }
        }
    }
}

impl<'a> Leader<'a> {
    fn new(model: &'a PodModel, changes: UnboundedSender<Change>) -> Self {
        let cache = |kind, by: Grouping| Cache::new(kind, model.operator.client.clone(), by, changes.clone());
        let bindings = TaskTracker::new();
        bindings.close();
        Self {
            model,
            since: Timestamp::now(),
            sandboxes: cache(SANDBOX, controller_uid),
            templates: cache(TEMPLATE, |_| None),
            pools: cache(WARM_POOL, |pool| Some(template_name(pool))),
            claims: cache(CLAIM, awaited_pool),
            pods: cache(POD, controller_uid),
            services: cache(SERVICE, controller_uid),
            volume_claims: cache(VOLUME_CLAIM, |_| None),
            policies: cache(NETWORK_POLICY, controller_uid),
            settings: cache(CONFIG_MAP, |_| None),
            queues: Queues::default(),
            reserved: RefCell::default(),
            bindings,
            written_policies: RefCell::default(),
        }
    }
}
