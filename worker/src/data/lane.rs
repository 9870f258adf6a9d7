//! The lanes of a Rust program's stream.

use std::collections::BTreeMap;
use std::rc::Rc;

use serde::Serialize;
use serde::de::DeserializeOwned;

use super::cursors::{Anchor, Cursor};
use super::layout::Piece;
use super::window::{Fault, LaneName, Reader, Window};
use crate::error::{Error, Failure, Result};

/// One lane of a stream in one epoch. It must give the same samples each time that it is opened, on any worker.
///
/// Any iterator of `Result`s is one. A worker that takes it over then reads forward from its beginning, so implement
/// this for a reader that can seek.
pub trait Lane {
    /// Its serialised form is what is compared when it is read again, so it must not hold a `HashMap`. It is also
    /// what other workers get, so it must have every field, and do without `deserialize_any`.
    type Sample: Clone + Serialize + DeserializeOwned + Send + Sync + 'static;

    /// `None` at the lane's end.
    fn read(&mut self) -> Result<Option<Self::Sample>, Failure>;

    /// All that [`load`](Lane::load) needs in order to go on after the latest sample.
    fn save(&self) -> Option<Vec<u8>> {
        None
    }

    /// It is called on a lane that has just been opened.
    fn load(&mut self, _saved: &[u8]) -> Result<(), Failure> {
        Err("it has a save() and no load()".into())
    }
}

impl<I, T, E> Lane for I
where
    I: Iterator<Item = Result<T, E>>,
    T: Clone + Serialize + DeserializeOwned + Send + Sync + 'static,
    E: Into<Failure>,
{
    type Sample = T;

    fn read(&mut self) -> Result<Option<T>, Failure> {
        self.next().transpose().map_err(Into::into)
    }
}

/// Takes the lane, the number of lanes and the epoch.
pub(crate) type Open<'a, L> = Rc<dyn Fn(u64, u64, u64) -> Result<L, Failure> + 'a>;

struct Opener<'a, L> {
    open: Open<'a, L>,
    name: LaneName,
    lane: Option<L>,
    /// Whether a sample has been shown to survive being sent.
    is_checked: bool,
}

impl<L: Lane> Reader for Opener<'_, L> {
    type Sample = L::Sample;
    type Error = Failure;

    fn open(&mut self, from: Option<&Anchor>) -> Result<(), Failure> {
        let lane = self.lane.insert((self.open)(self.name.lane, self.name.lanes, self.name.epoch)?);
        from.map_or(Ok(()), |anchor| lane.load(&anchor.state))
    }

    fn next(&mut self) -> Result<Option<L::Sample>, Failure> {
        self.lane.as_mut().map_or(Ok(None), Lane::read)
    }

    fn digest(&mut self, sample: &L::Sample) -> Result<(u64, u64), Failure> {
        let bytes = postcard::to_stdvec(sample)?;
        if !std::mem::replace(&mut self.is_checked, true) {
            postcard::from_bytes::<L::Sample>(&bytes).map_err(|error| {
                format!(
                    "another worker could not decode its samples ({error}). Use plain structs and enums, without \
                     untagged, flatten or serde_json::Value"
                )
            })?;
        }
        Ok((xxhash_rust::xxh3::xxh3_64(&bytes), bytes.len() as u64))
    }

    fn state(&mut self) -> Result<Option<Vec<u8>>, Failure> {
        Ok(self.lane.as_ref().and_then(Lane::save))
    }

    fn warn(&self, text: &str) {
        tracing::warn!("{text}");
    }
}

/// The lanes that this worker reads.
pub(crate) struct OpenLanes<'a, L: Lane> {
    open: Open<'a, L>,
    lanes: u64,
    epoch: u64,
    windows: BTreeMap<u64, Window<Opener<'a, L>>>,
}

fn failed(fault: Fault<Failure>) -> Error {
    Error::Failed(fault.text)
}

impl<'a, L: Lane> OpenLanes<'a, L> {
    pub fn new(open: Open<'a, L>, lanes: u64) -> OpenLanes<'a, L> {
        OpenLanes { open, lanes, epoch: 0, windows: BTreeMap::new() }
    }

    /// Closes the lanes of other epochs, and those that it no longer `holds`.
    pub fn keep(&mut self, epoch: u64, holds: impl Fn(u64) -> bool) {
        let is_same = std::mem::replace(&mut self.epoch, epoch) == epoch;
        self.windows.retain(|&lane, _| is_same && holds(lane));
    }

    fn window(&mut self, lane: u64) -> &mut Window<Opener<'a, L>> {
        let name = LaneName { lane, lanes: self.lanes, epoch: self.epoch };
        self.windows.entry(lane).or_insert_with(|| {
            Window::new(Opener { open: self.open.clone(), name, lane: None, is_checked: false }, name)
        })
    }

    /// [`Window::read`] for a lane that is `committed` so far.
    pub fn read(&mut self, lane: u64, committed: &Cursor, upto: u64, peek: u64) -> Result<Cursor> {
        let window = self.window(lane);
        window.follow(committed.clone()).and_then(|()| window.read(upto, peek)).map_err(failed)
    }

    pub fn samples(&mut self, piece: Piece) -> Result<Vec<L::Sample>> {
        Ok(self.window(piece.lane).samples(piece.start..piece.end).map_err(failed)?.cloned().collect())
    }
}
