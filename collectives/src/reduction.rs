//! What a reduction computes, and in which order.

use std::fmt;
use std::ops::Range;

use reknit_protocol::DType;

/// How elements are combined. NaN propagates through all of them, and integers wrap.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Op {
    /// OR for bools.
    Sum,
    /// AND for bools.
    Prod,
    Min,
    Max,
    /// The sum over the number of contributors; rounded towards zero for integers.
    Avg,
}

impl Op {
    pub const ALL: [Op; 5] = [Op::Sum, Op::Prod, Op::Min, Op::Max, Op::Avg];

    pub(crate) fn check(self, dtype: DType) -> Result<(), String> {
        use DType::*;
        match (dtype, self) {
            (Bool, Op::Avg) | (Complex64 | Complex128, Op::Min | Op::Max) => Err(format!("{dtype} has no {self}")),
            (F16 | BF16 | F32 | F64 | Complex64 | Complex128 | Bool, _) => Ok(()),
            (I8 | I16 | I32 | I64 | U8 | U16 | U32 | U64, _) => Ok(()),
            _ => Err(format!("{dtype} can be moved but not reduced")),
        }
    }
}

impl fmt::Display for Op {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Op::Sum => "sum",
            Op::Prod => "prod",
            Op::Min => "min",
            Op::Max => "max",
            Op::Avg => "avg",
        })
    }
}

#[derive(Clone, Copy, Debug)]
pub struct Reduction<'a> {
    pub dtype: DType,
    pub op: Op,
    /// Without one, each rank gives one term and the backend picks the order.
    pub order: Option<&'a Order>,
}

/// A fixed order of summation: one binary tree over numbered leaves, whichever rank holds them.
///
/// The tree's nodes are the aligned blocks of 2^k leaves. Each rank holds runs of leaves, and contributes one *term*
/// for each largest whole block of its first run (see [`Order::blocks`]), then of its second, and so on.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Order {
    terms: Vec<usize>,
    /// The leaves of each rank's terms.
    blocks: Vec<Vec<Range<u64>>>,
    /// For each term, rank by rank, its place among all terms when they are sorted by their leaves.
    places: Vec<usize>,
    merges: Vec<u8>,
}

impl Order {
    /// The most terms that one rank may contribute.
    pub(crate) const MOST_TERMS: usize = 1000;

    /// The order for ranks that hold these runs of leaves. They must follow each other, starting from 0.
    pub fn tree(runs: &[Range<u64>]) -> Order {
        Order::of_runs(&runs.iter().map(|run| vec![run.clone()]).collect::<Vec<_>>())
    }

    /// The order for ranks that each hold a list of runs. Together those must have every leaf once, from 0 on.
    #[doc(hidden)]
    pub fn of_runs(runs: &[Vec<Range<u64>>]) -> Order {
        let blocks: Vec<Vec<_>> = runs.iter().map(|held| Order::blocks_of(held).collect()).collect();
        let mut sorted: Vec<_> = blocks.iter().flatten().cloned().enumerate().collect();
        sorted.sort_by_key(|(_, block)| block.start);
        let (mut places, mut merges, mut stack) = (vec![0; sorted.len()], Vec::new(), Vec::new());
        for (place, (term, block)) in sorted.into_iter().enumerate() {
            places[term] = place;
            merges.push(Order::push(&mut stack, block));
        }
        if let Some(last) = merges.last_mut() {
            *last += stack.len() as u8 - 1;
        }
        Order { terms: blocks.iter().map(Vec::len).collect(), blocks, places, merges }
    }

    /// [`of_runs`](Self::of_runs), unless there are no leaves, one is missing or held twice, or a rank has too many terms.
    pub(crate) fn checked(runs: &[Vec<Range<u64>>]) -> Option<Order> {
        let mut sorted: Vec<_> = runs.iter().flatten().filter(|run| !run.is_empty()).collect();
        sorted.sort_by_key(|run| run.start);
        let end = sorted.into_iter().try_fold(0, |end, run| (run.start == end).then_some(run.end))?;
        let fits = runs.iter().all(|held| Order::blocks_of(held).count() <= Order::MOST_TERMS);
        (end > 0 && fits).then(|| Order::of_runs(runs))
    }

    /// How many terms each rank contributes.
    pub(crate) fn terms(&self) -> &[usize] {
        &self.terms
    }

    /// The leaves of each term of `rank`.
    pub(crate) fn blocks_held(&self, rank: usize) -> &[Range<u64>] {
        &self.blocks[rank]
    }

    /// Where each term, rank by rank, comes in the stack program.
    pub(crate) fn places(&self) -> &[usize] {
        &self.places
    }

    /// Puts `terms`, which are given rank by rank, in the order of the stack program.
    pub(crate) fn arrange<T: Clone>(&self, terms: &[T]) -> Vec<T> {
        let mut arranged = terms.to_vec();
        terms.iter().zip(&self.places).for_each(|(term, &place)| arranged[place] = term.clone());
        arranged
    }

    /// The sum as a stack program: push each term in turn, then add the top two this many times.
    pub(crate) fn merges(&self) -> &[u8] {
        &self.merges
    }

    /// The largest whole blocks that make up `run`, in order.
    pub fn blocks(mut run: Range<u64>) -> impl Iterator<Item = Range<u64>> {
        std::iter::from_fn(move || {
            let level = run.end.checked_sub(run.start)?.checked_ilog2()?.min(run.start.trailing_zeros());
            let start = run.start;
            run.start += 1 << level;
            Some(start..run.start)
        })
    }

    /// The blocks of each of `runs` in turn.
    pub(crate) fn blocks_of(runs: &[Range<u64>]) -> impl Iterator<Item = Range<u64>> {
        runs.iter().cloned().flat_map(Order::blocks)
    }

    /// Pushes `block` on a stack of blocks, joins it with the top for as long as that is its left sibling, and says how
    /// many joins that made.
    pub fn push(stack: &mut Vec<Range<u64>>, mut block: Range<u64>) -> u8 {
        let mut merges = 0;
        let is_sibling = |left: &Range<u64>, right: &Range<u64>| {
            let size = right.end - right.start;
            left.end == right.start && left.end - left.start == size && (left.start / size).is_multiple_of(2)
        };
        while let Some(left) = stack.pop_if(|left| is_sibling(left, &block)) {
            block.start = left.start;
            merges += 1;
        }
        stack.push(block);
        merges
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn whole(block: Range<u64>) -> String {
        let middle = block.start.midpoint(block.end);
        if middle == block.start {
            return middle.to_string();
        }
        format!("({}+{})", whole(block.start..middle), whole(middle..block.end))
    }

    fn expression(runs: &[Range<u64>]) -> String {
        expression_of(&runs.iter().map(|run| vec![run.clone()]).collect::<Vec<_>>())
    }

    fn expression_of(runs: &[Vec<Range<u64>>]) -> String {
        let (order, mut stack) = (Order::checked(runs).unwrap(), Vec::new());
        let terms: Vec<_> = runs.iter().flat_map(|held| Order::blocks_of(held)).map(whole).collect();
        for (term, merges) in order.arrange(&terms).into_iter().zip(order.merges) {
            stack.push(term);
            for _ in 0..merges {
                let (right, left) = (stack.pop().unwrap(), stack.pop().unwrap());
                stack.push(format!("({left}+{right})"));
            }
        }
        assert_eq!(stack.len(), 1);
        stack.remove(0)
    }

    #[test]
    fn the_tree_does_not_depend_on_who_holds_the_leaves() {
        assert_eq!(expression(&[0..3, 3..7]), "(((0+1)+(2+3))+((4+5)+6))");
        for leaves in 1..24 {
            let alone = expression(std::slice::from_ref(&(0..leaves)));
            for a in 0..=leaves {
                for b in a..=leaves {
                    assert_eq!(expression(&[0..a, a..b, b..leaves]), alone);
                }
            }
        }
    }

    #[test]
    fn nor_on_how_many_runs_a_rank_holds_and_in_which_order() {
        for leaves in 1..14 {
            let alone = expression(std::slice::from_ref(&(0..leaves)));
            for a in 0..=leaves {
                for b in a..=leaves {
                    for c in b..=leaves {
                        assert_eq!(expression_of(&[vec![b..c, 0..a], vec![], vec![c..leaves, a..b]]), alone);
                    }
                }
            }
        }
    }

    #[test]
    fn only_adjacent_siblings_are_joined() {
        let mut stack = Vec::new();
        let joins = [4, 7, 0, 1, 2, 3, 8, 9].map(|leaf| Order::push(&mut stack, leaf..leaf + 1));
        assert_eq!((joins, stack), ([0, 0, 0, 1, 0, 2, 0, 1], vec![4..5, 7..8, 0..4, 8..10]));
    }

    #[test]
    fn runs_with_a_gap_an_overlap_or_too_many_terms_have_no_order() {
        let singles = (0..=Order::MOST_TERMS as u64).map(|leaf| leaf..leaf + 1).collect();
        for held in [vec![], vec![3..4, 0..2], vec![0..2, 1..3], vec![1..2, 2..3], singles] {
            assert_eq!(Order::checked(&[held]), None);
        }
    }
}
