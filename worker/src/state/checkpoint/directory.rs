//! A directory of checkpoints, each named for its position.
//!
//! A checkpoint is made in its run's folder of drafts, and renamed into place when it is whole.

use std::fs::{self, File};
use std::io;
use std::path::{Path, PathBuf};

use reknit_protocol::{Position, RunId};
use rustix::fs::{CWD, RenameFlags, renameat_with};

use super::claim::{self, Claim, Unclaimed, names};
use super::draft::{Draft, Payload, Snapshot};
use super::format::Manifest;
use super::origin::{Origin, Resume};
use super::part::Unreadable;
use crate::random::random;

/// Which checkpoints stay: the last few, and those at every so many steps of a loop.
#[derive(Clone, Copy, Debug)]
pub struct Retention {
    pub last: usize,
    pub every: Option<u64>,
}

impl Retention {
    pub fn is_for_good(&self, index: u64) -> bool {
        self.every.is_some_and(|every| (1..Position::END).contains(&index) && index.is_multiple_of(every))
    }
}

/// What the writing of one part has come to.
pub struct Added {
    pub bytes: u64,
    /// Whether this writer has made the checkpoint visible, because its part was the last.
    pub is_complete: bool,
}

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

    /// A number that is the same for all members of `run` that see this very directory. The first to ask draws it.
    pub fn identity(&self, run: RunId) -> io::Result<u64> {
        let (drafts, drawn) = (self.drafts(run), random());
        let (folder, own) = (drafts.join("identity"), drafts.join(format!("identity-{drawn}")));
        if !folder.exists() {
            // A folder is never renamed onto one that is not empty.
            fs::create_dir(&own).and_then(|()| fs::write(own.join(drawn.to_string()), []))?;
            let _ = fs::rename(&own, &folder).or_else(|_| fs::remove_dir_all(&own));
        }
        names(&folder)?.iter().find_map(|name| name.parse().ok()).ok_or_else(|| io::ErrorKind::NotFound.into())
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

    /// Checks a checkpoint's files. The founders of `run` share that work: each begins at another part, and leaves a
    /// mark for those that it has found whole.
    fn verify_for(&self, run: RunId, manifest: &Manifest, folder: &Path) -> Result<(), Unreadable> {
        let (earlier, later) = manifest.parts.split_at(random() as usize % manifest.parts.len().max(1));
        for part in later.iter().chain(earlier) {
            let name = format!("checked-{}-{}", name_of(manifest.origin.position), part.file());
            let mark = self.drafts(run).join(name);
            if !mark.exists() {
                part.verify(folder)?;
                let _ = fs::write(mark, []);
            }
        }
        manifest.descriptors().map(drop)
    }

    /// The newest whole checkpoint of those that are fittest for `run` to resume from.
    pub fn to_resume_from(&self, run: RunId) -> Result<Option<Origin>, String> {
        let is_present = |resume| self.origins().any(|origin| origin.resume == resume);
        let newest = |resume| {
            self.newest(|manifest, folder| match manifest.origin.resume == resume {
                true => self.verify_for(run, &manifest, folder).map(|()| Some(manifest.origin)),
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

    /// Removes the drafts of `run` that are at `position` or before, and so will never be completed.
    pub fn remove_drafts(&self, run: RunId, position: Position) {
        let drafts = self.drafts(run);
        for name in names(&drafts).unwrap_or_default() {
            if name.split('.').next().and_then(position_of).is_some_and(|own| own <= position) {
                let _ = fs::remove_dir_all(drafts.join(name));
            }
        }
    }

    /// The draft that `snapshot` is a part of.
    pub fn draft(&self, snapshot: &Snapshot) -> Draft {
        Draft(self.drafts(snapshot.run).join(format!("{}.{:016x}", name_of(snapshot.origin.position), snapshot.draft)))
    }

    /// Adds a part of a checkpoint. If that is its last, the checkpoint becomes visible, and old ones are removed. A
    /// failure leaves the checkpoints as they were.
    pub(super) fn add(&self, mut snapshot: Snapshot, payload: Payload, retention: Retention) -> io::Result<Added> {
        let (run, position, draft) = (snapshot.run, snapshot.origin.position, self.draft(&snapshot));
        let (bytes, own) = (draft.add(&mut snapshot, payload)?, self.aside(run));
        let completed = draft.complete(&snapshot, &own);
        let added =
            completed.and_then(|is_complete| is_complete.then(|| self.publish(run, &own, position)).transpose());
        let _ = fs::remove_dir_all(&own);
        let is_complete = added?.is_some();
        if is_complete {
            self.remove_old(run, position, retention)?;
        }
        Ok(Added { bytes, is_complete })
    }

    /// A name among the drafts that no other writer uses or removes.
    fn aside(&self, run: RunId) -> PathBuf {
        self.drafts(run).join(format!("aside-{:016x}", random()))
    }

    fn publish(&self, run: RunId, draft: &Path, position: Position) -> io::Result<()> {
        let folder = self.folder(position);
        if renameat_with(CWD, draft, CWD, &folder, RenameFlags::EXCHANGE).is_err() {
            // There is none to replace, or this file system cannot exchange.
            let replaced = self.aside(run);
            let _ = fs::rename(&folder, &replaced);
            fs::rename(draft, &folder).inspect_err(|_| drop(fs::rename(&replaced, &folder)))?;
            let _ = fs::remove_dir_all(replaced);
        }
        File::open(&self.0)?.sync_all()
    }

    fn remove_old(&self, run: RunId, position: Position, retention: Retention) -> io::Result<()> {
        // A later checkpoint is either damaged, and is left alone, or one that this run chose not to resume from.
        let later = self.origins().take_while(|origin| origin.position > position);
        let passed_over: Vec<_> = later.filter(|one| one.resume != Resume::Always).map(|one| one.position).collect();
        let anchor = self.origins().find(|origin| origin.position <= position && origin.resume == Resume::Always);
        let stays = |old: &Position| {
            anchor.as_ref().is_some_and(|one| one.position == *old) || retention.is_for_good(old.index)
        };
        let expired = self.positions()?.into_iter().filter(|&old| old <= position).skip(retention.last);
        for old in expired.filter(|old| !stays(old)).chain(passed_over) {
            let aside = self.aside(run);
            let _ = fs::rename(self.folder(old), &aside).and_then(|()| fs::remove_dir_all(aside));
        }
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use reknit_collectives::Tensor;

    use super::super::part::Entry;
    use super::super::pipe::pipe;
    use super::*;

    const THREE: Retention = Retention { last: 3, every: None };

    fn at(index: u64) -> Position {
        Position { loop_number: 0, index }
    }

    /// Part `number` of a state that has one number for each of its `parts`.
    fn snapshot(run: u64, index: u64, number: usize, parts: usize) -> Snapshot {
        let (tensor, bytes) = (Tensor::from(vec![run; parts]).descriptor().clone(), 8 * number..8 * number + 8);
        let entry = Entry { name: "run".into(), tensor, bytes, piece: None, checksum: None };
        Snapshot {
            rank: crate::state::checkpoint::Rank { number: 0, of: 1 },
            run: RunId(run),
            origin: Origin { job: "job".into(), position: at(index), ..Origin::default() },
            draft: 0,
            number,
            parts: Some(parts),
            digest: 0,
            sharded: Default::default(),
            entries: vec![entry],
            pieces: Default::default(),
        }
    }

    fn add(directory: &Directory, snapshot: Snapshot) -> io::Result<Added> {
        let (mut inlet, outlet) = pipe(8);
        inlet.push(&snapshot.run.0.to_le_bytes(), || None).unwrap();
        directory.add(snapshot, Payload::Piped(outlet), THREE)
    }

    fn newest(directory: &Directory) -> Vec<u64> {
        let tensors = directory.newest(|manifest, folder| manifest.load(folder, |_| true).map(Some));
        tensors.unwrap().unwrap()["run"].to_vec().unwrap()
    }

    #[test]
    fn a_claim_fences_the_run_before_and_only_the_last_few_are_kept() {
        let folder = tempfile::tempdir().unwrap();
        let directory = Directory(folder.path().into());
        let add = |run, index| add(&directory, snapshot(run, index, 0, 1));
        directory.claim(RunId(1), false).unwrap();
        assert!([1, 2, 3, 10].into_iter().all(|index| add(1, index).is_ok()));
        directory.claim(RunId(2), false).unwrap();
        assert!(add(1, 11).is_err() && add(2, 10).is_ok());
        assert_eq!(directory.positions().unwrap(), [10, 3, 2].map(at));
        assert_eq!(newest(&directory), [2]);
    }

    #[test]
    fn a_checkpoint_appears_with_its_last_part_if_the_parts_fit() {
        let folder = tempfile::tempdir().unwrap();
        let directory = Directory(folder.path().into());
        directory.claim(RunId(1), false).unwrap();
        for number in [2, 0, 1] {
            assert_eq!(directory.positions().unwrap(), []);
            assert_eq!(add(&directory, snapshot(1, 5, number, 3)).unwrap().is_complete, number == 1);
        }
        assert_eq!(newest(&directory), [1, 1, 1]);
        add(&directory, snapshot(1, 6, 0, 2)).unwrap();
        assert!(add(&directory, Snapshot { digest: 1, ..snapshot(1, 6, 1, 2) }).is_err());
        assert_eq!(directory.positions().unwrap(), [at(5)]);
    }
}
