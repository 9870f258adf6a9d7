//! Who holds the job's state, its checkpoints and its audits. Only this part answers "is the state safe?" and "who must
//! fetch it?", and it does so by asking the [`Placement`], and by counting the keepers of each piece of sharded state.

mod audits;
mod checkpoints;
mod drains;
mod founding;
mod handover;
mod piece_audit;
mod pieces;

use std::collections::BTreeSet;
use std::sync::Arc;
use std::time::Duration;

use audits::{Audits, TensorDigests};
use checkpoints::Checkpoints;
pub use checkpoints::FinalSave;
pub use drains::Drained;
use drains::{Drains, Stake};
use founding::Founding;
pub use founding::Source;
use piece_audit::PieceDigests;
use pieces::Pieces;
use reknit_protocol::placement::Placement;
use reknit_protocol::{
    Bookmark, Census, Effort, Incarnation, Keeping, Member, Plan, Position, Report, Step, Timeouts, Transfer, Trouble,
    View, WrittenPart,
};

use super::actions::Actions;
use super::roster::{Roster, Worker};
use super::time::Time;

#[derive(Debug)]
pub struct Custody {
    /// The workers with a seat that do not hold the state yet.
    joiners: BTreeSet<Incarnation>,
    /// The replicated state as it lies on the other members of the stored view.
    placement: Placement,
    pieces: Pieces,
    /// Whether this run may only begin from a checkpoint.
    must_restore: bool,
    /// How long the gate waits for a member that was dropped in order to be healed.
    healing_patience: Duration,
    founding: Founding,
    checkpoints: Checkpoints,
    audits: Audits,
    drains: Drains,
}

fn placement(view: &View, joiners: &BTreeSet<Incarnation>) -> Placement {
    Placement::over(view.members.iter().map(Member::incarnation).filter(|id| !joiners.contains(id)))
}

/// What `transfer` is for the member `id`, which takes the state from the worker of its own rank in the source's replica.
pub fn transfer_for(id: Incarnation, transfer: &Transfer, roster: &Roster) -> Transfer {
    let rank = || roster.get(id).map_or(0, |worker| worker.profile().replica_rank() as usize);
    let counterpart = |source| roster.replica_of(source).nth(rank()).unwrap_or(source);
    match *transfer {
        Transfer::Founding(source) => Transfer::Founding(counterpart(source)),
        Transfer::Restore(source) => Transfer::Restore(counterpart(source)),
        Transfer::None | Transfer::To(_) => transfer.clone(),
    }
}

impl Custody {
    pub fn new(view: &View, joiners: BTreeSet<Incarnation>, must_restore: bool, timeouts: Timeouts) -> Custody {
        Custody {
            placement: placement(view, &joiners),
            pieces: Pieces::default(),
            joiners,
            must_restore,
            healing_patience: timeouts.silence,
            founding: Founding::new(view.members.first().map_or("", Member::name), timeouts.step),
            checkpoints: Checkpoints::default(),
            audits: Audits::default(),
            drains: Drains::default(),
        }
    }

    pub fn set_handover_patience(&mut self, patience: Duration) {
        self.drains.set_patience(patience);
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

    /// Whether the replicated state is still held once those who are leaving have gone.
    pub fn is_safe(&self, roster: &Roster) -> bool {
        self.placement.covers(|id| roster.is_active(id))
    }

    /// Whether it is safe if the replica of `member` goes too.
    pub fn is_safe_without(&self, member: Incarnation, roster: &Roster) -> bool {
        self.placement.covers(|id| roster.is_active(id) && roster.replica_of(member).all(|other| other != id))
    }

    /// Whether it is safe if those who are draining go too.
    pub fn is_safe_after_drains(&self, roster: &Roster) -> bool {
        self.placement.covers(|id| roster.get(id).is_some_and(|worker| worker.is_active() && !worker.is_draining()))
    }

    /// Whether these members, which a recovery has found to be up to date, have the replicated state.
    pub fn can_recover_from(&self, survivors: &BTreeSet<Incarnation>, roster: &Roster) -> bool {
        // Joiners count, because they may have fetched the state since the view was stored.
        Placement::over(roster.members().map(Worker::id)).covers(|id| survivors.contains(&id))
    }

    /// The pieces of sharded state that the active members keep, if the job has any.
    pub fn census(&self, roster: &Roster) -> Option<Census> {
        self.census_among(|id| roster.is_active(id), |_| false)
    }

    /// Those of the workers that `count`. The ones for which `has_committed` is true have what they have offered.
    pub fn census_among(
        &self,
        counts: impl Fn(Incarnation) -> bool,
        has_committed: impl Fn(Incarnation) -> bool,
    ) -> Option<Census> {
        self.pieces.census(counts, has_committed)
    }

    /// Whether each piece has an active keeper, even `without` the replica of one member.
    pub fn has_all_pieces(&self, without: Option<Incarnation>, roster: &Roster) -> bool {
        let gone = Vec::from_iter(without.into_iter().flat_map(|id| roster.replica_of(id)));
        let census = self.census_among(|id| !gone.contains(&id) && roster.is_active(id), |_| false);
        census.is_none_or(|census| census.lost == 0)
    }

    /// Whether that still holds if the open attempt commits. It does not if pieces were to move to a lost member.
    pub fn has_all_pieces_after_commit(&self, roster: &Roster) -> bool {
        let census = || self.census_among(|id| roster.is_active(id), |_| true);
        !self.pieces.has_offers() || census().is_none_or(|census| census.lost == 0)
    }

    /// Pieces have been lost before `position`. If a restore would not help, this says why.
    pub fn note_lost_pieces(&mut self, position: Position, roster: &Roster) -> Option<String> {
        let is_by_audit = self.audits.healing().is_some_and(|(dropped, _)| !dropped.is_disjoint(roster.leavers()));
        self.pieces.note_loss(position, is_by_audit)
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

    /// Every member that stays holds its state: an attempt has committed, or a recovery drops those that do not. Those
    /// for which `has_committed` is true keep the pieces that they have offered.
    pub fn promote(&mut self, roster: &Roster, has_committed: impl Fn(Incarnation) -> bool) {
        self.pieces.commit(has_committed);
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
        roster: &Roster,
        now: Time,
    ) -> Arc<BTreeSet<Incarnation>> {
        let mut fetchers = BTreeSet::new();
        if founding.is_none() && !self.joiners.is_empty() {
            let moves = Placement::moves(&self.placement, &Placement::over(members.iter().copied()));
            fetchers.extend(moves.into_iter().flat_map(|one| one.fetchers));
        }
        let is_source = |&&id: &&Incarnation| !fetchers.contains(&id) && roster.stands_for_replica(id);
        if !fetchers.is_empty() && members.iter().filter(is_source).count() == 1 {
            self.audits.note_single_source(now);
        }
        let fetchers = Arc::new(fetchers);
        let joining = (!fetchers.is_empty()).then(|| Transfer::To(fetchers.clone()));
        plan.transfer = founding.or(joining).unwrap_or_default();
        plan.audit = self.audits.begin_attempt(now) && plan.last_commit.is_some();
        plan.leaving = Arc::new(self.drains.take_leaving());
        if self.is_durable() {
            self.plan_checkpoint(plan, members, roster);
        }
        self.checkpoints.begin_attempt();
        self.pieces.begin_attempt();
        fetchers
    }

    fn plan_checkpoint(&self, plan: &mut Plan, members: &[Incarnation], roster: &Roster) {
        let mut writers = self.checkpoints.writers(members.iter().copied().filter(|&id| !self.is_joiner(id)), roster);
        if writers.iter().any(|&id| self.checkpoints.has_failed_lately(id)) {
            let is_able = |id| !self.checkpoints.has_failed_lately(id);
            let able: BTreeSet<_> = writers.iter().copied().filter(|&id| roster.is_whole(id, is_able)).collect();
            let can_do_it = self.census_among(|id| able.contains(&id), |_| false).is_none_or(|census| census.lost == 0);
            writers.retain(|id| able.contains(id) || able.is_empty() || !can_do_it);
        }
        plan.checkpoint_writer = writers.first().copied();
        plan.is_disk_behind = writers.iter().any(|&id| self.checkpoints.is_behind(id));
        let mut writers = writers.iter().peekable();
        plan.not_writing = Arc::new(members.iter().copied().filter(|id| writers.next_if_eq(&id).is_none()).collect());
    }

    // What workers say of their state.

    pub fn connect(&mut self, report: &Report, roster: &Roster) {
        self.pieces.connect(report);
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
        self.pieces.disconnect(id);
        self.end_membership(id);
    }

    pub fn end_membership(&mut self, id: Incarnation) {
        self.pieces.forget(id);
    }

    /// The pieces that member `id` has if the open attempt commits.
    pub fn offer(&mut self, id: Incarnation, keeping: Keeping) {
        self.pieces.offer(id, keeping);
    }

    // Founding.

    pub fn begin_run(&mut self, must_restore: bool, roster: &Roster) {
        (self.must_restore, self.audits) = (must_restore, Audits::default());
        self.drains.begin_run();
        self.pieces.begin_run();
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

    /// Member `id` has tried to write its part of the checkpoint that it was asked for.
    pub fn note_part(&mut self, id: Incarnation, part: WrittenPart) {
        self.checkpoints.note_part(id, part);
    }

    /// Has the holders write a checkpoint, and again without any that fail. `committed` is the position that follows the
    /// last commit, if there has been one.
    pub fn save_before_the_end(
        &mut self,
        committed: Option<Position>,
        roster: &Roster,
        actions: &mut Actions,
        now: Time,
    ) -> FinalSave {
        self.checkpoints.ask(&self.holder_ids(roster), committed, roster, actions, now)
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
        let (holders, takes_the_state) = (self.holder_ids(roster), !self.is_safe_after_drains(roster));
        let moves_pieces = unfinished.is_some() && self.has_draining_keeper(roster);
        let Custody { drains, checkpoints, pieces, .. } = self;
        let save = |roster: &Roster, actions: &mut Actions| checkpoints.ask(&holders, unfinished, roster, actions, now);
        if moves_pieces {
            let keeps_any = |&id: &Incarnation| roster.replica_of(id).any(|other| pieces.keeps_any(other));
            let keepers: BTreeSet<_> = holders.iter().copied().filter(keeps_any).collect();
            drains.release_keepers(|id| keepers.contains(&id), save, roster, actions, now)
        } else {
            let stake =
                Stake { takes_the_state, is_needed: unfinished.is_some(), first_holder: holders.first().copied() };
            drains.release_holders(stake, save, roster, actions, now)
        }
    }

    /// Whether a draining member still keeps pieces of sharded state.
    pub fn has_draining_keeper(&self, roster: &Roster) -> bool {
        self.pieces.known().any(|id| {
            roster.get(id).is_some_and(|one| one.is_draining() && one.is_active()) && self.pieces.keeps_any(id)
        })
    }

    /// Whether the next attempt moves pieces away from draining members.
    pub fn is_moving_pieces(&self) -> bool {
        self.drains.is_moving_pieces()
    }

    /// The moments at which [`Custody::release_drained`] may decide otherwise without any event.
    pub fn handover_deadlines(&self) -> impl Iterator<Item = Time> {
        self.drains.deadlines()
    }

    /// Whether the last holders have been released with a checkpoint of the last commit. It is true once.
    pub fn take_suspension(&mut self) -> bool {
        self.drains.take_suspension()
    }

    // Audits.

    pub fn count_yes(&mut self, id: Incarnation, effort: &Effort) {
        effort.audit.into_iter().for_each(|digest| self.audits.add_digest(id, digest));
        self.checkpoints.set_disk(id, effort.disk);
    }

    pub fn add_piece_digests(&mut self, id: Incarnation, digests: PieceDigests) {
        self.audits.add_piece_digests(id, digests);
    }

    /// Whether the holders began this attempt at `step` and `position` with the same state, as far as their votes tell. Those that
    /// did not are dropped.
    pub fn passes_audit(
        &mut self,
        (step, position): (Step, Position),
        roster: &mut Roster,
        actions: &mut Actions,
        now: Time,
    ) -> bool {
        if !self.audits.has_digests() {
            return true;
        }
        let passes = self.audits.compare(&self.holder_ids(roster), step, roster, actions, now);
        passes.then(|| self.pieces.note_passed_audit(position)).is_some()
    }

    pub fn awaits_tensor_digests(&self, id: Incarnation) -> bool {
        self.audits.awaits_tensor_digests(id)
    }

    pub fn add_tensor_digests(&mut self, id: Incarnation, own: TensorDigests, actions: &mut Actions) {
        self.audits.add_tensor_digests(id, own, actions);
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
        assert!(self.pieces.known().all(|id| roster.is_connected(id)), "pieces are out of date");
        assert!(self.checkpoints.known().all(|id| roster.is_connected(id)), "checkpoints are out of date");
    }
}
