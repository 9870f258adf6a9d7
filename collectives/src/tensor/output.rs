//! Tensors that collectives write.

use std::fmt;

use reknit_protocol::Descriptor;

use super::strides::Placement;
use super::{Bytes, Element, Storage, Tensor, copy_run, describe, place};
use crate::{Error, Result};

/// A tensor that can be written: the output of a collective.
pub struct TensorMut<'a> {
    placement: Placement,
    bytes: &'a mut [u8],
}

impl<'a> TensorMut<'a> {
    /// A tensor over `elements`, in row-major order. For bools, use [`from_bytes`](Self::from_bytes).
    pub fn from_slice<T: Element + bytemuck::Pod>(elements: &'a mut [T], shape: &[usize]) -> Result<Self> {
        Self::from_bytes(bytemuck::cast_slice_mut(elements), describe::<T>(shape))
    }

    /// A tensor of any dtype over `bytes`, in row-major order.
    pub fn from_bytes(bytes: &'a mut [u8], descriptor: Descriptor) -> Result<Self> {
        Ok(TensorMut { placement: place(descriptor, bytes)?, bytes })
    }

    /// A view of this contiguous tensor, as [`Tensor::strided`] makes. Its elements must not overlap.
    pub fn strided(self, shape: &[usize], strides: &[isize], offset: usize) -> Result<Self> {
        let placement = self.placement.view(shape, strides, offset)?;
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
        Tensor::new(self.placement.clone(), Bytes::Borrowed(self.bytes))
    }

    /// The size of the elements together, in bytes.
    pub fn byte_len(&self) -> usize {
        self.placement.len()
    }

    /// This output again, for a shorter time.
    pub fn reborrow(&mut self) -> TensorMut<'_> {
        TensorMut { placement: self.placement.clone(), bytes: self.bytes }
    }

    /// Copies in a tensor of the same dtype and shape.
    pub fn copy_from(&mut self, source: &Tensor<'_>) -> Result<()> {
        self.check_fits(source.descriptor()).map_err(Error::Invalid)?;
        match self.placement.range() {
            Some(range) => source.pack(&mut self.bytes[range]),
            None => self.unpack(source.contiguous()?.packed()),
        }
        Ok(())
    }

    /// Fails if this cannot take a result of `expected`.
    pub(crate) fn check_fits(&self, expected: &Descriptor) -> Result<(), String> {
        let own = self.descriptor();
        if own == expected { Ok(()) } else { Err(format!("the output is {own} and the result is {expected}")) }
    }

    /// Lets `fill` write the elements as one row-major buffer, which holds their present values if `read` is set.
    pub(crate) fn write(&mut self, read: bool, fill: impl FnOnce(&mut [u8]) -> Result<()>) -> Result<()> {
        if let Some(range) = self.placement.range() {
            return fill(&mut self.bytes[range]);
        }
        let mut packed = Storage::zeroed(self.placement.len())?;
        if read {
            self.as_tensor().pack(&mut packed);
        }
        fill(&mut packed).map(|()| self.unpack(&packed))
    }

    /// Lets `fill` write `out`, or without one a new tensor, which is returned.
    pub(crate) fn write_or_new(
        out: Option<&mut TensorMut<'_>>,
        descriptor: &Descriptor,
        fill: impl FnOnce(&mut [u8]) -> Result<()>,
    ) -> Result<Option<Tensor<'static>>> {
        match out {
            Some(out) => out.write(false, fill).map(|()| None),
            None => Tensor::filled(descriptor.clone(), fill).map(Some),
        }
    }

    /// Lets `fill` write each of `outputs` as a row-major buffer.
    pub(crate) fn write_all(outputs: &mut [Self], fill: impl FnOnce(Vec<&mut [u8]>) -> Result<()>) -> Result<()> {
        let stand_in =
            |out: &Self| out.placement.strides.is_some().then(|| Storage::zeroed(out.byte_len())).transpose();
        let mut stand_ins = outputs.iter().map(stand_in).collect::<Result<Vec<_>>>()?;
        let buffers = outputs.iter_mut().zip(&mut stand_ins).map(|(out, stand_in)| match out.placement.range() {
            Some(range) => &mut out.bytes[range],
            None => stand_in.as_deref_mut().unwrap_or_default(),
        });
        fill(buffers.collect())?;
        outputs.iter_mut().zip(stand_ins).for_each(|(out, packed)| packed.into_iter().for_each(|all| out.unpack(&all)));
        Ok(())
    }

    fn unpack(&mut self, packed: &[u8]) {
        let mut at = 0;
        self.placement.for_each_run(|run| {
            at += run.len();
            copy_run(&mut self.bytes[run.clone()], &packed[at - run.len()..at]);
        });
    }
}

/// A one-dimensional tensor over a slice.
impl<'a, T: Element + bytemuck::Pod> From<&'a mut [T]> for TensorMut<'a> {
    fn from(elements: &'a mut [T]) -> Self {
        TensorMut { placement: Tensor::from(&*elements).placement, bytes: bytemuck::cast_slice_mut(elements) }
    }
}

impl fmt::Debug for TensorMut<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "TensorMut({})", self.descriptor())
    }
}
