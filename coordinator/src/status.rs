//! The body of `/api/v1/status`: a coordinator and its jobs as people see them. Times are in seconds.

use std::collections::BTreeMap;

use reknit_protocol::{Census, Labels, Spent};
use serde::{Deserialize, Serialize};

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Status {
    pub leader: bool,
    /// Where workers connect.
    #[serde(default)]
    pub listen: String,
    /// On a standby: where workers connect to the leader.
    pub follows: Option<String>,
    /// What is wrong with the coordinators or their store, if anything.
    pub reason: Option<String>,
    /// Unix time, by the leader's clock.
    #[serde(default)]
    pub time: f64,
    /// A standby has them from the leader, or else has none and a `reason`.
    pub jobs: Vec<JobStatus>,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
#[non_exhaustive]
pub struct JobStatus {
    pub name: String,
    pub state: JobState,
    /// What the job is doing, or why it is not moving, in a sentence.
    pub summary: String,
    pub moving: bool,
    /// The step in progress, which is also the number of steps committed.
    pub step: u64,
    pub view: u64,
    pub min_workers: u32,
    /// In rank order.
    pub members: Vec<WorkerStatus>,
    /// Connected workers that are not members.
    pub candidates: Vec<WorkerStatus>,
    /// What the job waits for, once that has lasted, or why it has failed. Unlike the summary, it has no running times.
    pub reason: Option<String>,
    /// Over the last minute.
    pub step_time: Option<f64>,
    pub samples_per_second: Option<f64>,
    pub goodput: Option<f64>,
    pub checkpoint_age: Option<f64>,
    /// The latest of each value that the program records. `None` is one that is not finite.
    #[serde(skip_serializing_if = "BTreeMap::is_empty")]
    pub recorded: BTreeMap<String, Option<f64>>,
    /// If the job has sharded state.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub shards: Option<ShardStatus>,
    /// If its workers form replicas: those of the members first.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub replicas: Vec<ReplicaStatus>,
    pub groups: Vec<GroupStatus>,
    pub shapes: Vec<ShapeStatus>,
    /// The oldest first.
    pub events: Vec<JobEvent>,
    /// Only for the job that `?history=` names.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub history: Vec<Interval>,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum JobState {
    #[default]
    Forming,
    Running,
    Paused,
    Recovering,
    Suspended,
    Complete,
    Failed,
}

impl JobState {
    pub(crate) const ALL: [JobState; 7] =
        [Self::Forming, Self::Running, Self::Paused, Self::Recovering, Self::Suspended, Self::Complete, Self::Failed];

    pub fn name(self) -> String {
        format!("{self:?}").to_lowercase()
    }

    pub fn has_ended(self) -> bool {
        matches!(self, JobState::Suspended | JobState::Complete | JobState::Failed)
    }
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
#[non_exhaustive]
pub struct WorkerStatus {
    pub name: String,
    pub labels: Labels,
    /// The name of its replica, if it is in one.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub replica: Option<String>,
    /// `working`, `joining`, `draining`, `waiting` or `missing`.
    pub state: String,
    /// On a straggler: how many times the usual time it takes for a micro-batch.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub slowness: Option<f64>,
    /// Whether it is silent, or others wait for it.
    pub holds_up: bool,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub doing: Option<String>,
    /// Its recent steps, on average.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub time: Option<StepTime>,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
#[non_exhaustive]
pub struct ReplicaStatus {
    pub name: String,
    pub size: u32,
    pub is_member: bool,
    /// That of its workers, or `missing` if one of its ranks is.
    pub state: String,
    /// Those that are known, in the order of their ranks in it.
    pub workers: Vec<String>,
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct StepTime {
    pub compute: f64,
    pub communication: f64,
    pub waiting: f64,
}

impl From<Spent> for StepTime {
    fn from(spent: Spent) -> StepTime {
        let [compute, communication, waiting] = spent.phases().map(|(_, time)| time.as_secs_f64());
        StepTime { compute, communication, waiting }
    }
}

/// How well the pieces of a job's sharded state are kept.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct ShardStatus {
    pub pieces: usize,
    /// How many have fewer keepers than they should.
    pub short: usize,
    /// The most keepers that a piece should have, and the fewest that one has.
    pub copies: u32,
    pub fewest_copies: u32,
}

impl From<Census> for ShardStatus {
    fn from(Census { pieces, short, copies, fewest, .. }: Census) -> ShardStatus {
        ShardStatus { pieces, short, copies, fewest_copies: fewest }
    }
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct GroupStatus {
    pub name: String,
    pub size: usize,
    pub members: Vec<String>,
}

/// One named tensor in the shape table, with each member's shape.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct ShapeStatus {
    pub group: String,
    pub name: String,
    pub dtype: String,
    pub shapes: Vec<(String, Vec<usize>)>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct JobEvent {
    pub time: f64,
    pub step: u64,
    /// The cause of a view change, or `warning` or `failure`.
    pub kind: String,
    pub text: String,
}

/// A stretch of a second, or of one step if that is longer.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Interval {
    /// When it ended.
    pub time: f64,
    pub commits: u64,
    pub samples: u64,
    /// Its time in attempts that committed, and the rest.
    pub productive: f64,
    pub lost: f64,
    /// The mean over its steps of each value that the program records.
    #[serde(default, skip_serializing_if = "BTreeMap::is_empty")]
    pub recorded: BTreeMap<String, f64>,
}
