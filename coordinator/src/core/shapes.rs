//! The shape table. It is only a cache, so nothing of it is stored: workers declare again to each new leader.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use reknit_protocol::{Descriptor, Incarnation, MAX_DECLARATIONS, ShapeKey, ShapeRow, check_name};

use super::{Cause, JobCore, Note, list};

/// One worker's part of the table.
#[derive(Debug, Default)]
pub(super) struct Declared {
    pub descriptors: BTreeMap<ShapeKey, Descriptor>,
    /// The keys that the members have not been told of since they changed.
    changed: BTreeSet<ShapeKey>,
    /// Whether this worker has been sent the whole table, as a member.
    has_table: bool,
}

impl Declared {
    /// A membership begins: this worker needs all rows, and the others need its own.
    pub fn start_over(&mut self) {
        (self.changed, self.has_table) = (self.descriptors.keys().cloned().collect(), false);
    }
}

/// The rows that go out with one round of plans.
pub(super) struct Rows {
    changes: Arc<Vec<ShapeRow>>,
    /// The whole table, and the members that need it.
    whole: Arc<Vec<ShapeRow>>,
    newcomers: BTreeSet<Incarnation>,
}

impl Rows {
    pub fn for_member(&self, id: Incarnation) -> Arc<Vec<ShapeRow>> {
        if self.newcomers.contains(&id) { self.whole.clone() } else { self.changes.clone() }
    }
}

impl JobCore {
    pub(super) fn declare(&mut self, id: Incarnation, declarations: Vec<(ShapeKey, Descriptor)>) {
        let Some(Declared { descriptors, changed, .. }) = self.workers.get_mut(&id).map(|worker| &mut worker.shapes)
        else {
            return;
        };
        for (key, descriptor) in declarations {
            let sound = check_name("", &key.group).and(check_name("", &key.name)).and(descriptor.checked_bytes());
            if sound.is_err() || descriptors.len() >= MAX_DECLARATIONS && !descriptors.contains_key(&key) {
                return self.lose(id, Cause::Refusal, "declared a tensor that is over the limits");
            }
            changed.insert(key.clone());
            descriptors.insert(key, descriptor);
        }
    }

    /// Takes the changes to the rows of `members`, and checks them against each other.
    pub(super) fn take_rows(&mut self, members: &[Incarnation]) -> Rows {
        let (mut changes, mut newcomers) = (Vec::new(), BTreeSet::new());
        for &worker in members {
            let Some(shapes) = self.workers.get_mut(&worker).map(|worker| &mut worker.shapes) else { continue };
            for key in std::mem::take(&mut shapes.changed) {
                changes.push(ShapeRow { descriptor: shapes.descriptors[&key].clone(), key, worker });
            }
            newcomers.extend((!std::mem::replace(&mut shapes.has_table, true)).then_some(worker));
        }
        for key in changes.iter().map(|row| &row.key).collect::<BTreeSet<_>>() {
            self.check_dtypes(key);
        }
        let whole = self.active().filter(|_| !newcomers.is_empty()).flat_map(|(worker, declared)| {
            let rows = declared.shapes.descriptors.clone().into_iter();
            rows.map(move |(key, descriptor)| ShapeRow { key, worker, descriptor })
        });
        Rows { whole: Arc::new(whole.collect()), changes: Arc::new(changes), newcomers }
    }

    /// Warns of declarations that no gather can satisfy. They are pushed all the same, so that it fails on every member.
    fn check_dtypes(&mut self, key: &ShapeKey) {
        let mut holders: BTreeMap<_, Vec<_>> = BTreeMap::new();
        for (_, worker) in self.active() {
            let dtype = worker.shapes.descriptors.get(key).map(|descriptor| descriptor.dtype);
            dtype.into_iter().for_each(|dtype| holders.entry(dtype).or_default().push(&worker.profile.id.name));
        }
        if holders.len() > 1 {
            let kinds: Vec<_> =
                holders.into_iter().map(|(dtype, names)| format!("{dtype} on {}", list(names))).collect();
            let text = format!("{:?} of group {:?} is declared as {}", key.name, key.group, kinds.join(", and as "));
            self.note(Note::Warning(text));
        }
    }
}
