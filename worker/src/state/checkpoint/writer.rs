//! The actor that does all of a worker's work in its checkpoint directory, one task at a time.

use std::fs::File;
use std::sync::Arc;
use std::sync::mpsc::Sender;
use std::time::{Duration, Instant};

use reknit_collectives::os::block_file_size_signal;
use reknit_protocol::{Bookmark, LoopSettings, Position, RunId};

use super::claim::{Claim, Unclaimed, lock_within};
use super::directory::Directory;
use super::format::Manifest;
use super::origin::{Origin, Resume, foreign};
use crate::error::{Error, Result};
use crate::metrics::CheckpointMetrics;
use crate::runtime::{Actor, DiskTask, DiskWatch};
use crate::state::tensors::Tensors;

/// A copy of the state, ready to be written.
pub(crate) struct Snapshot {
    pub run: RunId,
    pub origin: Origin,
    pub tensors: Tensors,
}

/// A founder of `run`, which has come to the loop `loop_number`.
pub(super) struct Founder {
    pub run: RunId,
    pub follows_loss: bool,
    pub loop_number: u32,
    pub settings: Arc<LoopSettings>,
}

pub(super) enum Request {
    /// Makes the directory if need be, and refuses one that is another job's. Answers whether it has checkpoints.
    Open {
        job: String,
        reply: Sender<Result<bool>>,
    },
    /// Claims the directory for a run that is under way. A failure is logged.
    Claim {
        run: RunId,
        follows_loss: bool,
    },
    /// Claims it for a new run, and waits until `deadline` for the one before to end.
    ClaimForNewRun {
        founder: Founder,
        deadline: Instant,
        reply: Sender<Result<()>>,
    },
    /// Finds the checkpoint to resume from.
    Find {
        follows_loss: bool,
        reply: Sender<Result<Option<Bookmark>>>,
    },
    Restore {
        position: Position,
        settings: Arc<LoopSettings>,
        reply: Sender<Result<Tensors>>,
    },
    Write {
        snapshot: Snapshot,
        reply: Sender<Result<(), String>>,
    },
    /// Writes for a worker that has lost touch with its job, after waiting up to `patience` for its turn.
    WriteAsOrphan {
        snapshot: Snapshot,
        patience: Duration,
        reply: Sender<Result<(), String>>,
    },
    /// Gives up this worker's claim. If the job is over and this worker was its writer, nothing but checkpoints is left.
    Close {
        job_is_over: bool,
        reply: Sender<()>,
    },
}

impl Request {
    pub fn is_write(&self) -> bool {
        matches!(self, Request::Write { .. } | Request::WriteAsOrphan { .. })
    }
}

pub(super) struct Writer {
    directory: Directory,
    watch: Arc<DiskWatch>,
    metrics: Option<CheckpointMetrics>,
    claim: Option<Claim>,
}

impl Actor for Writer {
    const NAME: &'static str = "the checkpoint writer";
    type Message = (Request, DiskTask);

    fn handle(&mut self, (request, mut task): (Request, DiskTask)) {
        block_file_size_signal();
        task.begin();
        // Nobody listens to the reply of a write in the background, or after a deadline.
        match request {
            Request::Open { job, reply } => drop(reply.send(self.open(&job))),
            Request::Claim { run, follows_loss } => {
                self.claim(run, follows_loss).unwrap_or_else(|error| self.log(&error))
            }
            Request::ClaimForNewRun { founder, deadline, reply } => {
                drop(reply.send(self.claim_for_new_run(&founder, deadline)))
            }
            Request::Find { follows_loss, reply } => drop(reply.send(self.find(follows_loss))),
            Request::Restore { position, settings, reply } => drop(reply.send(self.restore(position, &settings))),
            Request::Write { snapshot, reply } => drop(reply.send(self.write_for_job(snapshot))),
            Request::WriteAsOrphan { snapshot, patience, reply } => {
                drop(reply.send(self.write_for_orphan(snapshot, patience)));
            }
            Request::Close { job_is_over, reply } => {
                self.close(job_is_over);
                let _ = reply.send(());
            }
        }
    }
}

impl Writer {
    pub fn new(directory: Directory, watch: Arc<DiskWatch>, metrics: Option<CheckpointMetrics>) -> Writer {
        Writer { directory, watch, metrics, claim: None }
    }

    fn open(&self, job: &str) -> Result<bool> {
        let path = self.directory.path();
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

    fn claim(&mut self, run: RunId, follows_loss: bool) -> Result<(), Unclaimed> {
        self.claim = Some(self.directory.claim(run, follows_loss)?);
        Ok(())
    }

    fn log(&self, error: &Unclaimed) {
        tracing::error!("cannot write to {}: {error}", self.directory.path().display());
    }

    fn claim_for_new_run(&mut self, founder: &Founder, deadline: Instant) -> Result<()> {
        let is_here = |origin: &Origin| {
            (origin.position.loop_number, founder.loop_number) == (0, 0) && origin.resume != Resume::Never
        };
        // Another job's directory is left as it is.
        if let Some(origin) = self.directory.origins().next().filter(is_here) {
            origin.check(self.directory.path(), &founder.settings)?;
        }
        loop {
            match self.claim(founder.run, founder.follows_loss) {
                Err(Unclaimed::InUse(_)) if Instant::now() < deadline => std::thread::sleep(Duration::from_millis(50)),
                Err(error @ Unclaimed::InUse(_)) => {
                    let path = self.directory.path().display();
                    return Err(Error::Refused(format!("cannot keep checkpoints in {path}: {error}")));
                }
                other => {
                    other.unwrap_or_else(|error| self.log(&error));
                    return Ok(());
                }
            }
        }
    }

    fn find(&self, follows_loss: bool) -> Result<Option<Bookmark>> {
        let found = self.directory.to_resume_from().map_err(Error::StateLost)?;
        // One from before the first loop has nothing that the program has not just made again.
        let is_needed =
            |origin: &Origin| !origin.settings.is_empty() || follows_loss && origin.resume == Resume::Always;
        Ok(found.filter(is_needed).map(|origin| origin.bookmark()))
    }

    fn restore(&self, position: Position, settings: &LoopSettings) -> Result<Tensors> {
        let folder = self.directory.folder(position);
        let unusable = |error| Error::StateLost(format!("cannot use the checkpoint {}: {error}", folder.display()));
        let manifest = Manifest::read(&folder).map_err(unusable)?;
        manifest.origin.check(self.directory.path(), settings)?;
        let tensors = manifest.load(&folder).map_err(unusable)?;
        tracing::warn!("job {:?} resumes at {position}, from the checkpoint {}", manifest.origin.job, folder.display());
        Ok(tensors)
    }

    /// The job has committed since the snapshot was taken. So this worker is of the current run, and may claim the
    /// directory again.
    fn write_for_job(&mut self, snapshot: Snapshot) -> Result<(), String> {
        let (Snapshot { run, origin, .. }, path) = (&snapshot, self.directory.path());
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
            let path = directory.path().display();
            format!("cannot write the checkpoint of {position} to {path}: {cause}. Older checkpoints are unharmed")
        });
        match &outcome {
            Ok(folder) => {
                tracing::debug!("wrote the checkpoint {} in {:.1?}", folder.display(), start.elapsed());
                self.metrics.iter().for_each(|metrics| metrics.duration.observe(start.elapsed().as_secs_f64()));
                self.watch.note_written(start);
            }
            Err(failure) => {
                tracing::error!("{failure}");
                self.metrics.iter().for_each(|metrics| metrics.failures.inc());
                self.watch.note_failure(failure.clone());
            }
        }
        outcome.map(drop)
    }

    fn close(&mut self, job_is_over: bool) {
        let releases = job_is_over && self.watch.written().is_some();
        self.claim.take().filter(|_| releases).into_iter().for_each(Claim::release);
    }
}
