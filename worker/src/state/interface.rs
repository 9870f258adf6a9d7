//! What a program's state looks like to Reknit: named tensors, and perhaps sharded state beside them.

use std::collections::{BTreeMap, BTreeSet};

use reknit_collectives::{Descriptor, Element, Stream, Tensor};

use super::checkpoint::Stored;
use super::digests::Digests;
use super::shards::Shards;
use super::tensors::{Tensors, copy_to_host, inventory};
use crate::digest::digest;
use crate::error::{Error, Result};

/// A contiguous tensor of the program's on the host, which a transfer may overwrite.
#[doc(hidden)]
pub trait Home: Send + Sync {
    fn descriptor(&self) -> &Descriptor;

    fn bytes(&self) -> &[u8];

    fn bytes_mut(&mut self) -> &mut [u8];
}

/// What a joiner may receive the job's tensors into, by their saved names.
#[doc(hidden)]
#[derive(Default)]
pub struct Homes {
    pub on_gpu: Tensors,
    pub on_host: BTreeMap<String, Box<dyn Home>>,
}

/// Everything that a worker needs in order to take the next step: weights, optimizer moments, counters.
pub trait State {
    /// The state's tensors, by name. Borrowed ones are copied if they have to be sent; shared ones are sent as they
    /// are, and must not change before the step commits.
    fn save(&self) -> BTreeMap<String, Tensor<'_>>;

    /// [`save`](State::save), for a state that may turn out to be unsendable.
    #[doc(hidden)]
    fn try_save(&self) -> Result<BTreeMap<String, Tensor<'_>>> {
        Ok(self.save())
    }

    /// Some of the saved tensors again, shared, to be sent from where they are though a step may write them.
    #[doc(hidden)]
    fn lend(&self) -> Result<BTreeMap<String, Tensor<'static>>> {
        Ok(BTreeMap::new())
    }

    /// The names of those that no step may write, and of which the binding sees any ordinary write.
    #[doc(hidden)]
    fn guarded(&self) -> Result<BTreeSet<String>> {
        Ok(BTreeSet::new())
    }

    /// The checksums of those `named` tensors on a GPU that can be sent from where they are while a step runs.
    #[doc(hidden)]
    fn lend_on_gpu(&self, _named: BTreeSet<String>) -> Result<BTreeMap<String, i64>> {
        Ok(BTreeMap::new())
    }

    /// The same checksums of `tensors` that have been received.
    #[doc(hidden)]
    fn checksums(&self, _tensors: Tensors) -> Result<BTreeMap<String, i64>> {
        Ok(BTreeMap::new())
    }

    /// Tensors on a GPU, under their saved names, into which a joiner may receive the job's. [`load`](State::load) is
    /// then given these same tensors, and the joiner needs no room for a second copy. If the transfer fails they hold
    /// garbage until the next one.
    fn homes(&self) -> Result<BTreeMap<String, Tensor<'static>>> {
        Ok(BTreeMap::new())
    }

    /// [`homes`](State::homes), and the same on the host.
    #[doc(hidden)]
    fn all_homes(&self) -> Result<Homes> {
        Ok(Homes { on_gpu: self.homes()?, on_host: BTreeMap::new() })
    }

    /// All saved tensors, shared where they can be, for a rough copy; and what a binding needs for a warm-up.
    #[doc(hidden)]
    fn lend_all(&self) -> Result<(Tensors, Vec<u8>)> {
        let owned = self.try_save()?.into_iter().map(|(name, tensor)| Ok((name, tensor.into_owned()?)));
        Ok((owned.collect::<Result<_>>()?, Vec::new()))
    }

    /// [`load`](State::load) for such a copy.
    #[doc(hidden)]
    fn load_rough(&mut self, tensors: Tensors) -> Result<()> {
        self.load(tensors)
    }

    /// Replaces the state with what another worker has saved.
    fn load(&mut self, tensors: BTreeMap<String, Tensor<'static>>) -> Result<()>;

    /// Loads a checkpoint by itself, because its tensors lie otherwise on the ranks of a replica. False leaves it to
    /// Reknit, which gives [`load`](State::load) what this worker's rank has saved.
    #[doc(hidden)]
    fn load_stored(&mut self, _stored: &Stored) -> Result<bool> {
        Ok(false)
    }

    /// How the tensors lie on the ranks of a replica. Members must agree on it, and a checkpoint need not.
    #[doc(hidden)]
    fn layout(&self) -> Option<String> {
        None
    }

    /// The parts of the state that each member keeps only pieces of, by name. Leave them out of [`save`](State::save)
    /// and [`load`](State::load): Reknit moves and saves their pieces itself. See [`Sharded`](crate::Sharded).
    fn shards(&self) -> BTreeMap<String, Shards> {
        BTreeMap::new()
    }

    /// Runs on every member after a checkpoint has been loaded. Change settings here, such as the rate.
    fn on_restore(&mut self) -> Result<()> {
        Ok(())
    }

    /// The stream on which the state's tensors on a GPU are used.
    fn stream(&self) -> Stream {
        Stream::default()
    }

    /// What workers compare in order to know that they have the same model. The default describes what
    /// [`save`](State::save) gives, so override it if that changes as training goes on, or differs between the ranks of
    /// a replica.
    fn fingerprint(&self) -> String {
        let tensors = self.save();
        let elements: usize = tensors.values().map(|tensor| tensor.descriptor().elements()).sum();
        format!("{} tensors of {elements} elements (layout {:08x})", tensors.len(), digest(&inventory(&tensors)) as u32)
    }
}

/// No state.
impl State for () {
    fn save(&self) -> BTreeMap<String, Tensor<'_>> {
        BTreeMap::new()
    }

    fn load(&mut self, _: BTreeMap<String, Tensor<'static>>) -> Result<()> {
        Ok(())
    }
}

/// A flat vector of a fixed length.
impl<T: Element> State for Vec<T> {
    fn save(&self) -> BTreeMap<String, Tensor<'_>> {
        [("values".into(), Tensor::from(&self[..]))].into()
    }

    fn load(&mut self, tensors: BTreeMap<String, Tensor<'static>>) -> Result<()> {
        *self = tensors.get("values").ok_or_else(|| Error::Invalid("the state has no values".into()))?.to_vec()?;
        Ok(())
    }
}

/// A copy of the replicated state on the host.
pub(crate) fn copy(state: &dyn State) -> Result<Tensors> {
    state.try_save()?.into_iter().map(|(name, tensor)| Ok((name, copy_to_host(&tensor)?))).collect()
}

/// The digests of the replicated state.
pub(crate) fn digests_of(state: &dyn State) -> Result<Digests> {
    Digests::of_tensors(&state.try_save()?)
}
