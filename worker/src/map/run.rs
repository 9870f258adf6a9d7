//! One member's work in a map, round by round. The ledger deals passes to replicas. Without replicas, a pass is one batch
//! and a replica one worker.

use std::collections::{BTreeMap, BTreeSet};
use std::ops::Range;
use std::sync::Arc;
use std::time::{Duration, Instant};

use reknit_protocol::ReplicaId;

use super::lanes::LaneBook;
use super::ledger::{Ledger, Progress, Report, slice};
use super::packing::{NODES, Value, garbled, measure, pack, unpack};
use super::settings::{Abreast, Map};
use super::shift::{Done, Shift};
use super::work::Work;
use crate::error::{Error, Failure, Result};
use crate::group::{Group, Groups, Members, gather_notes};

const PROGRESS_EVERY: Duration = Duration::from_secs(1);

pub(super) struct Run {
    map: Map,
    groups: Arc<Groups>,
    group: Group,
    place: Abreast,
    /// How many batches and passes there are.
    batches: u64,
    total: u64,
    ledger: Ledger,
    /// By batch.
    results: BTreeMap<u64, Value>,
    pace: Option<Duration>,
    /// What this worker's own code has failed with. It takes no more batches, and stays until the others are done.
    failure: Option<Failure>,
    began: Instant,
    shown: Option<Instant>,
}

/// The positions of each replica's workers among members that are in these `replicas`.
fn ranks_by_replica(replicas: &[Option<ReplicaId>]) -> Vec<Range<usize>> {
    let sizes = replicas.chunk_by(|a, b| a.is_some() && a == b).map(<[_]>::len);
    sizes.scan(0, |end, size| Some(std::mem::replace(end, *end + size)..*end)).collect()
}

impl Run {
    pub fn new(map: Map, groups: Arc<Groups>) -> Result<Run> {
        let place = map.place(groups.runtime().config().replica_rank());
        let (batches, group) = (map.total()?, Group::new(groups.clone(), "reknit:map", Members::All));
        let ledger = Ledger::new(map.lanes().map(|lanes| LaneBook::new(lanes, map.reads().may_be_whole)));
        let (results, pace, failure, shown) = Default::default();
        let (total, began) = (batches.div_ceil(place.width), Instant::now());
        Ok(Run { map, groups, group, place, batches, total, ledger, results, pace, failure, began, shown })
    }

    /// The results in order, or the error of this worker's own code.
    pub fn into_results(self) -> Result<Vec<Value>, Failure> {
        self.failure.map_or_else(|| Ok(self.results.into_values().collect()), Err)
    }

    /// Says whether the map is done; `None` if this worker is not a member.
    pub fn round<S>(&mut self, state: &S, work: &mut Work<'_, S>) -> Result<Option<bool>> {
        let Ledger { rounds, history, .. } = self.ledger;
        let (works, lanes) = (self.failure.is_none(), self.map.reads().lanes_at_a_time);
        let own = Progress { rounds, history, pace: self.pace, works, lanes };
        let replica = self.group.runtime().config().replica.as_ref().map(|replica| replica.id);
        let abreast = if self.place.width > 1 { format!(", {} at a time", self.place.width) } else { String::new() };
        let note = (self.map.describe() + &abreast, (replica, own));
        let Some(notes) = gather_notes(&self.group, &note)? else { return Ok(None) };
        let (names, (maps, rest)): (Vec<String>, (Vec<String>, Vec<_>)) = notes.into_iter().unzip();
        let (replicas, progress): (Vec<_>, Vec<Progress>) = rest.into_iter().unzip();
        if let Some(odd) = maps.iter().position(|map| *map != maps[0]) {
            let (first, other) = (&maps[0], &maps[odd]);
            let text = format!("{} maps over {first}, and {} over {other}", names[0], names[odd]);
            return if self.group.blames_newcomers(&maps, &text)? {
                Ok(Some(false))
            } else {
                Err(Error::Mismatch(text))
            };
        }
        if progress.iter().any(|one| one.history != progress[0].history) {
            let ahead = (0..progress.len()).rev().max_by_key(|&rank| progress[rank].rounds).unwrap_or(0);
            return match self.catch_up(&names[ahead], progress[ahead].history != history) {
                Err(Error::MemberLost(_)) => Ok(Some(false)),
                other => other.map(|member| member.map(|()| false)),
            };
        }
        let replicas = ranks_by_replica(&replicas);
        let size = self.group.runtime().config().replica_size();
        let progress =
            Vec::from_iter(replicas.iter().map(|ranks| Progress::of_replica(&progress[ranks.clone()], size)));
        let anyone_works = progress.iter().any(|one| one.works);
        if let Some((pass, why)) = self.ledger.hopeless(anyone_works) {
            return Err(Error::Failed(format!("the map's {} {why}", self.describe(pass))));
        } else if !anyone_works {
            return Err(Error::Failed("the map's function has failed on every worker that is left".into()));
        }

        // The ledger changes only with the results, so a worker that is dropped meanwhile keeps one that is whole.
        let mut ledger = self.ledger.clone();
        let hands =
            ledger.deal(self.total, &progress, &Vec::from_iter(replicas.iter().map(|ranks| &names[ranks.start][..])));
        let own = self.group.runtime().name().to_owned();
        let rank = names.iter().position(|name| *name == own).ok_or_else(garbled)?;
        let hand = &hands[replicas.iter().position(|ranks| ranks.contains(&rank)).ok_or_else(garbled)?];
        if let Some(&pass) = hand.first().filter(|&&pass| ledger.deaths_with(pass) > 1) {
            tracing::warn!("{own}: takes the map's {}, with which two workers have died", self.describe(pass));
        }
        let (report, values) = self.work(hand, slice(&progress), state, work)?;
        let Some(reports) = self.group.all_gather_nested(&pack(&names[rank], &report, values))? else {
            return Ok(None);
        };
        let reporters: Vec<String> = reports.members().into_iter().map(Into::into).collect();
        let unpacked =
            reporters.into_iter().zip(reports.value).map(|(name, packed)| Ok((name, unpack::<Report>(packed)?)));
        let mut reports = unpacked.collect::<Result<BTreeMap<_, _>>>()?;
        for (number, (ranks, hand)) in replicas.into_iter().zip(&hands).enumerate() {
            let each = names[ranks.clone()].iter().map(|name| Some((&name[..], reports.remove(name)?)));
            let each: Option<Vec<_>> = each.collect();
            let joint = each.as_ref().map(|each| Report::of_replica(each.iter().map(|(name, (own, _))| (*name, own))));
            let (name, report) =
                joint.as_ref().map_or((&names[ranks.start][..], None), |(name, own)| (name, Some(own)));
            ledger.settle((number, name), hand, report);
            if let Some((_, error)) = report.and_then(|own| own.failed.as_ref()).filter(|_| ranks.contains(&rank)) {
                self.failure
                    .get_or_insert_with(|| Error::Failed(format!("the map has failed on {name}: {error}")).into());
            }
            let done = BTreeSet::from_iter(hand.iter().take(report.map_or(0, |report| report.done)));
            let results = each.into_iter().flatten().flat_map(|(_, (own, values))| own.batches.into_iter().zip(values));
            let counts =
                |key: u64| ledger.lanes().map_or(done.contains(&(key / self.place.width)), |book| book.covers(key));
            self.results.extend(results.filter(|&(key, _)| counts(key)));
        }
        ledger.rounds += 1;
        self.ledger = ledger;
        self.show_progress();
        let (done, total) = self.done();
        Ok(Some(done == total))
    }

    /// Works through `hand` until `slice` is over.
    fn work<S>(
        &mut self,
        hand: &[u64],
        slice: Duration,
        state: &S,
        work: &mut Work<'_, S>,
    ) -> Result<(Report, Vec<Value>)> {
        let shift = Shift::new(&self.groups, self.place, slice.min(self.group.runtime().timeouts().step / 4));
        let Done { report, values, pace, failure } = match (work, self.ledger.lanes()) {
            (Work::Batches(work), _) => shift.on_batches(&self.map, self.batches, hand, state, *work)?,
            (Work::Lanes(work), Some(book)) => shift.on_lanes(self.map.batch_size(), book, hand, state, *work)?,
            (Work::Lanes(_), None) => return Err(garbled()),
        };
        (self.pace, self.failure) = (pace.or(self.pace), self.failure.take().or(failure));
        Ok((report, values))
    }

    /// How many batches or lanes are done, and how many there are.
    fn done(&self) -> (u64, u64) {
        let batches = ((self.ledger.done() * self.place.width).min(self.batches), self.batches);
        self.ledger.lanes().map_or(batches, LaneBook::done)
    }

    /// The pass or the lane `number`, for a message.
    fn describe(&self, number: u64) -> String {
        if let Some(book) = self.ledger.lanes() {
            return format!("lane {number} (from position {} on)", book.cursor(number).at.position);
        }
        let Range { start, end } = self.map.samples_of_pass(number);
        format!("batch {} (samples {start} to {})", number * self.place.width, end - 1)
    }

    /// `source` sends its ledger and its results, for those that are `behind`.
    fn catch_up(&mut self, source: &str, behind: bool) -> Result<Option<()>> {
        let is_source = source == self.group.runtime().name();
        let (mut own, mut received) = (self.results.iter().filter(|_| is_source).peekable(), BTreeMap::new());
        let ledger = loop {
            let (mut batches, mut values, mut nodes) = (Vec::new(), Vec::new(), 0);
            while let Some((&batch, value)) = own.next_if(|_| nodes < NODES) {
                nodes += measure(value).0;
                batches.push(batch);
                values.push(value.clone());
            }
            let part = pack(source, &(batches, own.peek().is_none().then_some(&self.ledger)), values);
            let Some(rank) = self.group.members().iter().position(|member| member == source) else { return Ok(None) };
            let Some(part) = self.group.broadcast_nested(is_source.then_some(&part), rank)? else { return Ok(None) };
            let ((batches, ledger), values): ((Vec<u64>, Option<Ledger>), _) = unpack(part.value)?;
            received.extend(batches.into_iter().zip(values).filter(|_| behind));
            if let Some(ledger) = ledger {
                break ledger;
            }
        };
        if behind {
            (self.ledger, self.results) = (ledger, received);
        }
        Ok(Some(()))
    }

    fn show_progress(&mut self) {
        let ((done, total), unit) = (self.done(), if self.ledger.lanes().is_some() { "lanes" } else { "batches" });
        let due = self.shown.unwrap_or(self.began).elapsed() >= PROGRESS_EVERY.max(self.began.elapsed() / 10);
        if self.map.shows_progress() && (due || done == total && self.shown.is_some()) {
            self.shown = Some(Instant::now());
            if self.group.rank() == Some(0) {
                let (workers, elapsed) = (self.group.size(), self.began.elapsed());
                tracing::info!(
                    "map: {done} of {total} {unit} ({}%) after {elapsed:.0?}, on {workers} workers",
                    100 * done / total.max(1)
                );
            }
        }
    }
}
