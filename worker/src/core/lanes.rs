//! Whose turn it is on each lane, and which lanes have work in the background.

use std::collections::BTreeMap;

use reknit_protocol::Lane;

#[derive(Debug, Default)]
struct Queue {
    serving: u64,
    /// The next turn to be given out.
    next: u64,
}

#[derive(Debug, Default)]
pub struct Lanes {
    /// Only lanes that are in use have a queue.
    queues: BTreeMap<Lane, Queue>,
    /// The lane of each unfinished piece of work in the background that may make calls on any lane.
    open_ended: Vec<Lane>,
}

impl Lanes {
    pub fn check_invariants(&self) {
        assert!(self.queues.values().all(|queue| queue.serving < queue.next), "an idle lane has a queue");
    }

    pub fn take_turn(&mut self, lane: Lane) -> u64 {
        let queue = self.queues.entry(lane).or_default();
        queue.next += 1;
        queue.next - 1
    }

    pub fn is_turn(&self, lane: Lane, turn: u64) -> bool {
        self.queues.get(&lane).is_some_and(|queue| queue.serving == turn)
    }

    pub fn end_turn(&mut self, lane: Lane) {
        let Some(queue) = self.queues.get_mut(&lane) else { return };
        queue.serving += 1;
        if queue.serving == queue.next {
            self.queues.remove(&lane);
        }
    }

    pub fn begin_open_ended(&mut self, lane: Lane) {
        self.open_ended.push(lane);
    }

    pub fn end_open_ended(&mut self, lane: Lane) {
        if let Some(at) = self.open_ended.iter().position(|&other| other == lane) {
            self.open_ended.swap_remove(at);
        }
    }

    pub fn in_use(&self) -> impl Iterator<Item = Lane> {
        self.queues.keys().copied()
    }

    pub fn open_ended(&self) -> impl Iterator<Item = Lane> {
        self.open_ended.iter().copied()
    }
}
