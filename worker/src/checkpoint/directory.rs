//! A directory of checkpoints, each named for its position.
//!
//! A checkpoint is made in `.writing-RUN`, and renamed into place when it is whole. A job that starts or is restored
//! removes every other run's folder of that kind, so a writer from before can no longer finish.

use std::fs::{self, File};
use std::io;
use std::path::{Path, PathBuf};

use reknit_protocol::{Position, RunId};
use rustix::fs::{CWD, RenameFlags, renameat_with};

use super::format::{self, Manifest, Origin, Tensors, Unreadable};

const KEPT: usize = 3;
const DRAFTS: &str = ".writing-";

#[derive(Clone, Debug)]
pub struct Directory(pub PathBuf);

fn name_of(Position { loop_number, index }: Position) -> String {
    match index {
        Position::END => format!("loop-{loop_number:04}-the-end"),
        index => format!("loop-{loop_number:04}-step-{index:09}"),
    }
}

fn position_of(name: &str) -> Option<Position> {
    let (loop_number, rest) = name.strip_prefix("loop-")?.split_once('-')?;
    let index = if rest == "the-end" { Position::END } else { rest.strip_prefix("step-")?.parse().ok()? };
    Some(Position { loop_number: loop_number.parse().ok()?, index }).filter(|&position| name_of(position) == name)
}

impl Directory {
    pub fn folder(&self, position: Position) -> PathBuf {
        self.0.join(name_of(position))
    }

    fn drafts(&self, run: RunId) -> PathBuf {
        self.0.join(format!("{DRAFTS}{:016x}", run.0))
    }

    fn names(&self) -> io::Result<Vec<String>> {
        fs::read_dir(&self.0)?.map(|entry| Ok(entry?.file_name().to_string_lossy().into_owned())).collect()
    }

    /// The newest first.
    pub fn positions(&self) -> io::Result<Vec<Position>> {
        let mut positions: Vec<_> = self.names()?.iter().filter_map(|name| position_of(name)).collect();
        positions.sort_by(|a, b| b.cmp(a));
        Ok(positions)
    }

    /// What `open` makes of the newest checkpoint that is whole. Damaged ones are logged; only those is an error.
    pub fn newest<T>(&self, open: impl Fn(Manifest, &Path) -> Result<T, Unreadable>) -> Result<Option<T>, String> {
        let positions = self.positions().map_err(|error| format!("cannot read {}: {error}", self.0.display()))?;
        for &position in &positions {
            let folder = self.folder(position);
            let manifest = Manifest::read(&folder).and_then(|manifest| match manifest.origin.position == position {
                true => Ok(manifest),
                false => Err(Unreadable::Damaged(format!("it holds {}", manifest.origin.position))),
            });
            match manifest.and_then(|manifest| open(manifest, &folder)) {
                Ok(opened) => return Ok(Some(opened)),
                Err(error @ Unreadable::Damaged(_)) => {
                    tracing::error!(
                        "cannot use the checkpoint {}: {error}. Falling back to the one before",
                        folder.display()
                    );
                }
                Err(error) => return Err(format!("cannot use the checkpoint {}: {error}", folder.display())),
            }
        }
        match positions.len() {
            0 => Ok(None),
            _ => Err(format!("every checkpoint in {} is damaged. To start afresh, remove them", self.0.display())),
        }
    }

    /// Makes `run` the one that may write here.
    pub fn claim(&self, run: RunId) -> io::Result<()> {
        let own = self.drafts(run);
        for other in self.names()?.iter().filter(|name| name.starts_with(DRAFTS)).map(|name| self.0.join(name)) {
            // Moved first, which is one step. Another founder may have been quicker.
            let aside = self.0.join(format!("{DRAFTS}old-{:016x}", crate::random()));
            if other != own && fs::rename(&other, &aside).is_ok() {
                let _ = fs::remove_dir_all(aside);
            }
        }
        fs::create_dir_all(own)
    }

    /// Whether `run` has the last claim.
    pub fn is_claimed_by(&self, run: RunId) -> bool {
        self.drafts(run).is_dir()
    }

    /// Gives up `run`'s claim, and removes what its dead writers have left.
    pub fn release(&self, run: RunId) {
        let _ = fs::remove_dir_all(self.drafts(run));
    }

    /// Adds a checkpoint, and then removes old ones. A failure leaves everything as it was.
    pub fn add(&self, run: RunId, origin: Origin, tensors: &Tensors) -> io::Result<PathBuf> {
        let (position, drafts) = (origin.position, self.drafts(run));
        let (name, folder) =
            (|position| format!("{}.{:016x}", name_of(position), crate::random()), self.folder(position));
        let draft = drafts.join(name(position));
        // A writer that has died has left its draft.
        for earlier in Directory(drafts.clone()).names()? {
            if earlier.split('.').next().and_then(position_of).is_some_and(|earlier| earlier < position) {
                let _ = fs::remove_dir_all(drafts.join(earlier));
            }
        }
        let added = fs::create_dir(&draft).and_then(|()| format::write(&draft, origin, tensors)).and_then(|()| {
            if renameat_with(CWD, &draft, CWD, &folder, RenameFlags::EXCHANGE).is_err() {
                // There is none to replace, or this file system cannot exchange.
                let replaced = drafts.join(name(position));
                let _ = fs::rename(&folder, &replaced);
                fs::rename(&draft, &folder).inspect_err(|_| drop(fs::rename(&replaced, &folder)))?;
                let _ = fs::remove_dir_all(replaced);
            }
            File::open(&self.0)?.sync_all()
        });
        let _ = fs::remove_dir_all(&draft);
        added?;
        // Later ones are left alone: they were damaged, or this run would have begun from them.
        for old in self.positions()?.into_iter().filter(|&old| old <= position).skip(KEPT) {
            let aside = drafts.join(name(old));
            let _ = fs::rename(self.folder(old), &aside).and_then(|()| fs::remove_dir_all(aside));
        }
        Ok(folder)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_claim_fences_the_run_before_and_only_the_last_few_are_kept() {
        let folder = tempfile::tempdir().unwrap();
        let (directory, at) = (Directory(folder.path().into()), |index| Position { loop_number: 0, index });
        let add = |run, index| {
            let origin = Origin { job: "job".into(), position: at(index), settings: Default::default() };
            directory.add(RunId(run), origin, &[("run".into(), vec![run].into())].into())
        };
        directory.claim(RunId(1)).unwrap();
        assert!([1, 2, 3, 10].into_iter().all(|index| add(1, index).is_ok()));
        directory.claim(RunId(2)).unwrap();
        assert!(add(1, 11).is_err() && add(2, 10).is_ok());
        assert_eq!(directory.positions().unwrap(), [10, 3, 2].map(at));
        let newest = directory.newest(|manifest, folder| manifest.load(folder)).unwrap().unwrap();
        assert_eq!(newest["run"].to_vec::<u64>().unwrap(), [2]);
    }
}
