//! Work that one member does for all, whoever dies.

use reknit_collectives::Tensor;

use crate::error::{Error, Result};
use crate::group::Group;

/// [`Job::once`](crate::Job::once), among the members of `group`.
pub(crate) fn once<T, E: From<Error>>(group: &Group, action: impl FnOnce() -> Result<T, E>) -> Result<Option<T>, E> {
    let mut outcome = None;
    run_once(group, || Ok(outcome.insert(action()).is_ok()))?;
    outcome.transpose()
}

/// Runs `action` on one member after another, until it gives `true` on one. If it gives an error, this member returns
/// that at once, without telling the others.
pub fn run_once(group: &Group, action: impl FnOnce() -> Result<bool>) -> Result<()> {
    let (runtime, mut action, mut succeeded, mut failed) = (group.runtime(), Some(action), false, Vec::new());
    let process = std::process::id();
    while group.bind("once")?.is_some() {
        let Some(runner) = group.members().into_iter().find(|member| !failed.contains(member)) else { break };
        let waiting = runtime.wait_for_one((runner == runtime.name()).then_some("runs once()"));
        if let Some(action) = action.take_if(|_| runner == runtime.name()) {
            let outcome = action();
            // A child that `action` has forked must not write to its parent's sockets.
            if std::process::id() != process {
                std::mem::forget(waiting);
                return outcome
                    .and(Err(Error::Invalid("a forked process cannot use its parent's job or groups".into())));
            }
            succeeded = outcome?;
        }
        let Some(reports) = group.all_gather_named("once", &Tensor::from(vec![u8::from(succeeded)]))? else { break };
        if reports.iter().any(|report| report.as_bytes() == Some(&[1])) {
            break;
        }
        failed.push(runner);
    }
    Ok(())
}
