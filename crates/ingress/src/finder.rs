//! Finds the way to an actor: in this process, by a remembered route, or by asking.

use std::sync::Arc;

use async_trait::async_trait;
use hibernal_api::cached::Recent;
use hibernal_api::cluster::{Route, Router};
use hibernal_api::entrance::{Directory, PodRouter, Waker};
use hibernal_api::gate::Pass;
use hibernal_api::names::ActorKey;
use parking_lot::Mutex;
use tonic::{Code, Status};

use crate::nodes::{Node, Nodes};
use crate::server::Server;

const MOST_ROUTES: usize = 1 << 18;

pub type Way = (Pass, Server);

#[async_trait]
pub trait Finder: Send + Sync {
    /// `None` if no way is open.
    fn enter(&self, actor: &ActorKey) -> Option<Way>;

    /// `None` if the actor was running, and yet no way is open.
    async fn wake(&self, actor: &ActorKey) -> Result<Option<Way>, Status>;

    /// `node` has said that the actor is at `route`, or that it does not know where.
    fn correct(&self, _actor: &ActorKey, _node: &Node, _route: Option<Route>) {}

    /// What a refusal calls it.
    fn name(&self, actor: &ActorKey) -> String {
        format!("actor {actor}")
    }
}

/// For `up`, where every actor is in this process.
pub struct Alone {
    pub directory: Arc<dyn Directory>,
    pub waker: Arc<dyn Waker>,
}

#[async_trait]
impl Finder for Alone {
    fn enter(&self, actor: &ActorKey) -> Option<Way> {
        enter(&*self.directory, actor)
    }

    async fn wake(&self, actor: &ActorKey) -> Result<Option<Way>, Status> {
        self.waker.wake(actor).await.map(|()| self.enter(actor))
    }
}

/// For the router of the Pod model.
pub struct Pods(pub Arc<dyn PodRouter>);

#[async_trait]
impl Finder for Pods {
    fn enter(&self, sandbox: &ActorKey) -> Option<Way> {
        let route = self.0.route(sandbox)?;
        Some((route.entrance.admit()?, Server::Pod { key: sandbox.clone(), route }))
    }

    async fn wake(&self, sandbox: &ActorKey) -> Result<Option<Way>, Status> {
        self.0.wake(sandbox).await.map(|()| self.enter(sandbox))
    }

    fn name(&self, sandbox: &ActorKey) -> String {
        format!("Sandbox {sandbox}")
    }
}

/// For a node's relay. It remembers no route, so two relays cannot keep pointing at each other.
pub struct Relaying {
    pub worker: String,
    pub directory: Arc<dyn Directory>,
    pub router: Arc<dyn Router>,
    pub nodes: Arc<Nodes>,
}

#[async_trait]
impl Finder for Relaying {
    fn enter(&self, actor: &ActorKey) -> Option<Way> {
        enter(&*self.directory, actor)
    }

    async fn wake(&self, actor: &ActorKey) -> Result<Option<Way>, Status> {
        match self.router.route(actor).await {
            Ok(route) if route.worker == self.worker => Ok(self.enter(actor)),
            Ok(route) => reach(self.nodes.at(route)).await.map(Some),
            // Its entrance may have opened again meanwhile.
            Err(status) => self.enter(actor).map(Some).ok_or(status),
        }
    }
}

/// For a gateway. A route stands until its node corrects it or cannot be reached.
pub struct Routes {
    router: Arc<dyn Router>,
    nodes: Arc<Nodes>,
    known: Mutex<Recent<ActorKey, Arc<Node>>>,
}

impl Routes {
    pub fn new(router: Arc<dyn Router>, nodes: Arc<Nodes>) -> Self {
        Self { router, nodes, known: Mutex::new(Recent::new(MOST_ROUTES)) }
    }

    fn known(&self, actor: &ActorKey) -> Option<Arc<Node>> {
        self.known.lock().get(actor).cloned()
    }

    async fn take(&self, actor: &ActorKey, route: Route) -> Result<Option<Way>, Status> {
        let node = self.nodes.at(route);
        self.known.lock().insert(actor.clone(), node.clone());
        reach(node).await.map(Some)
    }
}

#[async_trait]
impl Finder for Routes {
    fn enter(&self, actor: &ActorKey) -> Option<Way> {
        self.known(actor).and_then(|node| Some((node.admit()?, Server::Node(node))))
    }

    async fn wake(&self, actor: &ActorKey) -> Result<Option<Way>, Status> {
        let known = self.known(actor);
        let way = match &known {
            Some(node) if node.has_retired() => self.take(actor, node.route.clone()).await.ok().flatten(),
            // After a correction, the node may be new to this gateway.
            Some(node) => reach(node.clone()).await.ok(),
            None => None,
        };
        if way.is_some() {
            return Ok(way);
        }
        match (self.router.route(actor).await, known) {
            (Ok(route), _) => self.take(actor, route).await,
            // With nobody to ask, a route that is in doubt is the best there is.
            (Err(status), Some(node)) if matches!(status.code(), Code::Unavailable | Code::Internal) => {
                self.take(actor, node.route.clone()).await.or(Err(status))
            }
            (Err(status), _) => {
                self.known.lock().remove(actor);
                Err(status)
            }
        }
    }

    fn correct(&self, actor: &ActorKey, node: &Node, route: Option<Route>) {
        let mut known = self.known.lock();
        // A slow reply must not undo a later correction.
        if known.get(actor).is_some_and(|known| known.route == node.route) {
            match route {
                Some(route) => known.insert(actor.clone(), self.nodes.at(route)),
                None => drop(known.remove(actor)),
            }
        }
    }
}

fn enter(directory: &dyn Directory, actor: &ActorKey) -> Option<Way> {
    let entrance = directory.entrance(actor)?;
    Some((entrance.admit()?, Server::Actor { key: actor.clone(), entrance }))
}

async fn reach(node: Arc<Node>) -> Result<Way, Status> {
    let pass = node.admit_once_tried().await;
    Ok((pass.ok_or_else(|| Status::unavailable("its node cannot be reached"))?, Server::Node(node)))
}
