//! Opening a link. These calls block, so each runs on a thread of its own.
//!
//! The dialer names both seats, and the acceptor repeats them if it is the worker that was meant. Over a UNIX socket
//! the acceptor then passes a new segment.

use std::io::{self, IoSlice, IoSliceMut, Read, Write};
use std::mem::MaybeUninit;
use std::net::{SocketAddr, TcpStream};
use std::os::fd::{AsFd, OwnedFd};
use std::os::linux::net::SocketAddrExt;
use std::os::unix::fs::MetadataExt;
use std::os::unix::net::{self, UnixListener, UnixStream};
use std::time::Duration;

use reknit_protocol::{Decoder, Endpoint, Incarnation, LocalAddress, Seat, encode, preamble};
use rustix::net::{
    AddressFamily, RecvAncillaryBuffer, RecvAncillaryMessage, RecvFlags, SendAncillaryBuffer, SendAncillaryMessage,
    SendFlags, SocketAddrUnix, SocketFlags, SocketType, recvmsg, sendmsg,
};
use serde::{Deserialize, Serialize};

use super::Transport;
use super::link::Link;
use super::transport::{Segment, ShmPipe, Side, TcpPipe};

const PATIENCE: Duration = Duration::from_secs(10);
const MAX_HELLO: usize = 1024;

/// The two ends of a link. The newer seat dials.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub(super) struct Ends {
    pub dialer: Seat,
    pub acceptor: Seat,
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

/// Equal for processes that share abstract sockets. It keeps a probe from knocking at a stranger's socket that
/// happens to have a remote peer's address; where `/proc` is missing, the probe alone decides.
fn host_id() -> u64 {
    let boot = std::fs::read("/proc/sys/kernel/random/boot_id").unwrap_or_default();
    let namespace = std::fs::metadata("/proc/self/ns/net").map_or(0, |namespace| namespace.ino());
    xxhash_rust::xxh3::xxh3_64_with_seed(&boot, namespace)
}

/// Connects to `peer` by the best transport that both have: shared memory if a probe gets through, or else TCP.
pub(super) fn dial(ends: Ends, own: &Endpoint, peer: &Endpoint) -> io::Result<Link> {
    let local = peer.local.as_ref().filter(|peer| own.local.as_ref().is_some_and(|own| own.host == peer.host));
    match (local.map(|address| dial_locally(ends, address)), own.tcp.and(peer.tcp)) {
        (Some(Ok(link)), _) => Ok(link),
        (_, Some(address)) => {
            dial_tcp(ends, address).map_err(|error| io::Error::new(error.kind(), format!("{address}: {error}")))
        }
        (Some(failure), None) => failure,
        (None, None) => Err(io::Error::other("the two have no transport in common")),
    }
}

fn dial_locally(ends: Ends, address: &LocalAddress) -> io::Result<Link> {
    let mut socket = UnixStream::connect_addr(&net::SocketAddr::from_abstract_name(&address.name)?)?;
    socket.set_read_timeout(Some(PATIENCE))?;
    introduce(&mut socket, ends)?;
    let segment = Segment::map(receive_file(&socket)?.as_fd(), Side::Guest)?;
    Link::new(Box::new(ShmPipe::new(segment, socket)), Transport::Shm)
}

fn dial_tcp(ends: Ends, address: SocketAddr) -> io::Result<Link> {
    let mut socket = TcpStream::connect_timeout(&address, PATIENCE)?;
    socket.set_read_timeout(Some(PATIENCE))?;
    introduce(&mut socket, ends)?;
    Link::new(Box::new(TcpPipe::new(socket)?), Transport::Tcp)
}

pub(super) fn accept_locally(mut socket: UnixStream, own: Incarnation) -> io::Result<(Ends, Link)> {
    socket.set_read_timeout(Some(PATIENCE))?;
    let ends = answer(&mut socket, own)?;
    let (segment, file) = Segment::create()?;
    send_file(&socket, &file)?;
    Ok((ends, Link::new(Box::new(ShmPipe::new(segment, socket)), Transport::Shm)?))
}

pub(super) fn accept_tcp(mut socket: TcpStream, own: Incarnation) -> io::Result<(Ends, Link)> {
    socket.set_read_timeout(Some(PATIENCE))?;
    let ends = answer(&mut socket, own)?;
    Ok((ends, Link::new(Box::new(TcpPipe::new(socket)?), Transport::Tcp)?))
}

fn introduce(socket: &mut (impl Read + Write), ends: Ends) -> io::Result<()> {
    write_ends(socket, ends)?;
    if read_ends(socket)? == ends { Ok(()) } else { Err(io::Error::other("another worker answered")) }
}

fn answer(socket: &mut (impl Read + Write), own: Incarnation) -> io::Result<Ends> {
    let ends = read_ends(socket)?;
    if ends.acceptor.incarnation != own {
        return Err(io::Error::other("the link was meant for another worker"));
    }
    write_ends(socket, ends).map(|()| ends)
}

fn write_ends(socket: &mut impl Write, ends: Ends) -> io::Result<()> {
    let mut bytes = preamble();
    encode(&ends, &mut bytes);
    socket.write_all(&bytes)
}

/// Reads a byte at a time, so as to leave whatever follows in the socket.
fn read_ends(socket: &mut impl Read) -> io::Result<Ends> {
    let mut decoder = Decoder::new(MAX_HELLO);
    loop {
        let mut byte = [0];
        socket.read_exact(&mut byte).map_err(|error| match error.kind() {
            io::ErrorKind::WouldBlock => io::Error::other(format!("no answer within {PATIENCE:?}")),
            io::ErrorKind::UnexpectedEof => io::Error::other("the peer hung up"),
            _ => error,
        })?;
        decoder.push(&byte);
        if let Some(ends) = decoder.pop().map_err(io::Error::other)? {
            return Ok(ends);
        }
    }
}

fn send_file(socket: &UnixStream, file: &OwnedFd) -> io::Result<()> {
    let files = [file.as_fd()];
    let mut space = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(1))];
    let mut control = SendAncillaryBuffer::new(&mut space);
    control.push(SendAncillaryMessage::ScmRights(&files));
    rustix::io::retry_on_intr(|| sendmsg(socket, &[IoSlice::new(&[0])], &mut control, SendFlags::NOSIGNAL))?;
    Ok(())
}

fn receive_file(socket: &UnixStream) -> io::Result<OwnedFd> {
    let mut space = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(1))];
    let mut control = RecvAncillaryBuffer::new(&mut space);
    let flags = RecvFlags::CMSG_CLOEXEC;
    rustix::io::retry_on_intr(|| recvmsg(socket, &mut [IoSliceMut::new(&mut [0])], &mut control, flags))?;
    let file = control.drain().find_map(|message| match message {
        RecvAncillaryMessage::ScmRights(mut files) => files.next(),
        _ => None,
    });
    file.ok_or_else(|| io::Error::other("the peer passed no segment"))
}
