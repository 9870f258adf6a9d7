//! A description of which bytes go to which rank.

use crate::{Buffer, BufferMut};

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
