//! The two ways that frames travel between a pair of workers. Nothing here blocks.
//!
//! A frame is a 64-byte header and a payload, padded to a multiple of 64 bytes so that payloads are aligned. The
//! header's last two bytes are left to the transport.

pub(super) mod files;
mod kind;
mod shm;
mod tcp;

use std::io;
use std::os::fd::BorrowedFd;

pub use kind::Transport;
use reknit_protocol::{Attempt, CallId, Lane, Retry, Scope, Step, Term};
use rustix::event::PollFlags;
pub(super) use shm::ShmPipe;
pub(super) use tcp::TcpPipe;

use crate::Tag;
pub(super) use crate::os::{Segment, Side};

const HEADER: usize = 64;
/// The largest payload of a frame. It is the unit of pipelining, and small enough to stay in a core's cache. With
/// its header it just fits two of TCP's largest packets; a third for the last few bytes would halve the speed.
pub(super) const MAX_PAYLOAD: usize = (128 << 10) - 256;
/// The most slices that one payload may be gathered from; the kernel takes 1024 in a write.
pub(super) const MAX_PARTS: usize = 1000;

/// A call's streams of frames. They are read apart, so bulk data may leave before the call's headers have been
/// exchanged.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Content {
    Headers,
    Bulk,
    /// Loans of bulk that is not in frames, and their receipts.
    Loans,
}

/// What a frame is part of: the call, the sender's idea of who is in it, and one of the call's streams.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) struct Label {
    pub tag: Tag,
    pub team: u64,
    pub content: Content,
}

#[derive(Clone, Copy, Debug)]
pub(super) struct FrameHeader {
    pub label: Label,
    pub len: usize,
}

impl FrameHeader {
    fn new(label: Label, parts: &[&[u8]]) -> FrameHeader {
        let len = parts.iter().map(|part| part.len()).sum();
        assert!(len <= MAX_PAYLOAD && parts.len() <= MAX_PARTS, "a frame of {len} bytes is too large to send");
        FrameHeader { label, len }
    }

    /// The whole frame's size.
    fn span(&self) -> usize {
        HEADER + self.len.next_multiple_of(HEADER)
    }

    fn encode(&self) -> [u8; HEADER] {
        let Label { tag: Tag { call, retry }, team, content } = self.label;
        let CallId { scope: Scope { attempt, after }, lane, sequence } = call;
        let pair = |low: u32, high: u32| u64::from(low) | u64::from(high) << 32;
        let numbers = pair(attempt.number, retry.number);
        let size = pair(self.len as u32, u32::from(after) | (content as u32) << 1);
        let words = [attempt.term.0, attempt.step.0, lane.0, sequence, retry.term.0, team, numbers, size];
        bytemuck::cast(words.map(u64::to_le))
    }

    /// What follows the payload.
    fn padding(&self) -> &'static [u8] {
        &[0; HEADER][..self.span() - HEADER - self.len]
    }

    fn decode(bytes: &[u8]) -> io::Result<FrameHeader> {
        let words = bytemuck::pod_read_unaligned::<[u64; 8]>(&bytes[..HEADER]).map(u64::from_le);
        let [term, step, lane, sequence, retry_term, team, numbers, size] = words;
        let attempt = Attempt { term: Term(term), step: Step(step), number: numbers as u32 };
        let retry = Retry { term: Term(retry_term), number: (numbers >> 32) as u32 };
        let scope = Scope { attempt, after: size >> 32 & 1 != 0 };
        let content = match size >> 33 & 3 {
            0 => Content::Headers,
            1 => Content::Bulk,
            _ => Content::Loans,
        };
        let tag = Tag { call: CallId { scope, lane: Lane(lane), sequence }, retry };
        match size as u32 as usize {
            len @ ..=MAX_PAYLOAD => Ok(FrameHeader { label: Label { tag, team, content }, len }),
            len => Err(io::Error::new(io::ErrorKind::InvalidData, format!("a frame claims {len} bytes"))),
        }
    }
}

/// What a blocked call is waiting for on a pipe.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Need {
    Frame,
    Room,
}

fn closed() -> io::Error {
    io::Error::new(io::ErrorKind::UnexpectedEof, "the peer has closed it")
}

/// An ordered stream of frames in each direction.
pub(super) trait Pipe: Send {
    /// Sends a frame whole, or not at all if there is no room. It has not left until [`Pipe::flush`] says so, or
    /// a later frame has been sent.
    fn send(&mut self, label: Label, parts: &[&[u8]]) -> io::Result<bool>;

    /// [`Pipe::send`] for a small frame that may wait for the next one, so that the two cost one system call.
    fn hold(&mut self, label: Label, parts: &[&[u8]]) -> io::Result<bool> {
        self.send(label, parts)
    }

    /// Sends a frame whose payload is the first `len` bytes of a slot of this worker's board. `board` comes with the
    /// first frame that is on it. Returns what to ask [`Pipe::has_read`], or `None` if the frame has not been sent.
    fn post(&mut self, _label: Label, _slot: usize, _len: usize, _board: Option<BorrowedFd<'_>>) -> Option<u64> {
        None
    }

    /// Whether the peer is done with a frame that was posted.
    fn has_read(&mut self, _receipt: u64) -> bool {
        true
    }

    /// Whether everything sent is on its way without further help.
    fn flush(&mut self) -> io::Result<bool>;

    /// The next frame's header, once the whole frame has arrived.
    fn peek(&mut self) -> io::Result<Option<FrameHeader>>;

    /// The payload of the frame that `peek` has returned.
    fn payload(&self, header: &FrameHeader) -> &[u8];

    fn pop(&mut self, header: &FrameHeader);

    /// Prepares for a sleep: from now on, the returned events on the socket announce that `need` may be met.
    fn arm(&mut self, need: Need) -> PollFlags;

    /// Ends a sleep in which the socket was `ready` or not. `last` says that no other thread sleeps on this pipe.
    fn disarm(&mut self, ready: bool, last: bool);

    fn socket(&self) -> BorrowedFd<'_>;
}

/// Reads a data frame's header, for fuzzing. Returns the size of its frame.
pub fn read_header(bytes: &[u8; HEADER]) -> Option<usize> {
    FrameHeader::decode(bytes).ok().map(|header| header.span())
}
