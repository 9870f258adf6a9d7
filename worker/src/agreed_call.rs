//! Bringing all members to the same outcome of one collective, however its tries end.
//!
//! Inside a step the step's verdict does that. Outside, a barrier follows the data: whoever gets through it knows that
//! all members hold the result, and returns. Whoever does not asks the coordinator, which commits the call if all the
//! survivors hold the result, and otherwise has them try again.

use std::sync::Arc;

use reknit_collectives::Team;
use reknit_protocol::{Ballot, CallId, Holding, Incarnation, Retry, Ruling};

use crate::core::{Core, Stop};
use crate::error::{Error, Result};
use crate::host::{Host, ending};

/// How one try at a collective ended.
pub enum Try<T> {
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

/// Inside a step a call has one try, whose failure is a vote against the attempt.
pub fn inside_step<T>(host: &impl Host, call: CallId, tried: Try<T>) -> Result<T> {
    let (failed_link, error) = match tried {
        Try::Held { outcome, .. } => return outcome,
        Try::BrokenOff { failed_link } => (failed_link, Error::StepAborted),
        Try::Failed(error) => (None, error),
    };
    host.update(|core| {
        if let Some(Stop::Deadlock(text)) = core.stop(call) {
            return Err(Error::Mismatch(text.to_string()));
        }
        core.vote(failed_link.map_or(Ballot::No, |(peer, error)| Ballot::LinkFailed { peer, error }));
        Err(ending(core).unwrap_or(error))
    })
}

/// Outside a step a call has as many tries as it takes, the first among `team`. This gives the result with those who
/// contributed to it, or `None` if this worker has been dropped.
pub fn outside_step<T>(
    host: &impl Host,
    call: CallId,
    verb: &str,
    mut team: Arc<Team>,
    mut try_once: impl FnMut(&Arc<Team>, Retry) -> Try<T>,
) -> Result<Option<(T, Arc<Team>)>> {
    let mut retry = Retry::default();
    let outcome = loop {
        let (held, holding) = match try_once(&team, retry) {
            Try::Held { outcome, sure: true } => break outcome,
            Try::Held { outcome, .. } => (Some(outcome), Holding::Result),
            Try::BrokenOff { failed_link } => (None, Holding::Nothing { retry, failed_link }),
            // The others cannot finish without this worker's part, and trying again would fail again.
            Try::Failed(error) => return Err(host.fail(error)),
        };
        match (ask_for_ruling(host, call, holding)?, held) {
            (None, _) => return Ok(None),
            (Some((Ruling::Commit, _)), Some(outcome)) => break outcome,
            (Some((Ruling::Commit, _)), None) => {
                return Err(Error::Mismatch(format!("the others went on without this worker's {verb}")));
            }
            (Some((Ruling::Retry { retry: next, .. }, left)), _) => (team, retry) = (left, next),
        }
    };
    outcome.map(|value| Some((value, team)))
}

/// The coordinator's ruling, or `None` if this worker has been dropped.
fn ask_for_ruling(host: &impl Host, call: CallId, holding: Holding) -> Result<Option<(Ruling, Arc<Team>)>> {
    let mut holding = Some(holding);
    let poll = |core: &mut Core| match (core.poll_ruling(call), core.stop(call)) {
        (Some(ruling), _) => Some(Ok(Some(ruling))),
        (_, Some(Stop::Dropped)) => Some(ending(core).map_or(Ok(None), Err)),
        (_, Some(Stop::Deadlock(text))) => Some(Err(Error::Mismatch(text.to_string()))),
        _ => holding.take().and_then(|holding| {
            core.ask_for_ruling(call, holding);
            None
        }),
    };
    host.block(poll, |core| core.set_stuck(call, true))
}
