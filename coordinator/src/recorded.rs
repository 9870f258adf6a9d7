//! The values that a job's program records in its steps, such as the loss. Only those of committed attempts count.

use std::collections::BTreeMap;

use reknit_protocol::{Attempt, MAX_RECORDED, MAX_RECORDED_NAME};

#[derive(Default)]
pub struct Recorded {
    /// Those of the latest attempt that has had any.
    pending: Option<(Attempt, Vec<(String, f64)>)>,
    latest: BTreeMap<String, f64>,
    /// The sum and the number of each name's finite values, since the last interval.
    sums: BTreeMap<String, (f64, u32)>,
}

impl Recorded {
    pub fn offer(&mut self, attempt: Attempt, means: &[(String, f64)]) {
        let shown = means.iter().filter(|(name, _)| name.len() <= MAX_RECORDED_NAME).take(MAX_RECORDED);
        self.pending = Some((attempt, shown.cloned().collect()));
    }

    pub fn commit(&mut self, attempt: Attempt) {
        let means = self.pending.take().filter(|(offered, _)| *offered == attempt).map(|(_, means)| means);
        for (name, mean) in means.unwrap_or_default() {
            if self.latest.len() == MAX_RECORDED && !self.latest.contains_key(&name) {
                continue;
            }
            if mean.is_finite() {
                let (sum, count) = self.sums.entry(name.clone()).or_default();
                (*sum, *count) = (*sum + mean, *count + 1);
            }
            self.latest.insert(name, mean);
        }
    }

    /// Each name's value in the last step that has had one.
    pub fn latest(&self) -> &BTreeMap<String, f64> {
        &self.latest
    }

    /// Each name's mean since the last call.
    pub fn take_means(&mut self) -> BTreeMap<String, f64> {
        let means =
            std::mem::take(&mut self.sums).into_iter().map(|(name, (sum, count))| (name, sum / f64::from(count)));
        means.filter(|(_, mean)| mean.is_finite()).collect()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn attempt(number: u32) -> Attempt {
        Attempt { number, ..Attempt::default() }
    }

    #[test]
    fn an_aborted_attempt_and_a_nan_are_not_charted() {
        let mut recorded = Recorded::default();
        for (offered, committed, loss) in [(0, 0, 1.0), (1, 2, 100.0), (3, 3, 2.0), (4, 4, f64::NAN)] {
            recorded.offer(attempt(offered), &[("loss".into(), loss)]);
            recorded.commit(attempt(committed));
        }
        assert!(recorded.latest()["loss"].is_nan());
        assert_eq!(recorded.take_means(), [("loss".into(), 1.5)].into());
        assert!(recorded.take_means().is_empty());
    }

    #[test]
    fn a_program_that_keeps_making_up_names_gets_only_the_first() {
        let mut recorded = Recorded::default();
        for number in 0..100 {
            recorded.offer(attempt(number), &[(format!("loss {number}"), 1.0), ("loss 0".into(), number.into())]);
            recorded.commit(attempt(number));
        }
        assert_eq!((recorded.latest().len(), recorded.latest()["loss 0"]), (MAX_RECORDED, 99.0));
    }
}
