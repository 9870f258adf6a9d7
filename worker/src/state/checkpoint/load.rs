//! Reading a checkpoint without a job.

use std::path::Path;

use super::directory::Directory;
use super::format::Manifest;
use super::part::{Unreadable, file_name};
use crate::error::{Error, Result};
use crate::state::tensors::{CURSORS, Tensors};

/// Reads a checkpoint without a job: the newest one in a directory that is whole, or the one that `path` is. With
/// replicas, the names of each rank's tensors begin with `rank0/`, `rank1/` and so on.
pub fn load(path: impl AsRef<Path>) -> Result<Tensors> {
    with_newest(path.as_ref(), |manifest, folder| manifest.load(folder, |entry| !entry.name.ends_with(CURSORS)))
}

/// The folder of the checkpoint that `path` is, or is a file of. Programs may name format 1's only file in any format.
pub(super) fn one_checkpoint(path: &Path) -> Option<&Path> {
    let folder = if path.is_file() || path.ends_with(file_name(None)) { path.parent()? } else { path };
    Manifest::is_in(folder).then_some(folder)
}

/// What `open` makes of the checkpoint that `path` is, or of the newest in that directory which it finds whole.
pub(super) fn with_newest<T>(path: &Path, open: impl Fn(Manifest, &Path) -> Result<T, Unreadable>) -> Result<T> {
    let opened = match one_checkpoint(path) {
        Some(folder) => Manifest::read(folder)
            .and_then(|manifest| open(manifest, folder))
            .map_err(|error| format!("cannot use the checkpoint {}: {error}", folder.display())),
        None if path.is_file() => {
            Err(format!("{} is a file; give a checkpoint's folder, or their directory", path.display()))
        }
        None => Directory::new(path.into())
            .newest(|manifest, folder| open(manifest, folder).map(Some))
            .and_then(|found| found.ok_or_else(|| format!("there is no checkpoint in {}", path.display()))),
    };
    opened.map_err(Error::Invalid)
}
