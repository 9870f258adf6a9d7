//! A worker's core with its link and the connection between them and the leader: all that is under the core's lock.

use std::collections::VecDeque;
use std::sync::Arc;
use std::time::Instant;

use reknit_protocol::Timeouts;

use super::connection::{Connection, Received, SharedSocket, read_buffer};
use super::solo::Solo;
use crate::control_socket::SocketError;
use crate::core::Core;
use crate::core::link::{Action, Link, Settings, Time};

pub(super) struct LinkedCore {
    core: Core,
    link: Link,
    /// Where the link's time is counted from.
    start: Instant,
    /// What the link has asked of its actor.
    actions: VecDeque<Action>,
    /// Whether the actor has yet to finish those. No message is handled meanwhile, or the closing of an old seat's links
    /// could hit those of the next.
    has_unfinished_actions: bool,
    uplink: Uplink,
    timeouts: Timeouts,
}

pub(super) enum Uplink {
    Down,
    Socket(Box<Connection>),
    Solo(Solo),
}

impl LinkedCore {
    pub fn new(core: Core, settings: Settings, start: Instant) -> LinkedCore {
        let (link, actions) = (Link::new(settings, Time::ZERO), VecDeque::new());
        LinkedCore {
            core,
            link,
            start,
            actions,
            has_unfinished_actions: false,
            uplink: Uplink::Down,
            timeouts: Timeouts::default(),
        }
    }

    pub fn core(&mut self) -> &mut Core {
        &mut self.core
    }

    pub fn set_uplink(&mut self, uplink: Uplink) {
        self.uplink = uplink;
    }

    pub fn timeouts(&self) -> Timeouts {
        self.timeouts
    }

    pub fn set_timeouts(&mut self, timeouts: Timeouts) {
        self.timeouts = timeouts;
    }

    pub fn start(&self) -> Instant {
        self.start
    }

    /// Gives the link an event, with the core and the time.
    pub fn feed<T>(&mut self, event: impl FnOnce(&mut Link, &mut Core, Time) -> T) -> T {
        let outcome = event(&mut self.link, &mut self.core, self.start.elapsed());
        while let Some(action) = self.link.poll_action() {
            // By the time the actor came to it, there might be another connection.
            if matches!(action, Action::Close) {
                self.flush();
                self.uplink = Uplink::Down;
            }
            self.actions.push_back(action);
            self.has_unfinished_actions = true;
        }
        outcome
    }

    /// The actor calls this when it has finished the action before. After the last, messages are handled again.
    pub fn poll_action(&mut self) -> Option<Action> {
        if self.actions.is_empty() && std::mem::take(&mut self.has_unfinished_actions) {
            self.receive();
        }
        self.actions.pop_front()
    }

    pub fn next_timeout(&self) -> Option<Time> {
        self.link.next_timeout()
    }

    fn connection(&mut self) -> Option<&mut Connection> {
        if let Uplink::Socket(connection) = &mut self.uplink { Some(connection) } else { None }
    }

    /// Sends what the core has to say, and says whether there was anything.
    pub fn flush(&mut self) -> bool {
        let mut any = false;
        while let Some(message) = self.core.poll_transmit() {
            match &mut self.uplink {
                Uplink::Down => {}
                Uplink::Socket(connection) => connection.queue(&message),
                Uplink::Solo(solo) => solo.answer(&message).into_iter().for_each(|one| self.core.handle_message(one)),
            }
            any = true;
        }
        self.connection().into_iter().for_each(Connection::flush);
        any
    }

    /// Gives the link what has come from the leader, up to a message that leaves the actor work.
    pub fn receive(&mut self) {
        let mut buffer = read_buffer();
        self.deliver(Ok(&[]));
        while !self.has_unfinished_actions
            && let Some(bytes) = self.connection().and_then(|connection| connection.read(&mut buffer))
        {
            self.deliver(bytes);
        }
    }

    fn deliver(&mut self, bytes: Result<&[u8], SocketError>) {
        if let Err(error) = bytes.and_then(|bytes| self.handle_bytes(bytes)) {
            self.uplink = Uplink::Down;
            self.feed(|link, core, now| link.handle_closed(core, error.to_string(), now));
        }
    }

    fn handle_bytes(&mut self, bytes: &[u8]) -> Result<(), SocketError> {
        self.connection().map_or(Ok(()), |connection| connection.push(bytes))?;
        while !self.has_unfinished_actions
            && let Some(message) = self.connection().map_or(Ok(None), Connection::pop)?
        {
            self.feed(|link, core, now| link.handle_message(core, message, now));
        }
        Ok(())
    }

    /// The socket, for the caller alone to read until it [gives it back](Self::take_back).
    pub fn lend(&mut self) -> Option<Arc<SharedSocket>> {
        if self.core.needs_leader() && !self.has_unfinished_actions { self.connection()?.lend() } else { None }
    }

    /// Ends a loan, and gives the link what the borrower has read. The actor is woken only if that leaves it work.
    pub fn take_back(&mut self, socket: &Arc<SharedSocket>, received: Received<'_>) {
        let alarm = self.link.next_timeout();
        // Nothing from an earlier leader is handled.
        let Some(connection) = self.connection().filter(|connection| connection.has(socket)) else { return };
        let (summons, bytes) = (connection.summons(), connection.take_back().and(received.unwrap_or(Ok(&[]))));
        self.deliver(bytes);
        if self.has_unfinished_actions || self.link.next_timeout() < alarm {
            summons.notify_one();
        }
    }
}
