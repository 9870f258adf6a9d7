//! Where the program has called a loop or a map from.

use pyo3::prelude::*;
use reknit_worker as worker;

/// A `reknit._round.places.Site`.
#[derive(FromPyObject)]
pub struct Site(String, String, String, bool, bool, bool);

impl From<Site> for worker::Site {
    fn from(Site(name, path, round, is_in_branch, is_exhaustive, is_named): Site) -> Self {
        worker::Site { name, path, round, is_in_branch: Some(is_in_branch), is_exhaustive, is_named }
    }
}
