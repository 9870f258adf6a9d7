//! The names of everything that the core waits for.

use std::time::Duration;

use super::time::Time;

/// A check that looks at every worker runs at most this often, however many events call for it.
pub const SCAN_INTERVAL: Duration = Duration::from_millis(20);

/// A reason for the core to act without an event. Each one's deadline follows from the state of the part that owns it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Timer {
    /// A worker may have been silent for too long.
    Silence,
    /// A member may have kept the others waiting for too long.
    StepTimeout,
    /// The job stops waiting for a write that only adds joiners.
    SlowWrite,
    /// There are waits that have not been searched for a cycle.
    CycleSearch,
    /// No further loss has come, so the view without the lost members can be stored.
    LossBatch,
    /// A recovery stops waiting for members to report.
    Recovery,
    /// A worker that was dropped for its broken links may join again.
    Backoff,
    /// The gate stops waiting for a member that was dropped because its state had diverged.
    Healing,
    /// The founders stop waiting for the one whose state the job begins from.
    FoundingSource,
    /// A last holder that is draining writes its next checkpoint, or stops waiting for a successor.
    Handover,
    /// The reason why the job is not moving is worked out again. This one always runs, so a long gap between two ticks
    /// shows that the coordinator itself was paused.
    Review,
}

impl Timer {
    /// Timers that are due together fire in this order.
    pub const ALL: [Timer; 11] = [
        Timer::Silence,
        Timer::StepTimeout,
        Timer::SlowWrite,
        Timer::CycleSearch,
        Timer::LossBatch,
        Timer::Recovery,
        Timer::Backoff,
        Timer::Healing,
        Timer::FoundingSource,
        Timer::Handover,
        Timer::Review,
    ];
}

/// The first of `times` that is later than `moment`.
pub fn first_after(moment: Time, times: impl IntoIterator<Item = Time>) -> Option<Time> {
    times.into_iter().filter(|&time| time > moment).min()
}
