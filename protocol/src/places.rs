//! Where in its program a job is. Counting loops is not enough, because a joiner may take other branches than the job did.

use std::collections::BTreeMap;
use std::fmt;
use std::sync::Arc;

use minicbor::{Decode, Encode};
use serde::{Deserialize, Serialize};

use crate::{Position, wire};

/// A call in a program, and which time the program has come to it.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize, Encode, Decode)]
pub struct Place {
    #[n(0)]
    pub site: String,
    /// From 1.
    #[n(1)]
    pub visit: u64,
}

impl fmt::Display for Place {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.visit {
            ..=1 => write!(f, "`{}`", self.site),
            visit => write!(f, "`{}` (visit {visit})", self.site),
        }
    }
}

/// A top-level loop or map that a program has opened.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize, Encode, Decode)]
pub struct Stop {
    #[n(0)]
    pub place: Place,
    #[n(1)]
    pub is_map: bool,
}

/// All the loops that one call has opened.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize, Encode, Decode)]
pub struct Tally {
    #[n(0)]
    pub loops: u64,
    /// How many steps they were given together.
    #[n(1)]
    pub steps: u64,
    /// Whether the program has left one of them before its end.
    #[n(2)]
    pub left_early: bool,
    /// Whether every run of the program comes to that call.
    #[n(3)]
    pub is_unconditional: bool,
}

/// A program's present loop, and how it has come there. Checkpoints store this as JSON.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize, Encode, Decode)]
#[serde(default)]
pub struct Trail {
    #[n(0)]
    pub stop: Stop,
    /// Names the round of the program's own `for` statements that the loop is in; empty if it is in none.
    #[n(1)]
    pub round: String,
    /// Whether it is a map in a branch after another map, whose result has probably chosen that branch.
    #[n(2)]
    pub is_detour: bool,
    #[n(3)]
    pub is_named: bool,
    #[n(4)]
    pub is_in_branch: bool,
    /// Whether the job's members have been seen to call a loop from different places.
    #[n(5)]
    pub paths_differ: bool,
    /// The latest loops before it, the oldest first.
    #[n(6)]
    pub before: Vec<Stop>,
    /// The loops before it, by call path.
    #[n(7)]
    pub tallies: BTreeMap<String, Tally>,
    /// The call of `save` after this loop that the state is from, if it is from one.
    #[n(8)]
    pub saved_at: Option<Place>,
}

/// A checkpoint that a worker has. Those of the first release have no trail.
#[derive(Clone, Debug, PartialEq, Eq, Encode, Decode)]
pub struct Bookmark {
    #[n(0)]
    pub position: Position,
    #[cbor(n(1), with = "wire::optional_arc")]
    pub trail: Option<Arc<Trail>>,
}
