//! Reading or writing a list of regions as one stream of bytes.

use std::ops::Range;

use crate::tensor::copy_run;
use crate::{Place, Region};

/// A position in a list of regions.
#[derive(Clone, Copy)]
pub(crate) struct Cursor<'a> {
    regions: &'a [Region],
    row: usize,
    column: usize,
    whole: usize,
    left: usize,
}

impl<'a> Cursor<'a> {
    pub fn new(regions: &'a [Region]) -> Self {
        let whole = regions.iter().map(Region::len).sum();
        Cursor { regions, row: 0, column: 0, whole, left: whole }
    }

    pub(super) fn whole(&self) -> usize {
        self.whole
    }

    pub(super) fn left(&self) -> usize {
        self.left
    }

    pub(super) fn skip(&mut self, mut bytes: usize) {
        while bytes > 0 {
            bytes -= self.next(bytes).1.len();
        }
    }

    /// The next run of at most `most` bytes. Some must be left.
    #[inline]
    pub(super) fn next(&mut self, most: usize) -> (Place, Range<usize>) {
        while self.row == self.regions[0].rows || self.regions[0].width == 0 {
            (self.regions, self.row) = (&self.regions[1..], 0);
        }
        let region = &self.regions[0];
        let start = region.offset + self.row * region.pitch + self.column;
        let len = most.min(region.width - self.column);
        self.left -= len;
        self.column += len;
        if self.column == region.width {
            (self.row, self.column) = (self.row + 1, 0);
        }
        (region.place, start..start + len)
    }

    /// Writes `bytes` to the next regions of `outputs`, and says whether there was room for all of them.
    #[inline]
    pub fn fill(&mut self, outputs: &mut [&mut [u8]], mut bytes: &[u8]) -> bool {
        while !bytes.is_empty() && self.left > 0 {
            let (Place::Output(index), run) = self.next(bytes.len()) else { return false };
            let (part, rest) = bytes.split_at(run.len());
            copy_run(&mut outputs[index][run], part);
            bytes = rest;
        }
        bytes.is_empty()
    }
}
