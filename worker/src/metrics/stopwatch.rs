//! Splits the program's time into compute, communication and waiting.

use std::time::{Duration, Instant};

use reknit_protocol::Spent;

#[derive(Debug, Default)]
pub(crate) struct Stopwatch {
    lap: Option<Instant>,
    /// How many of the program's threads are blocked, and since when one has been.
    depth: u32,
    since: Option<Instant>,
    blocked: Duration,
    communication: Duration,
    /// Communication is counted up to here, so that calls which overlap count once.
    counted: Option<Instant>,
}

impl Stopwatch {
    /// Begins the first lap. Later calls do nothing.
    pub fn start(&mut self, now: Instant) {
        if self.lap.is_none() {
            self.lap(now);
        }
    }

    pub fn block(&mut self, now: Instant) {
        self.depth += 1;
        self.since.get_or_insert(now);
    }

    pub fn unblock(&mut self, now: Instant) {
        self.depth -= 1;
        self.blocked += self.since.take_if(|_| self.depth == 0).map(|since| now - since).unwrap_or_default();
    }

    /// A call to which all members had come at `met` has ended. What overlapped the program's own work is not counted.
    pub fn communicated(&mut self, met: Instant, now: Instant) {
        if let Some(since) = self.since {
            self.communication += now - met.max(since).max(self.counted.replace(now).unwrap_or(since));
        }
    }

    pub fn lap(&mut self, now: Instant) -> Spent {
        let whole = self.lap.replace(now).map(|lap| now - lap).unwrap_or_default();
        let running = self.since.as_mut().map(|since| now - std::mem::replace(since, now)).unwrap_or_default();
        let blocked = (std::mem::take(&mut self.blocked) + running).min(whole);
        let communication = std::mem::take(&mut self.communication).min(blocked);
        Spent { compute: whole - blocked, communication, waiting: blocked - communication }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_the_time_that_blocks_the_program_counts_as_communication() {
        let (start, mut watch, ms) = (Instant::now(), Stopwatch::default(), Duration::from_millis);
        let at = |time| start + ms(time);
        watch.start(at(0));
        watch.communicated(at(1), at(9));
        watch.block(at(10));
        watch.communicated(at(5), at(14));
        watch.communicated(at(12), at(15));
        watch.communicated(at(18), at(20));
        watch.unblock(at(21));
        assert_eq!(watch.lap(at(30)), Spent { compute: ms(19), communication: ms(7), waiting: ms(4) });
        assert_eq!(watch.lap(at(31)), Spent { compute: ms(1), ..Spent::default() });
    }
}
