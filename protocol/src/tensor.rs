//! What a tensor is, apart from its bytes.

use std::fmt;

use minicbor::{Decode, Encode};
use serde::{Deserialize, Serialize};

/// The type of a tensor's elements.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize, Encode, Decode)]
#[non_exhaustive]
pub enum DType {
    #[n(0)]
    F16,
    #[n(1)]
    BF16,
    #[n(2)]
    F32,
    #[n(3)]
    F64,
    #[n(4)]
    I8,
    #[n(5)]
    I16,
    #[n(6)]
    I32,
    #[n(7)]
    I64,
    #[n(8)]
    U8,
    #[n(9)]
    U16,
    #[n(10)]
    U32,
    #[n(11)]
    U64,
    #[n(12)]
    Bool,
    /// Two `f32`s.
    #[n(13)]
    Complex64,
    /// Two `f64`s.
    #[n(14)]
    Complex128,
    /// Can be moved but not reduced.
    #[n(15)]
    F8E4M3,
    /// Can be moved but not reduced.
    #[n(16)]
    F8E5M2,
    /// Any other type, of `size` bytes, which can be moved but not reduced. `code` is the caller's own.
    #[n(17)]
    Opaque {
        #[n(0)]
        code: u32,
        #[n(1)]
        size: u8,
    },
}

impl DType {
    /// Bytes per element.
    pub fn size(self) -> usize {
        match self {
            DType::I8 | DType::U8 | DType::Bool | DType::F8E4M3 | DType::F8E5M2 => 1,
            DType::F16 | DType::BF16 | DType::I16 | DType::U16 => 2,
            DType::F32 | DType::I32 | DType::U32 => 4,
            DType::F64 | DType::I64 | DType::U64 | DType::Complex64 => 8,
            DType::Complex128 => 16,
            DType::Opaque { size, .. } => size.into(),
        }
    }
}

impl fmt::Display for DType {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            DType::F16 => "f16",
            DType::BF16 => "bf16",
            DType::F32 => "f32",
            DType::F64 => "f64",
            DType::I8 => "i8",
            DType::I16 => "i16",
            DType::I32 => "i32",
            DType::I64 => "i64",
            DType::U8 => "u8",
            DType::U16 => "u16",
            DType::U32 => "u32",
            DType::U64 => "u64",
            DType::Bool => "bool",
            DType::Complex64 => "complex64",
            DType::Complex128 => "complex128",
            DType::F8E4M3 => "f8e4m3",
            DType::F8E5M2 => "f8e5m2",
            DType::Opaque { code, size } => return write!(f, "opaque{code}x{size}"),
        })
    }
}

/// A tensor's dtype and shape.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize, Encode, Decode)]
pub struct Descriptor {
    #[n(0)]
    pub dtype: DType,
    #[n(1)]
    pub shape: Vec<usize>,
}

impl Descriptor {
    /// The most dimensions that a tensor may have.
    pub const MAX_DIMS: usize = 64;
    /// The most bytes that a tensor may have.
    pub const MAX_BYTES: usize = 1 << 40;

    /// Checks the number of dimensions alone, for a tensor whose elements are not all stored.
    pub fn checked_dims(&self) -> Result<(), String> {
        match self.shape.len() {
            ..=Self::MAX_DIMS => Ok(()),
            dims => Err(format!("a tensor has {dims} dimensions; the limit is {}", Self::MAX_DIMS)),
        }
    }

    /// The size of the tensor in bytes, or the limit that it breaks. Call this before trusting a peer's descriptor.
    pub fn checked_bytes(&self) -> Result<usize, String> {
        self.checked_dims()?;
        if self.dtype.size() == 0 {
            return Err(format!("the dtype {} has no size", self.dtype));
        }
        // Empty dimensions count as one here, so that no product over part of the shape can overflow later.
        let bound = self.shape.iter().try_fold(self.dtype.size(), |bytes, &dim| bytes.checked_mul(dim.max(1)));
        match bound {
            Some(..=Self::MAX_BYTES) => Ok(self.elements() * self.dtype.size()),
            _ => Err(format!("a tensor of {self} is over the limit of 1 TiB")),
        }
    }

    pub fn elements(&self) -> usize {
        self.shape.iter().product()
    }
}

impl fmt::Display for Descriptor {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}{:?}", self.dtype, self.shape)
    }
}
