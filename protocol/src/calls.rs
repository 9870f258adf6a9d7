//! Names for collectives, and what is said about those that are stuck or unresolved.

use std::collections::{BTreeMap, BTreeSet};

use minicbor::{Decode, Encode};
use serde::{Deserialize, Serialize};

use crate::{Attempt, Incarnation, Lane, Term};

/// The part of a job that a call belongs to: an attempt, or the time after it. A worker meets scopes in rising order.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize, Encode, Decode)]
pub struct Scope {
    #[n(0)]
    pub attempt: Attempt,
    /// Between the attempt's end and the start of the next: outside any step.
    #[n(1)]
    pub after: bool,
}

/// One collective.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize, Encode, Decode)]
pub struct CallId {
    #[n(0)]
    pub scope: Scope,
    #[n(1)]
    pub lane: Lane,
    /// Counts the lane's calls in the scope, from 0.
    #[n(2)]
    pub sequence: u64,
}

/// Tells apart the tries at one call. Later tries are greater.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize, Encode, Decode)]
pub struct Retry {
    #[n(0)]
    pub term: Term,
    #[n(1)]
    pub number: u32,
}

/// What a member has of an unresolved call.
#[derive(Clone, Debug, PartialEq, Eq, Encode, Decode)]
pub enum Holding {
    /// It has already handed the result to its program.
    #[n(0)]
    Returned,
    /// It has the result, and has not handed it to its program yet.
    #[n(1)]
    Result,
    /// This try gave it no result. `failed_link` has the peer and the error, if a link was the cause.
    #[n(2)]
    Nothing {
        #[n(0)]
        retry: Retry,
        #[n(1)]
        failed_link: Option<(Incarnation, String)>,
    },
}

#[derive(Clone, Debug, PartialEq, Eq, Encode, Decode)]
pub enum Ruling {
    /// Every member still in the view holds the result.
    #[n(0)]
    Commit,
    #[n(1)]
    Retry {
        #[n(0)]
        retry: Retry,
        #[n(1)]
        members: BTreeSet<Incarnation>,
    },
}

/// What a program can wait for.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Encode, Decode)]
pub enum Awaited {
    #[n(0)]
    Call(#[n(0)] CallId),
    /// The verdict or the plan that ends this scope.
    #[n(1)]
    End(#[n(0)] Scope),
}

/// A long wait, with what is needed to tell whether it can ever end.
#[derive(Clone, Debug, PartialEq, Eq, Encode, Decode)]
pub struct Blocked {
    /// The wait in words, such as `all_reduce #12 of group "world"`.
    #[n(0)]
    pub what: String,
    #[n(1)]
    pub awaited: Awaited,
    /// Who must come for it to end; `None` for every member.
    #[n(2)]
    pub members: Option<BTreeSet<Incarnation>>,
    /// How many calls the program has made on each lane, in each scope from `since` on. It makes no more while it
    /// waits. `None` if that cannot be promised, because it makes calls from several threads.
    #[n(3)]
    pub entered: Option<BTreeMap<(Scope, Lane), u64>>,
    #[n(4)]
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
