//! The training job: a byte-level language model, with Adam, a learning-rate schedule and dropout.

mod adam;
mod matrix;
mod model;
mod random;

use std::error::Error;
use std::io;
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant, SystemTime, UNIX_EPOCH};

use reknit_worker::{Job, Loop};
use safetensors::tensor::{Dtype, TensorView};
use serde::{Deserialize, Serialize};
use xxhash_rust::xxh3::xxh3_64;

use self::adam::Adam;
use self::model::Model;

#[derive(Clone, Debug)]
pub struct Settings {
    pub steps: u64,
    pub global_batch: u64,
    pub micro_batch: u64,
    pub seed: u64,
    pub exact: bool,
    /// The width of the hidden layer.
    pub hidden: usize,
    /// The least time that a step's computation takes, to stand in for a larger model.
    pub pace: Duration,
    /// Where to write the final weights.
    pub output: Option<PathBuf>,
    /// How many workers keep each piece of Adam's moments. Without it, every worker keeps all.
    pub copies: Option<u32>,
    /// The weights to begin with, in place of random ones.
    pub first_weights: Option<Vec<f32>>,
}

/// A line of `reknit train --json`.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(tag = "event", rename_all = "lowercase")]
pub enum Event {
    Commit(Committed),
    /// `step` is the last step that was committed.
    Done {
        worker: String,
        step: u64,
        digest: String,
    },
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Committed {
    pub worker: String,
    pub pid: u32,
    pub step: u64,
    pub view: u64,
    pub members: usize,
    /// This worker's samples: the positions in the text of the bytes that it predicted.
    pub samples: Vec<u64>,
    /// The mean over the global batch, in nats per byte.
    pub loss: f64,
    /// A hash of the weights after this step.
    pub digest: String,
    /// Unix seconds.
    pub time: f64,
}

/// The bytes of a file, whatever its encoding.
pub fn read_text(path: &Path) -> Result<Vec<u8>, String> {
    match std::fs::read(path) {
        Ok(text) if text.is_empty() => Err(format!("the data file {} is empty; give --data some text", path.display())),
        Ok(text) => Ok(text),
        Err(error) => Err(format!("cannot read the data file {}: {error}", path.display())),
    }
}

/// The weights in a checkpoint of another job, whose model must have `hidden` units too.
pub fn read_weights(path: &Path, hidden: usize) -> Result<Vec<f32>, String> {
    let tensors =
        reknit_worker::inspect::load_some(path, |_| ["weights".into()].into()).map_err(|error| error.to_string())?;
    let weights = tensors.get("weights").and_then(|weights| weights.to_vec::<f32>().ok());
    let weights =
        weights.ok_or_else(|| format!("the checkpoint in {} is not one of `reknit train`", path.display()))?;
    let needed: usize = Model { hidden }.layers().iter().map(|(_, shape)| shape.iter().product::<usize>()).sum();
    match weights.len() {
        found if found == needed => Ok(weights),
        found => Err(format!(
            "the checkpoint in {} has {found} weights, and --hidden {hidden} makes {needed}",
            path.display()
        )),
    }
}

/// Finds out before training whether the weights could be written to `path`.
pub fn check_output(path: &Path) -> Result<(), String> {
    let probe = draft_of(path);
    let outcome = if path.is_dir() { Err(io::ErrorKind::IsADirectory.into()) } else { std::fs::write(&probe, []) };
    outcome
        .and_then(|()| std::fs::remove_file(probe))
        .map_err(|error| format!("cannot write {}: {error}", path.display()))
}

/// A name beside `path` that no other worker uses, on this host or another.
fn draft_of(path: &Path) -> PathBuf {
    let mut name = path.as_os_str().to_owned();
    name.push(format!(".{}-{}.tmp", std::process::id(), now().as_nanos()));
    name.into()
}

fn now() -> Duration {
    SystemTime::now().duration_since(UNIX_EPOCH).unwrap_or_default()
}

fn digest(bytes: &[u8]) -> String {
    format!("{:016x}", xxh3_64(bytes))
}

/// Trains on `text` as one worker of `job`, and tells `report` of each commit and of the end.
pub fn train(job: &Job, text: &[u8], settings: &Settings, mut report: impl FnMut(Event)) -> Result<(), Box<dyn Error>> {
    let model = Model { hidden: settings.hidden };
    let weights = settings.first_weights.clone().unwrap_or_else(|| model.initial_weights(settings.seed));
    let mut adam = Adam::new(weights, settings.steps, settings.copies)?;
    let mut gradient = vec![0.0; adam.weights.len()];
    let mut steps = job.steps(
        Loop::over(text.len() as u64)
            .global_batch(settings.global_batch)
            .micro_batch(settings.micro_batch)
            .steps(settings.steps)
            .seed(settings.seed)
            .exact(settings.exact)
            .require("data digest", digest(text)),
    )?;

    let mut samples = Vec::new();
    while let Some(mut step) = steps.next(&mut adam)? {
        let (index, view, members, started) = (step.index(), step.view(), job.world().size(), Instant::now());
        if step.kept() == 0 {
            samples.clear();
        }
        while let Some(batch) = step.next_batch() {
            let loss = model.backward(&adam.weights, text, &batch.samples, batch.seed, &mut gradient);
            step.record("loss", loss)?;
            step.add_gradient(&gradient)?;
            samples.extend(batch.samples);
            std::thread::sleep(settings.pace.saturating_sub(started.elapsed()));
        }
        let Some(commit) = step.commit()? else { continue };
        adam.update(commit.gradient())?;
        // A worker that is dropped within a sharded update has only some of the new weights.
        if settings.copies.is_some() && job.world().rank().is_none() {
            continue;
        }
        report(Event::Commit(Committed {
            worker: job.worker().into(),
            pid: std::process::id(),
            step: index,
            view,
            members,
            samples: std::mem::take(&mut samples),
            loss: commit.metrics()["loss"],
            digest: digest(bytemuck::cast_slice(&adam.weights)),
            time: now().as_secs_f64(),
        }));
    }

    // Every member writes the same bytes, so the file is there whoever dies.
    if let Some(path) = &settings.output {
        save(model, &adam.weights, path).map_err(|error| format!("cannot write {}: {error}", path.display()))?;
    }
    let digest = digest(bytemuck::cast_slice(&adam.weights));
    report(Event::Done { worker: job.worker().into(), step: settings.steps.saturating_sub(1), digest });
    Ok(())
}

fn save(model: Model, weights: &[f32], path: &Path) -> Result<(), Box<dyn Error>> {
    let layers = model.layers().into_iter().zip(model.split(weights));
    let views = layers.map(|((name, shape), values)| {
        Ok((name, TensorView::new(Dtype::F32, shape.into(), bytemuck::cast_slice(values))?))
    });
    let bytes = safetensors::serialize(views.collect::<Result<Vec<_>, Box<dyn Error>>>()?, None)?;
    let draft = draft_of(path);
    let written = std::fs::write(&draft, bytes).and_then(|()| std::fs::rename(&draft, path));
    Ok(written.inspect_err(|_| drop(std::fs::remove_file(&draft)))?)
}
