//! The messages of the control link. `docs/protocol.md` gives their order.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use minicbor::{Decode, Encode};
use serde::{Deserialize, Serialize};

use crate::{
    Attempt, Ballot, Blocked, Bookmark, CallId, Descriptor, Entry, Holding, Incarnation, Keeping, Plan, Policy,
    Preparation, Profile, Ruling, RunId, ShapeKey, Term, Trail, View, ViewChange, ViewId, wire,
};

/// How many of a job's recorded values are charted, and the most bytes that the name of one has.
pub const MAX_RECORDED: usize = 32;
pub const MAX_RECORDED_NAME: usize = 128;

/// The most subgroups that a worker tells its coordinator of.
pub const MAX_SHOWN_GROUPS: usize = 64;

/// The first message on a control link.
#[derive(Clone, Debug, PartialEq, Eq, Encode, Decode)]
pub struct Hello {
    #[n(0)]
    pub job: String,
    #[n(1)]
    pub intent: Intent,
    #[n(2)]
    pub complaint: Option<Complaint>,
    /// Room for optional features. Unknown keys are ignored.
    #[n(3)]
    pub extras: BTreeMap<String, Vec<u8>>,
}

impl Hello {
    pub fn new(job: &str, intent: Intent) -> Hello {
        Hello { job: job.into(), intent, complaint: None, extras: BTreeMap::new() }
    }
}

/// A worker's report to a standby that it has lost the leader of `term`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Encode, Decode)]
pub struct Complaint {
    #[n(0)]
    pub worker: Incarnation,
    #[n(1)]
    pub term: Term,
    /// Whether the leader's address is closed, or answers as a standby. Otherwise the leader has only been silent.
    #[n(2)]
    pub gone: bool,
}

/// Why a client has connected.
#[derive(Clone, Debug, PartialEq, Eq, Encode, Decode)]
pub enum Intent {
    /// To work on the job.
    #[n(0)]
    Work,
    /// A supervisor has seen this worker's process die.
    #[n(1)]
    Died(#[n(0)] Incarnation),
    /// To remove the record of a job that has ended, so that its name can be used again.
    #[n(2)]
    Forget,
    /// To drain the worker of this name. With an empty job's name, it is looked for in all jobs.
    #[n(3)]
    Drain(#[n(0)] String),
    /// To get the leader's status, with the history of the job if one is named.
    #[n(4)]
    Status,
}

/// The coordinator's deadlines, which its workers adopt.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Encode, Decode)]
pub struct Timeouts {
    /// How long a process may be silent.
    #[n(0)]
    pub silence: Duration,
    /// How long a live worker may keep the others waiting.
    #[n(1)]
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
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Encode, Decode)]
pub struct Memory {
    /// The run in which it has seen a commit.
    #[n(0)]
    pub run: Option<RunId>,
    /// The view that admitted it, if it believes that it is a member.
    #[n(1)]
    pub since: Option<ViewId>,
    #[n(2)]
    pub last_commit: Option<Attempt>,
    /// Its yes vote that has had no verdict.
    #[n(3)]
    pub open_yes: Option<Attempt>,
    /// The last attempt that its program began, in this membership.
    #[n(4)]
    pub begun: Option<Attempt>,
}

/// A worker's answer to a leader's welcome.
#[derive(Clone, Debug, PartialEq, Eq, Encode, Decode)]
pub struct Report {
    #[cbor(n(0), with = "wire::arc")]
    pub profile: Arc<Profile>,
    #[n(1)]
    pub policy: Policy,
    #[n(2)]
    pub memory: Memory,
    #[n(3)]
    pub draining: bool,
    /// `None` without a checkpoint directory, and otherwise whether that had checkpoints when the worker started.
    #[n(4)]
    pub checkpoints: Option<bool>,
    /// A digest of the state that it had when it joined, if it had been given one.
    #[n(5)]
    pub first_state: Option<u64>,
    /// Its pieces of sharded state since its last commit, and those that it has if its open yes vote has committed.
    #[cbor(n(6), default)]
    pub keeping: Keeping,
    #[n(7)]
    pub offered: Option<Keeping>,
}

/// Why an operation in a checkpoint directory has not succeeded.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize, Encode, Decode)]
pub enum Trouble {
    #[n(0)]
    Error(#[n(0)] String),
    /// The operation is past its deadline, and may still complete.
    #[n(1)]
    Hung(#[n(0)] String),
}

impl Trouble {
    pub fn into_text(self) -> String {
        let (Trouble::Error(text) | Trouble::Hung(text)) = self;
        text
    }
}

/// Who writes a checkpoint that the coordinator has asked for.
#[derive(Clone, Debug, Default, PartialEq, Eq, Encode, Decode)]
pub struct SaveOrder {
    /// In rank order. If there are none, whoever is asked writes all of it.
    #[cbor(n(0), with = "wire::arc")]
    pub writers: Arc<Vec<Incarnation>>,
    /// Tells this try from earlier ones.
    #[n(1)]
    pub number: u64,
}

/// What one writer knows of a try at that checkpoint.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Encode, Decode)]
pub struct WrittenPart {
    /// Of its replicated state. The parts make a checkpoint only if all writers have the same.
    #[n(0)]
    pub digest: u64,
    /// Whether it has found all parts there, and has made the checkpoint visible.
    #[n(1)]
    pub is_last: bool,
}

/// Why a worker's part in the job is over.
#[derive(Clone, Debug, PartialEq, Eq, Encode, Decode)]
pub enum Dismissal {
    /// Its request to finish has been stored.
    #[n(0)]
    Finished,
    /// It is not needed: it was drained, or the job is complete. Not a failure.
    #[n(1)]
    Released(#[n(0)] String),
    /// It may not take part.
    #[n(2)]
    Refused(#[n(0)] String),
    /// Another live worker has its name. The worker tries again, as the other may be about to time out.
    #[n(3)]
    NameInUse(#[n(0)] String),
    /// The job's state is gone.
    #[n(4)]
    StateLost(#[n(0)] String),
    /// These workers have died, one after another, with this micro-batch of the next step.
    #[n(5)]
    Poisoned {
        #[n(0)]
        batch: u64,
        #[n(1)]
        victims: String,
    },
    /// Its replica has been dropped, and can join again only if all of its processes are started again.
    #[n(6)]
    ReplicaDropped(#[n(0)] String),
}

#[derive(Clone, Debug, PartialEq, Eq, Encode, Decode)]
pub enum ToCoordinator {
    #[n(0)]
    Hello(#[n(0)] Hello),
    #[n(1)]
    Report(#[n(0)] Report),
    #[n(2)]
    Heartbeat,
    /// `since` is the view that had admitted the worker when it asked, or `None` from a candidate. `saved` is the
    /// newest checkpoint that it has found or written on request. A founder adds a digest of its state.
    #[n(3)]
    Enter {
        #[n(0)]
        entry: Entry,
        #[n(1)]
        since: Option<ViewId>,
        #[n(2)]
        saved: Option<Bookmark>,
        #[cbor(n(3), with = "wire::arc")]
        trail: Arc<Trail>,
        #[n(4)]
        first_state: Option<u64>,
        /// From a candidate that would rather prepare first, if the job can do without it for now.
        #[cbor(n(5), default)]
        prepares: bool,
    },
    #[n(4)]
    Vote {
        #[n(0)]
        attempt: Attempt,
        #[n(1)]
        ballot: Ballot,
    },
    /// "Let me go at the next commit."
    #[n(5)]
    Drain,
    /// "My program has ended well."
    #[n(6)]
    Finish,
    /// "My program has ended without finishing the job."
    #[n(7)]
    Leave,
    /// What its program has been waiting for, or that it waits no more.
    #[n(8)]
    Blocked(#[cbor(n(0), decode_with = "wire::strictly")] Option<Blocked>),
    /// "This call outside a step, among these members, may not have completed everywhere. This is what I have."
    #[n(9)]
    UnresolvedCall {
        #[n(0)]
        call: CallId,
        #[n(1)]
        members: Vec<Incarnation>,
        #[n(2)]
        holding: Holding,
    },
    /// Its named tensors that have changed. It comes just before a vote or a request for a plan.
    #[n(10)]
    Declare(#[n(0)] Vec<(ShapeKey, Descriptor)>),
    /// In an attempt that is watched: the [`Chore`](crate::Chore) that it is working on, and how many of that kind there are.
    #[n(11)]
    Taking(#[n(0)] Option<(u64, u64)>),
    /// The answer to a probe: the workers that it could not open a link to, and why.
    #[n(12)]
    Probed(#[n(0)] Vec<(Incarnation, String)>),
    /// For status alone: the subgroups that it is in, the age of the last checkpoint that it wrote, and what is
    /// wrong with its checkpoint directory.
    #[n(13)]
    News {
        #[n(0)]
        groups: Vec<String>,
        #[n(1)]
        checkpoint_age: Option<Duration>,
        #[n(2)]
        trouble: Option<Trouble>,
    },
    /// What it is doing for all members, such as a `once`. They wait for that without a deadline.
    #[n(14)]
    Busy(#[n(0)] Option<String>),
    /// The digest of each tensor in its last audit.
    #[n(15)]
    Itemized(#[n(0)] BTreeMap<String, u64>),
    /// The pieces that it has if this attempt commits. It comes before a yes vote, if they are others than before.
    #[n(16)]
    Offer(#[n(0)] Attempt, #[n(1)] Keeping),
    /// Its audit of sharded state. For each set of keepers that it is in: a hash of that set, and a digest of the pieces
    /// that they have in common. It comes before the vote.
    #[n(17)]
    PieceDigests(#[n(0)] Attempt, #[n(1)] BTreeMap<u64, u64>),
    /// It answers `Save`, before the next `Enter`.
    #[n(18)]
    Part(#[n(0)] WrittenPart),
    /// For charts alone: the means that the program has recorded in this attempt, as the bits of `f64`s. The first member
    /// sends them just before its yes vote.
    #[n(19)]
    Recorded(#[n(0)] Attempt, #[n(1)] Vec<(String, u64)>),
}

#[derive(Clone, Debug, PartialEq, Eq, Encode, Decode)]
pub enum ToWorker {
    /// From a leader, in answer to [`Intent::Work`].
    #[n(0)]
    Welcome {
        #[n(0)]
        term: Term,
        #[n(1)]
        timeouts: Timeouts,
    },
    /// From a coordinator that does not lead.
    #[n(1)]
    Standby,
    /// The answer to any other intent.
    #[n(2)]
    Done(#[n(0)] Result<(), String>),
    /// `waiting` says why the job is not moving, if it is not. A leader that is `cut_off` from its store may have been
    /// replaced without knowing it. It is `stalled` if the job has been waiting for the store.
    #[n(3)]
    Heartbeat {
        #[cbor(n(0), with = "wire::optional_arc_str")]
        waiting: Option<Arc<str>>,
        #[n(1)]
        cut_off: bool,
        #[n(2)]
        stalled: bool,
    },
    /// "You are not in the view. Forget your votes and commits."
    #[n(4)]
    Candidate,
    /// "You are in this view." It settles an open vote: committed if it is `last_commit`, and aborted if not.
    #[n(5)]
    Seated {
        #[n(0)]
        run: RunId,
        #[cbor(n(1), with = "wire::arc")]
        view: Arc<View>,
        #[n(2)]
        last_commit: Option<Attempt>,
        /// The last attempt that any member's program began. Those that missed it run it as an aborted one.
        #[n(3)]
        begun: Option<Attempt>,
        /// Whether this run follows one that has lost its state.
        #[n(4)]
        after_loss: bool,
        /// Founders that have been candidates. They have passed the calls before the first loop without making them.
        #[cbor(n(5), with = "wire::arc")]
        ahead: Arc<Vec<Incarnation>>,
    },
    #[n(6)]
    View(#[cbor(n(0), with = "wire::arc")] Arc<ViewChange>),
    /// "Break off what you are doing with these." The view without them follows once it is stored.
    #[n(7)]
    Lost(#[cbor(n(0), with = "wire::arc")] Arc<Vec<Incarnation>>),
    /// To a candidate, or to a founder that is to restore a checkpoint: "The job is in this loop. Skip to it."
    #[n(8)]
    Skip {
        #[n(0)]
        run: RunId,
        #[n(1)]
        to_loop: u32,
        #[cbor(n(2), with = "wire::optional_arc")]
        trail: Option<Arc<Trail>>,
    },
    #[n(9)]
    Plan(#[n(0)] Plan),
    /// Without `next`, members ask for the plan as they enter the next step.
    #[n(10)]
    Verdict {
        #[n(0)]
        attempt: Attempt,
        #[n(1)]
        committed: bool,
        #[cbor(n(2), decode_with = "wire::strictly")]
        next: Option<Plan>,
    },
    #[n(11)]
    Dismiss(#[n(0)] Dismissal),
    /// "Another member has asked for a ruling on this call. Break it off and say what you have."
    #[n(12)]
    Poll(#[n(0)] CallId),
    #[n(13)]
    Ruling {
        #[n(0)]
        call: CallId,
        #[n(1)]
        ruling: Ruling,
    },
    /// These calls wait for each other and can never run. `caught` says that this worker is one of those waiting.
    #[n(14)]
    Deadlock {
        #[n(0)]
        calls: Vec<CallId>,
        #[n(1)]
        caught: bool,
        #[cbor(n(2), with = "wire::arc_str")]
        text: Arc<str>,
    },
    /// "An operator wants you to leave."
    #[n(15)]
    Drain,
    /// "The last copy of the state is about to be sent away. Write your part of a checkpoint, and enter again."
    #[n(16)]
    Save(#[cbor(n(0), default)] SaveOrder),
    /// "Try to open a link to each of these."
    #[n(17)]
    Probe(#[cbor(n(0), with = "wire::arc")] Arc<Vec<Incarnation>>),
    /// The answer to [`Intent::Status`], as JSON.
    #[n(18)]
    Status(#[n(0)] String),
    /// "Send the digest of each tensor in your last audit."
    #[n(19)]
    Itemize,
    /// "Your state is wrong. Never offer it to anyone." The member is dropped next.
    #[n(20)]
    Diverged,
    /// To a candidate that `prepares`: "Fetch a rough copy of the state, warm up, and enter again."
    #[n(21)]
    Prepare(#[n(0)] Preparation),
    /// How many workers the job was to begin with. It comes just before `Candidate` and `Seated`.
    #[n(22)]
    StartWorkers(#[n(0)] u32),
}
