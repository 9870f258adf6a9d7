//! Running one collective so that every member comes to the same outcome.
//!
//! Inside a step the step's verdict does that. Outside, a barrier follows the data: whoever gets through it knows that
//! all members hold the result, and returns. Whoever does not asks the coordinator, which commits the call if all the
//! survivors hold the result, and otherwise has them try again.

use std::cell::Cell;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::time::{Duration, Instant};

use reknit_collectives::{self as collectives, Call, Event, Tag, Team};
use reknit_protocol::{Ballot, CallId, Holding, Incarnation, Lane, Retry, Ruling};

use super::{Group, Outcome};
use crate::core::{Roster, Stop, Wait};
use crate::station::{INTERRUPT_POLL, REPORT_AFTER, Station, ending};
use crate::{Error, Result};

/// The workers that a call's ranks were bound to when it was made, and those that are left in this try.
pub(crate) struct Binding<'a> {
    bound: &'a Team,
    left: &'a Team,
    /// Whether the result is provisional, so that outputs may be written before it is sure.
    pub in_step: bool,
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

/// How one try ended.
enum Try<T> {
    /// With an outcome that every member would reach. `sure` says that all of them are known to hold it.
    Held {
        outcome: Result<T>,
        sure: bool,
    },
    BrokenOff {
        failed_link: Option<(Incarnation, String)>,
    },
    /// With an error of this worker alone.
    Failed(Error),
}

/// A lane's turn, held until this is dropped.
pub(super) struct Turn<'a>(&'a Station, Lane);

impl<'a> Turn<'a> {
    pub fn wait(station: &'a Station, lane: Lane, turn: u64) -> Turn<'a> {
        station.block(|core| core.is_turn(lane, turn).then_some(()), |_| {});
        Turn(station, lane)
    }
}

impl Drop for Turn<'_> {
    fn drop(&mut self) {
        self.0.with(|core| core.end_turn(self.1));
        self.0.notify();
    }
}

struct Open<'a> {
    station: &'a Station,
    group: &'a Group,
    call: CallId,
    verb: &'static str,
    /// The team that the caller's ranks refer to, and the one that makes the first try.
    bound: Arc<Team>,
    first: Arc<Team>,
    /// The end of what the call has left running on a GPU.
    done: Cell<Option<Arc<Event>>>,
}

impl Drop for Open<'_> {
    fn drop(&mut self) {
        self.station.with(|core| core.close_call(self.call));
    }
}

impl Group {
    /// Runs `op` as this group's next collective. It is run again for each retry.
    pub(crate) fn run<T>(
        &self,
        verb: &'static str,
        op: impl FnMut(&mut Call<'_>, &Binding<'_>) -> collectives::Result<T>,
    ) -> Result<Option<Outcome<T>>> {
        match self.roster_to_call(verb)? {
            Some(roster) => self.run_on(&roster, self.bound_team(&roster), verb, op),
            None => Ok(None),
        }
    }

    /// Waits until everyone with whom this worker has launched work in this attempt has seen its own end well. A kernel
    /// that is broken off passes garbage on, and its worker may die before it has voted.
    pub(crate) fn confirm_launches(&self) -> Result<()> {
        let rosters = std::mem::take(&mut *self.station().launched_on.lock());
        let confirm = |roster: &Roster| self.run_on(roster, roster.team.clone(), "commit", |call, _| call.barrier());
        rosters.values().try_for_each(|roster| confirm(roster).map(drop))
    }

    /// The roster for a call that the program makes now; `None` on a non-member.
    pub(super) fn roster_to_call(&self, verb: &str) -> Result<Option<Roster>> {
        let station = self.station();
        let roster = station.with(|core| match ending(core) {
            Some(error) => Err(error),
            None if core.in_step() && core.base().is_none() => Err(Error::StepAborted),
            None => Ok(self.roster(core)),
        })?;
        if roster.is_some() && self.lane_held().is_none() && !self.in_batches && station.in_batches.load(Relaxed) {
            return Err(Error::Invalid(format!(
                "{verb} was called inside the micro-batch loop or a map's function, which workers run different \
                 numbers of times; call it afterwards, or use step.record()"
            )));
        }
        Ok(roster)
    }

    pub(super) fn run_on<T>(
        &self,
        roster: &Roster,
        bound: Arc<Team>,
        verb: &'static str,
        op: impl FnMut(&mut Call<'_>, &Binding<'_>) -> collectives::Result<T>,
    ) -> Result<Option<Outcome<T>>> {
        let (station, lane) = (self.station(), roster.lane);
        let held = self.lane_held();
        let _waiting = held.is_none().then(|| station.waiting(Wait::Lane(lane)));
        let _turn = (held != Some(lane)).then(|| Turn::wait(station, lane, station.with(|core| core.take_turn(lane))));
        let (call, first) = station.with(|core| core.open_call(roster, verb, held));
        let open = Open { station, group: self, call, verb, bound, first, done: Cell::new(None) };
        if !call.scope.after {
            let outcome = open.contribute(op)?;
            open.done.take().map(|done| self.order_after(done)).transpose()?;
            return Ok(Some(outcome));
        }
        let reply = open.agree(op);
        station.with(|core| core.narrowed(lane).filter(|_| held.is_none()).map(|narrowed| core.show(narrowed)));
        reply
    }
}

impl Open<'_> {
    /// Inside a step: one try, whose failure is a vote against the attempt.
    fn contribute<T>(
        &self,
        mut op: impl FnMut(&mut Call<'_>, &Binding<'_>) -> collectives::Result<T>,
    ) -> Result<Outcome<T>> {
        let (failed_link, error) = match self.try_once(&self.first, Retry::default(), &mut op) {
            Try::Held { outcome, .. } => return outcome.map(|value| Outcome { value, team: self.first.clone() }),
            Try::BrokenOff { failed_link } => (failed_link, Error::StepAborted),
            Try::Failed(error) => (None, error),
        };
        self.station.update(|state| {
            if let Some(Stop::Deadlock(text)) = state.core.stop(self.call) {
                return Err(Error::Mismatch(text.to_string()));
            }
            state.core.vote(failed_link.map_or(Ballot::No, |(peer, error)| Ballot::LinkFailed { peer, error }));
            Err(ending(&state.core).unwrap_or(error))
        })
    }

    /// Outside a step: as many tries as it takes.
    fn agree<T>(
        &self,
        mut op: impl FnMut(&mut Call<'_>, &Binding<'_>) -> collectives::Result<T>,
    ) -> Result<Option<Outcome<T>>> {
        let (mut team, mut retry) = (self.first.clone(), Retry::default());
        let outcome = loop {
            let (held, holding) = match self.try_once(&team, retry, &mut op) {
                Try::Held { outcome, sure: true } => break outcome,
                Try::Held { outcome, .. } => (Some(outcome), Holding::Result),
                Try::BrokenOff { failed_link } => (None, Holding::Nothing { retry, failed_link }),
                // The others cannot finish without this worker's part, and trying again would fail again.
                Try::Failed(error) => {
                    self.station.update(|state| state.core.fail(error.clone()));
                    return Err(error);
                }
            };
            match (self.ask(holding)?, held) {
                (None, _) => return Ok(None),
                (Some((Ruling::Commit, _)), Some(outcome)) => break outcome,
                (Some((Ruling::Commit, _)), None) => {
                    return Err(Error::Mismatch(format!("the others went on without this worker's {}", self.verb)));
                }
                (Some((Ruling::Retry { retry: next, .. }, left)), _) => (team, retry) = (left, next),
            }
        };
        outcome.map(|value| Some(Outcome { value, team }))
    }

    /// The coordinator's ruling, or `None` if this worker has been dropped.
    fn ask(&self, holding: Holding) -> Result<Option<(Ruling, Arc<Team>)>> {
        let mut holding = Some(holding);
        let poll = |core: &mut crate::core::Core| match (core.poll_ruling(self.call), core.stop(self.call)) {
            (Some(ruling), _) => Some(Ok(Some(ruling))),
            (_, Some(Stop::Dropped)) => Some(ending(core).map_or(Ok(None), Err)),
            (_, Some(Stop::Deadlock(text))) => Some(Err(Error::Mismatch(text.to_string()))),
            _ => holding.take().and_then(|holding| {
                core.doubt(self.call, holding);
                None
            }),
        };
        self.station.block(poll, |core| core.set_stuck(self.call, true))
    }

    /// Inside a step, the commit waits for the device, and the call does not. It passes on `outcome`.
    fn leave_running<T>(
        &self,
        wire: &mut Call<'_>,
        team: &Arc<Team>,
        outcome: collectives::Result<T>,
    ) -> collectives::Result<T> {
        if wire.has_launched() {
            self.station.launched_on.lock().insert(self.call.lane, Roster { lane: self.call.lane, team: team.clone() });
            self.done.set(wire.done());
        }
        if wire.any_launched_early() {
            self.station.call_plan.lock().note_early_launch();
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
        let Open { station, call, verb, .. } = *self;
        let overdue = Cell::new(None);
        let watch = |stuck: Duration| {
            if stuck >= INTERRUPT_POLL {
                station.check_interrupt();
            }
            // The coordinator drops a member that never comes. This is for when all have come and nothing moves.
            let is_overdue = stuck >= REPORT_AFTER && stuck / 3 > station.timeouts().step;
            let is_watched = || station.is_attending.load(Relaxed) && !station.with(|core| core.is_orphaned());
            overdue.set((is_overdue && !is_watched()).then_some(stuck));
            let stop = station.with(|core| {
                core.set_stuck(call, stuck >= REPORT_AFTER);
                core.stop(call)
            });
            if stop.is_some() || overdue.get().is_some() { Err(collectives::Error::Interrupted) } else { Ok(()) }
        };
        let binding = Binding { bound: &self.bound, left: team, in_step: !call.scope.after, lost: Cell::new(None) };
        let mut wire = Call::new(&station.mesh, team, Tag { call, retry }, &watch);
        self.group.on_gpu(call, team).into_iter().for_each(|on| wire.use_gpu(on));
        if binding.in_step {
            wire.follow(self.group.planned(Some(call.lane)), self.group.take_early_launch());
        }
        let start = station.metrics.as_ref().map(|metrics| (metrics, Instant::now()));
        let outcome = op(&mut wire, &binding);
        let outcome =
            if binding.in_step { self.leave_running(&mut wire, team, outcome) } else { wire.complete(outcome) };
        station.rounds_before_data.fetch_add(wire.rounds_before_data(), Relaxed);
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
                if !binding.in_step && station.with(|core| core.blame(team.members(), &kinds)).is_some() {
                    let _ = wire.barrier();
                }
                match self.group.blames_newcomers_in(team, &kinds, &text) {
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
        wire.met().into_iter().for_each(|met| station.stopwatch.lock().communicated(met, end));
        start.into_iter().for_each(|(metrics, start)| metrics.count_collective(verb, end - start, wire.bytes_sent()));
        Try::Held { outcome, sure }
    }
}
