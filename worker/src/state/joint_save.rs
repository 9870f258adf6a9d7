//! A checkpoint that all members wait for.

use std::sync::Arc;

use reknit_protocol::Trouble;

use super::checkpoint::Origin;
use super::digests::Digests;
use super::keeper::Keeper;
use super::tensors::State;
use crate::error::{Error, Result};
use crate::group::{Group, Groups, Members, gather_notes};
use crate::host::Host;

/// A directory that hangs on this many members is taken to hang on all.
const MOST_HANGS: u32 = 2;

/// Has one member write a checkpoint, and the next if that one dies or fails. Gives the state's digest on a member.
pub(crate) fn save_together(
    keeper: &Keeper,
    groups: &Arc<Groups>,
    state: &dyn State,
    origin: Origin,
) -> Result<Option<u64>> {
    let outcome = take_turns(keeper, &Group::new(groups.clone(), "reknit:checkpoints", Members::All), state, &origin);
    if outcome.is_err() && groups.runtime().with(|core| core.end().is_some()) {
        keeper.save_as_orphan(origin, state);
    }
    outcome
}

fn take_turns(keeper: &Keeper, group: &Group, state: &dyn State, origin: &Origin) -> Result<Option<u64>> {
    if group.bind("save")?.is_none() {
        return Ok(None);
    }
    let (runtime, group, digest) = (group.runtime(), &group.usable_in_batches(), Digests::of(state)?.whole());
    let waiting = runtime.wait_for_one(keeper.checkpoints().map(|_| "writes a checkpoint"));
    // Whoever gets through this is a member now, and its earlier checkpoints will not land after this one.
    keeper.checkpoints().iter().for_each(|checkpoints| checkpoints.wait());
    let Some(members) = gather_notes(group, &(digest, keeper.checkpoints().is_some()))? else { return Ok(None) };
    drop(waiting);

    let holders = |digest| members.iter().filter(|(_, (other, _))| *other == digest).count();
    // Before the first step, the job's state is rank 0's.
    let has_begun = runtime.with(|core| core.has_committed());
    let digests = members.iter().rev().map(|(_, (digest, _))| *digest);
    let truth = digests.max_by_key(|&digest| if has_begun { holders(digest) } else { 0 });
    if holders(digest) < members.len() {
        keeper.owe_audit();
    }
    if has_begun && truth != Some(digest) {
        let name = runtime.name();
        tracing::warn!("{name}: its state differs from that of the others, so theirs is saved at {}", origin.position);
    }
    let mut failure = Error::Invalid("this job has no checkpoint directory; give it checkpoint_dir".into());
    let mut hangs = 0;
    for (writer, _) in members.iter().filter(|(_, (digest, is_durable))| Some(*digest) == truth && *is_durable) {
        let checkpoints = keeper.checkpoints().filter(|_| *writer == runtime.name());
        let _waiting = runtime.wait_for_one(checkpoints.map(|_| "writes a checkpoint"));
        let outcome = match checkpoints {
            // The job is about to resume from one of those.
            Some(checkpoints) if checkpoints.had_any() && origin.trail.is_none() => Some(Ok(())),
            Some(checkpoints) => Some(checkpoints.write(keeper.snapshot(origin.clone(), state)?)),
            None => None,
        };
        let Some(outcomes) = gather_notes(group, &outcome)? else { return Ok(None) };
        let why = match outcomes.into_iter().find_map(|(_, outcome)| outcome) {
            Some(Ok(())) => return Ok(Some(digest)),
            Some(Err(why)) => why,
            None => Trouble::Error(format!("{writer} was lost while it wrote the checkpoint")),
        };
        hangs += u32::from(matches!(why, Trouble::Hung(_)));
        failure = Error::System(why.into_text());
        if hangs == MOST_HANGS {
            break;
        }
    }
    Err(failure)
}
