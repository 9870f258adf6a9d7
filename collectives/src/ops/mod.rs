//! The operations of a [`Call`]. Each settles first, and then finishes from the headers or on the backend.

mod broadcast;
mod reduce;

use serde::Serialize;
use serde::de::DeserializeOwned;

use crate::{Call, Exchange, Result};

impl Call<'_> {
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
    pub fn exchange(&mut self, exchange: Exchange<'_>) -> Result<()> {
        self.backend.exchange(self, exchange)?.wait(self)
    }

    /// How a root is named in a signature: by worker, so that members who mean different workers find out.
    fn name_of(&self, rank: usize) -> Result<&str, String> {
        let members = self.team().members();
        let member = members.get(rank).ok_or_else(|| format!("there is no rank {rank} among {}", members.len()))?;
        Ok(member.name())
    }
}
