//! The open connection to the leader. The link actor reads it, except while it is lent to a thread that waits for an answer.

use std::io;
use std::net::TcpStream;
use std::sync::Arc;
use std::time::Duration;

use futures_util::{Stream, stream};
use reknit_collectives::NotInherited;
use reknit_protocol::{Channel, Decoder, ToCoordinator, ToWorker, encode};
use rustix::event::epoll::{self, CreateFlags, EventData, EventFlags};
use rustix::io::Errno;
use rustix::net::{RecvFlags, SendFlags, recv, send};
use tokio::net::unix::pipe::Receiver;
use tokio::sync::Notify;

use crate::control_socket::{Socket, SocketError};

/// How long a thread that has borrowed the socket waits on it. It sees nothing else meanwhile.
pub(super) const LOAN: Duration = Duration::from_millis(2);
const READ_SIZE: usize = 4096;

/// What one read of the socket has given, unless there was nothing to read.
pub(super) type Received<'a> = Option<Result<&'a [u8], SocketError>>;

pub(super) struct Connection {
    socket: Arc<SharedSocket>,
    channel: Channel,
    decoder: Decoder,
    frame: Vec<u8>,
    /// The actor waits on this set, which has only the socket. So any thread can stop the socket from waking the actor.
    watched: Arc<Receiver>,
    summons: Arc<Notify>,
    is_lent: bool,
}

pub(super) struct SharedSocket {
    _not_inherited: NotInherited,
    stream: TcpStream,
}

impl SharedSocket {
    fn read<'a>(&self, buffer: &'a mut [u8], flags: RecvFlags) -> Received<'a> {
        match recv(&self.stream, &mut *buffer, flags) {
            Ok((0, _)) => Some(Err(SocketError::Closed)),
            Ok((size, _)) => Some(Ok(&buffer[..size])),
            Err(Errno::AGAIN | Errno::INTR) => None,
            Err(error) => Some(Err(io::Error::from(error).into())),
        }
    }

    /// Waits for up to [`LOAN`].
    pub fn wait_and_read<'a>(&self, buffer: &'a mut [u8]) -> Received<'a> {
        self.read(buffer, RecvFlags::empty())
    }
}

pub(super) fn read_buffer() -> [u8; READ_SIZE] {
    [0; READ_SIZE]
}

impl Connection {
    /// The stream has an item whenever the actor should read the connection and look at its link.
    pub fn new(socket: Socket) -> io::Result<(Connection, impl Stream<Item = ()>)> {
        let Socket { not_inherited, stream, channel, decoder } = socket;
        let socket = SharedSocket { _not_inherited: not_inherited, stream: stream.into_std()? };
        socket.stream.set_nonblocking(false)?;
        socket.stream.set_read_timeout(Some(LOAN))?;
        let (watched, summons) = (epoll::create(CreateFlags::CLOEXEC)?, Arc::<Notify>::default());
        epoll::add(&watched, &socket.stream, EventData::new_u64(0), EventFlags::IN)?;
        // This is how tokio waits for any descriptor without `unsafe`. It is never read.
        let watched = Arc::new(Receiver::from_owned_fd_unchecked(watched)?);
        let wakeups = stream::unfold((watched.clone(), summons.clone()), |(watched, summons)| async move {
            tokio::select! {
                ready = watched.readable() => {
                    ready.ok()?;
                    // That has tokio wait for the next event.
                    let _ = watched.try_io(|| Err::<(), _>(io::ErrorKind::WouldBlock.into()));
                }
                () = summons.notified() => {}
            }
            Some(((), (watched, summons)))
        });
        // Messages may have come together with the welcome.
        summons.notify_one();
        let (socket, frame) = (Arc::new(socket), Vec::new());
        Ok((Connection { socket, channel, decoder, frame, watched, summons, is_lent: false }, wakeups))
    }

    pub fn queue(&mut self, message: &ToCoordinator) {
        encode(message, &mut self.frame);
        self.channel.send(&self.frame);
        self.frame.clear();
    }

    /// A full socket is tried again at the next heartbeat, and a broken one is noticed by its reader.
    pub fn flush(&mut self) {
        let unsent = &mut self.channel.outgoing;
        if !unsent.is_empty() {
            unsent.drain(..send(&self.socket.stream, unsent, SendFlags::DONTWAIT | SendFlags::NOSIGNAL).unwrap_or(0));
        }
    }

    /// Reads without waiting. While the socket is lent, there is nothing.
    pub fn read<'a>(&self, buffer: &'a mut [u8]) -> Received<'a> {
        if self.is_lent { None } else { self.socket.read(buffer, RecvFlags::DONTWAIT) }
    }

    /// Takes bytes that have been read from the socket.
    pub fn push(&mut self, bytes: &[u8]) -> Result<(), SocketError> {
        Ok(self.channel.receive(bytes, |plain| self.decoder.push(plain))?)
    }

    pub fn pop(&mut self) -> Result<Option<ToWorker>, SocketError> {
        Ok(self.decoder.pop()?)
    }

    /// Makes the caller the only reader, unless another thread is.
    pub fn lend(&mut self) -> Option<Arc<SharedSocket>> {
        (!self.is_lent && self.watch(EventFlags::empty()).is_ok()).then(|| {
            self.is_lent = true;
            self.socket.clone()
        })
    }

    /// Whether `socket` is this connection's, and not an earlier one's.
    pub fn has(&self, socket: &Arc<SharedSocket>) -> bool {
        Arc::ptr_eq(&self.socket, socket)
    }

    /// Ends the loan. The actor is woken for whatever is still unread.
    pub fn take_back(&mut self) -> Result<(), SocketError> {
        self.is_lent = false;
        Ok(self.watch(EventFlags::IN)?)
    }

    fn watch(&self, events: EventFlags) -> io::Result<()> {
        Ok(epoll::modify(&self.watched, &self.socket.stream, EventData::new_u64(0), events)?)
    }

    /// What wakes the actor, even after this connection has been closed.
    pub fn summons(&self) -> Arc<Notify> {
        self.summons.clone()
    }
}

#[cfg(test)]
mod tests {
    use std::io::Write;
    use std::net::TcpListener;
    use std::pin::pin;

    use futures_util::StreamExt;
    use reknit_protocol::{MAX_TO_WORKER, Purpose, Security};

    use super::*;

    #[test]
    fn a_borrower_reads_alone_and_the_actor_is_woken_for_what_it_leaves() {
        actix::System::new().block_on(async {
            let listener = TcpListener::bind("127.0.0.1:0").unwrap();
            let stream = tokio::net::TcpStream::connect(listener.local_addr().unwrap()).await.unwrap();
            let (mut leader, channel) =
                (listener.accept().unwrap().0, Channel::dial(Purpose::Control, &Security::default()));
            let socket = Socket {
                not_inherited: NotInherited::new(&stream),
                stream,
                channel,
                decoder: Decoder::new(MAX_TO_WORKER),
            };
            let (mut connection, wakeups) = Connection::new(socket).unwrap();
            let (mut wakeups, mut buffer) = (pin!(wakeups), read_buffer());
            wakeups.next().await.unwrap();

            let borrowed = connection.lend().unwrap();
            assert!(connection.lend().is_none() && borrowed.wait_and_read(&mut buffer).is_none());
            leader.write_all(b"ab").unwrap();
            while borrowed.wait_and_read(&mut buffer[..1]).is_none() {}
            assert_eq!(buffer[0], b'a');
            assert!(connection.read(&mut buffer).is_none());

            connection.take_back().unwrap();
            wakeups.next().await.unwrap();
            assert_eq!(connection.read(&mut buffer).unwrap().unwrap(), b"b");
            drop(leader);
            wakeups.next().await.unwrap();
            assert!(matches!(connection.read(&mut buffer), Some(Err(SocketError::Closed))));
        });
    }
}
