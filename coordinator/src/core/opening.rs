//! What happens at the gate once every member has entered: who is refused, drained and admitted, and whether a step begins.

use std::sync::Arc;

use reknit_protocol::{Chore, Dismissal, Incarnation, Profile, Transfer};

use super::actions::Actions;
use super::custody::{Custody, Drained, FinalSave, Source};
use super::gate::Gate;
use super::health::Health;
use super::notes::Cause;
use super::roster::{Roster, Worker};
use super::rounds::Rounds;
use super::time::Time;
use super::views::Views;

/// The parts of one job, for one decision.
pub struct Opening<'a> {
    pub name: &'a str,
    pub last_tick: Time,
    pub roster: &'a mut Roster,
    pub rounds: &'a mut Rounds,
    pub custody: &'a mut Custody,
    pub health: &'a mut Health,
    pub gate: &'a mut Gate,
    pub views: &'a mut Views,
    pub actions: &'a mut Actions,
}

pub enum Next {
    Wait,
    /// Store a view with these joiners.
    Admit(Vec<Arc<Profile>>),
    /// Push the plan. In a run's first step, this is how the founders get their state.
    Step(Option<Transfer>),
}

impl Opening<'_> {
    /// A job that is complete, or of which a replica is finishing, needs its sharded state no more.
    pub fn is_safe_without_leavers(&self) -> bool {
        let is_over = || self.views.is_complete() || self.roster.finishing().next().is_some();
        self.custody.is_safe(self.roster) && (is_over() || self.custody.has_all_pieces(None, self.roster))
    }

    /// False while a probe is out.
    pub fn resolve_link_faults(&mut self) -> bool {
        let Opening { health, rounds, roster, custody, actions, .. } = self;
        health.resolve_link_faults(rounds.has_committed(), roster, custody, actions, self.last_tick)
    }

    /// Whether the step after a commit has to start at the gate.
    pub fn is_needed(&self) -> bool {
        if self.roster.finishing().next().is_some() {
            return true;
        }
        let has_news = |candidate: &Worker| !self.roster.is_full() || !candidate.is_spare();
        let may_change = || self.roster.connected().any(Worker::is_draining) || self.ready_candidates().any(has_news);
        // The last holders need no store to write their checkpoint, nor keepers to hand their pieces over.
        self.roster.shortfall() > 0 || self.views.can_store() && may_change() || self.drains_take_state()
    }

    /// Whether the draining members have state that must be moved or saved before they go.
    fn drains_take_state(&self) -> bool {
        !self.custody.is_safe_after_drains(self.roster) || self.custody.has_draining_keeper(self.roster)
    }

    /// The candidates that have asked for a plan, and may join.
    fn ready_candidates(&self) -> impl Iterator<Item = &Worker> {
        self.gate.candidates(self.roster).filter(|worker| !self.health.is_backing_off(worker, self.last_tick))
    }

    /// The view changes if it is to change, and otherwise a step begins.
    pub fn decide(&mut self, now: Time) -> Next {
        let stranded = self.roster.finishing().next();
        if let Some(id) = stranded {
            let name = self.roster.name(id);
            let text = format!("{name} goes on to another step, and the rest of its replica has finished its program");
            self.roster.release(id, Cause::Refusal, "has outlived its replica", Dismissal::Refused(text));
            return Next::Wait;
        }
        if !self.match_entries(now) || !self.resolve_link_faults() || self.stop_for_poison(now) {
            return Next::Wait;
        }
        let handing_over = match self.release_drained(now) {
            Drained::Saving(writers) => {
                self.gate.send_back(&writers, self.rounds);
                return Next::Wait;
            }
            drained => drained == Drained::HandingOver,
        };
        let admitted = self.choose_joiners(handing_over);
        let is_paused = || {
            let has_successor = handing_over && !self.custody.joiners().is_empty() || self.custody.is_moving_pieces();
            !has_successor && self.gate.is_below_minimum(self.rounds.position(), self.roster, self.custody)
        };
        if !admitted.is_empty() && self.views.can_store() && self.is_safe_without_leavers() {
            Next::Admit(admitted)
        } else if !self.roster.has_leavers() && !is_paused() {
            self.begin_step(now)
        } else {
            Next::Wait
        }
    }

    /// Takes the job's position from the requests, and refuses those that do not fit. False if the gate has to wait.
    fn match_entries(&mut self, now: Time) -> bool {
        let Opening { name, roster, rounds, custody, gate, views, actions, .. } = self;
        if !rounds.has_committed() && !gate.gather_founders(name, views.record(), roster, rounds, custody, actions) {
            return false;
        }
        // A member that was dropped in order to be healed is waited for, so that it misses no step.
        let is_coming = |&id: &Incarnation| roster.is_candidate(id) && !gate.has_entered(id);
        if custody.healing().is_some_and(|(dropped, until)| now < until && dropped.iter().any(is_coming)) {
            return false;
        }
        let Some(reference) = gate.prevailing_entry(roster, custody) else { return false };
        rounds.set_position(reference.position);
        gate.check_entries(&reference, name, views.record().run, roster, custody, actions);
        true
    }

    /// Ends the job, after a checkpoint, if a micro-batch has killed too many. Says whether one has.
    fn stop_for_poison(&mut self, now: Time) -> bool {
        let Some((batch, victims)) = self.health.poisoned_batch(self.roster, self.custody) else { return false };
        let position = self.rounds.position();
        let committed = self.rounds.has_committed().then_some(position);
        let save = self.custody.save_before_the_end(committed, self.roster, self.actions, now);
        if let FinalSave::Asked(writers) = save {
            self.gate.send_back(&writers, self.rounds);
        } else {
            self.views.fail(format!("{victims} died, one after another, with {} of {position}", Chore(batch)));
            self.roster.release_all("was stopped", &Dismissal::Poisoned { batch, victims });
        }
        true
    }

    fn release_drained(&mut self, now: Time) -> Drained {
        // While the store is away, a drain would only hold the job up. The last holders still write their checkpoint.
        if !self.views.can_store() && !self.drains_take_state() {
            return Drained::Done;
        }
        let unfinished = (self.rounds.has_committed() && !self.views.is_complete()).then(|| self.rounds.position());
        self.custody.release_drained(unfinished, self.roster, self.actions, now)
    }

    /// The first replicas by name that are in the job's loop, as many as fit. Holders that are `handing_over` take
    /// up no room.
    fn choose_joiners(&self, handing_over: bool) -> Vec<Arc<Profile>> {
        let Opening { roster, rounds, custody, gate, .. } = self;
        let leaving = roster.active().filter(|member| handing_over && member.is_draining());
        let room = (roster.policy().max as usize + leaving.count()).saturating_sub(roster.active().count());
        let mut ready: Vec<_> = self.ready_candidates().filter(|one| one.profile().replica_rank() == 0).collect();
        ready.sort_unstable_by_key(|worker| worker.name());
        let is_here = |id| gate.is_in_loop(id, rounds.position(), roster, custody);
        // A job that would have to wait for a candidate takes it as it is.
        let is_urgent = handing_over || roster.shortfall() > 0 || !rounds.has_committed();
        let is_prepared = |id| is_urgent || !gate.wants_to_prepare(id, roster);
        let whole = ready.into_iter().map(Worker::id).filter(|&id| roster.is_whole(id, is_here) && is_prepared(id));
        let chosen = whole.take(room / roster.replica_size()).flat_map(|id| roster.replica_of(id));
        chosen.filter_map(|id| Some(roster.get(id)?.profile().clone())).collect()
    }

    /// A run's first step waits for the state that it begins from.
    fn begin_step(&mut self, now: Time) -> Next {
        let founding = if self.rounds.has_committed() {
            None
        } else if let Some(id) = self.custody.restorer(self.roster) {
            Some(Transfer::Restore(id))
        } else {
            match self.custody.find_source(self.roster, self.actions, now) {
                Source::Present(id) => Some(Transfer::Founding(id)),
                Source::Awaited => return Next::Wait,
                Source::Lost(reason) => {
                    self.roster.release_all("was stopped", &Dismissal::StateLost(reason.clone()));
                    self.views.fail(reason);
                    return Next::Wait;
                }
            }
        };
        Next::Step(founding)
    }
}
