//! An attempt that the program has been given, with the work on the state that ends with it.

use std::ops::Range;
use std::sync::Arc;
use std::time::Duration;

use reknit_protocol::{Ballot, Plan, Position, Scope, Share};

use super::job_loops::Loops;
use crate::error::{Error, Result};
use crate::group::Group;
use crate::host::Host;
use crate::round::Attempt;
use crate::runtime::{Runtime, Siblings};
use crate::state::{Moving, Origin, Sending, StagedPart};

/// What the opening of an attempt leaves to be finished.
#[derive(Default)]
pub(super) struct Pending {
    /// How many launches the GPU had made before the attempt.
    launches: u64,
    sending: Sending,
    moving: Option<Moving>,
    /// A part of a checkpoint, which counts once the attempt has shown that all members had that state.
    snapshot: Option<StagedPart>,
}

impl Pending {
    pub fn new(loops: &Loops) -> Pending {
        Pending { launches: loops.runtime().launches(), ..Pending::default() }
    }

    pub fn set_sending(&mut self, sending: Sending) {
        self.sending = sending;
    }

    pub fn moving(&mut self) -> &mut Option<Moving> {
        &mut self.moving
    }

    pub fn set_snapshot(&mut self, snapshot: Option<StagedPart>) {
        self.snapshot = snapshot;
    }

    /// The attempt has committed.
    pub fn apply(&mut self) -> Result<()> {
        self.snapshot.take().into_iter().for_each(StagedPart::commit);
        self.moving.take().map_or(Ok(()), Moving::apply)
    }

    /// In a replica, waits until none of Reknit's collectives is left on the GPU. The program launches its own next, and
    /// two communicators that run at once can each hold up the other for good.
    pub fn clear_gpu(&mut self, loops: &Loops) -> Result<()> {
        let runtime = loops.runtime();
        if runtime.gpu().is_none() || runtime.config().replica_size() == 1 {
            return Ok(());
        }
        let sent = self.sending.wait().and_then(|()| self.moving.as_mut().map_or(Ok(()), Moving::wait));
        runtime.join_lanes();
        sent.and(runtime.wait_for_gpu(self.launches))
    }

    /// Waits for all of the attempt's work, and makes its last call with `exchange`.
    pub fn finish<T>(&mut self, loops: &Loops, exchange: impl FnOnce(&Group) -> Result<T>) -> Result<T> {
        let runtime = loops.runtime();
        self.sending.wait()?;
        self.moving.as_mut().map_or(Ok(()), Moving::wait)?;
        // A member comes to the exchange only once its kernels have ended well, so the exchange confirms them all.
        if runtime.gpu().is_some() {
            runtime.join_lanes();
            runtime.wait_for_gpu(self.launches)?;
        }
        let result = exchange(loops.world())?;
        runtime.join_lanes();
        unless_mismatched(loops, result)
    }
}

fn unless_mismatched<T>(loops: &Loops, value: T) -> Result<T> {
    loops.groups().unreported_mismatch().map_or(Ok(value), |text| Err(Error::Mismatch(text)))
}

/// Dropping it is a vote against the attempt.
pub(crate) struct OpenRound {
    attempt: Attempt<Arc<Runtime>>,
    loops: Loops,
    pending: Pending,
    /// Where the program would resume after the commit.
    mark: Origin,
    /// Whether all replicas have equal shares whatever the plan says, and may call collectives in their parts.
    is_in_lockstep: bool,
    has_committed: bool,
}

impl OpenRound {
    pub(super) fn new(attempt: Attempt<Arc<Runtime>>, loops: Loops, pending: Pending, mark: Origin) -> OpenRound {
        OpenRound { attempt, loops, pending, mark, is_in_lockstep: false, has_committed: false }
    }

    pub fn plan(&self) -> &Plan {
        self.attempt.plan()
    }

    pub fn position(&self) -> Position {
        self.attempt.position()
    }

    pub fn is_doomed(&self) -> bool {
        self.attempt.is_doomed()
    }

    pub(super) fn is_audited(&self) -> bool {
        self.attempt.is_audited()
    }

    pub(super) fn set_audit(&mut self, audit: (u64, Duration)) {
        self.attempt.set_audit(Some(audit));
    }

    pub fn loops(&self) -> &Loops {
        &self.loops
    }

    /// Whether the attempt is alive as far as any rank of this replica knows. All of them get the same answer, and after
    /// a yes the program may make collectives of its own among them.
    pub fn goes_on(&mut self) -> bool {
        let runtime = self.loops.runtime();
        if runtime.config().replica_size() == 1 {
            return !self.is_doomed();
        }
        let is_clear = !self.is_doomed() && self.pending.clear_gpu(&self.loops).is_ok();
        // An error has ended this worker's part in the job, and the commit reports it.
        let goes_on = Siblings(runtime).agree(is_clear).unwrap_or(false);
        if !goes_on && !self.is_doomed() {
            runtime.update(|core| core.vote(Ballot::No));
        }
        goes_on
    }

    /// From now on all replicas get equally many parts.
    pub fn keep_in_lockstep(&mut self) {
        self.is_in_lockstep = true;
    }

    /// That of this worker's replica.
    pub fn share(&self) -> Share {
        if !self.is_in_lockstep {
            return self.plan().share;
        }
        let own = self.loops.runtime().with(|core| {
            let view = core.base()?;
            let (rank, size) = (view.rank_of(core.own())?, view.replica_size());
            let (start, total) = ((rank / size) as u32, (view.members.len() / size) as u32);
            Some(Share { start, end: start + 1, total })
        });
        own.unwrap_or_default()
    }

    /// That by which its replica owns lanes. It leaves speeds out, since a lane that moves may have to be read again.
    pub fn reading_share(&self) -> Share {
        self.plan().even_share.filter(|_| !self.is_in_lockstep).unwrap_or_else(|| self.share())
    }

    /// Says which terms each replica has of the attempt's sums. `runs` is given its position and its share.
    pub fn plan_sums(&self, runs: impl Fn(usize, Share) -> Vec<Range<u64>>) {
        if !self.is_in_lockstep {
            let runtime = self.loops.runtime();
            let replicas = runtime.with(|core| core.base().map_or(0, |view| view.members.len() / view.replica_size()));
            let shares = self.plan().shares(replicas).enumerate();
            self.loops.groups().set_runs(shares.map(|(replica, share)| runs(replica, share)).collect());
        }
    }

    /// Says which part the program is in and how many there are, or that it is in none. Inside one, collectives are refused.
    pub fn enter_part(&self, part: Option<(u64, u64)>) {
        // In lockstep a part's samples change with the members, so its number says nothing of what kills them.
        if !self.is_in_lockstep {
            self.loops.groups().set_in_batches(part.is_some());
            self.attempt.report_part(part);
        }
    }

    /// [`enter_part`](Self::enter_part) for Reknit's own work, which calls no collective of the program's.
    pub fn report_part(&self, part: Option<(u64, u64)>) {
        self.attempt.report_part(part);
    }

    pub fn count_work(&mut self, batches: u64, samples: u64, compute: Duration) {
        self.attempt.count_work(batches, samples, compute);
    }

    /// Makes the attempt's last call with `exchange`, votes, and waits for the verdict. `None` means that the attempt was
    /// aborted on every member.
    pub fn commit_with<T>(mut self, exchange: impl FnOnce(&Group) -> Result<T>) -> Result<Option<T>> {
        self.loops.groups().set_in_batches(false);
        let result = self.pending.finish(&self.loops, exchange);
        self.decide(result)
    }

    /// [`commit_with`](Self::commit_with) for an attempt that has nothing to sum.
    pub fn commit(self) -> Result<Option<()>> {
        self.commit_with(Group::confirm_launches)
    }

    /// Votes no because of `error`, and waits for the verdict. It fails unless the error is only the attempt's abort.
    pub fn fail<T>(self, error: Error) -> Result<Option<T>> {
        self.loops.groups().set_in_batches(false);
        self.decide(Err(error))
    }

    /// Votes no. This gives the mismatch of a call that nobody has waited for.
    pub fn abort(mut self) -> Option<String> {
        self.loops.groups().set_in_batches(false);
        self.attempt.abort();
        self.loops.groups().unreported_mismatch()
    }

    fn decide<T>(mut self, result: Result<T>) -> Result<Option<T>> {
        let has_snapshot = self.pending.snapshot.is_some();
        self.attempt.set_disk(self.loops.keeper().checkpoints().map(|checkpoints| checkpoints.disk(has_snapshot)));
        let Some(result) = self.attempt.commit(result)? else { return unless_mismatched(&self.loops, None) };
        self.has_committed = true;
        self.loops.saves().commit_round(std::mem::take(&mut self.mark));
        self.pending.apply().map(|()| Some(result))
    }
}

impl Drop for OpenRound {
    fn drop(&mut self) {
        self.loops.groups().set_in_batches(false);
        if !self.has_committed {
            Siblings(self.loops.runtime()).leave(Scope { attempt: self.plan().attempt, after: false });
        }
    }
}
