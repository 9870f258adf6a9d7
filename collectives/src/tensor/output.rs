//! Tensors that collectives write.

use std::fmt;
use std::ops::Range;

use reknit_protocol::Descriptor;

use super::strides::Placement;
use super::{Bytes, Element, Storage, Tensor, copy_run, describe, place};
use crate::{Block, BufferMut, Error, Result};

/// A tensor that can be written: the output of a collective.
pub struct TensorMut<'a> {
    placement: Placement,
    bytes: BufferMut<'a>,
    finished: Finished,
}

/// How much of an output holds a result.
enum Finished {
    Ranges(Vec<Range<usize>>),
    All,
}

impl<'a> TensorMut<'a> {
    fn new(placement: Placement, bytes: BufferMut<'a>) -> Self {
        TensorMut { placement, bytes, finished: Finished::Ranges(Vec::new()) }
    }

    /// A tensor over `elements`, in row-major order. For bools, use [`from_bytes`](Self::from_bytes).
    pub fn from_slice<T: Element + bytemuck::Pod>(elements: &'a mut [T], shape: &[usize]) -> Result<Self> {
        Self::from_bytes(bytemuck::cast_slice_mut(elements), describe::<T>(shape))
    }

    /// A tensor of any dtype over `bytes`, in row-major order.
    pub fn from_bytes(bytes: &'a mut [u8], descriptor: Descriptor) -> Result<Self> {
        Ok(TensorMut::new(place(descriptor, bytes)?, BufferMut::Host(bytes)))
    }

    /// An output over a tensor on a GPU. What is written shows in every clone of that tensor.
    pub fn on_gpu(x: &Tensor<'_>) -> Result<Self> {
        let buffer = x.device_buffer().ok_or_else(|| Error::Invalid("the tensor is not on a GPU".into()))?;
        Ok(TensorMut::new(Placement::contiguous(x.descriptor().clone(), buffer.byte_len())?, BufferMut::Device(buffer)))
    }

    #[doc(hidden)]
    pub fn over(block: &'a mut Block, descriptor: Descriptor) -> Result<Self> {
        let bytes = block.buffer();
        Ok(TensorMut::new(Placement::contiguous(descriptor, bytes.len())?, bytes))
    }

    /// Its bytes, unless it is strided.
    #[doc(hidden)]
    pub fn buffer(&mut self) -> Option<BufferMut<'_>> {
        self.placement.range().map(|range| self.bytes.slice(range))
    }

    pub fn is_on_gpu(&self) -> bool {
        self.bytes.is_on_gpu()
    }

    /// A view of this contiguous tensor, as [`Tensor::strided`] makes. Its elements must not overlap.
    pub fn strided(self, shape: &[usize], strides: &[isize], offset: usize) -> Result<Self> {
        let placement = self.as_tensor().strided(shape, strides, offset)?.placement;
        if placement.may_overlap() {
            return Err(Error::Invalid(format!(
                "an output of shape {shape:?} and strides {strides:?} overlaps itself"
            )));
        }
        Ok(TensorMut { placement, ..self })
    }

    pub fn descriptor(&self) -> &Descriptor {
        &self.placement.descriptor
    }

    pub fn as_tensor(&self) -> Tensor<'_> {
        let bytes = match &self.bytes {
            BufferMut::Host(bytes) => Bytes::Borrowed(bytes),
            BufferMut::Device(buffer) => Bytes::Device(buffer.clone()),
        };
        Tensor::new(self.placement.clone(), bytes)
    }

    /// The size of the elements together, in bytes.
    pub fn byte_len(&self) -> usize {
        self.placement.len()
    }

    /// Copies in a tensor of the same dtype and shape, that is in the same place.
    pub fn copy_from(&mut self, source: &Tensor<'_>) -> Result<()> {
        self.check_fits(source).map_err(Error::Invalid)?;
        self.write(false, |out| match out {
            BufferMut::Host(out) => {
                source.pack(out);
                Ok(())
            }
            BufferMut::Device(out) => out.copy_from(&source.data().device()?),
        })
    }

    /// The bytes that hold the result after an all-reduce into this, however that has ended. It has left all others
    /// alone. The ranges are sorted, and no two touch. There are none on a GPU.
    #[doc(hidden)]
    pub fn finished(&self) -> Vec<Range<usize>> {
        match &self.finished {
            Finished::Ranges(ranges) => ranges.clone(),
            Finished::All => Vec::from_iter((!self.is_on_gpu() && self.byte_len() > 0).then(|| 0..self.byte_len())),
        }
    }

    /// Notes that all of this holds a result.
    #[doc(hidden)]
    pub fn set_finished(&mut self) {
        self.finished = Finished::All;
    }

    /// Notes that a [`write`](Self::write) has failed after it had put the result into `ranges` of its buffer.
    pub(crate) fn set_partly_finished(&mut self, mut ranges: Vec<Range<usize>>) {
        // A strided output is written only at the end.
        ranges.retain(|range| !range.is_empty() && self.placement.range().is_some());
        ranges.sort_by_key(|range| range.start);
        ranges.dedup_by(|next, last| (last.end == next.start).then(|| last.end = next.end).is_some());
        self.finished = Finished::Ranges(ranges);
    }

    /// Fails if this cannot take a result like `x`.
    pub(crate) fn check_fits(&self, x: &Tensor<'_>) -> Result<(), String> {
        if (self.descriptor(), self.is_on_gpu()) == (x.descriptor(), x.is_on_gpu()) {
            return Ok(());
        }
        Err(format!("the output is {} and the result is {}", self.as_tensor().describe(), x.describe()))
    }

    /// Lets `fill` write the elements as one row-major buffer, which holds their present values if `read` is set.
    pub(crate) fn write(&mut self, read: bool, fill: impl FnOnce(BufferMut<'_>) -> Result<()>) -> Result<()> {
        if let Some(range) = self.placement.range() {
            return fill(self.bytes.slice(range));
        }
        let mut packed = Storage::zeroed(self.placement.len())?;
        if read {
            self.as_tensor().pack(&mut packed);
        }
        fill(BufferMut::Host(&mut packed)).map(|()| self.unpack(&packed))
    }

    /// Lets `fill` write each of `outputs` as a row-major buffer.
    pub(crate) fn write_all(outputs: &mut [Self], fill: impl FnOnce(Vec<BufferMut<'_>>) -> Result<()>) -> Result<()> {
        let stand_in =
            |out: &Self| out.placement.strides.is_some().then(|| Storage::zeroed(out.byte_len())).transpose();
        let mut stand_ins = outputs.iter().map(stand_in).collect::<Result<Vec<_>>>()?;
        let buffers = outputs.iter_mut().zip(&mut stand_ins).map(|(out, stand_in)| match out.placement.range() {
            Some(range) => out.bytes.slice(range),
            None => BufferMut::Host(stand_in.as_deref_mut().unwrap_or_default()),
        });
        fill(buffers.collect())?;
        outputs.iter_mut().zip(stand_ins).for_each(|(out, packed)| packed.into_iter().for_each(|all| out.unpack(&all)));
        Ok(())
    }

    fn unpack(&mut self, packed: &[u8]) {
        let (BufferMut::Host(bytes), mut at) = (&mut self.bytes, 0) else { unreachable!("it is strided") };
        self.placement.for_each_run(|run| {
            at += run.len();
            copy_run(&mut bytes[run.clone()], &packed[at - run.len()..at]);
        });
    }
}

/// A one-dimensional tensor over a slice.
impl<'a, T: Element + bytemuck::Pod> From<&'a mut [T]> for TensorMut<'a> {
    fn from(elements: &'a mut [T]) -> Self {
        TensorMut::new(Tensor::from(&*elements).placement, BufferMut::Host(bytemuck::cast_slice_mut(elements)))
    }
}

impl fmt::Debug for TensorMut<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "TensorMut({})", self.descriptor())
    }
}
