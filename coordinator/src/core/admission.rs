//! What a worker without a seat is told: that it is a candidate, or why the job has no use for it.

use reknit_protocol::{Dismissal, Incarnation};

use super::actions::Actions;
use super::custody::Custody;
use super::roster::{Roster, Worker};
use crate::record::{Fate, Record};

/// Tells `id` what becomes of it, unless it has a seat or knows already.
pub fn answer(
    id: Incarnation,
    job: &str,
    record: &Record,
    roster: &mut Roster,
    custody: &Custody,
    actions: &mut Actions,
) {
    let Some(worker) = roster.get(id).filter(|worker| !worker.is_seated()) else { return };
    // A dismissal would close the link on which it is about to name its diverged tensors.
    if worker.has_lost_replica() && custody.awaits_tensor_digests(id) {
        return;
    }
    // Founders hear nothing until their view is stored.
    let may_be_founder = record.fate == Fate::Unformed && !worker.is_dropped();
    let dismissal = dismissal(worker, custody.has_checkpoint_directory(id), job, record);
    let refusal = || refusal_of_size(worker, job, roster).or_else(|| refusal_of_directory(worker, roster, custody));
    if let Some(dismissal) = dismissal.or_else(refusal) {
        roster.dismiss(id, dismissal, actions);
    } else if !may_be_founder && !worker.is_candidate() {
        roster.make_candidate(id, actions);
    }
}

fn dismissal(worker: &Worker, has_checkpoint_directory: bool, job: &str, record: &Record) -> Option<Dismissal> {
    let afresh = || format!("To start afresh under that name, run `reknit forget {job} --coordinator ADDR`");
    let own_run = worker.memory().and_then(|memory| memory.run);
    let is_of_another_run = own_run.is_some_and(|run| run != record.run || record.fate == Fate::Unformed);
    let may_restore = has_checkpoint_directory && (matches!(record.fate, Fate::Lost(_)) || record.after_loss.is_some());
    Some(match &record.fate {
        _ if is_of_another_run && record.after_loss.is_none() => Dismissal::StateLost(format!(
            "the coordinator has no record of the job {job:?} that this worker was part of: it has been restarted \
             without --etcd, or the job has been forgotten"
        )),
        _ if is_of_another_run && !may_restore => {
            Dismissal::StateLost(format!("job {job:?} has gone back to a checkpoint; start this worker again"))
        }
        Fate::Failed(reason) => {
            Dismissal::StateLost(format!("job {job:?} has failed: {reason}. {}, which keeps its checkpoints", afresh()))
        }
        Fate::Lost(reason) if !may_restore => {
            Dismissal::StateLost(format!("job {job:?} has lost its state: {reason}. {}", afresh()))
        }
        Fate::Complete => Dismissal::Released(format!("job {job:?} is already complete. {}", afresh())),
        _ if worker.is_draining() => Dismissal::Released("drained".into()),
        _ if worker.has_lost_replica() => {
            let replica = worker.profile().replica_name();
            Dismissal::ReplicaDropped(format!("the replica {replica} has been dropped from job {job:?}"))
        }
        _ => return None,
    })
}

/// The job's replica size is that of its members that are present, or else that of the other workers that wait.
fn refusal_of_size(worker: &Worker, job: &str, roster: &Roster) -> Option<Dismissal> {
    let is_waiting = |other: &&Worker| other.id() != worker.id() && !other.is_dropped() && !other.has_lost_replica();
    let other =
        roster.members().find(|member| member.is_connected()).or_else(|| roster.connected().find(is_waiting))?;
    let (own, size) = (worker.profile().replica_size(), other.profile().replica_size());
    (own != size).then(|| {
        Dismissal::Refused(format!(
            "{} has the replica size {own}, and job {job:?} has {size}. Start it with --replica-size {size}",
            worker.name()
        ))
    })
}

/// A checkpoint needs a part from each rank.
fn refusal_of_directory(worker: &Worker, roster: &Roster, custody: &Custody) -> Option<Dismissal> {
    let own = custody.has_checkpoint_directory(worker.id());
    let mut siblings = roster.replica_of(worker.id()).filter(|&other| roster.is_connected(other));
    siblings.any(|other| custody.has_checkpoint_directory(other) != own).then(|| {
        Dismissal::Refused(format!(
            "only some ranks of the replica {} have a checkpoint directory. Each saves its own shards, so give it to all",
            worker.profile().replica_name()
        ))
    })
}
