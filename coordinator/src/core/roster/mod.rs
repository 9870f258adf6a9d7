//! Who is a member, a candidate, a spare or leaving, and how to reach each. It never knows votes.
//!
//! The workers of a replica are admitted, drained and removed together. Only finishing is each one's own.
//!
//! Other parts keep data of their own about workers. They learn of transitions through [`Roster::next_change`].

mod directory;
mod newcomers;
mod replicas;
mod worker;

use std::collections::{BTreeMap, BTreeSet, VecDeque};
use std::sync::Arc;

use directory::Directory;
use newcomers::Newcomers;
use reknit_protocol::{
    Dismissal, Incarnation, MAX_SHOWN_GROUPS, Policy, Profile, Report, Step, ToWorker, View, ViewChange, ViewId,
    check_name,
};
use replicas::Replicas;
use worker::Departure;
pub use worker::Worker;

use super::actions::{Action, Actions, LinkId};
use super::notes::{Cause, Note};

/// A transition that other parts must follow.
#[derive(Clone, Copy, Debug)]
pub enum Change {
    Disconnected,
    /// It has been told that it is not in the view, and so forgets its past.
    BecameCandidate,
    /// It will not answer anything that it has been asked as a member.
    BeganLeaving,
}

#[derive(Debug)]
pub struct Roster {
    policy: Policy,
    /// The stored view.
    view: Arc<View>,
    /// Every worker that is connected or has a seat.
    workers: BTreeMap<Incarnation, Worker>,
    directory: Directory,
    replicas: Replicas,
    /// How many of `workers` have a seat, and which are leaving.
    seats: usize,
    leavers: BTreeSet<Incarnation>,
    /// Losses that the other members have not been told of.
    unannounced: Vec<Incarnation>,
    /// The names of workers that were started for the job, and have ended for good.
    ended: BTreeSet<String>,
    newcomers: Newcomers,
    changes: VecDeque<(Incarnation, Change)>,
}

impl Roster {
    /// The roster of a leader that has read `view`, and has heard from nobody yet.
    pub fn new(policy: Policy, view: Arc<View>) -> Roster {
        let members = view.members.iter().map(|member| (member.incarnation(), Worker::missing(member.profile.clone())));
        let workers: BTreeMap<_, _> = members.collect();
        let (directory, leavers, unannounced, ended, newcomers, changes) = Default::default();
        let mut replicas = Replicas::default();
        view.members.iter().for_each(|member| replicas.add(&member.profile));
        Roster {
            replicas,
            policy,
            view,
            seats: workers.len(),
            workers,
            directory,
            leavers,
            unannounced,
            ended,
            newcomers,
            changes,
        }
    }

    pub fn policy(&self) -> Policy {
        self.policy
    }

    pub fn view(&self) -> &Arc<View> {
        &self.view
    }

    pub fn get(&self, id: Incarnation) -> Option<&Worker> {
        self.workers.get(&id)
    }

    /// The name of a worker that is connected or has a seat.
    pub fn name(&self, id: Incarnation) -> &str {
        self.workers[&id].name()
    }

    pub fn by_link(&self, link: LinkId) -> Option<Incarnation> {
        self.directory.by_link(link)
    }

    /// The connected worker of this name.
    pub fn by_name(&self, name: &str) -> Option<Incarnation> {
        self.directory.by_name(name)
    }

    pub fn is_connected(&self, id: Incarnation) -> bool {
        self.get(id).is_some_and(Worker::is_connected)
    }

    pub fn is_seated(&self, id: Incarnation) -> bool {
        self.get(id).is_some_and(Worker::is_seated)
    }

    pub fn is_active(&self, id: Incarnation) -> bool {
        self.get(id).is_some_and(Worker::is_active)
    }

    pub fn is_candidate(&self, id: Incarnation) -> bool {
        self.get(id).is_some_and(Worker::is_candidate)
    }

    pub fn connected(&self) -> impl Iterator<Item = &Worker> {
        self.workers.values().filter(|worker| worker.is_connected())
    }

    pub fn connected_by_name(&self) -> impl Iterator<Item = &Worker> {
        self.directory.in_name_order().map(|id| &self.workers[&id])
    }

    pub fn connections(&self) -> usize {
        self.directory.len()
    }

    /// The members of the stored view and of the one being stored.
    pub fn seated(&self) -> impl Iterator<Item = &Worker> {
        self.workers.values().filter(|worker| worker.is_seated())
    }

    pub fn seats(&self) -> usize {
        self.seats
    }

    /// The members of the stored view, in rank order.
    pub fn members(&self) -> impl Iterator<Item = &Worker> {
        self.view.members.iter().map(|member| &self.workers[&member.incarnation()])
    }

    /// The members that have been told so, are connected, and are not leaving, in rank order.
    pub fn active(&self) -> impl Iterator<Item = &Worker> {
        self.members().filter(|worker| worker.is_active())
    }

    pub fn active_ids(&self) -> Vec<Incarnation> {
        self.active().map(Worker::id).collect()
    }

    /// The known workers of the replica of `id`, itself included, in the order of their ranks in it.
    pub fn replica_of(&self, id: Incarnation) -> impl Iterator<Item = Incarnation> {
        self.get(id).map(|worker| self.replicas.with(worker.profile())).into_iter().flatten()
    }

    /// Whether `id` is the first known worker of its replica, which stands for all of it.
    pub fn stands_for_replica(&self, id: Incarnation) -> bool {
        self.replica_of(id).next() == Some(id)
    }

    /// Whether every rank of the replica of `id` is known, and passes `test`.
    pub fn is_whole(&self, id: Incarnation, test: impl Fn(Incarnation) -> bool) -> bool {
        let passing = self.replica_of(id).filter(|&worker| test(worker)).count();
        self.get(id).is_some_and(|worker| passing == worker.profile().replica_size() as usize)
    }

    /// The size of the members' replicas.
    pub fn replica_size(&self) -> usize {
        self.view.replica_size()
    }

    /// The name of a known worker's replica, or its own if it is in none.
    pub fn replica_name(&self, id: Incarnation) -> &str {
        self.workers[&id].profile().replica_name()
    }

    /// The active members of whose replica another has finished.
    pub fn finishing(&self) -> impl Iterator<Item = Incarnation> {
        let members = if self.replica_size() > 1 { usize::MAX } else { 0 };
        self.active().take(members).map(Worker::id).filter(|&id| !self.is_whole(id, |other| self.is_active(other)))
    }

    /// The connected workers whose replicas are all there, ordered by the name of their rank 0.
    pub fn in_whole_replicas(&self) -> impl Iterator<Item = Incarnation> {
        let leaders = self.connected_by_name().filter(|worker| worker.profile().replica_rank() == 0).map(Worker::id);
        leaders.filter(|&id| self.is_whole(id, |other| self.is_connected(other))).flat_map(|id| self.replica_of(id))
    }

    /// The members that the next write removes.
    pub fn leavers(&self) -> &BTreeSet<Incarnation> {
        &self.leavers
    }

    pub fn has_leavers(&self) -> bool {
        !self.leavers.is_empty()
    }

    pub fn is_full(&self) -> bool {
        self.seats + self.replica_size() > self.policy.max as usize
    }

    /// How many members the job is short of its minimum.
    pub fn shortfall(&self) -> usize {
        (self.policy.min as usize).saturating_sub(self.seats)
    }

    /// How many workers must be connected for a run to begin. Only a job's first run waits for more than the minimum.
    pub fn needed_to_start(&self, is_first_run: bool) -> usize {
        let start = if is_first_run { self.policy.start } else { 0 };
        start.saturating_sub(self.ended.len() as u32).max(self.policy.min) as usize
    }

    /// The names of workers that were started for the job, and have ended for good.
    pub fn ended(&self) -> &BTreeSet<String> {
        &self.ended
    }

    /// The oldest view whose joiners are still newcomers.
    pub fn newcomers_since(&self) -> Option<ViewId> {
        self.newcomers.since()
    }

    /// Sends a message to a worker, if it is connected.
    pub fn tell(&self, id: Incarnation, message: ToWorker, actions: &mut Actions) {
        if let Some(link) = self.get(id).and_then(Worker::link) {
            actions.push(Action::Send(link, message));
        }
    }

    pub fn tell_active(&self, message: &ToWorker, actions: &mut Actions) {
        self.active().filter_map(Worker::link).for_each(|link| actions.push(Action::Send(link, message.clone())));
    }

    /// Why the worker that has made this report may not connect to `job`, if it may not.
    pub fn refusal(&self, job: &str, report: &Report) -> Option<Dismissal> {
        let problem = report.profile.check().and(report.policy.check()).err();
        let refusal = problem.map(Dismissal::Refused).or_else(|| self.directory.refusal(job, &report.profile));
        refusal.or_else(|| self.refusal_of_place(&report.profile))
    }

    fn refusal_of_place(&self, profile: &Profile) -> Option<Dismissal> {
        let (id, replica, rank) = (profile.id.incarnation, profile.replica_name(), profile.replica_rank());
        let size = |other: Incarnation| self.get(other).map(|other| other.profile().replica_size());
        if self.replicas.occupant(profile).is_some_and(|occupant| occupant != id) {
            Some(Dismissal::NameInUse(format!("the replica {replica} already has a worker of rank {rank}")))
        } else if self.get(id).is_some_and(|known| known.profile().replica != profile.replica)
            || self.replicas.with(profile).filter_map(size).any(|size| size != profile.replica_size())
        {
            Some(Dismissal::Refused(format!("{} has no such place in the replica {replica}", profile.id.name)))
        } else {
            None
        }
    }

    /// Takes the limits that the job's first worker asks for, and warns of a later one that asks for others.
    pub fn consider_policy(&mut self, report: &Report, is_first: bool, actions: &mut Actions) {
        let (policy, name) = (report.policy, &report.profile.id.name);
        if is_first {
            self.policy = policy;
        } else if policy != Policy::default() && (policy.min, policy.max) != (self.policy.min, self.policy.max) {
            let ignored = "the job keeps the --min-workers and --max-workers of its first worker";
            actions.warn(format!("{name} asks for other limits, but {ignored}"));
        }
    }

    /// Adds a worker that is not connected.
    pub fn connect(&mut self, link: LinkId, report: &Report) {
        let (id, profile) = (report.profile.id.incarnation, report.profile.clone());
        self.directory.add(link, &profile);
        self.replicas.add(&profile);
        match self.workers.get_mut(&id) {
            Some(worker) => worker.reconnect(link, profile, report.memory, report.draining),
            None => drop(self.workers.insert(id, Worker::arrived(link, profile, report.memory, report.draining))),
        }
    }

    /// Closes a worker's link. It keeps its seat, if it has one.
    pub fn disconnect(&mut self, id: Incarnation, actions: &mut Actions) {
        let Some(worker) = self.workers.get_mut(&id) else { return };
        let Some(link) = worker.link() else { return };
        self.directory.remove(link, worker.profile());
        if worker.is_seated() {
            worker.disconnect();
        } else {
            self.forget(id);
        }
        actions.push(Action::Close(link));
        self.changes.push_back((id, Change::Disconnected));
    }

    fn forget(&mut self, id: Incarnation) {
        self.workers.remove(&id).into_iter().for_each(|worker| self.replicas.remove(worker.profile()));
    }

    /// Sends a worker without a seat away for good.
    pub fn dismiss(&mut self, id: Incarnation, dismissal: Dismissal, actions: &mut Actions) {
        if let (Dismissal::Refused(reason), true) = (&dismissal, self.is_connected(id)) {
            actions.note(Note::Refused(reason.clone()));
        }
        self.tell(id, ToWorker::Dismiss(dismissal), actions);
        self.disconnect(id, actions);
    }

    /// Tells a worker that has arrived, or has been dropped, that it is not in the view.
    pub fn make_candidate(&mut self, id: Incarnation, actions: &mut Actions) {
        self.update(id, Worker::make_candidate);
        self.tell(id, ToWorker::Candidate, actions);
        self.changes.push_back((id, Change::BecameCandidate));
    }

    /// A gate has checked this candidate's request for a plan.
    pub fn make_spare(&mut self, id: Incarnation) {
        self.update(id, |worker| worker.set_spare(true));
    }

    /// A spare has made a new request for a plan, which no gate has checked.
    pub fn recall_spare(&mut self, id: Incarnation) {
        self.update(id, |worker| worker.set_spare(false));
    }

    /// Gives a worker a seat, because a write that adds it is starting or has landed.
    pub fn admit(&mut self, profile: &Arc<Profile>) {
        let worker = self.workers.entry(profile.id.incarnation);
        worker.and_modify(Worker::admit).or_insert_with(|| Worker::missing(profile.clone()));
        self.replicas.add(profile);
        self.seats += 1;
    }

    /// Takes a worker's seat, because a write that removes it has landed, or one that adds it is no longer waited for.
    pub fn unseat(&mut self, id: Incarnation) {
        if self.is_connected(id) {
            self.update(id, Worker::unseat);
        } else {
            self.forget(id);
        }
        self.leavers.remove(&id);
        self.seats -= 1;
    }

    /// Takes up a view that has been stored. Those that it removes lose their seats and hear their farewells.
    pub fn enter_view(&mut self, view: Arc<View>, change: &ViewChange, actions: &mut Actions) {
        self.view = view;
        for &id in &change.removed {
            let farewell = self.workers[&id].departure().and_then(|departure| departure.farewell.clone());
            self.unseat(id);
            farewell.into_iter().for_each(|farewell| self.dismiss(id, farewell, actions));
        }
    }

    /// Makes members of the connected workers in the stored view that are not yet, and returns them in rank order.
    pub fn confirm_members(&mut self) -> Vec<Incarnation> {
        let mut confirmed = Vec::new();
        for member in &self.view.members {
            let worker = self.workers.get_mut(&member.incarnation()).expect("every member has a record");
            if worker.is_connected() && !worker.is_active() && !worker.is_leaving() {
                worker.confirm(member.since);
                confirmed.push(member.incarnation());
            }
        }
        confirmed
    }

    /// Has a member's replica removed by the next write. It may come back as a joiner.
    pub fn expel(&mut self, id: Incarnation, cause: Cause, reason: &str) {
        self.leave_together(id, Departure { cause, reason: reason.into(), farewell: None });
    }

    /// As [`Roster::expel`], and the other members are to hear of it before the write.
    pub fn lose(&mut self, id: Incarnation, cause: Cause, reason: &str) {
        let lost = self.leave_together(id, Departure { cause, reason: reason.into(), farewell: None });
        self.unannounced.extend(lost);
    }

    /// Has a member's replica removed by the next write, and dismissed after it.
    pub fn release(&mut self, id: Incarnation, cause: Cause, reason: &str, farewell: Dismissal) {
        self.leave_together(id, Departure { cause, reason: reason.into(), farewell: Some(farewell) });
        self.write_off(id);
    }

    /// Has a member that has finished its program removed, while the rest of its replica finishes too.
    pub fn release_finished(&mut self, id: Incarnation) {
        let farewell = Some(Dismissal::Finished);
        self.begin_leaving(id, Departure { cause: Cause::Finish, reason: "finished".into(), farewell });
        self.update(id, Worker::write_off);
    }

    /// Releases every active member, because the job cannot go on.
    pub fn release_all(&mut self, reason: &str, farewell: &Dismissal) {
        self.active_ids().into_iter().for_each(|id| self.release(id, Cause::Refusal, reason, farewell.clone()));
    }

    /// Returns the workers of the replica of `id` that were not leaving before. One that is leaving takes nobody along.
    fn leave_together(&mut self, id: Incarnation, departure: Departure) -> Vec<Incarnation> {
        if !self.begin_leaving(id, departure.clone()) {
            return Vec::new();
        }
        let along = Departure { reason: format!("left with {}", self.name(id)), ..departure };
        let mut leaving = Vec::from_iter(self.replica_of(id));
        leaving.retain(|&other| other == id || self.begin_leaving(other, along.clone()));
        leaving
    }

    /// False if the worker has no seat, or is leaving already.
    fn begin_leaving(&mut self, id: Incarnation, departure: Departure) -> bool {
        let is_new = self.is_seated(id) && self.leavers.insert(id);
        if is_new {
            self.update(id, |worker| worker.begin_leaving(departure));
            self.changes.push_back((id, Change::BeganLeaving));
        }
        is_new
    }

    /// Lets exactly these members stay, even those that had been lost, and has the next write remove all others.
    pub fn keep_only(&mut self, kept: &BTreeSet<Incarnation>) {
        let mut seated = Vec::from_iter(self.seated().map(Worker::id));
        // So that a replica is said to leave because of the worker that did not answer.
        seated.sort_by_key(|&id| self.is_connected(id));
        for id in seated {
            let worker = &self.workers[&id];
            if kept.contains(&id) {
                self.leavers.remove(&id);
                self.update(id, Worker::stop_leaving);
            } else if worker.is_written_off() {
                self.expel(id, Cause::Recovery, "died");
            } else if worker.is_connected() {
                self.expel(id, Cause::Recovery, "did not hold the state yet");
            } else {
                self.expel(id, Cause::Recovery, "did not answer");
            }
        }
    }

    /// A member is certain not to take up its seat again, so no recovery waits for its replica or counts on it.
    pub fn write_off(&mut self, id: Incarnation) {
        if self.get(id).is_some_and(|worker| worker.is_seated() && !worker.is_written_off()) {
            let seated = Vec::from_iter(self.replica_of(id).filter(|&other| self.is_seated(other)));
            seated.into_iter().for_each(|other| self.update(other, Worker::write_off));
        }
    }

    /// Drains a worker and the rest of its replica, and returns them. The others are told, so that a later leader learns
    /// of it from any of them.
    pub fn drain(&mut self, id: Incarnation, actions: &mut Actions) -> Vec<Incarnation> {
        let replica = Vec::from_iter(self.replica_of(id).filter(|&other| self.is_connected(other)));
        for &other in &replica {
            if other != id && !self.workers[&other].is_draining() {
                self.tell(other, ToWorker::Drain, actions);
            }
            self.update(other, Worker::drain);
        }
        replica
    }

    pub fn set_groups(&mut self, id: Incarnation, groups: Vec<String>) {
        let sound = groups.into_iter().filter(|name| check_name("", name).is_ok());
        self.update(id, |worker| worker.set_groups(sound.take(MAX_SHOWN_GROUPS).collect()));
    }

    /// A worker that was started for the job has ended for good, so the start does not wait for it.
    pub fn stop_expecting(&mut self, name: String) {
        self.ended.insert(name);
    }

    /// Tells the members of the losses that they have not heard of.
    pub fn announce_losses(&mut self, actions: &mut Actions) {
        if !self.unannounced.is_empty() {
            let lost = ToWorker::Lost(Arc::new(std::mem::take(&mut self.unannounced)));
            self.tell_active(&lost, actions);
        }
    }

    /// Begins a run, and returns its founders in rank order.
    pub fn begin_run(&mut self) -> Vec<Arc<Profile>> {
        self.newcomers = Newcomers::default();
        let mut founders = Vec::from_iter(self.in_whole_replicas().map(|id| self.workers[&id].profile().clone()));
        let size = founders.first().map_or(1, |first| first.replica_size());
        founders.retain(|founder| founder.replica_size() == size);
        founders.truncate((self.policy.max / size).max(1) as usize * size as usize);
        founders
    }

    pub fn begin_step(&mut self, step: Step) {
        self.newcomers.expire(step);
    }

    /// `view` has admitted joiners after `step`.
    pub fn add_newcomers(&mut self, view: ViewId, step: Step) {
        self.newcomers.admit(view, step);
    }

    /// The oldest transition that the other parts have not been told of.
    pub fn next_change(&mut self) -> Option<(Incarnation, Change)> {
        self.changes.pop_front()
    }

    fn update(&mut self, id: Incarnation, transition: impl FnOnce(&mut Worker)) {
        if let Some(worker) = self.workers.get_mut(&id) {
            transition(worker);
        }
    }

    /// Panics if an invariant does not hold.
    pub fn check(&self) {
        let mut directory = Directory::default();
        for worker in self.workers.values() {
            worker.check();
            worker.link().into_iter().for_each(|link| directory.add(link, worker.profile()));
            assert_eq!(worker.is_leaving(), self.leavers.contains(&worker.id()), "{worker:?}");
        }
        assert_eq!(directory, self.directory, "the directory is not that of the connected workers");
        assert!(self.workers.keys().all(|&id| self.replica_of(id).all(|other| self.get(other).is_some())));
        assert_eq!(self.seats, self.seated().count(), "the seats are miscounted");
        assert!(self.leavers.iter().all(|&id| self.is_seated(id)), "a worker without a seat is leaving");
        assert!(self.members().all(Worker::is_seated), "a member of the stored view has no seat");
        let active = self.workers.values().filter(|worker| worker.is_active());
        assert_eq!(active.count(), self.active().count(), "a worker was told of a view that is not stored");
        assert!(self.changes.is_empty(), "the other parts have not been told of {:?}", self.changes);
    }
}
