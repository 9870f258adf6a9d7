//! The properties of a layout of pieces, over random models, clusters and changes of view.

use std::collections::{BTreeMap, BTreeSet};

use fastrand::Rng;
use reknit_protocol::placement::{Keepers, Taker};
use reknit_protocol::{Incarnation, Seat, ViewId};

const SEEDS: u64 = 300;

struct Case {
    random: Rng,
    sizes: Vec<u64>,
    copies: usize,
    takers: Vec<Taker>,
    keepers: Keepers,
    next_id: u64,
}

impl Case {
    /// A model of equal slices, their remainders, and small and frozen parameters. `hosts` gives each worker's.
    fn new(seed: u64, hosts: impl Fn(&mut Rng) -> Vec<usize>) -> Case {
        let mut random = Rng::with_seed(seed);
        let size =
            |random: &mut Rng| [1 << 20, 1 << 20, random.u64(..1 << 20), random.u64(..4096), 0][random.usize(..5)];
        let sizes = (0..random.usize(400..900)).map(|_| size(&mut random)).collect();
        let (copies, hosts) = (random.usize(1..=3), hosts(&mut random));
        let mut case = Case { random, sizes, copies, takers: Vec::new(), keepers: Keepers::default(), next_id: 0 };
        hosts.into_iter().for_each(|host| case.join(host));
        case.place();
        case
    }

    fn join(&mut self, host: usize) {
        self.next_id += 1;
        self.takers.push(Taker { seat: Seat { since: ViewId(1), incarnation: Incarnation(self.next_id) }, host });
    }

    /// Lays the pieces out again, and gives the bytes that takers have got.
    fn place(&mut self) -> u64 {
        let new = self.keepers.placed(&self.sizes, self.copies, &self.takers, 7);
        let gained = |piece: usize| {
            let old = self.keepers.of(piece).unwrap_or_default();
            new.of(piece).unwrap().iter().filter(|seat| !old.contains(seat)).count() as u64 * self.sizes[piece]
        };
        let moved = (0..self.sizes.len()).map(gained).sum();
        self.keepers = new;
        moved
    }

    fn loads(&self) -> BTreeMap<Seat, u64> {
        let mut loads: BTreeMap<_, _> = self.takers.iter().map(|taker| (taker.seat, 0)).collect();
        for (piece, size) in self.sizes.iter().enumerate() {
            self.keepers.of(piece).unwrap().iter().for_each(|seat| *loads.entry(*seat).or_default() += size);
        }
        loads
    }

    fn fair_share(&self) -> u64 {
        self.sizes.iter().sum::<u64>() * self.copies.min(self.takers.len()) as u64 / self.takers.len() as u64
    }

    fn check_copies_and_hosts(&self) {
        let hosts: BTreeMap<_, _> = self.takers.iter().map(|taker| (taker.seat, taker.host)).collect();
        let (copies, all) = (self.copies.min(hosts.len()), hosts.values().collect::<BTreeSet<_>>().len());
        for keepers in (0..self.sizes.len()).map(|piece| self.keepers.of(piece).unwrap()) {
            assert_eq!(keepers.iter().collect::<BTreeSet<_>>().len(), copies);
            assert_eq!(keepers.iter().map(|seat| hosts[seat]).collect::<BTreeSet<_>>().len(), copies.min(all));
        }
    }

    fn check_balance(&self) {
        let (most, fair) = (*self.loads().values().max().unwrap(), self.fair_share());
        assert!(most <= fair + fair / 16 + (1 << 20), "{most} bytes, where {fair} would be fair");
    }
}

fn uneven_hosts(random: &mut Rng) -> Vec<usize> {
    let hosts = random.usize(1..6);
    (0..random.usize(1..14)).map(|_| random.usize(..hosts)).collect()
}

/// One host, or enough equal ones that no host has to keep more than its share.
fn even_hosts(random: &mut Rng) -> Vec<usize> {
    let hosts = [1, 5, 6, 8][random.usize(..4)];
    let workers = if hosts == 1 { random.usize(3..20) } else { hosts * random.usize(1..4) };
    (0..workers).map(|worker| worker % hosts).collect()
}

#[test]
fn every_piece_has_its_copies_on_different_hosts_through_any_changes() {
    for seed in 0..SEEDS {
        let mut case = Case::new(seed, uneven_hosts);
        for _ in 0..6 {
            case.check_copies_and_hosts();
            assert_eq!(case.place(), 0, "a layout that is settled moves again");
            let Case { random, takers, sizes, .. } = &mut case;
            let survivor = takers[0];
            takers.retain(|&taker| taker == survivor || random.u8(..4) > 0);
            sizes.extend((0..random.usize(..3)).map(|_| 1000));
            for _ in 0..case.random.usize(..4) {
                let host = case.random.usize(..7);
                case.join(host);
            }
            case.place();
        }
    }
}

#[test]
fn bytes_stay_balanced_and_a_change_moves_little_more_than_it_must() {
    for seed in 0..SEEDS {
        let mut case = Case::new(seed, even_hosts);
        case.check_balance();
        let (before, victim) = (case.loads(), case.takers[case.random.usize(..case.takers.len())]);
        let (kind, has_hosts) = (case.random.usize(..5), case.takers.iter().any(|taker| taker.host != 0));
        match kind {
            0 | 1 => case.takers.retain(|&taker| taker != victim),
            2 if has_hosts => case.takers.retain(|taker| taker.host != victim.host),
            _ => {}
        }
        (0..[0, 1, 0, 1, 3][kind]).for_each(|turn| case.join(victim.host + 9 * turn * usize::from(has_hosts)));
        let moved = case.place();
        case.check_balance();
        // Each taker has to get what it lacks of its share.
        let lacks = |taker: &Taker| case.fair_share().saturating_sub(before.get(&taker.seat).copied().unwrap_or(0));
        let least: u64 = case.takers.iter().map(lacks).sum();
        assert!(moved <= least + least / 2, "seed {seed}: {moved} bytes have moved, and {least} had to");
    }
}

#[test]
fn a_lost_workers_pieces_are_sent_by_many_and_each_by_one_that_has_it() {
    let mut case = Case::new(1, |_| (0..12).collect());
    (case.copies, case.keepers) = (2, Keepers::default());
    case.place();
    let victim = case.takers.remove(3).seat;
    let old = case.keepers.among(|seat| seat != victim);
    case.place();
    let handoffs = old.handoffs(&case.keepers, &case.sizes, &[]).unwrap();
    assert!(handoffs.iter().all(|one| old.of(one.piece).unwrap().contains(&one.sender)));
    assert!(handoffs.iter().map(|one| one.sender).collect::<BTreeSet<_>>().len() >= 9);
    assert!(old.among(|_| false).handoffs(&case.keepers, &case.sizes, &[]).is_err());
}

#[test]
fn thousands_of_workers_share_a_large_model() {
    let mut case = Case::new(0, |_| (0..2048).map(|worker| worker / 8).collect());
    (case.sizes, case.copies, case.keepers) = (vec![1 << 20; 20_000], 2, Keepers::default());
    case.place();
    case.takers.truncate(2040);
    assert!(case.place() <= 160 << 20);
    case.check_copies_and_hosts();
    case.check_balance();
}
