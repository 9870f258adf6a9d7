//! What a scenario can see of a simulated worker, and the faults that it can give it.

use std::sync::Arc;
use std::time::Duration;

use reknit_protocol::{Attempt, Endpoint, Incarnation, Policy, Profile, RunId, WorkerId};
use reknit_worker::core::Core;

use super::pieces::Pieces;

/// Workers go to this many hosts in turn.
pub const HOSTS: usize = 3;

pub struct Worker {
    pub core: Core,
    pub profile: Arc<Profile>,
    /// The weights, as a hash of all that went into them.
    pub state: u64,
    pub pieces: Pieces,
    /// The step that it takes next.
    pub index: u64,
    /// The attempt that it last began.
    pub attempt: Option<Attempt>,
    /// Whether its program has done its part of that attempt, and has not seen the verdict.
    pub is_voting: bool,
    pub alive: bool,
    pub frozen: bool,
    /// Nothing travels between it and any coordinator.
    pub cut: bool,
    /// Nothing travels down to it.
    pub deaf: bool,
    /// It votes no on its next attempt.
    pub vetoes: bool,
    /// Whether it calls a collective between steps.
    pub calls: bool,
    /// Not 0 if its copy of the weights has silently gone wrong.
    pub flaw: u64,
    /// Whether it has been told so, and has not fetched the state since.
    pub is_condemned: bool,
    /// How long it says that an audit takes. The longer, the fewer attempts are audited.
    pub audit_cost: Duration,
    /// How many more seconds its disk takes, and the step whose checkpoint waits for that.
    pub disk_delay: u32,
    pub writing: Option<(RunId, u64)>,
    /// While this is set, it stays in its first micro-batch of a step that has this many.
    pub lingers: Option<u64>,
    /// That micro-batch.
    pub batch: Option<u64>,
}

impl Worker {
    /// Workers are numbered from 0 in the order in which they were started.
    pub(super) fn new(name: &str, number: usize, policy: Policy, checkpoints: Option<bool>, copies: usize) -> Worker {
        let incarnation = Incarnation(number as u64 + 1);
        let id = WorkerId { name: name.into(), incarnation };
        let labels = [("host".into(), (number % HOSTS).to_string())].into();
        Worker {
            core: Core::new(incarnation, policy, checkpoints),
            profile: Arc::new(Profile { id, labels, endpoint: Endpoint::default(), replica: None }),
            state: hash(&[incarnation.0]),
            pieces: Pieces::new(copies),
            index: 0,
            attempt: None,
            is_voting: false,
            alive: true,
            frozen: false,
            cut: false,
            deaf: false,
            vetoes: false,
            calls: false,
            flaw: 0,
            is_condemned: false,
            audit_cost: Duration::ZERO,
            disk_delay: 0,
            writing: None,
            lingers: None,
            batch: None,
        }
    }

    /// The number of the worker `id`.
    pub(super) fn number_of(id: Incarnation) -> usize {
        id.0 as usize - 1
    }

    pub(super) fn name(&self) -> &str {
        &self.profile.id.name
    }

    /// Whether it has voted and waits for the verdict.
    pub fn has_voted(&self) -> bool {
        self.is_voting
    }
}

pub(super) fn hash(values: &[u64]) -> u64 {
    xxhash_rust::xxh3::xxh3_64(bytemuck::cast_slice(values))
}
