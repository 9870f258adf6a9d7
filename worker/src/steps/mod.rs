//! Loops of agreed steps.

mod audit;
mod gradient;
mod opening;
mod pieces;
mod save;
mod schedule;
mod shuffle;
mod step;
mod transfer;
mod upkeep;

use std::panic::Location;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicU64};

use reknit_protocol::{Entry, LoopSettings, Position, Trail};
pub(crate) use save::save;
pub use schedule::{Loop, MicroBatch};
pub use step::{Commit, Share, Step};
pub use transfer::State;
pub(crate) use upkeep::Upkeep;

pub(crate) use self::audit::Digests;
use self::gradient::Pool;
use self::schedule::Schedule;
use crate::checkpoint::Origin;
use crate::core::Begin;
use crate::station::{Station, ending};
use crate::{Error, Group, Members, Result};

/// One top-level loop of a job. Drop it to leave the loop early; all members must do so after the same commit.
pub struct Steps {
    shared: Arc<Shared>,
    /// The group of all members again, for a lane of its own.
    transfers: Group,
    /// The loop's settings with the model's fingerprint, and their digest. The first step fixes them.
    settings: Option<(Arc<LoopSettings>, u64)>,
    open: bool,
    /// The settings as they were given. The loop's number, and so its schedule, may turn out to be another.
    given: Loop,
    trail: Arc<Trail>,
    /// Whether a resumed program is certain to come here, and to miss no result of a map just before.
    is_entry_point: bool,
    /// The step at which the job began or resumed this loop.
    first_index: u64,
    /// Whether the last plan says that the job has checkpoints; `None` before the first.
    durable: Option<bool>,
    /// Whether [`Steps::next`] has ended it.
    has_run_out: bool,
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

impl Shared {
    fn new(station: Arc<Station>, world: Group, settings: Loop, loop_number: u32) -> Result<Arc<Shared>> {
        let schedule = Schedule::new(settings, loop_number).map_err(Error::Invalid)?;
        let (index, abandoned, pool) = Default::default();
        Ok(Arc::new(Shared { station, world, schedule, loop_number, index, abandoned, pool }))
    }
}

impl Steps {
    /// With `is_map`, its steps are only the rounds of a map.
    pub(crate) fn new(
        station: Arc<Station>,
        world: Group,
        mut given: Loop,
        is_map: bool,
        caller: &Location<'static>,
    ) -> Result<Steps> {
        let (site, number) = (given.site.take(), station.with(|core| core.itinerary.next_number()));
        let shared = Shared::new(station.clone(), world, given.clone(), number)?;
        if station.in_loop.load(Relaxed) {
            return Err(Error::Invalid("step loops do not nest; finish or drop the open one first".into()));
        }
        let is_unconditional = site.as_ref().is_some_and(|site| site.is_in_branch == Some(false));
        let trail = station.with(|core| {
            let site = site.unwrap_or_else(|| core.itinerary.site_of(if is_map { "map" } else { "steps" }, caller));
            let opened = core.itinerary.open(site, (!is_map).then_some(shared.schedule.steps)).map_err(Error::Refused);
            opened.inspect_err(|refusal| core.fail(refusal.clone())).map(|()| core.itinerary.trail().clone())
        })?;
        station.in_loop.store(true, Relaxed);
        station.upkeep.lock().digest_at_break = None;
        let has_saved = !std::mem::take(&mut station.upkeep.lock().saves).is_empty();
        let is_entry_point = is_unconditional && (has_saved || trail.before.last().is_none_or(|stop| !stop.is_map));
        let transfers = Group::new(station.clone(), "reknit:state", Members::All);
        let (settings, first_index, durable, has_run_out) = Default::default();
        Ok(Steps {
            shared,
            transfers,
            settings,
            open: true,
            given,
            trail,
            is_entry_point,
            first_index,
            durable,
            has_run_out,
        })
    }

    fn is_map(&self) -> bool {
        self.trail.stop.is_map
    }

    /// The index of the step that comes next.
    fn index(&self) -> u64 {
        self.shared.index.load(Relaxed)
    }

    /// The loop's number in the job, once it has given a step.
    #[doc(hidden)]
    pub fn number(&self) -> u32 {
        self.shared.loop_number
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
        let station = &self.shared.station.clone();
        if self.shared.abandoned.swap(false, Relaxed) || station.with(|core| core.in_step() && core.end().is_none()) {
            return Err(Error::Invalid("a step was left without commit(); end every step with it".into()));
        }
        while self.open && self.index() < self.total() {
            let (settings, digest) = self.settings.get_or_insert_with(|| fix(&self.shared.schedule, state)).clone();
            let entry = Entry { position: Position { loop_number: self.number(), index: self.index() }, settings };
            station.join_lanes();
            let begin = station.ask(|core| {
                let failure = ending(core).filter(|_| !core.is_orphaned());
                let failure = failure.or_else(|| core.take_deadlock().map(|text| Error::Mismatch(text.to_string())));
                failure.map(Err).or_else(|| core.poll_begin(&entry).map(Ok))
            });
            match begin.map_err(|error| self.name_samples(error))? {
                Begin::Run(plan) => {
                    if let Some(step) = self.begin(&plan, &entry, digest, state)? {
                        return Ok(Some(step));
                    }
                }
                Begin::Skip => break,
                Begin::Arrive(number) => self.arrive(number)?,
                Begin::Digest => {
                    let digest = Digests::of(state)?.whole();
                    station.with(|core| core.set_first_state(digest));
                }
                Begin::Survey => self.survey(entry)?,
                Begin::Save => self.save_on_request(state)?,
                // A call that has failed with its error may have cut the program's update short.
                Begin::LastSave => self.rescue(state, station.with(|core| core.end().is_none())),
            }
        }
        let (index, is_member) = (self.index(), station.with(|core| core.has_committed()));
        if self.open && is_member && self.durable == Some(true) && index > self.first_index && index != Position::END {
            match save::save_together(station, state, self.mark(index)) {
                // The writer has logged it, and the program may have other ways to keep its result.
                Ok(_) | Err(Error::System(_) | Error::Invalid(_)) if station.with(|core| core.end().is_none()) => {}
                other => drop(other?),
            }
        }
        self.has_run_out |= self.open && index != Position::END;
        self.close();
        Ok(None)
    }

    /// This is the job's loop, which has this number.
    fn arrive(&mut self, number: u32) -> Result<()> {
        let Shared { station, world, .. } = &*self.shared;
        self.trail = station.with(|core| core.itinerary.trail().clone());
        let index = self.index();
        self.shared = Shared::new(station.clone(), world.clone(), self.given.clone(), number)?;
        self.shared.index.store(index, Relaxed);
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

    fn close(&mut self) {
        if std::mem::take(&mut self.open) {
            let station = &self.shared.station;
            station.in_loop.store(false, Relaxed);
            if self.has_run_out || self.is_map() {
                return;
            }
            let goes_on = station.with(|core| {
                core.itinerary.leave_early();
                core.end().is_none()
            });
            let Upkeep { mark: Origin { position, .. }, last_save, .. } = &mut *station.upkeep.lock();
            if goes_on && last_save.is_some_and(|(saved, _)| saved == *position && saved.loop_number == self.number()) {
                tracing::warn!(
                    "{}: has left its loop just after save(), and a job that resumes from there trains on at \
                     {position}. If the stop is final, call save() after the loop",
                    station.config.name
                );
            }
            if self.durable.is_some() && position.loop_number == self.number() {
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
