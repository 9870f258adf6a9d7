//! The weighted mean of micro-batches' gradients: which terms are multiplied and added, and in which order.
//!
//! The arithmetic itself is left to a [`Term`], so that Rust's slices and a binding's tensors share this code.

use std::ops::Range;

use reknit_collectives::Order;

/// How weights become factors. Each term is multiplied by its weight over `unit`, and the sum is scaled at the end.
///
/// The unit changes the rounding, so exact mode's bits depend on it. Rust's is 1, and Python's is the step's samples.
#[derive(Clone, Copy, Debug)]
pub struct Weighting {
    pub unit: u64,
}

impl Weighting {
    pub fn factor(self, weight: f64) -> f64 {
        weight / self.unit as f64
    }

    /// What the sum of all terms is multiplied by. A step without weight keeps its zeros.
    pub fn scale(self, total_weight: f64) -> f64 {
        if total_weight > 0.0 { self.unit as f64 / total_weight } else { 1.0 }
    }

    /// The inverse of [`scale`](Self::scale), for a caller that divides.
    pub fn divisor(self, total_weight: f64) -> f64 {
        if total_weight > 0.0 { self.factor(total_weight) } else { 1.0 }
    }
}

/// One micro-batch's gradient, with the arithmetic that [`WeightedSums`] needs.
pub trait Term {
    type Sum;
    type Error;

    fn zeros(&self) -> Result<Self::Sum, Self::Error>;

    fn times(&self, factor: f64) -> Result<Self::Sum, Self::Error>;

    /// Adds this term, times `factor`, to `sum`. In exact mode that must give the bits of `times` and then `merge`,
    /// which a fused multiply-add does not.
    fn add_to(&self, sum: &mut Self::Sum, factor: f64) -> Result<(), Self::Error>;

    /// Adds `right` to `left`.
    fn merge(&self, left: &mut Self::Sum, right: Self::Sum) -> Result<(), Self::Error>;
}

/// One worker's sums of its weighted terms.
pub struct WeightedSums<S> {
    exact: bool,
    sums: Vec<S>,
    /// In exact mode, the micro-batches in each of `sums`.
    blocks: Vec<Range<u64>>,
}

impl<S> WeightedSums<S> {
    pub fn new(exact: bool) -> WeightedSums<S> {
        WeightedSums { exact, sums: Vec::new(), blocks: Vec::new() }
    }

    /// Adds the term of the micro-batch `number`.
    ///
    /// A term whose `factor` is 0 is not read: a mean over no samples is NaN, and must still count for nothing.
    pub fn add<T: Term<Sum = S>>(&mut self, number: u64, factor: f64, term: &T) -> Result<(), T::Error> {
        let counts = factor != 0.0;
        let merges =
            if self.exact { Order::push(&mut self.blocks, number..number + 1).into() } else { self.sums.len() };
        let kept = self.sums.len().saturating_sub(merges) + 1;
        match self.sums.last_mut().filter(|_| merges > 0) {
            Some(sum) if counts => term.add_to(sum, factor)?,
            // Exact mode adds the zeros, since that turns -0 into 0.
            Some(_) if !self.exact => {}
            _ => self.sums.push(if counts { term.times(factor)? } else { term.zeros()? }),
        }
        while self.sums.len() > kept
            && let Some(right) = self.sums.pop()
            && let Some(left) = self.sums.last_mut()
        {
            term.merge(left, right)?;
        }
        Ok(())
    }

    /// In exact mode, one sum for each of the [blocks](Order::blocks) of the micro-batches so far. Otherwise at most one.
    pub fn sums(&self) -> &[S] {
        &self.sums
    }

    /// Takes the sums out.
    pub fn take(&mut self) -> Vec<S> {
        self.blocks.clear();
        std::mem::take(&mut self.sums)
    }
}

#[cfg(test)]
mod tests {
    use std::convert::Infallible;

    use super::*;

    /// A term whose arithmetic is written out.
    struct Symbol(char);

    impl Term for Symbol {
        type Sum = String;
        type Error = Infallible;

        fn zeros(&self) -> Result<String, Infallible> {
            Ok("0".into())
        }

        fn times(&self, factor: f64) -> Result<String, Infallible> {
            Ok(format!("{factor}{}", self.0))
        }

        fn add_to(&self, sum: &mut String, factor: f64) -> Result<(), Infallible> {
            *sum = format!("({sum}+{factor}{})", self.0);
            Ok(())
        }

        fn merge(&self, left: &mut String, right: String) -> Result<(), Infallible> {
            *left = format!("({left}+{right})");
            Ok(())
        }
    }

    fn sums(exact: bool, first: u64, factors: &[f64]) -> Vec<String> {
        let mut sums = WeightedSums::new(exact);
        for ((number, &factor), name) in (first..).zip(factors).zip('a'..) {
            let Ok(()) = sums.add(number, factor, &Symbol(name));
        }
        sums.take()
    }

    #[test]
    fn exact_mode_keeps_a_sum_for_each_block() {
        let (factors, expected) = ([2.0, 3.0, 4.0, 5.0, 0.0, 6.0], ["2a", "((3b+4c)+(5d+0))", "6f"]);
        assert_eq!(sums(true, 3, &factors), expected);
    }

    #[test]
    fn otherwise_there_is_one_sum_without_the_weightless_terms() {
        assert_eq!(sums(false, 3, &[0.0, 2.0, 0.0, 3.0]), ["((0+2b)+3d)"]);
    }

    #[test]
    fn the_factors_of_a_step_are_scaled_to_sum_to_one() {
        for weighting in [Weighting { unit: 1 }, Weighting { unit: 16 }] {
            let sum = weighting.factor(3.0) + weighting.factor(5.0);
            assert_eq!((sum * weighting.scale(8.0), sum / weighting.divisor(8.0)), (1.0, 1.0));
            assert_eq!((weighting.scale(0.0), weighting.divisor(0.0)), (1.0, 1.0));
        }
    }
}
