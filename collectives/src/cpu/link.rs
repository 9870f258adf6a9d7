//! The link to one peer. Calls on any lane share it, so it sorts frames by the call that they belong to.

use std::collections::VecDeque;
use std::io;
use std::os::fd::OwnedFd;

use parking_lot::Mutex;

use super::Transport;
use super::transport::{Header, Label, Pipe};
use crate::{NotInherited, Storage};

pub(super) struct Link {
    _not_inherited: [NotInherited; 2],
    pub transport: Transport,
    /// The pipe's socket, for sleeping on without the lock.
    pub socket: OwnedFd,
    pub state: Mutex<LinkState>,
}

pub(super) struct LinkState {
    pub pipe: Box<dyn Pipe>,
    /// Frames of other calls that stood in the way of one that was wanted.
    set_aside: VecDeque<(Label, Storage)>,
    /// How many threads sleep on this link.
    pub sleepers: usize,
    /// Whether a frame has been taken off the pipe that a sleeper would not hear of from the socket.
    pub disturbed: bool,
}

/// Where a wanted frame is. It holds for as long as the link stays locked.
#[derive(Clone, Copy)]
pub(super) enum Found {
    InPipe(Header),
    SetAside(usize),
}

impl Link {
    pub fn new(pipe: Box<dyn Pipe>, transport: Transport) -> io::Result<Link> {
        let socket = pipe.socket().try_clone_to_owned()?;
        let _not_inherited = [NotInherited::new(&socket), NotInherited::new(&pipe.socket())];
        let state = LinkState { pipe, set_aside: VecDeque::new(), sleepers: 0, disturbed: false };
        Ok(Link { _not_inherited, transport, socket, state: Mutex::new(state) })
    }
}

impl LinkState {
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
