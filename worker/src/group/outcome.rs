//! What a collective gives its caller.

use std::ops::Deref;
use std::sync::Arc;

use reknit_collectives::Team;
use reknit_protocol::Member;

use crate::error::Result;

/// What a collective returns: `None` on a non-member.
pub type Reply<T> = Result<Option<Outcome<T>>>;

/// The result of a collective, and who contributed to it. Both are the same on every member.
#[derive(Clone, Debug)]
pub struct Outcome<T> {
    pub value: T,
    team: Arc<Team>,
}

impl<T> Outcome<T> {
    pub(super) fn new(value: T, team: Arc<Team>) -> Outcome<T> {
        Outcome { value, team }
    }

    /// The contributors' names, in rank order.
    pub fn members(&self) -> Vec<&str> {
        self.team.members().iter().map(Member::name).collect()
    }

    pub(super) fn try_map<U, E>(self, convert: impl FnOnce(T) -> Result<U, E>) -> Result<Outcome<U>, E> {
        Ok(Outcome { value: convert(self.value)?, team: self.team })
    }
}

impl<T> Deref for Outcome<T> {
    type Target = T;

    fn deref(&self) -> &T {
        &self.value
    }
}
