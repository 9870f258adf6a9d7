//! Who holds the job's state, its checkpoints and its audits. Only this part answers "is the state safe?" and "who must
//! fetch it?", and it does so by asking the [`Placement`].

mod audits;
mod checkpoints;
mod founding;
mod handover;

use std::collections::BTreeSet;
use std::sync::Arc;
use std::time::Duration;

use audits::{Audits, TensorDigests};
use checkpoints::Checkpoints;
pub use checkpoints::FinalSave;
use founding::Founding;
pub use founding::Source;
use handover::Handover;
use reknit_protocol::placement::Placement;
use reknit_protocol::{
    Bookmark, Dismissal, Effort, Incarnation, Member, Memory, Plan, Position, Report, Step, Timeouts, ToWorker,
    Transfer, Trouble, View,
};

use super::actions::Actions;
use super::notes::Cause;
use super::roster::{Roster, Worker};
use super::time::Time;

/// What has become of the draining members at a gate.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Drained {
    /// None stays for the sake of the state.
    Done,
    /// The last holder stays, to hand the state to a worker that is not draining.
    HandingOver,
    /// This holder has been asked to write a checkpoint first, and then asks for the plan again.
    Saving(Incarnation),
}

#[derive(Debug)]
pub struct Custody {
    /// The workers with a seat that do not hold the state yet.
    joiners: BTreeSet<Incarnation>,
    /// The state as it lies on the other members of the stored view.
    placement: Placement,
    /// Whether this run may only begin from a checkpoint.
    must_restore: bool,
    /// Whether the last holders are leaving with a checkpoint of the last commit.
    is_suspending: bool,
    /// How long the gate waits for a member that was dropped in order to be healed.
    healing_patience: Duration,
    founding: Founding,
    checkpoints: Checkpoints,
    audits: Audits,
    handover: Handover,
}

fn placement(view: &View, joiners: &BTreeSet<Incarnation>) -> Placement {
    Placement::over(view.members.iter().map(Member::incarnation).filter(|id| !joiners.contains(id)))
}

impl Custody {
    pub fn new(view: &View, joiners: BTreeSet<Incarnation>, must_restore: bool, timeouts: Timeouts) -> Custody {
        Custody {
            placement: placement(view, &joiners),
            joiners,
            must_restore,
            is_suspending: false,
            healing_patience: timeouts.silence,
            founding: Founding::new(view.members.first().map_or("", Member::name), timeouts.step),
            checkpoints: Checkpoints::default(),
            audits: Audits::default(),
            handover: Handover::default(),
        }
    }

    pub fn set_handover_patience(&mut self, patience: Duration) {
        self.handover = Handover::new(patience);
    }

    // Who holds the state.

    pub fn joiners(&self) -> &BTreeSet<Incarnation> {
        &self.joiners
    }

    pub fn is_joiner(&self, id: Incarnation) -> bool {
        self.joiners.contains(&id)
    }

    /// The active members that hold state, in rank order.
    pub fn holders<'a>(&'a self, roster: &'a Roster) -> impl Iterator<Item = &'a Worker> {
        roster.active().filter(|member| !self.is_joiner(member.id()))
    }

    fn holder_ids(&self, roster: &Roster) -> Vec<Incarnation> {
        self.holders(roster).map(Worker::id).collect()
    }

    /// Whether all of the state is still held once those who are leaving have gone.
    pub fn is_safe(&self, roster: &Roster) -> bool {
        self.placement.covers(|id| roster.is_active(id))
    }

    /// Whether it is safe if `member` goes too.
    pub fn is_safe_without(&self, member: Incarnation, roster: &Roster) -> bool {
        self.placement.covers(|id| id != member && roster.is_active(id))
    }

    /// Whether it is safe if those who are draining go too.
    pub fn is_safe_after_drains(&self, roster: &Roster) -> bool {
        self.placement.covers(|id| roster.get(id).is_some_and(|worker| worker.is_active() && !worker.is_draining()))
    }

    /// Whether these members, which a recovery has found to be up to date, have all of the state between them.
    pub fn can_recover_from(&self, survivors: &BTreeSet<Incarnation>, roster: &Roster) -> bool {
        // Joiners count, because they may have fetched the state since the view was stored.
        Placement::over(roster.members().map(Worker::id)).covers(|id| survivors.contains(&id))
    }

    /// What `member` remembers of its seat, if it has reported to a recovery and holds state (rule 5).
    pub fn memory_of_holder(&self, member: &Member, roster: &Roster) -> Option<Memory> {
        let worker = roster.get(member.incarnation()).filter(|worker| !worker.is_written_off())?;
        let memory = Some(worker.memory()?).filter(|memory| memory.since == Some(member.since)).unwrap_or_default();
        let holds = memory.last_commit.is_some() || !self.is_joiner(worker.id());
        holds.then_some(memory)
    }

    /// Whether member `id` has the job's state, and not fresh weights of its own.
    pub fn has_job_state(&self, id: Incarnation, has_committed: bool) -> bool {
        !self.is_joiner(id) && (has_committed || !self.must_restore)
    }

    /// These workers have been given seats in a view that has holders (rule 7).
    pub fn add_joiners(&mut self, joiners: impl IntoIterator<Item = Incarnation>) {
        self.joiners.extend(joiners);
    }

    pub fn remove_joiner(&mut self, id: Incarnation) {
        self.joiners.remove(&id);
    }

    /// Every member that stays holds its state: an attempt has committed, or a recovery drops those that do not.
    pub fn promote_joiners(&mut self, roster: &Roster) {
        if !self.joiners.is_empty() {
            self.joiners.clear();
            self.placement = placement(roster.view(), &self.joiners);
        }
    }

    /// The roster has taken up a new view.
    pub fn enter_view(&mut self, roster: &Roster) {
        self.joiners.retain(|&id| roster.is_seated(id));
        self.placement = placement(roster.view(), &self.joiners);
    }

    /// Fills in what `plan` says about the state, and returns the members that fetch it while the others compute.
    /// `founding` is how the founders get their state, if this is the run's first step.
    pub fn plan(
        &mut self,
        plan: &mut Plan,
        members: &[Incarnation],
        founding: Option<Transfer>,
        now: Time,
    ) -> Arc<BTreeSet<Incarnation>> {
        let mut fetchers = BTreeSet::new();
        if founding.is_none() && !self.joiners.is_empty() {
            let moves = Placement::moves(&self.placement, &Placement::over(members.iter().copied()));
            fetchers.extend(moves.into_iter().flat_map(|one| one.fetchers));
        }
        let fetchers = Arc::new(fetchers);
        let joining = (!fetchers.is_empty()).then(|| Transfer::To(fetchers.clone()));
        plan.transfer = founding.or(joining).unwrap_or_default();
        plan.audit = self.audits.begin_attempt(now) && plan.last_commit.is_some();
        plan.checkpoint_writer =
            members.iter().copied().find(|&id| self.checkpoints.has_directory(id) && !self.is_joiner(id));
        self.checkpoints.begin_attempt();
        fetchers
    }

    // What workers say of their state.

    pub fn connect(&mut self, report: &Report, roster: &Roster) {
        self.checkpoints.connect(report.profile.id.incarnation, report.checkpoints);
        self.founding.connect(report.profile.id.incarnation, report.first_state, roster);
    }

    /// A worker has asked for a plan, and has named its newest checkpoint and the digest of its own state.
    pub fn enter(&mut self, id: Incarnation, saved: Option<Bookmark>, first_state: Option<u64>, roster: &Roster) {
        self.checkpoints.set_newest(id, saved);
        self.founding.enter(id, first_state, roster);
    }

    pub fn forget(&mut self, id: Incarnation) {
        self.checkpoints.forget(id);
        self.founding.forget(id);
    }

    // Founding.

    pub fn begin_run(&mut self, must_restore: bool, roster: &Roster) {
        (self.must_restore, self.audits) = (must_restore, Audits::default());
        self.handover.end();
        self.founding.begin_run(roster);
    }

    pub fn must_restore(&self) -> bool {
        self.must_restore
    }

    /// The newest checkpoint that a founder has. Once one has been seen, the run begins from a checkpoint or not at all.
    pub fn choose_checkpoint(&mut self, roster: &Roster) -> Option<Bookmark> {
        let best = self.checkpoints.best(roster.active().map(Worker::id)).map(|(bookmark, _)| bookmark.clone());
        self.must_restore |= best.is_some();
        best
    }

    /// The first founder that has the newest checkpoint.
    pub fn restorer(&self, roster: &Roster) -> Option<Incarnation> {
        self.checkpoints.best(roster.active().map(Worker::id)).map(|(_, id)| id)
    }

    /// The founder whose own state the others take, if there is no checkpoint.
    pub fn find_source(&mut self, roster: &Roster, actions: &mut Actions, now: Time) -> Source {
        self.founding.find_source(roster, actions, now)
    }

    /// The name of that founder while the others wait for it, and when they give up.
    pub fn awaited_source(&self) -> Option<(&str, Time)> {
        self.founding.awaited()
    }

    /// `id` runs another program than the job's, so its state is not the one to begin from.
    pub fn pass_over(&mut self, id: Incarnation, roster: &Roster) {
        self.founding.pass_over(id, roster);
    }

    // Checkpoints.

    pub fn has_checkpoint_directory(&self, id: Incarnation) -> bool {
        self.checkpoints.has_directory(id)
    }

    /// Whether any worker has a directory for checkpoints.
    pub fn is_durable(&self) -> bool {
        self.checkpoints.any_has_directory()
    }

    /// Whether any worker found checkpoints when it started.
    pub fn can_restore(&self) -> bool {
        self.checkpoints.any_started_with_checkpoint()
    }

    /// What is wrong with a worker's checkpoint directory.
    pub fn trouble(&self, id: Incarnation) -> Option<&Trouble> {
        self.checkpoints.trouble(id)
    }

    pub fn set_trouble(&mut self, id: Incarnation, trouble: Option<Trouble>, roster: &Roster, actions: &mut Actions) {
        if let Some(trouble) = self.checkpoints.set_trouble(id, trouble) {
            actions.warn(format!("{}: {}", roster.name(id), trouble.into_text()));
        }
    }

    /// Has a holder write a checkpoint, and the next one if that fails. `committed` is the position that follows the
    /// last commit, if there has been one.
    pub fn save_before_the_end(
        &mut self,
        committed: Option<Position>,
        roster: &Roster,
        actions: &mut Actions,
    ) -> FinalSave {
        let Some(position) = committed else { return FinalSave::Impossible };
        let save = self.checkpoints.next_final_save(&self.holder_ids(roster), position);
        if let FinalSave::Asked(id) = save {
            roster.tell(id, ToWorker::Save, actions);
        }
        save
    }

    // Draining.

    /// Lets draining members go, as far as the state allows. `unfinished` is the position that follows the last commit,
    /// if the job has state that it still needs.
    pub fn release_drained(
        &mut self,
        unfinished: Option<Position>,
        roster: &mut Roster,
        actions: &mut Actions,
        now: Time,
    ) -> Drained {
        let takes_the_state = !self.is_safe_after_drains(roster);
        let is_the_end = takes_the_state && unfinished.is_some();
        if !is_the_end {
            self.handover.end();
        }
        let may_wait = is_the_end && self.handover.wait(now);
        let has_successor = roster.connected().any(|worker| !worker.is_draining() && !worker.is_leaving());
        let stays = self.holders(roster).next().filter(|_| takes_the_state && (has_successor || may_wait));
        let stays = stays.map(Worker::id);
        if let Some(text) = stays.filter(|_| !has_successor).and_then(|id| self.handover.announce(roster.name(id))) {
            actions.warn(text);
        }
        // A successor may be slow to come, or may never get there, so the checkpoint is written either way.
        let mut is_saved = false;
        if is_the_end && (!may_wait || self.handover.is_save_due(now)) {
            match self.save_before_the_end(unfinished, roster, actions) {
                FinalSave::Asked(id) => return Drained::Saving(id),
                save => is_saved = save == FinalSave::Written,
            }
            self.handover.note_save(now);
        }
        self.is_suspending |= is_saved && stays.is_none();
        let farewell = match is_the_end && !is_saved && stays.is_none() {
            true => "drained with no worker left to take over and no checkpoint, so the job has lost its state",
            false => "drained",
        };
        let drained = roster.active().filter(|member| member.is_draining() && Some(member.id()) != stays);
        for id in drained.map(Worker::id).collect::<Vec<_>>() {
            roster.release(id, Cause::Drain, "was drained", Dismissal::Released(farewell.into()));
        }
        if stays.is_some() { Drained::HandingOver } else { Drained::Done }
    }

    /// The moments at which [`Custody::release_drained`] may decide otherwise without any event.
    pub fn handover_deadlines(&self) -> impl Iterator<Item = Time> {
        self.handover.deadlines()
    }

    /// Whether the last holders have been released with a checkpoint of the last commit. It is true once.
    pub fn take_suspension(&mut self) -> bool {
        std::mem::take(&mut self.is_suspending)
    }

    // Audits.

    pub fn count_yes(&mut self, id: Incarnation, effort: &Effort) {
        effort.audit.into_iter().for_each(|digest| self.audits.add_digest(id, digest));
    }

    /// Whether the holders began this attempt at `step` with the same state, as far as their votes tell. Those that
    /// did not are dropped.
    pub fn passes_audit(&mut self, step: Step, roster: &mut Roster, actions: &mut Actions, now: Time) -> bool {
        !self.audits.has_digests() || self.audits.compare(&self.holder_ids(roster), step, roster, actions, now)
    }

    pub fn add_tensor_digests(&mut self, id: Incarnation, own: TensorDigests, roster: &Roster, actions: &mut Actions) {
        self.audits.add_tensor_digests(id, own, roster, actions);
    }

    /// The workers that were last dropped in order to be healed, and until when the gate waits for them.
    pub fn healing(&self) -> Option<(&BTreeSet<Incarnation>, Time)> {
        self.audits.healing().map(|(dropped, since)| (dropped, since + self.healing_patience))
    }

    /// Panics if an invariant does not hold.
    pub fn check(&self, roster: &Roster) {
        assert!(self.joiners.iter().all(|&id| roster.is_seated(id)), "a joiner has no seat");
        assert_eq!(self.placement, placement(roster.view(), &self.joiners), "the placement is out of date");
        let is_held = self.placement.covers(|_| true);
        assert!(is_held || roster.view().members.is_empty(), "the stored view has members, and lacks the state");
        assert!(self.founding.known().eq(roster.connected().map(Worker::id)), "first states are out of date");
        assert!(self.checkpoints.known().all(|id| roster.is_connected(id)), "checkpoints are out of date");
    }
}
