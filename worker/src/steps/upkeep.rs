//! What a loop does to keep the state safe: digests for audits, and checkpoints.

use std::collections::BTreeMap;
use std::time::{Duration, Instant};

use reknit_protocol::{Bookmark, Entry, Plan, Position, Transfer, Trouble};

use super::audit::Digests;
use super::{State, Step, Steps};
use crate::Result;
use crate::checkpoint::{Origin, Resume, Snapshot, Tensors, copy};
use crate::station::Station;

/// A loop's last step is audited if that costs no more than this part of the time since the last audit.
const LAST_STEP_BUDGET: u32 = 20;

/// What a worker remembers of its upkeep from loop to loop.
#[derive(Default)]
pub(crate) struct Upkeep {
    /// Where the program would go on from a checkpoint made now.
    pub(super) mark: Origin,
    /// When the last audit ended, and what it cost.
    audit: Option<(Instant, Duration)>,
    pub digests: Digests,
    /// Whether a `save` has found that the members differ.
    pub(super) owes_audit: bool,
    /// The position and the digest of the last `save`, until the next step has begun.
    pub(super) last_save: Option<(Position, u64)>,
    /// The state's digest as the program broke off the last loop, if a binding has said so.
    pub(super) digest_at_break: Option<u64>,
    has_warned_of_late_change: bool,
    /// How often each call of `save` has been made since the last loop.
    pub(super) saves: BTreeMap<String, u64>,
    /// A restored state, until the program has come again to the `save` that it is from.
    pub(super) restored: Option<Tensors>,
}

impl Station {
    pub(super) fn snapshot(&self, origin: Origin, state: &dyn State) -> Result<Snapshot> {
        let origin = Origin { job: self.config.job.clone(), ..origin };
        Ok(Snapshot { run: self.with(|core| core.run()), origin, tensors: copy(state)? })
    }

    /// Saves and ends a holder that has lost its coordinators. It does nothing on any other worker.
    pub(super) fn save_as_orphan(&self, origin: Origin, state: &dyn State) {
        let Some(checkpoints) = self.checkpoints.as_ref().filter(|_| self.with(|core| core.is_orphaned())) else {
            return;
        };
        let (name, position, resume) = (&self.config.name, origin.position, origin.resume);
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
        self.update(|state| state.core.end_after_last_save(saved.is_ok() && resume != Resume::Never));
    }
}

impl Steps {
    /// Looks for the checkpoint that this founder would resume from.
    pub(super) fn survey(&self, Entry { position, settings }: Entry) -> Result<()> {
        let station = &self.shared.station;
        let Some(checkpoints) = &station.checkpoints else { return Ok(()) };
        let (run, is_heir) = station.with(|core| (core.run(), core.is_heir()));
        let _waiting = station.attend(Some("looks for a checkpoint"));
        let saved = checkpoints.survey(run, is_heir, position.loop_number, settings)?;
        station.with(|core| core.set_saved(saved));
        Ok(())
    }

    /// The coordinator asks the next holder if this fails.
    pub(super) fn save_on_request(&self, state: &dyn State) -> Result<()> {
        let (station, mark) = (&self.shared.station, self.mark(self.index()));
        let Some(checkpoints) = &station.checkpoints else { return Ok(()) };
        let (name, _waiting) = (&station.config.name, station.attend(Some("writes a checkpoint")));
        let saved = Bookmark { position: Position { index: self.index(), ..mark.position }, trail: None };
        let outcome = checkpoints.write(station.snapshot(mark, state)?);
        match &outcome {
            Ok(()) => tracing::info!("{name}: wrote a checkpoint at {}", saved.position),
            Err(Trouble::Hung(text)) => tracing::error!("{name}: {text}, so it has not been written to"),
            Err(Trouble::Error(_)) => {}
        }
        station.with(|core| core.set_saved(outcome.ok().map(|()| saved)));
        Ok(())
    }

    /// The program leaves the loop after a commit and its update. This saves if it has lost its coordinators.
    #[doc(hidden)]
    pub fn break_off(&self, state: &dyn State) {
        let digest = (self.durable == Some(true)).then(|| Digests::of(state).ok()).flatten();
        self.shared.station.upkeep.lock().digest_at_break = digest.map(|digests| digests.whole());
        self.shared.station.save_as_orphan(self.mark(Position::END), state);
    }

    /// Takes a digest and a snapshot of the state as an attempt begins, if they are due.
    pub(super) fn keep_up(&self, plan: &Plan, step: &mut Step, state: &dyn State) -> Result<()> {
        let (station, index) = (&self.shared.station, step.index());
        let checkpoints = station.checkpoints.as_ref();
        let is_periodic = |every| !self.is_map() && index > self.first_index && index % every == 0;
        let is_due = checkpoints.is_some_and(|one| is_periodic(one.every)) || self.supersedes_save(index, state)?;
        let is_last = index + 1 == self.shared.schedule.steps;
        let is_cheap = || station.upkeep.lock().audit.is_none_or(|(end, cost)| end.elapsed() > cost * LAST_STEP_BUDGET);
        let is_comparable = match &plan.transfer {
            Transfer::None => self.shared.world.size() > 1,
            // Audits are put off while a joiner is sent the state, unless a checkpoint needs one.
            Transfer::To(joiners) => {
                is_due && !joiners.contains(&station.own) && self.shared.world.size() > joiners.len() + 1
            }
            _ => false,
        };
        // A newcomer has missed the results of earlier maps, and the code between loops may have needed them.
        let is_owed = station.upkeep.lock().owes_audit || index == 0 && plan.newcomers_since.is_some();
        if (plan.audit || is_due || is_owed || is_last && is_cheap()) && is_comparable {
            let (start, digests) = (Instant::now(), Digests::of(state)?);
            step.effort.audit = Some((digests.whole(), start.elapsed()));
            let mut upkeep = station.upkeep.lock();
            (upkeep.audit, upkeep.digests, upkeep.owes_audit) =
                (Some((Instant::now(), start.elapsed())), digests, false);
        }
        if is_due && plan.scribe == Some(station.own) {
            step.snapshot = Some(station.snapshot(self.mark(index), state)?);
        }
        Ok(())
    }

    /// Whether the program has done something since its last `save` that a job which resumed from there would not.
    fn supersedes_save(&self, index: u64, state: &dyn State) -> Result<bool> {
        let station = &self.shared.station;
        let Some((position, digest)) = station.upkeep.lock().last_save else { return Ok(false) };
        if position != self.mark(index).position {
            return Ok(true);
        }
        let has_changed = !self.is_map() && Digests::of(state)?.whole() != digest;
        if has_changed && !std::mem::replace(&mut station.upkeep.lock().has_warned_of_late_change, true) {
            tracing::warn!(
                "{}: the program has changed the state after save() and before {position}, so the checkpoint is \
                 written again. A crash in between would lose that change; call save() last in a step",
                station.config.name
            );
        }
        Ok(has_changed)
    }

    /// Where a checkpoint that is made before the step `index` resumes. A map's results are not in it, so it starts over.
    pub(super) fn mark(&self, index: u64) -> Origin {
        let is_doubtful = self.is_map() && !self.is_entry_point;
        Origin {
            position: Position { loop_number: self.shared.loop_number, index: if self.is_map() { 0 } else { index } },
            settings: self.settings.clone().unwrap_or_default().0,
            trail: Some(self.trail.clone()),
            resume: if is_doubtful { Resume::IfAlone } else { Resume::Always },
            ..Origin::default()
        }
    }

    /// Saves if this worker has lost its coordinators, and the program will not come to its next step. `is_whole` says
    /// that it has not been given a commit since the last step began.
    #[doc(hidden)]
    pub fn rescue(&self, state: &dyn State, is_whole: bool) {
        let mark = self.mark(self.index());
        let resume = if is_whole { mark.resume } else { Resume::Never };
        if self.shared.station.with(|core| is_whole || core.end().is_some()) {
            self.shared.station.save_as_orphan(Origin { resume, ..mark }, state);
        }
    }
}
