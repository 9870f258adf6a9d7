//! Checkpoints: the state on disk, with the position from which the program goes on.

mod claim;
mod directory;
mod format;
mod origin;
mod writer;

use std::fs::{File, TryLockError};
use std::path::Path;
use std::sync::Arc;
use std::time::{Duration, Instant};

use parking_lot::Mutex;
use reknit_protocol::{Bookmark, LoopSettings, Position, RunId, Timeouts, Trouble};

use self::claim::{Claim, Unclaimed};
use self::directory::Directory;
pub use self::format::{Manifest, Tensors};
use self::origin::foreign;
pub(crate) use self::origin::{Origin, Resume};
use self::writer::Writer;
use crate::metrics::{CheckpointMetrics, Metrics};
use crate::{Config, Error, Result, State, Tensor};

/// A directory that takes fewer bytes a second than this is taken to hang.
const SLOWEST: f64 = 5e6;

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
            .newest(|manifest, folder| manifest.load(folder).map(Some))
            .and_then(|found| found.ok_or_else(|| format!("there is no checkpoint in {}", path.display()))),
    };
    loaded.map_err(Error::Invalid)
}

/// A copy of the state on the host.
pub(crate) fn copy(state: &dyn State) -> Result<Tensors> {
    let copy = |(name, tensor): (String, Tensor<'_>)| {
        Ok((name, if tensor.is_on_gpu() { tensor.to_host()?.into_owned()? } else { tensor.copied()? }))
    };
    state.try_save()?.into_iter().map(copy).collect()
}

/// Takes the lock of `file`, or goes on without it.
fn lock_within(file: &File, patience: Duration) {
    let start = Instant::now();
    while matches!(file.try_lock(), Err(TryLockError::WouldBlock)) && start.elapsed() < patience {
        std::thread::sleep(Duration::from_millis(5));
    }
}

/// A copy of the state, ready to be written.
pub(crate) struct Snapshot {
    pub run: RunId,
    pub origin: Origin,
    pub tensors: Tensors,
}

/// A worker's checkpoint directory.
pub(crate) struct Checkpoints {
    pub every: u64,
    /// Whether there were any when the worker started.
    pub had_any: bool,
    writer: Writer,
    disk: Arc<Disk>,
    timeouts: Mutex<Timeouts>,
    /// The run that the writer has been told to claim the directory for.
    claiming: Mutex<Option<RunId>>,
}

/// What the writer's thread works with. Its locks are never held while it waits for the directory.
struct Disk {
    directory: Directory,
    metrics: Option<CheckpointMetrics>,
    claim: Mutex<Option<Claim>>,
    /// When the last write that succeeded began, and why the last one has failed.
    written: Mutex<Option<Instant>>,
    failure: Mutex<Option<String>>,
}

impl Disk {
    /// Makes the directory if need be, and refuses one that is another job's. Says whether it has checkpoints.
    fn open(&self, job: &str) -> Result<bool> {
        let path = &self.directory.0;
        let unusable =
            |error: std::io::Error| Error::Invalid(format!("cannot keep checkpoints in {}: {error}", path.display()));
        std::fs::create_dir_all(path).map_err(unusable)?;
        rustix::fs::access(path, rustix::fs::Access::WRITE_OK).map_err(|error| unusable(error.into()))?;
        if Manifest::is_in(path) {
            return Err(Error::Invalid(format!(
                "{} is one checkpoint; give the directory that holds it",
                path.display()
            )));
        }
        self.directory.check_renames().map_err(unusable)?;
        match self.directory.origins().next().filter(|origin| origin.job != job) {
            Some(other) => Err(foreign(path, &format!("its name is {:?}, and this one's is {job:?}", other.job))),
            None => Ok(!self.directory.positions().map_err(unusable)?.is_empty()),
        }
    }

    fn claim(&self, run: RunId, heir: bool) -> Result<(), Unclaimed> {
        let claim = self.directory.claim(run, heir)?;
        let before = self.claim.lock().replace(claim);
        drop(before);
        Ok(())
    }

    /// The job has gone on since the snapshot was taken, so this worker is not one from a run before.
    fn write_for_job(&self, snapshot: Snapshot) -> Result<(), String> {
        let (Snapshot { run, origin, .. }, path) = (&snapshot, &self.directory.0);
        let is_foreign = |other: Origin| {
            let same_loop = other.position.loop_number == origin.position.loop_number;
            other.job != origin.job || same_loop && other.check(path, &origin.settings).is_err()
        };
        if !self.directory.is_claimed_by(*run) && !self.directory.origins().next().is_some_and(is_foreign) {
            // A failure shows in the write.
            let _ = self.claim(*run, false);
        }
        self.write(snapshot)
    }

    /// All holders come here together, so they take turns, and only the first has to write.
    fn write_for_orphan(&self, snapshot: Snapshot, patience: Duration) -> Result<(), String> {
        let turn = File::open(self.directory.drafts(snapshot.run));
        turn.iter().for_each(|turn| lock_within(turn, patience));
        let own = &snapshot.origin;
        let is_as_good = |other: Origin| {
            other.position >= own.position && (other.resume != Resume::Never || own.resume == Resume::Never)
        };
        if turn.is_ok() && self.directory.origins().any(is_as_good) { Ok(()) } else { self.write(snapshot) }
    }

    fn write(&self, Snapshot { run, origin, tensors }: Snapshot) -> Result<(), String> {
        let (directory, position, start) = (&self.directory, origin.position, Instant::now());
        let outcome = directory.add(run, origin, &tensors).map_err(|error| {
            let taken = "another run of the job has taken the directory over";
            let cause = if directory.is_claimed_by(run) { error.to_string() } else { taken.into() };
            let path = directory.0.display();
            format!("cannot write the checkpoint of {position} to {path}: {cause}. Older checkpoints are unharmed")
        });
        match &outcome {
            Ok(folder) => {
                tracing::debug!("wrote the checkpoint {} in {:.1?}", folder.display(), start.elapsed());
                self.metrics.iter().for_each(|metrics| metrics.duration.observe(start.elapsed().as_secs_f64()));
                *self.written.lock() = Some(start);
            }
            Err(failure) => {
                tracing::error!("{failure}");
                self.metrics.iter().for_each(|metrics| metrics.failures.inc());
            }
        }
        *self.failure.lock() = outcome.as_ref().err().cloned();
        outcome.map(drop)
    }
}

impl Checkpoints {
    pub fn open(config: &Config, metrics: Option<&Metrics>) -> Result<Option<Checkpoints>> {
        let Some(path) = &config.checkpoint_dir else { return Ok(None) };
        // The program may change its working directory.
        let path = std::path::absolute(path)
            .map_err(|error| Error::Invalid(format!("cannot keep checkpoints in {}: {error}", path.display())))?;
        let (claim, written, failure) = Default::default();
        let metrics = metrics.map(|metrics| metrics.checkpoints.clone());
        let mut checkpoints = Checkpoints {
            every: config.checkpoint_every.unwrap_or(100),
            had_any: false,
            writer: Writer::new(path.clone()),
            disk: Arc::new(Disk { directory: Directory(path), metrics, claim, written, failure }),
            timeouts: Mutex::default(),
            claiming: Mutex::default(),
        };
        let job = config.job.clone();
        match checkpoints.run(checkpoints.patience(0), move |disk| disk.open(&job)) {
            Ok(had_any) => checkpoints.had_any = had_any?,
            // A joiner can do without it. A founder finds out when it looks for a checkpoint.
            Err(Trouble::Hung(text)) => tracing::error!("{text}"),
            Err(Trouble::Error(text)) => return Err(Error::System(text)),
        }
        Ok(Some(checkpoints))
    }

    pub fn set_timeouts(&self, timeouts: Timeouts) {
        *self.timeouts.lock() = timeouts;
    }

    /// How long work on this many bytes may take.
    fn patience(&self, bytes: usize) -> Duration {
        let Timeouts { silence, step } = *self.timeouts.lock();
        (2 * silence + Duration::from_secs_f64(bytes as f64 / SLOWEST)).min(step.max(2 * silence))
    }

    fn patience_for(&self, snapshot: &Snapshot) -> Duration {
        self.patience(snapshot.tensors.values().map(Tensor::byte_len).sum())
    }

    fn run<T: Send + 'static>(
        &self,
        patience: Duration,
        work: impl FnOnce(&Disk) -> T + Send + 'static,
    ) -> Result<T, Trouble> {
        let disk = self.disk.clone();
        self.writer.run(patience, false, move || work(&disk))
    }

    /// Reads what a job cannot begin without.
    fn read<T: Send + 'static>(&self, work: impl FnOnce(&Disk) -> Result<T> + Send + 'static) -> Result<T> {
        let patience = self.timeouts.lock().step;
        self.run(patience, work).map_err(|failure| Error::System(failure.into_text()))?
    }

    /// For a founder in the loop `loop_number`: claims the directory, and finds the checkpoint to resume from.
    pub fn survey(
        &self,
        run: RunId,
        heir: bool,
        loop_number: u32,
        settings: Arc<LoopSettings>,
    ) -> Result<Option<Bookmark>> {
        *self.claiming.lock() = Some(run);
        let deadline = Instant::now() + self.patience(0) / 2;
        let claimed = self.run(self.patience(0) * 3 / 2, move |disk| {
            let path = &disk.directory.0;
            let is_here = |origin: &Origin| {
                (origin.position.loop_number, loop_number) == (0, 0) && origin.resume != Resume::Never
            };
            // Another job's directory is left as it is.
            if let Some(origin) = disk.directory.origins().next().filter(is_here) {
                origin.check(path, &settings)?;
            }
            // The run before may be about to end.
            let claimed = loop {
                match disk.claim(run, heir) {
                    Err(Unclaimed::InUse(_)) if Instant::now() < deadline => {
                        std::thread::sleep(Duration::from_millis(50))
                    }
                    claimed => break claimed,
                }
            };
            match claimed {
                Err(error @ Unclaimed::InUse(_)) => {
                    return Err(Error::Refused(format!("cannot keep checkpoints in {}: {error}", path.display())));
                }
                Err(error) => tracing::error!("cannot write to {}: {error}", path.display()),
                Ok(()) => {}
            }
            Ok(())
        });
        claimed.map_err(|trouble| Error::System(trouble.into_text()))??;
        self.read(move |disk| {
            let found = disk.directory.to_resume_from().map_err(Error::StateLost)?;
            // One from before the first loop has nothing that the program has not just made again.
            Ok(found
                .filter(|origin| !origin.settings.is_empty() || heir && origin.resume == Resume::Always)
                .map(|origin| origin.bookmark()))
        })
    }

    pub fn restore(&self, position: Position, settings: Arc<LoopSettings>) -> Result<Tensors> {
        self.read(move |Disk { directory, .. }| {
            let folder = directory.folder(position);
            let unusable = |error| Error::StateLost(format!("cannot use the checkpoint {}: {error}", folder.display()));
            let manifest = Manifest::read(&folder).map_err(unusable)?;
            manifest.origin.check(&directory.0, &settings)?;
            let tensors = manifest.load(&folder).map_err(unusable)?;
            tracing::warn!(
                "job {:?} resumes at {position}, from the checkpoint {}",
                manifest.origin.job,
                folder.display()
            );
            Ok(tensors)
        })
    }

    /// Shows that this member of `run` is alive. Call it only on one that has just heard from its job.
    pub fn claim(&self, run: RunId, heir: bool) {
        if self.claiming.lock().replace(run) != Some(run) {
            let disk = self.disk.clone();
            self.start(self.patience(0), false, move || {
                if let Err(error) = disk.claim(run, heir) {
                    tracing::error!("cannot write to {}: {error}", disk.directory.0.display());
                }
            });
        }
    }

    fn start(&self, patience: Duration, is_write: bool, work: impl FnOnce() + Send + 'static) {
        if let Err(failure) = self.writer.start(patience, is_write, work) {
            tracing::error!("{}", self.disk.failure.lock().insert(failure.into_text()));
        }
    }

    /// Writes in the background. A failure is logged.
    pub fn start_write(&self, snapshot: Snapshot) {
        let disk = self.disk.clone();
        self.start(self.patience_for(&snapshot), true, move || drop(disk.write_for_job(snapshot)));
    }

    pub fn write(&self, snapshot: Snapshot) -> Result<(), Trouble> {
        let disk = self.disk.clone();
        self.writer
            .run(self.patience_for(&snapshot), true, move || disk.write_for_job(snapshot))?
            .map_err(Trouble::Error)
    }

    /// Writes for a worker that has lost touch with its job. It takes the directory from nobody.
    pub fn write_as_orphan(&self, snapshot: Snapshot) -> Result<(), Trouble> {
        let (disk, patience) = (self.disk.clone(), self.patience_for(&snapshot));
        self.writer.run(2 * patience, true, move || disk.write_for_orphan(snapshot, patience))?.map_err(Trouble::Error)
    }

    /// When this worker last wrote one.
    pub fn written(&self) -> Option<Instant> {
        *self.disk.written.lock()
    }

    pub fn hang(&self) -> Option<String> {
        self.writer.hang()
    }

    /// Why the last write has failed, if it has.
    pub fn failure(&self) -> Option<String> {
        self.disk.failure.lock().clone()
    }

    /// Waits for the writes in the background, unless the directory hangs.
    pub fn wait(&self) {
        let _ = self.writer.wait();
    }

    /// Waits for the last write. If the job is over and this worker was its writer, nothing but checkpoints is left.
    pub fn close(&self, job_is_over: bool) {
        let closed = self.run(self.patience(0), move |disk| {
            let run = disk.claim.lock().take().map(|claim| claim.run);
            let has_written = disk.written.lock().is_some();
            run.filter(|_| job_is_over && has_written).into_iter().for_each(|run| disk.directory.release(run));
        });
        if let Err(Trouble::Hung(text)) = closed {
            tracing::error!("{text}; leaving without it");
        }
    }
}
