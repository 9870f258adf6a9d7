//! COCO box mAP, with the numbers that pycocotools gives.
//!
//! [`Settings::match_image`] turns one image into a [`Matched`], which is small and can travel as a tensor.
//! [`Settings::summarise`] turns those of all images into the result.

mod files;
mod json;
mod matching;
mod summary;

use std::error::Error;

pub use files::Dataset;
pub use matching::{Detection, Matched, Truth};
use reknit_worker::{Job, Map, Tensor};
pub use summary::Summary;

/// How many images make one batch of the evaluation job.
const BATCH: u64 = 64;

#[derive(Clone, Debug, PartialEq)]
pub struct Settings {
    pub iou_thresholds: Vec<f64>,
    /// The least and the greatest area of all, small, medium and large objects.
    pub area_ranges: [[f64; 2]; 4],
    /// How many of an image's detections count in each category, in rising order.
    pub max_detections: [u32; 3],
}

impl Default for Settings {
    fn default() -> Settings {
        Settings {
            iou_thresholds: evenly_spaced(0.5, 0.95, 10),
            area_ranges: [[0.0, 1e10], [0.0, 1024.0], [1024.0, 9216.0], [9216.0, 1e10]],
            max_detections: [1, 10, 100],
        }
    }
}

/// Rounded as NumPy's `linspace` rounds, because an overlap or a recall can fall exactly on one.
fn evenly_spaced(first: f64, last: f64, count: u32) -> Vec<f64> {
    let step = (last - first) / f64::from(count - 1);
    (0..count - 1).map(|at| f64::from(at) * step + first).chain([last]).collect()
}

impl Settings {
    pub fn check(&self) -> Result<(), String> {
        let Settings { iou_thresholds, area_ranges, max_detections } = self;
        if !(1..=1000).contains(&iou_thresholds.len()) || !iou_thresholds.iter().all(|iou| (0.0..=1.0).contains(iou)) {
            Err(format!("the IoU thresholds must be 1 to 1000 numbers from 0 to 1, not {iou_thresholds:?}"))
        } else if !area_ranges.iter().all(|[least, most]| least <= most) {
            Err(format!("each area range must go from its least area to its greatest, not {area_ranges:?}"))
        } else if max_detections[0] == 0 || !max_detections.is_sorted() {
            Err(format!("the detection limits must be at least 1 and in rising order, not {max_detections:?}"))
        } else {
            Ok(())
        }
    }
}

/// Evaluates `dataset` as one worker of `job`. Every member gets the result; a joiner that came too late gets `None`.
pub fn evaluate(job: &Job, dataset: Dataset, settings: &Settings) -> Result<Option<Summary>, Box<dyn Error>> {
    let map = Map::over(dataset.images() as u64).batch(BATCH);
    let map = map.require("files", format!("{:016x}", dataset.digest)).require("settings", format!("{settings:?}"));
    let results = job.map(map, &mut (), |(), images| {
        let mut words = Vec::new();
        for (truths, detections) in images.map(|image| dataset.image(image as usize)) {
            settings.match_image(truths, detections, &mut words);
        }
        Ok(Tensor::from(words).into())
    })?;
    drop(dataset);
    let Some(results) = results else { return Ok(None) };
    let tensors = results.into_iter().map(|result| result.into_tensor()).collect::<Result<Vec<_>, _>>()?;
    let parts =
        tensors.iter().map(|tensor| Ok(Matched(tensor.as_slice()?))).collect::<reknit_worker::Result<Vec<_>>>()?;
    Ok(Some(settings.summarise(&parts)?))
}
