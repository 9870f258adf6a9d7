//! Checkpoints: the state on disk, with the position from which the program goes on.

mod directory;
mod format;
mod writer;

use std::io::ErrorKind;
use std::path::Path;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::time::{Duration, Instant};

use parking_lot::Mutex;
use reknit_protocol::{LoopSettings, Position, RunId};

use self::directory::Directory;
use self::format::Origin;
pub use self::format::{Manifest, Tensors};
pub(crate) use self::writer::Snapshot;
use self::writer::Writer;
use crate::metrics::Metrics;
use crate::{Config, Error, Result, State};

/// The settings of a loop that may differ when it resumes. They change neither the data's order nor the model.
const FREE: [&str; 4] = ["number of steps", "exact mode", "micro-batch", "number of threads"];

/// Reads a checkpoint without a job: the newest one in a directory that is whole, or the one that `path` is.
pub fn load(path: impl AsRef<Path>) -> Result<Tensors> {
    let path = path.as_ref();
    let path =
        if path.is_file() { path.parent().filter(|folder| Manifest::is_in(folder)).unwrap_or(path) } else { path };
    let loaded = match Manifest::is_in(path) {
        true => Manifest::read(path)
            .and_then(|manifest| manifest.load(path))
            .map_err(|error| format!("cannot use the checkpoint {}: {error}", path.display())),
        false => Directory(path.into())
            .newest(|manifest, folder| manifest.load(folder))
            .and_then(|found| found.ok_or_else(|| format!("there is no checkpoint in {}", path.display()))),
    };
    loaded.map_err(Error::Invalid)
}

/// A worker's checkpoint directory.
pub(crate) struct Checkpoints {
    pub every: u64,
    /// Whether there were any when the worker started.
    pub had_any: bool,
    directory: Directory,
    job: String,
    writer: Writer,
    claimed: Mutex<Option<RunId>>,
    has_written: AtomicBool,
}

impl Checkpoints {
    /// Makes the directory if need be, and refuses one that is another job's.
    pub fn open(config: &Config, metrics: Option<&Metrics>) -> Result<Option<Checkpoints>> {
        let Some(path) = &config.checkpoint_dir else { return Ok(None) };
        let unusable =
            |error: std::io::Error| Error::Invalid(format!("cannot keep checkpoints in {}: {error}", path.display()));
        // The program may change its working directory.
        let directory = Directory(std::path::absolute(path).map_err(unusable)?);
        std::fs::create_dir_all(&directory.0).map_err(unusable)?;
        rustix::fs::access(&directory.0, rustix::fs::Access::WRITE_OK).map_err(|error| unusable(error.into()))?;
        if Manifest::is_in(path) {
            return Err(Error::Invalid(format!(
                "{} is one checkpoint; give the directory that holds it",
                path.display()
            )));
        }
        let positions = directory.positions().map_err(unusable)?;
        let newest = positions.iter().find_map(|&position| Manifest::read(&directory.folder(position)).ok());
        let checkpoints = Checkpoints {
            every: config.checkpoint_every.unwrap_or(100),
            had_any: !positions.is_empty(),
            writer: Writer::new(directory.clone(), metrics.map(|metrics| metrics.checkpoints.clone())),
            directory,
            job: config.job.clone(),
            claimed: Mutex::default(),
            has_written: AtomicBool::new(false),
        };
        match newest.map(|manifest| manifest.origin.job).filter(|job| *job != config.job) {
            Some(other) => {
                Err(checkpoints.foreign(&format!("its name is {other:?}, and this one's is {:?}", config.job)))
            }
            None => Ok(Some(checkpoints)),
        }
    }

    fn foreign(&self, difference: &str) -> Error {
        let path = self.directory.0.display();
        Error::Refused(format!(
            "the checkpoints in {path} belong to another job: {difference}. Give this one another --checkpoint-dir, or \
             remove them to start afresh"
        ))
    }

    /// Fails unless a loop with `settings` can go on from `origin`.
    fn check(&self, origin: &Origin, settings: &LoopSettings) -> Result<()> {
        let keys = origin.settings.keys().chain(settings.keys()).filter(|_| !origin.settings.is_empty());
        if let Some(key) =
            keys.filter(|key| !FREE.contains(&&key[..])).find(|&key| origin.settings.get(key) != settings.get(key))
        {
            let [theirs, own] =
                [&origin.settings, settings].map(|settings| settings.get(key).map_or("unset", String::as_str));
            return Err(self.foreign(&format!("its {key} is {theirs}, and this one's is {own}")));
        }
        match settings.get("number of steps").and_then(|steps| steps.parse::<u64>().ok()) {
            Some(steps) if (steps + 1..Position::END).contains(&origin.position.index) => {
                Err(self.foreign(&format!("it has come to {}, and this one has only {steps} steps", origin.position)))
            }
            _ => Ok(()),
        }
    }

    /// For a founder in the loop `loop_number`: the newest checkpoint that is whole.
    pub fn survey(&self, loop_number: u32, settings: &LoopSettings) -> Result<Option<Position>> {
        let newest = self.directory.newest(|manifest, folder| manifest.verify(folder).map(|()| manifest.origin));
        let Some(origin) = newest.map_err(Error::StateLost)? else { return Ok(None) };
        if origin.position.loop_number == loop_number {
            self.check(&origin, settings)?;
        }
        Ok(Some(origin.position))
    }

    pub fn restore(&self, position: Position, settings: &LoopSettings, state: &mut dyn State) -> Result<()> {
        let folder = self.directory.folder(position);
        let unusable = |error| Error::StateLost(format!("cannot use the checkpoint {}: {error}", folder.display()));
        let manifest = Manifest::read(&folder).map_err(unusable)?;
        self.check(&manifest.origin, settings)?;
        state.load(manifest.load(&folder).map_err(unusable)?)?;
        tracing::warn!("job {:?} resumes at {position}, from the checkpoint {}", self.job, folder.display());
        Ok(())
    }

    /// Fences the writers of other runs. Call it only on a member that has just heard from its job.
    pub fn claim(&self, run: RunId, again: bool) {
        if self.claimed.lock().replace(run) != Some(run) || again && !self.directory.is_claimed_by(run) {
            match self.directory.claim(run) {
                Err(error) if error.kind() != ErrorKind::NotFound => {
                    tracing::error!("cannot write to {}: {error}", self.directory.0.display())
                }
                Err(_) => _ = std::fs::create_dir_all(&self.directory.0).and_then(|()| self.directory.claim(run)),
                Ok(()) => {}
            }
        }
    }

    pub fn snapshot(
        &self,
        run: RunId,
        position: Position,
        settings: &LoopSettings,
        state: &dyn State,
    ) -> Result<Snapshot> {
        let copy = |(name, tensor): (String, crate::Tensor<'_>)| {
            Ok((name, if tensor.is_on_gpu() { tensor.to_host()?.into_owned()? } else { tensor.copied()? }))
        };
        let tensors = state.try_save()?.into_iter().map(copy).collect::<Result<_>>()?;
        Ok(Snapshot { run, origin: Origin { job: self.job.clone(), position, settings: settings.clone() }, tensors })
    }

    /// Whether another live job has written here.
    fn is_taken(&self, own: &Origin) -> bool {
        let newest = self.directory.positions().ok().and_then(|positions| positions.first().copied());
        let newest = newest.and_then(|position| Manifest::read(&self.directory.folder(position)).ok());
        newest.is_some_and(|Manifest { origin, .. }| {
            let same_loop = origin.position.loop_number == own.position.loop_number;
            origin.job != own.job || same_loop && self.check(&origin, &own.settings).is_err()
        })
    }

    /// Writes for a worker that has lost touch with its job. It takes the directory from nobody.
    pub fn write_if_unfenced(&self, snapshot: Snapshot, patience: Duration) -> Result<()> {
        self.writer.start(snapshot);
        self.wait(patience)
    }

    /// Starts to write. The job must have gone on since the snapshot was taken, so this worker is not one from before.
    pub fn write(&self, snapshot: Snapshot) {
        self.claim(snapshot.run, self.directory.is_claimed_by(snapshot.run) || !self.is_taken(&snapshot.origin));
        self.has_written.store(true, Relaxed);
        self.writer.start(snapshot);
    }

    /// When this worker last wrote one.
    pub fn written(&self) -> Option<Instant> {
        self.writer.written()
    }

    pub fn wait(&self, patience: Duration) -> Result<()> {
        self.writer.wait(patience).map_err(Error::System)
    }

    /// Waits for the last write. If the job is over and this worker was its writer, nothing but checkpoints is left.
    pub fn close(&self, patience: Duration, job_is_over: bool) {
        let _ = self.writer.wait(patience);
        if let Some(run) = self.claimed.lock().filter(|_| job_is_over && self.has_written.load(Relaxed)) {
            self.directory.release(run);
        }
    }
}
