//! An actor's running sandbox, and the watch for its end.

use std::io;
use std::net::Ipv4Addr;
use std::sync::atomic::AtomicBool;
use std::sync::{Arc, OnceLock};
use std::time::{Duration, SystemTime};

use anyhow::{Context, Result};
use hibernal_api::ate::{self, ActorCrash};
use hibernal_api::entrance::{Dialer, Entrance};
use hibernal_api::node::{ActorId, Instance};
use hibernal_sandbox::network::ACTOR_ADDRESS;
use hibernal_sandbox::{Network, Sandbox};
use hibernal_snapshot::Provenance;
use parking_lot::Mutex;
use serde::{Deserialize, Serialize};
use tokio::net::TcpSocket;
use tokio::sync::OwnedSemaphorePermit;

use crate::logs::Recorder;
use crate::machine::{SANDBOX_CLASS, describe_runtime};
use crate::{LocalNode, crash};

const LAST_REPLIES: Duration = Duration::from_millis(200);

pub struct Running {
    pub actor: ActorId,
    pub note: Note,
    pub sandbox: Arc<Sandbox>,
    pub entrance: Arc<Entrance>,
    pub recorder: Recorder,
    pub crash: OnceLock<ActorCrash>,
    /// A capture has begun and has not been undone.
    pub held: AtomicBool,
    /// The URI of its capture, if that has too many files to copy quickly.
    pub worth_parking: Mutex<Option<String>>,
    /// Adoption may exceed the limit on actors.
    pub slot: Mutex<Option<OwnedSemaphorePermit>>,
}

/// What a later server needs to adopt the sandbox. That may be a later version: only add to it.
#[derive(Serialize, Deserialize)]
pub struct Note {
    pub actor: String,
    pub uid: String,
    pub template_uid: String,
    pub provenance: Provenance,
    pub tier: i32,
    pub fidelity: i32,
    pub reason: String,
    pub time: SystemTime,
}

struct ActorNetwork(Arc<Network>);

impl Dialer for ActorNetwork {
    fn socket(&self) -> io::Result<(TcpSocket, Ipv4Addr)> {
        Ok((self.0.socket()?, ACTOR_ADDRESS))
    }
}

impl Running {
    pub fn describe(&self) -> Instance {
        let Note { tier, fidelity, reason, time, .. } = &self.note;
        let spec = self.sandbox.spec();
        Instance {
            actor: self.actor.clone(),
            wake: ate::Wake {
                tier: *tier,
                fidelity: *fidelity,
                reason: reason.clone(),
                time: Some((*time).into()),
            },
            runtime: ate::ActorSandboxRuntime {
                sandbox_class: SANDBOX_CLASS.into(),
                version: Some(describe_runtime(&spec.runtime.id)),
            },
            resources: ate::Resources {
                cpu_millicores: spec.limits.cpu_millicores.cast_signed(),
                memory_bytes: spec.limits.memory_with_overhead().try_into().unwrap_or(i64::MAX),
                ..Default::default()
            },
            crash: self.crash.get().cloned(),
        }
    }
}

impl LocalNode {
    /// Lists the instance, with its entrance closed.
    pub(crate) fn enlist(
        &self,
        actor: ActorId,
        note: Note,
        sandbox: Arc<Sandbox>,
        recorder: Recorder,
        slot: Option<OwnedSemaphorePermit>,
    ) -> Arc<Running> {
        let running = Arc::new(Running {
            actor,
            note,
            entrance: Entrance::new(ActorNetwork(sandbox.network().clone())),
            sandbox,
            recorder,
            crash: OnceLock::new(),
            held: AtomicBool::new(false),
            worth_parking: Mutex::default(),
            slot: Mutex::new(slot),
        });
        self.instances.write().insert(running.actor.key.clone(), running.clone());

        let (watched, report) = (running.clone(), self.report_crash.clone());
        tokio::spawn(async move {
            // A stop cuts the entrance first, so the end that follows is no crash.
            let Some(end) = watched.entrance.unless_cut(watched.sandbox.ended()).await else { return };
            // The reply that a workload sent just before it exited may still be on its way.
            watched.entrance.close();
            let _ = tokio::time::timeout(LAST_REPLIES, watched.entrance.drained()).await;
            watched.entrance.cut();
            let crash = watched.recorder.explain(*crash::of_end(end, watched.sandbox.spec())).await;
            watched.crash.get_or_init(|| crash);
            let _ = report.send(watched.actor.clone());
        });
        running
    }

    pub(crate) async fn adopt(&self, sandbox: Sandbox, note: &[u8]) -> Result<()> {
        let note: Note = serde_json::from_slice(note).context("cannot read a running sandbox's note")?;
        let actor = ActorId { key: note.actor.parse()?, uid: note.uid.clone() };
        let recorder = self.logs.record(&actor.uid, &sandbox)?;
        recorder.tell("adopted by a restarted server");
        sandbox.ask_guests().await?;
        self.enlist(actor, note, Arc::new(sandbox), recorder, self.slots.clone().try_acquire_owned().ok());
        Ok(())
    }
}
