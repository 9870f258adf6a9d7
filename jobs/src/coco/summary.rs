//! From matched images to precision, recall and the twelve numbers.

use std::collections::BTreeMap;
use std::fmt;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::thread;

use super::matching::{FALSE, HEADER, Matched, TRUE, row_words};
use super::settings::{Settings, evenly_spaced};

const AREAS: [&str; 4] = ["all", "small", "medium", "large"];

/// The result of an evaluation. A number is -1 where there is nothing to score.
#[derive(Clone, Debug, PartialEq)]
pub struct Summary {
    /// In pycocotools' order. `Display` gives its table.
    pub stats: [f64; 12],
    /// The AP and the AR of each category that has a truth or a detection, over all areas at the highest limit.
    pub per_class: BTreeMap<i64, (f64, f64)>,
    settings: Settings,
}

/// One of the twelve numbers: precision or recall, at one threshold or all, in an area range, under a limit.
struct Stat {
    precision: bool,
    iou: Option<f64>,
    area: usize,
    limit: usize,
}

fn stats() -> [Stat; 12] {
    std::array::from_fn(|at| Stat {
        precision: at < 6,
        iou: [None, Some(0.5), Some(0.75)].get(at).copied().flatten(),
        area: (at % 6).saturating_sub(2),
        limit: if (6..9).contains(&at) { at - 6 } else { 2 },
    })
}

/// One category over all images.
#[derive(Default)]
struct Category<'a> {
    truths: [i64; 4],
    /// Each image's detections.
    rows: Vec<&'a [i64]>,
}

/// A category's AP, and its recall under each limit, at each threshold. Empty for an area range without truth.
type Scores = [Vec<(f64, [f64; 3])>; 4];

/// A curve, from the detections that have been seen so far in falling order of score.
#[derive(Clone, Default)]
struct Curve {
    /// The precision at each true positive.
    precisions: Vec<f64>,
    found: [u64; 3],
    wrong: u64,
}

impl Curve {
    /// The mean, over the recall levels, of the best precision at that recall or more.
    fn average_precision(&mut self, truths: f64, levels: &[f64]) -> f64 {
        self.precisions.iter_mut().rev().fold(0.0, |best, precision| {
            *precision = precision.max(best);
            *precision
        });
        let mut at = 0;
        let reached = levels.iter().map(|&level| {
            while at < self.precisions.len() && (at + 1) as f64 / truths < level {
                at += 1;
            }
            self.precisions.get(at).copied().unwrap_or(0.0)
        });
        reached.sum::<f64>() / levels.len() as f64
    }
}

fn mean(values: impl Iterator<Item = f64>) -> f64 {
    let (sum, count) = values.fold((0.0, 0.0), |(sum, count), value| (sum + value, count + 1.0));
    if count == 0.0 { -1.0 } else { sum / count }
}

/// The result for the images in `parts`. Their order breaks ties between scores.
pub fn summarise(settings: &Settings, parts: &[Matched<'_>]) -> Result<Summary, String> {
    let mut categories = BTreeMap::<i64, Category<'_>>::new();
    let damaged = || "these images were matched under other settings".to_owned();
    for &Matched(mut words) in parts {
        while !words.is_empty() {
            let (&[category, count, ref truths @ ..], rest) =
                words.split_first_chunk::<HEADER>().ok_or_else(damaged)?;
            let (rows, rest) =
                rest.split_at_checked((count as usize).saturating_mul(row_words(settings))).ok_or_else(damaged)?;
            let category = categories.entry(category).or_default();
            category.truths.iter_mut().zip(truths).for_each(|(total, more)| *total += more);
            category.rows.push(rows);
            words = rest;
        }
    }
    let (categories, next): (Vec<_>, _) = (categories.into_iter().collect(), AtomicUsize::new(0));
    let work = || {
        let taken = std::iter::from_fn(|| categories.get(next.fetch_add(1, Relaxed)));
        taken.map(|(id, category)| (*id, score(settings, category))).collect::<Vec<_>>()
    };
    let threads = thread::available_parallelism().map_or(1, usize::from).min(8);
    let scores: BTreeMap<i64, Scores> = thread::scope(|scope| {
        let helpers: Vec<_> = (1..threads).map(|_| scope.spawn(work)).collect();
        work().into_iter().chain(helpers.into_iter().flat_map(|helper| helper.join().expect("scoring"))).collect()
    });

    let value = |Stat { precision, iou, area, limit }: &Stat, categories: &mut dyn Iterator<Item = &Scores>| {
        let cells = categories.flat_map(|scores| scores[*area].iter().zip(&settings.iou_thresholds));
        let cells = cells.filter(|&(_, threshold)| iou.is_none_or(|iou| (iou - threshold).abs() < 1e-12));
        mean(cells.map(|((average, recalls), _)| if *precision { *average } else { recalls[*limit] }))
    };
    let stats = stats();
    let of_class = |scores| [0, 8].map(|at| value(&stats[at], &mut std::iter::once(scores))).into();
    Ok(Summary {
        stats: stats.each_ref().map(|stat| value(stat, &mut scores.values())),
        per_class: scores.iter().map(|(id, scores)| (*id, of_class(scores))).collect(),
        settings: settings.clone(),
    })
}

fn score(settings: &Settings, category: &Category<'_>) -> Scores {
    if category.truths == [0; 4] {
        return Scores::default();
    }
    let rows = category.rows.iter().flat_map(|image| image.chunks_exact(row_words(settings)).zip(0_u32..));
    let mut rows: Vec<_> = rows.map(|(row, rank)| (f64::from_bits(row[0] as u64), rank, &row[1..])).collect();
    rows.sort_by(|a, b| b.0.total_cmp(&a.0));
    let thresholds = settings.iou_thresholds.len();
    let mut curves = vec![Curve::default(); AREAS.len() * thresholds];
    for (_, rank, words) in rows {
        for (&word, curves) in words.iter().zip(curves.chunks_mut(32)) {
            for (at, curve) in curves.iter_mut().enumerate() {
                let outcome = word as u64 >> (2 * at) & 3;
                curve.wrong += u64::from(outcome == FALSE);
                if outcome == TRUE {
                    let limits = curve.found.iter_mut().zip(settings.max_detections);
                    limits.for_each(|(found, limit)| *found += u64::from(rank < limit));
                    let found = curve.found[2] as f64;
                    curve.precisions.push(found / (curve.wrong as f64 + found + f64::EPSILON));
                }
            }
        }
    }
    let levels = evenly_spaced(0.0, 1.0, 101);
    std::array::from_fn(|area| {
        let truths = category.truths[area] as f64;
        let curves = curves[area * thresholds..][..thresholds].iter_mut().filter(|_| truths > 0.0);
        curves
            .map(|curve| (curve.average_precision(truths, &levels), curve.found.map(|found| found as f64 / truths)))
            .collect()
    })
}

impl fmt::Display for Summary {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Settings { iou_thresholds: ious, max_detections, .. } = &self.settings;
        for (Stat { precision, iou, area, limit }, value) in stats().into_iter().zip(self.stats) {
            let title = if precision { "Average Precision  (AP)" } else { "Average Recall     (AR)" };
            let iou =
                iou.map_or_else(|| format!("{:.2}:{:.2}", ious[0], ious[ious.len() - 1]), |iou| format!("{iou:.2}"));
            let (area, limit) = (AREAS[area], max_detections[limit]);
            writeln!(f, " {title} @[ IoU={iou:<9} | area={area:>6} | maxDets={limit:>3} ] = {value:.3}")?;
        }
        Ok(())
    }
}
