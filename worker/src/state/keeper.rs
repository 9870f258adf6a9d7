//! A worker's means of keeping the state safe: transfers, audits and checkpoints. Its callers say when.

use std::sync::Arc;
use std::time::{Duration, Instant};

use parking_lot::Mutex;
use reknit_protocol::{Bookmark, Entry, LoopSettings, Plan, Position, Transfer, Trouble};

use super::audits::Audits;
use super::checkpoint::{Checkpoints, Origin, Resume, Snapshot};
use super::digests::Digests;
use super::tensors::{State, Tensors, copy};
use super::transfer::{Mover, Sending};
use crate::error::Result;
use crate::group::Groups;
use crate::host::Host;
use crate::runtime::Runtime;

pub(crate) struct Keeper {
    runtime: Arc<Runtime>,
    mover: Mover,
    audits: Mutex<Audits>,
    checkpoints: Option<Checkpoints>,
}

impl Keeper {
    pub fn new(groups: Arc<Groups>, checkpoints: Option<Checkpoints>) -> Keeper {
        Keeper { runtime: groups.runtime().clone(), mover: Mover::new(groups), audits: Mutex::default(), checkpoints }
    }

    /// This worker's checkpoint directory, if it has one.
    pub fn checkpoints(&self) -> Option<&Checkpoints> {
        self.checkpoints.as_ref()
    }

    /// Does this worker's part in the transfer that `plan` asks for.
    pub fn transfer(&self, plan: &Plan, state: &mut dyn State) -> Result<Sending> {
        if let Some(checkpoints) = &self.checkpoints {
            let (run, follows_loss) = self.runtime.with(|core| (core.run(), core.follows_loss()));
            checkpoints.claim(run, follows_loss);
        }
        self.mover.carry_out(&plan.transfer, state)
    }

    /// A digest of the state for the coordinator to compare, and what it has cost.
    pub fn audit(&self, state: &dyn State) -> Result<(u64, Duration)> {
        let (start, digests) = (Instant::now(), Digests::of(state)?);
        let (digest, cost) = (digests.whole(), start.elapsed());
        self.runtime.news().set_last_audit(digests.items());
        self.audits.lock().note_done(cost);
        Ok((digest, cost))
    }

    pub(super) fn owe_audit(&self) {
        self.audits.lock().owe();
    }

    /// Whether the members have been seen to differ since the last audit.
    pub fn owes_audit(&self) -> bool {
        self.audits.lock().is_owed()
    }

    /// Whether an audit now would cost little, beside the time since the last one.
    pub fn is_audit_cheap(&self) -> bool {
        self.audits.lock().is_cheap()
    }

    /// The checkpoint that this founder would resume from.
    pub fn find_checkpoint(&self, entry: &Entry) -> Result<Option<Bookmark>> {
        let Some(checkpoints) = &self.checkpoints else { return Ok(None) };
        let (run, follows_loss) = self.runtime.with(|core| (core.run(), core.follows_loss()));
        let _waiting = self.runtime.wait_for_one(Some("looks for a checkpoint"));
        checkpoints.find(run, follows_loss, entry.position.loop_number, entry.settings.clone())
    }

    /// Reads the checkpoint that `plan` restores and gives it to `load`, if this is the worker that is to do so.
    pub fn restore(
        &self,
        plan: &Plan,
        settings: &Arc<LoopSettings>,
        load: impl FnOnce(Tensors) -> Result<()>,
    ) -> Result<()> {
        let is_source = plan.transfer == Transfer::Restore(self.runtime.own());
        let Some(checkpoints) = self.checkpoints().filter(|_| is_source) else { return Ok(()) };
        let _waiting = self.runtime.wait_for_one(Some("reads a checkpoint"));
        load(checkpoints.restore(plan.position, settings.clone())?)
    }

    pub fn snapshot(&self, origin: Origin, state: &dyn State) -> Result<Snapshot> {
        let origin = Origin { job: self.runtime.config().job.clone(), ..origin };
        Ok(Snapshot { run: self.runtime.with(|core| core.run()), origin, tensors: copy(state)? })
    }

    /// Writes a checkpoint before the round `at`, and says whether that has succeeded. If not, the coordinator asks the
    /// next holder.
    pub fn save_on_request(&self, at: Position, origin: Origin, state: &dyn State) -> Result<bool> {
        let Some(checkpoints) = &self.checkpoints else { return Ok(false) };
        let (name, _waiting) = (self.runtime.name(), self.runtime.wait_for_one(Some("writes a checkpoint")));
        let outcome = checkpoints.write(self.snapshot(origin, state)?);
        match &outcome {
            Ok(()) => tracing::info!("{name}: wrote a checkpoint at {at}"),
            Err(Trouble::Hung(text)) => tracing::error!("{name}: {text}, so it has not been written to"),
            Err(Trouble::Error(_)) => {}
        }
        Ok(outcome.is_ok())
    }

    /// Saves and ends a holder that has lost its coordinators. It does nothing on any other worker.
    pub fn save_as_orphan(&self, origin: Origin, state: &dyn State) {
        let Some(checkpoints) = self.checkpoints.as_ref().filter(|_| self.runtime.with(|core| core.is_orphaned()))
        else {
            return;
        };
        let (name, position, resume) = (self.runtime.name(), origin.position, origin.resume);
        let snapshot = self.snapshot(origin, state).map_err(|error| error.to_string());
        let saved = snapshot.and_then(|snapshot| checkpoints.write_as_orphan(snapshot).map_err(|why| why.into_text()));
        match &saved {
            Ok(()) if resume == Resume::Never => tracing::warn!(
                "{name}: wrote a checkpoint before giving up. Its update after the commit before {position} may not be \
                 finished, so only reknit.load reads it, and the job resumes from the one before"
            ),
            Ok(()) => tracing::warn!("{name}: wrote a checkpoint at {position} before giving up"),
            Err(why) => tracing::error!("{name}: gives up without a checkpoint: {why}"),
        }
        self.runtime.update(|core| core.end_after_last_save(saved.is_ok() && resume != Resume::Never));
    }
}
