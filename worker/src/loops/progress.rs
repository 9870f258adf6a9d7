//! A loop's place in its data, where the step's index does not give it. It travels as one more tensor of the state.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use reknit_collectives::{Stream, Tensor};

use crate::error::{Error, Result};
use crate::state::{CURSORS, Homes, Shards, State, Stored, Tensors};

pub(crate) trait Progress: Send + Sync {
    fn save(&self) -> Vec<u8>;

    fn load(&self, saved: &[u8]) -> Result<()>;

    /// Whether the data has ended before the round `index`.
    fn has_run_out(&self, index: u64) -> bool;
}

/// The program's state, for a call that only reads it or for one that may load it.
pub(super) enum Lent<'a> {
    Shared(&'a dyn State),
    Exclusive(&'a mut dyn State),
}

impl Lent<'_> {
    fn get(&self) -> &dyn State {
        match self {
            Lent::Shared(state) => *state,
            Lent::Exclusive(state) => *state,
        }
    }

    fn get_mut(&mut self) -> Result<&mut dyn State> {
        match self {
            Lent::Shared(_) => Err(Error::Invalid("the state cannot be loaded here".into())),
            Lent::Exclusive(state) => Ok(*state),
        }
    }
}

/// The program's state, and the progress of its latest loop if that has any.
pub(super) struct WithProgress<'a> {
    pub state: Lent<'a>,
    pub progress: Option<Arc<dyn Progress>>,
}

impl WithProgress<'_> {
    fn load_progress(&self, saved: Option<Tensor<'_>>) -> Result<()> {
        let Some(progress) = &self.progress else { return Ok(()) };
        let saved =
            saved.ok_or_else(|| Error::Refused("the job's state has no cursors for this loop's data".into()))?;
        progress.load(&saved.to_vec::<u8>()?)
    }
}

impl State for WithProgress<'_> {
    fn save(&self) -> BTreeMap<String, Tensor<'_>> {
        self.try_save().unwrap_or_default()
    }

    fn try_save(&self) -> Result<BTreeMap<String, Tensor<'_>>> {
        let mut tensors = self.state.get().try_save()?;
        tensors.extend(self.progress.iter().map(|progress| (CURSORS.into(), Tensor::from(progress.save()))));
        Ok(tensors)
    }

    fn lend(&self) -> Result<Tensors> {
        self.state.get().lend()
    }

    fn guarded(&self) -> Result<BTreeSet<String>> {
        self.state.get().guarded()
    }

    fn lend_on_gpu(&self, named: BTreeSet<String>) -> Result<BTreeMap<String, i64>> {
        self.state.get().lend_on_gpu(named)
    }

    fn checksums(&self, tensors: Tensors) -> Result<BTreeMap<String, i64>> {
        self.state.get().checksums(tensors)
    }

    fn all_homes(&self) -> Result<Homes> {
        self.state.get().all_homes()
    }

    fn lend_all(&self) -> Result<(Tensors, Vec<u8>)> {
        let (mut tensors, cue) = self.state.get().lend_all()?;
        tensors.extend(self.progress.iter().map(|progress| (CURSORS.into(), Tensor::from(progress.save()))));
        Ok((tensors, cue))
    }

    fn load_rough(&mut self, mut tensors: Tensors) -> Result<()> {
        let saved = tensors.remove(CURSORS);
        self.state.get_mut()?.load_rough(tensors)?;
        self.load_progress(saved)
    }

    fn load(&mut self, mut tensors: Tensors) -> Result<()> {
        let saved = tensors.remove(CURSORS);
        self.state.get_mut()?.load(tensors)?;
        self.load_progress(saved)
    }

    fn load_stored(&mut self, stored: &Stored) -> Result<bool> {
        let has_loaded = self.state.get_mut()?.load_stored(stored)?;
        if has_loaded && self.progress.is_some() {
            self.load_progress(stored.read(0, [CURSORS.into()].into())?.remove(CURSORS))?;
        }
        Ok(has_loaded)
    }

    fn layout(&self) -> Option<String> {
        self.state.get().layout()
    }

    fn shards(&self) -> BTreeMap<String, Shards> {
        self.state.get().shards()
    }

    fn on_restore(&mut self) -> Result<()> {
        self.state.get_mut()?.on_restore()
    }

    fn stream(&self) -> Stream {
        self.state.get().stream()
    }

    fn fingerprint(&self) -> String {
        self.state.get().fingerprint()
    }
}
