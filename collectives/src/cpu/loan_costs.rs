//! Whether loans pay on one link. Two copies through a cache that both cores share beat the kernel's single copy, and
//! between cores that share none they take twice as long. The scheduler decides which it is, so receivers measure both.

use std::time::Duration;

/// After so many streams that went the faster way, the other is measured again. Frames can lose by far more than loans.
const FRAMES_IN_A_ROW: u32 = 16;
const LOANS_IN_A_ROW: u32 = 64;
/// Streams are compared with those that have about their size.
const SIZES: usize = 6;

/// How a peer's bytes have come.
#[derive(Clone, Copy)]
pub(super) enum Way {
    Frames,
    Loan,
}

#[derive(Default)]
pub(super) struct LoanCosts([OfSize; SIZES]);

impl LoanCosts {
    /// For streams of `len` bytes.
    pub fn of(&mut self, len: usize) -> &mut OfSize {
        &mut self.0[((len >> 17).max(1).ilog2() as usize / 2).min(SIZES - 1)]
    }
}

#[derive(Default)]
pub(super) struct OfSize {
    /// What a byte has lately cost this receiver, in each way.
    seconds: [Option<f32>; 2],
    loans: u32,
    /// How many more streams the peer wants in frames.
    pause: u32,
}

impl OfSize {
    pub fn note(&mut self, way: Way, bytes: usize, time: Duration) {
        let (cost, latest) = (&mut self.seconds[way as usize], time.as_secs_f32() / bytes as f32);
        // A page fault or another process can make any one copy slow, and nothing makes one fast.
        *cost = Some(cost.map_or(latest, |before| latest.min(before * 1.5)));
    }

    /// A loan has been read. This gives the pause to ask for, if frames take the time of so many `copies` out of them.
    pub fn pause_to_ask(&mut self, copies: f32) -> u32 {
        self.loans = self.loans.wrapping_add(1);
        match self.seconds {
            // The first of each kind touches its memory for the first time.
            _ if self.loans == 1 => 0,
            [None, _] => 2,
            [Some(frames), Some(loan)] if frames * copies < loan => FRAMES_IN_A_ROW,
            _ => self.loans.is_multiple_of(LOANS_IN_A_ROW).into(),
        }
    }

    pub fn set_pause(&mut self, streams: u32) {
        self.pause = streams;
    }

    /// Whether the stream that begins now may lend.
    pub fn begin_stream(&mut self) -> bool {
        let may_lend = self.pause == 0;
        self.pause = self.pause.saturating_sub(1);
        may_lend
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// How many of 1,000 streams are lent, with these costs.
    fn loans(sender: &mut OfSize, receiver: &mut OfSize, frames: u64, loan: u64) -> usize {
        let is_lent = |_: &i32| {
            let lends = sender.begin_stream();
            let (way, cost) = if lends { (Way::Loan, loan) } else { (Way::Frames, frames) };
            receiver.note(way, 1 << 20, Duration::from_micros(cost));
            lends.then(|| sender.set_pause(receiver.pause_to_ask(2.0))).is_some()
        };
        (0..1000).filter(is_lent).count()
    }

    #[test]
    fn nearly_all_streams_go_the_faster_way_as_that_changes() {
        let (sender, receiver) = (&mut OfSize::default(), &mut OfSize::default());
        assert!(loans(sender, receiver, 30, 90) < 70);
        assert!(loans(sender, receiver, 110, 90) > 950);
        assert!(loans(sender, receiver, 30, 90) < 130);
    }
}
