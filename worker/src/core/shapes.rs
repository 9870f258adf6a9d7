//! This worker's declarations, and its copy of the shape table.

use std::collections::{BTreeMap, BTreeSet};

use reknit_protocol::{Descriptor, Incarnation, MAX_DECLARATIONS, Member, ShapeKey, ShapeRow, ToCoordinator, View};

#[derive(Debug, Default)]
pub struct Shapes {
    declared: BTreeMap<ShapeKey, Descriptor>,
    /// The declarations that the leader has not been told of. They go with the next vote or request for a plan.
    unsent: BTreeSet<ShapeKey>,
    table: BTreeMap<ShapeKey, BTreeMap<Incarnation, Descriptor>>,
}

impl Shapes {
    pub fn check_invariants(&self) {
        assert!(self.declared.len() <= MAX_DECLARATIONS, "there are too many declarations");
        assert!(self.unsent.iter().all(|key| self.declared.contains_key(key)), "an unsent key was never declared");
    }

    /// False if there are too many declarations.
    pub fn declare(&mut self, key: &ShapeKey, descriptor: &Descriptor) -> bool {
        match self.declared.get(key) {
            Some(known) if known == descriptor => {}
            None if self.declared.len() >= MAX_DECLARATIONS => return false,
            _ => {
                self.declared.insert(key.clone(), descriptor.clone());
                self.unsent.insert(key.clone());
            }
        }
        true
    }

    /// Leaders do not store the table, so a new one must be sent every declaration.
    pub fn declare_again(&mut self) {
        self.unsent = self.declared.keys().cloned().collect();
    }

    pub fn take_unsent(&mut self) -> Option<ToCoordinator> {
        let unsent = std::mem::take(&mut self.unsent).into_iter();
        let declarations: Vec<_> = unsent.map(|key| (key.clone(), self.declared[&key].clone())).collect();
        (!declarations.is_empty()).then_some(ToCoordinator::Declare(declarations))
    }

    pub fn add_rows(&mut self, rows: &[ShapeRow]) {
        for ShapeRow { key, worker, descriptor } in rows {
            self.table.entry(key.clone()).or_default().insert(*worker, descriptor.clone());
        }
    }

    /// Forgets the rows of workers that are not in `view`.
    pub fn retain(&mut self, view: &View) {
        let members: BTreeSet<_> = view.members.iter().map(Member::incarnation).collect();
        self.table.retain(|_, rows| {
            rows.retain(|worker, _| members.contains(worker));
            !rows.is_empty()
        });
    }

    pub fn of_members(&self, key: &ShapeKey, members: &[Member]) -> Vec<Option<Descriptor>> {
        let rows = self.table.get(key);
        members.iter().map(|member| rows?.get(&member.incarnation()).cloned()).collect()
    }
}
