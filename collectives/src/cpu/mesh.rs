//! A worker's links to its peers.
//!
//! A link is opened when a call first needs it, and is kept for as long as both seats are in the view. It belongs to
//! that pair of seats, so a worker that was dropped can never write into a segment that is in use again.

use std::collections::{HashMap, HashSet};
use std::net::{IpAddr, SocketAddr, TcpListener};
use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::net::UnixListener;
use std::str::FromStr;
use std::sync::atomic::{AtomicU64, Ordering::SeqCst};
use std::sync::{Arc, OnceLock};
use std::time::Duration;
use std::{fmt, io, thread};

use parking_lot::Mutex;
use reknit_protocol::{Endpoint, Incarnation, Member, View};
use rustix::net::{Shutdown, shutdown};

use super::acceptor::{self, Arrivals};
use super::fault::Fault;
use super::handshake::{self, Ends, LinkRules};
use super::link::Link;
use crate::{Error, Unshared, catch_panic};

/// How long a call waits for a peer's link while this worker cannot accept one. The peer may yet get in over TCP.
const SHORTAGE_GRACE: Duration = Duration::from_secs(1);

/// How two workers exchange data.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Transport {
    /// Shared memory with each peer that a probe can reach that way, and TCP with the rest.
    #[default]
    Auto,
    Shm,
    Tcp,
}

impl FromStr for Transport {
    type Err = String;

    fn from_str(text: &str) -> Result<Transport, String> {
        let known = [Transport::Auto, Transport::Shm, Transport::Tcp].into_iter();
        known.into_iter().find(|known| known.to_string() == text).ok_or_else(|| "expected auto, shm or tcp".into())
    }
}

impl fmt::Display for Transport {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Transport::Auto => "auto",
            Transport::Shm => "shm",
            Transport::Tcp => "tcp",
        })
    }
}

enum Slot {
    Dialing,
    Failed(Fault),
    Open(Arc<Link>),
}

type ReportFault = Box<dyn Fn(&Error) + Send + Sync>;

/// One worker's end of the data path. Dropping it closes its links and listeners.
pub struct Mesh {
    own: Incarnation,
    transport: Transport,
    listening: Mutex<Option<(Endpoint, Vec<Unshared<OwnedFd>>)>>,
    shared: Arc<Shared>,
    report_fault: OnceLock<ReportFault>,
}

#[derive(Default)]
pub(super) struct Shared {
    slots: Mutex<HashMap<Ends, Slot>>,
    pub rules: Mutex<LinkRules>,
    pub arrivals: Mutex<Arrivals>,
    /// Counts wake-ups, so that a call can tell whether it has missed one.
    generation: AtomicU64,
    /// The event descriptors of the threads that sleep in a call.
    sleepers: Mutex<Vec<Arc<OwnedFd>>>,
}

impl Shared {
    pub fn add_link(&self, ends: Ends, link: Link) {
        self.slots.lock().insert(ends, Slot::Open(Arc::new(link)));
        self.wake();
    }

    fn wake(&self) {
        self.generation.fetch_add(1, SeqCst);
        for sleeper in self.sleepers.lock().iter() {
            // It fails only when the counter is full, which wakes the sleeper as well.
            let _ = rustix::io::write(sleeper, &1u64.to_ne_bytes());
        }
    }
}

fn ends(own: &Member, peer: &Member) -> Ends {
    Ends { dialer: own.seat().max(peer.seat()), acceptor: own.seat().min(peer.seat()) }
}

impl Mesh {
    pub fn new(own: Incarnation, transport: Transport) -> Mesh {
        Mesh { own, transport, listening: Mutex::new(None), shared: Arc::default(), report_fault: OnceLock::new() }
    }

    /// They hold for the links that are opened from now on.
    pub fn set_rules(&self, rules: LinkRules) {
        *self.shared.rules.lock() = rules;
    }

    /// Has `report` called with each [`Error::System`], before the call that has met it fails.
    #[doc(hidden)]
    pub fn on_own_fault(&self, report: impl Fn(&Error) + Send + Sync + 'static) {
        let _ = self.report_fault.set(Box::new(report));
    }

    /// The error for a fault of this worker's own, which keeps it from `doing` something.
    pub(super) fn own_fault(&self, doing: &str, cause: &str) -> Error {
        let error = Error::System(format!("cannot {doing}: {cause}"));
        self.report_fault.get().inspect(|report| report(&error));
        // Peers that are dialing must not wait for an answer.
        self.stop_listening();
        error
    }

    /// Opens a link to each of `peers` and closes it again. It blocks, and returns the failures. It is an error if this
    /// worker itself lacks the means to open a link, or to accept one.
    pub fn probe(&self, own: &Endpoint, peers: &[Member]) -> Result<Vec<(Incarnation, String)>, Error> {
        let can_accept = || {
            let shortage = self.shared.arrivals.lock().shortage(Duration::ZERO);
            shortage.map_or(Ok(()), |cause| Err(self.own_fault("accept links from other workers", &cause)))
        };
        can_accept()?;
        let rules = self.shared.rules.lock().clone();
        let blame = |peer: &Member, fault| match fault {
            Fault::Own(cause) => Err(self.own_fault(&format!("probe the link to {}", peer.name()), &cause)),
            Fault::Path(cause) => Ok((peer.incarnation(), format!("to {}: {cause}", peer.name()))),
        };
        let probe = |peer: &Member| {
            let dialed = handshake::dial(Ends::probe(self.own, peer.seat()), own, &peer.profile.endpoint, &rules);
            dialed.err().map(|fault| blame(peer, fault))
        };
        let failures = thread::scope(|scope| {
            let start =
                |peer| thread::Builder::new().name("reknit-probe".into()).spawn_scoped(scope, move || probe(peer));
            let probes: Vec<_> = peers.iter().map(start).collect();
            let outcomes = probes.into_iter().zip(peers).filter_map(|(probe, peer)| match probe {
                Ok(thread) => thread.join().unwrap_or_else(|panic| std::panic::resume_unwind(panic)),
                Err(error) => Some(blame(peer, Fault::no_thread(&error))),
            });
            outcomes.collect::<Result<_, _>>()
        })?;
        can_accept().map(|()| failures)
    }

    /// Starts to accept links, over TCP on a free port of `ip`. Later calls return the same endpoint.
    pub fn listen(&self, ip: IpAddr) -> io::Result<Endpoint> {
        let mut listening = self.listening.lock();
        if let Some((endpoint, _)) = &*listening {
            return Ok(endpoint.clone());
        }
        let tcp = (self.transport != Transport::Shm).then(|| TcpListener::bind(SocketAddr::new(ip, 0))).transpose()?;
        let local = (self.transport != Transport::Tcp).then(handshake::listen_locally).transpose()?;
        let (mut endpoint, mut sockets) = (Endpoint::default(), Vec::new());
        let mesh = || (Arc::downgrade(&self.shared), self.own);
        let failed = |fault: Fault| io::Error::other(fault.cause());
        if let Some(listener) = tcp {
            endpoint.tcp = Some(listener.local_addr()?);
            sockets.push(Unshared::new(listener.as_fd().try_clone_to_owned()?));
            let accept = |listener: &TcpListener| listener.accept().map(|(socket, _)| socket);
            acceptor::serve(mesh(), Unshared::new(listener), accept, handshake::accept_tcp).map_err(failed)?;
        }
        if let Some((listener, address)) = local {
            endpoint.local = Some(address);
            sockets.push(Unshared::new(listener.as_fd().try_clone_to_owned()?));
            let accept = |listener: &UnixListener| listener.accept().map(|(socket, _)| socket);
            acceptor::serve(mesh(), Unshared::new(listener), accept, handshake::accept_locally).map_err(failed)?;
        }
        Ok(listening.insert((endpoint, sockets)).0.clone())
    }

    /// Has every call that is running ask its [`Watch`](crate::Watch) again, at once.
    pub fn wake(&self) {
        self.shared.wake();
    }

    /// Closes the links of seats that `view` has dropped. Those of later views are kept.
    pub fn retain(&self, view: &View) {
        let seats: HashSet<_> = view.members.iter().map(Member::seat).collect();
        let stands = |seat| seats.contains(&seat) || seat.since > view.id;
        self.shared.slots.lock().retain(|ends, _| stands(ends.dialer) && stands(ends.acceptor));
    }

    fn stop_listening(&self) {
        for listener in self.listening.lock().iter().flat_map(|(_, sockets)| sockets) {
            let _ = shutdown(listener.get(), Shutdown::Both);
        }
    }

    /// Breaks every link and takes no more, so that peers which wait for this worker fail at once.
    pub fn hang_up(&self) {
        self.stop_listening();
        for slot in self.shared.slots.lock().values() {
            if let Slot::Open(link) = slot {
                let _ = shutdown(&link.socket, Shutdown::Both);
            }
        }
        self.wake();
    }

    /// The transport of the open link between `own` and `peer`, if there is one.
    pub fn transport_to(&self, own: &Member, peer: &Member) -> Option<Transport> {
        match self.shared.slots.lock().get(&ends(own, peer)) {
            Some(Slot::Open(link)) => Some(link.transport),
            _ => None,
        }
    }

    /// The link between two members, or `None` until it is open; a wake-up tells of that.
    pub(super) fn link(&self, own: &Member, peer: &Member) -> Result<Option<Arc<Link>>, Fault> {
        let ends = ends(own, peer);
        let mut slots = self.shared.slots.lock();
        match slots.get(&ends) {
            Some(Slot::Open(link)) => return Ok(Some(link.clone())),
            Some(Slot::Failed(fault)) => {
                let fault = fault.clone();
                slots.remove(&ends);
                return Err(fault);
            }
            None if ends.dialer == own.seat() => {}
            None => return self.shared.arrivals.lock().shortage(SHORTAGE_GRACE).map(Fault::Own).map_or(Ok(None), Err),
            Some(Slot::Dialing) => return Ok(None),
        }
        let (shared, own, peer) = (Arc::downgrade(&self.shared), own.profile.clone(), peer.profile.clone());
        let rules = self.shared.rules.lock().clone();
        spawn("reknit-dial", move || {
            let dial = || handshake::dial(ends, &own.endpoint, &peer.endpoint, &rules);
            let outcome = catch_panic("dialing", dial).unwrap_or_else(|panic| Err(Fault::Own(panic)));
            let Some(shared) = shared.upgrade() else { return };
            if let Some(slot) = shared.slots.lock().get_mut(&ends) {
                *slot = outcome.map_or_else(Slot::Failed, |link| Slot::Open(Arc::new(link)));
            }
            shared.wake();
        })?;
        slots.insert(ends, Slot::Dialing);
        Ok(None)
    }

    /// Closes a link that has failed, so that the peer learns of it and the next call opens a new one.
    pub(super) fn discard(&self, link: &Arc<Link>) {
        let _ = shutdown(&link.socket, Shutdown::Both);
        self.shared.slots.lock().retain(|_, slot| !matches!(slot, Slot::Open(open) if Arc::ptr_eq(open, link)));
    }

    pub(super) fn generation(&self) -> u64 {
        self.shared.generation.load(SeqCst)
    }

    /// Runs `sleep` while wake-ups are written to `event`.
    pub(super) fn with_sleeper<T>(&self, event: &Arc<OwnedFd>, sleep: impl FnOnce() -> T) -> T {
        self.shared.sleepers.lock().push(event.clone());
        let outcome = sleep();
        self.shared.sleepers.lock().retain(|sleeper| !Arc::ptr_eq(sleeper, event));
        outcome
    }
}

impl Drop for Mesh {
    fn drop(&mut self) {
        self.stop_listening();
    }
}

pub(super) fn spawn(name: &str, work: impl FnOnce() + Send + 'static) -> Result<(), Fault> {
    thread::Builder::new().name(name.into()).spawn(work).map(drop).map_err(|error| Fault::no_thread(&error))
}
