//! Reading a checkpoint without a job.

use std::path::Path;

use super::directory::Directory;
use super::format::Manifest;
use crate::error::{Error, Result};
use crate::state::tensors::Tensors;

/// Reads a checkpoint without a job: the newest one in a directory that is whole, or the one that `path` is.
pub fn load(path: impl AsRef<Path>) -> Result<Tensors> {
    let path = path.as_ref();
    let path =
        if path.is_file() { path.parent().filter(|folder| Manifest::is_in(folder)).unwrap_or(path) } else { path };
    let loaded = match Manifest::is_in(path) {
        true => Manifest::read(path)
            .and_then(|manifest| manifest.load(path))
            .map_err(|error| format!("cannot use the checkpoint {}: {error}", path.display())),
        false => Directory::new(path.into())
            .newest(|manifest, folder| manifest.load(folder).map(Some))
            .and_then(|found| found.ok_or_else(|| format!("there is no checkpoint in {}", path.display()))),
    };
    loaded.map_err(Error::Invalid)
}
