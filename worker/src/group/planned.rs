//! What an attempt's plan says of its calls, and when one of them may launch on the GPU before it has settled.
//!
//! These rules only save time. Members that decide differently still get the right result, or try the step again.

use std::collections::{BTreeMap, BTreeSet};
use std::ops::Range;
use std::sync::Arc;

use reknit_collectives::{Call, Doom, EarlyLaunch, Nested, OnGpu, Operation, Planned, Tag, Team, Tensor, TensorMut};
use reknit_protocol::{CallId, Lane, Plan, ShapeKey, Transfer, ViewId};

use super::Group;
use crate::station::Station;

/// The most steps that go without early launches after one has had to be tried again.
const LONGEST_PAUSE: u32 = 4096;

#[derive(Default)]
pub(crate) struct CallPlan {
    view: ViewId,
    /// Each rank's micro-batches.
    runs: Arc<[Range<u64>]>,
    /// Whether this attempt may launch early, and whether any member has.
    allowed: bool,
    used: bool,
    /// How many steps have yet to go without, and how long that pause was.
    pause: u32,
    last_pause: u32,
    /// How much work in the background has yet to launch, on each lane. Nothing may overtake it.
    unlaunched: BTreeMap<Lane, usize>,
    /// The tensors whose shapes have kept changing since a launch guessed them wrong.
    changing: BTreeSet<ShapeKey>,
}

impl CallPlan {
    /// A step that is tried again launches late, which always works. If no member was lost, early launches may have been
    /// the cause, so they pause for longer each time.
    pub fn begin_attempt(&mut self, plan: &Plan, runs: Arc<[Range<u64>]>) {
        let is_retry = plan.attempt.number > 0;
        if plan.view != self.view {
            (self.view, self.pause, self.last_pause) = (plan.view, 0, 0);
        } else if is_retry && self.used {
            self.last_pause = (self.last_pause * 8).clamp(1, LONGEST_PAUSE);
            self.pause = self.last_pause;
        } else {
            self.pause = self.pause.saturating_sub(1);
        }
        (self.runs, self.used) = (runs, false);
        self.allowed = !is_retry && self.pause == 0 && plan.transfer == Transfer::None;
    }

    pub fn note_early_launch(&mut self) {
        self.used = true;
    }

    pub fn is_changing(&self, key: &ShapeKey) -> bool {
        self.changing.contains(key)
    }

    /// Notes how the gather of `key` that `call` has made went.
    pub fn note_gather(&mut self, key: ShapeKey, call: &Call<'_>) {
        if !call.exchanged_shapes() {
            self.changing.remove(&key);
        } else if call.any_launched_early() {
            self.changing.insert(key);
        }
    }
}

/// Work in the background that may still launch something.
pub(super) struct Unlaunched(Arc<Station>, Lane);

impl Unlaunched {
    pub fn new(station: Arc<Station>, lane: Lane) -> Unlaunched {
        *station.call_plan.lock().unlaunched.entry(lane).or_default() += 1;
        Unlaunched(station, lane)
    }
}

impl Drop for Unlaunched {
    fn drop(&mut self) {
        self.0.call_plan.lock().unlaunched.retain(|&lane, count| {
            *count -= usize::from(lane == self.1);
            *count > 0
        });
    }
}

impl Group {
    /// What the plan says of a call in this step. `turn` is the lane whose turn the caller holds.
    pub(super) fn planned(&self, turn: Option<Lane>) -> Planned {
        let plan = self.station().call_plan.lock();
        let is_next = plan.unlaunched.keys().all(|&lane| Some(lane) == turn);
        let (runs, early) = (plan.runs.clone(), plan.allowed && is_next && self.gpu().is_some());
        drop(plan);
        Planned { gradients: self.in_batches, runs, early: early.then(|| self.unmatched()) }
    }

    /// A program that waits inside Reknit for a call that another member never makes is found by the search for
    /// deadlocks. One that is blocked on its device is not, so there the launch is given up.
    fn unmatched(&self) -> Doom {
        let (station, limit) = (Arc::downgrade(&self.shared.station), self.station().timeouts().silence);
        Arc::new(move |age| age > limit && station.upgrade().is_none_or(|one| !one.with(|core| core.is_waiting())))
    }

    /// What `call` needs in order to use this worker's GPU, if it has one.
    pub(super) fn on_gpu(&self, call: CallId, team: &Arc<Team>) -> Option<OnGpu<'_>> {
        let gpu = self.gpu()?;
        let (station, team) = (Arc::downgrade(&self.shared.station), team.clone());
        let limit = 3 * self.station().timeouts().step;
        let doom =
            move |age| age > limit || station.upgrade().is_none_or(|one| one.with(|core| core.dooms(call, &team)));
        Some(OnGpu { gpu, stream: self.stream, ready: self.ready.clone(), doom: Arc::new(doom) })
    }

    /// Launches the work of a call on this thread, if the plan covers it. The call itself must then be given to
    /// [`start_launched`](Self::start_launched), with the same arguments.
    #[doc(hidden)]
    pub fn launch_ahead(
        &self,
        operation: &Operation,
        inputs: &[Nested<Tensor<'_>>],
        out: &TensorMut<'_>,
    ) -> Option<EarlyLaunch> {
        let (station, roster) = (self.station(), self.roster_to_call(operation.verb()).ok()??);
        let scope = station.with(|core| Some(core.scope()).filter(|_| core.in_step() && !core.is_doomed()))?;
        if self.lane_held().is_some() || self.bound_team(&roster).digest() != roster.team.digest() {
            return None;
        }
        // Its number is given out when its turn comes.
        let id = CallId { scope, lane: roster.lane, sequence: u64::MAX };
        let mut call = Call::new(&station.mesh, &roster.team, Tag { call: id, ..Tag::default() }, &|_| Ok(()));
        call.use_gpu(self.on_gpu(id, &roster.team)?);
        call.follow(self.planned(None), None);
        call.launch_ahead(operation, inputs, out).inspect(|_| station.call_plan.lock().note_early_launch())
    }
}
