//! What moves the bulk of a collective, once the members have settled on it.
//!
//! The CPU's work is done when a call returns. A GPU's has been put on a stream, after the caller's own.

use std::fmt;
use std::str::FromStr;

use crate::{Buffer, BufferMut, Call, Reduction, Result};

/// Where a worker computes.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub enum Device {
    #[default]
    Cpu,
    Cuda(u32),
}

impl fmt::Display for Device {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Device::Cpu => f.write_str("cpu"),
            Device::Cuda(index) => write!(f, "cuda:{index}"),
        }
    }
}

impl FromStr for Device {
    type Err = String;

    fn from_str(text: &str) -> Result<Device, String> {
        let cuda = text.strip_prefix("cuda:").and_then(|index| index.parse().ok()).map(Device::Cuda);
        cuda.or((text == "cpu").then_some(Device::Cpu)).ok_or_else(|| "expected cpu or cuda:N".into())
    }
}

/// A GPU's queue of work, by its raw CUDA handle. The default is the default stream.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Stream(pub usize);

/// One of an [`Exchange`]'s buffers.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Place {
    Input(usize),
    Output(usize),
}

/// `rows` runs of `width` bytes in a buffer, which start `pitch` bytes apart.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Region {
    pub place: Place,
    pub offset: usize,
    pub width: usize,
    pub rows: usize,
    pub pitch: usize,
}

impl Region {
    /// One run of bytes.
    pub fn run(place: Place, bytes: std::ops::Range<usize>) -> Region {
        Region { place, offset: bytes.start, width: bytes.len(), rows: 1, pitch: bytes.len() }
    }

    /// Rows that follow each other without a gap are made one run.
    pub(crate) fn rows(place: Place, offset: usize, width: usize, rows: usize, pitch: usize) -> Region {
        match width == pitch {
            true => Region::run(place, offset..offset.saturating_add(width * rows)),
            false => Region { place, offset, width, rows, pitch },
        }
    }

    pub(crate) fn len(&self) -> usize {
        self.width * self.rows
    }
}

/// Sends and receives that run together. What one rank sends another is one stream of bytes, so the two may cut it
/// into regions differently. A rank's entries for itself are a copy on a GPU, and are ignored on the CPU.
#[derive(Debug)]
pub struct Exchange<'a> {
    pub inputs: Vec<Buffer<'a>>,
    pub outputs: Vec<BufferMut<'a>>,
    /// What goes to each rank.
    pub sends: Vec<&'a [Region]>,
    /// Where each rank's bytes go. These are regions of outputs.
    pub receives: Vec<&'a [Region]>,
    /// Whether each rank sends the same to all. It must be equal on all of them.
    pub same_to_all: bool,
}

/// Every member makes the same calls, with sizes that agree.
pub trait Backend: Sync {
    /// Reduces every rank's `terms` into `output` everywhere. Without `terms`, `output` is this rank's one term.
    fn all_reduce(
        &self,
        call: &mut Call<'_>,
        terms: Option<&[Buffer<'_>]>,
        output: BufferMut<'_>,
        reduction: Reduction<'_>,
    ) -> Result<()>;

    /// Reduces every rank's `chunks[r]` into rank `r`'s `output`. Chunks may differ in size.
    fn reduce_scatter(
        &self,
        call: &mut Call<'_>,
        chunks: &[Buffer<'_>],
        output: BufferMut<'_>,
        reduction: Reduction<'_>,
    ) -> Result<()>;

    fn exchange(&self, call: &mut Call<'_>, exchange: Exchange<'_>) -> Result<()>;
}
