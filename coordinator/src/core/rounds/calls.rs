//! Agreement on a collective outside a step that was disturbed. An undisturbed one never comes here.
//!
//! The rule is that of a step: the call commits if every member still in the view holds its result. Nothing about it
//! is stored. After a change of leader, members that wait for a ruling ask again, and those that have moved on say so.

use std::collections::{BTreeMap, BTreeSet};

use reknit_protocol::{CallId, Holding, Incarnation, Retry, Ruling, Term, ToWorker};

use crate::core::actions::Actions;
use crate::core::notes::Note;
use crate::core::roster::Roster;

const MOST_CALLS: usize = 1 << 16;

#[derive(Debug, Default)]
struct UnresolvedCall {
    /// Members that have not said what they have of it.
    silent: BTreeSet<Incarnation>,
    /// Members that wait for the ruling.
    waiting: BTreeSet<Incarnation>,
    /// Whether a member has handed the result to its program already.
    has_returned: bool,
    /// The latest try that came to nothing for someone.
    failed: Option<Retry>,
}

#[derive(Debug, Default)]
pub struct UnresolvedCalls(BTreeMap<CallId, UnresolvedCall>);

impl UnresolvedCalls {
    pub fn is_full(&self) -> bool {
        self.0.len() >= MOST_CALLS
    }

    /// Member `id` says what it has of a call among `members`. If it is the first to do so, the others are asked.
    /// True if all have answered now.
    pub fn report(
        &mut self,
        id: Incarnation,
        call: CallId,
        members: Vec<Incarnation>,
        holding: &Holding,
        roster: &Roster,
        actions: &mut Actions,
    ) -> bool {
        if !self.0.contains_key(&call) && *holding != Holding::Returned {
            let others = members.into_iter().filter(|&other| other != id && roster.is_active(other));
            let silent: BTreeSet<_> = others.collect();
            silent.iter().for_each(|&other| roster.tell(other, ToWorker::Poll(call), actions));
            self.0.insert(call, UnresolvedCall { silent, ..UnresolvedCall::default() });
        }
        let Some(unresolved) = self.0.get_mut(&call) else { return false };
        unresolved.silent.remove(&id);
        match holding {
            Holding::Returned => unresolved.has_returned = true,
            Holding::Result => _ = unresolved.waiting.insert(id),
            Holding::Nothing { retry, .. } => {
                unresolved.failed = unresolved.failed.max(Some(*retry));
                unresolved.waiting.insert(id);
            }
        }
        unresolved.silent.is_empty()
    }

    pub fn stop_waiting_for(&mut self, id: Incarnation) {
        self.0.values_mut().for_each(|unresolved| _ = unresolved.silent.remove(&id));
    }

    /// The first call that every remaining member has answered for.
    pub fn answered(&self) -> Option<CallId> {
        self.0.iter().find(|(_, unresolved)| unresolved.silent.is_empty()).map(|(call, _)| *call)
    }

    pub fn rule(&mut self, call: CallId, term: Term, roster: &Roster, actions: &mut Actions) {
        let Some(UnresolvedCall { mut waiting, has_returned, failed, .. }) = self.0.remove(&call) else { return };
        waiting.retain(|&id| roster.is_active(id));
        let ruling = match failed.filter(|_| !has_returned) {
            None => Ruling::Commit,
            Some(failed) => {
                actions.note(Note::Retry);
                let retry = Retry { term, number: failed.number.saturating_add(1) };
                Ruling::Retry { retry, members: waiting.clone() }
            }
        };
        waiting.into_iter().for_each(|id| roster.tell(id, ToWorker::Ruling { call, ruling: ruling.clone() }, actions));
    }

    pub fn forget(&mut self, call: CallId) {
        self.0.remove(&call);
    }

    pub fn clear(&mut self) {
        self.0.clear();
    }

    /// The members that some call waits to hear from.
    pub fn awaited(&self) -> impl Iterator<Item = Incarnation> {
        self.0.values().flat_map(|unresolved| &unresolved.silent).copied()
    }
}
