//! Checkpoints that all members wait for: those that the program asks for, and the one at the end of a loop.

use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use reknit_protocol::{Place, Position, Trouble};
use serde::Serialize;
use serde::de::DeserializeOwned;

use super::State;
use super::audit::Digests;
use crate::checkpoint::{Origin, Resume, Tensors};
use crate::station::Station;
use crate::{Error, Group, Members, Result, Tensor};

/// Stands for a `save` outside any loop, which the next step supersedes.
const OUTSIDE: Position = Position { loop_number: u32::MAX, index: Position::END };

/// [`Job::save`](crate::Job::save), called from `site`.
///
/// A job that has resumed from a `save` between loops runs the code before it again, on a state that has been through
/// that code already. If that has changed the state, this gives the saved one, which must be loaded.
pub(crate) fn save(station: &Arc<Station>, state: &dyn State, site: &str) -> Result<Option<Tensors>> {
    if station.with(|core| core.in_step()) {
        return Err(Error::Invalid(
            "save() was called inside a step; call it after the commit and the optimizer".into(),
        ));
    }
    let mut origin = station.upkeep.lock().mark.clone();
    if let Some(trail) = origin.trail.as_mut().filter(|_| !station.in_loop.load(Relaxed)) {
        let visit = *station.upkeep.lock().saves.entry(site.into()).and_modify(|count| *count += 1).or_insert(1);
        let place = Some(Place { site: site.into(), visit });
        if station.upkeep.lock().restored.is_some() {
            return if trail.saved_at == place { pass_restored_save(station, state) } else { Ok(None) };
        }
        // After a `break`, no earlier checkpoint need have the loop's last steps.
        let has_left_early = origin.position.index == Position::END;
        origin.resume = if has_left_early { Resume::Always } else { Resume::IfAlone };
        origin.position.index = Position::END;
        let at_break = station.upkeep.lock().digest_at_break.filter(|_| has_left_early);
        let is_unchanged = at_break.is_some() && at_break == Some(Digests::of(state)?.whole());
        Arc::make_mut(trail).saved_at = place.filter(|_| !is_unchanged);
    }
    let position = if origin.trail.is_some() { origin.position } else { OUTSIDE };
    if origin.trail.is_none() {
        origin.resume = Resume::IfAlone;
    }
    let digest = save_together(station, state, origin)?;
    station.upkeep.lock().last_save = digest.map(|digest| (position, digest));
    Ok(None)
}

fn pass_restored_save(station: &Station, state: &dyn State) -> Result<Option<Tensors>> {
    station.with(|core| core.itinerary.pass_save());
    let Some(saved) = station.upkeep.lock().restored.take() else { return Ok(None) };
    let digest = Digests::of_tensors(&saved)?.whole();
    station.upkeep.lock().last_save = Some((OUTSIDE, digest));
    Ok((Digests::of(state)?.whole() != digest).then_some(saved))
}

/// Every member's name and note; `None` on a non-member.
fn share<T: Serialize + DeserializeOwned>(group: &Group, note: &T) -> Result<Option<Vec<(String, T)>>> {
    let bytes = Tensor::from(postcard::to_stdvec(note).expect("plain data always serialises into a vector"));
    let Some(notes) = group.usable_in_batches().all_gather(&bytes)? else { return Ok(None) };
    let decode = |(name, note): (&str, &Tensor<'_>)| {
        let note = postcard::from_bytes(note.as_bytes().unwrap_or_default());
        Ok((name.into(), note.map_err(|_| Error::Mismatch(format!("{name}'s part in a save cannot be read")))?))
    };
    notes.members().into_iter().zip(notes.iter()).map(decode).collect::<Result<_>>().map(Some)
}

/// Has one member write a checkpoint, and the next if that one dies or fails. Gives the state's digest on a member.
pub(super) fn save_together(station: &Arc<Station>, state: &dyn State, origin: Origin) -> Result<Option<u64>> {
    let outcome = take_turns(station, state, &origin);
    if outcome.is_err() && station.with(|core| core.end().is_some()) {
        station.save_as_orphan(origin, state);
    }
    outcome
}

fn take_turns(station: &Arc<Station>, state: &dyn State, origin: &Origin) -> Result<Option<u64>> {
    let group = Group::new(station.clone(), "reknit:checkpoints", Members::All);
    if group.bind("save")?.is_none() {
        return Ok(None);
    }
    let digest = Digests::of(state)?.whole();
    let waiting = station.attend(station.checkpoints.as_ref().map(|_| "writes a checkpoint"));
    // Whoever gets through this is a member now, and its earlier checkpoints will not land after this one.
    station.checkpoints.iter().for_each(|checkpoints| checkpoints.wait());
    let Some(members) = share(&group, &(digest, station.checkpoints.is_some()))? else { return Ok(None) };
    drop(waiting);

    let holders = |digest| members.iter().filter(|(_, (other, _))| *other == digest).count();
    // Before the first step, the job's state is rank 0's.
    let has_begun = station.with(|core| core.has_committed());
    let digests = members.iter().rev().map(|(_, (digest, _))| *digest);
    let truth = digests.max_by_key(|&digest| if has_begun { holders(digest) } else { 0 });
    station.upkeep.lock().owes_audit |= holders(digest) < members.len();
    if has_begun && truth != Some(digest) {
        let name = &station.config.name;
        tracing::warn!("{name}: its state differs from that of the others, so theirs is saved at {}", origin.position);
    }
    let mut failure = Error::Invalid("this job has no checkpoint directory; give it checkpoint_dir".into());
    let mut hangs = 0;
    for (writer, _) in members.iter().filter(|(_, (digest, is_durable))| Some(*digest) == truth && *is_durable) {
        let checkpoints = station.checkpoints.as_ref().filter(|_| *writer == station.config.name);
        let _waiting = station.attend(checkpoints.map(|_| "writes a checkpoint"));
        let outcome = match checkpoints {
            // The job is about to resume from one of those.
            Some(checkpoints) if checkpoints.had_any && origin.trail.is_none() => Some(Ok(())),
            Some(checkpoints) => Some(checkpoints.write(station.snapshot(origin.clone(), state)?)),
            None => None,
        };
        let Some(outcomes) = share(&group, &outcome)? else { return Ok(None) };
        let why = match outcomes.into_iter().find_map(|(_, outcome)| outcome) {
            Some(Ok(())) => return Ok(Some(digest)),
            Some(Err(why)) => why,
            None => Trouble::Error(format!("{writer} was lost while it wrote the checkpoint")),
        };
        hangs += u32::from(matches!(why, Trouble::Hung(_)));
        failure = Error::System(why.into_text());
        // A directory that hangs on two members hangs on all.
        if hangs == 2 {
            break;
        }
    }
    Err(failure)
}
