//! Candidates that prepare before they are admitted, and the holder that sends each a rough copy of the state.
//!
//! The job relies on nothing of this, so none of it is stored or waited for.

use std::collections::BTreeMap;
use std::sync::Arc;

use reknit_protocol::{Incarnation, Member, Position, Preparation, Profile, ToWorker, View, ViewId};

use super::actions::Actions;
use super::custody::Custody;
use super::gate::Gate;
use super::roster::{Roster, Worker};

/// Has the candidates in the loop of `position` prepare, if they want to. This gives those of each holder, whose plan
/// must name them.
pub fn begin(
    position: Position,
    gate: &mut Gate,
    roster: &Roster,
    custody: &Custody,
    actions: &mut Actions,
) -> BTreeMap<Incarnation, Vec<Arc<Profile>>> {
    let is_here = |id| gate.is_in_loop(id, position, roster, custody);
    let is_due = |&id: &Incarnation| {
        roster.stands_for_replica(id) && gate.wants_to_prepare(id, roster) && roster.is_whole(id, is_here)
    };
    let (candidates, mut loans) =
        (Vec::from_iter(gate.candidates(roster).map(Worker::id).filter(is_due)), BTreeMap::new());
    if candidates.is_empty() {
        return loans;
    }
    // The last ranks come first, since rank 0 often has duties of its own, and has the largest share.
    let holders = Vec::from_iter(custody.holders(roster).map(Worker::id).filter(|&id| roster.stands_for_replica(id)));
    let id = ViewId(roster.view().id.0 + 1);
    for (candidate, &holder) in candidates.into_iter().zip(holders.iter().rev().cycle()) {
        let profiles = Vec::from_iter(roster.replica_of(candidate).filter_map(|id| Some(roster.get(id)?.profile())));
        let newcomers = profiles.iter().map(|&profile| Member { profile: profile.clone(), since: id });
        let view = Arc::new(View { id, members: roster.view().members.iter().cloned().chain(newcomers).collect() });
        for (profile, source) in profiles.into_iter().zip(roster.replica_of(holder)) {
            gate.withdraw(profile.id.incarnation);
            roster.tell(profile.id.incarnation, ToWorker::Prepare(Preparation { view: view.clone(), source }), actions);
            loans.entry(source).or_insert_with(Vec::new).push(profile.clone());
        }
    }
    loans
}
