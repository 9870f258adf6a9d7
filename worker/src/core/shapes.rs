//! This worker's declarations, and its copy of the shape table.

use std::collections::{BTreeMap, BTreeSet};

use reknit_protocol::{Descriptor, Incarnation, MAX_DECLARATIONS, Member, ShapeKey, ShapeRow, ToCoordinator, View};

use super::Core;

#[derive(Debug, Default)]
pub(super) struct Shapes {
    declared: BTreeMap<ShapeKey, Descriptor>,
    /// What the leader has not been told. It goes with the next vote or request for a plan.
    unsent: BTreeSet<ShapeKey>,
    table: BTreeMap<ShapeKey, BTreeMap<Incarnation, Descriptor>>,
}

impl Shapes {
    pub fn declare_again(&mut self) {
        self.unsent = self.declared.keys().cloned().collect();
    }

    pub fn take_rows(&mut self, rows: &[ShapeRow]) {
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
}

impl Core {
    /// Declares a tensor of this worker. False if it has declared too many.
    pub fn declare(&mut self, key: &ShapeKey, descriptor: &Descriptor) -> bool {
        let Shapes { declared, unsent, .. } = &mut self.shapes;
        match declared.get(key) {
            Some(known) if known == descriptor => {}
            None if declared.len() >= MAX_DECLARATIONS => return false,
            _ => {
                declared.insert(key.clone(), descriptor.clone());
                unsent.insert(key.clone());
            }
        }
        true
    }

    /// What the table has for each of `members`.
    pub fn pushed_shapes(&self, key: &ShapeKey, members: &[Member]) -> Vec<Option<Descriptor>> {
        let rows = self.shapes.table.get(key);
        members.iter().map(|member| rows?.get(&member.incarnation()).cloned()).collect()
    }

    pub(super) fn send_declarations(&mut self) {
        let Shapes { declared, unsent, .. } = &mut self.shapes;
        let declarations: Vec<_> =
            std::mem::take(unsent).into_iter().map(|key| (key.clone(), declared[&key].clone())).collect();
        if !declarations.is_empty() {
            self.send(ToCoordinator::Declare(declarations));
        }
    }
}
