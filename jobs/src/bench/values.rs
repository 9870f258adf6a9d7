//! What the benchmark sends, and what it must get back. The values are small integers, so every result is exact.

use std::ops::Range;

use half::{bf16, f16};
use reknit_worker::{DType, Op};

pub const DTYPES: [DType; 9] =
    [DType::F16, DType::BF16, DType::F32, DType::F64, DType::I8, DType::I16, DType::I32, DType::I64, DType::U8];

/// Values repeat after this many elements. It is prime, so a piece that lands in the wrong place shows.
const PERIOD: usize = 101;

#[derive(Clone, Copy)]
pub(super) struct Values {
    pub dtype: DType,
    pub op: Op,
}

impl Values {
    fn value(self, rank: usize, index: usize) -> f64 {
        let value = (rank * 31 + index) % PERIOD;
        if self.op == Op::Prod { f64::from(1 + u8::from(value < 20)) } else { value as f64 }
    }

    /// These elements of `rank`'s input.
    pub fn input(self, rank: usize, elements: Range<usize>) -> impl Iterator<Item = u8> + use<> {
        self.bytes(elements, |index| self.value(rank, index))
    }

    /// These elements of the reduction of all inputs.
    pub fn reduced(self, ranks: usize, elements: Range<usize>) -> impl Iterator<Item = u8> + use<> {
        self.bytes(elements, |index| {
            let terms = (0..ranks).map(|rank| self.value(rank, index));
            match self.op {
                Op::Sum => terms.sum(),
                Op::Prod => terms.product(),
                Op::Min => terms.fold(f64::INFINITY, f64::min),
                Op::Max => terms.fold(0.0, f64::max),
                Op::Avg => terms.sum::<f64>() / ranks as f64,
            }
        })
    }

    fn bytes<F: Fn(usize) -> f64>(
        self,
        elements: Range<usize>,
        value: F,
    ) -> std::iter::Take<std::iter::Cycle<std::vec::IntoIter<u8>>> {
        let encode = |value: f64| match self.dtype {
            DType::F16 => f16::from_f64(value).to_le_bytes().to_vec(),
            DType::BF16 => bf16::from_f64(value).to_le_bytes().to_vec(),
            DType::F32 => (value as f32).to_le_bytes().to_vec(),
            DType::F64 => value.to_le_bytes().to_vec(),
            integer => (value as i128).to_le_bytes()[..integer.size()].to_vec(),
        };
        let period: Vec<u8> = (elements.start..elements.start + PERIOD).map(value).flat_map(encode).collect();
        period.into_iter().cycle().take(elements.len() * self.dtype.size())
    }
}
