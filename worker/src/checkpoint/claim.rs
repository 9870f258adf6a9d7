//! Which run of a job may write to a directory.
//!
//! A run makes its checkpoints in `.writing-RUN`. It removes every other run's folder of that kind, so a writer from
//! before can no longer finish. Each of its members locks a file in that folder, which shows that the run is alive.

use std::fs::{self, File, TryLockError};
use std::io;
use std::path::{Path, PathBuf};

use reknit_collectives::Unshared;
use reknit_protocol::RunId;

use super::directory::{Directory, names};

const DRAFTS: &str = ".writing-";
const ALIVE: &str = "alive-";

#[derive(Debug, thiserror::Error)]
pub enum Unclaimed {
    #[error("another run is using it, with the process {0}. Stop that one, or give this one another --checkpoint-dir")]
    InUse(String),
    #[error(transparent)]
    Io(#[from] io::Error),
}

/// A member's lock. The kernel gives it up when the process ends.
pub struct Claim {
    pub run: RunId,
    _lock: Unshared<File>,
}

/// This process, as `PID@HOST`.
fn own_name() -> String {
    format!("{}@{}", std::process::id(), rustix::system::uname().nodename().to_string_lossy())
}

/// Another process that is alive in the run of `drafts`. A file system without locks shows none.
fn live_member(drafts: &Path) -> Option<String> {
    let is_locked = |name: &str| {
        let file = File::options().read(true).write(true).open(drafts.join(name));
        file.is_ok_and(|file| matches!(file.try_lock(), Err(TryLockError::WouldBlock)))
    };
    let members = names(drafts).ok()?.into_iter().filter(|name| name.starts_with(ALIVE) && is_locked(name));
    members.map(|name| name[ALIVE.len()..].to_owned()).find(|member| *member != own_name())
}

impl Directory {
    pub(super) fn drafts(&self, run: RunId) -> PathBuf {
        self.0.join(format!("{DRAFTS}{:016x}", run.0))
    }

    /// Makes `run` the one that may write here. Only the `heir` of a lost run takes that right from live processes:
    /// they are members of that run that are frozen or cut off.
    pub fn claim(&self, run: RunId, heir: bool) -> Result<Claim, Unclaimed> {
        fs::create_dir_all(&self.0)?;
        // Of two runs that start together, one comes first. A frozen process must not hold up all others.
        let turn = Unshared::new(File::open(&self.0)?);
        super::lock_within(turn.get(), std::time::Duration::from_secs(1));
        let own = self.drafts(run);
        let others = names(&self.0)?.into_iter().filter(|name| name.starts_with(DRAFTS)).map(|name| self.0.join(name));
        let others: Vec<_> = others.filter(|other| *other != own).collect();
        if let Some(member) = others.iter().filter(|_| !heir).find_map(|other| live_member(other)) {
            return Err(Unclaimed::InUse(member));
        }
        for other in others {
            // Moved first, which is one step.
            let aside = self.0.join(format!("{DRAFTS}old-{:016x}", crate::random()));
            let _ = fs::rename(&other, &aside).and_then(|()| fs::remove_dir_all(aside));
        }
        fs::create_dir_all(&own)?;
        let path = own.join(format!("{ALIVE}{}", own_name()));
        let lock = Unshared::new(File::options().read(true).append(true).create(true).open(path)?);
        let _ = lock.get().try_lock_shared();
        Ok(Claim { run, _lock: lock })
    }

    /// Whether `run` has the last claim.
    pub fn is_claimed_by(&self, run: RunId) -> bool {
        self.drafts(run).is_dir()
    }

    /// Gives up `run`'s claim, and removes what its dead writers have left.
    pub fn release(&self, run: RunId) {
        let _ = fs::remove_dir_all(self.drafts(run));
    }

    /// Fails if a folder cannot be renamed here, as on a mounted bucket. A full disk is left to the writes.
    pub fn check_renames(&self) -> io::Result<()> {
        let [before, after] = [(); 2].map(|()| self.0.join(format!(".probe-{:016x}", crate::random())));
        let made = fs::create_dir(&before).and_then(|()| fs::write(before.join("file"), []));
        let renamed = made.map_or(Ok(()), |()| fs::rename(&before, &after));
        [before, after].iter().for_each(|probe| drop(fs::remove_dir_all(probe)));
        renamed.map_err(|error| {
            io::Error::other(format!("a folder cannot be renamed there ({error}); choose a file system that can"))
        })
    }
}
