//! Tensors: a dtype, a shape and strides over bytes that are borrowed or shared.

mod block;
mod buffer;
mod output;
mod storage;
mod strides;

use std::fmt;
use std::ops::Range;
use std::sync::Arc;

pub use block::Block;
pub use buffer::{Buffer, BufferMut};
use bytemuck::{CheckedBitPattern, NoUninit};
pub use output::TensorMut;
use reknit_protocol::{DType, Descriptor};
pub use storage::Storage;
use strides::Placement;
pub(crate) use strides::copy_run;

use crate::{DeviceBuffer, Error, Result};

/// A Rust type that is a dtype.
pub trait Element: NoUninit + CheckedBitPattern + Send + Sync {
    const DTYPE: DType;
}

macro_rules! elements {
    ($($type:ty => $dtype:ident),+) => {
        $(impl Element for $type {
            const DTYPE: DType = DType::$dtype;
        })+
    };
}
elements!(half::f16 => F16, half::bf16 => BF16, f32 => F32, f64 => F64, i8 => I8, i16 => I16, i32 => I32, i64 => I64);
elements!(u8 => U8, u16 => U16, u32 => U32, u64 => U64);
elements!(bool => Bool, num_complex::Complex32 => Complex64, num_complex::Complex64 => Complex128);

/// Set in the mark that travels with a tensor which is on a GPU.
pub(crate) const ON_GPU: u8 = 0x80;

#[derive(Clone)]
enum Bytes<'a> {
    Borrowed(&'a [u8]),
    Shared(Arc<dyn AsRef<[u8]> + Send + Sync>),
    /// A tensor on a GPU is never strided.
    Device(DeviceBuffer),
}

struct Elements<T>(Vec<T>);

impl<T: Element> AsRef<[u8]> for Elements<T> {
    fn as_ref(&self) -> &[u8] {
        bytemuck::cast_slice(&self.0)
    }
}

/// A tensor that can be read. Cloning it copies no data.
#[derive(Clone)]
pub struct Tensor<'a> {
    placement: Placement,
    bytes: Bytes<'a>,
    mark: u8,
}

fn describe<T: Element>(shape: &[usize]) -> Descriptor {
    Descriptor { dtype: T::DTYPE, shape: shape.into() }
}

/// The placement of a whole buffer, which must be aligned for its dtype.
fn place(descriptor: Descriptor, bytes: &[u8]) -> Result<Placement> {
    let dtype = descriptor.dtype;
    let alignment = match dtype {
        DType::Complex64 | DType::Complex128 => dtype.size() / 2,
        DType::Opaque { .. } => 1,
        _ => dtype.size(),
    };
    if !bytes.is_empty() && !bytes.as_ptr().addr().is_multiple_of(alignment) {
        return Err(Error::Invalid(format!("a tensor of {dtype} must be aligned to {alignment} bytes")));
    }
    Placement::contiguous(descriptor, bytes.len())
}

impl Tensor<'static> {
    /// A tensor that owns `elements`, in row-major order.
    pub fn from_vec<T: Element>(elements: Vec<T>, shape: &[usize]) -> Result<Self> {
        Self::from_shared(Arc::new(Elements(elements)), describe::<T>(shape))
    }

    /// A tensor over bytes that something else owns, in row-major order.
    pub fn from_shared(bytes: Arc<dyn AsRef<[u8]> + Send + Sync>, descriptor: Descriptor) -> Result<Self> {
        Ok(Tensor::new(place(descriptor, (*bytes).as_ref())?, Bytes::Shared(bytes)))
    }

    #[doc(hidden)]
    pub fn on_gpu(buffer: DeviceBuffer, descriptor: Descriptor) -> Result<Self> {
        Ok(Tensor::new(Placement::contiguous(descriptor, buffer.byte_len())?, Bytes::Device(buffer)))
    }

    /// A new tensor, which `fill` writes.
    pub(crate) fn filled(descriptor: Descriptor, fill: impl FnOnce(&mut [u8]) -> Result<()>) -> Result<Self> {
        let mut storage = Storage::zeroed(descriptor.checked_bytes().map_err(Error::Invalid)?)?;
        fill(&mut storage)?;
        Self::from_shared(Arc::new(storage), descriptor)
    }
}

impl<'a> Tensor<'a> {
    fn new(placement: Placement, bytes: Bytes<'a>) -> Self {
        Tensor { placement, bytes, mark: 0 }
    }

    /// A byte that travels with the tensor when it is moved. A language binding uses it for the type to give back.
    #[doc(hidden)]
    pub fn mark(&self) -> u8 {
        self.mark
    }

    #[doc(hidden)]
    pub fn marked(self, mark: u8) -> Self {
        Tensor { mark: mark & !ON_GPU, ..self }
    }

    pub(crate) fn travelling_mark(&self) -> u8 {
        self.mark | if self.is_on_gpu() { ON_GPU } else { 0 }
    }

    pub fn is_on_gpu(&self) -> bool {
        matches!(self.bytes, Bytes::Device(_))
    }

    /// Where the elements are, if that is on a GPU.
    pub fn device_buffer(&self) -> Option<DeviceBuffer> {
        if let Bytes::Device(buffer) = &self.bytes { Some(buffer.slice(self.placement.range()?)) } else { None }
    }

    /// This tensor on the host; a copy only if it is on a GPU. That waits for its stream.
    pub fn to_host(&self) -> Result<Tensor<'a>> {
        match self.device_buffer() {
            Some(buffer) => {
                Ok(Tensor::filled(self.descriptor().clone(), |out| buffer.download(out))?.marked(self.mark))
            }
            None => Ok(self.clone()),
        }
    }

    /// The bytes of a tensor that is not strided.
    #[doc(hidden)]
    pub fn data(&self) -> Buffer<'_> {
        self.device_buffer().map_or_else(|| Buffer::Host(self.packed()), Buffer::Device)
    }

    /// The tensor of `descriptor` that starts `offset` bytes into this one, which is not strided.
    #[doc(hidden)]
    pub fn part(&self, offset: usize, descriptor: Descriptor) -> Result<Tensor<'a>> {
        let len = descriptor.checked_bytes().map_err(Error::Invalid)?;
        let whole = self.placement.range().filter(|whole| offset.saturating_add(len) <= whole.len());
        let start = whole.ok_or_else(|| Error::Invalid("a tensor overruns its storage".into()))?.start + offset;
        Ok(Tensor::new(Placement { descriptor, offset: start, strides: None }, self.bytes.clone()))
    }

    /// A tensor over `elements`, in row-major order.
    pub fn from_slice<T: Element>(elements: &'a [T], shape: &[usize]) -> Result<Self> {
        Self::from_bytes(bytemuck::cast_slice(elements), describe::<T>(shape))
    }

    /// A tensor of any dtype over `bytes`, in row-major order.
    pub fn from_bytes(bytes: &'a [u8], descriptor: Descriptor) -> Result<Self> {
        Ok(Tensor::new(place(descriptor, bytes)?, Bytes::Borrowed(bytes)))
    }

    /// A view of this contiguous tensor. `strides` and `offset` count elements; a stride may be zero or negative.
    pub fn strided(self, shape: &[usize], strides: &[isize], offset: usize) -> Result<Self> {
        let placement = self.placement.view(shape, strides, offset)?;
        if self.is_on_gpu() && placement.strides.is_some() {
            return Err(Error::Invalid("a tensor on a GPU must be contiguous".into()));
        }
        Ok(Tensor { placement, ..self })
    }

    pub fn descriptor(&self) -> &Descriptor {
        &self.placement.descriptor
    }

    pub(crate) fn describe(&self) -> String {
        describe_placed(self.descriptor(), self.is_on_gpu())
    }

    pub fn dtype(&self) -> DType {
        self.descriptor().dtype
    }

    pub fn shape(&self) -> &[usize] {
        &self.descriptor().shape
    }

    /// The size of the elements together, in bytes.
    pub fn byte_len(&self) -> usize {
        self.placement.len()
    }

    fn buffer(&self) -> &[u8] {
        match &self.bytes {
            Bytes::Borrowed(bytes) => bytes,
            Bytes::Shared(bytes) => (**bytes).as_ref(),
            Bytes::Device(_) => unreachable!("the host cannot read a GPU's memory"),
        }
    }

    /// The elements' bytes, unless the tensor is strided or on a GPU. The results of collectives are never strided.
    pub fn as_bytes(&self) -> Option<&[u8]> {
        self.placement.range().filter(|_| !self.is_on_gpu()).map(|range| &self.buffer()[range])
    }

    /// The elements, without a copy. Fails if the dtype is not `T`, or if the tensor is strided.
    pub fn as_slice<T: Element>(&self) -> Result<&[T]> {
        if self.dtype() != T::DTYPE {
            return Err(Error::Invalid(format!("a tensor of {} cannot be read as {}", self.dtype(), T::DTYPE)));
        }
        match self.as_bytes() {
            None => Err(Error::Invalid("a tensor that is strided or on a GPU is not a slice; use to_vec".into())),
            Some([]) => Ok(&[]),
            Some(bytes) => bytemuck::checked::try_cast_slice(bytes)
                .map_err(|error| Error::Invalid(format!("a tensor does not hold valid {}: {error}", T::DTYPE))),
        }
    }

    /// A copy of the elements, in row-major order.
    pub fn to_vec<T: Element>(&self) -> Result<Vec<T>> {
        Ok(self.to_host()?.contiguous()?.as_slice()?.to_vec())
    }

    /// Visits the elements' bytes in row-major order, in runs that are as long as the strides allow.
    pub(crate) fn for_each_run(&self, mut visit: impl FnMut(&[u8])) {
        let buffer = self.buffer();
        self.placement.for_each_run(|run| visit(&buffer[run]));
    }

    /// Writes the elements to `out`, which has [`byte_len`](Self::byte_len) bytes, in row-major order.
    pub(crate) fn pack(&self, out: &mut [u8]) {
        let mut at = 0;
        self.for_each_run(|run| {
            copy_run(&mut out[at..at + run.len()], run);
            at += run.len();
        });
    }

    /// This tensor in row-major order; a copy only if it is strided.
    pub fn contiguous(&self) -> Result<Tensor<'a>> {
        if self.placement.strides.is_none() { Ok(self.clone()) } else { self.copied() }
    }

    /// Part of the elements' bytes, in row-major order, as a tensor of `u8`; a copy only if this one is strided.
    pub fn byte_range(&self, range: Range<usize>) -> Result<Tensor<'a>> {
        self.contiguous()?.part(range.start, describe::<u8>(&[range.len()]))
    }

    /// `parts` views that divide dimension 0 as evenly as can be, the longer ones first.
    pub fn split(&self, parts: usize) -> Result<Vec<Tensor<'a>>> {
        let &rows = self.shape().first().ok_or_else(|| Error::Invalid("a 0-d tensor cannot be split".into()))?;
        let bound = |part: usize| part * (rows / parts) + part.min(rows % parts);
        let view = |part| Tensor { placement: self.placement.rows(bound(part)..bound(part + 1)), ..self.clone() };
        Ok((0..parts).map(view).collect())
    }

    /// This tensor without a borrow; a copy only if it has one.
    pub fn into_owned(self) -> Result<Tensor<'static>> {
        match self.bytes {
            Bytes::Shared(bytes) => Ok(Tensor::new(self.placement, Bytes::Shared(bytes)).marked(self.mark)),
            Bytes::Device(buffer) => Ok(Tensor::new(self.placement, Bytes::Device(buffer)).marked(self.mark)),
            Bytes::Borrowed(_) => self.copied(),
        }
    }

    /// A contiguous copy, where this one is.
    pub fn copied(&self) -> Result<Tensor<'static>> {
        if let Some(buffer) = self.device_buffer() {
            let copy = buffer.new_like(buffer.byte_len())?;
            return Ok(copy
                .copy_from(&buffer)
                .and_then(|()| Tensor::on_gpu(copy, self.descriptor().clone()))?
                .marked(self.mark));
        }
        Tensor::filled(self.descriptor().clone(), |out| {
            self.pack(out);
            Ok(())
        })
        .map(|copy| copy.marked(self.mark))
    }

    /// The bytes of a tensor that [`contiguous`](Self::contiguous) has returned.
    pub(crate) fn packed(&self) -> &[u8] {
        self.as_bytes().expect("the tensor has been made contiguous")
    }
}

/// A one-dimensional tensor over a slice.
impl<'a, T: Element> From<&'a [T]> for Tensor<'a> {
    fn from(elements: &'a [T]) -> Self {
        let placement = Placement { descriptor: describe::<T>(&[elements.len()]), offset: 0, strides: None };
        Tensor::new(placement, Bytes::Borrowed(bytemuck::cast_slice(elements)))
    }
}

/// A one-dimensional tensor that owns a vector.
impl<T: Element> From<Vec<T>> for Tensor<'static> {
    fn from(elements: Vec<T>) -> Self {
        let placement = Tensor::from(&elements[..]).placement;
        Tensor::new(placement, Bytes::Shared(Arc::new(Elements(elements))))
    }
}

/// Equal dtypes, shapes and bytes, whatever the strides and wherever they are.
impl PartialEq<Tensor<'_>> for Tensor<'_> {
    fn eq(&self, other: &Tensor<'_>) -> bool {
        let readable =
            (self.to_host().and_then(|own| own.contiguous()), other.to_host().and_then(|own| own.contiguous()));
        self.descriptor() == other.descriptor() && matches!(readable, (Ok(a), Ok(b)) if a.packed() == b.packed())
    }
}

impl fmt::Debug for Tensor<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Tensor({})", self.describe())
    }
}

/// A descriptor and a place, for signatures and messages.
pub(crate) fn describe_placed(descriptor: &Descriptor, on_gpu: bool) -> String {
    if on_gpu { format!("{descriptor} on a GPU") } else { descriptor.to_string() }
}
