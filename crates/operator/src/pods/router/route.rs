//! The life of one route. Its address comes from a Pod that the Sandbox controls, and from nothing else.

use std::net::IpAddr;
use std::sync::Arc;
use std::time::Duration;

use hibernal_api::entrance::{Entrance, PodRoute};
use hibernal_api::names::ActorKey;
use kube::ResourceExt;
use kube::api::DynamicObject;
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
use crate::pods::sandbox_status::is_to_be_suspended;

const RETRY: Duration = Duration::from_millis(250);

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

        self.hold(&key, &place, &entrance, &mut changes).await;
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
                    let mut patch = idle::note_use();
                    patch["spec"]["operatingMode"] = "Running".into();
                    match self.sandboxes.change(&sandbox, patch).await {
                        Err(error) if !error.is::<Overtaken>() => {
                            return Err(unanswered("resume it", &error));
                        }
                        _ => {}
                    }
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

    /// Returns when the Pod has gone, or the entrance has closed and its requests have ended.
    async fn hold(&self, key: &Key, place: &Place, entrance: &Entrance, changes: &mut Receiver<()>) {
        let mut was_used = false;
        while let Some(sandbox) = self.sandboxes.get(key)
            && let Some((pod, _)) = self.place(&sandbox).filter(|(_, now)| now == place)
        {
            if !is_serving(&pod) || is_to_be_suspended(&sandbox) || check(&sandbox).is_err() {
                entrance.close();
            }
            let mut renewal = idle::renewal_in(&sandbox);
            if is_due(&sandbox) {
                was_used |= entrance.was_used();
                if was_used {
                    was_used = self.sandboxes.change(&sandbox, idle::note_use()).await.is_err();
                } else {
                    entrance.close();
                }
                renewal = Some(RETRY);
            }
            tokio::select! {
                () = entrance.drained(), if !entrance.is_open() && !was_used => return,
                _ = changes.changed() => {}
                () = sleep(renewal.unwrap_or_default()), if renewal.is_some() => {}
            }
        }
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
        "SandboxExpired" | "PodSucceeded" | "PodFailed" => text(&ready["message"]),
        INVALID_CONFIGURATION if sandbox.data["status"]["podIPs"].is_null() => text(&ready["message"]),
        _ => return Ok(()),
    }))
}
