//! Loops of agreed steps.

mod gradient;
mod pieces;
mod schedule;
mod shuffle;
mod step;
mod transfer;
mod upkeep;

use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicU64};

use reknit_protocol::{Ballot, Entry, LoopSettings, Plan, Position, Transfer};
pub use schedule::{Loop, MicroBatch};
pub use step::{Commit, Share, Step};
pub use transfer::State;
pub(crate) use upkeep::{Upkeep, save};

use self::gradient::Pool;
use self::schedule::Schedule;
use crate::core::Begin;
use crate::station::{Station, ending};
use crate::{Error, Group, Handle, Members, Result};

/// One top-level loop of a job. Drop it to leave the loop early; all members must do so after the same commit.
pub struct Steps {
    shared: Arc<Shared>,
    /// The group of all members again, for a lane of its own.
    transfers: Group,
    /// The loop's settings with the model's fingerprint, and their digest. The first step fixes them.
    settings: Option<(Arc<LoopSettings>, u64)>,
    open: bool,
    /// Whether its steps are only the rounds of a map.
    pub(crate) is_map: bool,
    /// The step at which the job began or resumed this loop.
    first_index: u64,
    /// Whether the last plan says that the job has checkpoints; `None` before the first.
    durable: Option<bool>,
    /// Whether that plan had this worker write them.
    is_scribe: bool,
}

/// What a loop shares with its steps.
struct Shared {
    station: Arc<Station>,
    world: Group,
    schedule: Schedule,
    loop_number: u32,
    /// The index of the step that comes next.
    index: AtomicU64,
    /// Whether a step was left without a commit, though nothing had aborted it.
    abandoned: AtomicBool,
    pool: Pool,
}

impl Steps {
    pub(crate) fn new(station: Arc<Station>, world: Group, settings: Loop) -> Result<Steps> {
        let loop_number = station.loops.load(Relaxed);
        let schedule = Schedule::new(settings, loop_number).map_err(Error::Invalid)?;
        if station.in_loop.swap(true, Relaxed) {
            return Err(Error::Invalid("step loops do not nest; finish or drop the open one first".into()));
        }
        station.loops.store(loop_number + 1, Relaxed);
        let transfers = Group::new(station.clone(), "reknit:state", Members::All);
        let (index, abandoned, pool) = Default::default();
        let shared = Arc::new(Shared { station, world, schedule, loop_number, index, abandoned, pool });
        Ok(Steps {
            shared,
            transfers,
            settings: None,
            open: true,
            is_map: false,
            first_index: 0,
            durable: None,
            is_scribe: false,
        })
    }

    /// How many steps the whole loop has.
    pub fn total(&self) -> u64 {
        self.shared.schedule.steps
    }

    /// Begins the next step, or the same one again if it was aborted. `None` ends the loop.
    ///
    /// This is where workers join, leave and pause. `state` is copied from here to those who need it, and is replaced
    /// on a worker that has just joined.
    pub fn next(&mut self, state: &mut dyn State) -> Result<Option<Step>> {
        let shared = self.shared.clone();
        let station = &shared.station;
        if shared.abandoned.swap(false, Relaxed) || station.with(|core| core.in_step() && core.end().is_none()) {
            return Err(Error::Invalid("a step was left without commit(); end every step with it".into()));
        }
        while self.open && shared.index.load(Relaxed) < shared.schedule.steps {
            let (settings, digest) = self.settings.get_or_insert_with(|| fix(&shared.schedule, state)).clone();
            let position = Position { loop_number: shared.loop_number, index: shared.index.load(Relaxed) };
            let entry = Entry { position, settings };
            station.join_lanes();
            let begin = station.ask(|core| {
                let failure =
                    ending(core).or_else(|| core.take_deadlock().map(|text| Error::Mismatch(text.to_string())));
                failure.map(Err).or_else(|| core.poll_begin(&entry).map(Ok))
            });
            if matches!(begin, Err(Error::Unreachable(_))) && self.is_scribe {
                self.save_at_last(position.index, state);
            }
            let plan = match begin.map_err(|error| self.name_samples(error))? {
                Begin::Run(plan) => plan,
                Begin::Skip => break,
                errand => {
                    self.run_errand(&errand, &entry, state)?;
                    continue;
                }
            };
            if let Some(step) = self.begin(&plan, &entry, digest, state)? {
                return Ok(Some(step));
            }
        }
        let index = shared.index.load(Relaxed);
        if self.open && self.durable == Some(true) && index > self.first_index && index != Position::END {
            match save(station, state) {
                // The writer has logged it, and the program may have other ways to keep its result.
                Err(Error::System(_)) => {}
                Err(Error::Invalid(_)) if station.checkpoints.is_none() => {}
                other => other?,
            }
        }
        self.close();
        Ok(None)
    }

    fn run_errand(&self, errand: &Begin, entry: &Entry, state: &dyn State) -> Result<()> {
        let station = &self.shared.station;
        let saved = match (errand, &station.checkpoints) {
            (Begin::Survey, Some(checkpoints)) => checkpoints.survey(entry.position.loop_number, &entry.settings)?,
            _ => {
                station.upkeep.lock().mark = self.mark(entry.position.index);
                let written = upkeep::save_here(station, state).ok();
                written
                    .inspect(|()| tracing::info!("{}: wrote a checkpoint at {}", station.config.name, entry.position));
                written.map(|()| entry.position)
            }
        };
        station.with(|core| core.set_saved(saved));
        Ok(())
    }

    /// Adds the samples to the error of a job that was stopped for a micro-batch.
    fn name_samples(&self, error: Error) -> Error {
        let Shared { station, schedule, index, .. } = &*self.shared;
        let index = index.load(Relaxed);
        match (station.with(|core| core.poison()).filter(|&batch| batch < schedule.micro_batches(index)), error) {
            (Some(batch), Error::Failed(text)) => {
                let samples = schedule.micro_batch(index, batch).samples;
                Error::Failed(format!(
                    "{text} of step {index}, so the job has been stopped. Its samples are {samples:?}"
                ))
            }
            (_, error) => error,
        }
    }

    /// Opens the attempt of `plan`. `None` if the program has no part in it.
    fn begin(&mut self, plan: &Plan, entry: &Entry, digest: u64, state: &mut dyn State) -> Result<Option<Step>> {
        let (shared, restores) = (self.shared.clone(), matches!(plan.transfer, Transfer::Restore(_)));
        let station = &shared.station;
        let fetches = restores || matches!(&plan.transfer, Transfer::To(joiners) if joiners.contains(&station.own));
        if fetches {
            shared.index.store(plan.position.index, Relaxed);
        }
        let mut step = Step::new(shared.clone(), plan, digest, self.mark(shared.index.load(Relaxed).saturating_add(1)));
        if plan.transfer == Transfer::Founding && station.with(|core| core.lacks_restored_state()) {
            return Err(Error::StateLost("the only workers that had the job's checkpoint are gone".into()));
        }
        (self.durable, self.is_scribe) = (Some(plan.scribe.is_some()), step.is_scribe);
        if let Some(checkpoints) = &station.checkpoints {
            if plan.transfer == Transfer::Restore(station.own) {
                checkpoints.restore(plan.position, &entry.settings, state)?;
            }
            checkpoints.claim(station.with(|core| core.run()), false);
        }
        match self.transfer(plan, state) {
            Ok(sending) => step.sending = sending,
            // Without the state a joiner has no business in the step's body.
            Err(Error::StepAborted) if fetches => step.give_up(),
            Err(Error::StepAborted) => station.update(|state| state.core.vote(Ballot::No)),
            Err(error) => return Err(error),
        }
        if restores {
            step.mark = self.mark(plan.position.index);
            let restored = !step.has_given_up() && step.commit()?.is_some();
            self.first_index = plan.position.index;
            shared.index.store(if restored { plan.position.index } else { entry.position.index }, Relaxed);
            return Ok(None);
        }
        if step.has_given_up() {
            return Ok(None);
        }
        self.keep_up(plan, &mut step, state).map(|()| Some(step))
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
            Transfer::Restore(source) => {
                team.members().iter().position(|member| member.incarnation() == *source).into_iter().collect()
            }
            _ => vec![0],
        };
        match senders.binary_search(&team.rank()) {
            Ok(index) => transfer::send(transfers, senders, index, state),
            Err(_) => {
                // A transfer that fails leaves garbage, so only a state that nobody could need is overwritten by it.
                let has_committed = self.shared.station.with(|core| core.has_committed());
                let in_place = transfers.gpu().is_some() && plan.transfer != Transfer::Founding && !has_committed;
                let homes = if in_place { state.homes()? } else { Default::default() };
                state.load(transfer::fetch(transfers, &senders, &homes)?).map(|()| None)
            }
        }
    }

    fn close(&mut self) {
        if std::mem::take(&mut self.open) {
            let Shared { station, index, schedule, loop_number, .. } = &*self.shared;
            station.in_loop.store(false, Relaxed);
            let (position, _) = &mut station.upkeep.lock().mark;
            if self.durable.is_some()
                && position.loop_number == *loop_number
                && !self.is_map
                && index.load(Relaxed) < schedule.steps
            {
                position.index = Position::END;
            }
        }
    }
}

impl Drop for Steps {
    fn drop(&mut self) {
        self.close();
    }
}

fn fix(schedule: &Schedule, state: &dyn State) -> (Arc<LoopSettings>, u64) {
    let mut settings = schedule.settings.clone();
    settings.insert("model".into(), state.fingerprint());
    let digest = crate::digest(&settings);
    (Arc::new(settings), digest)
}
