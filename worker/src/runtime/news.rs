//! What the rest of a worker leaves for the link to tell the coordinator. None of it bears on agreement.

use std::collections::BTreeMap;
use std::sync::Arc;

use parking_lot::Mutex;
use reknit_protocol::MAX_SHOWN_GROUPS;

use super::disk_watch::DiskWatch;

pub(crate) struct News {
    /// How many groups of each name this worker is in.
    subgroups: Mutex<BTreeMap<String, u32>>,
    last_audit: Mutex<BTreeMap<String, u64>>,
    disk: Option<Arc<DiskWatch>>,
}

impl News {
    pub(super) fn new(disk: Option<Arc<DiskWatch>>) -> News {
        News { subgroups: Mutex::default(), last_audit: Mutex::default(), disk }
    }

    pub fn add_subgroup(&self, name: &str) {
        *self.subgroups.lock().entry(name.into()).or_default() += 1;
    }

    pub fn remove_subgroup(&self, name: &str) {
        let mut subgroups = self.subgroups.lock();
        if let Some((name, count @ 2..)) = subgroups.remove_entry(name) {
            subgroups.insert(name, count - 1);
        }
    }

    pub(super) fn subgroups(&self) -> Vec<String> {
        self.subgroups.lock().keys().take(MAX_SHOWN_GROUPS).cloned().collect()
    }

    /// The digest of each tensor, by which the coordinator names those that differ.
    pub fn set_last_audit(&self, digests: BTreeMap<String, u64>) {
        *self.last_audit.lock() = digests;
    }

    pub(super) fn last_audit(&self) -> BTreeMap<String, u64> {
        self.last_audit.lock().clone()
    }

    /// The checkpoint directory, if this worker has one.
    pub(super) fn disk(&self) -> Option<&DiskWatch> {
        self.disk.as_deref()
    }
}
