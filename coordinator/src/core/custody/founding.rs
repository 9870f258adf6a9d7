//! Whose state a job begins from. It is rank 0's, and perhaps only that worker has loaded the weights.
//! With replicas, rank 0 of each stands for all of it.

use std::collections::BTreeMap;
use std::time::Duration;

use reknit_protocol::Incarnation;

use crate::core::actions::Actions;
use crate::core::roster::Roster;
use crate::core::time::Time;

/// Digests of a founder's own state. Only those that were taken at the same point can be compared.
#[derive(Clone, Copy, Debug, Default)]
struct FirstState {
    at_join: Option<u64>,
    at_gate: Option<u64>,
}

/// The outcome of looking for the founder whose state the others take.
#[derive(Debug)]
pub enum Source {
    Present(Incarnation),
    /// It is not a member, and may yet come.
    Awaited,
    /// It will not come, so the job fails with this text.
    Lost(String),
}

#[derive(Debug)]
pub struct Founding {
    /// How long the founders wait for the source.
    patience: Duration,
    states: BTreeMap<Incarnation, FirstState>,
    source: String,
    /// The source's state, which is remembered beyond its death.
    source_state: FirstState,
    missed_since: Option<Time>,
}

impl Founding {
    pub fn new(source: &str, patience: Duration) -> Founding {
        let (states, source_state, missed_since) = Default::default();
        Founding { patience, states, source: source.into(), source_state, missed_since }
    }

    pub fn connect(&mut self, id: Incarnation, digest: Option<u64>, roster: &Roster) {
        self.states.insert(id, FirstState { at_join: digest, at_gate: None });
        self.remember_source(roster);
    }

    pub fn enter(&mut self, id: Incarnation, digest: Option<u64>, roster: &Roster) {
        self.states.entry(id).or_default().at_gate = digest;
        if roster.replica_of(id).any(|other| roster.name(other) == self.source) {
            self.remember_source(roster);
        }
    }

    pub fn forget(&mut self, id: Incarnation) {
        self.states.remove(&id);
    }

    fn remember_source(&mut self, roster: &Roster) {
        if let Some(id) = roster.by_name(&self.source) {
            let known = self.state_of(id, roster);
            // A replica that has begun to leave says nothing new.
            let is_whole = roster.is_whole(id, |other| self.states.contains_key(&other));
            self.source_state = if is_whole { known } else { self.source_state };
        }
    }

    /// The digests of all ranks of the replica of `id`, together.
    fn state_of(&self, id: Incarnation, roster: &Roster) -> FirstState {
        let both = |sum: Option<u64>, own: Option<u64>| Some(sum?.rotate_left(7).wrapping_mul(31) ^ own?);
        let ranks = roster.replica_of(id).map(|other| self.states.get(&other).copied().unwrap_or_default());
        let add = |sum: FirstState, own: FirstState| FirstState {
            at_join: both(sum.at_join, own.at_join),
            at_gate: both(sum.at_gate, own.at_gate),
        };
        ranks.reduce(add).unwrap_or_default()
    }

    fn set_source(&mut self, name: &str, roster: &Roster) {
        (self.source, self.source_state, self.missed_since) = (name.into(), FirstState::default(), None);
        self.remember_source(roster);
    }

    pub fn begin_run(&mut self, roster: &Roster) {
        // One that has ended before it could join would still have been rank 0.
        let first_ended = roster.ended().first().map(String::as_str);
        let first = roster.in_whole_replicas().next().map(|id| roster.name(id)).into_iter().chain(first_ended).min();
        self.set_source(first.unwrap_or_default(), roster);
    }

    /// `id` runs another program than the job's, so its state is not the one to begin from.
    pub fn pass_over(&mut self, id: Incarnation, roster: &Roster) {
        let is_source = roster.replica_of(id).any(|other| roster.by_name(&self.source) == Some(other));
        if let Some(next) = roster.active().next().filter(|_| is_source) {
            self.set_source(next.name(), roster);
        }
    }

    /// Finds the source, or a founder that has the same state.
    pub fn find_source(&mut self, roster: &Roster, actions: &mut Actions, now: Time) -> Source {
        if let Some(id) = roster.by_name(&self.source).filter(|&id| roster.is_active(id)) {
            self.missed_since = None;
            return Source::Present(id);
        }
        let founders = || roster.active().step_by(roster.replica_size());
        let has_its_state = |own: FirstState| match self.source_state {
            FirstState { at_gate: digest @ Some(_), .. } => own.at_gate == digest,
            FirstState { at_join: digest @ Some(_), .. } if own.at_join.is_some() => own.at_join == digest,
            _ => founders().all(|other| self.state_of(other.id(), roster).at_gate == own.at_gate),
        };
        let lost = self.source.clone();
        if let Some(successor) = founders().find(|founder| has_its_state(self.state_of(founder.id(), roster))) {
            let name = successor.name();
            self.set_source(name, roster);
            actions.warn(format!("{lost} was lost before the first step, so the job begins from the state of {name}"));
            return Source::Present(successor.id());
        }
        let is_late = now >= *self.missed_since.get_or_insert(now) + self.patience;
        if is_late || roster.by_name(&lost).is_none() && roster.ended().contains(&lost) {
            return Source::Lost(format!(
                "{lost} was lost before the first step, and no other founder has its state, which the job begins from. \
                 Let it restart, or give all founders the same state"
            ));
        }
        Source::Awaited
    }

    /// The name of the source while the founders wait for it, and when they give up.
    pub fn awaited(&self) -> Option<(&str, Time)> {
        self.missed_since.map(|since| (&self.source[..], since + self.patience))
    }

    /// The workers that it has data about.
    pub fn known(&self) -> impl Iterator<Item = Incarnation> {
        self.states.keys().copied()
    }
}
