//! A worker's handle on its checkpoint writer. It waits for the writer only until a deadline, so a directory that hangs
//! stops nothing else.

use std::sync::{Arc, mpsc};
use std::time::{Duration, Instant};

use parking_lot::Mutex;
use reknit_collectives::Tensor;
use reknit_protocol::{Bookmark, LoopSettings, Position, RunId, Trouble};

use super::directory::Directory;
use super::writer::{Founder, Request, Snapshot, Writer};
use crate::config::Config;
use crate::error::{Error, Result};
use crate::metrics::Metrics;
use crate::runtime::{Address, DiskWatch, Supervisor};
use crate::state::tensors::Tensors;

pub(crate) struct Checkpoints {
    every: u64,
    had_any: bool,
    writer: Address<Writer>,
    watch: Arc<DiskWatch>,
    /// The run that the writer has been told to claim the directory for.
    claiming: Mutex<Option<RunId>>,
}

fn as_error(trouble: Trouble) -> Error {
    Error::System(trouble.into_text())
}

impl Checkpoints {
    pub fn open(config: &Config, metrics: Option<&Metrics>) -> Result<Option<Checkpoints>> {
        let Some(path) = &config.checkpoint_dir else { return Ok(None) };
        // The program may change its working directory.
        let path = std::path::absolute(path)
            .map_err(|error| Error::Invalid(format!("cannot keep checkpoints in {}: {error}", path.display())))?;
        let (watch, metrics) = (DiskWatch::new(path.clone()), metrics.map(|metrics| metrics.checkpoints.clone()));
        let writer = Writer::new(Directory::new(path), watch.clone(), metrics);
        // A writer that fails costs one checkpoint, and the job goes on.
        let watched = watch.clone();
        let supervisor = Supervisor::new("reknit-checkpoint", "checkpoints", None, move |error| {
            tracing::error!("{error}");
            watched.note_failure(error.to_string());
        });
        let mut checkpoints = Checkpoints {
            every: config.checkpoint_every.unwrap_or(100),
            had_any: false,
            writer: Address::new(writer, supervisor),
            watch,
            claiming: Mutex::default(),
        };
        match checkpoints.ask(checkpoints.watch.patience(0), |reply| Request::Open { job: config.job.clone(), reply }) {
            Ok(had_any) => checkpoints.had_any = had_any?,
            // A joiner can do without it. A founder finds out when it looks for a checkpoint.
            Err(Trouble::Hung(text)) => tracing::error!("{text}"),
            Err(Trouble::Error(text)) => return Err(Error::System(text)),
        }
        Ok(Some(checkpoints))
    }

    /// How many steps lie between two periodic checkpoints.
    pub fn every(&self) -> u64 {
        self.every
    }

    /// Whether the directory had any when the worker started.
    pub fn had_any(&self) -> bool {
        self.had_any
    }

    pub fn watch(&self) -> &Arc<DiskWatch> {
        &self.watch
    }

    /// A newer write takes the place of one that waits, so a slow disk costs checkpoints and not memory or time.
    fn tell(&self, patience: Duration, request: Request) {
        let task = self.watch.add_task(patience);
        if request.is_write() {
            self.writer.withdraw(|(waiting, _)| waiting.is_write());
        }
        self.writer.send((request, task));
    }

    fn ask<T>(&self, patience: Duration, request: impl FnOnce(mpsc::Sender<T>) -> Request) -> Result<T, Trouble> {
        let ((reply, answer), earlier) = (mpsc::channel(), self.watch.failure());
        self.tell(patience, request(reply));
        self.watch.wait()?;
        let cause = || self.watch.failure().filter(|failure| Some(failure) != earlier.as_ref());
        answer
            .try_recv()
            .map_err(|_| Trouble::Error(cause().unwrap_or_else(|| "the checkpoint writer has failed".into())))
    }

    fn patience_for(&self, snapshot: &Snapshot) -> Duration {
        self.watch.patience(snapshot.tensors.values().map(Tensor::byte_len).sum())
    }

    /// For a founder in the loop `loop_number`: claims the directory, and finds the checkpoint to resume from.
    pub fn find(
        &self,
        run: RunId,
        follows_loss: bool,
        loop_number: u32,
        settings: Arc<LoopSettings>,
    ) -> Result<Option<Bookmark>> {
        *self.claiming.lock() = Some(run);
        let (founder, patience) = (Founder { run, follows_loss, loop_number, settings }, self.watch.patience(0));
        let deadline = Instant::now() + patience / 2;
        self.ask(patience * 3 / 2, |reply| Request::ClaimForNewRun { founder, deadline, reply })
            .map_err(as_error)??;
        self.ask(self.watch.patience_to_read(), |reply| Request::Find { follows_loss, reply }).map_err(as_error)?
    }

    pub fn restore(&self, position: Position, settings: Arc<LoopSettings>) -> Result<Tensors> {
        let request = |reply| Request::Restore { position, settings, reply };
        self.ask(self.watch.patience_to_read(), request).map_err(as_error)?
    }

    /// Shows that this member of `run` is alive. Call it only on one that has just heard from its job.
    pub fn claim(&self, run: RunId, follows_loss: bool) {
        if self.claiming.lock().replace(run) != Some(run) {
            self.tell(self.watch.patience(0), Request::Claim { run, follows_loss });
        }
    }

    /// Writes in the background. A failure is logged.
    pub fn start_write(&self, snapshot: Snapshot) {
        self.tell(self.patience_for(&snapshot), Request::Write { snapshot, reply: mpsc::channel().0 });
    }

    pub fn write(&self, snapshot: Snapshot) -> Result<(), Trouble> {
        self.ask(self.patience_for(&snapshot), |reply| Request::Write { snapshot, reply })?.map_err(Trouble::Error)
    }

    /// Writes for a worker that has lost touch with its job. It takes the directory from nobody.
    pub fn write_as_orphan(&self, snapshot: Snapshot) -> Result<(), Trouble> {
        let patience = self.patience_for(&snapshot);
        self.ask(2 * patience, |reply| Request::WriteAsOrphan { snapshot, patience, reply })?.map_err(Trouble::Error)
    }

    /// Waits for the writes in the background, unless the directory hangs.
    pub fn wait(&self) {
        let _ = self.watch.wait();
    }

    /// Waits for the last write, and gives up this worker's claim.
    pub fn close(&self, job_is_over: bool) {
        if let Err(Trouble::Hung(text)) =
            self.ask(self.watch.patience(0), |reply| Request::Close { job_is_over, reply })
        {
            tracing::error!("{text}; leaving without it");
        }
    }
}
