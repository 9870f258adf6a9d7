//! Where a job stands, and why it is not moving. It only reads the other parts.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use reknit_protocol::{Blocked, Incarnation, Timeouts, Trouble};

use super::custody::Custody;
use super::gate::Gate;
use super::health::Health;
use super::listing::list;
use super::recovery::Recovery;
use super::roster::{Roster, Worker};
use super::rounds::Rounds;
use super::shapes::Shapes;
use super::time::Time;
use super::views::Views;
use crate::record::Fate;
use crate::status::{GroupStatus, JobState, JobStatus, ReplicaStatus, ShapeStatus, ShardStatus, WorkerStatus};

/// A wait or a silence is shown once it has lasted this long.
const WORTH_SHOWING: Duration = Duration::from_secs(1);
/// How many subgroups and tensors a status lists, and how many members of each.
const MOST_SHOWN: usize = 64;

/// A job's parts at one moment.
pub struct Snapshot<'a> {
    pub now: Time,
    pub timeouts: Timeouts,
    pub roster: &'a Roster,
    pub rounds: &'a Rounds,
    pub custody: &'a Custody,
    pub health: &'a Health,
    pub gate: &'a Gate,
    pub views: &'a Views,
    pub recovery: &'a Recovery,
    pub shapes: &'a Shapes,
}

impl Snapshot<'_> {
    pub fn status(&self, name: &str) -> JobStatus {
        let late = self.late(WORTH_SHOWING).map(|(_, late)| BTreeSet::from_iter(late)).unwrap_or_default();
        let (record, state) = (self.views.record(), self.state());
        let describe = |worker: &Worker| self.describe(worker, late.contains(&worker.id()), state == JobState::Forming);
        JobStatus {
            name: name.into(),
            step: self.rounds.next_step().max(record.steps).0,
            view: record.view.id.0,
            min_workers: self.roster.policy().min,
            members: self.roster.members().map(describe).collect(),
            candidates: self.roster.connected_by_name().filter(|worker| !worker.is_seated()).map(describe).collect(),
            reason: match &record.fate {
                Fate::Lost(_) if state == JobState::Suspended => {
                    Some("its workers were drained, and new ones resume it from their checkpoint".into())
                }
                Fate::Lost(reason) if self.roster.connections() == 0 => Some(format!("the state is lost: {reason}")),
                Fate::Failed(reason) => Some(reason.clone()),
                _ => self.why_waiting(),
            },
            state,
            shards: self.custody.census(self.roster).filter(|_| !state.has_ended()).map(ShardStatus::from),
            replicas: self.replicas(),
            groups: self.subgroups(),
            shapes: self.shape_table(),
            ..JobStatus::default()
        }
    }

    pub fn state(&self) -> JobState {
        let is_below_minimum = || self.gate.is_below_minimum(self.rounds.position(), self.roster, self.custody);
        match &self.views.record().fate {
            Fate::Unformed => JobState::Forming,
            Fate::Complete => JobState::Complete,
            Fate::Lost(_) if self.roster.connections() > 0 => JobState::Forming,
            Fate::Lost(_) if self.views.record().suspended => JobState::Suspended,
            Fate::Lost(_) | Fate::Failed(_) => JobState::Failed,
            Fate::Running if self.recovery.is_active() => JobState::Recovering,
            Fate::Running if self.rounds.have_all_entered() && is_below_minimum() => JobState::Paused,
            Fate::Running => JobState::Running,
        }
    }

    fn state_of(&self, worker: &Worker) -> &'static str {
        match worker {
            _ if !worker.is_connected() => "missing",
            _ if worker.is_draining() => "draining",
            _ if !worker.is_active() => "waiting",
            _ if self.custody.is_joiner(worker.id()) => "joining",
            _ => "working",
        }
    }

    fn replicas(&self) -> Vec<ReplicaStatus> {
        let roster = self.roster;
        let describe = |first: &Worker| {
            let (replica, id) = (first.profile().replica.as_ref()?, first.id());
            let lacks_rank = roster.replica_of(id).any(|other| !roster.is_connected(other));
            roster.stands_for_replica(id).then(|| ReplicaStatus {
                name: replica.name.clone(),
                size: replica.size,
                is_member: first.is_seated(),
                state: if lacks_rank { "missing" } else { self.state_of(first) }.into(),
                workers: roster.replica_of(id).map(|other| roster.name(other).into()).collect(),
            })
        };
        let candidates = roster.connected_by_name().filter(|worker| !worker.is_seated());
        roster.members().chain(candidates).filter_map(describe).collect()
    }

    fn describe(&self, worker: &Worker, is_late: bool, is_forming: bool) -> WorkerStatus {
        let id = worker.id();
        WorkerStatus {
            name: worker.name().into(),
            labels: worker.profile().labels.clone(),
            replica: worker.profile().replica.as_ref().map(|replica| replica.name.clone()),
            state: self.state_of(worker).into(),
            slowness: self.roster.replica_of(id).next().and_then(|first| self.health.slowness(first)),
            holds_up: is_late || !worker.is_connected() || self.silence(id).is_some(),
            doing: match self.silence(id) {
                Some(silence) => Some(format!("silent for {} s", silence.as_secs())),
                None if worker.is_seated() => self.member_activity(id, is_late),
                None if is_forming => Some("waits for the start".into()),
                None => Some(self.candidate_activity(id)),
            },
            time: self.health.spent(id).map(Into::into),
        }
    }

    fn candidate_activity(&self, id: Incarnation) -> String {
        if !self.gate.has_entered(id) {
            "not yet at its step loop".into()
        } else if !self.gate.has_replica_entered(id, self.roster) {
            "waits for the rest of its replica".into()
        } else if self.roster.is_full() {
            "a spare".into()
        } else if let Some(trail) = self.gate.elsewhere(id, self.rounds.position(), self.roster, self.custody) {
            format!("waits for the job at {}", trail.stop.place)
        } else {
            "waits for the next step".into()
        }
    }

    fn member_activity(&self, id: Incarnation, is_late: bool) -> Option<String> {
        match self.health.wait(id, self.now) {
            Some((wait, lasted)) if lasted >= WORTH_SHOWING => {
                Some(format!("waits in {}, {} s", wait.what, lasted.as_secs()))
            }
            _ if is_late => Some(self.health.busy_with(id).unwrap_or("busy with its own code").into()),
            _ => self.custody.trouble(id).cloned().map(Trouble::into_text),
        }
    }

    /// How long a worker has been silent, once it has missed a heartbeat for certain.
    fn silence(&self, id: Incarnation) -> Option<Duration> {
        let overdue = self.timeouts.heartbeat() + WORTH_SHOWING;
        Some(self.health.silent_for(id, self.now)).filter(|&silence| silence >= overdue)
    }

    /// A wait that has lasted for `limit`, and who holds it up. Nobody does while the job waits for the store.
    fn late(&self, limit: Duration) -> Option<(&Blocked, Vec<Incarnation>)> {
        if self.views.waits_for_store(self.roster) {
            return None;
        }
        self.health.late(limit, self.roster, self.custody, self.now)
    }

    /// Who keeps others in `wait`, and why.
    fn lateness(&self, wait: &Blocked, late: &[Incarnation]) -> String {
        let names = list(late.iter().map(|&id| self.roster.name(id)));
        match late.first().filter(|_| late.len() == 1).and_then(|&id| self.health.busy_with(id)) {
            Some(work) => format!("waiting for {names}, which {work}"),
            None => format!("waiting for {names}: not yet in {}", wait.what),
        }
    }

    /// Who holds up a running job, long before that is a reason to log or to drop anyone.
    pub fn holdup(&self) -> Option<String> {
        let active = || self.roster.active();
        let silent: Vec<_> = active().filter_map(|member| Some((member.name(), self.silence(member.id())?))).collect();
        if let Some(longest) = silent.iter().map(|(_, silence)| silence.as_secs()).max() {
            let (names, limit) = (list(silent.iter().map(|(name, _)| name)), self.timeouts.silence);
            return Some(format!("waiting for {names}: silent for {longest} s, and dropped at {limit:?}"));
        }
        let waits = || active().filter_map(|member| self.health.wait(member.id(), self.now));
        let lasted = waits().map(|(_, lasted)| lasted).max()?.as_secs();
        if let Some((wait, late)) = self.late(WORTH_SHOWING) {
            return Some(format!("{}, {lasted} s", self.lateness(wait, &late)));
        }
        let (wait, _) = waits().next().filter(|_| lasted > 0 && waits().count() == active().count())?;
        Some(format!("every member waits, the first in {}, and no data has moved for {lasted} s", wait.what))
    }

    pub fn why_waiting(&self) -> Option<String> {
        let Snapshot { roster, views, .. } = self;
        if views.waits_for_store(roster) {
            return views.stalled_view(roster, self.now).map(|id| format!("waiting for the store to take view {id}"));
        }
        let source = self.custody.awaited_source().filter(|_| !self.rounds.has_committed());
        match (self.state(), source) {
            (JobState::Forming, _) if roster.connections() == 0 => None,
            (JobState::Forming, _) => {
                let needed = roster.needed_to_start(views.record().fate == Fate::Unformed);
                Some(format!("waiting for {needed} workers to start"))
            }
            (JobState::Paused, _) if !views.can_store() => {
                Some("paused, and no worker can join while the store is away".into())
            }
            (JobState::Paused, _) => {
                Some(format!("paused with {} of at least {} workers", roster.seats(), roster.policy().min))
            }
            (JobState::Recovering, _) => {
                let missing = roster.members().filter(|member| !member.is_connected());
                Some(format!("waiting to hear from {}", list(missing.map(Worker::name))))
            }
            (JobState::Running, Some((name, _))) => {
                Some(format!("waiting for {name}, whose state the job begins from and no other founder has"))
            }
            _ => self.late(self.timeouts.silence).map(|(wait, late)| self.lateness(wait, &late)),
        }
    }

    fn subgroups(&self) -> Vec<GroupStatus> {
        let mut groups: BTreeMap<&str, Vec<&str>> = BTreeMap::new();
        for member in self.roster.active() {
            member.groups().iter().for_each(|group| groups.entry(group).or_default().push(member.name()));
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
        for member in self.roster.active() {
            for (key, descriptor) in self.shapes.of(member.id()).take(MOST_SHOWN) {
                let row = table.entry(key).or_insert_with(|| ShapeStatus {
                    group: key.group.clone(),
                    name: key.name.clone(),
                    dtype: descriptor.dtype.to_string(),
                    shapes: Vec::new(),
                });
                if row.shapes.len() < MOST_SHOWN {
                    row.shapes.push((member.name().into(), descriptor.shape.clone()));
                }
            }
        }
        table.into_values().take(MOST_SHOWN).collect()
    }
}
