//! Turning a cycle of waits into an error.
//!
//! A report says what a program waits for and which calls it has not made. It makes no call until its wait ends, so a
//! cycle among reports is a deadlock however old they are. The exception is a wait inside an attempt that is over or
//! lost: it ends as soon as its worker hears of that.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use reknit_protocol::{Awaited, Blocked, CallId, Dismissal, Incarnation, Scope, ToWorker};

use super::waits::Waits;
use crate::core::actions::Actions;
use crate::core::notes::{Cause, Note};
use crate::core::roster::{Roster, Worker};

type Report<'a> = (Incarnation, &'a Blocked);

/// What the breaking of a cycle means for the job's rounds.
#[derive(Debug, Default)]
pub struct Deadlock {
    /// The calls whose members have been told that they can never run.
    pub calls: BTreeSet<CallId>,
    /// Whether a member in the cycle has voted. It gets its error with the verdict, so there has to be one.
    pub needs_verdict: bool,
}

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

fn find<'a>(reports: &[Report<'a>]) -> Option<Vec<Report<'a>>> {
    let mut explored = BTreeSet::new();
    reports.iter().find_map(|&report| {
        let mut path = vec![report];
        search(reports, &mut path, &mut explored).map(|start| path.split_off(start))
    })
}

fn describe(cycle: &[Report<'_>], roster: &Roster) -> String {
    let links = cycle.iter().zip(cycle.iter().cycle().skip(1)).map(|(&(id, wait), &(next, _))| {
        format!("{} waits in {} for {}", roster.name(id), wait.what, roster.name(next))
    });
    let links = links.collect::<Vec<_>>().join("; ");
    format!("a cycle of waits: {links}. Members must make the same calls, in the same order across groups")
}

/// The members in a wait of the cycle that only newcomers are in, if there is such a wait.
fn newcomers_to_blame(cycle: &[Report<'_>], reports: &[Report<'_>], roster: &Roster) -> Option<Vec<Incarnation>> {
    let (oldest, first) = (roster.active().filter_map(Worker::since).min()?, roster.newcomers_since()?);
    let is_new = |id| roster.get(id).and_then(Worker::since).is_some_and(|since| since > oldest && since >= first);
    let waiting_in = |awaited| reports.iter().filter(move |(_, wait)| wait.awaited == awaited).map(|(id, _)| *id);
    let (_, wait) = cycle.iter().find(|(_, wait)| waiting_in(wait.awaited).all(is_new))?;
    Some(waiting_in(wait.awaited).collect())
}

/// Breaks a cycle, if there is one: by refusing the newcomers that have caused it, or else by failing its calls.
pub fn break_one(
    waits: &mut Waits,
    is_current: impl Fn(Scope) -> bool,
    roster: &mut Roster,
    actions: &mut Actions,
) -> Option<Deadlock> {
    let can_last = |(_, wait): &Report<'_>| {
        let (Awaited::Call(CallId { scope, .. }) | Awaited::End(scope)) = wait.awaited;
        is_current(scope)
    };
    let reports = roster.active().filter_map(|member| Some((member.id(), waits.of(member.id())?.0)));
    let reports: Vec<_> = reports.filter(can_last).collect();
    let cycle = find(&reports)?;
    let text: Arc<str> = describe(&cycle, roster).into();

    if let Some(newcomers) = newcomers_to_blame(&cycle, &reports, roster) {
        let refusal = Dismissal::Refused(format!("this worker has just joined, and its calls do not fit: {text}"));
        for id in newcomers {
            roster.release(id, Cause::Refusal, "makes other calls than the job", refusal.clone());
        }
        return Some(Deadlock::default());
    }

    let in_cycle = |awaited: Awaited| cycle.iter().any(|(_, wait)| wait.awaited == awaited);
    let mut messages = BTreeMap::new();
    for id in roster.active().map(Worker::id) {
        let caught = waits.of(id).is_some_and(|(wait, _)| in_cycle(wait.awaited));
        let calls = cycle.iter().filter(|(_, wait)| wait.needs(id)).filter_map(|(_, wait)| match wait.awaited {
            Awaited::Call(call) => Some(call),
            Awaited::End(_) => None,
        });
        let calls: Vec<_> = calls.collect();
        if caught || !calls.is_empty() {
            messages.insert(id, (calls, caught));
        }
    }
    let needs_verdict = cycle.iter().any(|(_, wait)| matches!(wait.awaited, Awaited::End(scope) if !scope.after));
    let mut deadlock = Deadlock { calls: BTreeSet::new(), needs_verdict };
    for (id, (calls, caught)) in messages {
        deadlock.calls.extend(&calls);
        if caught {
            waits.end(id);
        }
        roster.tell(id, ToWorker::Deadlock { calls, caught, text: text.clone() }, actions);
    }
    actions.note(Note::Deadlock(text));
    Some(deadlock)
}
