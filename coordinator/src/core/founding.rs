//! Whose state a job begins from. It is rank 0's, and perhaps only that worker has loaded the weights.

use reknit_protocol::{Dismissal, Incarnation};

use super::{Cause, JobCore, Note, Time};

/// Digests of a founder's own state. Only those that were taken at the same point can be compared.
#[derive(Clone, Copy, Debug, Default)]
pub(super) struct FirstState {
    pub at_join: Option<u64>,
    pub at_gate: Option<u64>,
}

/// The founder whose state the others take.
#[derive(Debug, Default)]
pub(super) struct Source {
    name: String,
    state: FirstState,
    missed_since: Option<Time>,
}

impl Source {
    pub fn named(name: &str) -> Source {
        Source { name: name.into(), ..Source::default() }
    }

    /// Why the job does not begin, if it waits for this worker.
    pub fn wait(&self) -> Option<String> {
        let name = &self.name;
        self.missed_since
            .map(|_| format!("waiting for {name}, whose state the job begins from and no other founder has"))
    }
}

impl JobCore {
    /// Remembers the state of `id` beyond its death, if it is the source.
    pub(super) fn note_first_state(&mut self, id: Incarnation) {
        if let Some(worker) = self.workers.get(&id).filter(|worker| worker.profile.id.name == self.source.name) {
            self.source.state = worker.first_state;
        }
    }

    /// `id` runs another program than the job's, so its state is not the one to begin from.
    pub(super) fn pass_over_source(&mut self, id: Incarnation) {
        let is_source = self.names.get(&self.source.name) == Some(&id);
        let next = self.active().next().filter(|_| is_source).map(|(id, one)| (id, one.profile.id.name.clone()));
        next.into_iter().for_each(|(id, name)| self.begin_from(id, &name));
    }

    fn begin_from(&mut self, id: Incarnation, name: &str) {
        self.source = Source::named(name);
        self.note_first_state(id);
    }

    /// The member whose state the founders are to take. `None` while they wait for it, or if they have been sent away.
    pub(super) fn founding_source(&mut self, now: Time) -> Option<Incarnation> {
        if let Some(&id) = self.names.get(&self.source.name).filter(|&&id| self.is_active(id)) {
            self.source.missed_since = None;
            return Some(id);
        }
        let has_its_state = |own: FirstState| match self.source.state {
            FirstState { at_gate: digest @ Some(_), .. } => own.at_gate == digest,
            FirstState { at_join: digest @ Some(_), .. } if own.at_join.is_some() => own.at_join == digest,
            _ => self.active().all(|(_, other)| other.first_state.at_gate == own.at_gate),
        };
        let (lost, heir) = (self.source.name.clone(), self.active().find(|(_, one)| has_its_state(one.first_state)));
        if let Some((id, name)) = heir.map(|(id, worker)| (id, worker.profile.id.name.clone())) {
            self.begin_from(id, &name);
            let text = format!("{lost} was lost before the first step, so the job begins from the state of {name}");
            self.note(Note::Warning(text));
            return Some(id);
        }
        let is_coming = self.names.contains_key(&lost);
        let is_late = now >= *self.source.missed_since.get_or_insert(now) + self.timeouts.step;
        if is_late || !is_coming && self.excused.contains(&lost) {
            let failure = format!(
                "{lost} was lost before the first step, and no other founder has its state, which the job begins from. \
                 Let it restart, or give all founders the same state"
            );
            for id in self.active().map(|(id, _)| id).collect::<Vec<_>>() {
                self.release(id, Cause::Refusal, "was stopped", Dismissal::StateLost(failure.clone()));
            }
            self.failure = Some(failure);
        }
        None
    }
}
