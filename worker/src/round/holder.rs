//! What a round asks of whoever holds the job's state.

use std::sync::Arc;
use std::time::Duration;

use reknit_protocol::{Bookmark, Entry, LoopSettings, Plan, SaveOrder};

use crate::error::Result;

/// A worker's state, as [`Rounds::begin`](super::Rounds::begin) sees it. `at` is the round that comes next.
pub trait Holder {
    /// What all members of the loop must agree on, and a digest of that. It is the same in every round.
    fn settings(&mut self) -> (Arc<LoopSettings>, u64);

    /// Whether the data has ended before the round `index`, in a loop whose length was not known.
    fn has_run_out(&self, _index: u64) -> bool {
        false
    }

    /// A digest of the whole state, by which founders compare theirs.
    fn digest(&mut self) -> Result<u64>;

    /// The checkpoint that this founder would resume from.
    fn find_checkpoint(&mut self, entry: &Entry) -> Result<Option<Bookmark>>;

    /// Writes a part of a checkpoint that the coordinator has asked for, and says whether that has succeeded.
    fn save(&mut self, at: &Bookmark, order: &SaveOrder) -> Result<bool>;

    /// Writes a last checkpoint for a worker that has lost its coordinators, and ends its part in the job. The state
    /// `is_whole` unless the program's update after the last commit may have been cut short.
    fn save_as_orphan(&mut self, at: &Bookmark, is_whole: bool);

    /// An attempt begins: makes the moves of state that `plan` asks for. With `fetches`, this worker's state is replaced.
    fn open(&mut self, plan: &Plan, at: &Bookmark, fetches: bool) -> Result<()>;

    /// Waits for what [`open`](Self::open) has left running, in an attempt that does nothing but restore a checkpoint.
    fn finish_restore(&mut self) -> Result<()>;

    /// That attempt has committed.
    fn restored(&mut self, at: &Bookmark) -> Result<()>;

    /// The program is about to be given the attempt. If an audit is due, this gives the digest of the state and how long
    /// that took.
    fn prepare(&mut self, plan: &Plan, at: &Bookmark, has_fetched: bool) -> Result<Option<(u64, Duration)>>;
}
