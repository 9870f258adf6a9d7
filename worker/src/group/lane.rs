//! The actor that runs a group's collectives in the background.

use crate::runtime::Actor;

/// The other end of a send or a receive.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Peer {
    To(usize),
    From(usize),
}

/// The lanes of one group, which run independently of each other.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub(super) enum LaneKind {
    Collectives,
    Pair(Peer),
}

/// Work that the program has started. It holds a place in its lane's order, and answers its handle even if it is dropped.
pub(super) trait Started: Send {
    fn run(self: Box<Self>);
}

/// Runs one lane's work, in the order in which it was started.
pub(super) struct LaneActor;

impl Actor for LaneActor {
    const NAME: &'static str = "a lane";
    type Message = Box<dyn Started>;

    fn handle(&mut self, work: Box<dyn Started>) {
        work.run();
    }
}
