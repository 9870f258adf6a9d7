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
/// The tree's nodes are the aligned blocks of 2^k leaves. Each rank holds a run of leaves and contributes one *term*
/// for each largest whole block in it (see [`Order::blocks`]).
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Order {
    terms: Vec<usize>,
    merges: Vec<u8>,
}

impl Order {
    /// The order for ranks that hold these runs of leaves. They must follow each other, starting from 0.
    pub fn tree(runs: &[Range<u64>]) -> Order {
        let mut stack = Vec::new();
        let mut order = Order { terms: Vec::new(), merges: Vec::new() };
        for run in runs {
            let before = order.merges.len();
            order.merges.extend(Self::blocks(run.clone()).map(|block| Self::push(&mut stack, block)));
            order.terms.push(order.merges.len() - before);
        }
        if let Some(last) = order.merges.last_mut() {
            *last += stack.len() as u8 - 1;
        }
        order
    }

    /// How many terms each rank contributes.
    pub(crate) fn terms(&self) -> &[usize] {
        &self.terms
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

    /// Pushes `block` on a stack of adjacent blocks, joins siblings, and says how many joins that made.
    pub fn push(stack: &mut Vec<Range<u64>>, mut block: Range<u64>) -> u8 {
        let mut merges = 0;
        let is_sibling = |left: &Range<u64>, right: &Range<u64>| {
            let size = right.end - right.start;
            left.end - left.start == size && (left.start / size).is_multiple_of(2)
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
        let mut stack = Vec::new();
        for (block, merges) in runs.iter().cloned().flat_map(Order::blocks).zip(Order::tree(runs).merges) {
            stack.push(whole(block));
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
}
