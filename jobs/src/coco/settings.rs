//! The thresholds, area ranges and limits of an evaluation.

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
pub(super) fn evenly_spaced(first: f64, last: f64, count: u32) -> Vec<f64> {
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
