//! A map from its start to its results.

use std::panic::Location;

use super::packing::Value;
use super::run::Run;
use super::settings::Map;
use super::work::Work;
use crate::error::{Error, Failure};
use crate::loops::{Loops, OpenLoop};
use crate::round::Length;
use crate::state::State;

/// [`Job::map`](crate::Job::map).
#[track_caller]
pub fn map<S: State>(
    loops: &Loops,
    map: Map,
    state: &mut S,
    mut work: Work<'_, S>,
) -> Result<Option<Vec<Value>>, Failure> {
    if map.lanes().is_some() != matches!(work, Work::Lanes(_)) {
        return Err(
            Error::Invalid("map() needs the settings of Map::over, and map_stream() of Map::streamed".into()).into()
        );
    }
    let (site, call, settings) = (map.site(), ("map", Location::caller()), [("map".into(), map.describe())].into());
    let mut run = Run::new(map, loops.groups().clone())?;
    let mut top_level =
        (!loops.in_loop()).then(|| OpenLoop::new(loops, site, call, Length::UntilDone, settings, None)).transpose()?;
    loop {
        if let Some(open) = &mut top_level {
            let Some(round) = open.begin(state, &mut |_, _, _| Ok(()))? else { return Ok(None) };
            if round.commit()?.is_none() {
                continue;
            }
        }
        match loops.world().uncounted(|| run.round(state, &mut work)) {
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
    loops.world().uncounted(|| run.into_results()).map(Some)
}
