//! Each member's measured speed, the stragglers, and the data shares that follow from it. A replica is as slow as its
//! slowest rank, and its first rank stands for it.

use std::cmp::Reverse;
use std::collections::{BTreeMap, BinaryHeap};
use std::time::Duration;

use reknit_protocol::{Effort, Incarnation, Share, Spent};

use crate::core::actions::Actions;
use crate::core::roster::Roster;
use crate::core::time::Time;

/// Speeds are reviewed after this many steps, and this much time.
const WINDOW: (u32, Duration) = (6, Duration::from_millis(250));
const SAMPLES: usize = 15;
/// A smaller difference in a step's time is taken for noise.
const NOTICEABLE: Duration = Duration::from_millis(4);
/// A member that takes this many times the usual time is a straggler.
const STRAGGLER: f64 = 1.5;
/// With more micro-batches than this, shares are worked out in proportion.
const MOST_PARTS: u64 = 1 << 16;

/// One member's time for a micro-batch.
#[derive(Debug, Default)]
struct Speed {
    samples: Vec<Duration>,
    /// Whether it has had micro-batches. Its first ones are slow, and would leave it without data for many steps.
    is_warm: bool,
    usual: Option<Duration>,
    /// How many times the job's usual time it takes, if it is a straggler.
    slowness: Option<f64>,
    /// A running mean of its steps.
    spent: Option<Spent>,
}

#[derive(Debug, Default)]
pub struct Speeds {
    workers: BTreeMap<Incarnation, Speed>,
    /// When this window began, how many steps it has had, and the micro-batches of the largest.
    since: Time,
    steps: u32,
    most_batches: u64,
    /// Each member's parts of a step. Empty while they are equal.
    parts: BTreeMap<Incarnation, u32>,
}

fn median(times: &mut [Duration]) -> Option<Duration> {
    times.sort_unstable();
    times.get(times.len().saturating_sub(1) / 2).copied()
}

/// Adjacent shares with these parts.
pub fn shares(parts: &[u32]) -> impl Iterator<Item = Share> {
    Share::adjacent(parts.iter().copied(), parts.iter().sum())
}

/// One for each member, and none for those that `rest`.
pub fn even_parts(members: &[Incarnation], rests: impl Fn(&Incarnation) -> bool) -> Vec<u32> {
    members.iter().map(|id| u32::from(!rests(id))).collect()
}

/// The parts with which the last member is done soonest.
fn balance(count: u64, paces: &[Duration]) -> Vec<u32> {
    let mut free: BinaryHeap<_> = paces.iter().enumerate().map(|(rank, &pace)| Reverse((pace, rank))).collect();
    let mut parts = vec![0; paces.len()];
    for _ in 0..count.min(MOST_PARTS) {
        let Some(Reverse((end, rank))) = free.pop() else { break };
        parts[rank] += 1;
        free.push(Reverse((end + paces[rank], rank)));
    }
    parts
}

impl Speeds {
    pub fn add(&mut self, id: Incarnation, effort: &Effort) {
        let speed = self.workers.entry(id).or_default();
        speed.spent =
            Some(speed.spent.unwrap_or(effort.spent).merge(effort.spent, |mean, new| mean - mean / 8 + new / 8));
        if effort.batches > 0 && std::mem::replace(&mut speed.is_warm, true) && speed.samples.len() < SAMPLES {
            speed.samples.push(effort.compute.min(Duration::from_secs(1 << 20)).div_f64(effort.batches as f64));
        }
    }

    pub fn forget(&mut self, id: Incarnation) {
        self.workers.remove(&id);
    }

    pub fn slowness(&self, id: Incarnation) -> Option<f64> {
        self.workers.get(&id)?.slowness
    }

    pub fn spent(&self, id: Incarnation) -> Option<Spent> {
        self.workers.get(&id)?.spent
    }

    /// The parts of `members`. They are equal if one of them has no measured share, and none for those that `rest`.
    pub fn parts(&self, members: &[Incarnation], rests: impl Fn(&Incarnation) -> bool) -> Vec<u32> {
        let parts = |id| if rests(id) { Some(0) } else { self.parts.get(id).copied() };
        let measured: Option<Vec<_>> = members.iter().map(parts).collect();
        let measured = measured.filter(|parts| parts.iter().any(|&own| own > 0));
        measured.unwrap_or_else(|| even_parts(members, rests))
    }

    /// A step of this many micro-batches has committed.
    pub fn commit(&mut self, batches: u64, roster: &Roster, actions: &mut Actions, now: Time) {
        (self.steps, self.most_batches) = (self.steps + 1, self.most_batches.max(batches));
        if self.steps < WINDOW.0 || now < self.since + WINDOW.1 {
            return;
        }
        let count = std::mem::take(&mut self.most_batches);
        (self.steps, self.since) = (0, now);
        let mut members = roster.active_ids();
        members.retain(|&id| roster.stands_for_replica(id));
        if let Some(times) = self.measure(&members, roster, actions) {
            self.rebalance(members, &times, count);
        }
    }

    /// Each member's time for a micro-batch in the window that has ended, unless none has had one. It warns of new
    /// stragglers.
    fn measure(&mut self, members: &[Incarnation], roster: &Roster, actions: &mut Actions) -> Option<Vec<Duration>> {
        let mut measure = |id| median(&mut std::mem::take(&mut self.workers.get_mut(&id)?.samples));
        let measured: Vec<_> = members.iter().map(|&id| roster.replica_of(id).filter_map(&mut measure).max()).collect();
        let usual = median(&mut measured.iter().flatten().copied().collect::<Vec<_>>())?;

        let mut times = Vec::new();
        for (&id, measured) in members.iter().zip(measured) {
            let speed = self.workers.entry(id).or_default();
            // The time of one that has had no data drifts towards the usual, so that it gets data and is measured again.
            let time = measured.or(speed.usual.map(|own| (own * 15 + usual) / 16)).unwrap_or(usual);
            let slowness = Some(time.div_duration_f64(usual.max(Duration::from_nanos(1))));
            let slowness = slowness.filter(|&slowness| slowness > STRAGGLER && time > usual + NOTICEABLE);
            speed.usual = Some(time);
            times.push(time.max(Duration::from_nanos(1)));
            if let (None, Some(slowness)) = (std::mem::replace(&mut speed.slowness, slowness), slowness) {
                let name = roster.replica_name(id);
                actions.warn(format!(
                    "{name} is a straggler: it takes {time:.1?} for a micro-batch, {slowness:.1} times the usual"
                ));
            }
        }
        Some(times)
    }

    /// Changes the shares if steps of `count` micro-batches would then be clearly faster.
    fn rebalance(&mut self, members: Vec<Incarnation>, times: &[Duration], count: u64) {
        let span = |parts: &[u32]| {
            let each =
                shares(parts).zip(times).map(|(share, time)| time.as_secs_f64() * share.of(count).count() as f64);
            each.fold(0.0, f64::max)
        };
        let best = balance(count, times);
        let (soonest, present) = (span(&best), span(&self.parts(&members, |_| false)));
        // A change of shares throws away what loaders have fetched ahead, so it has to be worth it.
        let is_close = |time: f64| time < 1.15 * soonest || time < soonest + NOTICEABLE.as_secs_f64();
        if is_close(span(&vec![1; members.len()])) {
            self.parts.clear();
        } else if !is_close(present) {
            self.parts = members.into_iter().zip(best).collect();
        }
    }

    /// The workers that it has data about.
    pub fn known(&self) -> impl Iterator<Item = Incarnation> {
        self.workers.keys().copied()
    }
}
