//! Where a job stands, and why it is not moving.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use reknit_protocol::{Blocked, Incarnation, Profile, Trouble};

use super::{JobCore, Phase, Time, Worker, list};
use crate::record::Fate;
use crate::status::{GroupStatus, JobState, JobStatus, ShapeStatus, WorkerStatus};

/// A wait or a silence is shown once it has lasted this long.
const WORTH_SHOWING: Duration = Duration::from_secs(1);
/// How many subgroups and tensors a status lists, and how many members of each.
const MOST_SHOWN: usize = 64;

impl JobCore {
    /// What the core knows. Rates, events and the summary are the chronicle's to add.
    pub fn status(&self, now: Time) -> JobStatus {
        let late = self.stragglers(WORTH_SHOWING, now).map(|(_, late)| BTreeSet::from_iter(late)).unwrap_or_default();
        let describe = |profile: &Profile| {
            let id = profile.id.incarnation;
            let worker = self.workers.get(&id);
            let state = match worker {
                None => "missing",
                Some(worker) if worker.draining => "draining",
                Some(_) if !self.is_active(id) => "waiting",
                Some(_) if self.joiners.contains(&id) => "joining",
                Some(_) => "working",
            };
            WorkerStatus {
                name: profile.id.name.clone(),
                labels: profile.labels.clone(),
                state: state.into(),
                slowness: worker.and_then(|worker| worker.pace.slowness),
                holds_up: late.contains(&id) || worker.is_none_or(|worker| self.silence(worker, now).is_some()),
                doing: worker.and_then(|worker| self.doing(id, worker, late.contains(&id), now)),
                time: worker.and_then(|worker| worker.pace.spent).map(Into::into),
            }
        };
        let candidates = self.names.values().filter(|id| !self.seated.contains(id));
        JobStatus {
            name: self.name.clone(),
            state: self.state(),
            step: self.step(),
            view: self.record.view.id.0,
            min_workers: self.policy.min,
            members: self.record.view.members.iter().map(|member| describe(&member.profile)).collect(),
            candidates: candidates.map(|id| describe(&self.workers[id].profile)).collect(),
            reason: match &self.record.fate {
                Fate::Lost(_) if self.state() == JobState::Suspended => {
                    Some("its workers were drained, and new ones resume it from their checkpoint".into())
                }
                Fate::Lost(reason) if self.workers.is_empty() => Some(format!("the state is lost: {reason}")),
                Fate::Failed(reason) => Some(reason.clone()),
                _ => self.why_waiting(now),
            },
            groups: self.subgroups(),
            shapes: self.shape_table(),
            ..JobStatus::default()
        }
    }

    fn step(&self) -> u64 {
        self.next_step().max(self.record.steps).0
    }

    pub fn state(&self) -> JobState {
        match (&self.record.fate, &self.phase) {
            (Fate::Unformed, _) => JobState::Forming,
            (Fate::Complete, _) => JobState::Complete,
            (Fate::Lost(_), _) if !self.workers.is_empty() => JobState::Forming,
            (Fate::Lost(_), _) if self.record.suspended => JobState::Suspended,
            (Fate::Lost(_) | Fate::Failed(_), _) => JobState::Failed,
            (_, Phase::Recovering { .. } | Phase::Recovered { .. }) => JobState::Recovering,
            (_, Phase::Gate) if self.awaited.is_empty() && self.is_below_minimum() => JobState::Paused,
            _ => JobState::Running,
        }
    }

    /// Whether the job had a reason for not moving at the last tick.
    pub fn is_waiting(&self) -> bool {
        self.waiting.is_some()
    }

    /// Whether any worker has a directory for checkpoints.
    pub fn is_durable(&self) -> bool {
        self.workers.values().any(|worker| worker.durable)
    }

    /// How long a worker has been silent, once it has missed a heartbeat for certain.
    fn silence(&self, worker: &Worker, now: Time) -> Option<Duration> {
        let overdue = self.timeouts.heartbeat() + WORTH_SHOWING;
        Some(now.saturating_sub(worker.heard)).filter(|&silence| silence >= overdue)
    }

    fn doing(&self, id: Incarnation, worker: &Worker, is_late: bool, now: Time) -> Option<String> {
        if let Some(silence) = self.silence(worker, now) {
            return Some(format!("silent for {} s", silence.as_secs()));
        }
        if !self.seated.contains(&id) {
            let is_full = self.seated.len() >= self.policy.max as usize;
            return Some(match &worker.entry {
                _ if self.state() == JobState::Forming => "waits for the start".into(),
                None => "not yet at its step loop".into(),
                Some(_) if is_full => "a spare".into(),
                Some(_) if worker.sent_to.is_some() && !self.is_in_this_loop(worker) => {
                    format!("waits for the job at {}", worker.trail.stop.place)
                }
                Some(_) => "waits for the next step".into(),
            });
        }
        match worker.blocked.as_ref().map(|(wait, since)| (wait, now.saturating_sub(*since))) {
            Some((wait, lasted)) if lasted >= WORTH_SHOWING => {
                Some(format!("waits in {}, {} s", wait.what, lasted.as_secs()))
            }
            _ if is_late => Some(worker.busy.clone().unwrap_or("busy with its own code".into())),
            _ => worker.trouble.clone().map(Trouble::into_text),
        }
    }

    /// Who keeps others in `wait`, and why.
    fn lateness(&self, wait: &Blocked, late: &[Incarnation]) -> String {
        let names = list(late.iter().map(|id| &self.workers[id].profile.id.name));
        match late {
            [id] if self.workers[id].busy.is_some() => {
                format!("waiting for {names}, which {}", self.workers[id].busy.as_deref().unwrap_or_default())
            }
            _ => format!("waiting for {names}: not yet in {}", wait.what),
        }
    }

    /// Who holds up a running job, long before that is a reason to log or to drop anyone.
    pub fn holdup(&self, now: Time) -> Option<String> {
        let name = |worker: &Worker| worker.profile.id.name.clone();
        let silent: Vec<_> =
            self.active().filter_map(|(_, worker)| Some((name(worker), self.silence(worker, now)?))).collect();
        if let Some(longest) = silent.iter().map(|(_, silence)| silence.as_secs()).max() {
            let (names, limit) = (list(silent.iter().map(|(name, _)| name)), self.timeouts.silence);
            return Some(format!("waiting for {names}: silent for {longest} s, and dropped at {limit:?}"));
        }
        let waits = || self.active().filter_map(|(_, worker)| worker.blocked.as_ref());
        let lasted = waits().map(|(_, since)| now.saturating_sub(*since)).max()?.as_secs();
        if let Some((wait, late)) = self.stragglers(WORTH_SHOWING, now) {
            return Some(format!("{}, {lasted} s", self.lateness(wait, &late)));
        }
        let (wait, _) = waits().next().filter(|_| lasted > 0 && waits().count() == self.active().count())?;
        Some(format!("every member waits, the first in {}, and no data has moved for {lasted} s", wait.what))
    }

    pub(super) fn why_waiting(&self, now: Time) -> Option<String> {
        if self.waits_for_store() {
            return self
                .stalled_write(now)
                .map(|write| format!("waiting for the store to take view {}", write.change.id));
        }
        match self.state() {
            JobState::Forming if self.workers.is_empty() => None,
            JobState::Forming => Some(format!("waiting for {} workers to start", self.needed_to_start())),
            JobState::Paused if !self.can_store() => {
                Some("paused, and no worker can join while the store is away".into())
            }
            JobState::Paused => {
                Some(format!("paused with {} of at least {} workers", self.seated.len(), self.policy.min))
            }
            JobState::Recovering => {
                let members = self.record.view.members.iter();
                let missing = members.filter(|member| !self.workers.contains_key(&member.incarnation()));
                Some(format!("waiting to hear from {}", list(missing.map(|member| member.name()))))
            }
            JobState::Running if self.last_commit.is_none() && self.source.wait().is_some() => self.source.wait(),
            _ => self.stragglers(self.timeouts.silence, now).map(|(wait, late)| self.lateness(wait, &late)),
        }
    }

    fn subgroups(&self) -> Vec<GroupStatus> {
        let mut groups: BTreeMap<&str, Vec<&str>> = BTreeMap::new();
        for (_, worker) in self.active() {
            worker.groups.iter().for_each(|group| groups.entry(group).or_default().push(&worker.profile.id.name));
        }
        let describe = |(name, members): (&str, Vec<&str>)| GroupStatus {
            name: name.into(),
            size: members.len(),
            members: members.into_iter().take(MOST_SHOWN).map(Into::into).collect(),
        };
        groups.into_iter().take(MOST_SHOWN).map(describe).collect()
    }

    fn shape_table(&self) -> Vec<ShapeStatus> {
        let mut table: BTreeMap<_, ShapeStatus> = BTreeMap::new();
        for (_, worker) in self.active() {
            for (key, descriptor) in worker.shapes.descriptors.iter().take(MOST_SHOWN) {
                let row = table.entry(key).or_insert_with(|| ShapeStatus {
                    group: key.group.clone(),
                    name: key.name.clone(),
                    dtype: descriptor.dtype.to_string(),
                    shapes: Vec::new(),
                });
                if row.shapes.len() < MOST_SHOWN {
                    row.shapes.push((worker.profile.id.name.clone(), descriptor.shape.clone()));
                }
            }
        }
        table.into_values().take(MOST_SHOWN).collect()
    }
}
