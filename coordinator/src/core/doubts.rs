//! Agreement on a collective outside a step that was disturbed. An undisturbed one never comes here.
//!
//! The rule is that of a step: the call commits if every member still in the view holds its result. Nothing about it
//! is stored. After a change of leader those in doubt ask again, and those who have moved on say so.

use std::collections::BTreeSet;

use reknit_protocol::{CallId, Holding, Incarnation, Retry, Ruling, ToWorker};

use super::{Cause, JobCore, Note};

const MOST_DOUBTS: usize = 1 << 16;

#[derive(Debug)]
pub(super) struct Doubt {
    /// Members that have not answered yet.
    silent: BTreeSet<Incarnation>,
    /// Members that wait for the ruling.
    waiting: BTreeSet<Incarnation>,
    returned: bool,
    /// The latest try that came to nothing for someone.
    failed: Option<Retry>,
}

impl JobCore {
    pub(super) fn doubt(&mut self, id: Incarnation, call: CallId, members: Vec<Incarnation>, holding: Holding) {
        if !self.is_active(id) {
            return;
        }
        if self.doubts.len() >= MOST_DOUBTS {
            return self.lose(id, Cause::Refusal, "has too many collectives in doubt");
        }
        if let Holding::Nothing { retry, failed_link: Some((peer, error)) } = &holding {
            self.report_link(Some(call), retry.number, [id, *peer], error);
        }
        if !self.doubts.contains_key(&call) && holding != Holding::Returned {
            let silent: BTreeSet<_> =
                members.into_iter().filter(|&other| other != id && self.is_active(other)).collect();
            silent.iter().for_each(|&other| self.tell(other, ToWorker::Poll(call)));
            self.doubts.insert(call, Doubt { silent, waiting: BTreeSet::new(), returned: false, failed: None });
        }
        let Some(doubt) = self.doubts.get_mut(&call) else { return };
        doubt.silent.remove(&id);
        self.dirty |= doubt.silent.is_empty();
        match holding {
            Holding::Returned => return doubt.returned = true,
            Holding::Result => {}
            Holding::Nothing { retry, .. } => doubt.failed = doubt.failed.max(Some(retry)),
        }
        doubt.waiting.insert(id);
    }

    /// A member that is on its way out will not answer.
    pub(super) fn excuse_from_doubts(&mut self, id: Incarnation) {
        self.doubts.values_mut().for_each(|doubt| _ = doubt.silent.remove(&id));
    }

    /// Rules on one call that every remaining member has answered for, and says whether there was one. The view must
    /// be stored (rule 3).
    pub(super) fn rule_on_doubts(&mut self) -> bool {
        let answered = |doubt: &Doubt| !doubt.silent.iter().any(|&id| self.is_active(id));
        let Some(call) = self.doubts.iter().find(|(_, doubt)| answered(doubt)).map(|(call, _)| *call) else {
            return false;
        };
        if !self.mend_links() || !self.leaving.is_empty() {
            return true;
        }
        let Some(Doubt { mut waiting, returned, failed, .. }) = self.doubts.remove(&call) else { return false };
        waiting.retain(|&id| self.is_active(id));
        let ruling = match failed.filter(|_| !returned) {
            None => Ruling::Commit,
            Some(failed) => {
                self.note(Note::Retry);
                let retry = Retry { term: self.term, number: failed.number.saturating_add(1) };
                Ruling::Retry { retry, members: waiting.clone() }
            }
        };
        waiting.into_iter().for_each(|id| self.tell(id, ToWorker::Ruling { call, ruling: ruling.clone() }));
        true
    }
}
