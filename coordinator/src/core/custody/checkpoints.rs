//! What workers have said of their checkpoint directories, and which of them have been asked to write there.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use reknit_protocol::{Bookmark, Disk, Incarnation, Position, SaveOrder, ToWorker, Trouble, WrittenPart};

use crate::core::actions::Actions;
use crate::core::roster::Roster;
use crate::core::time::Time;

/// How far the checkpoint has come that the last holders write before they go.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum FinalSave {
    Written,
    /// No holder can write one, or there is nothing to save.
    Impossible,
    /// These members have been asked to write a part each, and then ask for the plan again.
    Asked(Vec<Incarnation>),
}

#[derive(Debug, Default)]
pub struct Checkpoints {
    /// The workers that have a directory, each with whether that had checkpoints when it started.
    directories: BTreeMap<Incarnation, bool>,
    /// The newest checkpoint that each worker has told of.
    newest: BTreeMap<Incarnation, Bookmark>,
    troubles: BTreeMap<Incarnation, Trouble>,
    /// What each has said with its last yes vote.
    disks: BTreeMap<Incarnation, Disk>,
    final_save: Tries,
}

/// The tries at a checkpoint at this gate.
#[derive(Debug, Default)]
struct Tries {
    /// The writers of the latest.
    asked: Vec<Incarnation>,
    /// What those have said of it.
    parts: BTreeMap<Incarnation, WrittenPart>,
    failed: BTreeSet<Incarnation>,
    has_succeeded: bool,
}

impl Tries {
    /// Ends the latest try, and leaves out from now on those that have spoilt it. True if any writer `has_saved`.
    fn end(&mut self, has_saved: impl Fn(&Incarnation) -> bool, roster: &Roster) -> bool {
        let (asked, parts) = (std::mem::take(&mut self.asked), std::mem::take(&mut self.parts));
        // Only the workers of one rank have the same state.
        let state = |id: &Incarnation| {
            let rank = roster.get(*id).map(|worker| worker.profile().replica_rank());
            Some((rank.unwrap_or(0), parts.get(id)?.digest)).filter(|_| rank.is_some() || roster.replica_size() == 1)
        };
        let digests = Vec::from_iter(asked.iter().filter_map(state));
        let truths = reknit_protocol::majorities(&digests);
        let is_odd = |id: &Incarnation| state(id).is_some_and(|(rank, own)| truths[&rank] != own);
        let differ = asked.iter().any(is_odd);
        // Where states differ, it is the last writer that fails, and through no fault of its own.
        let is_at_fault = |id: &&Incarnation| if differ { is_odd(id) } else { !has_saved(id) };
        let mut spoilers = Vec::from_iter(asked.iter().filter(is_at_fault));
        if spoilers.is_empty() && digests.len() == asked.len() && !parts.values().any(|part| part.is_last) {
            // The writers do not see each other's parts.
            spoilers.extend(asked.last());
        }
        self.has_succeeded |= spoilers.is_empty() && !asked.is_empty();
        self.failed.extend(spoilers);
        asked.iter().any(has_saved)
    }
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
        self.disks.remove(&id);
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

    pub fn set_disk(&mut self, id: Incarnation, disk: Option<Disk>) {
        set(&mut self.disks, id, disk);
    }

    pub fn is_behind(&self, id: Incarnation) -> bool {
        self.disks.get(&id).is_some_and(|disk| disk.is_behind)
    }

    pub fn has_failed_lately(&self, id: Incarnation) -> bool {
        self.disks.get(&id).is_some_and(|disk| disk.has_failed_lately)
    }

    pub fn note_part(&mut self, id: Incarnation, part: WrittenPart) {
        if self.final_save.asked.contains(&id) {
            self.final_save.parts.insert(id, part);
        }
    }

    fn hangs(&self, id: Incarnation) -> bool {
        matches!(self.troubles.get(&id), Some(Trouble::Hung(_)))
    }

    /// Those of `holders` that write a checkpoint together: the first whose directory answers, and all that share it.
    pub fn writers(&self, holders: impl Iterator<Item = Incarnation>, roster: &Roster) -> Vec<Incarnation> {
        let mut writers: Vec<_> = holders.filter(|&id| self.has_directory(id)).collect();
        let answers = |&id: &Incarnation| !roster.replica_of(id).any(|other| self.hangs(other));
        if writers.iter().any(answers) {
            writers.retain(answers);
        }
        let identity = |id: &Incarnation| self.disks.get(id)?.identity;
        let first = writers.iter().find_map(identity);
        writers.retain(|id| identity(id).is_none_or(|own| Some(own) == first));
        writers
    }

    /// Has `holders` write the checkpoint of `position`, or says how that has ended.
    pub fn ask(
        &mut self,
        holders: &[Incarnation],
        position: Option<Position>,
        roster: &Roster,
        actions: &mut Actions,
        now: Time,
    ) -> FinalSave {
        let save = position.map_or(FinalSave::Impossible, |position| self.next_final_save(holders, position, roster));
        if let FinalSave::Asked(writers) = &save {
            let order = SaveOrder { writers: Arc::new(writers.clone()), number: now.as_nanos() as u64 };
            writers.iter().for_each(|&id| roster.tell(id, ToWorker::Save(order.clone()), actions));
        }
        save
    }

    /// Picks the `holders` that write the checkpoint of `position`, unless those that were asked last have done so.
    fn next_final_save(&mut self, holders: &[Incarnation], position: Position, roster: &Roster) -> FinalSave {
        let present: BTreeSet<_> = holders.iter().collect();
        let has_saved =
            |id: &Incarnation| present.contains(id) && self.newest.get(id).is_some_and(|one| one.position == position);
        let has_any_saved = self.final_save.end(has_saved, roster);
        if self.final_save.has_succeeded {
            return FinalSave::Written;
        }
        let failed = &self.final_save.failed;
        // A directory that hangs on two members, and has answered none, hangs on all.
        let hangs = !has_any_saved && failed.iter().filter(|&&id| self.hangs(id)).count() >= 2;
        let is_able = |&id: &Incarnation| !hangs && !roster.replica_of(id).any(|other| failed.contains(&other));
        let writers = self.writers(holders.iter().copied().filter(is_able), roster);
        self.final_save.asked = writers.clone();
        if writers.is_empty() { FinalSave::Impossible } else { FinalSave::Asked(writers) }
    }

    pub fn begin_attempt(&mut self) {
        self.final_save = Tries::default();
    }

    /// The workers that it has data about.
    pub fn known(&self) -> impl Iterator<Item = Incarnation> {
        self.directories.keys().chain(self.newest.keys()).chain(self.troubles.keys()).chain(self.disks.keys()).copied()
    }
}
