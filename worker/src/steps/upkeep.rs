//! What a loop does to keep the state safe: digests for audits, and checkpoints.

use std::sync::Arc;
use std::time::{Duration, Instant};

use reknit_protocol::{LoopSettings, Plan, Position, Transfer};
use xxhash_rust::xxh3::Xxh3;

use super::{State, Step, Steps};
use crate::station::Station;
use crate::{Error, Group, Members, Result};

/// A loop's last step is audited if that costs no more than this part of the time since the last audit.
const LAST_STEP_BUDGET: u32 = 20;

/// What a worker remembers of its upkeep from loop to loop.
#[derive(Default)]
pub(crate) struct Upkeep {
    /// Where the program would go on from a checkpoint made now, and that loop's settings.
    pub mark: (Position, Arc<LoopSettings>),
    /// When the last audit ended, and what it cost.
    audit: Option<(Instant, Duration)>,
}

fn digest(state: &dyn State) -> Result<u64> {
    let mut hasher = Xxh3::new();
    for (name, tensor) in state.try_save()? {
        hasher.update(&crate::digest(&(name, tensor.descriptor())).to_le_bytes());
        hasher.update(tensor.to_host()?.contiguous()?.as_bytes().unwrap_or_default());
    }
    Ok(hasher.digest())
}

impl Steps {
    /// Takes a digest and a snapshot of the state as an attempt begins, if they are due.
    pub(super) fn keep_up(&self, plan: &Plan, step: &mut Step, state: &dyn State) -> Result<()> {
        let (station, index) = (&self.shared.station, step.index());
        let checkpoints = station.checkpoints.as_ref().filter(|_| plan.last_commit.is_some() && !self.is_map);
        let checkpoints = checkpoints.filter(|checkpoints| index > self.first_index && index % checkpoints.every == 0);
        let is_last = index + 1 == self.shared.schedule.steps;
        let is_cheap = || station.upkeep.lock().audit.is_none_or(|(end, cost)| end.elapsed() > cost * LAST_STEP_BUDGET);
        let is_comparable = plan.transfer == Transfer::None && self.shared.world.size() > 1;
        if (plan.audit || checkpoints.is_some() || is_last && is_cheap()) && is_comparable {
            let start = Instant::now();
            step.effort.audit = Some((digest(state)?, start.elapsed()));
            station.upkeep.lock().audit = Some((Instant::now(), start.elapsed()));
        }
        if let Some(checkpoints) = checkpoints.filter(|_| plan.scribe == Some(station.own)) {
            let (position, settings) = self.mark(index);
            step.snapshot = Some(checkpoints.snapshot(station.with(|core| core.run()), position, &settings, state)?);
        }
        Ok(())
    }

    /// No coordinator is left to ask for a checkpoint. The writer logs a failure.
    pub(super) fn save_at_last(&self, index: u64, state: &dyn State) {
        let (station, (position, settings)) = (&self.shared.station, self.mark(index));
        let Some(checkpoints) = &station.checkpoints else { return };
        let snapshot = checkpoints.snapshot(station.with(|core| core.run()), position, &settings, state);
        if snapshot.and_then(|snapshot| checkpoints.write_if_unfenced(snapshot, station.timeouts().step)).is_ok() {
            tracing::warn!("{}: wrote a checkpoint at {position} before giving up", station.config.name);
        }
    }

    /// A map's results are not in a checkpoint, so it starts over.
    pub(super) fn mark(&self, index: u64) -> (Position, Arc<LoopSettings>) {
        let position = Position { loop_number: self.shared.loop_number, index: if self.is_map { 0 } else { index } };
        (position, self.settings.clone().unwrap_or_default().0)
    }
}

/// Writes a checkpoint on this worker, and waits for it.
pub(super) fn save_here(station: &Station, state: &dyn State) -> Result<()> {
    let missing = || Error::Invalid("this worker has no checkpoint directory; give it checkpoint_dir".into());
    let checkpoints = station.checkpoints.as_ref().ok_or_else(missing)?;
    let (position, settings) = station.upkeep.lock().mark.clone();
    checkpoints.write(checkpoints.snapshot(station.with(|core| core.run()), position, &settings, state)?);
    checkpoints.wait(station.timeouts().step)
}

/// Writes a checkpoint on one member, or on the next if that one dies or fails. All members call it.
pub(crate) fn save(station: &Arc<Station>, state: &dyn State) -> Result<()> {
    if station.with(|core| core.in_step()) {
        return Err(Error::Invalid(
            "save() was called inside a step; call it after the commit and the optimizer".into(),
        ));
    }
    let group = Group::new(station.clone(), "reknit:checkpoints", Members::All);
    // Whoever gets through this is a member now, and its earlier checkpoints will not land after this one.
    station.checkpoints.iter().for_each(|checkpoints| drop(checkpoints.wait(station.timeouts().step)));
    group.barrier()?;
    group.once(|| save_here(station, state)).map(drop)
}
