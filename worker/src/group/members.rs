//! The rule that says who is in a group.

use std::collections::{BTreeMap, BTreeSet};

use reknit_protocol::Labels;
use serde::Serialize;

use crate::config::Config;

/// Which of the job's members are in a group. They keep the order that they have in the job.
#[derive(Clone, Debug, PartialEq, Eq, Serialize)]
#[non_exhaustive]
pub enum Members {
    All,
    /// Those with one of these names.
    Named(BTreeSet<String>),
    /// Those with all of these labels.
    Labelled(BTreeMap<String, String>),
    /// Those with one of these ranks in their replicas.
    #[doc(hidden)]
    AtRanks(BTreeSet<usize>),
}

impl Members {
    pub fn named(names: impl IntoIterator<Item = impl Into<String>>) -> Members {
        Members::Named(names.into_iter().map(Into::into).collect())
    }

    pub fn labelled(labels: impl IntoIterator<Item = (impl Into<String>, impl Into<String>)>) -> Members {
        Members::Labelled(labels.into_iter().map(|(key, value)| (key.into(), value.into())).collect())
    }

    /// This worker and its counterparts: the workers of its rank in the other replicas, or all if there are no replicas.
    pub(crate) fn counterparts(config: &Config) -> Members {
        if config.replica_size() > 1 { Members::AtRanks([config.replica_rank()].into()) } else { Members::All }
    }

    pub(super) fn includes(&self, name: &str, labels: &Labels, replica_rank: usize) -> bool {
        match self {
            Members::AtRanks(ranks) => ranks.contains(&replica_rank),
            Members::All => true,
            Members::Named(names) => names.contains(name),
            Members::Labelled(wanted) => wanted.iter().all(|(key, value)| labels.get(key) == Some(value)),
        }
    }
}
