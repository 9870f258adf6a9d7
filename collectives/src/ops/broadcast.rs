//! Broadcast.

use reknit_protocol::Descriptor;

use crate::settle::Settled;
use crate::{BufferMut, Call, Result, Tensor, TensorMut};

impl Call<'_> {
    /// The `x` of rank `source`. The others may pass nothing; what they do pass must have the same dtype and shape.
    pub fn broadcast(&mut self, x: Option<&Tensor<'_>>, source: usize) -> Result<Tensor<'static>> {
        let (settled, descriptor) = self.settle_broadcast(x, source)?;
        let own = x.filter(|_| source == self.team().rank());
        Tensor::filled(descriptor, |out| {
            own.inspect(|own| own.pack(out));
            self.spread(&settled, source, out)
        })
    }

    /// Overwrites every other member's `x` with that of rank `source`.
    pub fn broadcast_in_place(&mut self, x: &mut TensorMut<'_>, source: usize) -> Result<()> {
        let (settled, _) = self.settle_broadcast(Some(&x.as_tensor()), source)?;
        x.write(source == self.team().rank(), |buffer| self.spread(&settled, source, buffer))
    }

    fn settle_broadcast(
        &mut self,
        x: Option<&Tensor<'_>>,
        source: usize,
    ) -> Result<(Settled<Option<Descriptor>>, Descriptor)> {
        let inline = x.filter(|x| source == self.team().rank() && self.fits_inline(x.byte_len()));
        let inline = inline.map(Tensor::contiguous).transpose()?;
        let name = self.name_of(source);
        let signature = format!("broadcast(from {})", name.as_deref().unwrap_or("nobody"));
        let detail = name.map(|_| x.map(|x| x.descriptor().clone()));
        let settled = self.settle(&signature, detail, &[inline.as_ref().map_or(&[], Tensor::packed)])?;
        let details = &settled.details;
        match details[source].clone().filter(|sent| details.iter().flatten().all(|given| given == sent)) {
            Some(descriptor) => Ok((settled, descriptor)),
            None => Err(self.mismatch(|rank| match &details[rank] {
                Some(given) => format!("called {signature} with {given}"),
                None => format!("called {signature} with no tensor"),
            })),
        }
    }

    fn spread<D>(&mut self, settled: &Settled<D>, source: usize, buffer: &mut [u8]) -> Result<()> {
        if self.fits_inline(buffer.len()) {
            buffer.copy_from_slice(self.payload(settled, source, buffer.len())?);
            return Ok(());
        }
        self.backend.broadcast(self, BufferMut::Host(buffer), source)?.wait(self)
    }
}
