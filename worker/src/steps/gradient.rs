//! The weighted mean of a step's gradients and metrics, over micro-batches that different workers hold.

use std::collections::BTreeMap;
use std::ops::Range;
use std::sync::Arc;

use parking_lot::Mutex;
use reknit_collectives::{self as collectives, Call, Order};
use serde::{Deserialize, Serialize};

/// Gradient buffers that are not in use, so that a step allocates none.
#[derive(Clone, Default)]
pub(super) struct Pool(Arc<Mutex<Vec<Vec<f32>>>>);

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

/// What a worker knows of one of its micro-batches.
#[derive(Clone, Serialize, Deserialize)]
pub(super) struct Tally {
    pub weight: f64,
    /// The length of its gradient, once it has one.
    pub gradient: Option<usize>,
    pub metrics: BTreeMap<String, f64>,
}

/// One worker's part of a step.
pub(super) struct Accumulator {
    exact: bool,
    first: u64,
    pub tallies: Vec<Tally>,
    /// Weighted sums: one for each of `blocks` in exact mode, and otherwise at most one.
    sums: Vec<Vec<f32>>,
    blocks: Vec<Range<u64>>,
    pool: Pool,
}

/// The whole step's result, the same on every member.
#[derive(Default)]
pub(super) struct Reduced {
    pub gradient: Vec<f32>,
    pub metrics: BTreeMap<String, f64>,
    pub weight: f64,
}

impl Accumulator {
    /// For the micro-batches from number `first` on.
    pub fn new(exact: bool, first: u64, pool: Pool) -> Accumulator {
        Accumulator { exact, first, tallies: Vec::new(), sums: Vec::new(), blocks: Vec::new(), pool }
    }

    /// Adds the mean gradient of the latest micro-batch.
    pub fn add(&mut self, gradient: &[f32]) -> Result<(), String> {
        let leaf = self.first + self.tallies.len() as u64 - 1;
        let expected = self.sums.first().map_or(gradient.len(), Vec::len);
        let tally = self.tallies.last_mut().expect("the caller is in a micro-batch");
        if tally.gradient.is_some() {
            return Err("this micro-batch has a gradient already; add them up and pass the sum".into());
        }
        if gradient.len() != expected {
            return Err(format!("this gradient has {} elements, and the one before had {expected}", gradient.len()));
        }
        tally.gradient = Some(gradient.len());
        // The mean over nothing is NaN, and must still count for nothing.
        let weight = tally.weight as f32;
        let weighted = gradient.iter().map(|&value| if weight == 0.0 { 0.0 } else { weight * value });

        let mut merges = if self.exact { Order::push(&mut self.blocks, leaf..leaf + 1) } else { self.sums.len() as u8 };
        match self.sums.last_mut().filter(|_| merges > 0) {
            Some(sum) => sum.iter_mut().zip(weighted).for_each(|(sum, value)| *sum += value),
            None => {
                let mut sum = self.pool.take(gradient.len());
                sum.iter_mut().zip(weighted).for_each(|(sum, value)| *sum = value);
                self.sums.push(sum);
            }
        }
        while merges > 1 {
            let (right, last) = (self.sums.pop().unwrap_or_default(), self.sums.len() - 1);
            self.sums[last].iter_mut().zip(&right).for_each(|(left, right)| *left += right);
            self.pool.give(right);
            merges -= 1;
        }
        Ok(())
    }

    /// Reduces the parts of all members. Together they must be the step's `total` micro-batches.
    pub fn reduce(&mut self, call: &mut Call<'_>, total: u64) -> collectives::Result<Reduced> {
        let signature = format!("commit({total} micro-batches{})", if self.exact { ", exact" } else { "" });
        let sum = call.begin_sum(&signature, self.tallies.clone(), &self.sums, self.exact)?;
        let parts = sum.notes();
        let tallies = || parts.iter().flatten();
        let len = tallies().next().and_then(|tally| tally.gradient);
        if tallies().count() as u64 != total || tallies().any(|tally| tally.gradient != len) {
            let describe = |tally: &Tally| tally.gradient.map_or("none".into(), |len| len.to_string());
            return Err(call.mismatch(|rank| {
                let lens: Vec<_> = parts[rank].iter().map(describe).collect();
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
        let Some(len) = len else { return Ok(Reduced { gradient: Vec::new(), metrics, weight }) };

        let own = if self.exact { None } else { self.sums.pop() };
        let mut gradient = own.unwrap_or_else(|| self.pool.take(len));
        if self.tallies.is_empty() {
            gradient.fill(0.0);
        }
        call.finish_sum(sum, &self.sums, &mut gradient)?;
        if weight > 0.0 {
            gradient.iter_mut().for_each(|sum| *sum /= weight as f32);
        }
        Ok(Reduced { gradient, metrics, weight })
    }
}

impl Drop for Accumulator {
    fn drop(&mut self) {
        self.sums.drain(..).for_each(|sum| self.pool.give(sum));
    }
}
