//! This worker's role in the job, the latest view, and the last commit that it has had a part in.

use std::collections::BTreeSet;
use std::sync::Arc;

use reknit_protocol::{Attempt, Incarnation, Member, RunId, Seat, View, ViewChange, ViewId};

#[derive(Clone, Copy, Debug, Default, PartialEq)]
enum Role {
    /// No leader has given it a role yet.
    #[default]
    Unplaced,
    Candidate,
    Member {
        since: ViewId,
    },
}

/// What a leader's `Seated` has changed.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Seating {
    /// The worker had this seat already.
    Kept,
    /// The seat is its first role, so its program is still at the start.
    First,
    /// It has been a candidate or has had another seat, so its program may be anywhere.
    Later,
}

#[derive(Debug, Default)]
pub struct Membership {
    own: Incarnation,
    role: Role,
    /// The run that the view belongs to.
    run: RunId,
    /// The run whose progress this worker's program depends on.
    bound_to: Option<RunId>,
    view: Arc<View>,
    /// The members that are gone, out of those in the view that the program sees.
    lost: BTreeSet<Seat>,
    last_commit: Option<Attempt>,
    /// Whether the job had committed nothing when this worker took its seat, and it has seen no commit since.
    is_founder: bool,
    /// Whether the run follows one that has lost its state.
    follows_loss: bool,
    /// Whether an audit has found its state wrong, and it has not been dropped for that yet.
    has_diverged: bool,
}

impl Membership {
    pub fn new(own: Incarnation) -> Membership {
        Membership { own, ..Membership::default() }
    }

    pub fn check_invariants(&self) {
        assert!(!self.is_founder || self.since().is_some(), "a founder is not a member");
        assert!(!self.is_founder || self.last_commit.is_none(), "a founder has seen a commit");
        assert!(self.last_commit.is_none() || self.bound_to.is_some(), "a commit belongs to no run");
    }

    /// Rule 7: a worker that is not in the view forgets its commits.
    pub fn become_candidate(&mut self) {
        (self.role, self.last_commit, self.is_founder, self.has_diverged) = (Role::Candidate, None, false, false);
    }

    /// Takes this worker's seat in `view`. `None` if it has none there.
    pub fn take_seat(&mut self, run: RunId, view: &Arc<View>, job_has_committed: bool) -> Option<Seating> {
        let role = Role::Member { since: view.member(self.own)?.since };
        let seating = match self.role {
            Role::Unplaced => Seating::First,
            known if known == role && self.run == run => Seating::Kept,
            _ => Seating::Later,
        };
        if seating != Seating::Kept {
            (self.last_commit, self.is_founder) = (None, !job_has_committed);
        }
        (self.run, self.role, self.view) = (run, role, view.clone());
        Some(seating)
    }

    pub fn set_follows_loss(&mut self, follows_loss: bool) {
        self.follows_loss = follows_loss;
    }

    pub fn change_view(&mut self, change: &ViewChange) {
        self.mark_lost(|worker| change.removed.contains(worker));
        self.view = Arc::new(self.view.apply(change));
    }

    pub fn mark_lost(&mut self, is_lost: impl Fn(&Incarnation) -> bool) {
        self.lost.extend(self.view.members.iter().map(Member::seat).filter(|seat| is_lost(&seat.incarnation)));
    }

    /// Takes for lost exactly those of `known` that the latest view lacks.
    pub fn recount_lost(&mut self, known: &[Member]) {
        let seats: BTreeSet<_> = self.view.members.iter().map(Member::seat).collect();
        self.lost = known.iter().map(Member::seat).filter(|seat| !seats.contains(seat)).collect();
    }

    /// The program sees `view` from now on, so only losses from that view still matter.
    pub fn forget_lost_outside(&mut self, view: &View) {
        self.lost.retain(|&lost| view.member(lost.incarnation).is_some_and(|member| member.seat() == lost));
    }

    pub fn bind_to(&mut self, run: RunId) {
        self.bound_to = Some(run);
    }

    pub fn record_commit(&mut self, attempt: Attempt) {
        (self.last_commit, self.bound_to, self.is_founder) = (Some(attempt), Some(self.run), false);
    }

    pub fn mark_diverged(&mut self) {
        self.has_diverged = true;
    }

    pub fn own(&self) -> Incarnation {
        self.own
    }

    pub fn is_placed(&self) -> bool {
        self.role != Role::Unplaced
    }

    /// The view that has admitted this worker, if it is a member.
    pub fn since(&self) -> Option<ViewId> {
        if let Role::Member { since } = self.role { Some(since) } else { None }
    }

    pub fn run(&self) -> RunId {
        self.run
    }

    pub fn bound_to(&self) -> Option<RunId> {
        self.bound_to
    }

    /// The latest view that this worker has been told of, whether or not it is still a member.
    pub fn latest_view(&self) -> &Arc<View> {
        &self.view
    }

    pub fn last_commit(&self) -> Option<Attempt> {
        self.last_commit
    }

    pub fn is_founder(&self) -> bool {
        self.is_founder
    }

    pub fn follows_loss(&self) -> bool {
        self.follows_loss
    }

    pub fn has_diverged(&self) -> bool {
        self.has_diverged
    }

    pub fn has_lost_any(&self, members: &[Member]) -> bool {
        !self.lost.is_empty() && members.iter().any(|member| self.lost.contains(&member.seat()))
    }

    /// The members of the latest view that are not known to be lost; none if this worker is not one.
    pub fn live_seats(&self) -> BTreeSet<Seat> {
        let members = if self.since().is_some() { &self.view.members[..] } else { &[] };
        members.iter().map(Member::seat).filter(|seat| !self.lost.contains(seat)).collect()
    }
}
