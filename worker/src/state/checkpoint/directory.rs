//! A directory of checkpoints, each named for its position.
//!
//! A checkpoint is made in its run's folder of drafts, and renamed into place when it is whole.

use std::fs::{self, File};
use std::io;
use std::path::{Path, PathBuf};

use reknit_protocol::{Position, RunId};
use rustix::fs::{CWD, RenameFlags, renameat_with};

use super::claim::{self, Claim, Unclaimed, names};
use super::format::{self, Manifest, Unreadable};
use super::origin::{Origin, Resume};
use crate::random::random;
use crate::state::tensors::Tensors;

const KEPT: usize = 3;

#[derive(Clone, Debug)]
pub struct Directory(PathBuf);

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
    pub fn new(path: PathBuf) -> Directory {
        Directory(path)
    }

    pub fn path(&self) -> &Path {
        &self.0
    }

    pub fn drafts(&self, run: RunId) -> PathBuf {
        claim::drafts(&self.0, run)
    }

    pub fn claim(&self, run: RunId, follows_loss: bool) -> Result<Claim, Unclaimed> {
        Claim::take(&self.0, run, follows_loss)
    }

    /// Whether `run` has the last claim.
    pub fn is_claimed_by(&self, run: RunId) -> bool {
        self.drafts(run).is_dir()
    }

    /// Fails if a folder cannot be renamed here, as on a mounted bucket. A full disk is left to the writes.
    pub fn check_renames(&self) -> io::Result<()> {
        let [before, after] = [(); 2].map(|()| self.0.join(format!(".probe-{:016x}", random())));
        let made = fs::create_dir(&before).and_then(|()| fs::write(before.join("file"), []));
        let renamed = made.map_or(Ok(()), |()| fs::rename(&before, &after));
        [before, after].iter().for_each(|probe| drop(fs::remove_dir_all(probe)));
        renamed.map_err(|error| {
            io::Error::other(format!("a folder cannot be renamed there ({error}); choose a file system that can"))
        })
    }

    pub fn folder(&self, position: Position) -> PathBuf {
        self.0.join(name_of(position))
    }

    /// The newest first.
    pub fn positions(&self) -> io::Result<Vec<Position>> {
        let mut positions: Vec<_> = names(&self.0)?.iter().filter_map(|name| position_of(name)).collect();
        positions.sort_by(|a, b| b.cmp(a));
        Ok(positions)
    }

    /// What the manifests that can be read say, the newest first.
    pub fn origins(&self) -> impl Iterator<Item = Origin> {
        let positions = self.positions().unwrap_or_default().into_iter();
        positions.filter_map(|position| Some(Manifest::read(&self.folder(position)).ok()?.origin))
    }

    /// The newest whole checkpoint of those that are fittest to resume from.
    pub fn to_resume_from(&self) -> Result<Option<Origin>, String> {
        let is_present = |resume| self.origins().any(|origin| origin.resume == resume);
        let newest = |resume| {
            self.newest(|manifest, folder| match manifest.origin.resume == resume {
                true => manifest.verify(folder).map(|()| Some(manifest.origin)),
                false => Ok(None),
            })
        };
        match newest(Resume::Always)? {
            None if is_present(Resume::IfNoOther) => newest(Resume::IfNoOther),
            None if is_present(Resume::Never) => Err(format!(
                "the only checkpoint in {} was written before a step's update was finished. reknit.load reads it; to \
                 start afresh, remove it",
                self.0.display()
            )),
            found => Ok(found),
        }
    }

    /// What `open` makes of the newest checkpoint that is whole, and that it wants. Damaged ones are logged, and are
    /// an error if there is no other.
    pub fn newest<T>(
        &self,
        open: impl Fn(Manifest, &Path) -> Result<Option<T>, Unreadable>,
    ) -> Result<Option<T>, String> {
        let mut has_damaged = false;
        let positions = self.positions().map_err(|error| format!("cannot read {}: {error}", self.0.display()))?;
        for &position in &positions {
            let folder = self.folder(position);
            let manifest = Manifest::read(&folder).and_then(|manifest| match manifest.origin.position == position {
                true => Ok(manifest),
                false => Err(Unreadable::Damaged(format!("it holds {}", manifest.origin.position))),
            });
            match manifest.and_then(|manifest| open(manifest, &folder)) {
                Ok(None) => {}
                Ok(opened) => return Ok(opened),
                Err(error @ Unreadable::Damaged(_)) => {
                    has_damaged = true;
                    tracing::error!(
                        "cannot use the checkpoint {}: {error}. Falling back to the one before",
                        folder.display()
                    );
                }
                Err(error) => return Err(format!("cannot use the checkpoint {}: {error}", folder.display())),
            }
        }
        match has_damaged {
            false => Ok(None),
            true => Err(format!(
                "every checkpoint in {} that a job can use is damaged. To start afresh, remove them",
                self.0.display()
            )),
        }
    }

    /// Adds a checkpoint, and then removes old ones. A failure leaves everything as it was.
    pub fn add(&self, run: RunId, origin: Origin, tensors: &Tensors) -> io::Result<PathBuf> {
        let (position, drafts) = (origin.position, self.drafts(run));
        let (name, folder) = (|position| format!("{}.{:016x}", name_of(position), random()), self.folder(position));
        let draft = drafts.join(name(position));
        // A writer that has died has left its draft.
        for earlier in names(&drafts)? {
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
        // A later checkpoint is either damaged, and is left alone, or one that this run chose not to resume from.
        let later = self.origins().take_while(|origin| origin.position > position);
        let passed_over: Vec<_> = later.filter(|one| one.resume != Resume::Always).map(|one| one.position).collect();
        let anchor = self.origins().find(|origin| origin.position <= position && origin.resume == Resume::Always);
        let expired = self.positions()?.into_iter().filter(|&old| old <= position).skip(KEPT);
        for old in expired.filter(|&old| anchor.as_ref().is_none_or(|anchor| anchor.position != old)).chain(passed_over)
        {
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
            let origin = Origin { job: "job".into(), position: at(index), ..Origin::default() };
            directory.add(RunId(run), origin, &[("run".into(), vec![run].into())].into())
        };
        directory.claim(RunId(1), false).unwrap();
        assert!([1, 2, 3, 10].into_iter().all(|index| add(1, index).is_ok()));
        directory.claim(RunId(2), false).unwrap();
        assert!(add(1, 11).is_err() && add(2, 10).is_ok());
        assert_eq!(directory.positions().unwrap(), [10, 3, 2].map(at));
        let newest = directory.newest(|manifest, folder| manifest.load(folder).map(Some)).unwrap().unwrap();
        assert_eq!(newest["run"].to_vec::<u64>().unwrap(), [2]);
    }
}
