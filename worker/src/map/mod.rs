//! `map`: each batch's result exactly once, on every member.
//!
//! A map goes in rounds. Members compare their ledgers, deal out batches by speed, work for a slice of time, and gather
//! the results. Those are collectives outside a step, so every survivor sees the same ones. A top-level map is one of
//! the job's loops, and begins each round with an empty step, at which workers join and leave.

mod ledger;

use std::collections::BTreeMap;
use std::ops::Range;
use std::panic::Location;
use std::sync::atomic::Ordering::Relaxed;
use std::time::{Duration, Instant};

use serde::Serialize;
use serde::de::DeserializeOwned;

use self::ledger::{Ledger, Report, Standing, slice};
use crate::core::Site;
use crate::{Error, Group, Key, Loop, Members, Nested, Result, State, Steps, Tensor};

type Value = Nested<Tensor<'static>>;
type Failure = Box<dyn std::error::Error>;

/// A round's results, and a part of those that a joiner is sent, stop growing at this many nodes.
const NODES: usize = Nested::MAX_NODES / 2;
const DEPTH: usize = Nested::MAX_DEPTH - 2;
const PROGRESS_EVERY: Duration = Duration::from_secs(1);

/// The settings of a map. They must be the same on every worker.
#[derive(Clone, Debug, Serialize)]
#[must_use]
pub struct Map {
    samples: u64,
    batch: u64,
    required: BTreeMap<String, String>,
    #[serde(skip)]
    progress: bool,
    #[serde(skip)]
    site: Option<Site>,
}

impl Map {
    /// A map over a data set with this many samples.
    pub fn over(samples: u64) -> Map {
        Map { samples, batch: 1, required: BTreeMap::new(), progress: true, site: None }
    }

    /// Samples per batch; 1 by default. The last batch may be short.
    pub fn batch(self, samples: u64) -> Map {
        Map { batch: samples, ..self }
    }

    /// Whether rank 0 logs the progress of a map that takes longer than a second, as it does by default.
    pub fn progress(self, progress: bool) -> Map {
        Map { progress, ..self }
    }

    /// What a joiner or a resumed job knows a top-level map by, in place of where it is called from.
    pub fn name(self, name: &str) -> Map {
        self.at(Site::named(name))
    }

    #[doc(hidden)]
    pub fn at(self, site: Site) -> Map {
        Map { site: Some(site), ..self }
    }

    /// Something else that workers must agree on, such as a digest of the data.
    pub fn require(mut self, name: &str, value: impl ToString) -> Map {
        self.required.insert(name.into(), value.to_string());
        self
    }

    fn samples_of(&self, batch: u64) -> Range<u64> {
        batch * self.batch..self.samples.min((batch + 1).saturating_mul(self.batch))
    }

    fn describe(&self) -> String {
        let required = self.required.iter().map(|(name, value)| format!(", {name} {value}"));
        format!("{} samples in batches of {}{}", self.samples, self.batch, required.collect::<String>())
    }

    /// [`Job::map`](crate::Job::map), in the job that `world` belongs to.
    #[doc(hidden)]
    #[track_caller]
    pub fn run<S: State>(
        self,
        world: &Group,
        state: &mut S,
        mut work: impl FnMut(&S, Range<u64>) -> Result<Value, Failure>,
    ) -> Result<Option<Vec<Value>>, Failure> {
        let station = world.shared_station();
        if self.batch == 0 {
            return Err(Error::Invalid("a map's batch must be at least 1".into()).into());
        }
        let mut steps = None;
        if !station.in_loop.load(Relaxed) {
            let settings = Loop::plain(u64::MAX).require("map", self.describe());
            let settings = self.site.clone().into_iter().fold(settings, Loop::at);
            steps = Some(Steps::new(station.clone(), world.clone(), settings, true, Location::caller())?);
        }
        let group = Group::new(station.clone(), "reknit:map", Members::All);
        let total = self.samples.div_ceil(self.batch);
        let (ledger, results, pace, failure, shown) = Default::default();
        let mut run = Run { map: self, group, total, ledger, results, pace, failure, began: Instant::now(), shown };
        loop {
            if let Some(steps) = &mut steps {
                let Some(step) = steps.next(state)? else { return Ok(None) };
                if step.commit()?.is_none() {
                    continue;
                }
            }
            match run.round(|samples| work(state, samples)) {
                Ok(Some(false)) => {}
                Ok(Some(true)) => break,
                Ok(None) if steps.is_some() => {}
                Ok(None) => return Ok(None),
                Err(error) => {
                    steps.iter().for_each(|steps| steps.rescue(state, true));
                    return Err(run.failure.unwrap_or(error.into()));
                }
            }
        }
        // So that the world's members are those that are left.
        world.barrier()?;
        run.failure.map_or_else(|| Ok(Some(run.results.into_values().collect())), Err)
    }
}

struct Run {
    map: Map,
    group: Group,
    total: u64,
    ledger: Ledger,
    results: BTreeMap<u64, Value>,
    pace: Option<Duration>,
    /// What this worker's own code has failed with. It takes no more batches, and stays until the others are done.
    failure: Option<Failure>,
    began: Instant,
    shown: Option<Instant>,
}

fn encode(value: &impl Serialize) -> Value {
    Tensor::from(postcard::to_stdvec(value).expect("plain data always serialises into a vector")).into()
}

fn decode<T: DeserializeOwned>(value: &Value) -> Result<T> {
    let bytes = value.tensor().and_then(Tensor::as_bytes).unwrap_or_default();
    postcard::from_bytes(bytes).map_err(|_| garbled())
}

/// A note and the values that go with it, under their sender's name: a gather wants one dtype at each path.
fn pack(sender: &str, note: &impl Serialize, values: Vec<Value>) -> Value {
    Nested::map([(sender, Nested::List([encode(note)].into_iter().chain(values).collect()))])
}

fn unpack<T: DeserializeOwned>(packed: Value) -> Result<(T, Vec<Value>)> {
    let Nested::Map(mut entries) = packed else { return Err(garbled()) };
    match entries.pop() {
        Some((_, Nested::List(mut items))) if !items.is_empty() => Ok((decode(&items.remove(0))?, items)),
        _ => Err(garbled()),
    }
}

fn garbled() -> Error {
    Error::Mismatch("a member's part in the map cannot be read".into())
}

/// How many nodes a structure has, and how many levels.
fn measure(value: &Value) -> (usize, usize) {
    let inside: Vec<&Value> = match value {
        Nested::List(items) | Nested::Tuple(items) => items.iter().collect(),
        Nested::Map(entries) => entries.iter().map(|(_, value): &(Key, _)| value).collect(),
        Nested::Encoded(encoded) => return (1 + encoded.parts.len(), 1),
        _ => return (1, 0),
    };
    inside.into_iter().map(measure).fold((1, 1), |(nodes, depth), (more, deep)| (nodes + more, depth.max(deep + 1)))
}

impl Run {
    /// Says whether the map is done; `None` if this worker is not a member.
    fn round(&mut self, work: impl FnMut(Range<u64>) -> Result<Value, Failure>) -> Result<Option<bool>> {
        let Ledger { rounds, history, .. } = self.ledger;
        let own = Standing { rounds, history, pace: self.pace, works: self.failure.is_none() };
        let Some(gathered) = self.group.all_gather_nested(&encode(&(self.map.describe(), own)))? else {
            return Ok(None);
        };
        let names = gathered.members();
        let (maps, standings): (Vec<String>, Vec<Standing>) = gathered.iter().map(decode).collect::<Result<_>>()?;
        if let Some(odd) = maps.iter().position(|map| *map != maps[0]) {
            let (first, other) = (&maps[0], &maps[odd]);
            let text = format!("{} maps over {first}, and {} over {other}", names[0], names[odd]);
            return if self.group.blames_newcomers(&maps, &text)? {
                Ok(Some(false))
            } else {
                Err(Error::Mismatch(text))
            };
        }
        if standings.iter().any(|standing| standing.history != standings[0].history) {
            let ahead = (0..standings.len()).rev().max_by_key(|&rank| standings[rank].rounds).unwrap_or(0);
            return match self.catch_up(names[ahead], standings[ahead].history != history) {
                Err(Error::MemberLost(_)) => Ok(Some(false)),
                other => other.map(|member| member.map(|()| false)),
            };
        }
        let anyone_works = standings.iter().any(|standing| standing.works);
        if let Some((batch, why)) = self.ledger.hopeless(anyone_works) {
            let Range { start, end } = self.map.samples_of(batch);
            return Err(Error::Failed(format!("the map's batch {batch} (samples {start} to {}) {why}", end - 1)));
        } else if !anyone_works {
            return Err(Error::Failed("the map's function has failed on every worker that is left".into()));
        }

        // The ledger changes only with the results, so a worker that is dropped meanwhile keeps one that is whole.
        let mut ledger = self.ledger.clone();
        let hands = ledger.deal(self.total, &standings);
        let own = self.group.shared_station().config.name.clone();
        let rank = names.iter().position(|name| *name == own).ok_or_else(garbled)?;
        if let Some(&batch) = hands[rank].first().filter(|&&batch| ledger.deaths_with(batch) > 1) {
            let Range { start, end } = self.map.samples_of(batch);
            tracing::warn!("{own}: takes the map's samples {start} to {}, with which two workers have died", end - 1);
        }
        let (report, values) = self.work(&hands[rank], slice(&standings), work)?;
        let Some(reports) = self.group.all_gather_nested(&pack(names[rank], &report, values))? else { return Ok(None) };
        let reporters: Vec<String> = reports.members().into_iter().map(Into::into).collect();
        let mut reports = reporters.iter().zip(reports.value).peekable();
        for (rank, (name, hand)) in names.iter().zip(&hands).enumerate() {
            let report = reports.next_if(|(reporter, _)| reporter == name).map(|(_, packed)| unpack::<Report>(packed));
            let report = report.transpose()?;
            ledger.settle((rank, name), hand, report.as_ref().map(|(report, _)| report));
            self.results.extend(report.into_iter().flat_map(|(report, values)| report.done.into_iter().zip(values)));
        }
        ledger.rounds += 1;
        self.ledger = ledger;
        self.show_progress();
        Ok(Some(self.ledger.done() == self.total))
    }

    /// Works through `hand` until `slice` is over.
    fn work(
        &mut self,
        hand: &[u64],
        slice: Duration,
        mut work: impl FnMut(Range<u64>) -> Result<Value, Failure>,
    ) -> Result<(Report, Vec<Value>)> {
        let station = self.group.shared_station();
        let slice = slice.min(station.timeouts().step / 4);
        let (start, mut report, mut values, mut nodes) = (Instant::now(), Report::default(), Vec::new(), 0);
        for &batch in hand {
            station.in_batches.store(true, Relaxed);
            let value = work(self.map.samples_of(batch));
            station.in_batches.store(false, Relaxed);
            let value = value.and_then(|value| match measure(&value) {
                (more, depth) if more < NODES && depth <= DEPTH => {
                    nodes += more;
                    Ok(value.try_map(&mut |tensor| tensor.to_host())?)
                }
                _ => Err(format!("a batch's result may have {NODES} parts, {DEPTH} levels deep").into()),
            });
            match value {
                Ok(value) => values.push(value),
                Err(error) => {
                    if let Some(released @ Error::Released(_)) = error.downcast_ref() {
                        return Err(released.clone());
                    }
                    (report.failed, self.failure) = (Some((batch, error.to_string())), Some(error));
                    break;
                }
            }
            report.done.push(batch);
            let pace = start.elapsed() / values.len() as u32;
            self.pace = Some(pace);
            if start.elapsed() + pace / 2 > slice || nodes >= NODES {
                break;
            }
        }
        Ok((report, values))
    }

    /// `source` sends its ledger and its results, for those that are `behind`.
    fn catch_up(&mut self, source: &str, behind: bool) -> Result<Option<()>> {
        let is_source = source == self.group.shared_station().config.name;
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
        let (done, total) = (self.ledger.done(), self.total);
        let due = self.shown.unwrap_or(self.began).elapsed() >= PROGRESS_EVERY.max(self.began.elapsed() / 10);
        if self.map.progress && (due || done == total && self.shown.is_some()) {
            self.shown = Some(Instant::now());
            if self.group.rank() == Some(0) {
                let (workers, elapsed) = (self.group.size(), self.began.elapsed());
                tracing::info!(
                    "map: {done} of {total} batches ({}%) after {elapsed:.0?}, on {workers} workers",
                    100 * done / total.max(1)
                );
            }
        }
    }
}
