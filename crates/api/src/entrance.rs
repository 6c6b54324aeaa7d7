//! What the ingress, the node and the control plane share: the way into a running actor.
//!
//! A suspend calls [`Entrance::close`], waits for [`Entrance::drained`], and then calls
//! [`Entrance::cut`], or [`Entrance::open`] if it failed. Whether the entrance is open and how many
//! passes are out is one atomic word, so nobody is admitted after `close` returns.

use std::future::poll_fn;
use std::net::Ipv4Addr;
use std::pin::pin;
use std::sync::atomic::Ordering::SeqCst;
use std::sync::atomic::{AtomicBool, AtomicUsize};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::task::Poll;
use std::time::Duration;
use std::{fmt, io, task};

use async_trait::async_trait;
use subtle::ConstantTimeEq;
use tokio::net::{TcpSocket, TcpStream};
use tokio::sync::Notify;

use crate::names::ActorKey;

/// Long enough to outlast the SYN retries toward an app whose accept queue is full.
const CONNECT_TIMEOUT: Duration = Duration::from_secs(10);

const OPEN: usize = 1;
/// Set once anyone has waited for a drain; until then the last pass has nobody to tell.
const WATCHED: usize = 2;
/// Set by each admission, and cleared by whoever asks.
const USED: usize = 4;
const ONE_PASS: usize = 8;

/// Makes a TCP socket in the network of one sandbox, and says which address to connect it to.
///
/// It is called on the threads that serve requests, so it must be quick.
pub trait Dialer: Send + Sync + 'static {
    fn socket(&self) -> io::Result<(TcpSocket, Ipv4Addr)>;
}

/// Finds the entrance of an actor that has an instance on this node.
///
/// The ingress remembers the answer for as long as that entrance admits requests.
#[async_trait]
pub trait Directory: Send + Sync + 'static {
    fn entrance(&self, actor: &ActorKey) -> Option<Arc<Entrance>>;
}

#[async_trait]
pub trait Waker: Send + Sync + 'static {
    /// Waits out any operation under way, a suspend too, then resumes the actor. `Ok` if it is running.
    async fn wake(&self, actor: &ActorKey) -> Result<(), tonic::Status>;
}

/// The way into one running instance of an actor.
pub struct Entrance {
    /// `OPEN`, `WATCHED` and `USED`, plus `ONE_PASS` for each pass.
    state: AtomicUsize,
    changed: Notify,
    cut: Latch,
    /// Dropped by a cut, so that a slow client's pass does not keep a namespace alive.
    dialer: Mutex<Option<Arc<dyn Dialer>>>,
}

impl Entrance {
    /// A closed entrance.
    pub fn new(dialer: impl Dialer) -> Arc<Self> {
        Arc::new(Self {
            state: AtomicUsize::new(0),
            changed: Notify::new(),
            cut: Latch::default(),
            dialer: Mutex::new(Some(Arc::new(dialer))),
        })
    }

    /// Starts admitting, or starts again after a failed suspend. Does nothing after a cut.
    pub fn open(&self) {
        self.state.fetch_or(OPEN, SeqCst);
    }

    /// Admits nobody new.
    pub fn close(&self) {
        self.state.fetch_and(!OPEN, SeqCst);
        self.changed.notify_waiters();
    }

    /// Ends for good everything that runs under [`Self::unless_cut`]. A sandbox that is gone resets
    /// none of its connections, so nothing else would.
    pub fn cut(&self) {
        self.cut.set();
        self.close();
        self.dialer().take();
    }

    pub fn is_open(&self) -> bool {
        self.state.load(SeqCst) & OPEN != 0 && !self.cut.is_set()
    }

    pub fn admit(self: &Arc<Self>) -> Option<Pass> {
        let enter = |state| (state & OPEN != 0 && !self.cut.is_set()).then_some((state | USED) + ONE_PASS);
        self.state.fetch_update(SeqCst, SeqCst, enter).ok()?;
        Some(Pass(self.clone()))
    }

    /// Whether a pass is out, or has been since the last call.
    pub fn was_used(&self) -> bool {
        let keep_if_in_use = |state| (state < ONE_PASS).then_some(state & !USED);
        self.state.fetch_update(SeqCst, SeqCst, keep_if_in_use).unwrap_or_else(|state| state) >= USED
    }

    /// Waits until no pass is left, or until a cut has made them void. The caller bounds the wait.
    pub async fn drained(&self) {
        self.state.fetch_or(WATCHED, SeqCst);
        self.wait_until(|| self.state.load(SeqCst) < ONE_PASS || self.cut.is_set()).await;
    }

    /// Waits until the entrance is closed or cut.
    pub async fn closed(&self) {
        self.wait_until(|| !self.is_open()).await;
    }

    /// Runs `work`, or drops it as soon as the entrance is cut.
    pub async fn unless_cut<F: Future>(&self, work: F) -> Option<F::Output> {
        self.cut.unless_set(work).await
    }

    /// Connects to a port of the instance, whether or not the entrance is open.
    pub async fn connect(&self, port: u16) -> io::Result<TcpStream> {
        let gone = || io::Error::new(io::ErrorKind::ConnectionAborted, "the sandbox is gone");
        let dialer = self.dialer().clone();
        let (socket, address) = dialer.ok_or_else(gone)?.socket()?;
        let connecting = tokio::time::timeout(CONNECT_TIMEOUT, socket.connect((address, port).into()));
        let stream = self.unless_cut(connecting).await.ok_or_else(gone)???;
        stream.set_nodelay(true)?;
        Ok(stream)
    }

    fn dialer(&self) -> MutexGuard<'_, Option<Arc<dyn Dialer>>> {
        self.dialer.lock().unwrap_or_else(PoisonError::into_inner)
    }

    async fn wait_until(&self, condition: impl Fn() -> bool) {
        loop {
            let changed = self.changed.notified();
            if condition() {
                return;
            }
            changed.await;
        }
    }
}

impl fmt::Debug for Entrance {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Entrance")
            .field("open", &self.is_open())
            .field("passes", &(self.state.load(SeqCst) / ONE_PASS))
            .finish()
    }
}

/// Holds up a suspend for as long as one request, response body or upgraded stream lives.
#[derive(Debug)]
pub struct Pass(Arc<Entrance>);

impl Pass {
    pub fn entrance(&self) -> &Arc<Entrance> {
        &self.0
    }
}

/// Works on a closed entrance too: the original already holds up the drain.
impl Clone for Pass {
    fn clone(&self) -> Self {
        self.0.state.fetch_add(ONE_PASS, SeqCst);
        Self(self.0.clone())
    }
}

impl Drop for Pass {
    fn drop(&mut self) {
        if self.0.state.fetch_sub(ONE_PASS, SeqCst) & !(OPEN | USED) == ONE_PASS | WATCHED {
            self.0.changed.notify_waiters();
        }
    }
}

/// A flag that is set once. Unlike a `CancellationToken`, watching it takes no lock on each poll.
#[derive(Debug, Default)]
pub struct Latch {
    set: AtomicBool,
    watchers: Notify,
}

impl Latch {
    pub fn set(&self) {
        self.set.store(true, SeqCst);
        self.watchers.notify_waiters();
    }

    pub fn is_set(&self) -> bool {
        self.set.load(SeqCst)
    }

    /// Runs `work`, or drops it as soon as the latch is set.
    pub async fn unless_set<F: Future>(&self, work: F) -> Option<F::Output> {
        let mut work = pin!(work);
        let mut notified = pin!(self.watchers.notified());
        let mut registered: Option<task::Waker> = None;
        poll_fn(|cx| {
            if self.is_set() {
                return Poll::Ready(None);
            }
            if let Poll::Ready(output) = work.as_mut().poll(cx) {
                return Poll::Ready(Some(output));
            }
            if !registered.as_ref().is_some_and(|waker| waker.will_wake(cx.waker())) {
                registered = Some(cx.waker().clone());
                return notified.as_mut().poll(cx).map(|()| None);
            }
            Poll::Pending
        })
        .await
    }
}

/// The installation's bearer token.
#[derive(Clone)]
pub struct Token(Arc<[u8]>);

impl Token {
    pub fn new(secret: &str) -> Self {
        Self(secret.as_bytes().into())
    }

    /// Compares in constant time. An empty secret matches nothing.
    pub fn matches(&self, presented: &[u8]) -> bool {
        !self.0.is_empty() && self.0.ct_eq(presented).into()
    }
}

impl fmt::Debug for Token {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("Token(..)")
    }
}

#[cfg(test)]
mod tests {
    use std::future::pending;

    use super::*;

    struct Loopback;

    impl Dialer for Loopback {
        fn socket(&self) -> io::Result<(TcpSocket, Ipv4Addr)> {
            Ok((TcpSocket::new_v4()?, Ipv4Addr::LOCALHOST))
        }
    }

    fn is_ready(future: std::pin::Pin<&mut impl Future>) -> bool {
        future.poll(&mut task::Context::from_waker(task::Waker::noop())).is_ready()
    }

    #[test]
    fn admits_only_while_open_and_never_after_a_cut() {
        let entrance = Entrance::new(Loopback);
        assert!(entrance.admit().is_none());
        entrance.open();
        assert!(entrance.admit().is_some());
        entrance.close();
        assert!(entrance.admit().is_none());
        entrance.open();
        assert!(entrance.admit().is_some());
        entrance.cut();
        entrance.open();
        assert!(entrance.admit().is_none());
    }

    #[test]
    fn drains_with_the_last_pass_whether_open_or_closed() {
        for closing in [true, false] {
            let entrance = Entrance::new(Loopback);
            entrance.open();
            let first = entrance.admit().unwrap();
            if closing {
                entrance.close();
            }
            let second = first.clone();
            let mut drained = pin!(entrance.drained());
            drop(first);
            assert!(!is_ready(drained.as_mut()));
            drop(second);
            assert!(is_ready(drained));
        }
    }

    #[tokio::test]
    async fn a_cut_ends_work_voids_passes_and_refuses_connections() {
        let listener = tokio::net::TcpListener::bind("127.0.0.1:0").await.unwrap();
        let port = listener.local_addr().unwrap().port();
        let entrance = Entrance::new(Loopback);
        assert!(entrance.connect(port).await.unwrap().nodelay().unwrap());
        entrance.open();
        let pass = entrance.admit().unwrap();
        let held = pass.clone();
        let work = tokio::spawn(async move { held.entrance().unless_cut(pending::<()>()).await });
        tokio::task::yield_now().await;
        entrance.cut();
        assert_eq!(work.await.unwrap(), None);
        assert!(is_ready(pin!(entrance.drained())));
        assert_eq!(entrance.connect(port).await.unwrap_err().kind(), io::ErrorKind::ConnectionAborted);
    }

    #[test]
    fn a_token_matches_only_itself_and_does_not_print() {
        let token = Token::new("secret");
        assert!(token.matches(b"secret"));
        assert!(!token.matches(b"secreT") && !token.matches(b"secre") && !token.matches(b""));
        assert!(!Token::new("").matches(b""));
        assert!(!format!("{token:?}").contains("secret"));
    }
}
