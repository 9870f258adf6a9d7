//! How far a map has come in each lane of a stream, and who reads which. Every member keeps the same.

use serde::{Deserialize, Serialize};

use crate::data::{Cursor, Reading};

/// A result's key has its lane above this many bits, and the position of its first sample in them.
const POSITION_BITS: u32 = 47;

/// Where the result of the batch at `position` goes among the others.
pub(super) fn key(lane: u64, position: u64) -> u64 {
    lane << POSITION_BITS | position
}

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
struct Entry {
    cursor: Cursor,
    /// The first rank of the replica that has it open.
    holder: Option<String>,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub(super) struct LaneBook {
    lanes: Vec<Entry>,
    /// Whether lane 0 has all of the stream; `None` until it has shown that.
    is_whole: Option<bool>,
}

impl LaneBook {
    pub fn new(lanes: u64, may_be_whole: bool) -> LaneBook {
        LaneBook { lanes: vec![Entry::default(); lanes as usize], is_whole: (!may_be_whole).then_some(false) }
    }

    pub fn is_whole(&self) -> Option<bool> {
        self.is_whole
    }

    pub fn cursor(&self, lane: u64) -> &Cursor {
        &self.lanes[lane as usize].cursor
    }

    /// Whether the result with this key is of samples that are done.
    pub fn covers(&self, key: u64) -> bool {
        let lane = key >> POSITION_BITS;
        self.lanes.get(lane as usize).is_some_and(|entry| key < self::key(lane, entry.cursor.at.position))
    }

    /// How many lanes are done, and how many there are, without the empty ones.
    pub fn done(&self) -> (u64, u64) {
        let cursors = self.lanes.iter().map(|entry| &entry.cursor).filter(|cursor| cursor.end != Some(0));
        (cursors.clone().filter(|cursor| cursor.is_dry()).count() as u64, cursors.count() as u64)
    }

    /// Each member's lanes for one round. `members` has the name of each that works, and how many it reads at a time. A
    /// lane stays with its holder. `chosen` gives the rank that must get a free one, if any.
    pub fn deal(&mut self, members: &[Option<(&str, u64)>], chosen: impl Fn(u64) -> Option<usize>) -> Vec<Vec<u64>> {
        let known = if self.is_whole.is_some() { self.lanes.len() } else { 1 };
        let (mut hands, mut free) = (vec![Vec::new(); members.len()], Vec::new());
        for (lane, entry) in (0..).zip(&mut self.lanes[..known]).filter(|(_, entry)| !entry.cursor.is_dry()) {
            let holds =
                |member: &Option<(&str, u64)>| member.is_some_and(|(name, _)| entry.holder.as_deref() == Some(name));
            match members.iter().position(holds) {
                Some(rank) => hands[rank].push(lane),
                None => free.push((lane, entry)),
            }
        }
        for (lane, entry) in free {
            let has_room = |&rank: &usize| members[rank].is_some_and(|(_, most)| (hands[rank].len() as u64) < most);
            let rank =
                chosen(lane).or_else(|| (0..members.len()).filter(has_room).min_by_key(|&rank| hands[rank].len()));
            entry.holder = rank.and_then(|rank| members[rank]).map(|(name, _)| name.into());
            rank.into_iter().for_each(|rank| hands[rank].push(lane));
        }
        hands
    }

    /// Takes in a holder's reading, and says whether the lane has moved on.
    pub fn follow(&mut self, reading: &Reading) -> bool {
        if *self.is_whole.get_or_insert(reading.is_whole) {
            self.lanes[1..].iter_mut().for_each(|entry| entry.cursor.end = Some(0));
        }
        let Some(Entry { cursor, .. }) = self.lanes.get_mut(reading.lane as usize) else { return false };
        let before = cursor.at;
        cursor.follow(reading.cursor.clone());
        cursor.at != before
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn lanes_stay_with_their_holders_and_wait_for_the_first_look() {
        let mut book = LaneBook::new(5, true);
        let [a, b, c] = [Some(("a", 2)), Some(("b", 2)), Some(("c", 1))];
        assert_eq!(book.deal(&[a, b], |_| None), [vec![0], vec![]]);
        book.follow(&Reading { lane: 0, cursor: Cursor::default(), is_whole: false });
        assert_eq!(book.deal(&[a, b], |_| None), [[0, 2], [1, 3]]);
        assert_eq!(book.deal(&[None, b, c], |_| None), [vec![], vec![1, 3], vec![0]]);
    }
}
