//! The weighted mean of a step's gradients and metrics, over micro-batches that different workers hold.

use std::collections::BTreeMap;
use std::convert::Infallible;
use std::sync::Arc;

use parking_lot::Mutex;
use reknit_collectives::{self as collectives, Call};
use serde::{Deserialize, Serialize};

use crate::mean::{Term, WeightedSums, Weighting};

/// Gradients are multiplied by their weights, and their sum is divided by the total.
const WEIGHTING: Weighting = Weighting { unit: 1 };

/// Gradient buffers that are not in use, so that a step allocates none.
#[derive(Clone, Default)]
pub(crate) struct Pool(Arc<Mutex<Vec<Vec<f32>>>>);

impl Pool {
    /// A buffer of `len` elements, with whatever it held before.
    fn take(&self, len: usize) -> Vec<f32> {
        let mut buffer = self.0.lock().pop().unwrap_or_default();
        buffer.resize(len, 0.0);
        buffer
    }

    pub fn give(&self, buffer: Vec<f32>) {
        if buffer.capacity() > 0 {
            self.0.lock().push(buffer);
        }
    }
}

/// One micro-batch's gradient, as a term of the mean.
struct Gradient<'a> {
    values: &'a [f32],
    pool: &'a Pool,
}

impl Term for Gradient<'_> {
    type Sum = Vec<f32>;
    type Error = Infallible;

    fn zeros(&self) -> Result<Vec<f32>, Infallible> {
        let mut sum = self.pool.take(self.values.len());
        sum.fill(0.0);
        Ok(sum)
    }

    fn times(&self, factor: f64) -> Result<Vec<f32>, Infallible> {
        let (mut sum, factor) = (self.pool.take(self.values.len()), factor as f32);
        sum.iter_mut().zip(self.values).for_each(|(sum, value)| *sum = factor * value);
        Ok(sum)
    }

    fn add_to(&self, sum: &mut Vec<f32>, factor: f64) -> Result<(), Infallible> {
        let factor = factor as f32;
        sum.iter_mut().zip(self.values).for_each(|(sum, value)| *sum += factor * value);
        Ok(())
    }

    fn merge(&self, left: &mut Vec<f32>, right: Vec<f32>) -> Result<(), Infallible> {
        left.iter_mut().zip(&right).for_each(|(left, right)| *left += right);
        self.pool.give(right);
        Ok(())
    }
}

/// What a worker knows of one of its micro-batches.
#[derive(Clone, Serialize, Deserialize)]
struct Tally {
    number: u64,
    weight: f64,
    /// The length of its gradient, once it has one.
    gradient: Option<usize>,
    metrics: BTreeMap<String, f64>,
}

/// What a member says at the commit.
#[derive(Serialize, Deserialize)]
struct Note {
    tallies: Vec<Tally>,
    skips: bool,
}

/// One worker's part of a step.
pub(crate) struct Accumulator {
    exact: bool,
    tallies: Vec<Tally>,
    sums: WeightedSums<Vec<f32>>,
    pool: Pool,
}

/// The whole step's result, the same on every member.
#[derive(Default)]
pub(crate) struct Reduced {
    pub gradient: Vec<f32>,
    pub metrics: BTreeMap<String, f64>,
    pub weight: f64,
    pub is_skipped: bool,
}

impl Accumulator {
    pub fn new(exact: bool, pool: Pool) -> Accumulator {
        Accumulator { exact, tallies: Vec::new(), sums: WeightedSums::new(exact), pool }
    }

    /// How many micro-batches this worker has begun.
    pub fn len(&self) -> usize {
        self.tallies.len()
    }

    /// Whether the program has given it a gradient or a metric.
    pub fn has_results(&self) -> bool {
        self.tallies.iter().any(|tally| tally.gradient.is_some() || !tally.metrics.is_empty())
    }

    pub fn begin_batch(&mut self, number: u64, weight: f64) {
        self.tallies.push(Tally { number, weight, gradient: None, metrics: BTreeMap::new() });
    }

    /// Gives another weight to the micro-batch that this worker took at `position`.
    pub fn set_weight(&mut self, position: usize, weight: f64) -> Result<(), String> {
        let tally =
            self.tallies.get_mut(position).ok_or_else(|| format!("no micro-batch was taken at position {position}"))?;
        if tally.gradient.is_some() || !(0.0..=f64::from(f32::MAX)).contains(&weight) {
            return Err(format!("weight({weight}) must be finite, at least 0, and before add_gradient()"));
        }
        tally.weight = weight;
        Ok(())
    }

    pub fn record(&mut self, position: usize, name: &str, mean: f64) {
        self.tallies.get_mut(position).map(|tally| tally.metrics.insert(name.into(), mean));
    }

    pub fn forget_metrics(&mut self) {
        self.tallies.iter_mut().for_each(|tally| tally.metrics.clear());
    }

    /// Adds the mean gradient of the latest micro-batch.
    pub fn add(&mut self, gradient: &[f32]) -> Result<(), String> {
        let expected = self.sums.sums().first().map_or(gradient.len(), Vec::len);
        let tally = self.tallies.last_mut().expect("the caller is in a micro-batch");
        if tally.gradient.is_some() {
            return Err("this micro-batch has a gradient already; add them up and pass the sum".into());
        }
        if gradient.len() != expected {
            return Err(format!("this gradient has {} elements, and the one before had {expected}", gradient.len()));
        }
        tally.gradient = Some(gradient.len());
        // Rounded here, so that a weight which is 0 in `f32` counts for nothing.
        let factor = f64::from(WEIGHTING.factor(tally.weight) as f32);
        let Ok(()) = self.sums.add(tally.number, factor, &Gradient { values: gradient, pool: &self.pool });
        Ok(())
    }

    /// Reduces the parts of all members. Together they must be the step's `total` micro-batches; or if `abreast`
    /// adjacent members work side by side, that many passes. Those have only weights and metrics. All learn whether
    /// any member `skips` the update.
    pub fn reduce(&self, call: &mut Call<'_>, total: u64, abreast: usize, skips: bool) -> collectives::Result<Reduced> {
        let signature = format!("commit({total} micro-batches{})", if self.exact { ", exact" } else { "" });
        let note = Note { tallies: self.tallies.clone(), skips };
        let sum = call.begin_sum(&signature, note, self.sums.sums(), self.exact && abreast == 1)?;
        let (parts, is_skipped) = (sum.notes(), sum.notes().iter().any(|note| note.skips));
        let mut in_order = Vec::from_iter(parts.iter().flat_map(|note| &note.tallies));
        in_order.sort_by_key(|tally| tally.number);
        let tallies = || in_order.iter().copied();
        let len = tallies().next().and_then(|tally| tally.gradient);
        if in_order.len() as u64 != total.saturating_mul(abreast as u64) || tallies().any(|tally| tally.gradient != len)
        {
            let describe = |tally: &Tally| tally.gradient.map_or("none".into(), |len| len.to_string());
            return Err(call.mismatch(|rank| {
                let lens: Vec<_> = parts[rank].tallies.iter().map(describe).collect();
                format!("has micro-batches whose gradients have lengths [{}]", lens.join(", "))
            }));
        }

        // Sums over the global order of micro-batches, so they do not depend on the workers either.
        let mut sums: BTreeMap<&String, (f64, f64)> = BTreeMap::new();
        for tally in tallies().filter(|tally| tally.weight > 0.0) {
            for (name, value) in &tally.metrics {
                let (sum, weight) = sums.entry(name).or_default();
                (*sum, *weight) = (*sum + tally.weight * value, *weight + tally.weight);
            }
        }
        let metrics = sums.into_iter().map(|(name, (sum, weight))| (name.clone(), sum / weight)).collect();
        let weight = tallies().map(|tally| tally.weight).sum();
        let Some(len) = len else { return Ok(Reduced { gradient: Vec::new(), metrics, weight, is_skipped }) };

        // The terms stay as they are, for the next attempt if this one is aborted.
        let mut gradient = self.pool.take(len);
        if self.tallies.is_empty() {
            gradient.fill(0.0);
        }
        call.finish_sum(sum, self.sums.sums(), &mut gradient)?;
        let divisor = WEIGHTING.divisor(weight) as f32;
        gradient.iter_mut().for_each(|sum| *sum /= divisor);
        Ok(Reduced { gradient, metrics, weight, is_skipped })
    }
}

impl Drop for Accumulator {
    fn drop(&mut self) {
        self.sums.take().into_iter().for_each(|sum| self.pool.give(sum));
    }
}
