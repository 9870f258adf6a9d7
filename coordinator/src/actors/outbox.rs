//! The sending half of a connection. A job writes through it directly, so a verdict leaves without a hop between actors.

use std::collections::VecDeque;
use std::io::ErrorKind;
use std::sync::Arc;

use parking_lot::{Mutex, MutexGuard};
use reknit_protocol::{Channel, MAX_TO_WORKER, ToWorker, encode};
use tokio::net::tcp::OwnedWriteHalf;
use tokio::sync::Notify;
use tokio::time::Instant;

/// A long frame goes into the channel in pieces of this size, as the socket takes them.
const PIECE: usize = 16 << 10;

/// An encoded message. One that goes to many is kept once, however slowly they read.
#[derive(Clone)]
pub struct Frame(Arc<Vec<u8>>);

impl Frame {
    pub fn new(message: &ToWorker) -> Frame {
        let mut bytes = Vec::with_capacity(128);
        encode(message, &mut bytes);
        Frame(Arc::new(bytes))
    }
}

pub struct Outbox {
    state: Mutex<State>,
    /// Tells [`Outbox::serve`] that the socket is full or broken, or that the link is closing.
    trouble: Notify,
}

struct State {
    /// Dropping it ends the stream that the other side reads.
    socket: Option<Arc<OwnedWriteHalf>>,
    channel: Channel,
    /// Frames that wait, how much of the first has gone, and how many bytes are left in all.
    queue: VecDeque<Frame>,
    gone: usize,
    waiting: usize,
    stalled: bool,
    closing: bool,
    broken: bool,
}

impl State {
    /// Writes what the socket takes, and says whether that needs no further attention.
    fn flush(&mut self) -> bool {
        let Some(socket) = self.socket.as_ref().filter(|_| !self.stalled) else { return !self.broken };
        loop {
            while let Some(Frame(frame)) = self.queue.front().filter(|_| self.channel.outgoing.len() < PIECE) {
                let piece = &frame[self.gone..frame.len().min(self.gone + PIECE)];
                self.channel.send(piece);
                (self.gone, self.waiting) = (self.gone + piece.len(), self.waiting - piece.len());
                if self.gone == frame.len() {
                    self.gone = 0;
                    self.queue.pop_front();
                }
            }
            if self.channel.outgoing.is_empty() {
                self.channel.outgoing.shrink_to(1024);
                self.socket.take_if(|_| self.closing);
                return true;
            }
            match socket.try_write(&self.channel.outgoing) {
                Ok(written) => drop(self.channel.outgoing.drain(..written)),
                Err(error) => {
                    (self.stalled, self.broken) = (true, error.kind() != ErrorKind::WouldBlock);
                    return false;
                }
            }
        }
    }
}

impl Outbox {
    pub fn new(socket: OwnedWriteHalf, channel: Channel) -> Arc<Outbox> {
        let (queue, gone, waiting, stalled, closing, broken) = Default::default();
        let state = State { socket: Some(Arc::new(socket)), channel, queue, gone, waiting, stalled, closing, broken };
        let outbox = Arc::new(Outbox { state: Mutex::new(state), trouble: Notify::new() });
        outbox.with_channel(|_| ());
        outbox
    }

    fn flush(&self, mut state: MutexGuard<'_, State>) {
        if !state.flush() {
            self.trouble.notify_one();
        }
    }

    /// A reader that has fallen too far behind is cut off.
    pub fn send(&self, frame: Frame) {
        let mut state = self.state.lock();
        state.broken |= state.waiting > MAX_TO_WORKER;
        if !state.broken && !state.closing {
            state.waiting += frame.0.len();
            state.queue.push_back(frame);
        }
        self.flush(state);
    }

    /// Sends what `action` leaves in the channel, such as an answer in the handshake.
    pub fn with_channel<T>(&self, action: impl FnOnce(&mut Channel) -> T) -> T {
        let mut state = self.state.lock();
        let outcome = action(&mut state.channel);
        self.flush(state);
        outcome
    }

    /// Ends the stream after what has been sent.
    pub fn close(&self) {
        let mut state = self.state.lock();
        state.closing = true;
        self.flush(state);
        self.trouble.notify_one();
    }

    /// Goes on writing whenever a full socket has room again. It returns when the link has broken, or `linger` after it
    /// was closed.
    pub async fn serve(&self, linger: std::time::Duration) {
        let mut deadline = None;
        loop {
            let full = {
                let state = self.state.lock();
                if state.broken {
                    return;
                }
                deadline = deadline.or(state.closing.then(|| Instant::now() + linger));
                state.socket.clone().filter(|_| state.stalled)
            };
            tokio::select! {
                () = self.trouble.notified() => {}
                Some(_) = async { Some(full?.writable().await) } => {
                    let mut state = self.state.lock();
                    state.stalled = false;
                    state.flush();
                }
                () = tokio::time::sleep_until(deadline.unwrap_or_else(Instant::now)), if deadline.is_some() => return,
            }
        }
    }
}
