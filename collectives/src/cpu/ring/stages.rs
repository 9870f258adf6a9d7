//! The arithmetic of one host's leaders, at each stage of a piece's way round the ring.
//!
//! A partial result has the type in which the reduction accumulates. In a fixed order it is a list instead: the sums of
//! the largest whole blocks among the leaves so far. Only siblings of the tree are added, so the bits do not change.

use std::ops::Range;

use crate::fold::{fold, fold_part, widening};
use crate::{Order, Reduction, Team};

/// One sum that a stage makes in a fixed order.
struct Sum {
    /// Its terms, as positions in the list of the partial result's sums and then the host's terms.
    terms: Vec<usize>,
    order: Order,
}

pub(super) struct Stages<'a> {
    reduction: Reduction<'a>,
    hosts: usize,
    contributors: usize,
    /// In a fixed order: for each stage, how many sums it is given, and those that it makes.
    sums: Vec<(usize, Vec<Sum>)>,
}

/// The largest whole blocks that `blocks` make up, in order.
fn joined(mut blocks: Vec<Range<u64>>) -> Vec<Range<u64>> {
    blocks.sort_by_key(|block| block.start);
    let mut stack = Vec::new();
    for block in blocks {
        Order::push(&mut stack, block);
    }
    stack
}

/// The sums of `blocks` that make each of `wanted`, which are in order.
fn sums(blocks: &[Range<u64>], wanted: &[Range<u64>]) -> Vec<Sum> {
    let mut terms = vec![Vec::new(); wanted.len()];
    for (term, block) in blocks.iter().enumerate() {
        terms[wanted.partition_point(|whole| whole.end <= block.start)].push(term);
    }
    let order = |terms: &[usize]| Order::of_runs(&[terms.iter().map(|&term| blocks[term].clone()).collect()]);
    terms.into_iter().map(|terms| Sum { order: order(&terms), terms }).collect()
}

impl<'a> Stages<'a> {
    pub fn new(team: &Team, reduction: Reduction<'a>) -> Stages<'a> {
        let (hosts, count) = (team.hosts(), team.hosts().count());
        let mut stages = Stages { reduction, hosts: count, contributors: team.size(), sums: Vec::new() };
        let Some(order) = reduction.order else { return stages };
        let held = |back: usize| {
            let ranks = hosts.ranks((hosts.place(team.rank()).0 + count - back) % count);
            ranks.iter().flat_map(|&rank| order.blocks_held(rank)).cloned()
        };
        let mut given = Vec::new();
        for stage in 0..count {
            if stage > 0 {
                given = joined(given.into_iter().chain(held(stage)).collect());
            }
            let blocks: Vec<_> = given.iter().cloned().chain(held(0)).collect();
            let wanted = if stages.is_last(stage) { Vec::from_iter(Some(0..u64::MAX)) } else { joined(blocks.clone()) };
            stages.sums.push((given.len(), sums(&blocks, &wanted)));
        }
        stages
    }

    pub fn is_last(&self, stage: usize) -> bool {
        stage + 1 == self.hosts
    }

    /// How many terms `rank` contributes.
    pub fn terms(&self, rank: usize) -> usize {
        self.reduction.order.map_or(1, |order| order.terms()[rank])
    }

    /// How many times as long as its piece the partial result is that `stage` is given.
    pub fn given(&self, stage: usize) -> usize {
        self.sums.get(stage).map_or(widening(self.reduction) * stage.min(1), |&(given, _)| given)
    }

    /// The same for the partial result that `stage` makes.
    pub fn made(&self, stage: usize) -> usize {
        self.sums.get(stage).map_or(widening(self.reduction), |(_, sums)| sums.len())
    }

    /// Reduces `partial` and the host's `terms` for a piece of `len` bytes. At the last stage `out` gets the result.
    pub fn reduce(&self, stage: usize, len: usize, partial: &[u8], terms: &[&[u8]], out: &mut [u8]) {
        let Some((_, sums)) = self.sums.get(stage) else {
            let contributors = self.is_last(stage).then_some(self.contributors);
            return fold_part(out, (stage > 0).then_some(partial), terms, contributors, self.reduction);
        };
        let all: Vec<_> = partial.chunks(len).chain(terms.iter().copied()).collect();
        for (Sum { terms, order }, out) in sums.iter().zip(out.chunks_mut(len)) {
            let terms: Vec<_> = terms.iter().map(|&term| all[term]).collect();
            fold(out, false, &terms, Reduction { order: Some(order), ..self.reduction });
        }
    }
}
