//! The CPU backend: links over shared memory or TCP, and the algorithms that run on them.

mod acceptor;
mod fault;
mod greeting;
mod handshake;
mod kernels;
mod link;
mod mesh;
mod moves;
mod notes;
mod reduce;
mod transport;
mod wire;

pub use handshake::LinkRules;
pub(crate) use kernels::fold;
pub use mesh::{Mesh, Transport};
pub(crate) use moves::{Broadcast, Cursor, HEAD_START, send_first_bytes};
pub(crate) use notes::{Notes, gather_notes};
pub(crate) use reduce::send_first_terms;
pub(crate) use transport::prefer_huge_pages;
pub use transport::read_header;
pub(crate) use wire::Wire;

use crate::{Backend, Buffer, BufferMut, Call, Exchange, Reduction, Result};

pub(crate) struct Cpu;

fn on_host<'a>(buffers: &[Buffer<'a>]) -> Result<Vec<&'a [u8]>> {
    buffers.iter().map(Buffer::host).collect()
}

impl Backend for Cpu {
    fn all_reduce(
        &self,
        call: &mut Call<'_>,
        terms: Option<&[Buffer<'_>]>,
        output: BufferMut<'_>,
        reduction: Reduction<'_>,
    ) -> Result<()> {
        let terms = terms.map(on_host).transpose()?;
        if terms.as_ref().is_none_or(|terms| !terms.is_empty()) {
            call.note_data_leaving();
        }
        reduce::all_reduce(&mut call.wire, terms.as_deref(), output.host()?, reduction)
    }

    fn reduce_scatter(
        &self,
        call: &mut Call<'_>,
        chunks: &[Buffer<'_>],
        output: BufferMut<'_>,
        reduction: Reduction<'_>,
    ) -> Result<()> {
        call.note_data_leaving();
        reduce::reduce_scatter(&mut call.wire, &on_host(chunks)?, output.host()?, reduction)
    }

    fn exchange(&self, call: &mut Call<'_>, exchange: Exchange<'_>) -> Result<()> {
        let inputs = on_host(&exchange.inputs)?;
        if exchange.sends.iter().any(|regions| !regions.is_empty()) {
            call.note_data_leaving();
        }
        let mut outputs = exchange.outputs.into_iter().map(BufferMut::host).collect::<Result<Vec<_>>>()?;
        moves::exchange(&mut call.wire, &inputs, &mut outputs, &exchange.sends, &exchange.receives)
    }
}
