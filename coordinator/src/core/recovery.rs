//! Finding out where a job stands, after a change of leader or the loss of every holder (rule 5).

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use reknit_protocol::{Attempt, Census, Incarnation, Member, Memory, Timeouts};

use super::custody::Custody;
use super::notes::Cause;
use super::roster::{Roster, Worker};
use super::rounds::Rounds;
use super::time::Time;

/// Where the job stands, by the holders' reports.
#[derive(Clone, Copy, Debug)]
pub struct Settled {
    pub last_commit: Option<Attempt>,
    /// The last attempt that any holder's program began.
    pub begun: Option<Attempt>,
}

/// What a recovery has found so far.
pub enum Finding {
    Undecided,
    /// The members that are not leaving hold the state. Their view is to be stored.
    Recovered,
    /// No holder is left; or with a census, these holders lack pieces of the sharded state.
    StateLost(Option<(BTreeSet<Incarnation>, Census)>),
}

#[derive(Debug)]
enum State {
    Inactive,
    /// Members are asked what they remember, and `awaited` have yet to report.
    Asking {
        since: Time,
        patience: Duration,
        awaited: BTreeSet<Incarnation>,
    },
    /// They have answered, and the view of those who did is being stored.
    Storing(Settled),
}

#[derive(Debug)]
pub struct Recovery {
    timeouts: Timeouts,
    state: State,
}

impl Recovery {
    /// A new leader's recovery. There is none if the stored view is empty.
    pub fn new(timeouts: Timeouts, roster: &Roster, now: Time) -> Recovery {
        let mut recovery = Recovery { timeouts, state: State::Inactive };
        if roster.seats() > 0 {
            recovery.ask(timeouts.step, roster, now);
        }
        recovery
    }

    /// No holder is connected, or no keeper of some piece. The stored view stays as it is, in case one comes back.
    pub fn begin(&mut self, roster: &Roster, now: Time) {
        // A live worker whose connection closed is back at once. One that went silent may be behind a partition.
        let any_silent = roster.seated().any(|member| member.cause_of_leaving() == Some(Cause::Timeout));
        self.ask(if any_silent { self.timeouts.step } else { self.timeouts.silence }, roster, now);
    }

    fn ask(&mut self, patience: Duration, roster: &Roster, now: Time) {
        let missing = roster.seated().filter(|member| !member.is_connected() && !member.is_written_off());
        self.state = State::Asking { since: now, patience, awaited: missing.map(Worker::id).collect() };
    }

    pub fn is_active(&self) -> bool {
        !matches!(self.state, State::Inactive)
    }

    pub fn is_asking(&self) -> bool {
        matches!(self.state, State::Asking { .. })
    }

    /// Whether members have had too little time to find this leader.
    pub fn has_just_begun(&self, now: Time) -> bool {
        matches!(self.state, State::Asking { since, .. } if now < since + self.timeouts.silence)
    }

    /// A member has reported, or is certain not to.
    pub fn stop_waiting_for(&mut self, id: Incarnation) {
        if let State::Asking { awaited, .. } = &mut self.state {
            awaited.remove(&id);
        }
    }

    /// The coordinator itself was paused for `gap`, so members get that much longer.
    pub fn discount_pause(&mut self, gap: Duration, now: Time) {
        if let State::Asking { since, .. } = &mut self.state {
            *since = now.min(*since + gap);
        }
    }

    /// Going back to a checkpoint loses less than a long wait for holders that may never come.
    fn patience_with_checkpoint(&self, patience: Duration) -> Duration {
        patience.min(4 * self.timeouts.silence)
    }

    /// The moments at which [`Recovery::decide`] may decide otherwise without any event.
    pub fn deadlines(&self) -> Option<[Time; 3]> {
        let State::Asking { since, patience, .. } = self.state else { return None };
        Some([self.timeouts.silence, self.patience_with_checkpoint(patience), patience].map(|wait| since + wait))
    }

    /// Looks at the reports so far. If they will do, it has the roster drop all members but the holders.
    /// A job that `is_complete` needs its sharded state no more.
    pub fn decide(
        &mut self,
        roster: &mut Roster,
        rounds: &Rounds,
        custody: &mut Custody,
        is_complete: bool,
        now: Time,
    ) -> Finding {
        let State::Asking { since, patience, ref awaited } = self.state else { return Finding::Undecided };
        if !awaited.is_empty() && self.has_just_begun(now) {
            return Finding::Undecided;
        }
        let remembered = |member: &Member| {
            let worker = roster.get(member.incarnation()).filter(|worker| !worker.is_written_off())?;
            let memory = Some(worker.memory()?).filter(|memory| memory.since == Some(member.since));
            Some((worker.id(), memory.unwrap_or_default()))
        };
        let mut memories: BTreeMap<_, _> = roster.view().members.iter().filter_map(remembered).collect();
        let holds = |id, memory: &Memory| !custody.is_joiner(id) || memory.last_commit.is_some();
        // Joiners alone decide nothing: after an abort, the holders have made calls without them.
        let has_holder = memories.iter().any(|(&id, memory)| holds(id, memory));
        memories.retain(|&id, memory| holds(id, memory) || has_holder && memory.begun.is_some());
        let last_commit = rounds.settle(&Vec::from_iter(memories.values().copied()));
        // A joiner that has voted for that commit has the state, and may have the last copy of a piece.
        memories.retain(|&id, memory| match last_commit {
            Some(_) => [memory.last_commit, memory.open_yes].contains(&last_commit),
            None => !custody.is_joiner(id),
        });
        let is_whole = |&id: &Incarnation| roster.replica_of(id).all(|other| memories.contains_key(&other));
        let holders: BTreeSet<_> = memories.keys().copied().filter(is_whole).collect();
        memories.retain(|id, _| holders.contains(id));
        let has_committed =
            |id| last_commit.is_some() && memories.get(&id).is_some_and(|own| own.open_yes == last_commit);
        let census = custody.census_among(|id| holders.contains(&id), has_committed);
        let shortage = census.filter(|census| census.lost > 0 && !is_complete);

        if !custody.can_recover_from(&holders, roster) || shortage.is_some() {
            // A member is gone if its supervisor said so, or if a later incarnation has taken its name.
            let may_return = |member: &Worker| !member.is_written_off() && roster.by_name(member.name()).is_none();
            let patience = if custody.can_restore() { self.patience_with_checkpoint(patience) } else { patience };
            let goes_on = now < since + patience && roster.members().any(may_return);
            return if goes_on {
                Finding::Undecided
            } else {
                Finding::StateLost(shortage.map(|census| (holders, census)))
            };
        }
        roster.keep_only(&holders);
        custody.promote(roster, has_committed);
        let begun = memories.values().filter_map(|memory| memory.begun).max();
        self.state = State::Storing(Settled { last_commit, begun });
        Finding::Recovered
    }

    /// A write has landed, which ends any recovery. Returns what that had settled on.
    pub fn finish(&mut self) -> Option<Settled> {
        match std::mem::replace(&mut self.state, State::Inactive) {
            State::Storing(settled) => Some(settled),
            _ => None,
        }
    }
}
