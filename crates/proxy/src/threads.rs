//! A gateway's threads, and the way that connections get to them.

use std::net::{TcpListener, TcpStream};
use std::rc::Rc;
use std::sync::Arc;
use std::time::Duration;
use std::{io, thread};

use hibernal_api::gate::Latch;
use hyper_util::server::conn::auto;
use socket2::SockRef;
use tokio::sync::mpsc;
use tokio::task::spawn_local;
use tokio_util::task::TaskTracker;

use crate::connection::{self, Http2Limits, LocalExecutor};

/// Above tokio's 61, so that one batch of ready sockets is finished before the next is fetched.
const TASKS_BETWEEN_POLLS: u32 = 512;
const BACKLOG: i32 = 4096;
const PAUSE_AFTER_ERROR: Duration = Duration::from_millis(100);

/// What each thread has, whichever gateway it is of.
pub struct Thread {
    pub(crate) http: auto::Builder<LocalExecutor>,
    /// Counts its connections and tunnels, for balancing and for shutdown.
    pub load: TaskTracker,
    /// Accept nothing more, and close each connection once it is idle.
    pub draining: Arc<Latch>,
    /// Its clients are told of a drain in another way, and close their connections themselves.
    pub waits_for_clients: bool,
}

type Job<W> = Box<dyn FnOnce(&Rc<W>) + Send>;

/// Each has a `W` of its own.
pub struct Threads<W> {
    inboxes: Vec<(mpsc::UnboundedSender<Job<W>>, TaskTracker)>,
    draining: Arc<Latch>,
    stopped: Arc<Latch>,
    running: TaskTracker,
}

impl<W: 'static> Threads<W> {
    pub fn start(
        name: &str,
        count: usize,
        limits: Http2Limits,
        make: impl FnOnce(Thread) -> W + Clone + Send + 'static,
    ) -> io::Result<Arc<Self>> {
        let (draining, stopped) = (Arc::default(), Arc::default());
        let mut threads = Self { inboxes: Vec::new(), draining, stopped, running: TaskTracker::new() };
        for index in 0..count {
            threads.add(format!("{name}-{index}"), limits, make.clone())?;
        }
        Ok(Arc::new(threads))
    }

    /// Runs `work` on the thread that has the fewest connections, as one more.
    pub fn spawn<F: Future + 'static>(&self, work: impl FnOnce(Rc<W>) -> F + Send + 'static) {
        let (inbox, load) =
            self.inboxes.iter().min_by_key(|(_, load)| load.len()).expect("there is a thread");
        let counted = load.token();
        // It fails only once the threads have stopped.
        let _ = inbox.send(Box::new(move |worker| {
            let worker = worker.clone();
            spawn_local(async move {
                let _counted = counted;
                work(worker).await;
            });
        }));
    }

    /// Gives open requests `grace` to finish, cuts the rest, and says whether there were none.
    pub async fn shutdown(&self, grace: Duration) -> bool {
        self.draining.set();
        let drained = async {
            for (_, load) in &self.inboxes {
                load.close();
                load.wait().await;
            }
        };
        let is_drained = tokio::time::timeout(grace, drained).await.is_ok();
        self.stop();
        self.running.close();
        self.running.wait().await;
        is_drained
    }

    /// Ends the threads, and all their tasks with them.
    pub fn stop(&self) {
        self.stopped.set();
    }

    fn add(
        &mut self,
        name: String,
        limits: Http2Limits,
        make: impl FnOnce(Thread) -> W + Send + 'static,
    ) -> io::Result<()> {
        let ((inbox, mut jobs), load) = (mpsc::unbounded_channel::<Job<W>>(), TaskTracker::new());
        self.inboxes.push((inbox, load.clone()));
        let (draining, stopped, running) =
            (self.draining.clone(), self.stopped.clone(), self.running.token());
        let work = async move || {
            let http = connection::server(limits);
            let worker = Rc::new(make(Thread { http, load, draining, waits_for_clients: false }));
            let taking = spawn_local(async move {
                while let Some(job) = jobs.recv().await {
                    job(&worker);
                }
            });
            stopped.unless_set(taking).await;
        };
        let (report, started) = std::sync::mpsc::channel();
        thread::Builder::new().name(name).spawn(move || {
            let _running = running;
            let mut builder = tokio::runtime::Builder::new_current_thread();
            match builder.enable_all().event_interval(TASKS_BETWEEN_POLLS).build_local(Default::default()) {
                Ok(runtime) => {
                    let _ = report.send(Ok(()));
                    runtime.block_on(work());
                }
                Err(error) => drop(report.send(Err(error))),
            }
        })?;
        started.recv().map_err(io::Error::other)?
    }
}

/// Its connections belong to no runtime yet, so any thread can take them up.
pub struct Acceptor(tokio::net::TcpListener);

impl Acceptor {
    pub fn new(listener: TcpListener) -> io::Result<Self> {
        // Accepted sockets inherit the TCP options, which saves system calls on each.
        let options = SockRef::from(&listener);
        options.set_nonblocking(true)?;
        options.set_tcp_nodelay(true)?;
        options.listen(BACKLOG)?;
        tokio::net::TcpListener::from_std(listener).map(Self)
    }

    /// Waits out any failure.
    pub async fn next(&self) -> TcpStream {
        let mut is_failing = false;
        loop {
            match self.0.accept().await.and_then(|(stream, _)| stream.into_std()) {
                Ok(stream) => return stream,
                Err(error) if error.kind() == io::ErrorKind::ConnectionAborted => {}
                Err(error) => {
                    if !std::mem::replace(&mut is_failing, true) {
                        tracing::warn!("cannot accept connections for now: {error}; check `ulimit -n`");
                    }
                    tokio::time::sleep(PAUSE_AFTER_ERROR).await;
                }
            }
        }
    }
}
