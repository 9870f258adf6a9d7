//! Where in its program a job is. A loop's number cannot say that to a worker that has taken other branches.

use std::collections::BTreeMap;
use std::fmt;
use std::sync::Arc;

use serde::{Deserialize, Serialize};

use crate::Position;

/// A call in a program, and which time the program has come to it.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Place {
    pub site: String,
    /// From 1.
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
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Stop {
    pub place: Place,
    pub is_map: bool,
}

/// All the loops that one call has opened.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Tally {
    pub loops: u64,
    /// How many steps they were given together.
    pub steps: u64,
    /// Whether the program has left one of them before its end.
    pub left_early: bool,
    /// Whether every run of the program comes to that call.
    pub is_unconditional: bool,
}

/// A program's present loop, and how it has come there. Checkpoints store this as JSON.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default)]
pub struct Trail {
    pub stop: Stop,
    /// Names the round of the program's own `for` statements that the loop is in; empty if it is in none.
    pub round: String,
    /// Whether it is a map in a branch after another map, whose result has probably chosen that branch.
    pub is_detour: bool,
    pub is_named: bool,
    pub is_in_branch: bool,
    /// Whether the job's members have been seen to call a loop from different places.
    pub paths_differ: bool,
    /// The latest loops before it, the oldest first.
    pub before: Vec<Stop>,
    /// The loops before it, by call path.
    pub tallies: BTreeMap<String, Tally>,
    /// The call of `save` after this loop that the state is from, if it is from one.
    pub saved_at: Option<Place>,
}

/// A checkpoint that a worker has. Those of the first release have no trail.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Bookmark {
    pub position: Position,
    pub trail: Option<Arc<Trail>>,
}
