//! What a map goes over.

use std::collections::BTreeMap;
use std::ops::Range;

use serde::Serialize;

use crate::data::MOST_LANES;
use crate::error::{Error, Result};
use crate::site::Site;

/// The settings of a map. They must be the same on every worker.
#[derive(Clone, Debug, Serialize)]
#[must_use]
pub struct Map {
    samples: u64,
    /// Of a stream, which has no known number of samples.
    lanes: Option<u64>,
    batch: u64,
    required: BTreeMap<String, String>,
    #[serde(skip)]
    progress: bool,
    #[serde(skip)]
    site: Option<Site>,
    #[serde(skip)]
    abreast: Option<Abreast>,
    #[serde(skip)]
    reading: Option<Reads>,
}

/// How this worker reads a stream.
#[derive(Clone, Copy, Debug)]
pub(super) struct Reads {
    pub lanes_at_a_time: u64,
    /// Whether the source may turn out to know nothing of lanes.
    pub may_be_whole: bool,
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
        Map {
            samples,
            lanes: None,
            batch: 1,
            required: BTreeMap::new(),
            progress: true,
            site: None,
            abreast: None,
            reading: None,
        }
    }

    /// A map for [`Job::map_stream`](crate::Job::map_stream), over this many lanes. Each one's last batch may be short.
    pub fn streamed(lanes: u64) -> Map {
        Map { lanes: Some(lanes), ..Map::over(0) }
    }

    pub(crate) fn lanes(&self) -> Option<u64> {
        self.lanes
    }

    #[doc(hidden)]
    pub fn reading(self, lanes_at_a_time: u64, may_be_whole: bool) -> Map {
        Map { reading: Some(Reads { lanes_at_a_time: lanes_at_a_time.max(1), may_be_whole }), ..self }
    }

    pub(super) fn reads(&self) -> Reads {
        self.reading.unwrap_or(Reads { lanes_at_a_time: 1, may_be_whole: false })
    }

    pub(super) fn batch_size(&self) -> u64 {
        self.batch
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
        let data = self.lanes.map_or_else(|| format!("{} samples", self.samples), |lanes| format!("{lanes} lanes"));
        format!("{data} in batches of {}{}", self.batch, required.collect::<String>())
    }

    /// How many batches there are.
    pub(super) fn total(&self) -> Result<u64> {
        match self.batch {
            0 => Err(Error::Invalid("a map's batch must be at least 1".into())),
            _ if self.lanes.is_some_and(|lanes| !(1..=MOST_LANES).contains(&lanes)) => {
                Err(Error::Invalid(format!("there must be from 1 to {MOST_LANES} lanes")))
            }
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
