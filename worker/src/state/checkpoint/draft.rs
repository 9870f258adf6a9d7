//! A checkpoint that is being written. Each writer adds its part, and whoever finds all of them there completes it.
//!
//! A part's index appears, by a rename, only once its file is synced. So the indexes show what is safely there.

use std::collections::{BTreeMap, BTreeSet};
use std::fs::{self, File};
use std::io::{self, ErrorKind};
use std::num::NonZeroU16;
use std::path::{Path, PathBuf};

use reknit_protocol::RunId;
use serde::{Deserialize, Serialize};

use super::claim::names;
use super::format::{Cutting, Manifest, Rank};
use super::origin::Origin;
use super::part::{Entry, Part, file_name};
use super::pipe::Outlet;

const INDEX: &str = ".json";

/// All that a member writes of a checkpoint, but for the tensors' bytes.
pub(crate) struct Snapshot {
    pub run: RunId,
    pub origin: Origin,
    /// It is the same on all writers of this try at the checkpoint.
    pub draft: u64,
    /// This part's number, and how many parts there are. Without that, each writer adds what is still missing.
    pub number: usize,
    pub parts: Option<usize>,
    pub rank: Rank,
    /// A digest of what the parts of that rank must have in common in order to fit together.
    pub digest: u64,
    pub sharded: BTreeMap<String, Cutting>,
    /// In the order of [`Entry::order`].
    pub entries: Vec<Entry>,
    /// The pieces of each sharded state that are among them, or have no tensors.
    pub pieces: BTreeMap<String, BTreeSet<usize>>,
}

impl Snapshot {
    pub fn byte_len(&self) -> usize {
        self.entries.iter().map(|entry| entry.bytes.len()).sum()
    }
}

/// Where the bytes of a snapshot are.
pub(super) enum Payload {
    Piped(Outlet),
    /// In the draft already, without an index.
    Written(io::Result<Part>),
}

#[derive(Serialize, Deserialize)]
struct Index {
    part: Part,
    pieces: BTreeMap<String, BTreeSet<usize>>,
    rank: usize,
    digest: u64,
    sharded: BTreeMap<String, Cutting>,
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

    /// Writes the file of the snapshot's part, which counts for nothing until it is [added](Self::add).
    pub(super) fn write(&self, snapshot: &mut Snapshot, outlet: Outlet) -> io::Result<Part> {
        // Its parent is not made again: a later run has removed that, so that this one cannot finish.
        fs::create_dir(&self.0)
            .or_else(|error| if error.kind() == ErrorKind::AlreadyExists { Ok(()) } else { Err(error) })?;
        if snapshot.parts.is_none() {
            // These writers may have heard of different views, and so have the same rank.
            while let Err(error) = File::create_new(self.file(snapshot)) {
                snapshot.number += if error.kind() == ErrorKind::AlreadyExists { 1 } else { return Err(error) };
            }
        }
        let present = if snapshot.parts.is_none() { self.indexes()? } else { Vec::new() };
        let is_missing = |entry: &Entry| match &entry.piece {
            Some((state, piece)) => !has_piece(&present, state, *piece),
            None => present.iter().all(|index| index.rank != snapshot.rank.number),
        };
        let written = Part::write(&self.0, snapshot.number, &snapshot.entries, is_missing, outlet);
        written.inspect_err(|_| self.remove(snapshot))
    }

    fn file(&self, snapshot: &Snapshot) -> PathBuf {
        self.0.join(file_name(Some(snapshot.number)))
    }

    /// Syncs the snapshot's part, writes its index, and gives its size. A failure leaves nothing of it.
    pub(super) fn add(&self, snapshot: &mut Snapshot, payload: Payload) -> io::Result<u64> {
        let part = match payload {
            Payload::Piped(outlet) => self.write(snapshot, outlet)?,
            Payload::Written(part) => part?,
        };
        let (file, bytes, pieces) = (self.file(snapshot), part.bytes, std::mem::take(&mut snapshot.pieces));
        let (rank, digest, sharded) = (snapshot.rank.number, snapshot.digest, snapshot.sharded.clone());
        let unfinished = file.with_extension("index");
        let added = File::open(&file).and_then(|file| file.sync_all()).and_then(|()| {
            fs::write(&unfinished, serde_json::to_vec(&Index { part, pieces, rank, digest, sharded })?)?;
            File::open(&unfinished)?.sync_all()?;
            fs::rename(&unfinished, file.with_extension(&INDEX[1..])).map(|()| bytes)
        });
        added.inspect_err(|_| {
            let _ = fs::remove_file(&unfinished);
            self.remove(snapshot);
        })
    }

    fn remove(&self, snapshot: &Snapshot) {
        let _ = fs::remove_file(self.file(snapshot));
        // Other writers may be about to use an empty folder.
        let _ = (snapshot.parts == Some(1)).then(|| fs::remove_dir(&self.0));
    }

    /// Removes a part that will never be added. The draft cannot be completed without it, so the folder goes once it is empty.
    pub fn discard(&self, snapshot: &Snapshot) {
        let _ = (fs::remove_file(self.file(snapshot)), fs::remove_dir(&self.0));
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
        let digests = BTreeMap::from_iter(indexes.iter().map(|index| (index.rank, index.digest)));
        if indexes.iter().any(|index| index.digest != digests[&index.rank]) {
            return Err(io::Error::other("the states of its writers differ"));
        }
        draft.index_names()?.iter().try_for_each(|name| fs::remove_file(own.join(name)))?;
        let sharded = indexes.iter().flat_map(|index| index.sharded.clone()).collect();
        // Writers that add what is missing may do so at the same time, on a file system without locks.
        let (mut parts, mut seen) = (Vec::from_iter(indexes.into_iter().map(|index| index.part)), BTreeSet::new());
        parts.iter_mut().for_each(|part| part.entries.retain(|entry| seen.insert(entry.key())));
        let replica_size = NonZeroU16::new(snapshot.rank.of as u16).filter(|size| size.get() > 1);
        Manifest { origin: snapshot.origin.clone(), sharded, parts, replica_size }.write(own).map(|()| true)
    }

    fn is_whole(&self, snapshot: &Snapshot) -> io::Result<bool> {
        let Some(parts) = snapshot.parts else {
            let indexes = self.indexes()?;
            let states = BTreeMap::from_iter(indexes.iter().flat_map(|index| &index.sharded));
            let has_all =
                |(state, cut): (&String, &Cutting)| (0..cut.pieces).all(|piece| has_piece(&indexes, state, piece));
            let has_rank = |rank| indexes.iter().any(|index| index.rank == rank);
            return Ok((0..snapshot.rank.of).all(has_rank) && states.into_iter().all(has_all));
        };
        Ok(self.index_names()?.len() == parts)
    }
}
