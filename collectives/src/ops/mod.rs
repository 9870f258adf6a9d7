//! The operations of a [`Call`]. Each settles first, and then finishes from the headers or on the backend.

mod broadcast;
mod delivery;
mod encoded;
mod gather;
mod operation;
mod planned;
mod reduce;
mod route;
mod scatter_reduce;

pub use gather::{Gathering, Shapes};
pub use operation::Operation;
pub use planned::{BegunSum, Planned};
pub use route::Route;
use serde::Serialize;
use serde::de::DeserializeOwned;

use crate::{BufferMut, Call, Error, Exchange, Result, Tensor, TensorMut};

impl<'a> Call<'a> {
    /// Returns once every member has called it.
    pub fn barrier(&mut self) -> Result<()> {
        self.settle("barrier()", Ok(()), &[]).map(drop)
    }

    /// Gathers one small value from every member, in rank order. `signature` says what for, and must be equal on all
    /// of them. An error in place of the value fails the call everywhere.
    pub fn share<T: Serialize + DeserializeOwned>(
        &mut self,
        signature: &str,
        own: Result<T, String>,
    ) -> Result<Vec<T>> {
        Ok(self.settle(signature, own, &[])?.details)
    }

    /// Moves raw bytes between the members, who must have agreed on the sizes earlier in this call.
    pub fn exchange(&mut self, exchange: Exchange<'_>, on_gpu: bool) -> Result<()> {
        self.backend(on_gpu)?.exchange(self, exchange)
    }

    /// Lets `fill` write `out`, or without one a new tensor like `x`, which is returned.
    fn write_or_new(
        &mut self,
        out: Option<&mut TensorMut<'_>>,
        x: &Tensor<'_>,
        fill: impl FnOnce(&mut Self, BufferMut<'_>) -> Result<()>,
    ) -> Result<Option<Tensor<'static>>> {
        if let Some(out) = out {
            return out.write(false, |out| fill(self, out)).map(|()| None);
        }
        let mut block = self.allocate(x.byte_len(), x.is_on_gpu())?;
        fill(self, block.buffer())?;
        block.into_tensor(x.descriptor().clone()).map(Some)
    }

    /// Whether `bytes` of tensors like `x` travel in a header.
    fn goes_inline(&self, x: &Tensor<'_>, bytes: usize) -> bool {
        !x.is_on_gpu() && self.fits_inline(bytes)
    }

    /// Takes this member's part in a call that its arguments rule out, so that every member learns why.
    pub fn refuse(&mut self, called: &str, problem: &str) -> Error {
        let signature = format!("{called} with unusable arguments ({problem})");
        self.share(&signature, Ok(())).err().unwrap_or_else(|| self.mismatch(|_| format!("called {signature}")))
    }

    /// How a root is named in a signature: by worker, so that members who mean different workers find out.
    fn root_name(&mut self, verb: &str, rank: usize) -> Result<&'a str> {
        let members = self.team().members();
        let member = members.get(rank).map(|member| member.name());
        member.ok_or_else(|| self.refuse(verb, &format!("there is no rank {rank} among {}", members.len())))
    }
}
