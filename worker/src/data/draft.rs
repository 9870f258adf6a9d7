//! The members' search for a step's layout. Each reads its own lanes as the layout asks, and all learn what the others
//! have found, until that leaves the layout as it is. In most steps it does so at once.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};

use super::cursors::{Cursor, Cursors, Reading};
use super::layout::{Demand, Layout, Piece};

/// What a member says.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Note {
    pub demand: Demand,
    pub readings: Vec<Reading>,
    /// What its micro-batches need of other members' lanes.
    pub wants: Vec<Piece>,
}

#[derive(Clone, Debug)]
pub struct Draft {
    before: Cursors,
    demand: Demand,
    ends: Vec<Option<u64>>,
    /// `None` until lane 0 has shown it.
    is_whole: Option<bool>,
    layout: Layout,
    /// The latest readings, by lane.
    read: BTreeMap<u64, Cursor>,
}

impl Draft {
    /// If the source `may_be_whole`, each epoch opens lane 0 before any other.
    pub fn new(before: Cursors, demand: Demand, may_be_whole: bool) -> Draft {
        let ends = before.lanes.iter().map(|cursor| cursor.end).collect();
        let is_whole = (!may_be_whole || before.lanes.len() == 1 || !before.is_at_start()).then_some(before.is_whole);
        let mut draft = Draft { before, demand, ends, is_whole, layout: Layout::default(), read: BTreeMap::new() };
        draft.layout = draft.lay_out();
        draft
    }

    fn lay_out(&self) -> Layout {
        if self.is_whole.is_none() {
            return Layout::first_look();
        }
        let positions = Vec::from_iter(self.before.lanes.iter().map(|cursor| cursor.at.position));
        let asks_all = self.before.is_at_start() && !self.is_whole();
        Layout::new(&positions, &self.ends, self.before.step, self.demand, asks_all)
    }

    pub fn before(&self) -> &Cursors {
        &self.before
    }

    pub fn demand(&self) -> Demand {
        self.demand
    }

    pub fn layout(&self) -> &Layout {
        &self.layout
    }

    pub fn is_whole(&self) -> bool {
        self.is_whole == Some(true)
    }

    /// The cursor that the lane's owner has reported.
    pub fn reading(&self, lane: u64) -> Option<&Cursor> {
        self.read.get(&lane)
    }

    /// Takes in all members' readings, and says whether the layout stands.
    pub fn learn(&mut self, readings: impl Iterator<Item = Reading>) -> Result<bool, String> {
        self.read.clear();
        for Reading { lane, cursor, is_whole } in readings {
            if *self.is_whole.get_or_insert(is_whole) {
                self.ends[1..].fill(Some(0));
            }
            let end = self.ends.get_mut(lane as usize).ok_or("a member has read a lane that the stream lacks")?;
            *end = end.or(cursor.end);
            self.read.insert(lane, cursor);
        }
        if let Some(ask) = self.layout.asks.iter().find(|ask| !self.read.contains_key(&ask.lane)) {
            return Err(format!("no member has read lane {}", ask.lane));
        }
        let layout = self.lay_out();
        Ok(std::mem::replace(&mut self.layout, layout) == self.layout)
    }

    /// Why the layout that stands makes no step.
    pub fn problem(&self) -> Option<String> {
        let (epoch, samples, wanted) = (self.before.epoch, self.layout.samples(), self.demand.samples);
        match samples {
            0 if epoch == 0 => Some("the stream is empty".into()),
            0 => {
                Some(format!("the stream is empty in epoch {epoch}; it must start afresh each time that it is opened"))
            }
            // Later in an epoch, the step wants more than it was expected to. It is then short, and nothing is lost.
            _ if samples < wanted && self.demand.next.is_some() && self.before.is_at_start() => {
                Some(format!("drop_last leaves nothing of {samples} samples at a global batch of {wanted}"))
            }
            _ => None,
        }
    }

    /// The cursors once the step has committed.
    pub fn after(&self) -> Cursors {
        let mut after = Cursors { is_whole: self.is_whole(), ..self.before.clone() };
        for ask in &self.layout.asks {
            let cursor = &mut after.lanes[ask.lane as usize];
            self.read.get(&ask.lane).into_iter().for_each(|read| cursor.follow(read.clone()));
            cursor.at.position = ask.upto;
        }
        after.lanes.iter_mut().zip(&self.ends).for_each(|(cursor, &end)| cursor.end = end);
        after.after_step(self.layout.ends_epoch)
    }

    /// What the next step of this epoch will probably ask for. Only its layout means anything.
    pub fn forecast(&self, demand: Demand) -> Option<Draft> {
        (!self.layout.ends_epoch).then(|| Draft::new(self.after(), demand, false))
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::data::Mark;
    use crate::data::shuffle::mix;

    /// Each step's samples in one epoch. Readers that `look_ahead` know of ends before they are asked.
    fn epoch(lengths: &[u64], demand: Demand, look_ahead: u64) -> Vec<Vec<(u64, u64)>> {
        let (mut cursors, mut steps) = (Cursors::at_start(0, 0, lengths.len()), Vec::new());
        while cursors.epoch == 0 {
            let mut draft = Draft::new(cursors, demand, true);
            loop {
                let readings = Vec::from_iter(draft.layout().asks.iter().map(|ask| {
                    let length = lengths[ask.lane as usize];
                    let at = Mark { position: ask.upto.min(length), digest: 0 };
                    let cursor = Cursor { at, anchor: None, end: (length <= ask.peek + look_ahead).then_some(length) };
                    Reading { lane: ask.lane, cursor, is_whole: false }
                }));
                if draft.learn(readings.into_iter()).unwrap() {
                    break;
                }
            }
            if draft.problem().is_some() {
                break;
            }
            let pieces = draft.layout().pieces(0..demand.samples).into_iter();
            steps.push(pieces.flat_map(|piece| (piece.start..piece.end).map(move |at| (piece.lane, at))).collect());
            cursors = draft.after();
        }
        steps
    }

    #[test]
    fn any_lanes_give_each_sample_once_in_full_steps_however_far_readers_look_ahead() {
        for seed in 0..3000 {
            let number = |which: u64, below: u64| mix(seed, which) % below;
            let lengths = Vec::from_iter((0..=number(0, 9)).map(|lane| number(10 + lane, 30).saturating_sub(6)));
            let (samples, total) = (1 + number(1, 16), lengths.iter().sum::<u64>());
            let demand = Demand { samples, micro_batch: 1 + number(2, 5), next: None };
            let steps = epoch(&lengths, demand, 0);
            assert_eq!(steps, epoch(&lengths, demand, number(3, 40)));
            assert_eq!(steps.len() as u64, total.div_ceil(samples));
            assert!(steps.iter().rev().skip(1).all(|step| step.len() as u64 == samples));
            let mut all = steps.concat();
            all.sort_by_key(|&(lane, _)| lane);
            assert!(
                all.into_iter().eq((0..).zip(&lengths).flat_map(|(lane, &len)| (0..len).map(move |at| (lane, at))))
            );
            let dropping = epoch(&lengths, Demand { next: Some(samples), ..demand }, 0);
            assert_eq!(dropping, steps[..(total / samples) as usize]);
        }
    }
}
