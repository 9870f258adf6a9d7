//! Work that one member, or one replica, does for all, whoever dies.

use reknit_collectives::Tensor;
use reknit_protocol::Member;

use crate::error::{Error, Result};
use crate::group::Group;
use crate::runtime::Siblings;

/// [`Job::once`](crate::Job::once), among the members of `group`.
pub(crate) fn once<T, E: From<Error>>(group: &Group, action: impl FnOnce() -> Result<T, E>) -> Result<Option<T>, E> {
    let mut outcome = None;
    run_once(group, false, || Ok(outcome.insert(action()).is_ok()))?;
    outcome.transpose()
}

/// The names of the first replica that has not `failed`, or only that of its first rank.
fn runners(members: &[Member], on_all_ranks: bool, failed: &[String]) -> Option<Vec<String>> {
    let mut replicas = members.chunk_by(|a, b| a.profile.is_in_replica_of(&b.profile));
    let replica = replicas.find(|ranks| ranks.iter().all(|rank| !failed.iter().any(|name| name == rank.name())))?;
    Some(replica.iter().take(if on_all_ranks { usize::MAX } else { 1 }).map(|rank| rank.name().into()).collect())
}

/// Runs `action` on one replica after another, until it gives `true` there. If it gives an error, this member returns
/// that at once, without telling the others.
pub fn run_once(group: &Group, on_all_ranks: bool, action: impl FnOnce() -> Result<bool>) -> Result<()> {
    let (runtime, mut action, mut succeeded, mut failed) = (group.runtime(), Some(action), false, Vec::new());
    let process = std::process::id();
    while let Some(team) = group.bind("once")?.and_then(|bound| bound.team()) {
        let Some(runners) = runners(team.members(), on_all_ranks, &failed) else { break };
        let runs = runners.iter().any(|runner| runner == runtime.name());
        let waiting = runtime.wait_for_one(runs.then_some("runs once()"));
        if let Some(action) = action.take_if(|_| runs) {
            let outcome = action();
            // A child that `action` has forked must not write to its parent's sockets.
            if std::process::id() != process {
                std::mem::forget(waiting);
                return outcome
                    .and(Err(Error::Invalid("a forked process cannot use its parent's job or groups".into())));
            }
            succeeded = outcome?;
            if on_all_ranks && succeeded {
                Siblings(runtime).pass()?;
            } else if on_all_ranks && !Siblings(runtime).meet_after_failure()? {
                runtime.leave();
                return Ok(());
            }
        }
        let own = Tensor::from(vec![u8::from(runs && succeeded)]);
        let Some(reports) = group.uncounted(|| group.all_gather_named("once", &own))? else { break };
        if reports.iter().filter(|report| report.as_bytes() == Some(&[1])).count() >= runners.len() {
            break;
        }
        failed.extend(runners);
    }
    Ok(())
}
