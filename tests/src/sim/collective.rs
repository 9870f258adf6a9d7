//! A simulated program's collectives. The frames are simulated, and the agreement on their outcome is the real one.

use std::sync::Arc;
use std::time::Duration;

use reknit_collectives::Team;
use reknit_protocol::{CallId, Lane, Retry};
use reknit_worker::agreed_call::{Try, inside_step, outside_step};
use reknit_worker::core::{LaneTeam, Wait};
use reknit_worker::host::Host;
use reknit_worker::{Error, Result};

use super::ledger::Ledger;
use super::peers::Exchange;
use super::process::Process;
use super::worker::Worker;

const WORLD: Lane = Lane(0);
/// A real call fails once it has moved nothing for three times the step timeout.
const PATIENCE: Duration = Duration::from_secs(180);

/// Gives the state of every member of the attempt. `is_ready` is asked before each try to send, while the call can go on.
pub(super) fn gather_states(
    process: &Process<'_>,
    mut is_ready: impl FnMut(&mut Worker, &mut Ledger) -> bool,
) -> Result<(Vec<u64>, Arc<Team>)> {
    let outcome = call_world(process, |call, team| {
        let tried = exchange(process, (call, Retry::default(), Exchange::Data), &team, &mut is_ready);
        inside_step(process, call, tried).map(|states| (states, team))
    });
    outcome.unwrap_or(Err(Error::StepAborted))
}

/// Makes one call outside a step, and checks its outcome. It gives the contributors, if this worker is still a member.
pub(super) fn call_between_steps(process: &Process<'_>) -> Result<Option<Arc<Team>>> {
    let outcome = call_world(process, |call, team| {
        let try_once = |team: &Arc<Team>, retry| {
            let part = |part| exchange(process, (call, retry, part), team, |_, _| true);
            match part(Exchange::Data) {
                Try::Held { outcome, .. } => {
                    Try::Held { outcome, sure: matches!(part(Exchange::Barrier), Try::Held { .. }) }
                }
                failed => failed,
            }
        };
        let team = outside_step(process, call, "call", team, try_once)?.map(|(_, team)| team);
        Ok(team.inspect(|team| process.touch(|worker, ledger, _| ledger.check_outcome(worker.name(), call, team))))
    });
    outcome.unwrap_or(Ok(None))
}

/// Runs `run` as the next call of all members. `None` if this worker is not one.
fn call_world<T>(process: &Process<'_>, run: impl FnOnce(CallId, Arc<Team>) -> T) -> Option<T> {
    let team = process.with(|core| Team::new("world", core.base()?.members.clone(), core.own()))?;
    let lane_team = LaneTeam { lane: WORLD, team: Arc::new(team) };
    Some(process.while_waiting(Wait::Lane(WORLD), || {
        let (call, team) = process.with(|core| core.open_call(&lane_team, "call", None));
        let outcome = run(call, team);
        process.with(|core| core.close_call(call));
        outcome
    }))
}

/// Sends this worker's state to `team`, and waits for theirs.
fn exchange(
    process: &Process<'_>,
    label @ (call, ..): (CallId, Retry, Exchange),
    team: &Team,
    mut is_ready: impl FnMut(&mut Worker, &mut Ledger) -> bool,
) -> Try<Vec<u64>> {
    let tried = process.wait(|worker, ledger, peers, waited| {
        if worker.core.stop(call).is_some() || !call.scope.after && std::mem::take(&mut worker.vetoes) {
            return Some(Try::BrokenOff { failed_link: None });
        }
        if !is_ready(worker, ledger) {
            return None;
        }
        match peers.gather(label, team, worker.state) {
            Some(Ok(states)) => Some(Try::Held { outcome: Ok(states), sure: false }),
            Some(Err(failed_link)) => Some(Try::BrokenOff { failed_link: Some(failed_link) }),
            None if waited > PATIENCE => Some(Try::Failed(Error::Unreachable("a call has moved no data".into()))),
            None => {
                worker.core.set_stuck(call, !waited.is_zero());
                None
            }
        }
    });
    process.touch(|worker, _, _| worker.core.set_stuck(call, false));
    tried
}
