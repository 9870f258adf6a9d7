//! The rule that says who is in a group.

use std::collections::{BTreeMap, BTreeSet};

use reknit_protocol::Labels;
use serde::Serialize;

/// Which of the job's members are in a group. They keep the order that they have in the job.
#[derive(Clone, Debug, PartialEq, Eq, Serialize)]
#[non_exhaustive]
pub enum Members {
    All,
    /// Those with one of these names.
    Named(BTreeSet<String>),
    /// Those with all of these labels.
    Labelled(BTreeMap<String, String>),
}

impl Members {
    pub fn named(names: impl IntoIterator<Item = impl Into<String>>) -> Members {
        Members::Named(names.into_iter().map(Into::into).collect())
    }

    pub fn labelled(labels: impl IntoIterator<Item = (impl Into<String>, impl Into<String>)>) -> Members {
        Members::Labelled(labels.into_iter().map(|(key, value)| (key.into(), value.into())).collect())
    }

    pub(super) fn includes(&self, name: &str, labels: &Labels) -> bool {
        match self {
            Members::All => true,
            Members::Named(names) => names.contains(name),
            Members::Labelled(wanted) => wanted.iter().all(|(key, value)| labels.get(key) == Some(value)),
        }
    }
}
