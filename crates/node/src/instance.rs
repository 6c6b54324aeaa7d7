//! An actor's running sandbox, and the watch for its end.

use std::io;
use std::net::IpAddr;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, OnceLock, Weak};
use std::time::{Duration, Instant};

use anyhow::{Context, Result};
use hibernal_api::ate::{self, ActorCrash};
use hibernal_api::entrance::{Dialer, Entrance};
use hibernal_api::gate::Gate;
use hibernal_api::node::{ActorId, Event, Instance};
use hibernal_egress::{Exit, Sockets};
use hibernal_sandbox::network::ACTOR_ADDRESS;
use hibernal_sandbox::{End, Network, Sandbox};
use hibernal_snapshot::Stamps;
use parking_lot::Mutex;
use tokio::net::TcpSocket;

use crate::chores::Agenda;
use crate::desk::Desk;
use crate::fence::Fence;
use crate::idle::Meter;
use crate::logs::Recorder;
use crate::notebook::{Note, Notebook};
use crate::pool::LastCapture;
use crate::room::Seat;
use crate::{Events, LocalNode, crash};

/// The reply that a workload sent just before it exited may still be on its way.
const LAST_REPLIES: Duration = Duration::from_millis(200);

pub struct Running {
    pub actor: ActorId,
    pub sandbox: Arc<Sandbox>,
    pub notebook: Arc<Notebook>,
    pub entrance: Entrance,
    pub fence: Fence,
    /// Always open. It only counts the calls that are activity, and that a suspend does not wait for.
    pub lasting_calls: Arc<Gate>,
    pub had_completed: AtomicBool,
    pub exit: Exit,
    pub recorder: Recorder,
    pub desk: Option<Desk>,
    pub meter: Mutex<Meter>,
    pub agenda: Mutex<Agenda>,
    pub stamps: Mutex<Option<Stamps>>,
    pub last_capture: Mutex<Option<LastCapture>>,
    pub seat: Mutex<Option<Seat>>,
    runtime: ate::VersionedSandboxCompat,
    crash: OnceLock<ActorCrash>,
}

struct ActorNetwork(Weak<Network>);

impl Dialer for ActorNetwork {
    fn socket(&self) -> io::Result<(TcpSocket, IpAddr)> {
        Ok((self.0.upgrade().ok_or(io::ErrorKind::ConnectionAborted)?.socket()?, ACTOR_ADDRESS.into()))
    }
}

impl Running {
    /// A workload that ends for want of the network rarely says what it was refused.
    pub async fn explain(&self, mut crash: ActorCrash) -> ActorCrash {
        self.exit.close().await;
        crash
            .message
            .extend(self.exit.last_refusal().map(|refusal| format!("; its last egress refusal: {refusal}")));
        self.recorder.explain(crash).await
    }

    /// Tells of its job's completion on the way.
    async fn until_end(&self, events: &Events) -> End {
        let completed = async {
            let code = self.sandbox.completed().await;
            if self.desk.is_none() {
                return End::CompletedEarly;
            }
            if !self.had_completed.load(Ordering::Relaxed) {
                self.recorder.tell(format_args!("completed with code {code}"));
                let _ = self.notebook.change(|note| note.exit_code = Some(code));
                let _ = events.send((self.actor.clone(), Event::Completed));
            }
            std::future::pending().await
        };
        tokio::select! {
            end = completed => end,
            end = self.sandbox.ended() => end,
        }
    }

    pub fn describe(&self) -> Instance {
        let spec = self.sandbox.spec();
        Instance {
            actor: self.actor.clone(),
            wake: self.notebook.read(|note| ate::Wake {
                tier: note.tier,
                fidelity: note.fidelity,
                reason: note.reason.clone(),
                time: Some(note.time.into()),
                fetched_bytes: note.fetched_bytes.cast_signed(),
                duration: note.took.and_then(|took| took.try_into().ok()),
            }),
            runtime: ate::ActorSandboxRuntime {
                sandbox_class: spec.runtime.id.class().into(),
                version: Some(self.runtime.clone()),
            },
            resources: ate::Resources {
                cpu_millicores: spec.limits.cpu_millicores.cast_signed(),
                memory_bytes: spec.limits.memory_with_overhead().try_into().unwrap_or(i64::MAX),
                ..Default::default()
            },
            crash: self.crash.get().cloned(),
            holds: self.notebook.holds(),
            exit_code: self.sandbox.exit_code().or_else(|| self.notebook.read(|note| note.exit_code)),
            had_completed: self.had_completed.load(Ordering::Relaxed),
            generation: self.notebook.read(|note| note.generation),
            is_waiting: self.fence.is_up()
                || (self.notebook.read(|note| note.is_held)
                    || (!self.entrance.is_open() && self.meter.lock().frozen_since.is_none())),
        }
    }
}

impl LocalNode {
    /// Its entrance is closed, and it is not listed yet.
    pub(crate) fn new_instance(
        &self,
        actor: ActorId,
        note: Note,
        sandbox: Arc<Sandbox>,
        seat: Seat,
        fence: Fence,
        has_desk: bool,
    ) -> Result<Arc<Running>> {
        let notebook = Notebook::new(sandbox.clone(), note);
        let desk = || Desk::open(sandbox.network(), actor.clone(), notebook.clone(), self.events.clone());
        let recorder = self.logs.record(&actor.uid, &sandbox)?;
        let (connections, dns, steering) = sandbox.network().listen().context("cannot open its egress")?;
        let sockets = Sockets { connections, dns, steering };
        let lasting_calls = Arc::new(Gate::default());
        lasting_calls.open();
        let running = Arc::new(Running {
            lasting_calls,
            agenda: Mutex::default(),
            runtime: self.machine.describe_runtime(&sandbox.spec().runtime.id),
            had_completed: AtomicBool::new(false),
            exit: self.machine.egress.open(
                actor.clone(),
                sockets,
                fence.tenure.clone(),
                self.logs.audit(&actor.uid),
            ),
            desk: has_desk.then(desk).transpose()?,
            recorder,
            entrance: Entrance::under(fence.tenure.clone(), ActorNetwork(Arc::downgrade(sandbox.network()))),
            fence,
            actor,
            sandbox,
            notebook,
            meter: Mutex::new(Meter::new(Instant::now())),
            stamps: Mutex::default(),
            last_capture: Mutex::default(),
            seat: Mutex::new(Some(seat)),
            crash: OnceLock::new(),
        });
        self.ration_disk(&running);
        Ok(running)
    }

    pub(crate) fn enlist(&self, running: &Arc<Running>) {
        *running.meter.lock() = Meter::new(Instant::now());
        self.instances.write().insert(running.actor.key.clone(), running.clone());
        running.watch_lease();
        let (watched, events) = (running.clone(), self.events.clone());
        tokio::spawn(async move {
            // A stop cuts the entrance first, so the end that follows is no crash.
            let Some(end) = watched.entrance.unless_cut(watched.until_end(&events)).await else { return };
            watched.entrance.close();
            let _ = tokio::time::timeout(LAST_REPLIES, watched.entrance.drained()).await;
            watched.entrance.cut();
            watched.sandbox.hang_up();
            let crash = watched.explain(*crash::of_end(end, &watched.sandbox)).await;
            watched.crash.get_or_init(|| crash);
            let _ = events.send((watched.actor.clone(), Event::Crashed));
        });
    }

    pub(crate) async fn adopt(&self, sandbox: Sandbox, note: &[u8]) -> Result<()> {
        let note: Note = serde_json::from_slice(note).context("cannot read a running sandbox's note")?;
        let actor = ActorId { key: note.actor.parse()?, uid: note.uid.clone() };
        let seat = self.room.squeeze_in(sandbox.spec().limits.memory_with_overhead());
        // It fails only for a sandbox that has died, which the watch will tell.
        let _ = sandbox.thaw();
        let fence = self.fence(note.fails_over);
        let running = self.new_instance(actor, note, Arc::new(sandbox), seat, fence, true)?;
        running.notebook.keep()?;
        running.recorder.tell("adopted by a restarted server");
        self.enlist(&running);
        Ok(())
    }
}
