//! Frames through a shared segment. The UNIX socket that brought the segment stays open: a byte on it wakes a
//! sleeping peer, and its closing shows that the peer has gone.

use std::io;
use std::os::fd::{AsFd, BorrowedFd};
use std::os::unix::net::UnixStream;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release, SeqCst};
use std::sync::atomic::fence;

use rustix::event::PollFlags;
use rustix::io::Errno;
use rustix::net::{RecvFlags, SendFlags, recv, send};

use super::{FrameHeader, HEADER, Label, Need, Pipe, closed};
use crate::os::{RING, Segment};
use crate::tensor::copy_run;

pub(crate) struct ShmPipe {
    segment: Segment,
    socket: UnixStream,
    written: u64,
    read: u64,
    /// The peer's read position when last looked at. Looking costs a cache miss, so it is done only when short of room.
    peer_read: u64,
    closed: bool,
}

impl ShmPipe {
    pub fn new(segment: Segment, socket: UnixStream) -> ShmPipe {
        ShmPipe { segment, socket, written: 0, read: 0, peer_read: 0, closed: false }
    }

    fn has_room(&self, span: usize) -> bool {
        self.written.wrapping_sub(self.peer_read) <= (RING - span) as u64
    }

    /// Wakes the peer if it sleeps. The fence pairs with the one in `arm`: one side always sees the other's write.
    fn wake_peer(&self) {
        fence(SeqCst);
        let asleep = &self.segment.peer().asleep.0;
        if asleep.load(Relaxed) != 0 && asleep.swap(0, Relaxed) != 0 {
            // A full socket has woken the peer already, and a closed one is noticed at the next sleep.
            let _ = send(&self.socket, &[0], SendFlags::DONTWAIT | SendFlags::NOSIGNAL);
        }
    }
}

impl Pipe for ShmPipe {
    fn send(&mut self, label: Label, parts: &[&[u8]]) -> io::Result<bool> {
        let header = FrameHeader::new(label, parts);
        if self.closed {
            return Err(closed());
        }
        if !self.has_room(header.span()) {
            self.peer_read = self.segment.peer().read.0.load(Acquire);
            if !self.has_room(header.span()) {
                return Ok(false);
            }
        }
        let frame = self.segment.outgoing(self.written, header.span());
        frame[..HEADER].copy_from_slice(&header.encode());
        let mut at = HEADER;
        for part in parts {
            copy_run(&mut frame[at..at + part.len()], part);
            at += part.len();
        }
        self.written += header.span() as u64;
        self.segment.own().written.0.store(self.written, Release);
        self.wake_peer();
        Ok(true)
    }

    fn flush(&mut self) -> io::Result<bool> {
        Ok(true)
    }

    fn peek(&mut self) -> io::Result<Option<FrameHeader>> {
        if self.segment.peer().written.0.load(Acquire) == self.read {
            return if self.closed { Err(closed()) } else { Ok(None) };
        }
        FrameHeader::decode(self.segment.incoming(self.read, HEADER)).map(Some)
    }

    fn payload(&self, header: &FrameHeader) -> &[u8] {
        self.segment.incoming(self.read + HEADER as u64, header.len)
    }

    fn pop(&mut self, header: &FrameHeader) {
        self.read += header.span() as u64;
        self.segment.own().read.0.store(self.read, Release);
        self.wake_peer();
    }

    fn arm(&mut self, _: Need) -> PollFlags {
        self.segment.own().asleep.0.store(1, Relaxed);
        fence(SeqCst);
        PollFlags::IN
    }

    fn disarm(&mut self, ready: bool, last: bool) {
        if last {
            self.segment.own().asleep.0.store(0, Relaxed);
        }
        if ready {
            let drained = recv(&self.socket, &mut [0; 64], RecvFlags::DONTWAIT);
            self.closed |= !matches!(drained, Ok((1.., _)) | Err(Errno::AGAIN | Errno::INTR));
        }
    }

    fn socket(&self) -> BorrowedFd<'_> {
        self.socket.as_fd()
    }
}
