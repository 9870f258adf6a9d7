//! A worker's links to its peers.
//!
//! A link is opened when a call first needs it, and is kept for as long as both seats are in the view. It belongs to
//! that pair of seats, so a worker that was dropped can never write into a segment that is in use again.

use std::collections::{BTreeMap, HashMap, HashSet};
use std::net::{IpAddr, SocketAddr, TcpListener};
use std::os::fd::{AsFd, OwnedFd};
use std::str::FromStr;
use std::sync::atomic::{AtomicU64, Ordering::SeqCst};
use std::sync::{Arc, Weak};
use std::time::{Duration, Instant};
use std::{fmt, io, thread};

use parking_lot::Mutex;
use reknit_protocol::{Endpoint, Incarnation, Member, View};
use rustix::net::{Shutdown, shutdown};

use super::handshake::{self, Ends, LinkRules};
use super::link::Link;
use crate::Unshared;

/// How many connections may be saying who they are. The oldest makes room, so idle ones cannot keep a peer out.
const MOST_GREETINGS: usize = 256;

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
    Failed(String),
    Open(Arc<Link>),
}

/// One worker's end of the data path. Dropping it closes its links and listeners.
pub struct Mesh {
    own: Incarnation,
    transport: Transport,
    listening: Mutex<Option<(Endpoint, Vec<Unshared<OwnedFd>>)>>,
    shared: Arc<Shared>,
}

#[derive(Default)]
struct Shared {
    slots: Mutex<HashMap<Ends, Slot>>,
    rules: Mutex<LinkRules>,
    greetings: Mutex<BTreeMap<(Instant, u64), OwnedFd>>,
    /// Counts wake-ups, so that a call can tell whether it has missed one.
    generation: AtomicU64,
    /// The event descriptors of the threads that sleep in a call.
    sleepers: Mutex<Vec<Arc<OwnedFd>>>,
}

impl Shared {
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
        Mesh { own, transport, listening: Mutex::new(None), shared: Arc::default() }
    }

    /// They hold for the links that are opened from now on.
    pub fn set_rules(&self, rules: LinkRules) {
        *self.shared.rules.lock() = rules;
    }

    /// Opens a link to each of `peers` and closes it again. It blocks, and returns the failures.
    pub fn probe(&self, own: &Endpoint, peers: &[Member]) -> Vec<(Incarnation, String)> {
        let rules = self.shared.rules.lock().clone();
        let probe = |peer: &Member| {
            let error =
                handshake::dial(Ends::probe(self.own, peer.seat()), own, &peer.profile.endpoint, &rules).err()?;
            Some((peer.incarnation(), format!("to {}: {error}", peer.name())))
        };
        thread::scope(|scope| {
            let probes: Vec<_> = peers.iter().map(|peer| scope.spawn(|| probe(peer))).collect();
            probes.into_iter().filter_map(|probe| probe.join().ok().flatten()).collect()
        })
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
        if let Some(listener) = tcp {
            endpoint.tcp = Some(listener.local_addr()?);
            sockets.push(Unshared::new(listener.as_fd().try_clone_to_owned()?));
            let listener = Unshared::new(listener);
            self.serve(move || listener.get().accept().map(|(socket, _)| socket), handshake::accept_tcp)?;
        }
        if let Some((listener, address)) = local {
            endpoint.local = Some(address);
            sockets.push(Unshared::new(listener.as_fd().try_clone_to_owned()?));
            let listener = Unshared::new(listener);
            self.serve(move || listener.get().accept().map(|(socket, _)| socket), handshake::accept_locally)?;
        }
        Ok(listening.insert((endpoint, sockets)).0.clone())
    }

    fn serve<S: AsFd + Send + 'static>(
        &self,
        accept: impl Fn() -> io::Result<S> + Send + 'static,
        greet: fn(S, Incarnation, &LinkRules) -> io::Result<(Ends, Link)>,
    ) -> io::Result<()> {
        let (shared, own) = (Arc::downgrade(&self.shared), self.own);
        let open = move |socket: S, number, shared: &Weak<Shared>| {
            let (Some(shared), key) = (shared.upgrade(), (Instant::now(), number)) else { return Ok(()) };
            let mut greetings = shared.greetings.lock();
            greetings.insert(key, socket.as_fd().try_clone_to_owned()?);
            if greetings.len() > MOST_GREETINGS {
                greetings.pop_first().map(|(_, oldest)| shutdown(oldest, Shutdown::Both));
            }
            drop(greetings);
            let (rules, shared) = (shared.rules.lock().clone(), Arc::downgrade(&shared));
            spawn("reknit-greet", move || {
                let (outcome, Some(shared)) = (greet(socket, own, &rules), shared.upgrade()) else { return };
                shared.greetings.lock().remove(&key);
                match outcome {
                    Ok((ends, _)) if ends.is_probe() => {}
                    Ok((ends, link)) => {
                        shared.slots.lock().insert(ends, Slot::Open(Arc::new(link)));
                        shared.wake();
                    }
                    Err(error) => tracing::debug!("refused a link: {error}"),
                }
            })
        };
        spawn("reknit-accept", move || {
            for number in 0_u64.. {
                match accept().and_then(|socket| open(socket, number, &shared)) {
                    Ok(()) => {}
                    // The mesh has shut the listener down.
                    Err(error) if error.kind() == io::ErrorKind::InvalidInput => return,
                    Err(error) => {
                        tracing::warn!("cannot accept a link from another worker: {error}");
                        thread::sleep(Duration::from_millis(100));
                    }
                }
            }
        })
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
    pub(super) fn link(&self, own: &Member, peer: &Member) -> io::Result<Option<Arc<Link>>> {
        let ends = ends(own, peer);
        let mut slots = self.shared.slots.lock();
        match slots.get(&ends) {
            Some(Slot::Open(link)) => return Ok(Some(link.clone())),
            Some(Slot::Failed(error)) => {
                let error = io::Error::other(error.clone());
                slots.remove(&ends);
                return Err(error);
            }
            None if ends.dialer == own.seat() => {}
            None | Some(Slot::Dialing) => return Ok(None),
        }
        let (shared, own, peer) = (Arc::downgrade(&self.shared), own.profile.clone(), peer.profile.clone());
        let rules = self.shared.rules.lock().clone();
        spawn("reknit-dial", move || {
            let outcome = handshake::dial(ends, &own.endpoint, &peer.endpoint, &rules);
            let Some(shared) = shared.upgrade() else { return };
            if let Some(slot) = shared.slots.lock().get_mut(&ends) {
                *slot = outcome.map_or_else(|error| Slot::Failed(error.to_string()), |link| Slot::Open(Arc::new(link)));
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

fn spawn(name: &str, work: impl FnOnce() + Send + 'static) -> io::Result<()> {
    thread::Builder::new().name(name.into()).spawn(work).map(drop)
}
