//! The job's stored record, and the writes that change it (rules 3 and 7).
//!
//! While a write is in flight, no view, plan or verdict goes out. The exception is a slow write that only adds joiners,
//! which can be left behind. A new leader drops joiners that have seen no commit, so steps in the old view are safe
//! whether or not it lands. If it does land, they are removed again before anyone gets a plan.

use std::sync::Arc;
use std::time::Duration;

use reknit_protocol::{Incarnation, Profile, RunId, Step, Term, ViewChange, ViewId};

use super::actions::Actions;
use super::custody::Custody;
use super::listing::list;
use super::notes::{Cause, Note};
use super::roster::Roster;
use super::time::Time;
use crate::record::{Fate, Record};

/// How long a job waits to grow. It doubles with each write that is left behind, so a slow store still lets joiners in.
const JOIN_PATIENCE: Duration = Duration::from_millis(500);
/// A write that has held the job up for this long is reported.
const STALLED: Duration = Duration::from_secs(1);

#[derive(Debug)]
struct Write {
    record: Record,
    change: Arc<ViewChange>,
    since: Time,
    is_left_behind: bool,
}

/// A write that has landed.
pub struct Stored {
    pub change: Arc<ViewChange>,
    /// Whether the workers that it adds are to become members. They are not if it had been left behind.
    pub admits: bool,
}

#[derive(Debug)]
pub struct Views {
    term: Term,
    /// What the store holds.
    record: Record,
    write: Option<Write>,
    is_store_reachable: bool,
    join_patience: Duration,
    longest_join_patience: Duration,
    /// Whether a member with the job's state has finished its program since the last commit.
    is_complete: bool,
    /// Why the job is being stopped.
    failure: Option<String>,
}

fn added(change: &ViewChange) -> impl Iterator<Item = Incarnation> {
    change.added.iter().map(|profile| profile.id.incarnation)
}

impl Views {
    pub fn new(term: Term, record: Record, longest_join_patience: Duration) -> Views {
        Views {
            term,
            is_complete: record.fate == Fate::Complete,
            record,
            write: None,
            is_store_reachable: true,
            join_patience: JOIN_PATIENCE,
            longest_join_patience,
            failure: None,
        }
    }

    pub fn record(&self) -> &Record {
        &self.record
    }

    /// Whether a run may begin: the job has had none, or the last has lost its state.
    pub fn may_begin_run(&self) -> bool {
        matches!(self.record.fate, Fate::Unformed | Fate::Lost(_))
    }

    // What the next write says of the job's fate.

    pub fn is_complete(&self) -> bool {
        self.is_complete
    }

    pub fn set_complete(&mut self, is_complete: bool) {
        self.is_complete = is_complete;
    }

    /// The job is being stopped. Its record says why once the last member has gone.
    pub fn fail(&mut self, reason: String) {
        self.failure = Some(reason);
    }

    /// Whether the job has completed or failed, and so needs its state no more.
    pub fn is_ending(&self) -> bool {
        self.is_complete || self.failure.is_some()
    }

    pub fn fate_with_members(&self) -> Fate {
        if self.is_complete { Fate::Complete } else { Fate::Running }
    }

    /// The fate of a job all of whose members are leaving. A run that has `nothing_to_lose` can form again.
    pub fn take_fate_without_members(&mut self, nothing_to_lose: bool, roster: &Roster) -> Fate {
        if self.is_complete {
            Fate::Complete
        } else if let Some(failure) = self.failure.take() {
            Fate::Failed(failure)
        } else if nothing_to_lose {
            self.record.after_loss.clone().map_or(Fate::Unformed, Fate::Lost)
        } else {
            Fate::Lost(list(roster.members().filter_map(|member| member.describe_departure())))
        }
    }

    // Writes.

    pub fn is_store_reachable(&self) -> bool {
        self.is_store_reachable
    }

    pub fn set_store_reachable(&mut self, is_reachable: bool) {
        self.is_store_reachable = is_reachable;
    }

    pub fn is_writing(&self) -> bool {
        self.write.is_some()
    }

    /// Whether a write that the job could do without may start.
    pub fn can_store(&self) -> bool {
        self.is_store_reachable && self.write.is_none()
    }

    /// Whether nothing may go out before a write has landed.
    pub fn waits_for_store(&self, roster: &Roster) -> bool {
        self.write.as_ref().is_some_and(|write| !write.is_left_behind || roster.has_leavers())
    }

    /// The view whose write has held the job up for long enough to be reported.
    pub fn stalled_view(&self, roster: &Roster, now: Time) -> Option<ViewId> {
        let write = self.write.as_ref().filter(|write| self.waits_for_store(roster) && now >= write.since + STALLED)?;
        Some(write.change.id)
    }

    /// Starts the write of the next view, without those who are leaving and with `admitted`, and returns its record.
    pub fn start_write(
        &mut self,
        fate: Fate,
        admitted: Vec<Arc<Profile>>,
        next_step: Step,
        roster: &mut Roster,
        custody: &mut Custody,
        now: Time,
    ) -> Record {
        debug_assert!(self.write.is_none(), "two writes at once");
        let id = ViewId(self.record.view.id.0 + 1);
        let change = ViewChange { id, removed: roster.leavers().clone(), added: admitted };
        change.added.iter().for_each(|profile| roster.admit(profile));
        let mut run = self.record.run;
        if self.record.view.members.is_empty() {
            run = RunId(added(&change).fold(self.term.0 ^ id.0.rotate_right(24), |run, founder| run ^ founder.0));
        } else {
            custody.add_joiners(added(&change));
        }
        let record = Record {
            run,
            policy: roster.policy(),
            suspended: custody.take_suspension() && matches!(fate, Fate::Lost(_)),
            fate,
            view: Arc::new(self.record.view.apply(&change)),
            joiners: custody.joiners().difference(&change.removed).copied().collect(),
            steps: next_step.max(self.record.steps),
            after_loss: match &self.record.fate {
                Fate::Lost(reason) => Some(reason.clone()),
                _ => self.record.after_loss.clone(),
            },
        };
        self.write =
            Some(Write { record: record.clone(), change: Arc::new(change), since: now, is_left_behind: false });
        record
    }

    /// When the write in flight is to be left behind, if the job can go on without it.
    pub fn slow_write_deadline(&self, roster: &Roster) -> Option<Time> {
        let write = self.write.as_ref().filter(|write| !write.is_left_behind && !write.change.added.is_empty())?;
        let can_go_on = self.record.fate == Fate::Running
            && !roster.has_leavers()
            && self.record.view.members.len() >= roster.policy().min as usize;
        can_go_on.then(|| write.since + self.join_patience)
    }

    pub fn leave_write_behind(&mut self, roster: &mut Roster, custody: &mut Custody) {
        let Some(write) = &mut self.write else { return };
        write.is_left_behind = true;
        self.join_patience = self.join_patience.saturating_mul(2).min(self.longest_join_patience);
        for joiner in added(&write.change) {
            roster.unseat(joiner);
            custody.remove_joiner(joiner);
        }
    }

    /// The write in flight has landed, so the roster and the custody take up its view. `is_recovery` if it ends one.
    pub fn finish_write(
        &mut self,
        is_recovery: bool,
        roster: &mut Roster,
        custody: &mut Custody,
        actions: &mut Actions,
    ) -> Option<Stored> {
        let Write { record, change, is_left_behind, .. } = self.write.take()?;
        note_view(&record, &change, is_recovery, roster, actions);
        self.record = record;
        let admits = !is_left_behind && !change.added.is_empty();
        if admits {
            self.join_patience = JOIN_PATIENCE;
        } else if is_left_behind {
            change.added.iter().for_each(|profile| roster.admit(profile));
            custody.add_joiners(added(&change));
            added(&change).for_each(|id| roster.expel(id, Cause::Join, "was stored too late, and waits again"));
        }
        roster.enter_view(self.record.view.clone(), &change, actions);
        custody.enter_view(roster);
        Some(Stored { change, admits })
    }

    /// Panics if an invariant does not hold.
    pub fn check(&self, roster: &Roster) {
        assert!(Arc::ptr_eq(&self.record.view, roster.view()), "the roster does not have the stored view");
        let admitting = self.write.iter().filter(|write| !write.is_left_behind).flat_map(|write| added(&write.change));
        let seats = self.record.view.members.len() + admitting.count();
        assert_eq!(roster.seats(), seats, "the seats are not those of the stored view and the one being stored");
        let mut removing = self.write.iter().flat_map(|write| &write.change.removed);
        assert!(removing.all(|id| roster.leavers().contains(id)), "a write removes a member that is not leaving");
    }
}

/// Says what `change` has made of the roster's view, which is still the one before.
fn note_view(record: &Record, change: &ViewChange, is_recovery: bool, roster: &Roster, actions: &mut Actions) {
    let gone = roster.view().members.iter().filter(|member| change.removed.contains(&member.incarnation()));
    let gone: Vec<_> = gone.filter_map(|member| roster.get(member.incarnation())).collect();
    let cause = gone.iter().filter_map(|member| member.cause_of_leaving()).max().unwrap_or(match is_recovery {
        true => Cause::Recovery,
        false if roster.view().members.is_empty() => Cause::Start,
        false if change.added.is_empty() => Cause::Finish,
        false => Cause::Join,
    });
    let left = gone.iter().filter_map(|member| member.describe_departure());
    let joined = change.added.iter().map(|profile| format!("{} joined", profile.id.name));
    let events = match list(left.chain(joined)) {
        events if !events.is_empty() => events,
        _ if cause == Cause::Recovery => "recovered, with every member".into(),
        _ => "the job goes on after a member's exit".into(),
    };
    let members = record.view.members.len();
    let text = format!("view {} has {members} member{}: {events}", change.id, if members == 1 { "" } else { "s" });
    let lost = gone.iter().filter(|member| member.cause_of_leaving() >= Some(Cause::Recovery));
    actions.note(Note::View { cause, lost: lost.map(|member| member.name().into()).collect(), text });
    match &record.fate {
        Fate::Lost(_) if record.suspended => {}
        // Holders were left, and have been let go.
        Fate::Lost(reason) if gone.iter().any(|member| member.cause_of_leaving() == Some(Cause::Finish)) => {
            actions.note(Note::Ended(format!(
                "{reason}, so the job has lost its state. It goes back to its checkpoint, and fails if it has none"
            )));
        }
        Fate::Lost(_) => actions.note(Note::Ended(
            "every holder is gone, so the job has lost its state. Workers that have a checkpoint can resume it".into(),
        )),
        Fate::Failed(reason) => actions.note(Note::Ended(format!("the job has failed: {reason}"))),
        _ => {}
    }
}
