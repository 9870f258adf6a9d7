//! The links between simulated workers, and the frames that have been sent on them.

use std::collections::{BTreeMap, BTreeSet};

use reknit_collectives::Team;
use reknit_protocol::{CallId, Incarnation, Member, Retry};

/// The exchanges of frames within one try at a call.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum Exchange {
    Data,
    Barrier,
}

/// A frame's name: the try at a call, the team that the sender takes it for, and the exchange within it.
type Label = (CallId, Retry, u64, Exchange);

/// A peer that cannot be reached, and why.
pub(super) type FailedLink = (Incarnation, String);

#[derive(Default)]
pub(super) struct Peers {
    frames: BTreeMap<Label, BTreeMap<Incarnation, u64>>,
    /// Each broken link, from both of its ends.
    broken: BTreeSet<[Incarnation; 2]>,
    dead: BTreeSet<Incarnation>,
}

impl Peers {
    pub fn break_link(&mut self, one: Incarnation, other: Incarnation) {
        self.broken.extend([[one, other], [other, one]]);
    }

    pub fn mend_links(&mut self) {
        self.broken.clear();
    }

    pub fn close_links_of(&mut self, worker: Incarnation) {
        self.dead.insert(worker);
    }

    /// Those of `peers` that `own` cannot open a link to.
    pub fn probe(&self, own: Incarnation, peers: &[Member]) -> Vec<FailedLink> {
        let fails = |peer: &Incarnation| self.dead.contains(peer) || self.broken.contains(&[own, *peer]);
        peers.iter().map(Member::incarnation).filter(fails).map(|peer| (peer, "no route".into())).collect()
    }

    /// Sends `value` to the team, and gives everyone's once all have sent theirs. What a worker has sent before its
    /// death still arrives.
    pub fn gather(
        &mut self,
        (call, retry, exchange): (CallId, Retry, Exchange),
        team: &Team,
        value: u64,
    ) -> Option<Result<Vec<u64>, FailedLink>> {
        let (own, members) =
            (team.members()[team.rank()].incarnation(), team.members().iter().map(Member::incarnation));
        if let Some(peer) = members.clone().find(|&peer| self.broken.contains(&[own, peer])) {
            return Some(Err((peer, "no route".into())));
        }
        let frames = self.frames.entry((call, retry, team.digest(), exchange)).or_default();
        frames.entry(own).or_insert(value);
        if frames.len() == team.size() {
            return Some(Ok(members.map(|member| frames[&member]).collect()));
        }
        let closed = members.filter(|peer| !frames.contains_key(peer)).find(|peer| self.dead.contains(peer))?;
        Some(Err((closed, "it closed the link".into())))
    }
}
