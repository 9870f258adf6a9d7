//! Which batches of a map are done, and who takes which next. Every member keeps the same one.

use std::cmp::Reverse;
use std::collections::{BTreeMap, BTreeSet, BinaryHeap};
use std::time::Duration;

use serde::{Deserialize, Serialize};

use super::lanes::LaneBook;
use crate::data::Reading;
use crate::digest::digest;

/// A batch is given up when this many workers have died with it, or this many have failed on it.
const DEATHS: u8 = 3;
const FAILURES: usize = 2;
/// The most batches that one worker is dealt in a round.
const HAND: usize = 4096;

/// What a member says before a round.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub(super) struct Progress {
    pub rounds: u64,
    pub history: u64,
    /// Its time for one batch, once it has done one.
    pub pace: Option<Duration>,
    /// False once its own code has failed.
    pub works: bool,
    /// How many lanes of a stream it reads at a time.
    pub lanes: u64,
}

/// What a member says after a round, beside its results.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub(super) struct Report {
    /// How far it has come in its hand.
    pub done: usize,
    pub failed: Option<(u64, String)>,
    /// The batches whose results it sends.
    pub batches: Vec<u64>,
    /// How far it has come in the lanes of a stream. Its hand, and what has failed, are then lanes too.
    pub readings: Vec<Reading>,
}

impl Progress {
    /// That of a replica of `size` together. It takes no work unless all of its `ranks` are there and do.
    pub fn of_replica(ranks: &[Progress], size: usize) -> Progress {
        let works = ranks.len() == size && ranks.iter().all(|rank| rank.works);
        Progress { pace: ranks.iter().filter_map(|rank| rank.pace).max(), works, ..ranks[0].clone() }
    }
}

impl Report {
    /// That of a replica's named `ranks` together, after the name of the one that has failed, or else of the first.
    pub fn of_replica<'a>(ranks: impl Iterator<Item = (&'a str, &'a Report)> + Clone) -> (String, Report) {
        let done = ranks.clone().map(|(_, own)| own.done).min().unwrap_or(0);
        let of_lane = |first: &Reading| {
            let each = ranks.clone().map(|(_, own)| own.readings.iter().find(|reading| reading.lane == first.lane));
            each.min_by_key(|reading| reading.map(|reading| reading.cursor.at.position)).flatten().cloned()
        };
        let readings = ranks.clone().take(1).flat_map(|(_, first)| &first.readings).filter_map(of_lane).collect();
        let speaker = ranks.min_by_key(|(_, own)| own.failed.is_none());
        let (name, failed) = speaker.map(|(name, own)| (name.into(), own.failed.clone())).unwrap_or_default();
        (name, Report { done, failed, batches: Vec::new(), readings })
    }
}

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub(super) struct Ledger {
    pub rounds: u64,
    /// A digest of all rounds so far.
    pub history: u64,
    /// Batches from this one on have never been dealt.
    fresh: u64,
    /// The earlier ones that are not done.
    returned: BTreeSet<u64>,
    deaths: BTreeMap<u64, u8>,
    /// The rank that the last worker to be lost had.
    last_lost: usize,
    failures: BTreeMap<u64, Vec<String>>,
    /// Of a stream. Deaths and failures are then counted by lane.
    lanes: Option<LaneBook>,
}

/// How long a round's work should last. Members wait for each other's last batch, so it has many of the slowest.
pub(super) fn slice(members: &[Progress]) -> Duration {
    let slowest = members.iter().filter(|member| member.works).filter_map(|member| member.pace).max();
    (slowest.unwrap_or_default().saturating_mul(10)).clamp(Duration::from_millis(200), Duration::from_secs(20))
}

impl Ledger {
    pub fn new(lanes: Option<LaneBook>) -> Ledger {
        Ledger { lanes, ..Ledger::default() }
    }

    pub fn lanes(&self) -> Option<&LaneBook> {
        self.lanes.as_ref()
    }

    pub fn done(&self) -> u64 {
        self.fresh - self.returned.len() as u64
    }

    pub fn deaths_with(&self, batch: u64) -> u8 {
        self.deaths.get(&batch).copied().unwrap_or(0)
    }

    /// Each member's batches for one round. The next batch goes to whoever would finish it first.
    pub fn deal(&mut self, total: u64, members: &[Progress], names: &[&str]) -> Vec<Vec<u64>> {
        let working = (0..members.len()).filter(|&rank| members[rank].works);
        // Work passes to the next rank, and so does a rolling shutdown. So a last try is at the other end.
        let farthest = working.clone().max_by_key(|rank| (2 * rank + 1).abs_diff(2 * self.last_lost));
        if let Some(lanes) = &mut self.lanes {
            let each = members.iter().zip(names).map(|(member, &name)| member.works.then_some((name, member.lanes)));
            return lanes.deal(&Vec::from_iter(each), |lane| {
                farthest.filter(|_| self.deaths.get(&lane) == Some(&(DEATHS - 1)))
            });
        }
        let slice = slice(members);
        // One that has not been timed is taken to be as fast as the fastest. The round's end stops it if it is not.
        let usual = members.iter().filter_map(|member| member.pace).min().unwrap_or(slice / 8);
        let pace = |rank: usize| members[rank].pace.unwrap_or(usual).max(Duration::from_micros(1));
        let mut free: BinaryHeap<_> = working.map(|rank| Reverse((pace(rank), rank))).collect();
        let mut hands = vec![Vec::new(); members.len()];
        let last_try = self.returned.iter().copied().find(|&batch| self.deaths_with(batch) == DEATHS - 1);
        if let Some((batch, rank)) = last_try.zip(farthest) {
            self.returned.remove(&batch);
            hands[rank].push(batch);
            free.retain(|Reverse((_, other))| *other != rank);
        }
        while let Some(Reverse((end, rank))) = free.pop() {
            let Some(batch) = self.returned.first().copied().or((self.fresh < total).then_some(self.fresh)) else {
                break;
            };
            // A batch that was lost with a worker is dealt alone, so that another death can be put down to it.
            let suspect = self.deaths.contains_key(&batch);
            if suspect && !hands[rank].is_empty() {
                continue;
            }
            self.fresh += u64::from(!self.returned.remove(&batch));
            hands[rank].push(batch);
            if !suspect && hands[rank].len() < HAND && end < slice * 5 / 4 {
                free.push(Reverse((end + pace(rank), rank)));
            }
        }
        hands
    }

    /// Takes in what `worker` has made of its hand. Without a report, it was lost.
    pub fn settle(&mut self, (rank, worker): (usize, &str), hand: &[u64], report: Option<&Report>) {
        let passed = if let Some(lanes) = &mut self.lanes {
            let moved = report.iter().flat_map(|report| &report.readings).filter(|reading| lanes.follow(reading));
            moved.map(|reading| reading.lane).collect()
        } else {
            let (done, left) = hand.split_at(report.map_or(0, |report| report.done).min(hand.len()));
            self.returned.extend(left);
            done.to_vec()
        };
        passed.iter().for_each(|batch| _ = (self.deaths.remove(batch), self.failures.remove(batch)));
        match report {
            None => {
                self.last_lost = rank;
                hand.iter().for_each(|&batch| *self.deaths.entry(batch).or_default() += 1);
            }
            Some(Report { failed: Some((batch, error)), .. }) => {
                self.failures.entry(*batch).or_default().push(format!("{worker}: {error}"));
            }
            Some(_) => {}
        }
        self.history = digest(&(self.history, worker, hand, report));
    }

    /// A batch that is not worth another try, and why.
    pub fn hopeless(&self, anyone_works: bool) -> Option<(u64, String)> {
        let failed = self.failures.iter().find(|(_, errors)| errors.len() >= FAILURES || !anyone_works);
        let failed = failed.map(|(&batch, errors)| (batch, format!("failed on {}", errors.join("; and on "))));
        let deadly = self.deaths.iter().find(|&(_, &deaths)| deaths >= DEATHS);
        failed.or(deadly.map(|(&batch, deaths)| (batch, format!("was with {deaths} workers in a row when they died"))))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn member(milliseconds: u64) -> Progress {
        Progress { rounds: 0, history: 0, pace: Some(Duration::from_millis(milliseconds)), works: true, lanes: 1 }
    }

    #[test]
    fn hands_follow_speed_and_a_slow_worker_gets_none_of_the_tail() {
        let members = [member(1), member(4)];
        assert_eq!(Ledger::default().deal(50, &members, &[]).iter().map(Vec::len).collect::<Vec<_>>(), [40, 10]);
        assert_eq!(Ledger::default().deal(3, &members, &[]), [vec![0, 1, 2], vec![]]);
    }

    #[test]
    fn a_rolling_shutdown_does_not_follow_a_batch_to_its_last_try() {
        let mut ledger = Ledger::default();
        for size in [6, 5] {
            assert_eq!(ledger.deal(1, &vec![member(1); size], &[])[0], [0]);
            ledger.settle((0, "first"), &[0], None);
        }
        assert_eq!(ledger.deal(1, &vec![member(1); 4], &[]), [vec![], vec![], vec![], vec![0]]);
    }

    #[test]
    fn nor_does_it_follow_a_lane() {
        let (mut ledger, names) = (Ledger::new(Some(LaneBook::new(1, false))), ["a", "b", "c", "d", "e"]);
        for lost in 0..2 {
            assert_eq!(ledger.deal(0, &vec![member(1); 5 - lost], &names[lost..])[0], [0]);
            ledger.settle((0, names[lost]), &[0], None);
        }
        assert_eq!(ledger.deal(0, &vec![member(1); 3], &names[2..]), [vec![], vec![], vec![0]]);
    }

    #[test]
    fn a_lost_hand_is_dealt_again_one_by_one() {
        let (mut ledger, members) = (Ledger::default(), [member(1), member(1)]);
        let hands = ledger.deal(6, &members, &[]);
        ledger.settle((0, "a"), &hands[0], Some(&Report { done: 2, batches: vec![0, 2], ..Report::default() }));
        ledger.settle((1, "b"), &hands[1], None);
        assert_eq!((ledger.done(), ledger.deal(6, &members, &[])), (2, vec![vec![1], vec![3]]));
    }
}
