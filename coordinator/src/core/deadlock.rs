//! Turning a cycle of waits into an error.
//!
//! A report says what a program waits for and which calls it has not made. It makes no call until its wait ends, so a
//! cycle among reports is a deadlock however old they are.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use reknit_protocol::{Awaited, Blocked, Dismissal, Incarnation, ToWorker};

use super::{Cause, JobCore, Note, Phase};

type Report<'a> = (Incarnation, &'a Blocked);

/// Extends `path`, in which each worker holds up the one before, until it meets itself. Returns where the cycle starts.
fn search<'a>(reports: &[Report<'a>], path: &mut Vec<Report<'a>>, explored: &mut BTreeSet<Awaited>) -> Option<usize> {
    let (_, wait) = *path.last()?;
    if !explored.insert(wait.awaited) {
        return None;
    }
    for &(id, other) in reports.iter().filter(|(id, other)| wait.needs(*id) && other.holds_up(wait.awaited)) {
        if let Some(start) = path.iter().position(|(_, earlier)| earlier.awaited == other.awaited) {
            path[start] = (id, other);
            return Some(start);
        }
        path.push((id, other));
        if let found @ Some(_) = search(reports, path, explored) {
            return found;
        }
        path.pop();
    }
    None
}

impl JobCore {
    pub(super) fn break_deadlock(&mut self) {
        let reports: Vec<Report<'_>> =
            self.active().filter_map(|(id, worker)| Some((id, &worker.blocked.as_ref()?.0))).collect();
        let mut explored = BTreeSet::new();
        let cycle = reports.iter().find_map(|&report| {
            let mut path = vec![report];
            search(&reports, &mut path, &mut explored).map(|start| path.split_off(start))
        });
        let Some(cycle) = cycle else { return };

        let name = |id: &Incarnation| &self.workers[id].profile.id.name;
        let links = cycle.iter().zip(cycle.iter().cycle().skip(1));
        let links: Vec<_> = links
            .map(|((id, wait), (next, _))| format!("{} waits in {} for {}", name(id), wait.what, name(next)))
            .collect();
        let text: Arc<str> = format!(
            "a cycle of waits: {}. Members must make the same calls, in the same order across groups",
            links.join("; ")
        )
        .into();

        // A wait that only newcomers are in is theirs to answer for.
        let oldest = self.active().map(|(_, worker)| worker.since).min();
        let is_new = |id: &Incarnation| {
            let since = Some(self.workers[id].since);
            since > oldest && self.newcomers.since().is_some_and(|first| since >= Some(first))
        };
        let waiting_in = |awaited| reports.iter().filter(move |(_, wait)| wait.awaited == awaited).map(|(id, _)| *id);
        if let Some((_, wait)) = cycle.iter().find(|(_, wait)| waiting_in(wait.awaited).all(|id| is_new(&id))) {
            let refusal = Dismissal::Refused(format!("this worker has just joined, and its calls do not fit: {text}"));
            for id in waiting_in(wait.awaited).collect::<Vec<_>>() {
                self.release(id, Cause::Refusal, "makes other calls than the job", refusal.clone());
            }
            return self.new_waits = true;
        }

        let in_cycle = |awaited: Awaited| cycle.iter().any(|(_, wait)| wait.awaited == awaited);
        let mut messages = BTreeMap::new();
        for (id, worker) in self.active() {
            let caught = worker.blocked.as_ref().is_some_and(|(wait, _)| in_cycle(wait.awaited));
            let calls = cycle.iter().filter(|(_, wait)| wait.needs(id)).filter_map(|(_, wait)| match wait.awaited {
                Awaited::Call(call) => Some(call),
                Awaited::End(_) => None,
            });
            let calls: Vec<_> = calls.collect();
            if caught || !calls.is_empty() {
                messages.insert(id, (calls, caught));
            }
        }
        // A member that has voted gets its error with the verdict, so there has to be one.
        let voted = cycle.iter().any(|(_, wait)| matches!(wait.awaited, Awaited::End(scope) if !scope.after));
        if let (Phase::Voting { vetoed, .. }, true) = (&mut self.phase, voted) {
            (*vetoed, self.dirty) = (true, true);
        }
        for (id, (calls, caught)) in messages {
            calls.iter().for_each(|call| drop(self.doubts.remove(call)));
            if let Some(worker) = self.workers.get_mut(&id).filter(|_| caught) {
                worker.blocked = None;
            }
            self.tell(id, ToWorker::Deadlock { calls, caught, text: text.clone() });
        }
        self.note(Note::Deadlock(text));
        self.new_waits = true;
    }
}
