//! What a map goes over.

use std::collections::BTreeMap;
use std::ops::Range;

use serde::Serialize;

use crate::error::{Error, Result};
use crate::site::Site;

/// The settings of a map. They must be the same on every worker.
#[derive(Clone, Debug, Serialize)]
#[must_use]
pub struct Map {
    samples: u64,
    batch: u64,
    required: BTreeMap<String, String>,
    #[serde(skip)]
    progress: bool,
    #[serde(skip)]
    site: Option<Site>,
    #[serde(skip)]
    abreast: Option<Abreast>,
}

/// How the ranks of a replica share a pass of a map. By default they all take the same batch, and rank 0's result counts.
#[derive(Clone, Copy, Debug)]
pub(super) struct Abreast {
    /// How many batches a pass has, and which of them is this worker's.
    pub width: u64,
    pub index: u64,
    /// False if another rank has the same batch, and reports the result.
    pub reports: bool,
}

impl Map {
    /// A map over a data set with this many samples.
    pub fn over(samples: u64) -> Map {
        Map { samples, batch: 1, required: BTreeMap::new(), progress: true, site: None, abreast: None }
    }

    /// Samples per batch; 1 by default. The last batch may be short.
    pub fn batch(self, samples: u64) -> Map {
        Map { batch: samples, ..self }
    }

    /// Whether rank 0 logs the progress of a map that takes longer than a second, as it does by default.
    pub fn progress(self, progress: bool) -> Map {
        Map { progress, ..self }
    }

    /// What a joiner or a resumed job knows a top-level map by, in place of where it is called from.
    pub fn name(self, name: &str) -> Map {
        self.at(Site::named(name))
    }

    #[doc(hidden)]
    pub fn at(self, site: Site) -> Map {
        Map { site: Some(site), ..self }
    }

    /// A pass of a replica has `width` batches, and this worker takes the one at `index`.
    #[doc(hidden)]
    pub fn abreast(self, width: u64, index: u64, reports: bool) -> Map {
        Map { abreast: Some(Abreast { width: width.max(1), index, reports }), ..self }
    }

    pub(super) fn place(&self, replica_rank: usize) -> Abreast {
        self.abreast.unwrap_or(Abreast { width: 1, index: 0, reports: replica_rank == 0 })
    }

    /// The samples of all batches of a pass.
    pub(super) fn samples_of_pass(&self, pass: u64) -> Range<u64> {
        let width = self.place(0).width;
        self.samples_of(pass * width).start..self.samples.min(((pass + 1) * width).saturating_mul(self.batch))
    }

    /// Something else that workers must agree on, such as a digest of the data.
    pub fn require(mut self, name: &str, value: impl ToString) -> Map {
        self.required.insert(name.into(), value.to_string());
        self
    }

    pub(super) fn samples_of(&self, batch: u64) -> Range<u64> {
        batch * self.batch..self.samples.min((batch + 1).saturating_mul(self.batch))
    }

    pub(super) fn describe(&self) -> String {
        let required = self.required.iter().map(|(name, value)| format!(", {name} {value}"));
        format!("{} samples in batches of {}{}", self.samples, self.batch, required.collect::<String>())
    }

    /// How many batches there are.
    pub(super) fn total(&self) -> Result<u64> {
        match self.batch {
            0 => Err(Error::Invalid("a map's batch must be at least 1".into())),
            batch => Ok(self.samples.div_ceil(batch)),
        }
    }

    pub(super) fn shows_progress(&self) -> bool {
        self.progress
    }

    pub(super) fn site(&self) -> Option<Site> {
        self.site.clone()
    }
}
