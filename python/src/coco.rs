//! COCO box mAP, on buffers of bytes. `reknit.metrics` knows the arrays.

use bytemuck::{cast_slice, pod_collect_to_vec};
use pyo3::prelude::*;
use pyo3::types::PyBytes;
use reknit_jobs::coco::{Detection, Matched, Settings, Truth};

use crate::calls::usage;

#[pyclass(frozen, module = "reknit._native")]
pub struct Coco(Settings);

/// The twelve numbers, and each class with its AP and AR.
type Summary = ([f64; 12], Vec<(i64, (f64, f64))>);

/// Labels as int64, and as many rows of `N` float64s.
fn rows<const N: usize>((labels, numbers): (&[u8], &[u8])) -> Vec<(i64, [f64; N])> {
    let numbers = pod_collect_to_vec::<u8, f64>(numbers);
    pod_collect_to_vec::<u8, i64>(labels).into_iter().zip(numbers.as_chunks().0.iter().copied()).collect()
}

fn check<T>(what: &str, items: &[T], check: fn(&T) -> Result<(), String>) -> PyResult<()> {
    let mut numbered = items.iter().enumerate();
    numbered.try_for_each(|(at, item)| check(item).map_err(|problem| usage(format!("{what} {at}: {problem}"))))
}

#[pymethods]
impl Coco {
    #[new]
    fn new(ious: Option<Vec<f64>>, areas: Option<[[f64; 2]; 4]>, max_detections: [u32; 3]) -> PyResult<Coco> {
        let default = Settings::default();
        let (iou_thresholds, area_ranges) =
            (ious.unwrap_or(default.iou_thresholds), areas.unwrap_or(default.area_ranges));
        let settings = Settings { iou_thresholds, area_ranges, max_detections };
        settings.check().map_err(usage)?;
        Ok(Coco(settings))
    }

    fn describe(&self) -> String {
        format!("{:?}", self.0)
    }

    /// A truth's row is its box, its area and whether it is a crowd. A detection's is its box and its score.
    fn match_image<'py>(
        &self,
        py: Python<'py>,
        truths: (&[u8], &[u8]),
        detections: (&[u8], &[u8]),
    ) -> PyResult<Bound<'py, PyBytes>> {
        let truth =
            |(category, [bbox @ .., area, crowd]): (i64, [f64; 6])| Truth { category, bbox, area, crowd: crowd != 0.0 };
        let detection = |(category, [bbox @ .., score]): (i64, [f64; 5])| Detection { category, bbox, score };
        let truths: Vec<_> = rows(truths).into_iter().map(truth).collect();
        let detections: Vec<_> = rows(detections).into_iter().map(detection).collect();
        check("object", &truths, Truth::check)?;
        check("detection", &detections, Detection::check)?;
        let mut words = Vec::new();
        reknit_jobs::coco::match_image(&self.0, &truths, &detections, &mut words);
        Ok(PyBytes::new(py, cast_slice(&words)))
    }

    fn summarise(&self, py: Python<'_>, matched: &[u8]) -> PyResult<Summary> {
        let summary = py
            .detach(|| reknit_jobs::coco::summarise(&self.0, &[Matched(&pod_collect_to_vec(matched))]))
            .map_err(usage)?;
        Ok((summary.stats, summary.per_class.into_iter().collect()))
    }
}
