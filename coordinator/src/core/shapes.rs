//! The shape table. It is only a cache, so nothing of it is stored: workers declare again to each new leader.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use reknit_protocol::{Descriptor, Incarnation, MAX_DECLARATIONS, ShapeKey, ShapeRow, check_name};

use super::actions::Actions;
use super::listing::list;
use super::roster::Roster;

#[derive(Debug, Default)]
pub struct Shapes {
    declared: BTreeMap<Incarnation, BTreeMap<ShapeKey, Descriptor>>,
    /// Each worker's keys that the members have not been told of since they changed.
    changed: BTreeMap<Incarnation, BTreeSet<ShapeKey>>,
    /// The members that have not been sent the whole table.
    new_members: BTreeSet<Incarnation>,
}

/// The rows that go out with one round of plans.
pub struct Rows {
    changes: Arc<Vec<ShapeRow>>,
    /// The whole table, and the members that need it.
    whole: Arc<Vec<ShapeRow>>,
    new_members: BTreeSet<Incarnation>,
}

impl Rows {
    pub fn for_member(&self, id: Incarnation) -> Arc<Vec<ShapeRow>> {
        if self.new_members.contains(&id) { self.whole.clone() } else { self.changes.clone() }
    }
}

impl Shapes {
    /// Takes a worker's declarations. False if one is over the limits.
    pub fn declare(&mut self, id: Incarnation, declarations: Vec<(ShapeKey, Descriptor)>) -> bool {
        let (declared, changed) = (self.declared.entry(id).or_default(), self.changed.entry(id).or_default());
        for (key, descriptor) in declarations {
            let sound = check_name("", &key.group).and(check_name("", &key.name)).and(descriptor.checked_bytes());
            if sound.is_err() || declared.len() >= MAX_DECLARATIONS && !declared.contains_key(&key) {
                return false;
            }
            changed.insert(key.clone());
            declared.insert(key, descriptor);
        }
        true
    }

    pub fn of(&self, id: Incarnation) -> impl Iterator<Item = (&ShapeKey, &Descriptor)> {
        self.declared.get(&id).into_iter().flatten()
    }

    /// A new member needs all rows, and the others need its own.
    pub fn add_member(&mut self, id: Incarnation) {
        self.changed.extend(self.declared.get(&id).map(|declared| (id, declared.keys().cloned().collect())));
        self.new_members.insert(id);
    }

    pub fn forget(&mut self, id: Incarnation) {
        self.declared.remove(&id);
        self.changed.remove(&id);
        self.new_members.remove(&id);
    }

    /// Takes the changes to the rows of `members`, and checks them against each other.
    pub fn take_rows(&mut self, members: &[Incarnation], roster: &Roster, actions: &mut Actions) -> Rows {
        let mut changes = Vec::new();
        for &worker in members {
            for key in self.changed.remove(&worker).unwrap_or_default() {
                changes.push(ShapeRow { descriptor: self.declared[&worker][&key].clone(), key, worker });
            }
        }
        for key in changes.iter().map(|row| &row.key).collect::<BTreeSet<_>>() {
            self.warn_of_mixed_dtypes(key, members, roster, actions);
        }
        let new_members = std::mem::take(&mut self.new_members);
        let mut whole = Vec::new();
        for &worker in if new_members.is_empty() { &[] } else { members } {
            let rows = self.of(worker).map(|(key, descriptor)| (key.clone(), descriptor.clone()));
            whole.extend(rows.map(|(key, descriptor)| ShapeRow { key, worker, descriptor }));
        }
        Rows { whole: Arc::new(whole), changes: Arc::new(changes), new_members }
    }

    /// No gather can satisfy such declarations. They are pushed all the same, so that it fails on every member.
    fn warn_of_mixed_dtypes(&self, key: &ShapeKey, members: &[Incarnation], roster: &Roster, actions: &mut Actions) {
        let mut by_dtype: BTreeMap<_, Vec<_>> = BTreeMap::new();
        for &id in members {
            if let Some(descriptor) = self.declared.get(&id).and_then(|declared| declared.get(key)) {
                by_dtype.entry(descriptor.dtype).or_default().push(id);
            }
        }
        if by_dtype.len() > 1 {
            let describe =
                |(dtype, ids): (_, Vec<_>)| format!("{dtype} on {}", list(ids.iter().map(|&id| roster.name(id))));
            let kinds = by_dtype.into_iter().map(describe).collect::<Vec<_>>().join(", and as ");
            actions.warn(format!("{:?} of group {:?} is declared as {kinds}", key.name, key.group));
        }
    }
}
