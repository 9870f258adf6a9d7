//! The cursors that a loop has committed.

use std::collections::BTreeMap;

use parking_lot::Mutex;

use crate::data::{Cursors, Draft, LaneName, Mark, Streamed};
use crate::error::{Error, Result};
use crate::loops::Progress;

/// Two lanes that agree on this many samples are probably copies.
const TELLING: u64 = 16;

pub(super) struct Committed {
    epochs: Option<u64>,
    inner: Mutex<Inner>,
}

struct Inner {
    cursors: Cursors,
    /// The digests that aborted attempts at the next step have seen, by lane and position.
    seen: BTreeMap<(u64, u64), u64>,
    has_warned_of_copies: bool,
}

impl Committed {
    pub fn new(stream: Streamed) -> Committed {
        let cursors = Cursors::at_start(0, 0, stream.lanes as usize);
        let inner = Inner { cursors, seen: BTreeMap::new(), has_warned_of_copies: false };
        Committed { epochs: stream.epochs, inner: Mutex::new(inner) }
    }

    pub fn cursors(&self) -> Cursors {
        self.inner.lock().cursors.clone()
    }

    /// Whether the loop ends with these.
    pub fn is_end(&self, cursors: &Cursors) -> bool {
        self.epochs.is_some_and(|epochs| cursors.epoch >= epochs)
    }

    pub fn set(&self, cursors: Cursors) {
        let mut inner = self.inner.lock();
        (inner.cursors, inner.seen) = (cursors, BTreeMap::new());
    }

    /// Notes what an owner has read, and `is_own` says whether that was this worker. It fails if its own reading differs
    /// from that of an aborted attempt.
    pub fn see(&self, lane: u64, at: Mark, is_own: bool) -> Result<()> {
        let mut inner = self.inner.lock();
        if *inner.seen.entry((lane, at.position)).or_insert(at.digest) == at.digest || !is_own {
            return Ok(());
        }
        let name = LaneName { lane, lanes: inner.cursors.lanes.len() as u64, epoch: inner.cursors.epoch };
        Err(Error::Failed(name.changed(at.position)))
    }

    /// True the first time that lanes 0 and 1 look the same.
    pub fn finds_copies(&self, draft: &Draft) -> bool {
        let at = |lane: u64| draft.reading(lane).or(draft.before().lanes.get(lane as usize)).map(|cursor| cursor.at);
        let is_telling = |at: Mark| at.position >= TELLING || at.position > 1 && draft.layout().ends_epoch;
        at(0) == at(1)
            && at(0).is_some_and(is_telling)
            && !std::mem::replace(&mut self.inner.lock().has_warned_of_copies, true)
    }
}

impl Progress for Committed {
    fn save(&self) -> Vec<u8> {
        self.inner.lock().cursors.encode()
    }

    fn load(&self, saved: &[u8]) -> Result<()> {
        let refused = |why: String| Error::Refused(format!("the job's cursors cannot be used: {why}"));
        let cursors = Cursors::decode(saved).map_err(refused)?;
        let begun = cursors.epoch + u64::from(!cursors.is_at_start());
        if let Some(epochs) = self.epochs.filter(|&epochs| epochs < begun) {
            return Err(refused(format!("it has come into {begun} epochs, and this loop has only {epochs}")));
        } else if cursors.lanes.len() != self.inner.lock().cursors.lanes.len() {
            return Err(refused(format!("they are for {} lanes", cursors.lanes.len())));
        }
        self.set(cursors);
        Ok(())
    }

    fn has_run_out(&self, index: u64) -> bool {
        let cursors = &self.inner.lock().cursors;
        cursors.step == index && self.is_end(cursors)
    }
}
