//! A GPU's communicators, by their members. Groups with the same members share one.

use std::collections::HashSet;
use std::sync::Arc;
use std::time::Instant;

use reknit_protocol::{Lane, Seat};
use xxhash_rust::xxh3::xxh3_64_with_seed;

use crate::cuda::Communicator;

/// How many are kept. Each holds device memory.
const MOST: usize = 16;

struct Held {
    communicator: Arc<Communicator>,
    /// A hash of its id and the lane of each launch so far. Members for whom it is equal pair the same calls.
    history: u64,
    /// The lanes whose latest launch was on it.
    lanes: HashSet<Lane>,
}

impl Held {
    /// Never 0, which stands for no launch.
    fn history_with(&self, lane: Lane) -> u64 {
        xxh3_64_with_seed(&lane.0.to_le_bytes(), self.history) | 1
    }
}

#[derive(Default)]
pub(super) struct Communicators {
    /// The one that was used last comes last.
    live: Vec<Held>,
    /// Those that have been stopped, and that NCCL may not have freed yet.
    stopping: Vec<Arc<Communicator>>,
}

impl Communicators {
    fn held(&self, seats: &[Seat]) -> Option<&Held> {
        self.live.iter().find(|held| held.communicator.seats() == seats)
    }

    pub fn of(&self, seats: &[Seat]) -> Option<Arc<Communicator>> {
        self.held(seats).map(|held| held.communicator.clone())
    }

    pub fn all(&self) -> Vec<Arc<Communicator>> {
        self.live.iter().map(|held| held.communicator.clone()).collect()
    }

    pub fn stopping(&self) -> Vec<Arc<Communicator>> {
        self.stopping.clone()
    }

    /// What the history of these members' communicator would be after a launch of `lane`.
    pub fn claim(&self, seats: &[Seat], lane: Lane) -> Option<u64> {
        self.held(seats).map(|held| held.history_with(lane))
    }

    /// The caller has stopped any other communicator of the same members.
    pub fn add(&mut self, communicator: Arc<Communicator>) {
        self.live.push(Held { history: communicator.id(), communicator, lanes: HashSet::new() });
    }

    /// Notes a launch. Returns the communicators that no group uses any more, and the oldest if there are too many.
    pub fn note_launch(&mut self, id: u64, lane: Lane) -> Vec<Arc<Communicator>> {
        self.live.iter_mut().for_each(|held| _ = held.lanes.remove(&lane));
        if let Some(at) = self.live.iter().position(|held| held.communicator.id() == id) {
            let mut held = self.live.remove(at);
            held.history = held.history_with(lane);
            held.lanes.insert(lane);
            self.live.push(held);
        }
        let too_many = self.live.len().saturating_sub(MOST);
        let unwanted = self.live.iter().enumerate().filter(|(at, held)| *at < too_many || held.lanes.is_empty());
        unwanted.map(|(_, held)| held.communicator.clone()).collect()
    }

    pub fn stop(&mut self, communicator: &Arc<Communicator>) {
        if !communicator.is_stopped() {
            self.live.retain(|held| held.communicator.id() != communicator.id());
            self.stopping.retain(|earlier| !earlier.wait_until_gone(Instant::now()));
            self.stopping.push(communicator.clone());
            communicator.stop();
        }
    }
}
