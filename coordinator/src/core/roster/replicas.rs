//! Which workers make up each replica.

use std::collections::BTreeMap;

use reknit_protocol::{Incarnation, Profile, ReplicaId};

/// The workers that the roster knows, by their replica and their rank in it.
#[derive(Debug, Default, PartialEq)]
pub struct Replicas(BTreeMap<(ReplicaId, u32), Incarnation>);

fn key(profile: &Profile) -> Option<(ReplicaId, u32)> {
    profile.replica.as_ref().map(|replica| (replica.id, replica.rank))
}

impl Replicas {
    pub fn add(&mut self, profile: &Profile) {
        self.0.extend(key(profile).map(|key| (key, profile.id.incarnation)));
    }

    pub fn remove(&mut self, profile: &Profile) {
        if let Some(key) = key(profile).filter(|_| self.occupant(profile) == Some(profile.id.incarnation)) {
            self.0.remove(&key);
        }
    }

    /// The worker that has the place which `profile` names.
    pub fn occupant(&self, profile: &Profile) -> Option<Incarnation> {
        self.0.get(&key(profile)?).copied()
    }

    /// The known workers of that worker's replica, in rank order. One that is in no replica is alone.
    pub fn with<'a>(&'a self, profile: &Profile) -> impl Iterator<Item = Incarnation> + use<'a> {
        let ranks = key(profile).map(|(id, _)| self.0.range((id, 0)..=(id, u32::MAX)).map(|(_, &worker)| worker));
        let alone = ranks.is_none().then_some(profile.id.incarnation);
        ranks.into_iter().flatten().chain(alone)
    }
}
