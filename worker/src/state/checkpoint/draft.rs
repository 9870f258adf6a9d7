//! A checkpoint that is being written. Each writer adds its part, and whoever finds all of them there completes it.
//!
//! A part's index appears, by a rename, only once its file is synced. So the indexes show what is safely there.

use std::collections::{BTreeMap, BTreeSet};
use std::fs::{self, File};
use std::io::{self, ErrorKind};
use std::path::{Path, PathBuf};

use reknit_protocol::RunId;
use serde::{Deserialize, Serialize};

use super::claim::names;
use super::format::{Cutting, Manifest};
use super::origin::Origin;
use super::part::{Contents, Part, file_name};

const INDEX: &str = ".json";

/// A copy of a member's part of the state, ready to be written.
pub(crate) struct Snapshot {
    pub run: RunId,
    pub origin: Origin,
    /// It is the same on all writers of this try at the checkpoint.
    pub draft: u64,
    /// This part's number, and how many parts there are. Without that, each writer adds what is still missing.
    pub number: usize,
    pub parts: Option<usize>,
    /// A digest of what the parts must have in common in order to fit together.
    pub digest: u64,
    pub sharded: BTreeMap<String, Cutting>,
    pub contents: Contents,
}

#[derive(Serialize, Deserialize)]
struct Index {
    part: Part,
    pieces: BTreeMap<String, BTreeSet<usize>>,
    digest: u64,
}

pub struct Draft(pub PathBuf);

fn has_piece(indexes: &[Index], state: &str, piece: usize) -> bool {
    indexes.iter().any(|index| index.pieces.get(state).is_some_and(|pieces| pieces.contains(&piece)))
}

impl Draft {
    fn index_names(&self) -> io::Result<Vec<String>> {
        Ok(BTreeSet::from_iter(names(&self.0)?).into_iter().filter(|name| name.ends_with(INDEX)).collect())
    }

    fn indexes(&self) -> io::Result<Vec<Index>> {
        self.index_names()?.iter().map(|name| Ok(serde_json::from_slice(&fs::read(self.0.join(name))?)?)).collect()
    }

    /// Writes the snapshot's part, and gives its size. A failure leaves nothing of it.
    pub fn add(&self, snapshot: &mut Snapshot) -> io::Result<u64> {
        // Its parent is not made again: a later run has removed that, so that this one cannot finish.
        fs::create_dir(&self.0)
            .or_else(|error| if error.kind() == ErrorKind::AlreadyExists { Ok(()) } else { Err(error) })?;
        let Contents { mut entries, pieces } = std::mem::take(&mut snapshot.contents);
        if snapshot.parts.is_none() {
            // These writers may have heard of different views, and so have the same rank.
            while let Err(error) = File::create_new(self.0.join(file_name(Some(snapshot.number)))) {
                snapshot.number += if error.kind() == ErrorKind::AlreadyExists { 1 } else { return Err(error) };
            }
            let present = self.indexes()?;
            entries.retain(|(entry, _)| match &entry.piece {
                Some((state, piece)) => !has_piece(&present, state, *piece),
                None => present.is_empty(),
            });
        }
        let file = self.0.join(file_name(Some(snapshot.number)));
        let unfinished = file.with_extension("index");
        let written = Part::write(&self.0, snapshot.number, &entries).and_then(|part| {
            let bytes = part.bytes;
            fs::write(&unfinished, serde_json::to_vec(&Index { part, pieces, digest: snapshot.digest })?)?;
            File::open(&unfinished)?.sync_all()?;
            fs::rename(&unfinished, file.with_extension(&INDEX[1..])).map(|()| bytes)
        });
        written.inspect_err(|_| {
            let _ = (fs::remove_file(&file), fs::remove_file(&unfinished));
            // Other writers may be about to use an empty folder.
            let _ = (snapshot.parts == Some(1)).then(|| fs::remove_dir(&self.0));
        })
    }

    /// If all parts are there, moves the draft to `own` and adds the manifest. Only one writer gets `true`.
    pub fn complete(&self, snapshot: &Snapshot, own: &Path) -> io::Result<bool> {
        match self.is_whole(snapshot).and_then(|is_whole| is_whole.then(|| fs::rename(&self.0, own)).transpose()) {
            Ok(Some(())) => {}
            Ok(None) => return Ok(false),
            // Another writer has been faster, unless the run's whole folder is gone.
            Err(error) if error.kind() == ErrorKind::NotFound && self.0.parent().is_some_and(Path::is_dir) => {
                return Ok(false);
            }
            Err(error) => return Err(error),
        }
        let draft = Draft(own.into());
        let indexes = draft.indexes()?;
        if indexes.iter().any(|index| index.digest != snapshot.digest) {
            return Err(io::Error::other("the states of its writers differ"));
        }
        draft.index_names()?.iter().try_for_each(|name| fs::remove_file(own.join(name)))?;
        // Writers that add what is missing may do so at the same time, on a file system without locks.
        let (mut parts, mut seen) = (Vec::from_iter(indexes.into_iter().map(|index| index.part)), BTreeSet::new());
        parts.iter_mut().for_each(|part| part.entries.retain(|entry| seen.insert(entry.key())));
        Manifest { origin: snapshot.origin.clone(), sharded: snapshot.sharded.clone(), parts }.write(own).map(|()| true)
    }

    fn is_whole(&self, snapshot: &Snapshot) -> io::Result<bool> {
        let Some(parts) = snapshot.parts else {
            let (indexes, mut states) = (self.indexes()?, snapshot.sharded.iter());
            return Ok(states.all(|(state, cut)| (0..cut.pieces).all(|piece| has_piece(&indexes, state, piece))));
        };
        Ok(self.index_names()?.len() == parts)
    }
}
