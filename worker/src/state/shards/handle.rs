//! One sharded state, as its program and Reknit both hold it.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use parking_lot::Mutex;
use reknit_collectives::{Stream, TensorMut};
use reknit_protocol::Seat;
use reknit_protocol::placement::Keepers;

use super::gather::Gather;
use super::pieces::{Piece, PieceStore};
use crate::digest::digest;
use crate::error::{Error, Result};
use crate::group::Group;
use crate::state::digests::Digests;

/// A job's sharded states, by name.
pub(crate) type States = BTreeMap<String, Shards>;

/// A handle on sharded state, for [`State::shards`](crate::State::shards). Get it from [`Sharded`](crate::Sharded).
#[derive(Clone)]
pub struct Shards(Arc<Shared>);

struct Shared {
    copies: u32,
    /// What members must agree on, beside the pieces.
    description: String,
    store: Arc<dyn PieceStore>,
    cut: Mutex<Arc<Cut>>,
    /// `None` until a commit has placed the pieces. Till then, every member keeps all.
    placed: Mutex<Option<Arc<Placed>>>,
    /// Whether there has been an update since this worker was last given the job's state.
    has_updated: AtomicBool,
}

#[derive(Default)]
pub(crate) struct Cut {
    pub pieces: Vec<Piece>,
    pub digest: u64,
}

/// The layout that a commit has put into effect.
pub(super) struct Placed {
    pub keepers: Keepers,
    pub own: Seat,
    /// A digest of all that it was computed from.
    pub key: u64,
    pub gather: Gather,
}

impl Cut {
    pub fn sizes(&self) -> Vec<u64> {
        self.pieces.iter().map(|piece| piece.size).collect()
    }

    /// A digest of the pieces' bounds, by which a checkpoint's pieces are known to be these.
    pub fn bounds(&self) -> u64 {
        digest(&self.pieces.iter().map(|piece| (piece.tensor, &piece.bytes)).collect::<Vec<_>>())
    }
}

/// For language bindings.
#[doc(hidden)]
impl Shards {
    /// `detail` is what else must be the same on all members.
    pub fn new(store: Arc<dyn PieceStore>, copies: u32, detail: &str) -> Result<Shards> {
        if copies == 0 {
            return Err(Error::Invalid("sharded state needs at least 1 copy".into()));
        }
        let description = format!("{copies} {}{detail}", if copies == 1 { "copy" } else { "copies" });
        let (cut, placed, has_updated) = Default::default();
        Ok(Shards(Arc::new(Shared { copies, description, store, cut, placed, has_updated })))
    }

    /// Later calls may add pieces at the end, and change sizes. Every member keeps a new piece until it is placed.
    pub fn set_pieces(&self, pieces: Vec<Piece>) {
        *self.0.cut.lock() = Arc::new(Cut { digest: digest(&pieces), pieces });
    }

    /// The pieces that this worker has to update, in ascending order.
    pub fn kept(&self) -> Vec<usize> {
        let placed = self.placed();
        let is_kept = |&piece: &usize| {
            placed.as_ref().is_none_or(|placed| placed.keepers.of(piece).is_none_or(|all| all.contains(&placed.own)))
        };
        (0..self.cut().pieces.len()).filter(is_kept).collect()
    }

    /// Whether any member lacks any piece. If not, [`gather`](Self::gather) needs no weights.
    pub fn is_spread(&self) -> bool {
        self.placed().is_some_and(|placed| placed.gather.is_needed(&placed.keepers))
    }

    /// Fills the pieces of `weights` that others have updated. Tensors that no member has changed may be `None`.
    ///
    /// A worker that has been dropped meanwhile is left with some old weights, and is given the state at its next step.
    pub fn gather(&self, weights: &mut [Option<TensorMut<'_>>], stream: Stream) -> Result<()> {
        self.0.has_updated.store(true, Relaxed);
        let Some(placed) = self.placed().filter(|_| self.is_spread()) else { return Ok(()) };
        placed.gather.run(&placed.keepers, &self.cut().pieces, weights, stream)
    }
}

/// For the rest of the crate.
impl Shards {
    pub(crate) fn copies(&self) -> u32 {
        self.0.copies
    }

    pub(crate) fn store(&self) -> &dyn PieceStore {
        &*self.0.store
    }

    pub(crate) fn cut(&self) -> Arc<Cut> {
        self.0.cut.lock().clone()
    }

    pub(super) fn placed(&self) -> Option<Arc<Placed>> {
        self.0.placed.lock().clone()
    }

    pub(super) fn set_placed(&self, placed: Placed) {
        *self.0.placed.lock() = Some(Arc::new(placed));
    }

    /// The keepers that are `present`.
    pub(crate) fn keepers_among(&self, present: impl Fn(Seat) -> bool) -> Keepers {
        self.placed().map(|placed| placed.keepers.among(present)).unwrap_or_default()
    }

    /// Drops all pieces, because this worker is about to be given the job's state.
    pub(crate) fn forget(&self) -> Result<()> {
        self.0.placed.lock().take();
        self.0.has_updated.store(false, Relaxed);
        self.store().retain(&[])
    }

    pub(crate) fn has_updated(&self) -> bool {
        self.0.has_updated.load(Relaxed)
    }

    /// Forgets a layout of an earlier job than that of `group`. It fails if that had left this worker only some pieces.
    pub(super) fn enter_job(&self, name: &str, group: &Group) -> Result<()> {
        if self.placed().is_none_or(|placed| Arc::ptr_eq(placed.gather.group().runtime(), group.runtime())) {
            return Ok(());
        }
        if self.kept().len() < self.cut().pieces.len() {
            let text = format!("{name} was sharded in an earlier job, and has only some of its pieces; make a new one");
            return Err(Error::Invalid(text));
        }
        self.0.placed.lock().take();
        Ok(())
    }
}

/// What the members of a loop must agree on about their sharded states, if they have any.
pub(crate) fn describe_sharding(states: &States) -> Option<String> {
    let each: Vec<_> = states.iter().map(|(name, shards)| format!("{name} in {}", shards.0.description)).collect();
    (!each.is_empty()).then(|| each.join(", "))
}

/// For each set of keepers that this worker is in: a hash of that set, and a digest of the pieces that they share.
pub(crate) fn piece_digests(states: &States, with_weights: bool) -> Result<BTreeMap<u64, u64>> {
    let mut digests = BTreeMap::<u64, u64>::new();
    for (name, shards) in states {
        let placed = shards.placed();
        for piece in shards.kept() {
            let keepers = placed.as_ref().and_then(|placed| placed.keepers.of(piece));
            let own = Digests::of_tensors(&shards.store().save(piece, with_weights)?)?.whole();
            let so_far = digests.entry(digest(&(name, keepers))).or_default();
            *so_far = digest(&(*so_far, piece, own));
        }
    }
    Ok(digests)
}
