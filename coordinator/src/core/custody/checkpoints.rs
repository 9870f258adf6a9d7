//! What workers have said of their checkpoint directories, and which of them have been asked to write there.

use std::collections::{BTreeMap, BTreeSet};

use reknit_protocol::{Bookmark, Incarnation, Position, Trouble};

/// How far the checkpoint has come that the last holders write before they go.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum FinalSave {
    Written,
    /// No holder can write one, or there is nothing to save.
    Impossible,
    /// This member has been asked to write it, and then asks for the plan again.
    Asked(Incarnation),
}

#[derive(Debug, Default)]
pub struct Checkpoints {
    /// The workers that have a directory, each with whether that had checkpoints when it started.
    directories: BTreeMap<Incarnation, bool>,
    /// The newest checkpoint that each worker has told of.
    newest: BTreeMap<Incarnation, Bookmark>,
    troubles: BTreeMap<Incarnation, Trouble>,
    /// The members that have been asked for a checkpoint at this gate.
    asked: BTreeSet<Incarnation>,
}

fn set<T>(map: &mut BTreeMap<Incarnation, T>, id: Incarnation, value: Option<T>) -> Option<T> {
    match value {
        Some(value) => map.insert(id, value),
        None => map.remove(&id),
    }
}

impl Checkpoints {
    /// `directory` is `None` without one, and otherwise whether it had checkpoints when the worker started.
    pub fn connect(&mut self, id: Incarnation, directory: Option<bool>) {
        set(&mut self.directories, id, directory);
    }

    pub fn forget(&mut self, id: Incarnation) {
        self.directories.remove(&id);
        self.newest.remove(&id);
        self.troubles.remove(&id);
        self.asked.remove(&id);
    }

    pub fn has_directory(&self, id: Incarnation) -> bool {
        self.directories.contains_key(&id)
    }

    pub fn any_has_directory(&self) -> bool {
        !self.directories.is_empty()
    }

    pub fn any_started_with_checkpoint(&self) -> bool {
        self.directories.values().any(|&had_checkpoint| had_checkpoint)
    }

    pub fn set_newest(&mut self, id: Incarnation, bookmark: Option<Bookmark>) {
        set(&mut self.newest, id, bookmark);
    }

    /// The newest checkpoint that any of `workers` has, and the first of them that has it.
    pub fn best(&self, workers: impl Iterator<Item = Incarnation>) -> Option<(&Bookmark, Incarnation)> {
        let offers = workers.filter_map(|id| Some((self.newest.get(&id)?, id)));
        offers.reduce(|best, offer| if offer.0.position > best.0.position { offer } else { best })
    }

    pub fn trouble(&self, id: Incarnation) -> Option<&Trouble> {
        self.troubles.get(&id)
    }

    /// Returns the trouble if it is another than before.
    pub fn set_trouble(&mut self, id: Incarnation, trouble: Option<Trouble>) -> Option<Trouble> {
        let before = set(&mut self.troubles, id, trouble.clone());
        trouble.filter(|trouble| before.as_ref() != Some(trouble))
    }

    /// Picks the next of `holders` to write the checkpoint of `position`, unless one that was asked has done so.
    pub fn next_final_save(&mut self, holders: &[Incarnation], position: Position) -> FinalSave {
        let asked = || holders.iter().filter(|id| self.asked.contains(id));
        if asked().any(|id| self.newest.get(id).is_some_and(|saved| saved.position == position)) {
            return FinalSave::Written;
        }
        // A directory that hangs on two members hangs on all.
        let hung = asked().filter(|id| matches!(self.troubles.get(id), Some(Trouble::Hung(_)))).count();
        let next = holders.iter().find(|&&id| self.has_directory(id) && !self.asked.contains(&id) && hung < 2);
        self.asked.extend(next);
        next.map_or(FinalSave::Impossible, |&id| FinalSave::Asked(id))
    }

    pub fn begin_attempt(&mut self) {
        self.asked.clear();
    }

    /// The workers that it has data about.
    pub fn known(&self) -> impl Iterator<Item = Incarnation> {
        self.directories.keys().chain(self.newest.keys()).chain(self.troubles.keys()).chain(&self.asked).copied()
    }
}
