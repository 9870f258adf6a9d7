//! Which samples of which lanes make up a step.
//!
//! That depends on the cursors, the step and the lanes' lengths alone. A lane whose end is not known is taken to be long
//! enough, and a layout that the readers can fill is the one that knowing all lengths would have given. Results are part
//! of what a job computes, so they must never change.

use std::ops::Range;

use serde::{Deserialize, Serialize};

use super::indexed::even_part;
use crate::error::{Error, Result};

/// A layout lists every micro-batch that the step wants, however short the stream is.
const MOST_MICRO_BATCHES: u64 = 1 << 20;

/// What a step wants.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Demand {
    pub samples: u64,
    pub micro_batch: u64,
    /// If a short step is dropped: the samples that the next one wants.
    pub next: Option<u64>,
}

impl Demand {
    pub fn new(samples: u64, micro_batch: u64, next: Option<u64>) -> Result<Demand> {
        let most = samples.max(next.unwrap_or(0));
        if most.div_ceil(micro_batch.max(1)) > MOST_MICRO_BATCHES {
            let text =
                format!("a global batch of {most} has more than {MOST_MICRO_BATCHES} micro-batches; make it smaller");
            return Err(Error::Invalid(text));
        }
        Ok(Demand { samples, micro_batch, next })
    }
}

/// A run of one lane's samples.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct Piece {
    pub lane: u64,
    pub start: u64,
    pub end: u64,
}

/// What a lane's reader is to find out: the cursor at `upto`, and whether the lane goes on after `peek`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Ask {
    pub lane: u64,
    pub upto: u64,
    pub peek: u64,
}

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Layout {
    /// The global batch in order, each piece with the place in it at which it ends.
    pieces: Vec<(Piece, u64)>,
    pub asks: Vec<Ask>,
    pub ends_epoch: bool,
}

/// Which of `slots` micro-batches a lane mostly feeds. Whoever has that one in even shares owns the lane.
pub fn slot_of(lane: u64, lanes: u64, slots: u64) -> u64 {
    (u128::from(lane) * u128::from(slots) / u128::from(lanes)) as u64
}

/// Takes a step's samples, and moves `positions` on.
fn take(positions: &mut [u64], ends: &[Option<u64>], step: u64, samples: u64, micro_batch: u64) -> Vec<Piece> {
    let left = |lane: usize, positions: &[u64]| ends[lane].map_or(u64::MAX, |end| end.saturating_sub(positions[lane]));
    let live = Vec::from_iter((0..positions.len()).filter(|&lane| left(lane, positions) > 0));
    if live.is_empty() {
        return Vec::new();
    }
    let mut draw = |at: usize, most: u64| {
        let (lane, start) = (live[at], positions[live[at]]);
        positions[lane] += left(lane, positions).min(most);
        Piece { lane: lane as u64, start, end: positions[lane] }
    };
    // The micro-batches are spread evenly over the lanes, with an offset that gives each lane the same number of turns.
    let (slots, lanes) = (samples.div_ceil(micro_batch), live.len() as u128);
    let offset = u128::from(step) * u128::from(slots) % lanes;
    let firsts = Vec::from_iter((0..slots).map(|slot| {
        let at = ((u128::from(slot) * lanes + offset) / u128::from(slots)) as usize;
        let size = even_part(samples, slots, slot).count() as u64;
        (at, size, draw(at, size))
    }));
    let mut pieces = Vec::new();
    for (first, size, piece) in firsts {
        pieces.push(piece);
        // The following lanes make up for one that has run dry.
        let mut missing = size - (piece.end - piece.start);
        for at in (first + 1..live.len()).chain(0..first) {
            if missing == 0 {
                break;
            }
            let piece = draw(at, missing);
            missing -= piece.end - piece.start;
            pieces.push(piece);
        }
    }
    pieces.retain(|piece| piece.start < piece.end);
    // A lane's samples keep their order within the step.
    let mut next = Vec::from(&*positions);
    for piece in pieces.iter_mut().rev() {
        let (end, len) = (next[piece.lane as usize], piece.end - piece.start);
        (piece.start, piece.end, next[piece.lane as usize]) = (end - len, end, end - len);
    }
    pieces
}

impl Layout {
    /// With `asks_all`, lanes that the step does not touch are asked whether they have any samples.
    pub(super) fn new(positions: &[u64], ends: &[Option<u64>], step: u64, demand: Demand, asks_all: bool) -> Layout {
        let mut after = positions.to_vec();
        let pieces = take(&mut after, ends, step, demand.samples, demand.micro_batch);
        let mut peeks = after.clone();
        let ends_epoch = match demand.next {
            None => after.iter().zip(ends).all(|(&position, &end)| end == Some(position)),
            Some(next) => {
                let following = take(&mut peeks, ends, step + 1, next, demand.micro_batch);
                following.iter().map(|piece| piece.end - piece.start).sum::<u64>() < next
            }
        };
        let asked = (0..positions.len()).filter(|&lane| asks_all || peeks[lane] > positions[lane]);
        let asks = asked.map(|lane| Ask { lane: lane as u64, upto: after[lane], peek: peeks[lane] }).collect();
        let mut samples = 0;
        let placed = |piece: Piece| {
            samples += piece.end - piece.start;
            (piece, samples)
        };
        Layout { pieces: pieces.into_iter().map(placed).collect(), asks, ends_epoch }
    }

    /// One without samples, which asks only whether lane 0 has any.
    pub(super) fn first_look() -> Layout {
        Layout { asks: vec![Ask { lane: 0, upto: 0, peek: 0 }], ..Layout::default() }
    }

    pub fn samples(&self) -> u64 {
        self.pieces.last().map_or(0, |&(_, end)| end)
    }

    /// What a `part` of the global batch consists of.
    pub fn pieces(&self, part: Range<u64>) -> Vec<Piece> {
        let mut found: Vec<Piece> = Vec::new();
        for &(Piece { lane, start, end }, place) in
            &self.pieces[self.pieces.partition_point(|&(_, end)| end <= part.start)..]
        {
            let first = place - (end - start);
            if first >= part.end {
                break;
            }
            let (start, end) = (start + part.start.saturating_sub(first), end - place.saturating_sub(part.end));
            match found.last_mut() {
                Some(last) if last.lane == lane => last.end = end,
                _ => found.push(Piece { lane, start, end }),
            }
        }
        found
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn demand(samples: u64, micro_batch: u64) -> Demand {
        Demand { samples, micro_batch, next: None }
    }

    fn lanes_of(lanes: usize, step: u64, slots: u64) -> Vec<u64> {
        let layout = Layout::new(&vec![0; lanes], &vec![None; lanes], step, demand(slots, 1), false);
        (0..slots).map(|slot| layout.pieces(slot..slot + 1)[0].lane).collect()
    }

    #[test]
    fn the_order_is_fixed() {
        assert_eq!([0, 1, 2].map(|step| lanes_of(6, step, 3)), [[0, 2, 4], [1, 3, 5], [0, 2, 4]]);
        assert_eq!(lanes_of(2, 0, 4), [0, 0, 1, 1]);
        let layout = Layout::new(&[4, 4, 4], &[Some(5), Some(4), None], 1, demand(6, 3), false);
        let pieces = [(0, 4, 5), (2, 4, 9)].map(|(lane, start, end)| Piece { lane, start, end });
        assert_eq!(layout.pieces(0..6), pieces);
    }

    #[test]
    fn endless_lanes_get_equally_many_turns() {
        for (lanes, slots) in [(12, 8), (5, 8), (7, 3), (64, 8), (1, 4)] {
            let turns = Vec::from_iter((0..lanes as u64).flat_map(|step| lanes_of(lanes, step, slots)));
            assert!((0..lanes as u64).all(|lane| turns.iter().filter(|&&one| one == lane).count() as u64 == slots));
        }
    }
}
