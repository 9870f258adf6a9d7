//! The link to one peer. Calls on any lane share it, so it sorts frames by the call that they belong to.

use std::collections::VecDeque;
use std::io;
use std::os::fd::OwnedFd;

use parking_lot::{Mutex, MutexGuard};
use rustix::event::PollFlags;
use rustix::net::{Shutdown, shutdown};

use super::Transport;
use super::loan_costs::LoanCosts;
use super::transport::{Content, FrameHeader, Label, Need, Pipe};
use crate::{NotInherited, Storage};

pub(super) struct Link {
    _not_inherited: [NotInherited; 2],
    transport: Transport,
    /// The pipe's socket, for sleeping on without the lock.
    socket: OwnedFd,
    state: Mutex<LinkState>,
    loan_costs: Mutex<LoanCosts>,
}

pub(super) struct LinkState {
    pipe: Box<dyn Pipe>,
    /// Frames of other calls that stood in the way of one that was wanted.
    set_aside: VecDeque<(Label, Storage)>,
    /// How many threads sleep on this link.
    sleepers: usize,
    /// Whether a frame has been taken off the pipe that a sleeper would not hear of from the socket.
    disturbed: bool,
}

/// Where a wanted frame is. It holds for as long as the link stays locked.
#[derive(Clone, Copy)]
pub(super) enum Found {
    InPipe(FrameHeader),
    SetAside(usize),
}

impl Link {
    pub fn new(pipe: Box<dyn Pipe>, transport: Transport) -> io::Result<Link> {
        let socket = pipe.socket().try_clone_to_owned()?;
        let _not_inherited = [NotInherited::new(&socket), NotInherited::new(&pipe.socket())];
        let state = LinkState { pipe, set_aside: VecDeque::new(), sleepers: 0, disturbed: false };
        Ok(Link { _not_inherited, transport, socket, state: Mutex::new(state), loan_costs: Mutex::default() })
    }

    pub fn transport(&self) -> Transport {
        self.transport
    }

    pub fn socket(&self) -> &OwnedFd {
        &self.socket
    }

    pub fn lock(&self) -> MutexGuard<'_, LinkState> {
        self.state.lock()
    }

    pub fn loan_costs(&self) -> MutexGuard<'_, LoanCosts> {
        self.loan_costs.lock()
    }

    /// Makes every call on this link fail, on both ends.
    pub fn shut_down(&self) {
        let _ = shutdown(&self.socket, Shutdown::Both);
    }
}

impl LinkState {
    pub fn pipe(&mut self) -> &mut (dyn Pipe + 'static) {
        &mut *self.pipe
    }

    pub fn has_sleepers(&self) -> bool {
        self.sleepers > 0
    }

    /// Whether a thread sleeps that may have missed a frame since this was last asked.
    pub fn must_wake_sleepers(&mut self) -> bool {
        std::mem::take(&mut self.disturbed) && self.has_sleepers()
    }

    /// Returns the events on the socket that announce that `need` may be met.
    pub fn begin_sleep(&mut self, need: Need) -> PollFlags {
        self.sleepers += 1;
        self.pipe.arm(need)
    }

    /// Ends a sleep in which the socket was `ready` or not. Returns whether the other sleepers must be woken, because
    /// this may have read the byte that was to wake them too.
    pub fn end_sleep(&mut self, ready: bool) -> bool {
        self.sleepers -= 1;
        let last = self.sleepers == 0;
        self.pipe.disarm(ready, last);
        ready && !last
    }

    /// Notices a peer that has gone, for a caller that does not sleep. Only the socket shows that.
    pub fn check_socket(&mut self) {
        if !self.has_sleepers() {
            self.pipe.disarm(true, true);
        }
    }

    /// Looks for the next frame of the call `wanted`. Frames of calls that are over are dropped on the way.
    pub fn find(&mut self, wanted: &Label) -> io::Result<Option<Found>> {
        self.set_aside.retain(|(label, _)| !label.tag.is_before(&wanted.tag));
        if let Some(index) = self.set_aside.iter().position(|(label, _)| label == wanted) {
            return Ok(Some(Found::SetAside(index)));
        }
        while let Some(header) = self.pipe.peek()? {
            self.disturbed = true;
            if header.label == *wanted {
                return Ok(Some(Found::InPipe(header)));
            }
            // The call reads its bulk itself, and a peer that goes on sending would have all of it copied here.
            if wanted.content == Content::Loans && header.label == (Label { content: Content::Bulk, ..*wanted }) {
                break;
            }
            if !header.label.tag.is_before(&wanted.tag) {
                self.set_aside.push_back((header.label, self.pipe.payload(&header).into()));
            }
            self.pipe.pop(&header);
        }
        Ok(None)
    }

    pub fn payload(&self, found: Found) -> &[u8] {
        match found {
            Found::InPipe(header) => self.pipe.payload(&header),
            Found::SetAside(index) => &self.set_aside[index].1,
        }
    }

    pub fn consume(&mut self, found: Found) {
        match found {
            Found::InPipe(header) => self.pipe.pop(&header),
            Found::SetAside(index) => drop(self.set_aside.remove(index)),
        }
    }
}
