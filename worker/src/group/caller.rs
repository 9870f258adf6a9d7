//! One copy of a group, with what its calls are made with: the team that its ranks refer to, and its stream.

use std::cell::RefCell;
use std::sync::Arc;

use reknit_collectives::{Doom, EarlyLaunch, Event, OnGpu, Planned, Stream, Team};
use reknit_protocol::{CallId, Lane};

use super::groups::Groups;
use super::members::Members;
use super::selection::Selection;
use crate::core::LaneTeam;
use crate::error::{Error, Result};
use crate::host::{Host, ending};
use crate::runtime::Runtime;

#[derive(Clone)]
pub(super) struct Caller {
    selection: Arc<Selection>,
    /// The team that this copy's ranks refer to, if that is not the latest.
    pinned: Option<Arc<Team>>,
    /// Whether this copy may be called inside the micro-batch loop.
    is_usable_in_batches: bool,
    takes_only_plain: bool,
    /// The stream on which the caller uses tensors on a GPU, and the point in it at which the inputs are ready.
    stream: Stream,
    ready: Option<Arc<Event>>,
}

/// The work that this thread runs in the background.
struct Working {
    /// The lane whose turn it holds, and the copy of the group that it was given.
    lane: Lane,
    caller: Caller,
    /// What has been launched for its call already.
    early: Option<EarlyLaunch>,
    /// The end of what it has left running on a GPU.
    done: Option<Arc<Event>>,
}

thread_local! {
    static WORKING: RefCell<Option<Working>> = const { RefCell::new(None) };
}

/// The lane whose turn this thread holds, if it is running work in the background.
pub(super) fn lane_held() -> Option<Lane> {
    WORKING.with_borrow(|working| working.as_ref().map(|working| working.lane))
}

pub(super) fn take_early_launch() -> Option<EarlyLaunch> {
    WORKING.with_borrow_mut(|working| working.as_mut()?.early.take())
}

impl Caller {
    pub fn new(groups: Arc<Groups>, name: &str, members: Members) -> Caller {
        Caller {
            selection: Arc::new(Selection::new(groups, name, members)),
            pinned: None,
            is_usable_in_batches: false,
            takes_only_plain: false,
            stream: Stream::default(),
            ready: None,
        }
    }

    pub fn selection(&self) -> &Selection {
        &self.selection
    }

    pub fn groups(&self) -> &Arc<Groups> {
        self.selection.groups()
    }

    pub fn runtime(&self) -> &Arc<Runtime> {
        self.groups().runtime()
    }

    pub fn stream(&self) -> Stream {
        self.stream
    }

    pub fn is_usable_in_batches(&self) -> bool {
        self.is_usable_in_batches
    }

    pub fn takes_only_plain(&self) -> bool {
        self.takes_only_plain
    }

    pub fn on_stream(&self, stream: Stream) -> Caller {
        Caller { stream, ready: None, ..self.clone() }
    }

    /// A copy whose calls on a GPU wait only for the point `ready` of its stream.
    pub fn ready_at(&self, ready: Option<Arc<Event>>) -> Caller {
        Caller { ready, ..self.clone() }
    }

    pub fn usable_in_batches(&self) -> Caller {
        Caller { is_usable_in_batches: true, ..self.clone() }
    }

    /// A copy whose calls fail on every member if one of them sends anything but a plain tensor.
    pub fn only_plain(&self) -> Caller {
        Caller { takes_only_plain: true, ..self.clone() }
    }

    /// A copy whose ranks keep the meaning that they have now. It is for calls that are made before the next step.
    pub fn pinned(&self) -> Caller {
        Caller { pinned: self.team(), ..self.clone() }
    }

    /// [`pinned`](Self::pinned), or `None` on a non-member. It fails if a call made now would.
    pub fn bind(&self, verb: &str) -> Result<Option<Caller>> {
        Ok(self
            .team_to_call(verb)?
            .map(|lane_team| Caller { pinned: Some(self.bound_team(&lane_team)), ..self.clone() }))
    }

    /// The team that the caller's ranks refer to; `None` on a non-member.
    pub fn team(&self) -> Option<Arc<Team>> {
        self.pinned_team().or_else(|| self.runtime().with(|core| Some(core.team(&self.selection.lane_team(core)?))))
    }

    /// [`team`](Self::team) on a member.
    pub fn bound_team(&self, lane_team: &LaneTeam) -> Arc<Team> {
        self.pinned_team().unwrap_or_else(|| self.runtime().with(|core| core.team(lane_team)))
    }

    /// Work in the background keeps the ranks that its group had when it was started, through whichever copy it calls.
    fn pinned_team(&self) -> Option<Arc<Team>> {
        let same = |caller: &&Caller| caller.selection.lane() == self.selection.lane();
        let of_work = |working: &Option<Working>| working.as_ref().map(|one| &one.caller).filter(same)?.pinned.clone();
        self.pinned.clone().or_else(|| WORKING.with_borrow(of_work))
    }

    /// The lane and the team for a call that the program makes now; `None` on a non-member.
    pub fn team_to_call(&self, verb: &str) -> Result<Option<LaneTeam>> {
        let lane_team = self.runtime().with(|core| match ending(core) {
            Some(error) => Err(error),
            None if core.in_step() && core.base().is_none() => Err(Error::StepAborted),
            None => Ok(self.selection.lane_team(core)),
        })?;
        if lane_team.is_some() && lane_held().is_none() && !self.is_usable_in_batches && self.groups().is_in_batches() {
            return Err(Error::Invalid(format!(
                "{verb} was called inside the micro-batch loop or a map's function, which workers run different \
                 numbers of times; call it afterwards, or use step.record(). In Python, \
                 job.steps(..., lockstep=True) allows it in a micro-batch"
            )));
        }
        Ok(lane_team)
    }

    /// Runs `work` on this thread as work in the background, which holds the turn of `lane`. It must not panic. This also
    /// gives the end of what it has left running on a GPU.
    pub fn work_in_lane<T>(
        &self,
        lane: Lane,
        early: Option<EarlyLaunch>,
        work: impl FnOnce() -> T,
    ) -> (T, Option<Arc<Event>>) {
        WORKING.set(Some(Working { lane, caller: self.clone(), early, done: None }));
        let outcome = work();
        (outcome, WORKING.take().and_then(|working| working.done))
    }

    /// Has the caller's stream wait for `done`: now, or in the background when the handle is waited for.
    pub fn order_after(&self, done: Arc<Event>) -> Result<()> {
        WORKING.with_borrow_mut(|working| {
            match working {
                Some(working) => working.done = Some(done),
                None => done.hold_back(self.stream)?,
            }
            Ok(())
        })
    }

    /// What the plan says of a call in this step. `turn` is the lane whose turn the caller holds.
    pub fn planned(&self, turn: Option<Lane>) -> Planned {
        let plan = self.groups().call_plan();
        let (runs, early) = (plan.runs(), plan.allows_early_launch(turn) && self.runtime().gpu().is_some());
        drop(plan);
        Planned { gradients: self.is_usable_in_batches, runs, early: early.then(|| self.unmatched()) }
    }

    /// A program that waits inside Reknit for a call that another member never makes is found by the search for
    /// deadlocks. One that is blocked on its device is not, so there the launch is given up.
    fn unmatched(&self) -> Doom {
        let (runtime, limit) = (Arc::downgrade(self.runtime()), self.runtime().timeouts().silence);
        Arc::new(move |age| age > limit && runtime.upgrade().is_none_or(|one| !one.with(|core| core.is_waiting())))
    }

    /// What `call` needs in order to use this worker's GPU, if it has one.
    pub fn on_gpu(&self, call: CallId, team: &Arc<Team>) -> Option<OnGpu<'_>> {
        let gpu = self.runtime().gpu()?;
        let (runtime, team) = (Arc::downgrade(self.runtime()), team.clone());
        let limit = 3 * self.runtime().timeouts().step;
        let doom = move |age| {
            age > limit || runtime.upgrade().is_none_or(|one| one.with(|core| core.must_abort_gpu_work(call, &team)))
        };
        Some(OnGpu { gpu, stream: self.stream, ready: self.ready.clone(), doom: Arc::new(doom) })
    }
}
