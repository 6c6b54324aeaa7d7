//! The life of one route. Its address comes from a Pod that the Sandbox controls, and from nothing else.

use std::net::IpAddr;
use std::sync::Arc;
use std::time::Duration;

use hibernal_api::entrance::{Entrance, PodRoute};
use hibernal_api::names::ActorKey;
use kube::ResourceExt;
use kube::api::DynamicObject;
use serde_json::{Value, json};
use tokio::sync::watch::Receiver;
use tokio::time::{sleep, timeout};
use tonic::Status;

use super::{Verdict, View};
use crate::lookups::unanswered;
use crate::machinery::cache::{Key, Object, Overtaken};
use crate::machinery::conditions::condition_of;
use crate::machinery::objects::is_deleting;
use crate::pods::children::children_of;
use crate::pods::idle;
use crate::pods::pod::{addresses, is_serving};
use crate::pods::reporting::INVALID_CONFIGURATION;
use crate::pods::resources::{WARM_POOL, controller_name, text};
use crate::pods::sandbox::MULTIPLE_PODS;
use crate::pods::sandbox_status::is_to_be_suspended;

const RETRY: Duration = Duration::from_millis(500);

/// Where a route leads.
#[derive(PartialEq)]
struct Place {
    sandbox_uid: Option<String>,
    pod_uid: Option<String>,
    address: IpAddr,
}

impl View {
    pub(super) async fn keep(&self, name: ActorKey, verdict: Verdict) {
        let key = Key { namespace: name.atespace.to_string(), name: name.name.to_string() };
        let followed = self.followers.get_or(key.clone(), Default::default);
        let mut changes = followed.subscribe();
        let found = timeout(self.patience, self.wake(&key, &mut changes)).await;
        let place = match found.unwrap_or_else(|_| Err(self.lateness(&key))) {
            Ok(place) => place,
            Err(refusal) => return drop(verdict.send(Err(refusal))),
        };
        let (entrance, sandbox_uid) =
            (Entrance::new(place.address), place.sandbox_uid.clone().unwrap_or_default());
        entrance.open();
        let route = PodRoute { sandbox_uid: sandbox_uid.into(), entrance: entrance.clone() };
        self.routes.open.write().insert(name.clone(), route);
        let _ = verdict.send(Ok(()));

        tokio::select! {
            () = self.follow(&key, &place, &entrance, changes.clone()) => {}
            () = self.keep_awake(&key, &entrance, changes) => {}
        }
        // The address may soon be another Pod's.
        entrance.cut();
        let mut open = self.routes.open.write();
        if open.get(&name).is_some_and(|route| Arc::ptr_eq(&route.entrance, &entrance)) {
            open.remove(&name);
        }
    }

    async fn wake(&self, key: &Key, changes: &mut Receiver<()>) -> Result<Place, Status> {
        loop {
            match self.sandboxes.get(key).filter(|sandbox| check(sandbox).is_ok()) {
                // The watch may be behind what the client has seen.
                None => {
                    let sandbox =
                        self.sandboxes.read(key).await.map_err(|it| unanswered("read a Sandbox", &it))?;
                    check(&*sandbox.ok_or_else(|| Status::not_found("there is no such Sandbox"))?)?;
                }
                Some(sandbox) if is_to_be_suspended(&sandbox) || is_due(&sandbox) => {
                    let resumed = self.renew(key, json!({"operatingMode": "Running"})).await;
                    resumed.map_err(|error| unanswered("resume it", &error))?;
                }
                Some(sandbox) => {
                    if let Some((pod, place)) = self.place(&sandbox).filter(|(pod, _)| admits(&sandbox, pod))
                    {
                        let on_host =
                            Status::failed_precondition("with hostNetwork, its address is the Node's");
                        return if pod.data["spec"]["hostNetwork"] == true {
                            Err(on_host)
                        } else {
                            Ok(place)
                        };
                    }
                }
            }
            let _ = changes.changed().await;
        }
    }

    /// Returns when the Pod has gone.
    async fn follow(&self, key: &Key, place: &Place, entrance: &Entrance, mut changes: Receiver<()>) {
        while let Some(sandbox) = self.sandboxes.get(key)
            && let Some((pod, _)) = self.place(&sandbox).filter(|(_, now)| now == place)
        {
            if !is_serving(&pod) || is_to_be_suspended(&sandbox) || check(&sandbox).is_err() {
                entrance.close();
            }
            let _ = changes.changed().await;
        }
    }

    /// Closes the entrance if it goes unused. Returns when it has closed, and its requests have ended.
    async fn keep_awake(&self, key: &Key, entrance: &Entrance, mut changes: Receiver<()>) {
        loop {
            let mut renewal = self.sandboxes.get(key).and_then(|it| idle::renewal_in(&it));
            if renewal == Some(Duration::ZERO) {
                if entrance.was_used() {
                    while let Err(error) = self.renew(key, json!({})).await {
                        tracing::warn!("{error:#}");
                        sleep(RETRY).await;
                    }
                } else {
                    entrance.close();
                }
                renewal = Some(RETRY);
            }
            let ended = async {
                entrance.closed().await;
                entrance.drained().await;
            };
            tokio::select! {
                () = ended => return,
                _ = changes.changed() => {}
                () = sleep(renewal.unwrap_or_default()), if renewal.is_some() => {}
            }
        }
    }

    /// It does not rest on the watch, which may have stalled.
    async fn renew(&self, key: &Key, spec: Value) -> anyhow::Result<()> {
        while let Some(sandbox) = self.sandboxes.read(key).await?.filter(|it| idle::renewal_in(it).is_some())
        {
            let mut patch = idle::note_use(&sandbox);
            patch["spec"] = spec.clone();
            match self.sandboxes.change(&sandbox, patch).await {
                Err(error) if error.is::<Overtaken>() => {}
                outcome => return outcome.map(drop),
            }
        }
        Ok(())
    }

    fn place(&self, sandbox: &DynamicObject) -> Option<(Object, Place)> {
        let pod = children_of(sandbox, &self.pods).into_iter().min_by_key(|pod| is_deleting(pod))?;
        let address = text(addresses(&pod).first()?).parse().ok()?;
        let place = Place { sandbox_uid: sandbox.uid(), pod_uid: pod.uid(), address };
        (pod.data["status"]["phase"] == "Running").then_some((pod, place))
    }

    fn lateness(&self, key: &Key) -> Status {
        let why = self.sandboxes.get(key).map(|it| text(&condition_of(&it, "Ready")["message"]).to_owned());
        Status::deadline_exceeded(format!(
            "it is not ready after {:?}: {}",
            self.patience,
            why.unwrap_or_default()
        ))
    }
}

fn is_due(sandbox: &DynamicObject) -> bool {
    idle::renewal_in(sandbox) == Some(Duration::ZERO)
}

/// A suspension that was undone at once may still cost it this Pod. Its status says when that is settled.
fn admits(sandbox: &DynamicObject, pod: &DynamicObject) -> bool {
    let ready = condition_of(sandbox, "Ready");
    let is_settled =
        ready["status"] == "True" && ready["observedGeneration"].as_i64() == sandbox.metadata.generation;
    is_serving(pod) && (is_settled || idle::renewal_in(sandbox).is_none())
}

/// Refuses a Sandbox that waiting would not help.
fn check(sandbox: &DynamicObject) -> Result<(), Status> {
    let ready = condition_of(sandbox, "Ready");
    Err(Status::failed_precondition(match text(&ready["reason"]) {
        _ if is_deleting(sandbox) => "it is being deleted",
        _ if controller_name(sandbox, WARM_POOL).is_some() => {
            "it is in a warm pool, and nobody has claimed it"
        }
        _ if is_to_be_suspended(sandbox) && idle::renewal_in(sandbox).is_none() => "it is suspended",
        MULTIPLE_PODS | "SandboxExpired" | "PodSucceeded" | "PodFailed" => text(&ready["message"]),
        INVALID_CONFIGURATION if sandbox.data["status"]["podIPs"].is_null() => text(&ready["message"]),
        _ => return Ok(()),
    }))
}
