//! One attempt at one round, from its plan to its verdict.

use std::ops::Deref;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering::Relaxed};
use std::time::Duration;

use reknit_protocol::{Ballot, Disk, Effort, Plan, Position};

use crate::core::Core;
use crate::error::{Error, Result};
use crate::host::Host;

/// How far a loop has come. It is shared with the loop's attempts, which the program owns.
#[derive(Default)]
pub(super) struct Cursor {
    index: AtomicU64,
    /// Whether an attempt was left without a vote, though nothing had aborted it.
    was_abandoned: AtomicBool,
}

impl Cursor {
    /// The index of the round that comes next.
    pub fn index(&self) -> u64 {
        self.index.load(Relaxed)
    }

    pub fn set_index(&self, index: u64) {
        self.index.store(index, Relaxed);
    }

    pub fn take_abandoned(&self) -> bool {
        self.was_abandoned.swap(false, Relaxed)
    }
}

/// An attempt that this worker has begun. Dropping it before the verdict is a vote against it.
pub struct Attempt<H: Deref<Target: Host>> {
    host: H,
    cursor: Arc<Cursor>,
    plan: Plan,
    position: Position,
    /// A digest of the loop's settings.
    settings: u64,
    effort: Effort,
    /// How many launches the GPU had made before this attempt.
    launches: u64,
    has_voted: bool,
}

impl<H: Deref<Target: Host>> Attempt<H> {
    /// `site` is a digest of where the program has called the loop from.
    pub(super) fn new(
        host: H,
        cursor: Arc<Cursor>,
        plan: Plan,
        position: Position,
        settings: u64,
        site: u64,
    ) -> Attempt<H> {
        let (effort, launches) = (Effort { site, ..Effort::default() }, host.launches());
        Attempt { host, cursor, plan, position, settings, effort, launches, has_voted: false }
    }

    pub fn plan(&self) -> &Plan {
        &self.plan
    }

    pub fn position(&self) -> Position {
        self.position
    }

    /// Whether this attempt is known to be lost.
    pub fn is_doomed(&self) -> bool {
        self.host.with(|core| core.is_doomed())
    }

    pub fn is_audited(&self) -> bool {
        self.effort.audit.is_some()
    }

    pub fn set_audit(&mut self, audit: Option<(u64, Duration)>) {
        self.effort.audit = audit;
    }

    /// Has the vote say how this worker's checkpoint directory stands.
    pub fn set_disk(&mut self, disk: Option<Disk>) {
        self.effort.disk = disk;
    }

    /// Adds to what the vote reports of this worker's work.
    pub fn count_work(&mut self, batches: u64, samples: u64, compute: Duration) {
        self.effort.batches += batches;
        self.effort.samples += samples;
        self.effort.compute += compute;
    }

    /// Says which part of the round's work the program is in and how many there are, or that it is in none. The
    /// coordinator is told only while it looks for a part that kills workers.
    pub fn report_part(&self, part: Option<(u64, u64)>) {
        if self.plan.watched {
            self.host.with(|core| core.report_micro_batch(part));
        }
    }

    /// Blocks until the GPU has done this attempt's collectives so far, and fails if one was broken off.
    pub fn wait_for_gpu(&self) -> Result<()> {
        self.host.wait_for_gpu(self.launches)
    }

    /// Votes yes if this worker holds the attempt's `result`, and waits for the verdict. `None` means that the attempt was
    /// aborted on every member.
    pub fn commit<T>(&mut self, result: Result<T>) -> Result<Option<T>> {
        let ballot = if result.is_ok() {
            self.effort.spent = self.host.lap();
            Ballot::Yes { position: self.position, settings: self.settings, effort: self.effort }
        } else {
            Ballot::No
        };
        let verdict = |core: &mut Core| Some(Ok((core.poll_verdict()?, core.take_deadlock())));
        let (committed, deadlock) =
            self.vote(ballot, |host, ballot| host.tell_and_ask(|core| core.vote(ballot), verdict))?;
        self.host.count_attempt(committed, &self.effort);
        match (result, deadlock) {
            (Ok(result), _) if committed => {
                self.cursor.set_index(self.position.index.saturating_add(1));
                Ok(Some(result))
            }
            (_, Some(text)) => Err(Error::Mismatch(text.to_string())),
            (Ok(_) | Err(Error::StepAborted), _) => Ok(None),
            (Err(error), _) => Err(error),
        }
    }

    /// Votes no, so that the round is tried again on every member.
    pub fn abort(&mut self) {
        self.vote(Ballot::No, |host, no| host.with(|core| core.vote(no)));
        self.host.with(|core| core.poll_verdict());
    }

    /// A yes waits for the calls in the background. A no is cast first, which breaks them off.
    fn vote<T>(&mut self, ballot: Ballot, cast: impl FnOnce(&H::Target, Ballot) -> T) -> T {
        if ballot == Ballot::No {
            self.host.update(|core| core.vote(Ballot::No));
        }
        self.host.join_lanes();
        self.has_voted = true;
        let outcome = cast(&self.host, ballot);
        // Kernels that are being broken off may still write their outputs, which the next attempt will use.
        let _ = self.wait_for_gpu();
        outcome
    }
}

impl<H: Deref<Target: Host>> Drop for Attempt<H> {
    fn drop(&mut self) {
        if !self.has_voted {
            self.cursor.was_abandoned.store(!self.is_doomed(), Relaxed);
            self.abort();
        }
    }
}
