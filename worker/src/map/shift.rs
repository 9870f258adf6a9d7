//! One member's work on its hand, in one round of a map.

use std::collections::VecDeque;
use std::time::{Duration, Instant};

use super::lanes::{LaneBook, key};
use super::ledger::Report;
use super::packing::{DEPTH, NODES, Value, measure};
use super::settings::{Abreast, Map};
use super::work::{Batches, Lanes};
use crate::data::{Piece, Reading};
use crate::error::{Error, Failure, Result};
use crate::group::Groups;

pub(super) struct Shift<'a> {
    groups: &'a Groups,
    place: Abreast,
    start: Instant,
    slice: Duration,
    nodes: usize,
    done: Done,
}

/// What a shift has come to.
#[derive(Default)]
pub(super) struct Done {
    pub report: Report,
    pub values: Vec<Value>,
    /// Its time for one pass.
    pub pace: Option<Duration>,
    /// What the program's code has failed with.
    pub failure: Option<Failure>,
}

impl<'a> Shift<'a> {
    /// It ends when `slice` is over.
    pub fn new(groups: &'a Groups, place: Abreast, slice: Duration) -> Shift<'a> {
        Shift { groups, place, start: Instant::now(), slice, nodes: 0, done: Done::default() }
    }

    /// Inside a step, a loss may have broken off the round on a sibling alone.
    fn begins(&self, hand: &[u64]) -> Result<bool> {
        Ok(!hand.is_empty() && self.groups.siblings().agree(true)?)
    }

    /// Runs one pass, which is known by `number` if it fails, and says whether there is time for another. `work` gives
    /// the key and the result of a batch that is this rank's own.
    fn pass(&mut self, number: u64, work: impl FnOnce() -> Result<Option<(u64, Value)>, Failure>) -> Result<bool> {
        self.groups.set_in_batches(true);
        let outcome = work();
        self.groups.set_in_batches(false);
        if let Err(error) = outcome.and_then(|own| own.map_or(Ok(()), |(key, value)| self.keep(key, value))) {
            if let Some(released @ Error::Released(_)) = error.downcast_ref() {
                return Err(released.clone());
            }
            (self.done.report.failed, self.done.failure) = (Some((number, error.to_string())), Some(error));
            return self
                .groups
                .siblings()
                .meet_or_fail("the map has failed on this rank of its replica")
                .map(|()| false);
        }
        self.done.report.done += 1;
        let pace = *self.done.pace.insert(self.start.elapsed() / self.done.report.done as u32);
        self.groups.siblings().agree(self.start.elapsed() + pace / 2 <= self.slice && self.nodes < NODES)
    }

    fn keep(&mut self, key: u64, value: Value) -> Result<(), Failure> {
        let (nodes, depth) = measure(&value);
        if nodes >= NODES || depth > DEPTH {
            return Err(format!("a batch's result may have {NODES} parts, {DEPTH} levels deep").into());
        }
        self.nodes += nodes;
        if self.place.reports {
            self.done.values.push(value.try_map(&mut |tensor| tensor.to_host())?);
            self.done.report.batches.push(key);
        }
        Ok(())
    }

    /// Works through the passes in `hand`, of a map that has this many `batches`.
    pub fn on_batches<S>(
        mut self,
        map: &Map,
        batches: u64,
        hand: &[u64],
        state: &S,
        work: &mut dyn Batches<S>,
    ) -> Result<Done> {
        let Abreast { width, index, .. } = self.place;
        // A rank that is short of a batch repeats the pass's first, because the others need it in their collectives.
        let own = |pass: u64| Some(pass * width + index).filter(|&batch| batch < batches);
        let samples = |&pass: &u64| map.samples_of(own(pass).unwrap_or(pass * width));
        let (mut expected, mut goes_on) = (Some(hand.iter().map(samples).collect()), self.begins(hand)?);
        for pass in hand {
            goes_on = goes_on
                && self.pass(*pass, || {
                    expected.take().map_or(Ok(()), |batches| work.expect(batches))?;
                    let value = work.run(state, samples(pass))?;
                    Ok(own(*pass).map(|batch| (batch, value)))
                })?;
        }
        Ok(self.done)
    }

    /// Takes passes from the lanes in `hand`, in turns. All ranks of a replica read them.
    pub fn on_lanes<S>(
        mut self,
        batch: u64,
        book: &LaneBook,
        hand: &[u64],
        state: &S,
        work: &mut dyn Lanes<S>,
    ) -> Result<Done> {
        let Abreast { width, index, .. } = self.place;
        let mut turns = VecDeque::from_iter(hand.iter().map(|&lane| (lane, book.cursor(lane).clone())));
        let (mut held, mut goes_on) = (Some(hand), self.begins(hand)?);
        while goes_on && let Some((lane, mut cursor)) = turns.pop_front() {
            let (first, mut read) = (cursor.at.position, None);
            goes_on = self.pass(lane, || {
                held.take().map_or(Ok(()), |hand| work.hold(hand, book.is_whole() == Some(true)))?;
                let reading =
                    read.insert(work.read(lane, &cursor, first.saturating_add(width.saturating_mul(batch)))?);
                let last = reading.cursor.at.position;
                let own = Some(first.saturating_add(index.saturating_mul(batch))).filter(|&start| start < last);
                let start = own.unwrap_or(first);
                let piece = Piece { lane, start, end: last.min(start.saturating_add(batch)) };
                let value = (start < last).then(|| work.run(state, piece)).transpose()?;
                Ok(own.map(|start| key(lane, start)).zip(value))
            })? && book.is_whole().is_some();
            if let Some(reading) = read.filter(|_| self.done.failure.is_none()) {
                cursor.follow(reading.cursor.clone());
                self.note(reading);
                turns.extend((!cursor.is_dry()).then_some((lane, cursor)));
            }
        }
        Ok(self.done)
    }

    fn note(&mut self, reading: Reading) {
        match self.done.report.readings.iter_mut().find(|earlier| earlier.lane == reading.lane) {
            Some(earlier) => earlier.cursor.follow(reading.cursor),
            None => self.done.report.readings.push(reading),
        }
    }
}
