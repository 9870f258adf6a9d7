//! What all of a worker's groups have in common: the attempt that their calls belong to, and the counts of their costs.

use std::collections::BTreeMap;
use std::ops::Range;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicU32, AtomicU64, Ordering::Relaxed};

use parking_lot::{Mutex, MutexGuard};
use reknit_protocol::{Lane, Plan, Position, View};

use super::call_plan::CallPlan;
use super::members::Members;
use crate::core::{LaneTeam, MOST_GROUPS};
use crate::error::{Error, Result};
use crate::runtime::{Runtime, Siblings};

pub(crate) struct Groups {
    runtime: Arc<Runtime>,
    count: AtomicU32,
    call_plan: Mutex<CallPlan>,
    /// The groups that have put work on the GPU in this attempt.
    launched_on: Mutex<BTreeMap<Lane, LaneTeam>>,
    /// The mismatches of this attempt's calls in the background, until the program waits for them.
    unreported: Mutex<Vec<String>>,
    in_batches: AtomicBool,
    program_calls: AtomicU64,
    /// A step that has committed kept work, though the program had not asked for that.
    kept_at: Mutex<Option<Position>>,
    /// The view that this worker would join, once it has prepared for that.
    expected: Mutex<Arc<View>>,
    shape_exchanges: AtomicU64,
    rounds_before_data: AtomicU64,
}

impl Groups {
    pub fn new(runtime: Arc<Runtime>) -> Arc<Groups> {
        let (count, call_plan, launched_on, unreported, in_batches, shape_exchanges, rounds_before_data) =
            Default::default();
        Arc::new(Groups {
            runtime,
            count,
            call_plan,
            launched_on,
            unreported,
            in_batches,
            program_calls: AtomicU64::new(0),
            kept_at: Mutex::default(),
            expected: Mutex::default(),
            shape_exchanges,
            rounds_before_data,
        })
    }

    pub fn siblings(&self) -> Siblings<'_> {
        Siblings(&self.runtime)
    }

    pub fn runtime(&self) -> &Arc<Runtime> {
        &self.runtime
    }

    pub fn counterparts(&self) -> Members {
        Members::counterparts(self.runtime.config())
    }

    /// Fails if this worker has as many groups as it may.
    pub fn check_room(&self) -> Result<()> {
        if self.count.load(Relaxed) < MOST_GROUPS {
            return Ok(());
        }
        Err(Error::Invalid(format!("a worker may have {MOST_GROUPS} groups at once; drop some, or reuse them")))
    }

    pub(super) fn note_created(&self) {
        self.count.fetch_add(1, Relaxed);
    }

    pub(super) fn note_dropped(&self) {
        self.count.fetch_sub(1, Relaxed);
    }

    /// From now on, calls belong to the attempt of `plan`.
    pub fn begin_attempt(&self, plan: &Plan) {
        self.call_plan.lock().begin_attempt(plan);
        self.launched_on.lock().clear();
        self.unreported.lock().clear();
    }

    /// Says which runs of leaves each rank has of this attempt's sums in a fixed order, so that those can launch early.
    pub fn set_runs(&self, runs: Vec<Vec<Range<u64>>>) {
        self.call_plan.lock().set_runs(runs.into());
    }

    pub(super) fn call_plan(&self) -> MutexGuard<'_, CallPlan> {
        self.call_plan.lock()
    }

    pub(super) fn note_launch(&self, lane_team: LaneTeam) {
        self.launched_on.lock().insert(lane_team.lane, lane_team);
    }

    pub(super) fn take_launches(&self) -> impl Iterator<Item = LaneTeam> + use<> {
        std::mem::take(&mut *self.launched_on.lock()).into_values()
    }

    pub(super) fn note_mismatch(&self, text: String) {
        self.unreported.lock().push(text);
    }

    pub(super) fn note_reported(&self, text: &str) {
        self.unreported.lock().retain(|other| other != text);
    }

    /// The first mismatch of a call in this attempt that the program has started and not waited for.
    pub fn unreported_mismatch(&self) -> Option<String> {
        self.unreported.lock().first().cloned()
    }

    /// Says whether the program is in code that members run different numbers of times, where collectives are refused.
    pub fn set_in_batches(&self, in_batches: bool) {
        self.in_batches.store(in_batches, Relaxed);
    }

    pub(super) fn is_in_batches(&self) -> bool {
        self.in_batches.load(Relaxed)
    }

    pub fn expect_view(&self, view: Arc<View>) {
        *self.expected.lock() = view;
    }

    pub(super) fn expected_view(&self) -> Arc<View> {
        self.expected.lock().clone()
    }

    pub(super) fn count_program_call(&self) {
        self.program_calls.fetch_add(1, Relaxed);
        if let Some(position) = self.kept_at.lock().take() {
            tracing::warn!(
                "{}: {position} has kept micro-batches from an aborted attempt, and now the program calls a collective. \
                 Values that it has gathered by itself in each attempt lack those micro-batches. Use record or add for \
                 them, or set keep_work to false; if it has none, set keep_work to true",
                self.runtime().name()
            );
        }
    }

    /// The program's next collective with data warns that this step has kept work.
    pub fn note_kept_work(&self, position: Position) {
        *self.kept_at.lock() = Some(position);
    }

    /// How many collectives with data the program has called.
    pub fn program_calls(&self) -> u64 {
        self.program_calls.load(Relaxed)
    }

    pub(super) fn uncounted<T>(&self, work: impl FnOnce() -> T) -> T {
        let (before, kept_at) = (self.program_calls(), self.kept_at.lock().take());
        let outcome = work();
        *self.kept_at.lock() = kept_at;
        self.program_calls.store(before, Relaxed);
        outcome
    }

    pub(super) fn count_shape_exchange(&self) {
        self.shape_exchanges.fetch_add(1, Relaxed);
    }

    pub fn shape_exchanges(&self) -> u64 {
        self.shape_exchanges.load(Relaxed)
    }

    pub(super) fn count_rounds_before_data(&self, rounds: u64) {
        self.rounds_before_data.fetch_add(rounds, Relaxed);
    }

    /// How many exchanges on the host all calls together have made before their data started to move.
    pub fn rounds_before_data(&self) -> u64 {
        self.rounds_before_data.load(Relaxed)
    }
}
