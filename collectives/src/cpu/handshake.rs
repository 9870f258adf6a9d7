//! Opening a link. These calls block, so each runs on a thread of its own.
//!
//! After the channel's handshake the dialer names both seats, and the acceptor repeats them if it is the worker that
//! was meant. Over a UNIX socket the acceptor then passes a new segment.

use std::io::{self, Read, Write};
use std::net::{SocketAddr, TcpStream};
use std::os::fd::{AsFd, OwnedFd};
use std::os::linux::net::SocketAddrExt;
use std::os::unix::fs::MetadataExt;
use std::os::unix::net::{self, UnixListener, UnixStream};
use std::time::Duration;

use minicbor::{Decode, Encode};
use reknit_protocol::{Channel, Endpoint, Incarnation, LocalAddress, Purpose, Seat, Security, ViewId};
use rustix::net::{AddressFamily, RecvFlags, SendFlags, SocketAddrUnix, SocketFlags, SocketType};

use super::Transport;
use super::fault::Fault;
use super::greeting::Greeting;
use super::link::Link;
use super::transport::{Segment, ShmPipe, Side, TcpPipe, files};

const PATIENCE: Duration = Duration::from_secs(10);

/// How a worker's links are set up.
#[derive(Clone, Debug)]
pub struct LinkRules {
    pub security: Security,
    /// How long a TCP path may be cut before its link has failed.
    pub timeout: Duration,
}

impl Default for LinkRules {
    fn default() -> LinkRules {
        LinkRules { security: Security::default(), timeout: Duration::from_secs(60) }
    }
}

impl LinkRules {
    /// Shared memory is not encrypted, so its socket only proves the token.
    fn local(&self) -> Security {
        Security { tls: false, ..self.security.clone() }
    }
}

/// The two ends of a link. The newer seat dials.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Encode, Decode)]
pub(super) struct Ends {
    #[n(0)]
    pub dialer: Seat,
    #[n(1)]
    pub acceptor: Seat,
}

impl Ends {
    /// The ends of a link that is opened only as a test. The dialer names a view that no real seat has.
    pub fn probe(own: Incarnation, peer: Seat) -> Ends {
        Ends { dialer: Seat { since: ViewId(u64::MAX), incarnation: own }, acceptor: peer }
    }

    pub fn is_probe(&self) -> bool {
        self.dialer.since == ViewId(u64::MAX)
    }
}

/// Listens on an abstract UNIX address that the kernel picks.
pub(super) fn listen_locally() -> io::Result<(UnixListener, LocalAddress)> {
    let socket = rustix::net::socket_with(AddressFamily::UNIX, SocketType::STREAM, SocketFlags::CLOEXEC, None)?;
    rustix::net::bind(&socket, &SocketAddrUnix::new_unnamed())?;
    rustix::net::listen(&socket, 4096)?;
    let listener = UnixListener::from(socket);
    let address = listener.local_addr()?;
    let name = address.as_abstract_name().ok_or_else(|| io::Error::other("the kernel gave no abstract address"))?;
    Ok((listener, LocalAddress { host: host_id(), name: name.into() }))
}

/// Equal for processes that share abstract sockets. It keeps a probe from connecting to an unrelated socket that
/// happens to have a remote peer's address; where `/proc` is missing, the probe alone decides.
fn host_id() -> u64 {
    let boot = std::fs::read("/proc/sys/kernel/random/boot_id").unwrap_or_default();
    let namespace = std::fs::metadata("/proc/self/ns/net").map_or(0, |namespace| namespace.ino());
    xxhash_rust::xxh3::xxh3_64_with_seed(&boot, namespace)
}

/// Connects to `peer` by the best transport that both have: shared memory if a probe gets through, or else TCP.
pub(super) fn dial(ends: Ends, own: &Endpoint, peer: &Endpoint, rules: &LinkRules) -> Result<Link, Fault> {
    let local = peer.local.as_ref().filter(|peer| own.local.as_ref().is_some_and(|own| own.host == peer.host));
    match (local.map(|address| dial_locally(ends, address, rules).map_err(Fault::from)), own.tcp.and(peer.tcp)) {
        (Some(Ok(link)), _) => Ok(link),
        (local, Some(address)) => dial_tcp(ends, address, rules).map_err(|error| match (local, error.into()) {
            (Some(Err(own @ Fault::Own(_))), _) | (_, own @ Fault::Own(_)) => own,
            (_, Fault::Path(cause)) => Fault::Path(format!("{address}: {cause}")),
        }),
        (Some(failure), None) => failure,
        (None, None) => Err(Fault::Path("the two have no transport in common".into())),
    }
}

fn dial_locally(ends: Ends, address: &LocalAddress, rules: &LinkRules) -> io::Result<Link> {
    let socket = UnixStream::connect_addr(&net::SocketAddr::from_abstract_name(&address.name)?)?;
    let Greeting { socket, .. } = introduce(socket, ends, &rules.local())?;
    let segment = Segment::map(receive_segment(&socket)?.as_fd(), Side::Guest)?;
    Link::new(Box::new(ShmPipe::new(segment, socket)), Transport::Shm)
}

fn dial_tcp(ends: Ends, address: SocketAddr, rules: &LinkRules) -> io::Result<Link> {
    let socket = TcpStream::connect_timeout(&address, (rules.timeout / 2).min(PATIENCE))?;
    socket.set_nodelay(true)?;
    over_tcp(introduce(socket, ends, &rules.security)?, rules)
}

fn over_tcp(Greeting { socket, channel, unread, .. }: Greeting<TcpStream>, rules: &LinkRules) -> io::Result<Link> {
    let tls = channel.is_encrypted().then_some((channel, unread));
    Link::new(Box::new(TcpPipe::new(socket, tls, rules.timeout)?), Transport::Tcp)
}

pub(super) fn accept_locally(socket: UnixStream, own: Incarnation, rules: &LinkRules) -> io::Result<(Ends, Link)> {
    let (ends, Greeting { socket, .. }) = answer(socket, own, &rules.local())?;
    let (segment, file) = Segment::create()?;
    files::send(&socket, file.as_fd(), SendFlags::empty())?;
    Ok((ends, Link::new(Box::new(ShmPipe::new(segment, socket)), Transport::Shm)?))
}

pub(super) fn accept_tcp(socket: TcpStream, own: Incarnation, rules: &LinkRules) -> io::Result<(Ends, Link)> {
    socket.set_nodelay(true)?;
    let (ends, greeting) = answer(socket, own, &rules.security)?;
    Ok((ends, over_tcp(greeting, rules)?))
}

fn introduce<S: Read + Write + AsFd>(socket: S, ends: Ends, security: &Security) -> io::Result<Greeting<S>> {
    let mut greeting = Greeting::new(socket, Channel::dial(Purpose::Data, security), PATIENCE)?;
    greeting.send(&ends)?;
    if greeting.receive::<Ends>()? == ends { Ok(greeting) } else { Err(io::Error::other("another worker answered")) }
}

fn answer<S: Read + Write + AsFd>(socket: S, own: Incarnation, security: &Security) -> io::Result<(Ends, Greeting<S>)> {
    let mut greeting = Greeting::new(socket, Channel::accept(Purpose::Data, security), PATIENCE)?;
    let ends: Ends = greeting.receive()?;
    if ends.acceptor.incarnation != own {
        return Err(io::Error::other("the link was meant for another worker"));
    }
    greeting.send(&ends).map(|()| (ends, greeting))
}

fn receive_segment(socket: &UnixStream) -> io::Result<OwnedFd> {
    files::receive(socket, &mut [0], RecvFlags::empty())?
        .1
        .ok_or_else(|| io::Error::other("the peer passed no segment"))
}
