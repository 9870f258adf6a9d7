//! The link's named timers, on a clock that stands still while the process is frozen.

use std::time::Duration;

/// Time since any fixed moment.
pub type Time = Duration;

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Timer {
    /// It is always running, and is short. It has the link look at what other threads have changed, and its lateness
    /// shows that the process was frozen.
    Poll,
    /// The next heartbeat to the leader is due.
    Heartbeat,
    /// The leader has not been heard for the silence timeout.
    Silence,
    /// No leader has been heard for long enough to log it.
    Warning,
    /// No leader has been heard for so long that the worker ends.
    GiveUp,
    /// The pause before the next try at the address with this index is over.
    Dial(usize),
}

impl Timer {
    /// Timers that are due together fire in this order, and those of the addresses last.
    const SINGLE: [Timer; 5] = [Timer::Poll, Timer::Heartbeat, Timer::Silence, Timer::GiveUp, Timer::Warning];

    fn slot(self) -> usize {
        match self {
            Timer::Poll => 0,
            Timer::Heartbeat => 1,
            Timer::Silence => 2,
            Timer::GiveUp => 3,
            Timer::Warning => 4,
            Timer::Dial(address) => Timer::SINGLE.len() + address,
        }
    }

    fn in_slot(slot: usize) -> Timer {
        Timer::SINGLE.get(slot).copied().unwrap_or_else(|| Timer::Dial(slot - Timer::SINGLE.len()))
    }
}

/// The deadline of a timer that is not running.
const NEVER: Time = Time::MAX;

#[derive(Debug)]
pub struct Timers {
    /// The caller's time, less `frozen`. Deadlines are on this clock.
    now: Time,
    frozen: Duration,
    deadlines: Vec<Time>,
}

impl Timers {
    pub fn new(addresses: usize, now: Time) -> Timers {
        Timers { now, frozen: Duration::ZERO, deadlines: vec![NEVER; Timer::SINGLE.len() + addresses] }
    }

    /// Moves the clock on, but not past [`Timer::Poll`]. The process cannot have been running beyond that, so it could
    /// not have heard anyone, and that time counts against nobody.
    pub fn advance(&mut self, callers_time: Time) {
        let running = callers_time.saturating_sub(self.frozen).max(self.now);
        self.now = running.min(self.deadlines[Timer::Poll.slot()]);
        self.frozen += running - self.now;
    }

    pub fn now(&self) -> Time {
        self.now
    }

    pub fn start(&mut self, timer: Timer, after: Duration) {
        self.set(timer, self.now.saturating_add(after));
    }

    pub fn set(&mut self, timer: Timer, deadline: Time) {
        self.deadlines[timer.slot()] = deadline;
    }

    pub fn stop(&mut self, timer: Timer) {
        self.set(timer, NEVER);
    }

    pub fn stop_all(&mut self) {
        self.deadlines.fill(NEVER);
    }

    pub fn is_running(&self, timer: Timer) -> bool {
        self.deadlines[timer.slot()] != NEVER
    }

    /// Stops a timer that is due, and gives it.
    pub fn take_due(&mut self) -> Option<Timer> {
        let slot = self.deadlines.iter().position(|&deadline| deadline <= self.now)?;
        self.deadlines[slot] = NEVER;
        Some(Timer::in_slot(slot))
    }

    /// The earliest deadline, in the caller's time.
    pub fn next_timeout(&self) -> Option<Time> {
        let earliest = self.deadlines.iter().copied().min().filter(|&earliest| earliest != NEVER)?;
        Some(earliest.saturating_add(self.frozen))
    }
}
