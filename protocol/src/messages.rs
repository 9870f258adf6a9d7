//! The messages of the control link. `docs/protocol.md` gives their order.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use serde::{Deserialize, Serialize};

use crate::{
    Attempt, Ballot, Blocked, Bookmark, CallId, Descriptor, Entry, Holding, Incarnation, Plan, Policy, Profile, Ruling,
    RunId, ShapeKey, Term, Trail, View, ViewChange, ViewId,
};

/// The most subgroups that a worker tells its coordinator of.
pub const MAX_SHOWN_GROUPS: usize = 64;

/// The first message on a control link.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Hello {
    pub job: String,
    pub intent: Intent,
    pub complaint: Option<Complaint>,
    /// Room for optional features. Unknown keys are ignored.
    pub extras: BTreeMap<String, Vec<u8>>,
}

impl Hello {
    pub fn new(job: &str, intent: Intent) -> Hello {
        Hello { job: job.into(), intent, complaint: None, extras: BTreeMap::new() }
    }
}

/// A worker has lost the leader of `term`. It is for a standby to hear.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Complaint {
    pub worker: Incarnation,
    pub term: Term,
    /// Whether its address no longer leads to it. Otherwise it has only been silent.
    pub gone: bool,
}

/// Why a client has connected.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Intent {
    /// To work on the job.
    Work,
    /// A supervisor has seen this worker's process die.
    Died(Incarnation),
    /// To remove the record of a job that has ended, so that its name can be used again.
    Forget,
    /// To drain the worker of this name. With an empty job's name, it is looked for in all jobs.
    Drain(String),
    /// To get the leader's status, with the history of the job if one is named.
    Status,
}

/// The coordinator's deadlines, which its workers adopt.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Timeouts {
    /// How long a process may be silent.
    pub silence: Duration,
    /// How long a live worker may keep the others waiting.
    pub step: Duration,
}

impl Timeouts {
    /// How far apart a worker's heartbeats are.
    pub fn heartbeat(&self) -> Duration {
        (self.silence / 5).min(Duration::from_secs(1))
    }
}

impl Default for Timeouts {
    fn default() -> Self {
        Timeouts { silence: Duration::from_secs(5), step: Duration::from_secs(600) }
    }
}

/// What a worker remembers of the job, for a leader that has to find out where the job stands.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Memory {
    /// The job in which it has seen a commit.
    pub run: Option<RunId>,
    /// The view that admitted it, if it takes itself for a member.
    pub since: Option<ViewId>,
    pub last_commit: Option<Attempt>,
    /// Its yes vote that has had no verdict.
    pub open_yes: Option<Attempt>,
    /// The last attempt that its program began, in this membership.
    pub begun: Option<Attempt>,
}

/// A worker's answer to a leader's welcome.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Report {
    pub profile: Arc<Profile>,
    pub policy: Policy,
    pub memory: Memory,
    pub draining: bool,
    /// `None` without a checkpoint directory, and otherwise whether that had checkpoints when the worker started.
    pub checkpoints: Option<bool>,
    /// A digest of the state that it had when it joined, if it had been given one.
    pub first_state: Option<u64>,
}

/// Why work in a checkpoint directory has come to nothing.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Trouble {
    Error(String),
    /// It is past its deadline, and may yet be done.
    Hung(String),
}

impl Trouble {
    pub fn into_text(self) -> String {
        let (Trouble::Error(text) | Trouble::Hung(text)) = self;
        text
    }
}

/// Why a worker's part in the job is over.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Dismissal {
    /// Its request to finish has been stored.
    Finished,
    /// It is not needed: it was drained, or the job is complete. Not a failure.
    Released(String),
    /// It may not take part.
    Refused(String),
    /// Another live worker has its name. Worth another try, as that one may be about to time out.
    NameInUse(String),
    /// The job's state is gone.
    StateLost(String),
    /// These workers have died, one after another, with this micro-batch of the next step.
    Poisoned { batch: u64, victims: String },
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum ToCoordinator {
    Hello(Hello),
    Report(Report),
    Heartbeat,
    /// `since` is the view that had admitted the worker when it asked, or `None` from a candidate. `saved` is the
    /// newest checkpoint that it has found or written on request. A founder adds a digest of its state.
    Enter {
        entry: Entry,
        since: Option<ViewId>,
        saved: Option<Bookmark>,
        trail: Arc<Trail>,
        first_state: Option<u64>,
    },
    Vote {
        attempt: Attempt,
        ballot: Ballot,
    },
    /// "Let me go at the next commit."
    Drain,
    /// "My program has ended well."
    Finish,
    /// "My program has ended without finishing the job."
    Leave,
    /// What its program has been waiting for, or that it waits no more.
    Blocked(Option<Blocked>),
    /// "This call outside a step, among these members, may not have completed everywhere. This is what I have."
    Doubt {
        call: CallId,
        members: Vec<Incarnation>,
        holding: Holding,
    },
    /// Its named tensors that have changed. It comes just before a vote or a request for a plan.
    Declare(Vec<(ShapeKey, Descriptor)>),
    /// In an attempt that is watched: the micro-batch that it is working on, and how many the step has.
    Taking(Option<(u64, u64)>),
    /// The answer to a probe: the workers that it could not open a link to, and why.
    Probed(Vec<(Incarnation, String)>),
    /// For status alone: the subgroups that it is in, the age of the last checkpoint that it wrote, and what is
    /// wrong with its checkpoint directory.
    News {
        groups: Vec<String>,
        checkpoint_age: Option<Duration>,
        trouble: Option<Trouble>,
    },
    /// What it is doing for all members, such as a `once`. They wait for that without a deadline.
    Busy(Option<String>),
    /// The digest of each tensor in its last audit.
    Itemized(BTreeMap<String, u64>),
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum ToWorker {
    /// From a leader, in answer to [`Intent::Work`].
    Welcome {
        term: Term,
        timeouts: Timeouts,
    },
    /// From a coordinator that does not lead.
    Standby,
    /// The answer to any other intent.
    Done(Result<(), String>),
    /// `waiting` says why the job is not moving, if it is not. A leader that is `cut_off` from its store may have been
    /// replaced without knowing it. It is `stalled` if the job has been waiting for the store.
    Heartbeat {
        waiting: Option<Arc<str>>,
        cut_off: bool,
        stalled: bool,
    },
    /// "You are not in the view. Forget your votes and commits."
    Candidate,
    /// "You are in this view." It settles an open vote: committed if it is `last_commit`, and aborted if not.
    Seated {
        run: RunId,
        view: Arc<View>,
        last_commit: Option<Attempt>,
        /// The last attempt that any member's program began. Those that missed it run it as an aborted one.
        begun: Option<Attempt>,
        /// Whether this run follows one that has lost its state.
        after_loss: bool,
        /// Founders that have been candidates. They have passed the calls before the first loop without making them.
        ahead: Arc<Vec<Incarnation>>,
    },
    View(Arc<ViewChange>),
    /// "Break off what you are doing with these." The view without them follows once it is stored.
    Lost(Arc<Vec<Incarnation>>),
    /// To a candidate, or to a founder that is to restore a checkpoint: "The job is in this loop. Skip to it."
    Skip {
        run: RunId,
        to_loop: u32,
        trail: Option<Arc<Trail>>,
    },
    Plan(Plan),
    /// Without `next`, members ask for the plan as they enter the next step.
    Verdict {
        attempt: Attempt,
        committed: bool,
        next: Option<Plan>,
    },
    Dismiss(Dismissal),
    /// "Another member doubts this call. Break it off and say what you have."
    Poll(CallId),
    Ruling {
        call: CallId,
        ruling: Ruling,
    },
    /// These calls wait for each other and can never run. `caught` says that this worker is one of those waiting.
    Deadlock {
        calls: Vec<CallId>,
        caught: bool,
        text: Arc<str>,
    },
    /// "An operator wants you to leave."
    Drain,
    /// "You are about to be sent away with the last copy of the state. Write a checkpoint, and enter again."
    Save,
    /// "Try to open a link to each of these."
    Probe(Arc<Vec<Incarnation>>),
    /// The answer to [`Intent::Status`], as JSON.
    Status(String),
    /// "Send the digest of each tensor in your last audit."
    Itemize,
    /// "Your state is wrong. Never offer it to anyone." The member is dropped next.
    Diverged,
}
