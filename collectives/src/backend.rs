//! What moves the bulk of a collective, once the members have settled on it.
//!
//! The trait is cut along NCCL's lines: raw buffers that may be on a device, work that is ordered on the caller's
//! stream, and a completion to wait for later.

use std::fmt;

use crate::{Call, Error, Reduction, Result};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Device {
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

/// A device's queue of work, by its raw handle. The CPU has none, and ignores it.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Stream(pub usize);

/// Memory that the host cannot read.
#[derive(Clone, Copy, Debug)]
pub struct DeviceBuffer {
    pub device: Device,
    pub address: u64,
    pub len: usize,
}

#[derive(Clone, Copy, Debug)]
pub enum Buffer<'a> {
    Host(&'a [u8]),
    Device(DeviceBuffer),
}

#[derive(Debug)]
pub enum BufferMut<'a> {
    Host(&'a mut [u8]),
    Device(DeviceBuffer),
}

fn not_on_host(buffer: DeviceBuffer) -> Error {
    Error::Invalid(format!("a buffer on {} was given to the CPU backend", buffer.device))
}

impl<'a> Buffer<'a> {
    pub(crate) fn host(self) -> Result<&'a [u8]> {
        match self {
            Buffer::Host(bytes) => Ok(bytes),
            Buffer::Device(buffer) => Err(not_on_host(buffer)),
        }
    }
}

impl<'a> BufferMut<'a> {
    pub(crate) fn host(self) -> Result<&'a mut [u8]> {
        match self {
            BufferMut::Host(bytes) => Ok(bytes),
            BufferMut::Device(buffer) => Err(not_on_host(buffer)),
        }
    }
}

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
/// into regions differently. A rank's entries for itself are ignored.
#[derive(Debug)]
pub struct Exchange<'a> {
    pub inputs: Vec<Buffer<'a>>,
    pub outputs: Vec<BufferMut<'a>>,
    /// What goes to each rank.
    pub sends: Vec<&'a [Region]>,
    /// Where each rank's bytes go. These are regions of outputs.
    pub receives: Vec<&'a [Region]>,
}

/// Work that has been launched. Its buffers stay borrowed until it is waited for.
#[must_use = "outputs hold garbage until the work has completed"]
pub enum Completion<'a> {
    Done,
    /// Blocks until the device has finished, or the call is broken off.
    Pending(Box<Wait<'a>>),
}

type Wait<'a> = dyn FnOnce(&mut Call<'_>) -> Result<()> + 'a;

impl Completion<'_> {
    pub fn wait(self, call: &mut Call<'_>) -> Result<()> {
        match self {
            Completion::Done => Ok(()),
            Completion::Pending(wait) => wait(call),
        }
    }
}

/// Every member makes the same calls, with sizes that agree. Work starts after what is on the call's stream.
pub trait Backend: Sync {
    fn device(&self) -> Device;

    /// Reduces every rank's `terms` into `output` everywhere. Without `terms`, `output` is this rank's one term.
    fn all_reduce<'a>(
        &self,
        call: &mut Call<'_>,
        terms: Option<&[Buffer<'a>]>,
        output: BufferMut<'a>,
        reduction: Reduction<'_>,
    ) -> Result<Completion<'a>>;

    /// Reduces every rank's `chunks[r]` into rank `r`'s `output`. Chunks may differ in size.
    fn reduce_scatter<'a>(
        &self,
        call: &mut Call<'_>,
        chunks: &[Buffer<'a>],
        output: BufferMut<'a>,
        reduction: Reduction<'_>,
    ) -> Result<Completion<'a>>;

    /// Copies `root`'s buffer into everyone else's.
    fn broadcast<'a>(&self, call: &mut Call<'_>, buffer: BufferMut<'a>, root: usize) -> Result<Completion<'a>>;

    fn exchange<'a>(&self, call: &mut Call<'_>, exchange: Exchange<'a>) -> Result<Completion<'a>>;
}
