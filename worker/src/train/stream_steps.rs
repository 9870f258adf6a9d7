//! A loop of steps whose samples come from the lanes of a stream.

use std::collections::BTreeMap;
use std::panic::Location;

use super::round::Round;
use super::step::{Outline, Step};
use super::steps::Steps;
use crate::data::{Demand, Lane, Loop, MicroBatch, Open, OpenLanes, Piece, Reading, Schedule, even_part, slot_of};
use crate::error::{Error, Result};
use crate::loops::Loops;
use crate::state::State;

/// One top-level loop of a job. Drop it to leave the loop early; all members must do so after the same commit.
pub struct StreamSteps<'a, L: Lane> {
    steps: Steps,
    lanes: OpenLanes<'a, L>,
    demand: Demand,
    /// The ranks of a replica have the same micro-batches, and only the first reads.
    reads: bool,
}

/// This worker's micro-batches by their numbers, each as its pieces.
type Batches = Vec<(u64, Vec<Piece>)>;
/// The same with their samples.
type Loaded<T> = BTreeMap<u64, MicroBatch<T>>;

impl<'a, L: Lane> StreamSteps<'a, L> {
    pub(crate) fn new(
        loops: &Loops,
        settings: Loop,
        open: Open<'a, L>,
        caller: &'static Location<'static>,
    ) -> Result<Self> {
        let stream = Schedule::new(settings.clone(), 0).map_err(Error::Invalid)?.stream();
        let stream = stream.ok_or_else(|| Error::Invalid("stream() needs the settings of Loop::streamed".into()))?;
        let samples =
            stream.global_batch.ok_or_else(|| Error::Invalid("a loop over data needs a global batch".into()))?;
        let demand = Demand::new(samples, stream.micro_batch, stream.drop_last.then_some(samples))?;
        Ok(StreamSteps {
            steps: Steps::new(loops, settings, caller)?,
            lanes: OpenLanes::new(open, stream.lanes),
            demand,
            reads: loops.runtime().config().replica_rank() == 0,
        })
    }

    /// [`Steps::next`]. It reads the step's samples, and fails with the lane and the position if a reader does.
    pub fn next(&mut self, state: &mut dyn State) -> Result<Option<Step<L::Sample>>> {
        while let Some(mut round) = self.steps.begin_round(state, 1)? {
            // All ranks of a replica are given the step, or none.
            match self.read(&mut round) {
                Ok((outline, mut batches)) if round.goes_on() => {
                    self.steps.rounds().audit_if_last(&mut round, state)?;
                    let batch = move |number| batches.remove(&number).expect("each is taken once");
                    return Step::new(round, outline, batch).map(Some);
                }
                Ok(_) | Err(Error::StepAborted) => drop(round.abort()),
                Err(error) => {
                    round.abort();
                    return Err(error);
                }
            }
        }
        Ok(None)
    }

    fn read(&mut self, round: &mut Round) -> Result<(Outline, Loaded<L::Sample>)> {
        let (index, portion, Demand { samples, micro_batch, .. }) =
            (round.index(), round.portion().clone(), self.demand);
        let reading_share = round.reading_share();
        let mut feed = round.feed()?;
        let mut draft = feed.draft(self.demand, false)?;
        let (lanes, slots, reads) = (draft.before().lanes.len() as u64, samples.div_ceil(micro_batch), self.reads);
        let owns = |lane: u64| reads && reading_share.of(slots).contains(&slot_of(lane, lanes, slots));
        self.lanes.keep(draft.before().epoch, owns);

        let (batches, wants) = loop {
            let (layout, mut readings) = (draft.layout(), Vec::new());
            for ask in layout.asks.iter().filter(|ask| owns(ask.lane)) {
                feed.report_reading(Some((ask.lane, lanes)));
                let cursor = self.lanes.read(ask.lane, &draft.before().lanes[ask.lane as usize], ask.upto, ask.peek)?;
                readings.push(Reading { lane: ask.lane, cursor, is_whole: false });
            }
            let count = layout.samples().div_ceil(micro_batch);
            let batches: Batches = portion
                .of(count)
                .into_iter()
                .flatten()
                .map(|number| (number, layout.pieces(even_part(layout.samples(), count, number))))
                .collect();
            let foreign = batches.iter().flat_map(|(_, pieces)| pieces).filter(|piece| !owns(piece.lane));
            if let Some(wants) = feed.share(&mut draft, readings, foreign.copied().collect())? {
                break (batches, wants);
            }
        };

        let mut received = BTreeMap::new();
        if wants.iter().any(|pieces| !pieces.is_empty()) {
            let mut pack = |pieces: Vec<Piece>| {
                let own = pieces.into_iter().filter(|piece| owns(piece.lane));
                own.map(|piece| Ok((piece, self.lanes.samples(piece)?))).collect::<Result<Vec<_>>>()
            };
            received.extend(feed.deliver(&wants.into_iter().map(&mut pack).collect::<Result<Vec<_>>>()?)?);
        }
        let (schedule, mut own) = (self.steps.schedule(), BTreeMap::new());
        for (number, pieces) in batches {
            let mut samples = Vec::new();
            for piece in pieces {
                samples.extend(received.remove(&piece).map_or_else(|| self.lanes.samples(piece), Ok)?);
            }
            own.insert(number, MicroBatch { index: number, samples, seed: schedule.micro_batch_seed(index, number) });
        }
        let (layout, epoch) = (draft.layout(), draft.before().epoch);
        let (samples, ends_epoch, seed) = (layout.samples(), layout.ends_epoch, schedule.step_seed(index));
        Ok((Outline { epoch, ends_epoch, samples, micro_batches: samples.div_ceil(micro_batch), seed }, own))
    }
}
