//! The gate: the start of a step at which members ask for the plan. It is where joiners are checked and admitted,
//! drained members leave, and a job below its minimum pauses.
//!
//! This part keeps the requests for a plan, and matches them against each other. Workers that run the program from the
//! top are sent on to the job's loop, which they find themselves, by its trail.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use reknit_protocol::{Bookmark, Dismissal, Entry, Incarnation, LoopSettings, Position, RunId, ToWorker, Trail};

use super::actions::Actions;
use super::custody::Custody;
use super::listing::list;
use super::notes::Cause;
use super::roster::{Roster, Worker};
use super::rounds::Rounds;
use crate::record::Record;

#[derive(Debug, Default)]
pub struct Gate {
    /// The requests for a plan that have had no answer.
    entries: BTreeMap<Incarnation, Entry>,
    /// How each worker's program had come to the loop of its last request.
    trails: BTreeMap<Incarnation, Arc<Trail>>,
    /// The loop that each has been told to skip to.
    sent_to: BTreeMap<Incarnation, u32>,
    /// The workers whose last request said that they would rather prepare first.
    unprepared: BTreeSet<Incarnation>,
}

impl Gate {
    pub fn connect(&mut self, id: Incarnation) {
        self.trails.insert(id, Arc::default());
    }

    pub fn forget(&mut self, id: Incarnation) {
        self.start_over(id);
        self.trails.remove(&id);
        self.unprepared.remove(&id);
    }

    /// A worker has become a candidate or a founder, and asks for its plan afresh.
    pub fn start_over(&mut self, id: Incarnation) {
        self.entries.remove(&id);
        self.sent_to.remove(&id);
    }

    pub fn enter(&mut self, id: Incarnation, entry: Entry, trail: Arc<Trail>, prepares: bool) {
        self.entries.insert(id, entry);
        self.trails.insert(id, trail);
        _ = if prepares { self.unprepared.insert(id) } else { self.unprepared.remove(&id) };
    }

    /// Whether all of a candidate's replica would rather prepare before it is admitted.
    pub fn wants_to_prepare(&self, id: Incarnation, roster: &Roster) -> bool {
        roster.is_whole(id, |other| self.unprepared.contains(&other))
    }

    /// A candidate has been told to prepare, and will ask for a plan again.
    pub fn withdraw(&mut self, id: Incarnation) {
        self.entries.remove(&id);
    }

    /// These members have been given something to do first, and will ask for the plan again.
    pub fn send_back(&mut self, members: &[Incarnation], rounds: &mut Rounds) {
        for &id in members {
            self.entries.remove(&id);
            rounds.await_entry(id);
        }
    }

    /// The members have got their plans.
    pub fn clear_members(&mut self, roster: &Roster) {
        self.entries.retain(|&id, _| !roster.is_active(id));
    }

    /// A worker's request for a plan, if it has had no answer.
    pub fn entry(&self, id: Incarnation) -> Option<&Entry> {
        self.entries.get(&id)
    }

    pub fn has_entered(&self, id: Incarnation) -> bool {
        self.entry(id).is_some()
    }

    /// Whether all of a worker's replica has asked. Its ranks are sent to another loop together, or not at all.
    pub fn has_replica_entered(&self, id: Incarnation, roster: &Roster) -> bool {
        roster.is_whole(id, |other| self.has_entered(other))
    }

    /// The candidates whose replicas have asked for a plan.
    pub fn candidates<'a>(&'a self, roster: &'a Roster) -> impl Iterator<Item = &'a Worker> {
        let candidates = self.entries.keys().filter_map(|&id| roster.get(id)).filter(|worker| worker.is_candidate());
        candidates.filter(|worker| self.has_replica_entered(worker.id(), roster))
    }

    // Finding the job's loop.

    /// Whether a candidate has asked for a plan in the loop of `position`, in which all holders have.
    pub fn is_in_loop(&self, id: Incarnation, position: Position, roster: &Roster, custody: &Custody) -> bool {
        let number = position.loop_number;
        if self.entries.get(&id).is_none_or(|entry| entry.position.loop_number != number) {
            return false;
        }
        let (own, was_sent) = (&self.trails[&id], self.sent_to.get(&id) == Some(&number));
        // One that has been sent here may have found that this is its loop, although it has another place.
        let has_counted = |trail: &Trail| {
            let is_first = number == 0 && trail.round.is_empty();
            was_sent && (is_first || trail.paths_differ && own.paths_differ)
        };
        let mut trails = custody.holders(roster).map(|holder| &self.trails[&holder.id()]);
        trails.any(|other| own.saved_at == other.saved_at && (own.stop == other.stop || has_counted(other)))
    }

    /// The trail of a worker that has been told to skip, and has asked for a plan in another loop than the job's.
    pub fn elsewhere(&self, id: Incarnation, position: Position, roster: &Roster, custody: &Custody) -> Option<&Trail> {
        let has_skipped = self.sent_to.contains_key(&id) && self.has_entered(id);
        (has_skipped && !self.is_in_loop(id, position, roster, custody)).then(|| &*self.trails[&id])
    }

    /// Whether the job pauses for lack of members. Candidates that wait further on in the program count as members,
    /// because a job that paused for them would never come there.
    pub fn is_below_minimum(&self, position: Position, roster: &Roster, custody: &Custody) -> bool {
        let is_ahead = |id: &Incarnation| {
            self.sent_to.get(id) == Some(&position.loop_number) && !self.is_in_loop(*id, position, roster, custody)
        };
        roster.shortfall() > 0 && self.candidates(roster).map(Worker::id).filter(is_ahead).count() < roster.shortfall()
    }

    /// The trail that takes a candidate to the job's loop. Members may run different code, so it is that of a member
    /// which has passed the loop that the candidate is in.
    fn trail_for(&self, id: Incarnation, roster: &Roster, custody: &Custody) -> Option<Arc<Trail>> {
        let site = &self.trails[&id].stop.place.site;
        let has_been_there =
            |trail: &&Arc<Trail>| trail.before.iter().chain([&trail.stop]).any(|stop| stop.place.site == *site);
        let trails = || custody.holders(roster).map(|holder| &self.trails[&holder.id()]);
        trails().find(has_been_there).or(trails().next()).cloned()
    }

    /// Withdraws a worker's request, and returns the message that sends it to another loop.
    fn skip(&mut self, id: Incarnation, run: RunId, to_loop: u32, trail: Option<Arc<Trail>>) -> ToWorker {
        self.entries.remove(&id);
        self.sent_to.insert(id, to_loop);
        ToWorker::Skip { run, to_loop, trail }
    }

    /// Before the first commit: brings the founders to the loop of the checkpoint, if there is one to restore. False if
    /// the gate has to wait, or they have been sent away.
    pub fn gather_founders(
        &mut self,
        job: &str,
        record: &Record,
        roster: &mut Roster,
        rounds: &mut Rounds,
        custody: &mut Custody,
        actions: &mut Actions,
    ) -> bool {
        let Some(Bookmark { position, trail }) = custody.choose_checkpoint(roster) else {
            if custody.must_restore() {
                let loss = record.after_loss.as_deref().unwrap_or("its checkpoint's holder is gone");
                let text = format!(
                    "job {job:?} has lost its state ({loss}), and its workers have no checkpoint. To start afresh under \
                     that name, run `reknit forget {job} --coordinator ADDR`"
                );
                roster.release_all("has no checkpoint", &Dismissal::StateLost(text));
            }
            return !custody.must_restore();
        };
        let to_loop = position.loop_number;
        for id in roster.active_ids() {
            if !roster.is_active(id) {
                // It leaves with its replica.
            } else if self.sent_to.get(&id) != Some(&to_loop) {
                rounds.await_entry(id);
                roster.tell(id, self.skip(id, record.run, to_loop, trail.clone()), actions);
            } else if let Some(entry) = self.entries.get_mut(&id).filter(|own| own.position.loop_number == to_loop) {
                entry.position = position;
            } else {
                let text = format!("the job resumes from {position}, which this worker has passed; start it again");
                roster.release(id, Cause::Refusal, "is past the checkpoint", Dismissal::Refused(text));
            }
        }
        rounds.have_all_entered() && !roster.has_leavers()
    }

    // Matching the requests.

    /// The request that most holders made; on a tie, the one with the lowest rank behind it.
    pub fn prevailing_entry(&self, roster: &Roster, custody: &Custody) -> Option<Entry> {
        let mut tally: Vec<(&Entry, usize)> = Vec::new();
        for entry in custody.holders(roster).filter_map(|holder| self.entries.get(&holder.id())) {
            match tally.iter_mut().find(|(seen, _)| *seen == entry) {
                Some((_, count)) => *count += 1,
                None => tally.push((entry, 1)),
            }
        }
        tally.into_iter().rev().max_by_key(|&(_, count)| count).map(|(entry, _)| entry.clone())
    }

    /// Checks every request against `reference`, and refuses the workers whose requests do not fit. A candidate in
    /// another loop is sent on to the job's, once. A spare that does not fit is refused long before it is needed.
    pub fn check_entries(
        &mut self,
        reference: &Entry,
        job: &str,
        run: RunId,
        roster: &mut Roster,
        custody: &mut Custody,
        actions: &mut Actions,
    ) {
        let (position, to_loop) = (reference.position, reference.position.loop_number);
        let is_due = |&id: &Incarnation| !roster.is_candidate(id) || self.has_replica_entered(id, roster);
        for id in self.entries.keys().copied().filter(is_due).collect::<Vec<_>>() {
            let is_candidate = roster.is_candidate(id);
            let is_elsewhere = is_candidate && !self.is_in_loop(id, position, roster, custody);
            if is_elsewhere && self.sent_to.get(&id) != Some(&to_loop) {
                let trail = self.trail_for(id, roster, custody);
                roster.tell(id, self.skip(id, run, to_loop, trail), actions);
                continue;
            }
            if is_candidate {
                roster.make_spare(id);
            }
            let entry = &self.entries[&id];
            let problem = if !is_candidate && !custody.is_joiner(id) && entry.position != position {
                format!("it is at {} and the job is at {position}", entry.position)
            } else if !is_elsewhere && entry.settings != reference.settings {
                differences(&entry.settings, &reference.settings)
            } else {
                continue;
            };
            let refusal = Dismissal::Refused(format!(
                "{} does not match job {job:?}: {problem}. Start it with the same program and settings as the others",
                roster.name(id)
            ));
            if roster.is_seated(id) {
                roster.release(id, Cause::Refusal, "does not match the job", refusal);
                custody.pass_over(id, roster);
            } else {
                roster.dismiss(id, refusal, actions);
            }
        }
    }

    /// Panics if an invariant does not hold.
    pub fn check(&self, roster: &Roster, rounds: &Rounds) {
        assert!(self.trails.keys().copied().eq(roster.connected().map(Worker::id)), "the trails are out of date");
        let has_been_told =
            |id: &Incarnation| roster.get(*id).is_some_and(|one| one.is_candidate() || one.since().is_some());
        assert!(self.entries.keys().chain(self.sent_to.keys()).all(has_been_told), "a request is out of date");
        let all_have = roster.active().all(|member| self.has_entered(member.id()));
        assert!(all_have || !rounds.have_all_entered(), "the gate does not wait for a member's request");
    }
}

fn differences(own: &LoopSettings, job: &LoopSettings) -> String {
    let keys: BTreeSet<&String> = own.keys().chain(job.keys()).collect();
    let differing = keys.into_iter().filter(|&key| own.get(key) != job.get(key));
    list(differing.map(|key| {
        let [own, job] = [own, job].map(|settings| settings.get(key).map_or("unset", String::as_str));
        format!("its {key} is {own} and the job's is {job}")
    }))
}
