//! A micro-batch that kills whoever takes it.
//!
//! After a death, the step's further attempts are watched: members say which micro-batch they are working on.

use std::collections::BTreeMap;

use reknit_protocol::Share;

use super::list;

/// What a member has to do in an attempt, until it has voted yes.
#[derive(Clone, Copy, Debug)]
pub(super) enum Task {
    Unwatched(Share),
    /// The micro-batch that it is in, and how many the step has.
    Watched(Option<(u64, u64)>),
}

/// The deaths in one step.
#[derive(Debug, Default)]
pub(super) struct Casualties {
    unwatched: Vec<(String, Share)>,
    by_batch: BTreeMap<u64, Vec<String>>,
}

impl Casualties {
    pub fn any(&self) -> bool {
        !self.unwatched.is_empty()
    }

    pub fn add(&mut self, name: &str, task: Task) {
        match task {
            Task::Unwatched(share) => self.unwatched.push((name.into(), share)),
            Task::Watched(None) => {}
            Task::Watched(Some((batch, count))) => {
                let first = self.unwatched.iter().find(|(_, share)| share.of(count).contains(&batch));
                let first = || first.map(|(name, _)| name.clone()).into_iter().collect();
                self.by_batch.entry(batch).or_insert_with(first).push(name.into());
            }
        }
    }

    /// The micro-batch that must not be tried again with this many holders left, and its victims.
    pub fn poison(&self, holders: usize) -> Option<(u64, String)> {
        let enough = if holders == 1 { 2 } else { 3 };
        self.by_batch
            .iter()
            .find(|(_, victims)| victims.len() >= enough)
            .map(|(&batch, victims)| (batch, list(victims)))
    }
}
