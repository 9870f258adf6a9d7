//! Names for collectives, and what is said about those that are stuck or in doubt.

use std::collections::{BTreeMap, BTreeSet};

use serde::{Deserialize, Serialize};

use crate::{Attempt, Incarnation, Lane, Term};

/// The stretch of a job that a call belongs to. A worker's scopes only grow.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct Scope {
    pub attempt: Attempt,
    /// Between the attempt's end and the start of the next: outside any step.
    pub after: bool,
}

/// One collective.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct CallId {
    pub scope: Scope,
    pub lane: Lane,
    /// Counts the lane's calls in the scope, from 0.
    pub sequence: u64,
}

/// Tells apart the tries at one call. Later tries are greater.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct Retry {
    pub term: Term,
    pub number: u32,
}

/// What a member has of a call that is in doubt.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Holding {
    /// It has already handed the result to its program.
    Returned,
    Result,
    /// This try came to nothing; because the link to a peer failed, if one is named.
    Nothing {
        retry: Retry,
        failed_link: Option<(Incarnation, String)>,
    },
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Ruling {
    /// Every member still in the view holds the result.
    Commit,
    Retry {
        retry: Retry,
        members: BTreeSet<Incarnation>,
    },
}

/// What a program can wait for.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub enum Awaited {
    Call(CallId),
    /// The verdict or the plan that ends this scope.
    End(Scope),
}

/// A wait that has lasted, with what is needed to tell whether it can ever end.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Blocked {
    /// The wait in words, such as `all_reduce #12 of group "world"`.
    pub what: String,
    pub awaited: Awaited,
    /// Who must come for it to end; `None` for every member.
    pub members: Option<BTreeSet<Incarnation>>,
    /// How many calls the program has made on each lane, in each scope from `since` on. It makes no more while it
    /// waits. `None` if that cannot be promised, because it makes calls from several threads.
    pub entered: Option<BTreeMap<(Scope, Lane), u64>>,
    pub since: Scope,
}

impl Blocked {
    pub fn needs(&self, worker: Incarnation) -> bool {
        self.members.as_ref().is_none_or(|members| members.contains(&worker))
    }

    /// Whether this worker is certain not to take part in `other` before its own wait ends.
    pub fn holds_up(&self, other: Awaited) -> bool {
        match (&self.entered, other, self.awaited) {
            (None, ..) => false,
            (Some(entered), Awaited::Call(CallId { scope, lane, sequence }), _) => {
                scope >= self.since && entered.get(&(scope, lane)).is_none_or(|&count| count <= sequence)
            }
            (_, Awaited::End(end), Awaited::Call(own)) => own.scope <= end,
            (_, Awaited::End(_), Awaited::End(_)) => false,
        }
    }
}
