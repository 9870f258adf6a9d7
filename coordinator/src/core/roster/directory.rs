//! The connected workers by link and by name, and the limits on how many there may be.

use std::collections::BTreeMap;

use reknit_protocol::{Dismissal, Incarnation, Profile};

use crate::core::actions::LinkId;

const MOST_WORKERS: usize = 16_384;
/// What a job's names, labels and addresses may take together, so that its record fits one request to etcd.
const MOST_PROFILE_BYTES: usize = 1 << 20;

fn stored_size(profile: &Profile) -> usize {
    postcard::experimental::serialized_size(profile).unwrap_or(0)
}

#[derive(Debug, Default, PartialEq)]
pub struct Directory {
    links: BTreeMap<LinkId, Incarnation>,
    names: BTreeMap<String, Incarnation>,
    profile_bytes: usize,
}

impl Directory {
    /// Why a worker with this profile cannot be added to `job`, if it cannot.
    pub fn refusal(&self, job: &str, profile: &Profile) -> Option<Dismissal> {
        let name = &profile.id.name;
        if self.by_name(name).is_some_and(|owner| owner != profile.id.incarnation) {
            let text = format!("job {job:?} already has a live worker named {name:?}; give this one another --name");
            Some(Dismissal::NameInUse(text))
        } else if self.len() >= MOST_WORKERS || self.profile_bytes + stored_size(profile) > MOST_PROFILE_BYTES {
            let limits = format!("{MOST_WORKERS} workers, or {MOST_PROFILE_BYTES} bytes of their names and labels");
            Some(Dismissal::Refused(format!("job {job:?} has its limit of {limits}")))
        } else {
            None
        }
    }

    pub fn add(&mut self, link: LinkId, profile: &Profile) {
        self.links.insert(link, profile.id.incarnation);
        self.names.insert(profile.id.name.clone(), profile.id.incarnation);
        self.profile_bytes += stored_size(profile);
    }

    pub fn remove(&mut self, link: LinkId, profile: &Profile) {
        self.links.remove(&link);
        self.names.remove(&profile.id.name);
        self.profile_bytes -= stored_size(profile);
    }

    pub fn len(&self) -> usize {
        self.links.len()
    }

    pub fn by_link(&self, link: LinkId) -> Option<Incarnation> {
        self.links.get(&link).copied()
    }

    pub fn by_name(&self, name: &str) -> Option<Incarnation> {
        self.names.get(name).copied()
    }

    pub fn in_name_order(&self) -> impl Iterator<Item = Incarnation> {
        self.names.values().copied()
    }
}
