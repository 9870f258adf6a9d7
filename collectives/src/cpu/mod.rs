//! The CPU backend: links over shared memory or TCP, and the algorithms that run on them.

mod handshake;
mod kernels;
mod link;
mod mesh;
mod moves;
mod notes;
mod reduce;
mod transport;
mod wire;

pub(crate) use kernels::fold;
pub use mesh::{Mesh, Transport};
pub(crate) use moves::Cursor;
pub(crate) use notes::{Notes, gather_notes};
pub(crate) use transport::prefer_huge_pages;
pub(crate) use wire::Wire;

use crate::{Backend, Buffer, BufferMut, Call, Completion, Device, Exchange, Reduction, Result};

pub(crate) struct Cpu;

fn on_host<'a>(buffers: &[Buffer<'a>]) -> Result<Vec<&'a [u8]>> {
    buffers.iter().map(|buffer| buffer.host()).collect()
}

impl Backend for Cpu {
    fn device(&self) -> Device {
        Device::Cpu
    }

    fn all_reduce<'a>(
        &self,
        call: &mut Call<'_>,
        terms: Option<&[Buffer<'a>]>,
        output: BufferMut<'a>,
        reduction: Reduction<'_>,
    ) -> Result<Completion<'a>> {
        let terms = terms.map(on_host).transpose()?;
        reduce::all_reduce(&mut call.wire, terms.as_deref(), output.host()?, reduction).map(|()| Completion::Done)
    }

    fn reduce_scatter<'a>(
        &self,
        call: &mut Call<'_>,
        chunks: &[Buffer<'a>],
        output: BufferMut<'a>,
        reduction: Reduction<'_>,
    ) -> Result<Completion<'a>> {
        reduce::reduce_scatter(&mut call.wire, &on_host(chunks)?, output.host()?, reduction).map(|()| Completion::Done)
    }

    fn broadcast<'a>(&self, call: &mut Call<'_>, buffer: BufferMut<'a>, root: usize) -> Result<Completion<'a>> {
        moves::broadcast(&mut call.wire, buffer.host()?, root).map(|()| Completion::Done)
    }

    fn exchange<'a>(&self, call: &mut Call<'_>, exchange: Exchange<'a>) -> Result<Completion<'a>> {
        let inputs = on_host(&exchange.inputs)?;
        let mut outputs = exchange.outputs.into_iter().map(BufferMut::host).collect::<Result<Vec<_>>>()?;
        moves::exchange(&mut call.wire, &inputs, &mut outputs, &exchange.sends, &exchange.receives)?;
        Ok(Completion::Done)
    }
}
