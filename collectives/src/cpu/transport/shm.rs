//! Frames through a shared segment. The UNIX socket that brought the segment stays open: a byte on it wakes a
//! sleeping peer, and its closing shows that the peer has gone.
//!
//! A frame that is *posted* is only a header here, and has its payload on the sender's board.

use std::collections::VecDeque;
use std::io;
use std::os::fd::{AsFd, BorrowedFd};
use std::os::unix::net::UnixStream;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release, SeqCst};
use std::sync::atomic::fence;

use rustix::event::PollFlags;
use rustix::net::{RecvFlags, SendFlags, send};

use super::{FrameHeader, HEADER, Label, Need, Pipe, closed, files};
use crate::os::{Board, RING, SLOT, SLOTS, Segment};
use crate::tensor::copy_run;

/// The byte of a header that has the slot of a posted frame, plus one. It is 0 in other frames.
const SLOT_BYTE: usize = HEADER - 2;
/// The byte that says how many boards have been passed on the socket. The frame is on the last of them.
const BOARD_BYTE: usize = HEADER - 1;

pub(crate) struct ShmPipe {
    segment: Segment,
    socket: UnixStream,
    written: u64,
    read: u64,
    /// The peer's read position when last looked at. Looking costs a cache miss, so it is done only when short of room.
    peer_read: u64,
    closed: bool,
    /// How many boards this side has passed, and how many of the peer's it has begun to read. Both wrap.
    boards_passed: u8,
    boards_begun: u8,
    /// The peer's board, and those that have come ahead of their first frames.
    board: Option<Board>,
    next_boards: VecDeque<io::Result<Board>>,
    /// The slot of the frame that `peek` has returned, if that is posted.
    slot: Option<usize>,
}

impl ShmPipe {
    pub fn new(segment: Segment, socket: UnixStream) -> ShmPipe {
        let (boards_passed, boards_begun, board, next_boards, slot) = Default::default();
        ShmPipe {
            segment,
            socket,
            written: 0,
            read: 0,
            peer_read: 0,
            closed: false,
            boards_passed,
            boards_begun,
            board,
            next_boards,
            slot,
        }
    }

    fn has_room(&mut self, span: usize) -> bool {
        self.has_read(self.written.saturating_sub((RING - span) as u64))
    }

    /// Hands the peer the `span` bytes that have been put into the ring.
    fn publish(&mut self, span: usize) {
        self.written += span as u64;
        self.segment.own().written.0.store(self.written, Release);
        self.wake_peer();
    }

    /// Reads bytes that were to wake this side, and any board among them. Says whether there may be more.
    fn read_socket(&mut self) -> bool {
        match files::receive(&self.socket, &mut [0; 64], RecvFlags::DONTWAIT) {
            Ok((1.., file)) => self.next_boards.extend(file.map(|file| Board::map(file.as_fd()))),
            Err(error) if error.kind() == io::ErrorKind::WouldBlock => return false,
            Err(error) if error.kind() != io::ErrorKind::ConnectionReset => {
                self.next_boards.push_back(Err(error));
                self.closed = true;
            }
            _ => self.closed = true,
        }
        !self.closed
    }

    /// Turns to the peer's next board, which it has passed before it posted a frame on it.
    fn begin_board(&mut self) -> io::Result<()> {
        while self.next_boards.is_empty() && self.read_socket() {}
        self.board = self.next_boards.pop_front().transpose()?;
        self.boards_begun = self.boards_begun.wrapping_add(1);
        Ok(())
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
            return Ok(false);
        }
        let frame = self.segment.outgoing(self.written, header.span());
        frame[..HEADER].copy_from_slice(&header.encode());
        let mut at = HEADER;
        for part in parts {
            copy_run(&mut frame[at..at + part.len()], part);
            at += part.len();
        }
        self.publish(header.span());
        Ok(true)
    }

    fn post(&mut self, label: Label, slot: usize, len: usize, board: Option<BorrowedFd<'_>>) -> Option<u64> {
        if self.closed || !self.has_room(HEADER) {
            return None;
        }
        if let Some(board) = board {
            files::send(&self.socket, board, SendFlags::DONTWAIT).ok()?;
            self.boards_passed = self.boards_passed.wrapping_add(1);
        }
        let mut header = FrameHeader { label, len }.encode();
        (header[SLOT_BYTE], header[BOARD_BYTE]) = (slot as u8 + 1, self.boards_passed);
        self.segment.outgoing(self.written, HEADER).copy_from_slice(&header);
        self.publish(HEADER);
        Some(self.written)
    }

    fn has_read(&mut self, position: u64) -> bool {
        if self.peer_read < position {
            self.peer_read = self.segment.peer().read.0.load(Acquire);
        }
        self.peer_read >= position
    }

    fn flush(&mut self) -> io::Result<bool> {
        Ok(true)
    }

    fn peek(&mut self) -> io::Result<Option<FrameHeader>> {
        if self.segment.peer().written.0.load(Acquire) == self.read {
            return if self.closed { Err(closed()) } else { Ok(None) };
        }
        let bytes = self.segment.incoming(self.read, HEADER);
        let (header, board) = (FrameHeader::decode(bytes)?, bytes[BOARD_BYTE]);
        self.slot = usize::from(bytes[SLOT_BYTE]).checked_sub(1);
        let Some(slot) = self.slot else { return Ok(Some(header)) };
        if board != self.boards_begun {
            self.begin_board()?;
        }
        if self.board.is_none() || slot >= SLOTS || header.len > SLOT {
            return Err(io::Error::new(io::ErrorKind::InvalidData, "a frame is on no board of the peer's"));
        }
        Ok(Some(header))
    }

    fn payload(&self, header: &FrameHeader) -> &[u8] {
        match self.slot.zip(self.board.as_ref()) {
            Some((slot, board)) => &board.slot(slot)[..header.len],
            None => self.segment.incoming(self.read + HEADER as u64, header.len),
        }
    }

    fn pop(&mut self, header: &FrameHeader) {
        self.read += self.slot.take().map_or(header.span(), |_| HEADER) as u64;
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
            self.read_socket();
        }
    }

    fn socket(&self) -> BorrowedFd<'_> {
        self.socket.as_fd()
    }
}
