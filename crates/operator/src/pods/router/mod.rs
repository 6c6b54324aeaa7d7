//! What the router needs of Kubernetes: who may reach a Sandbox, and where its Pod is.

mod route;
mod warden;

use std::collections::HashMap;
use std::convert::Infallible;
use std::sync::Arc;
use std::time::Duration;

use async_trait::async_trait;
use futures::stream::FuturesUnordered;
use futures::{FutureExt, StreamExt};
use hibernal_api::entrance::{PodRoute, PodRouter};
use hibernal_api::names::ActorKey;
use hibernal_api::weak_map::WeakMap;
use kube::runtime::watcher::Config;
use parking_lot::RwLock;
use tokio::sync::mpsc::{UnboundedReceiver, UnboundedSender, unbounded_channel};
use tokio::sync::{oneshot, watch};
use tonic::Status;

pub use self::warden::SandboxWarden;
use super::resources::{NAME_HASH, SANDBOX, controller_name, controller_uid};
use crate::Operator;
use crate::machinery::cache::{Cache, Change, Key};
use crate::machinery::objects::POD;

type Verdict = oneshot::Sender<Result<(), Status>>;

/// The side that the gateway's threads see.
pub struct Routes {
    open: RwLock<HashMap<ActorKey, PodRoute>>,
    wanted: UnboundedSender<(ActorKey, Verdict)>,
}

/// The side that follows the API server. It opens a route when asked, and closes it when the Pod goes.
pub struct RouteKeeper {
    routes: Arc<Routes>,
    wanted: UnboundedReceiver<(ActorKey, Verdict)>,
    operator: Operator,
    patience: Duration,
}

/// What every route is kept by. It all runs on one task.
struct View {
    routes: Arc<Routes>,
    sandboxes: Cache,
    pods: Cache,
    /// By Sandbox: told when it or its Pod changes.
    followers: WeakMap<Key, watch::Sender<()>>,
    patience: Duration,
}

#[async_trait]
impl PodRouter for Routes {
    fn route(&self, sandbox: &ActorKey) -> Option<PodRoute> {
        self.open.read().get(sandbox).cloned()
    }

    async fn wake(&self, sandbox: &ActorKey) -> Result<(), Status> {
        if self.route(sandbox).is_some_and(|route| route.entrance.is_open()) {
            return Ok(());
        }
        let (verdict, outcome) = oneshot::channel();
        let _ = self.wanted.send((sandbox.clone(), verdict));
        outcome.await.unwrap_or_else(|_| Err(Status::unavailable("this router is stopping")))
    }
}

impl RouteKeeper {
    /// `patience` is how long a Pod may take to be ready.
    pub fn new(operator: Operator, patience: Duration) -> (Self, Arc<Routes>) {
        let (sender, wanted) = unbounded_channel();
        let routes = Arc::new(Routes { open: RwLock::default(), wanted: sender });
        (Self { routes: routes.clone(), wanted, operator, patience }, routes)
    }

    /// It calls `ready` once it knows every Sandbox.
    pub async fn run(self, ready: impl FnOnce()) -> Infallible {
        let Self { routes, mut wanted, operator: Operator { client, .. }, patience } = self;
        let (sender, mut changes) = unbounded_channel();
        let view = View {
            routes,
            sandboxes: Cache::new(SANDBOX, client.clone(), |_| None, sender.clone()),
            pods: Cache::new(POD, client, controller_uid, sender),
            followers: WeakMap::default(),
            patience,
        };
        let serve = async {
            tokio::join!(view.sandboxes.filled(), view.pods.filled());
            ready();
            let mut kept = FuturesUnordered::new();
            loop {
                tokio::select! {
                    Some(change) = changes.recv() => view.tell(&change),
                    Some((sandbox, verdict)) = wanted.recv() => kept.push(view.keep(sandbox, verdict).boxed_local()),
                    Some(()) = kept.next() => {}
                }
            }
        };
        tokio::select! {
            never = view.sandboxes.follow(None, Config::default()) => never,
            never = view.pods.follow(None, Config::default().labels(NAME_HASH)) => never,
            never = serve => never,
        }
    }
}

impl View {
    fn tell(&self, Change { kind, old, new }: &Change) {
        for object in old.iter().chain(new) {
            let name =
                if *kind == POD { controller_name(object, SANDBOX) } else { object.metadata.name.as_deref() };
            if let Some(name) = name {
                self.followers.get_or(Key::beside(object, name), Default::default).send_replace(());
            }
        }
    }
}
