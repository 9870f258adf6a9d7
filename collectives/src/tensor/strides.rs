//! Where a tensor's elements lie in its bytes.

use std::ops::Range;

use reknit_protocol::Descriptor;

use crate::{Error, Result};

/// A descriptor, placed in a buffer. Construction checks that every element lies inside the buffer.
#[derive(Clone, Debug)]
pub(super) struct Placement {
    pub descriptor: Descriptor,
    /// In bytes, of the element at index zero.
    pub offset: usize,
    /// In elements. `None` for row-major order without gaps.
    pub strides: Option<Vec<isize>>,
}

impl Placement {
    /// Row-major order over exactly `len` bytes.
    pub fn contiguous(descriptor: Descriptor, len: usize) -> Result<Placement> {
        match descriptor.checked_bytes().map_err(Error::Invalid)? {
            bytes if bytes == len => Ok(Placement { descriptor, offset: 0, strides: None }),
            bytes => Err(Error::Invalid(format!("a tensor of {descriptor} has {bytes} bytes, not {len}"))),
        }
    }

    /// A view of this placement's bytes, which must be contiguous. `offset` and `strides` count elements.
    pub fn view(&self, shape: &[usize], strides: &[isize], offset: usize) -> Result<Placement> {
        let descriptor = Descriptor { dtype: self.descriptor.dtype, shape: shape.into() };
        let empty = descriptor.checked_bytes().map_err(Error::Invalid)? == 0;
        if self.strides.is_some() || shape.len() != strides.len() {
            return Err(Error::Invalid("a strided view needs a contiguous tensor and one stride per dimension".into()));
        }
        if empty {
            return Ok(Placement { descriptor, offset: self.offset, strides: None });
        }
        let reaches = shape.iter().zip(strides).map(|(&dim, &stride)| (dim as i128 - 1) * stride as i128);
        let lowest = offset as i128 + reaches.clone().filter(|&reach| reach < 0).sum::<i128>();
        let highest = offset as i128 + reaches.filter(|&reach| reach > 0).sum::<i128>();
        if lowest < 0 || highest >= self.descriptor.elements() as i128 {
            return Err(Error::Invalid(format!(
                "shape {shape:?} with strides {strides:?} and offset {offset} reaches outside {} elements",
                self.descriptor.elements()
            )));
        }
        let (outer, _) = split_runs(shape, strides);
        let offset = self.offset + offset * descriptor.dtype.size();
        Ok(Placement { descriptor, offset, strides: (outer > 0).then(|| strides.into()) })
    }

    /// These indices of dimension 0, which must exist.
    pub fn rows(&self, rows: Range<usize>) -> Placement {
        let mut descriptor = self.descriptor.clone();
        descriptor.shape[0] = rows.len();
        if descriptor.elements() == 0 {
            return Placement { descriptor, offset: self.offset, strides: None };
        }
        let stride = self.strides.as_ref().map_or((descriptor.elements() / rows.len()) as isize, |strides| strides[0]);
        let offset = self.offset.wrapping_add_signed((rows.start * descriptor.dtype.size()) as isize * stride);
        let strides = self.strides.clone().filter(|strides| split_runs(&descriptor.shape, strides).0 > 0);
        Placement { descriptor, offset, strides }
    }

    pub fn len(&self) -> usize {
        self.descriptor.elements() * self.descriptor.dtype.size()
    }

    /// The bytes, if they are one run.
    pub fn range(&self) -> Option<Range<usize>> {
        self.strides.is_none().then(|| self.offset..self.offset + self.len())
    }

    /// Visits the runs of adjacent bytes, in row-major order of the elements.
    pub fn for_each_run(&self, mut visit: impl FnMut(Range<usize>)) {
        let Some(strides) = &self.strides else { return visit(self.offset..self.offset + self.len()) };
        let (shape, size) = (&self.descriptor.shape, self.descriptor.dtype.size());
        let (outer, run) = split_runs(shape, strides);
        fn walk(dims: &[usize], steps: &[isize], at: usize, visit: &mut impl FnMut(usize)) {
            let starts = (0..dims[0] as isize).map(|index| at.wrapping_add_signed(index.wrapping_mul(steps[0])));
            match dims.len() {
                1 => starts.for_each(visit),
                _ => starts.for_each(|start| walk(&dims[1..], &steps[1..], start, visit)),
            }
        }
        let steps: Vec<isize> = strides.iter().map(|stride| stride.wrapping_mul(size as isize)).collect();
        walk(&shape[..outer], &steps, self.offset, &mut |start| visit(start..start + run * size));
    }

    /// Whether two elements might share their bytes. It errs towards yes only for interleaved dimensions.
    pub fn may_overlap(&self) -> bool {
        let dims = self.descriptor.shape.iter().zip(self.strides.iter().flatten());
        let mut dims: Vec<_> =
            dims.filter(|&(&dim, _)| dim > 1).map(|(&dim, stride)| (stride.unsigned_abs(), dim)).collect();
        dims.sort_unstable();
        let mut reach = 0;
        dims.into_iter().any(|(stride, dim)| {
            let overlaps = stride <= reach;
            reach += stride * (dim - 1);
            overlaps
        })
    }
}

/// How many leading dimensions have gaps, and how many elements the remaining ones make as one run.
fn split_runs(shape: &[usize], strides: &[isize]) -> (usize, usize) {
    let (mut outer, mut run) = (shape.len(), 1);
    while outer > 0 && (shape[outer - 1] == 1 || strides[outer - 1] == run as isize) {
        outer -= 1;
        run *= shape[outer];
    }
    (outer, run)
}

/// `copy_from_slice`, without a call to `memcpy` for a single element, and without the slow case of a long one.
#[inline(always)]
pub(crate) fn copy_run(to: &mut [u8], from: &[u8]) {
    match from.len() {
        2 => to[..2].copy_from_slice(&from[..2]),
        4 => to[..4].copy_from_slice(&from[..4]),
        8 => to[..8].copy_from_slice(&from[..8]),
        len if len > SHORT_COPY && is_just_ahead(to, from) => copy_in_parts(to, from),
        _ => to.copy_from_slice(from),
    }
}

/// glibc copies up to this much with vector instructions, and more with `rep movsb`.
const SHORT_COPY: usize = 2048;

/// On AMD's Zen 3, `rep movsb` is over ten times slower if its target lies up to 31 bytes further into its page than its
/// source. That is common: links are aligned, and `malloc` starts a large buffer 16 bytes into a page.
fn is_just_ahead(to: &[u8], from: &[u8]) -> bool {
    (1..32).contains(&(to.as_ptr().addr().wrapping_sub(from.as_ptr().addr()) % 4096))
}

#[inline(never)]
fn copy_in_parts(to: &mut [u8], from: &[u8]) {
    assert_eq!(to.len(), from.len());
    // The compiler must not join the parts again.
    to.chunks_mut(SHORT_COPY)
        .zip(from.chunks(SHORT_COPY))
        .for_each(|(to, from)| to.copy_from_slice(std::hint::black_box(from)));
}
