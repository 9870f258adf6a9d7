//! When a job whose actor has panicked is started again.

use std::time::{Duration, Instant};

use crate::status::{JobState, JobStatus};

const FIRST_PAUSE: Duration = Duration::from_millis(500);
const LONGEST_PAUSE: Duration = Duration::from_secs(64);
/// An actor that has lived this long was not panicking in a loop.
const HEALTHY_LIFE: Duration = Duration::from_secs(600);

pub struct Restart {
    /// How the actor ended.
    cause: String,
    /// None after the first panic. It doubles with each further one, because a restart disturbs the other jobs.
    pub pause: Duration,
    due: Instant,
    /// Whether the job still waits for a term to start in.
    pub is_pending: bool,
}

impl Restart {
    /// The restart that follows the job's `last` one.
    pub fn after(last: Option<&Restart>, cause: String) -> Restart {
        let last = last.filter(|last| !last.is_history());
        let pause = last.map_or(Duration::ZERO, |last| (2 * last.pause).clamp(FIRST_PAUSE, LONGEST_PAUSE));
        Restart { cause, pause, due: Instant::now() + pause, is_pending: true }
    }

    pub fn is_due(&self) -> bool {
        Instant::now() >= self.due
    }

    /// Whether it has no bearing on the next one.
    pub fn is_history(&self) -> bool {
        self.due.elapsed() > HEALTHY_LIFE
    }

    pub fn reason(&self) -> String {
        format!("its actor {}; it starts again from the store in {:?}", self.cause, self.pause)
    }

    pub fn status(&self, job: &str) -> JobStatus {
        let (state, reason) = (JobState::Recovering, self.reason());
        JobStatus { name: job.into(), state, summary: reason.clone(), reason: Some(reason), ..JobStatus::default() }
    }
}
