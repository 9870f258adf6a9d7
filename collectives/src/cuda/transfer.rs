//! The description of one NCCL call.

use std::ffi::c_int;

use reknit_protocol::DType;

use super::api;
use super::memory::DeviceBuffer;
use crate::{Op, Reduction};

/// A reduction in NCCL's terms: the type, its size, and the op.
#[derive(Clone, Copy)]
pub(crate) struct Native(pub(super) c_int, pub(super) usize, pub(super) c_int);

/// One NCCL call. A reduction has the buffer that it reads, and then the one that it writes.
pub(crate) enum Transfer {
    AllReduce(DeviceBuffer, DeviceBuffer, Native),
    Reduce(DeviceBuffer, DeviceBuffer, Native, usize),
    ReduceScatter(DeviceBuffer, DeviceBuffer, Native),
    AllGather(DeviceBuffer, DeviceBuffer),
    Broadcast(DeviceBuffer, DeviceBuffer, usize),
    Send(DeviceBuffer, usize),
    Recv(DeviceBuffer, usize),
}

impl Native {
    /// How NCCL can do a reduction, if it gives the CPU's result.
    /// It has no 16-bit integers and no complex numbers, it rounds
    /// half-precision sums at every hop, its minimum drops NaN, and its average of integers can overflow.
    pub fn exact(Reduction { dtype, op, order }: Reduction<'_>) -> Option<Native> {
        use DType::*;
        let (kind, size) = match (dtype, op) {
            _ if order.is_some() => return None,
            (F32, Op::Sum | Op::Prod | Op::Avg) | (Complex64, Op::Sum | Op::Avg) => (api::FLOAT32, 4),
            (F64, Op::Sum | Op::Prod | Op::Avg) | (Complex128, Op::Sum | Op::Avg) => (api::FLOAT64, 8),
            (_, Op::Avg) => return None,
            (Bool, Op::Sum | Op::Max) => return Some(Native(api::UINT8, 1, api::MAX)),
            (Bool, _) => return Some(Native(api::UINT8, 1, api::MIN)),
            (I8, _) => (api::INT8, 1),
            (U8, _) => (api::UINT8, 1),
            (I32, _) => (api::INT32, 4),
            (U32, _) => (api::UINT32, 4),
            (I64, _) => (api::INT64, 8),
            (U64, _) => (api::UINT64, 8),
            _ => return None,
        };
        let ops =
            [(Op::Sum, api::SUM), (Op::Prod, api::PROD), (Op::Min, api::MIN), (Op::Max, api::MAX), (Op::Avg, api::AVG)];
        ops.into_iter().find(|&(known, _)| known == op).map(|(_, op)| Native(kind, size, op))
    }

    /// NCCL's sum of half precision, which rounds at every hop.
    pub fn rounding(reduction: Reduction<'_>) -> Option<Native> {
        match (reduction.dtype, reduction.op) {
            (DType::F16, Op::Sum) => Some(Native(api::FLOAT16, 2, api::SUM)),
            (DType::BF16, Op::Sum) => Some(Native(api::BFLOAT16, 2, api::SUM)),
            _ => None,
        }
    }
}

impl Transfer {
    pub fn is_empty(&self) -> bool {
        use Transfer::*;
        let (AllReduce(first, ..)
        | Reduce(first, ..)
        | ReduceScatter(first, ..)
        | AllGather(first, _)
        | Broadcast(first, ..)
        | Send(first, _)
        | Recv(first, _)) = self;
        first.byte_len() == 0
    }
}
