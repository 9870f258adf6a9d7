//! A job as people see it.

use reknit_protocol::{Labels, Profile};
use serde::{Deserialize, Serialize};

use super::{JobCore, Phase, Time, list};
use crate::record::Fate;

/// One job in `/api/v1/status`.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct JobStatus {
    pub name: String,
    pub state: JobState,
    /// The step in progress, which is also the number of steps committed.
    pub step: u64,
    pub view: u64,
    /// In rank order.
    pub members: Vec<WorkerStatus>,
    /// Connected workers that are not members.
    pub candidates: Vec<WorkerStatus>,
    /// Why the job is not moving, if it is not.
    pub reason: Option<String>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum JobState {
    Forming,
    Running,
    Paused,
    Recovering,
    Complete,
    Failed,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct WorkerStatus {
    pub name: String,
    pub labels: Labels,
    /// `working`, `joining`, `draining`, `waiting` or `missing`.
    pub state: String,
    /// On a straggler: how many times the usual time it takes for a micro-batch.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub slowness: Option<f64>,
}

impl JobCore {
    pub fn status(&self, now: Time) -> JobStatus {
        let describe = |profile: &Profile| {
            let id = profile.id.incarnation;
            let state = match self.workers.get(&id) {
                None => "missing",
                Some(worker) if worker.draining => "draining",
                Some(_) if !self.is_active(id) => "waiting",
                Some(_) if self.joiners.contains(&id) => "joining",
                Some(_) => "working",
            };
            let slowness = self.workers.get(&id).and_then(|worker| worker.pace.slowness);
            WorkerStatus {
                name: profile.id.name.clone(),
                labels: profile.labels.clone(),
                state: state.into(),
                slowness,
            }
        };
        let candidates = self.names.values().filter(|id| !self.seated.contains(id));
        JobStatus {
            name: self.name.clone(),
            state: self.state(),
            step: self.next_step().max(self.record.steps).0,
            view: self.record.view.id.0,
            members: self.record.view.members.iter().map(|member| describe(&member.profile)).collect(),
            candidates: candidates.map(|id| describe(&self.workers[id].profile)).collect(),
            reason: match &self.record.fate {
                Fate::Lost(reason) if self.workers.is_empty() => Some(format!("the state is lost: {reason}")),
                Fate::Failed(reason) => Some(reason.clone()),
                _ => self.why_waiting(now),
            },
        }
    }

    fn state(&self) -> JobState {
        match (&self.record.fate, &self.phase) {
            (Fate::Unformed, _) => JobState::Forming,
            (Fate::Complete, _) => JobState::Complete,
            (Fate::Lost(_), _) if !self.workers.is_empty() => JobState::Forming,
            (Fate::Lost(_) | Fate::Failed(_), _) => JobState::Failed,
            (_, Phase::Recovering { .. } | Phase::Recovered { .. }) => JobState::Recovering,
            (_, Phase::Gate) if self.seated.len() < self.policy.min as usize && self.awaited.is_empty() => {
                JobState::Paused
            }
            _ => JobState::Running,
        }
    }

    pub(super) fn why_waiting(&self, now: Time) -> Option<String> {
        if let Some(write) = self.write.as_ref().filter(|_| self.waits_for_store()) {
            let slow = now.saturating_sub(write.since).as_secs() >= 1;
            return slow.then(|| format!("waiting for the store to take view {}", write.change.id));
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
            JobState::Running | JobState::Complete | JobState::Failed => {
                let (wait, late) = self.stragglers(self.timeouts.silence, now)?;
                let names = list(late.iter().map(|id| &self.workers[id].profile.id.name));
                Some(format!("waiting for {names}: not yet in {}", wait.what))
            }
        }
    }
}
