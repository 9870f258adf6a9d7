//! A worker's links to its peers.
//!
//! A link is opened when a call first needs it, and is kept for as long as both seats are in the view. It belongs to
//! that pair of seats, so a worker that was dropped can never write into a segment that is in use again.

use std::collections::HashSet;
use std::net::{IpAddr, SocketAddr, TcpListener};
use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::net::UnixListener;
use std::sync::{Arc, OnceLock};
use std::time::Duration;
use std::{io, thread};

use parking_lot::{Mutex, MutexGuard};
use reknit_protocol::{Endpoint, Incarnation, Member, View};
use rustix::net::{Shutdown, shutdown};

use super::Transport;
use super::acceptor::Acceptor;
use super::fault::{Fault, spawn};
use super::handshake::{self, Ends, LinkRules};
use super::link::Link;
use super::link_table::LinkTable;
use super::outbox::Outbox;
use crate::{Error, Unshared, catch_panic};

/// How long a call waits for a peer's link while this worker cannot accept one. The peer may yet get in over TCP.
const SHORTAGE_GRACE: Duration = Duration::from_secs(1);

type ReportFault = Box<dyn Fn(&Error) + Send + Sync>;

/// One worker's end of the data path. Dropping it closes its links and listeners.
pub struct Mesh {
    own: Incarnation,
    transport: Transport,
    listening: Mutex<Option<(Endpoint, Vec<Unshared<OwnedFd>>)>>,
    rules: Arc<Mutex<LinkRules>>,
    links: Arc<LinkTable>,
    acceptor: Arc<Acceptor>,
    outbox: Mutex<Outbox>,
    report_fault: OnceLock<ReportFault>,
}

fn ends(own: &Member, peer: &Member) -> Ends {
    Ends { dialer: own.seat().max(peer.seat()), acceptor: own.seat().min(peer.seat()) }
}

impl Mesh {
    pub fn new(own: Incarnation, transport: Transport) -> Mesh {
        let (rules, links) = (Arc::<Mutex<LinkRules>>::default(), Arc::<LinkTable>::default());
        let acceptor = Acceptor::new(own, rules.clone(), links.clone());
        let (listening, outbox, report_fault) = Default::default();
        Mesh { own, transport, listening, rules, links, acceptor, outbox, report_fault }
    }

    /// The rules apply to the links that are opened from now on.
    pub fn set_rules(&self, rules: LinkRules) {
        *self.rules.lock() = rules;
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
            let shortage = self.acceptor.shortage(Duration::ZERO);
            shortage.map_or(Ok(()), |cause| Err(self.own_fault("accept links from other workers", &cause)))
        };
        can_accept()?;
        let rules = self.rules.lock().clone();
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
        let failed = |fault: Fault| io::Error::other(fault.cause());
        if let Some(listener) = tcp {
            endpoint.tcp = Some(listener.local_addr()?);
            sockets.push(Unshared::new(listener.as_fd().try_clone_to_owned()?));
            let accept = |listener: &TcpListener| listener.accept().map(|(socket, _)| socket);
            self.acceptor.serve(Unshared::new(listener), accept, handshake::accept_tcp).map_err(failed)?;
        }
        if let Some((listener, address)) = local {
            endpoint.local = Some(address);
            sockets.push(Unshared::new(listener.as_fd().try_clone_to_owned()?));
            let accept = |listener: &UnixListener| listener.accept().map(|(socket, _)| socket);
            self.acceptor.serve(Unshared::new(listener), accept, handshake::accept_locally).map_err(failed)?;
        }
        Ok(listening.insert((endpoint, sockets)).0.clone())
    }

    /// Has every call that is running ask its [`Watch`](crate::Watch) again, at once.
    pub fn wake(&self) {
        self.links.wake();
    }

    /// Closes the links of seats that `view` has dropped. Those of later views are kept.
    pub fn retain(&self, view: &View) {
        let seats: HashSet<_> = view.members.iter().map(Member::seat).collect();
        let stands = |seat| seats.contains(&seat) || seat.since > view.id;
        self.links.retain(|ends| stands(ends.dialer) && stands(ends.acceptor));
    }

    fn stop_listening(&self) {
        for listener in self.listening.lock().iter().flat_map(|(_, sockets)| sockets) {
            let _ = shutdown(listener.get(), Shutdown::Both);
        }
    }

    /// Breaks every link and takes no more, so that peers which wait for this worker fail at once.
    pub fn hang_up(&self) {
        self.stop_listening();
        self.links.shut_down_all();
    }

    /// The transport of the open link between `own` and `peer`, if there is one.
    pub fn transport_to(&self, own: &Member, peer: &Member) -> Option<Transport> {
        self.links.transport(ends(own, peer))
    }

    /// The link between two members, or `None` until it is open; a wake-up tells of that.
    pub(super) fn link(&self, own: &Member, peer: &Member) -> Result<Option<Arc<Link>>, Fault> {
        let ends = ends(own, peer);
        self.links.get(ends, || {
            if ends.dialer != own.seat() {
                return self.acceptor.shortage(SHORTAGE_GRACE).map(Fault::Own).map_or(Ok(false), Err);
            }
            let (links, own, peer) = (Arc::downgrade(&self.links), own.profile.clone(), peer.profile.clone());
            let rules = self.rules.lock().clone();
            let started = spawn("reknit-dial", move || {
                let dial = || handshake::dial(ends, &own.endpoint, &peer.endpoint, &rules);
                let outcome = catch_panic("dialing", dial).unwrap_or_else(|panic| Err(Fault::Own(panic)));
                if let Some(links) = links.upgrade() {
                    links.finish_dialing(ends, outcome);
                }
            });
            started.map(|()| true)
        })
    }

    /// No link may be locked while this is called.
    pub(super) fn outbox(&self) -> MutexGuard<'_, Outbox> {
        self.outbox.lock()
    }

    pub(super) fn links(&self) -> &LinkTable {
        &self.links
    }
}

impl Drop for Mesh {
    fn drop(&mut self) {
        self.stop_listening();
    }
}
