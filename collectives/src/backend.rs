//! What moves the bulk of a collective, once the members have settled on it.
//!
//! The CPU's work is done when a call returns. A GPU's has been put on a stream, after the caller's own.

use std::ops::Range;

use crate::settle::HostCall;
use crate::{Buffer, BufferMut, Exchange, Reduction, Result, cpu};

/// Every member makes the same calls, with sizes that agree.
pub(crate) trait Backend {
    /// Reduces every rank's `terms` into `output` everywhere. Without `terms`, `output` is this rank's one term.
    fn all_reduce(
        &mut self,
        host: &mut HostCall<'_>,
        terms: Option<&[Buffer<'_>]>,
        output: BufferMut<'_>,
        reduction: Reduction<'_>,
    ) -> Result<()>;

    /// Reduces every rank's `chunks[r]` into rank `r`'s `output`. Chunks may differ in size.
    fn reduce_scatter(
        &mut self,
        host: &mut HostCall<'_>,
        chunks: &[Buffer<'_>],
        output: BufferMut<'_>,
        reduction: Reduction<'_>,
    ) -> Result<()>;

    fn exchange(&mut self, host: &mut HostCall<'_>, exchange: Exchange<'_>) -> Result<()>;
}

#[derive(Default)]
pub(crate) struct Cpu {
    finished: Vec<Range<usize>>,
}

impl Cpu {
    /// The bytes of its output that hold the result, after an all-reduce that has failed. It has written no others.
    pub fn take_finished(&mut self) -> Vec<Range<usize>> {
        std::mem::take(&mut self.finished)
    }
}

fn on_host<'a>(buffers: &[Buffer<'a>]) -> Result<Vec<&'a [u8]>> {
    buffers.iter().map(Buffer::host).collect()
}

impl Backend for Cpu {
    fn all_reduce(
        &mut self,
        host: &mut HostCall<'_>,
        terms: Option<&[Buffer<'_>]>,
        output: BufferMut<'_>,
        reduction: Reduction<'_>,
    ) -> Result<()> {
        let terms = terms.map(on_host).transpose()?;
        if terms.as_ref().is_none_or(|terms| !terms.is_empty()) {
            host.note_data_leaving();
        }
        cpu::all_reduce(host.wire_mut(), terms.as_deref(), output.host()?, reduction, &mut self.finished)
    }

    fn reduce_scatter(
        &mut self,
        host: &mut HostCall<'_>,
        chunks: &[Buffer<'_>],
        output: BufferMut<'_>,
        reduction: Reduction<'_>,
    ) -> Result<()> {
        host.note_data_leaving();
        cpu::reduce_scatter(host.wire_mut(), &on_host(chunks)?, output.host()?, reduction)
    }

    fn exchange(&mut self, host: &mut HostCall<'_>, exchange: Exchange<'_>) -> Result<()> {
        let inputs = on_host(&exchange.inputs)?;
        if exchange.sends.iter().any(|regions| !regions.is_empty()) {
            host.note_data_leaving();
        }
        let mut outputs = exchange.outputs.into_iter().map(BufferMut::host).collect::<Result<Vec<_>>>()?;
        cpu::exchange(host.wire_mut(), &inputs, &mut outputs, &exchange.sends, &exchange.receives)
    }
}
