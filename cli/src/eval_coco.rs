//! `reknit eval-coco`.

use std::path::PathBuf;
use std::process::ExitCode;

use anyhow::{Error, Result, anyhow};
use clap::Args;
use clap::builder::BoolishValueParser;
use reknit_jobs::coco::{Dataset, Settings, Summary, evaluate};
use serde_json::{Value, json};

/// Score detections against COCO annotations: box mAP, with pycocotools' numbers. Run it alone, or as a job's workers.
#[derive(Args)]
#[command(after_help = "Example:\n  reknit eval-coco instances_val2017.json detections.json")]
pub struct EvalCoco {
    /// The truth: an object with images, annotations and categories.
    #[arg(value_name = "ANNOTATIONS.json")]
    annotations: PathBuf,
    /// A list of objects with image_id, category_id, bbox and score.
    #[arg(value_name = "DETECTIONS.json")]
    detections: PathBuf,
    /// The IoU thresholds, separated by commas. [default: 0.5 to 0.95 in steps of 0.05]
    #[arg(long, env = "REKNIT_IOU_THRESHOLDS", value_name = "IOU", value_delimiter = ',')]
    iou_thresholds: Vec<f64>,
    /// The areas of all, small, medium and large objects. [default: 0:1e10,0:1024,1024:9216,9216:1e10]
    #[arg(long, env = "REKNIT_AREA_RANGES", value_name = "LEAST:MOST", value_delimiter = ',', value_parser = range)]
    area_ranges: Vec<[f64; 2]>,
    /// Three limits on an image's detections in one category. [default: 1,10,100]
    #[arg(long, env = "REKNIT_MAX_DETECTIONS", value_name = "N", value_delimiter = ',')]
    max_detections: Vec<u32>,
    /// Also print each category's AP and AR.
    #[arg(long, env = "REKNIT_PER_CLASS", value_parser = BoolishValueParser::new())]
    per_class: bool,
    /// Print one line of JSON instead of the table.
    #[arg(long, env = "REKNIT_JSON", value_parser = BoolishValueParser::new())]
    json: bool,
}

fn range(text: &str) -> Result<[f64; 2], String> {
    let ends =
        text.split_once(':').and_then(|(least, most)| Some([least.trim().parse().ok()?, most.trim().parse().ok()?]));
    ends.ok_or_else(|| "expected two numbers, such as 0:1024".into())
}

fn exactly<T: Copy, const N: usize>(flag: &str, given: &[T], default: [T; N]) -> Result<[T; N]> {
    if given.is_empty() {
        return Ok(default);
    }
    given.try_into().map_err(|_| anyhow!("{flag} needs {N} values, not {}", given.len()))
}

impl EvalCoco {
    fn settings(&self) -> Result<Settings> {
        let default = Settings::default();
        let settings = Settings {
            iou_thresholds: if self.iou_thresholds.is_empty() {
                default.iou_thresholds
            } else {
                self.iou_thresholds.clone()
            },
            area_ranges: exactly("--area-ranges", &self.area_ranges, default.area_ranges)?,
            max_detections: exactly("--max-detections", &self.max_detections, default.max_detections)?,
        };
        settings.check().map_err(Error::msg)?;
        Ok(settings)
    }

    /// Finds what would make every worker fail. A pipe can be read only once, so it is not checked.
    pub fn check(&self) -> Result<()> {
        self.settings()?;
        if [&self.annotations, &self.detections].iter().all(|path| path.is_file() || !path.exists()) {
            Dataset::read(&self.annotations, &self.detections).map_err(Error::msg)?;
        }
        Ok(())
    }

    pub fn run(self) -> Result<u8> {
        let settings = self.settings()?;
        let mut dataset = Dataset::read(&self.annotations, &self.detections).map_err(Error::msg)?;
        let (categories, warnings) = (std::mem::take(&mut dataset.categories), std::mem::take(&mut dataset.warnings));
        let status = reknit_worker::run(|job| {
            let Some(summary) = evaluate(job, dataset, &settings)? else { return Ok(()) };
            job.once(|| {
                warnings.iter().for_each(|warning| tracing::warn!("{warning}"));
                crate::stdout::write(self.render(&summary, &categories));
                Ok(())
            })?;
            Ok(())
        });
        Ok((status != ExitCode::SUCCESS).into())
    }

    fn render(&self, summary: &Summary, categories: &[(String, String)]) -> String {
        let scores = (0..).map(|number| summary.per_class.get(&number).copied().unwrap_or((-1.0, -1.0)));
        let classes = categories.iter().zip(scores).filter(|_| self.per_class);
        if !self.json {
            let rows =
                classes.map(|((id, name), (ap, ar))| format!(" {id:>8}  {name:<24} AP = {ap:>6.3}  AR = {ar:>6.3}\n"));
            return format!("{summary}{}", rows.collect::<String>());
        }
        let mut result = json!({ "stats": summary.stats });
        if self.per_class {
            let id = |id: &str| serde_json::from_str(id).unwrap_or(Value::from(id));
            result["per_class"] = classes
                .map(|((own, name), (ap, ar))| json!({"id": id(own), "name": name, "ap": ap, "ar": ar}))
                .collect();
        }
        format!("{result}\n")
    }
}
