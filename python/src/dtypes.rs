//! The numbers by which the Python package names dtypes.

use reknit_worker::DType;

/// A dtype's number in Python is its position here. Any other is its own code, times 256, plus its size.
pub const DTYPES: [DType; 17] = {
    use DType::*;
    [F16, BF16, F32, F64, I8, I16, I32, I64, U8, U16, U32, U64, Bool, Complex64, Complex128, F8E4M3, F8E5M2]
};

pub fn dtype(number: u64) -> DType {
    DTYPES.get(number as usize).copied().unwrap_or(DType::Opaque { code: (number >> 8) as u32, size: number as u8 })
}

pub fn number(dtype: DType) -> u64 {
    match dtype {
        DType::Opaque { code, size } => u64::from(code) << 8 | u64::from(size),
        known => DTYPES.iter().position(|&other| other == known).unwrap_or(usize::MAX) as u64,
    }
}
