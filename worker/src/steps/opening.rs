//! The opening of an attempt, in which members that lack the state are given it.

use std::sync::atomic::Ordering::Relaxed;

use reknit_protocol::{Ballot, Entry, Plan, Transfer};

use super::{State, Step, Steps, transfer};
use crate::checkpoint::copy;
use crate::core::missed_save;
use crate::{Error, Handle, Result};

impl Steps {
    /// Opens the attempt of `plan`. `None` if the program has no part in it.
    pub(super) fn begin(
        &mut self,
        plan: &Plan,
        entry: &Entry,
        digest: u64,
        state: &mut dyn State,
    ) -> Result<Option<Step>> {
        let (shared, restores) = (self.shared.clone(), matches!(plan.transfer, Transfer::Restore(_)));
        let station = &shared.station;
        let fetches = restores || matches!(&plan.transfer, Transfer::To(joiners) if joiners.contains(&station.own));
        self.check_restored_save(fetches)?;
        if plan.paths_differ {
            self.trail = station.with(|core| core.itinerary.trail().clone());
        }
        if fetches {
            // A map whose `save` has been restored runs again.
            shared.index.store(if restores && self.is_map() { 0 } else { plan.position.index }, Relaxed);
        }
        let mut step = Step::new(shared.clone(), plan, digest, self.mark(shared.index.load(Relaxed).saturating_add(1)));
        step.effort.site = xxhash_rust::xxh3::xxh3_64(self.trail.stop.place.site.as_bytes());
        if matches!(plan.transfer, Transfer::Founding(_)) && station.with(|core| core.lacks_restored_state()) {
            return Err(Error::StateLost("the only workers that had the job's checkpoint are gone".into()));
        }
        self.durable = Some(plan.scribe.is_some());
        if let Some(checkpoints) = &station.checkpoints {
            if plan.transfer == Transfer::Restore(station.own) {
                let _waiting = station.attend(Some("reads a checkpoint"));
                let loaded = state.load(checkpoints.restore(plan.position, entry.settings.clone())?);
                if let Some(place) = self.trail.saved_at.as_ref().filter(|_| loaded.is_err()) {
                    tracing::error!(
                        "the checkpoint is from the save() at {place}, and is loaded at the end of the loop before. \
                         If the code in between changes the state's form, call save() before that code. Remove that \
                         checkpoint to resume from an earlier one"
                    );
                }
                loaded?;
            }
            let (run, is_heir) = station.with(|core| (core.run(), core.is_heir()));
            checkpoints.claim(run, is_heir);
        }
        match self.transfer(plan, state) {
            Ok(sending) => step.sending = sending,
            // Without the state a joiner has no business in the step's body.
            Err(Error::StepAborted) if fetches => step.give_up(),
            Err(Error::StepAborted) => station.update(|state| state.core.vote(Ballot::No)),
            Err(error) => return Err(error),
        }
        if restores {
            return self.commit_restore(step, entry, state).map(|()| None);
        } else if step.has_given_up() {
            return Ok(None);
        } else if fetches {
            self.keep_restored_save(state)?;
        }
        station.upkeep.lock().mark = self.mark(self.index());
        self.keep_up(plan, &mut step, state).map(|()| Some(step))
    }

    /// Ends the attempt that has done nothing but restore a checkpoint.
    fn commit_restore(&mut self, mut step: Step, entry: &Entry, state: &mut dyn State) -> Result<()> {
        let index = self.index();
        (step.mark, self.first_index) = (self.mark(index), index);
        let is_restored = !step.has_given_up() && step.commit()?.is_some();
        self.shared.index.store(if is_restored { index } else { entry.position.index }, Relaxed);
        if is_restored {
            state.on_restore()?;
            self.keep_restored_save(state)?;
        }
        Ok(())
    }

    /// A state has been loaded. If it is from a `save` after this loop, it is needed again there.
    fn keep_restored_save(&self, state: &dyn State) -> Result<()> {
        let restored = self.trail.saved_at.as_ref().map(|_| copy(state)).transpose()?;
        self.shared.station.upkeep.lock().restored = restored;
        Ok(())
    }

    /// Fails if the job has resumed from a `save` before this loop, and has not come to that call again.
    fn check_restored_save(&self, fetches: bool) -> Result<()> {
        let station = &self.shared.station;
        let upkeep = station.upkeep.lock();
        let place = upkeep.mark.trail.as_ref().and_then(|trail| trail.saved_at.clone());
        let is_missed = !fetches && upkeep.restored.is_some() && self.trail.saved_at.is_none();
        drop(upkeep);
        let Some(place) = place.filter(|_| is_missed) else { return Ok(()) };
        let refusal = Error::Refused(missed_save(&place, &format!("has come to {}", self.trail.stop.place)));
        station.update(|state| state.core.fail(refusal.clone()));
        Err(refusal)
    }

    fn transfer(&self, plan: &Plan, state: &mut dyn State) -> Result<Option<Handle<()>>> {
        if plan.transfer == Transfer::None {
            return Ok(None);
        }
        let transfers = &self.transfers.on_stream(state.stream());
        let team = transfers.team().ok_or(Error::StepAborted)?;
        let senders: Vec<usize> = match &plan.transfer {
            Transfer::To(joiners) => {
                (0..team.size()).filter(|&rank| !joiners.contains(&team.members()[rank].incarnation())).collect()
            }
            _ if team.size() == 1 => return Ok(None),
            Transfer::Restore(source) | Transfer::Founding(source) => {
                team.members().iter().position(|member| member.incarnation() == *source).into_iter().collect()
            }
            Transfer::None => Vec::new(),
        };
        match senders.binary_search(&team.rank()) {
            Ok(index) => transfer::send(transfers, senders, index, state),
            Err(_) => {
                // A transfer that fails leaves garbage, so only a state that nobody could need is overwritten by it.
                let has_committed = self.shared.station.with(|core| core.has_committed());
                let in_place =
                    transfers.gpu().is_some() && !matches!(plan.transfer, Transfer::Founding(_)) && !has_committed;
                let homes = if in_place { state.homes()? } else { Default::default() };
                state.load(transfer::fetch(transfers, &senders, &homes)?).map(|()| None)
            }
        }
    }
}
