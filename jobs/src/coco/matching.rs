//! Matching one image's detections to its truth, for every IoU threshold and area range.

use super::settings::Settings;

/// A box is `[x, y, width, height]`.
#[derive(Clone, Copy, Debug)]
pub struct Truth {
    pub category: i64,
    pub bbox: [f64; 4],
    /// The annotation's own, which is usually that of its mask.
    pub area: f64,
    pub crowd: bool,
}

#[derive(Clone, Copy, Debug)]
pub struct Detection {
    pub category: i64,
    pub bbox: [f64; 4],
    pub score: f64,
}

/// Any number of matched images, laid end to end.
///
/// Each category of an image has a header: the category, its number of detections, and how many of its truths count in
/// each of the four area ranges. Its detections follow, the best first. Each has its score, and then for every area
/// range and threshold two bits, which say that it is a true and a false positive.
#[derive(Clone, Copy, Debug)]
pub struct Matched<'a>(pub &'a [i64]);

pub(super) const HEADER: usize = 6;
pub(super) const TRUE: u64 = 1;
pub(super) const FALSE: u64 = 2;

/// What is wrong with a box, if anything is.
pub(super) fn check_box([x, y, width, height]: [f64; 4]) -> Result<(), &'static str> {
    if ![x, y, width, height].iter().all(|number| number.is_finite()) {
        Err("has a number that is not finite")
    } else if width < 0.0 || height < 0.0 {
        Err("has a negative width or height")
    } else {
        Ok(())
    }
}

impl Truth {
    pub fn check(&self) -> Result<(), String> {
        check_box(self.bbox).map_err(|problem| format!("its box {problem}"))?;
        if self.area >= 0.0 { Ok(()) } else { Err(format!("its area is {}", self.area)) }
    }
}

impl Detection {
    pub fn check(&self) -> Result<(), String> {
        check_box(self.bbox).map_err(|problem| format!("its box {problem}"))?;
        if self.score.is_finite() { Ok(()) } else { Err(format!("its score is {}", self.score)) }
    }
}

/// A crowd stands for many objects, so a detection that lies inside it overlaps it wholly.
fn overlap([x, y, width, height]: [f64; 4], truth: &Truth) -> f64 {
    let [left, top, across, down] = truth.bbox;
    let shared = [(x + width).min(left + across) - x.max(left), (y + height).min(top + down) - y.max(top)];
    if shared[0] <= 0.0 || shared[1] <= 0.0 {
        return 0.0;
    }
    let (shared, own) = (shared[0] * shared[1], width * height);
    shared / if truth.crowd { own } else { own + across * down - shared }
}

/// How many words a detection takes in a [`Matched`].
pub(super) fn row_words(settings: &Settings) -> usize {
    1 + (settings.area_ranges.len() * settings.iou_thresholds.len()).div_ceil(32)
}

/// Appends one image to the words of a [`Matched`]. The order within either list breaks ties.
pub fn match_image(settings: &Settings, truths: &[Truth], detections: &[Detection], out: &mut Vec<i64>) {
    let (mut truths, mut detections): (Vec<_>, Vec<_>) = (truths.iter().collect(), detections.iter().collect());
    truths.sort_by_key(|truth| truth.category);
    detections.sort_by(|a, b| a.category.cmp(&b.category).then((b.score + 0.0).total_cmp(&(a.score + 0.0))));
    let (mut truths, mut detections) = (&truths[..], &detections[..]);
    let next = |truths: &[&Truth], detections: &[&Detection]| {
        truths.first().map(|one| one.category).into_iter().chain(detections.first().map(|one| one.category)).min()
    };
    while let Some(category) = next(truths, detections) {
        let (own_truths, found);
        (own_truths, truths) = truths.split_at(truths.partition_point(|one| one.category == category));
        (found, detections) = detections.split_at(detections.partition_point(|one| one.category == category));
        let found = &found[..found.len().min(settings.max_detections[2] as usize)];
        out.extend([category, found.len() as i64]);
        match_category(settings, own_truths, found, out);
    }
}

fn match_category(settings: &Settings, truths: &[&Truth], detections: &[&Detection], out: &mut Vec<i64>) {
    let counts = |truth: &Truth, [least, most]: [f64; 2]| !truth.crowd && (least..=most).contains(&truth.area);
    out.extend(settings.area_ranges.map(|range| truths.iter().filter(|truth| counts(truth, range)).count() as i64));
    let thresholds = settings.iou_thresholds.len();
    let lowest = settings.iou_thresholds.iter().fold(1.0 - 1e-10, |lowest, &threshold| threshold.min(lowest));
    let mut taken = vec![false; settings.area_ranges.len() * thresholds * truths.len()];
    let mut near = Vec::new();
    for detection in detections {
        near.clear();
        let overlaps = truths.iter().map(|truth| overlap(detection.bbox, truth));
        near.extend(overlaps.enumerate().filter(|&(_, iou)| iou >= lowest));
        let start = out.len();
        out.push((detection.score + 0.0).to_bits() as i64);
        out.resize(start + row_words(settings), 0);
        for (area, &range) in settings.area_ranges.iter().enumerate() {
            let in_range = (range[0]..=range[1]).contains(&(detection.bbox[2] * detection.bbox[3]));
            for (cell, threshold) in (area * thresholds..).zip(&settings.iou_thresholds) {
                let taken = &mut taken[cell * truths.len()..];
                let free = near.iter().filter(|&&(at, iou)| iou >= threshold.min(1.0 - 1e-10) && !taken[at]);
                // A truth that counts comes before any that does not, then the greater overlap, then the later one.
                let ranked = free.map(|&(at, iou)| (counts(truths[at], range), iou, at));
                let best = ranked.max_by(|a, b| a.0.cmp(&b.0).then(a.1.total_cmp(&b.1)));
                let outcome = match best {
                    Some((counts, _, at)) => {
                        taken[at] = !truths[at].crowd;
                        if counts { TRUE } else { 0 }
                    }
                    None if in_range => FALSE,
                    None => 0,
                };
                out[start + 1 + cell / 32] |= (outcome << (cell % 32 * 2)) as i64;
            }
        }
    }
}
