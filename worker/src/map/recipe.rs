//! A map from its start to its results.

use std::ops::Range;
use std::panic::Location;

use super::packing::Value;
use super::run::Run;
use super::settings::Map;
use crate::error::Failure;
use crate::loops::{Loops, OpenLoop};
use crate::round::Length;
use crate::state::State;

/// [`Job::map`](crate::Job::map).
#[track_caller]
pub fn map<S: State>(
    loops: &Loops,
    map: Map,
    state: &mut S,
    mut work: impl FnMut(&S, Range<u64>) -> Result<Value, Failure>,
) -> Result<Option<Vec<Value>>, Failure> {
    let (site, call, settings) = (map.site(), ("map", Location::caller()), [("map".into(), map.describe())].into());
    let mut run = Run::new(map, loops.groups().clone())?;
    let mut top_level =
        (!loops.in_loop()).then(|| OpenLoop::new(loops, site, call, Length::UntilDone, settings)).transpose()?;
    loop {
        if let Some(open) = &mut top_level {
            let Some(round) = open.begin(state)? else { return Ok(None) };
            if round.commit()?.is_none() {
                continue;
            }
        }
        match run.round(|samples| work(state, samples)) {
            Ok(Some(false)) => {}
            Ok(Some(true)) => break,
            Ok(None) if top_level.is_some() => {}
            Ok(None) => return Ok(None),
            Err(error) => {
                top_level.iter().for_each(|open| open.rescue(state, true));
                return Err(run.into_results().err().unwrap_or(error.into()));
            }
        }
    }
    // So that the world's members are those that are left.
    loops.world().barrier()?;
    run.into_results().map(Some)
}
