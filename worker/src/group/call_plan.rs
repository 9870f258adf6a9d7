//! What an attempt's plan says of its calls, and when one of them may launch on the GPU before it has settled.
//!
//! These rules only save time. Members that decide differently still get the right result, or try the step again.

use std::collections::{BTreeMap, BTreeSet};
use std::ops::Range;
use std::sync::Arc;

use reknit_collectives::Call;
use reknit_protocol::{Lane, Plan, ShapeKey, Transfer, ViewId};

/// The most steps that go without early launches after one has had to be tried again.
const LONGEST_PAUSE: u32 = 4096;

#[derive(Default)]
pub(super) struct CallPlan {
    view: ViewId,
    /// The runs of leaves that each rank has of a sum in a fixed order.
    runs: Arc<[Vec<Range<u64>>]>,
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
    pub fn begin_attempt(&mut self, plan: &Plan) {
        let is_retry = plan.attempt.number > 0;
        if plan.view != self.view {
            (self.view, self.pause, self.last_pause) = (plan.view, 0, 0);
        } else if is_retry && self.used {
            self.last_pause = (self.last_pause * 8).clamp(1, LONGEST_PAUSE);
            self.pause = self.last_pause;
        } else {
            self.pause = self.pause.saturating_sub(1);
        }
        (self.runs, self.used) = (Arc::default(), false);
        self.allowed = !is_retry && self.pause == 0 && plan.transfer == Transfer::None;
    }

    pub fn set_runs(&mut self, runs: Arc<[Vec<Range<u64>>]>) {
        self.runs = runs;
    }

    pub fn runs(&self) -> Arc<[Vec<Range<u64>>]> {
        self.runs.clone()
    }

    /// Whether a call may launch before it has settled. `turn` is the lane whose turn the caller holds.
    pub fn allows_early_launch(&self, turn: Option<Lane>) -> bool {
        self.allowed && self.unlaunched.keys().all(|&lane| Some(lane) == turn)
    }

    pub fn add_unlaunched(&mut self, lane: Lane) {
        *self.unlaunched.entry(lane).or_default() += 1;
    }

    pub fn remove_unlaunched(&mut self, launched: Lane) {
        self.unlaunched.retain(|&lane, count| {
            *count -= usize::from(lane == launched);
            *count > 0
        });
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
