//! What a leader remembers of a job's past: where its time has gone, and who has come and left. None of it is stored.
//!
//! Time is booked as productive when an attempt commits, and as lost when one is aborted, when the job stands between
//! attempts, and while it has a reason for not moving.

use std::collections::{BTreeMap, VecDeque};
use std::time::Duration;

use prometheus::proto::MetricFamily;

use crate::core::{Cause, JobCore, Note, Time};
use crate::metrics::JobMetrics;
use crate::recorded::Recorded;
use crate::status::{Interval, JobEvent, JobState, JobStatus};

const MOST_EVENTS: usize = 100;
const MOST_INTERVALS: usize = 600;
/// Rates are over this many seconds.
const RECENT: f64 = 60.0;
/// A worker that is lost twice within this time is flapping.
const FLAPPING: Duration = Duration::from_secs(30 * 60);
const MOST_LOSSES: usize = 256;

pub struct History {
    metrics: JobMetrics,
    /// The Unix time at which the job's [`Time`] was zero.
    epoch: f64,
    events: VecDeque<JobEvent>,
    history: VecDeque<Interval>,
    current: Interval,
    recorded: Recorded,
    /// All time before this is booked.
    booked: Time,
    last_commit: Option<Time>,
    step: u64,
    /// Whether a member or a leader has been lost since the last commit.
    disturbed: bool,
    losses: VecDeque<(Time, String)>,
    /// When the last checkpoint was written, in seconds of the job's time. It may be before that began.
    checkpoint: Option<f64>,
}

fn push_bounded<T>(queue: &mut VecDeque<T>, item: T, most: usize) {
    if queue.len() == most {
        queue.pop_front();
    }
    queue.push_back(item);
}

impl History {
    pub fn new(job: &str, step: u64, epoch: f64) -> History {
        History {
            metrics: JobMetrics::new(job),
            epoch,
            events: VecDeque::new(),
            history: VecDeque::new(),
            current: Interval::default(),
            recorded: Recorded::default(),
            booked: Time::ZERO,
            last_commit: None,
            step,
            disturbed: false,
            losses: VecDeque::new(),
            checkpoint: None,
        }
    }

    pub fn record(&mut self, note: &Note, now: Time) {
        match note {
            Note::Planned => self.book(false, now),
            Note::Committed { attempt, samples, spent } => {
                self.metrics.count_commit(*samples, spent);
                self.recorded.commit(*attempt);
                let since = self.last_commit.replace(now);
                self.metrics.step_duration.observe((now - since.unwrap_or(self.booked)).as_secs_f64());
                if std::mem::take(&mut self.disturbed) {
                    self.metrics.recovery.observe((now - since.unwrap_or_default()).as_secs_f64());
                }
                self.step = attempt.step.0 + 1;
                self.current.commits += 1;
                self.current.samples = self.current.samples.saturating_add(*samples);
                self.book(true, now);
            }
            Note::Recorded(attempt, means) => self.recorded.offer(*attempt, means),
            Note::Aborted(_) => {
                self.metrics.aborts.inc();
                self.book(false, now);
            }
            Note::View { cause, lost, text } => {
                self.metrics.count_view(*cause);
                self.disturbed |= *cause >= Cause::Recovery;
                lost.iter().for_each(|name| push_bounded(&mut self.losses, (now, name.clone()), MOST_LOSSES));
                self.add_event(&cause.name(), text, now);
            }
            Note::Refused(text) => self.add_event("refusal", text, now),
            Note::Warning(text) | Note::Diverged(text) => self.add_event("warning", text, now),
            Note::Deadlock(text) => self.add_event("warning", text, now),
            Note::Ended(text) => self.add_event("failure", text, now),
            Note::Retry => self.metrics.retries.inc(),
            Note::Checkpoint { age } => {
                let written = now.as_secs_f64() - age.as_secs_f64();
                self.checkpoint = Some(self.checkpoint.map_or(written, |known| known.max(written)));
            }
            Note::Waiting(_) => {}
        }
    }

    pub fn tick(&mut self, core: &JobCore, now: Time) {
        match core.state() {
            JobState::Forming if self.last_commit.is_none() => self.booked = now,
            state if state.has_ended() => {
                self.booked = now;
                self.close_interval(now);
            }
            _ if core.is_waiting() => self.book(false, now),
            _ => {}
        }
    }

    fn add_event(&mut self, kind: &str, text: &str, now: Time) {
        let event =
            JobEvent { time: self.epoch + now.as_secs_f64(), step: self.step, kind: kind.into(), text: text.into() };
        push_bounded(&mut self.events, event, MOST_EVENTS);
    }

    fn book(&mut self, productive: bool, now: Time) {
        let time = now.saturating_sub(std::mem::replace(&mut self.booked, now)).as_secs_f64();
        let (total, own) = match productive {
            true => (&self.metrics.productive, &mut self.current.productive),
            false => (&self.metrics.lost, &mut self.current.lost),
        };
        total.inc_by(time);
        *own += time;
        if self.current.productive + self.current.lost >= 1.0 {
            self.close_interval(now);
        }
    }

    fn close_interval(&mut self, now: Time) {
        if self.current != Interval::default() {
            let (time, recorded) = (self.epoch + now.as_secs_f64(), self.recorded.take_means());
            let interval = Interval { time, recorded, ..std::mem::take(&mut self.current) };
            push_bounded(&mut self.history, interval, MOST_INTERVALS);
        }
    }

    /// The last minute that has been booked, or the last step if that is longer.
    fn recent(&self) -> Interval {
        let mut sum = self.current.clone();
        for interval in self.history.iter().rev() {
            if sum.productive + sum.lost >= RECENT {
                break;
            }
            sum.commits += interval.commits;
            sum.samples = sum.samples.saturating_add(interval.samples);
            sum.productive += interval.productive;
            sum.lost += interval.lost;
        }
        sum
    }

    pub fn status(&self, core: &JobCore, with_history: bool, now: Time) -> JobStatus {
        let (mut status, recent) = (core.status(now), self.recent());
        let span = Some(recent.productive + recent.lost).filter(|&span| span > 0.0);
        status.step_time = (recent.commits > 0).then(|| recent.productive / recent.commits as f64);
        status.samples_per_second = span.map(|span| recent.samples as f64 / span);
        status.goodput = span.map(|span| recent.productive / span);
        status.checkpoint_age = self.checkpoint.map(|written| now.as_secs_f64() - written);
        status.events = self.events.iter().cloned().collect();
        let latest = self.recorded.latest().iter();
        status.recorded = latest.map(|(name, &mean)| (name.clone(), mean.is_finite().then_some(mean))).collect();
        if with_history {
            status.history = self.history.iter().cloned().collect();
        }
        let why_not = self.why_not_moving(core, &status, now);
        status.moving = why_not.is_none();
        status.summary = why_not.unwrap_or_else(|| {
            let slow = status
                .members
                .iter()
                .filter_map(|member| Some((member.slowness?, member.replica.as_ref().unwrap_or(&member.name))));
            let slowest = slow.max_by(|a, b| a.0.total_cmp(&b.0));
            let slowest = slowest.map(|(slowness, name)| format!("; {name} takes {slowness:.1} times the usual time"));
            let step = Duration::from_secs_f64(status.step_time.unwrap_or_default());
            format!("moving, at {step:.1?} a step{}", slowest.unwrap_or_default())
        });
        status
    }

    fn why_not_moving(&self, core: &JobCore, status: &JobStatus, now: Time) -> Option<String> {
        let idle = (now - self.last_commit.unwrap_or(self.booked)).as_secs_f64();
        let is_overdue = |steps: f64| status.step_time.is_none_or(|step| idle > (steps * step).max(1.0));
        match status.state {
            JobState::Complete => Some(format!("finished, after {} steps", status.step)),
            JobState::Suspended => Some(format!("suspended: {}", status.reason.as_deref().unwrap_or_default())),
            JobState::Failed => Some(format!("failed: {}", status.reason.as_deref().unwrap_or("it has no workers"))),
            JobState::Forming => Some(match &status.reason {
                Some(reason) => format!("{reason}; it has {}", status.candidates.len()),
                None => "waiting for its first worker".into(),
            }),
            JobState::Paused | JobState::Recovering => status.reason.clone().or(Some("recovering".into())),
            JobState::Running => {
                let store = status.reason.clone().filter(|_| core.waits_for_store());
                let busy = || match self.last_commit {
                    Some(_) => format!("no commit for {idle:.0} s: every member is busy with its own code"),
                    None => "starting: no step has committed yet".into(),
                };
                let holdup = store.or_else(|| core.holdup(now).filter(|_| is_overdue(1.5)));
                holdup.or(status.reason.clone()).or_else(|| is_overdue(5.0).then(busy))
            }
        }
    }

    pub fn gather(&self, core: &JobCore, now: Time) -> Vec<MetricFamily> {
        let status = self.status(core, false, now);
        let mut flapping: BTreeMap<&str, u32> = BTreeMap::new();
        for (_, name) in self.losses.iter().filter(|(time, _)| now - *time < FLAPPING && !status.state.has_ended()) {
            *flapping.entry(name).or_default() += 1;
        }
        flapping.retain(|_, losses| *losses > 1);
        // A job that has never written one must look stale too.
        let unsaved = core.is_durable().then(|| status.checkpoint_age.unwrap_or(now.as_secs_f64()));
        let idle = (now - self.last_commit.unwrap_or_default()).as_secs_f64();
        self.metrics.gather(&status, idle, unsaved, &flapping, self.recorded.latest())
    }
}
