//! Loops of agreed steps.

mod gradient;
mod schedule;
mod shuffle;
mod step;
mod transfer;

use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicU64};

use reknit_protocol::{Ballot, Entry, LoopSettings, Plan, Position, Transfer};
pub use schedule::{Loop, MicroBatch};
pub use step::{Commit, Share, Step};
pub use transfer::State;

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
        Ok(Steps { shared, transfers, settings: None, open: true })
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
            })?;
            let Begin::Run(plan) = begin else { break };

            let joining = matches!(&plan.transfer, Transfer::To(joiners) if joiners.contains(&station.own));
            if joining {
                shared.index.store(plan.position.index, Relaxed);
            }
            let mut step = Step::new(shared.clone(), &plan, digest);
            match self.transfer(&plan, &step, state) {
                Ok(sending) => step.sending = sending,
                // Without the state a joiner has no business in the step's body.
                Err(Error::StepAborted) if joining => {
                    step.abort();
                    continue;
                }
                Err(Error::StepAborted) => station.update(|state| state.core.vote(Ballot::No)),
                Err(error) => return Err(error),
            }
            return Ok(Some(step));
        }
        self.close();
        Ok(None)
    }

    fn transfer(&self, plan: &Plan, step: &Step, state: &mut dyn State) -> Result<Option<Handle<()>>> {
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
            _ => vec![0],
        };
        match senders.binary_search(&team.rank()) {
            Ok(index) => transfer::send(transfers, senders, index, state).map(Some),
            Err(_) => {
                let tensors = transfer::fetch(transfers, &senders)?;
                step.wait_for_gpu().and_then(|()| state.load(tensors)).map(|()| None)
            }
        }
    }

    fn close(&mut self) {
        if std::mem::take(&mut self.open) {
            self.shared.station.in_loop.store(false, Relaxed);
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
