//! Running one collective: its turn in its lane, and each try at it on the links.

use std::cell::Cell;
use std::sync::Arc;
use std::time::{Duration, Instant};

use reknit_collectives::{self as collectives, Call, Event, Tag, Team};
use reknit_protocol::{CallId, Lane, Retry};

use super::caller::{Caller, lane_held, take_early_launch};
use super::outcome::{Outcome, Reply};
use crate::agreed_call::{Try, inside_step, outside_step};
use crate::core::{LaneTeam, Wait};
use crate::error::{Error, Result};
use crate::host::Host;
use crate::runtime::{INTERRUPT_POLL, REPORT_AFTER, Runtime};

/// The workers that a call's ranks were bound to when it was made, and those that are left in this try.
pub(crate) struct Binding<'a> {
    bound: &'a Team,
    left: &'a Team,
    in_step: bool,
    lost: Cell<Option<usize>>,
}

impl Binding<'_> {
    /// The rank in this try of the worker that was `rank` at the call. A rank that never existed stays out of range.
    /// If that worker is lost, the call ends with [`Error::MemberLost`] on every survivor.
    pub fn rank(&self, rank: usize, call: &mut Call<'_>) -> collectives::Result<usize> {
        let Some(member) = self.bound.members().get(rank) else { return Ok(rank) };
        if let Some(now) = self.left.members().iter().position(|left| left.seat() == member.seat()) {
            return Ok(now);
        }
        // An outcome may only be held once all members are known to be in the same try.
        call.barrier()?;
        self.lost.set(Some(rank));
        Err(collectives::Error::Mismatch(String::new()))
    }

    /// Whether the result is provisional, so that outputs may be written before it is sure.
    pub fn is_in_step(&self) -> bool {
        self.in_step
    }

    pub fn has_lost_any(&self) -> bool {
        self.bound.digest() != self.left.digest()
    }

    /// The ranks at the call of the workers that are left, as indices into a list of `len` items, one for each rank.
    pub fn kept(&self, len: usize, verb: &str, call: &mut Call<'_>) -> collectives::Result<Vec<usize>> {
        if len != self.bound.size() {
            return Err(call.refuse(verb, &format!("it has a list of {len} for {} members", self.bound.size())));
        }
        let mut left = self.left.members().iter().peekable();
        Ok((0..len)
            .filter(|&rank| left.next_if(|left| left.seat() == self.bound.members()[rank].seat()).is_some())
            .collect())
    }
}

/// A lane's turn, held until this is dropped.
pub(super) struct Turn<'a>(&'a Runtime, Lane);

impl<'a> Turn<'a> {
    pub fn wait(runtime: &'a Runtime, lane: Lane, turn: u64) -> Turn<'a> {
        runtime.block(|core| core.is_turn(lane, turn).then_some(()), |_| {});
        Turn(runtime, lane)
    }
}

impl Drop for Turn<'_> {
    fn drop(&mut self) {
        self.0.with(|core| core.end_turn(self.1));
        self.0.notify();
    }
}

struct Open<'a> {
    runtime: &'a Runtime,
    caller: &'a Caller,
    call: CallId,
    verb: &'static str,
    /// The team that the caller's ranks refer to.
    bound: Arc<Team>,
    /// The end of what the call has left running on a GPU.
    done: Cell<Option<Arc<Event>>>,
}

impl Drop for Open<'_> {
    fn drop(&mut self) {
        self.runtime.with(|core| core.close_call(self.call));
    }
}

/// Runs `op` as the next collective of `lane_team`, whose ranks were `bound` when the call was made. It is run again for each
/// retry.
pub(super) fn run<T>(
    caller: &Caller,
    lane_team: &LaneTeam,
    bound: Arc<Team>,
    verb: &'static str,
    mut op: impl FnMut(&mut Call<'_>, &Binding<'_>) -> collectives::Result<T>,
) -> Reply<T> {
    let (runtime, lane, held) = (&**caller.runtime(), lane_team.lane, lane_held());
    let _waiting = held.is_none().then(|| runtime.waiting(Wait::Lane(lane)));
    let _turn = (held != Some(lane)).then(|| Turn::wait(runtime, lane, runtime.with(|core| core.take_turn(lane))));
    let (call, first) = runtime.with(|core| core.open_call(lane_team, verb, held));
    let open = Open { runtime, caller, call, verb, bound, done: Cell::new(None) };
    if !call.scope.after {
        let value = inside_step(runtime, call, open.try_once(&first, Retry::default(), &mut op))?;
        open.done.take().map(|done| caller.order_after(done)).transpose()?;
        return Ok(Some(Outcome::new(value, first)));
    }
    let reply = outside_step(runtime, call, verb, first, |team, retry| open.try_once(team, retry, &mut op));
    runtime.with(|core| core.narrowed(lane).filter(|_| held.is_none()).map(|narrowed| core.publish_team(narrowed)));
    Ok(reply?.map(|(value, team)| Outcome::new(value, team)))
}

/// [`Group::blames_newcomers`](super::Group::blames_newcomers), among the members of `team`.
pub(super) fn blames_newcomers<K: PartialEq>(
    runtime: &Runtime,
    team: &Team,
    kinds: &[K],
    mismatch: &str,
) -> Result<bool> {
    match runtime.with(|core| core.blame(team.members(), kinds)) {
        Some(true) => {
            Err(runtime
                .fail(Error::Refused(format!("this worker has just joined, and its calls do not fit: {mismatch}"))))
        }
        blame => Ok(blame.is_some()),
    }
}

impl Open<'_> {
    /// Inside a step, the commit waits for the device, and the call does not. It passes on `outcome`.
    fn leave_running<T>(
        &self,
        wire: &mut Call<'_>,
        team: &Arc<Team>,
        outcome: collectives::Result<T>,
    ) -> collectives::Result<T> {
        if wire.has_launched() {
            self.caller.groups().note_launch(LaneTeam { lane: self.call.lane, team: team.clone() });
            self.done.set(wire.done());
        }
        if wire.any_launched_early() {
            self.caller.groups().call_plan().note_early_launch();
        }
        // The first member to act on a mismatch aborts the attempt, which must not keep the others from seeing it.
        if matches!(outcome, Err(collectives::Error::Mismatch(_))) {
            let _ = wire.barrier();
        }
        outcome.map_err(|error| wire.explain(error))
    }

    fn try_once<T>(
        &self,
        team: &Arc<Team>,
        retry: Retry,
        op: &mut impl FnMut(&mut Call<'_>, &Binding<'_>) -> collectives::Result<T>,
    ) -> Try<T> {
        let Open { runtime, call, verb, .. } = *self;
        let overdue = Cell::new(None);
        let watch = |stuck: Duration| {
            if stuck >= INTERRUPT_POLL {
                runtime.check_interrupt();
            }
            // The coordinator drops a member that never comes. This is for when all have come and nothing moves.
            let is_overdue = stuck >= REPORT_AFTER && stuck / 3 > runtime.timeouts().step;
            let is_watched = || runtime.waits_for_one() && !runtime.with(|core| core.is_orphaned());
            overdue.set((is_overdue && !is_watched()).then_some(stuck));
            let stop = runtime.with(|core| {
                core.set_stuck(call, stuck >= REPORT_AFTER);
                core.stop(call)
            });
            if stop.is_some() || overdue.get().is_some() { Err(collectives::Error::Interrupted) } else { Ok(()) }
        };
        let binding = Binding { bound: &self.bound, left: team, in_step: !call.scope.after, lost: Cell::new(None) };
        let mut wire = Call::new(runtime.mesh(), team, Tag { call, retry }, &watch);
        self.caller.on_gpu(call, team).into_iter().for_each(|on| wire.use_gpu(on));
        if binding.in_step {
            wire.follow(self.caller.planned(Some(call.lane)), take_early_launch());
        }
        let start = runtime.metrics().map(|metrics| (metrics, Instant::now()));
        let outcome = op(&mut wire, &binding);
        let outcome =
            if binding.in_step { self.leave_running(&mut wire, team, outcome) } else { wire.complete(outcome) };
        self.caller.groups().count_rounds_before_data(wire.rounds_before_data());
        let place = || format!("{verb} #{} of group {:?}", call.sequence, team.name());
        let outcome = match (outcome, binding.lost.get(), overdue.get()) {
            (Ok(value), ..) => Ok(value),
            (_, Some(rank), _) => Err(Error::MemberLost(format!(
                "{} needs {}, which is lost",
                place(),
                self.bound.members()[rank].name()
            ))),
            (Err(collectives::Error::Mismatch(text)), ..) => {
                let kinds = wire.mismatched_kinds();
                // The first member to act on it must not keep the others from seeing it.
                if !binding.in_step && runtime.with(|core| core.blame(team.members(), &kinds)).is_some() {
                    let _ = wire.barrier();
                }
                match blames_newcomers(runtime, team, &kinds, &text) {
                    Ok(false) => Err(Error::Mismatch(text)),
                    Ok(true) => return Try::BrokenOff { failed_link: None },
                    Err(refusal) => return Try::Failed(refusal),
                }
            }
            (_, _, Some(stuck)) => {
                let text = format!(
                    "{} has moved no data for {stuck:.0?}; check the network, and the order of calls from several threads",
                    place()
                );
                return Try::Failed(Error::Unreachable(text));
            }
            (Err(collectives::Error::Interrupted), ..) => return Try::BrokenOff { failed_link: None },
            (Err(collectives::Error::Link { peer, cause }), ..) => {
                return Try::BrokenOff { failed_link: Some((peer.incarnation, format!("to {}: {cause}", peer.name))) };
            }
            (Err(error), ..) => return Try::Failed(error.into()),
        };
        let (sure, end) = (call.scope.after && wire.barrier().is_ok(), Instant::now());
        wire.met().into_iter().for_each(|met| runtime.count_communication(met, end));
        start.into_iter().for_each(|(metrics, start)| metrics.count_collective(verb, end - start, wire.bytes_sent()));
        Try::Held { outcome, sure }
    }
}
