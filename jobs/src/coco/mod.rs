//! COCO box mAP, with the numbers that pycocotools gives.
//!
//! [`match_image`] turns one image into a [`Matched`], which is small and can travel as a tensor.
//! [`summarise`] turns those of all images into the result.

mod files;
mod json;
mod matching;
mod settings;
mod summary;

use std::error::Error;

pub use files::Dataset;
pub use matching::{Detection, Matched, Truth, match_image};
use reknit_worker::{Job, Map, Tensor};
pub use settings::Settings;
pub use summary::{Summary, summarise};

/// How many images make one batch of the evaluation job.
const BATCH: u64 = 64;

/// Evaluates `dataset` as one worker of `job`. Every member gets the result; a joiner that came too late gets `None`.
pub fn evaluate(job: &Job, dataset: Dataset, settings: &Settings) -> Result<Option<Summary>, Box<dyn Error>> {
    let map = Map::over(dataset.images() as u64).batch(BATCH);
    let map = map.require("files", format!("{:016x}", dataset.digest)).require("settings", format!("{settings:?}"));
    let results = job.map(map, &mut (), |(), images| {
        let mut words = Vec::new();
        for (truths, detections) in images.map(|image| dataset.image(image as usize)) {
            match_image(settings, truths, detections, &mut words);
        }
        Ok(Tensor::from(words).into())
    })?;
    drop(dataset);
    let Some(results) = results else { return Ok(None) };
    let tensors = results.into_iter().map(|result| result.into_tensor()).collect::<Result<Vec<_>, _>>()?;
    let parts =
        tensors.iter().map(|tensor| Ok(Matched(tensor.as_slice()?))).collect::<reknit_worker::Result<Vec<_>>>()?;
    Ok(Some(summarise(settings, &parts)?))
}
