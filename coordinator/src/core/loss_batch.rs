//! Waiting for more losses before a view is stored.
//!
//! In a large job, losses come by the rack, and a view takes a message to every member. So the view waits until there
//! has been no further loss for about as long as those messages take.

use std::time::Duration;

use super::roster::Roster;
use super::time::Time;

/// A job with fewer members does not wait.
const LARGE: usize = 32;
const QUIET_PER_MEMBER: Duration = Duration::from_micros(10);
const LONGEST_WAIT: Duration = Duration::from_millis(300);
/// How soon after a loss it looks again.
const RECHECK: Duration = Duration::from_millis(1);

#[derive(Debug)]
struct Batch {
    first_loss: Time,
    losses: usize,
    quiet_since: Option<Time>,
    deadline: Time,
}

#[derive(Debug, Default)]
pub struct LossBatch(Option<Batch>);

impl LossBatch {
    /// Whether the roster's leavers should wait for more.
    pub fn waits_for_more(&mut self, roster: &Roster, now: Time) -> bool {
        let losses = roster.leavers().len();
        let batch = self.0.take().unwrap_or(Batch { first_loss: now, losses: 0, quiet_since: None, deadline: now });
        // The wait starts at the first call after a loss, when the members have been told of it.
        let quiet_since = (batch.losses == losses).then(|| batch.quiet_since.unwrap_or(now));
        let end = quiet_since.map_or(now + RECHECK, |since| since + QUIET_PER_MEMBER * roster.seats() as u32);
        let deadline = end.min(batch.first_loss + LONGEST_WAIT);
        if roster.seats() >= LARGE && now < deadline {
            self.0 = Some(Batch { losses, quiet_since, deadline, ..batch });
        }
        self.0.is_some()
    }

    pub fn deadline(&self) -> Option<Time> {
        self.0.as_ref().map(|batch| batch.deadline)
    }
}
