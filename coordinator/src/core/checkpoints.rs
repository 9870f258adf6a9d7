//! The gate's part in checkpoints: founding a job from one, and asking for one before the last holders go.

use reknit_protocol::{Dismissal, Incarnation, Position, ToWorker};

use super::{Cause, JobCore};

impl JobCore {
    /// The newest checkpoint that a founder has, and the first founder that has it.
    pub(super) fn best_checkpoint(&self) -> Option<(Position, Incarnation)> {
        let founders = self.last_commit.is_none().then(|| self.active())?;
        let offers = founders.filter_map(|(id, worker)| Some((worker.saved?, id)));
        offers.reduce(|best, offer| if offer.0 > best.0 { offer } else { best })
    }

    /// Before the first commit: brings the founders to the loop of the checkpoint, if there is one to restore. False if
    /// the gate has to wait, or they have been sent away.
    pub(super) fn gather_founders(&mut self) -> bool {
        let best = self.best_checkpoint().map(|(position, _)| position);
        self.must_restore |= best.is_some();
        let founders: Vec<_> =
            self.active().map(|(id, worker)| (id, worker.entry.as_ref().map(|entry| entry.position))).collect();
        let Some(position) = best else {
            let (job, loss) =
                (&self.name, self.record.after_loss.as_deref().unwrap_or("its checkpoint's holder is gone"));
            let text = format!(
                "job {job:?} has lost its state ({loss}), and its workers have no checkpoint. To start afresh under that \
                 name, run `reknit forget {job} --coordinator ADDR`"
            );
            for (id, _) in founders.into_iter().filter(|_| self.must_restore).collect::<Vec<_>>() {
                self.release(id, Cause::Refusal, "has no checkpoint", Dismissal::StateLost(text.clone()));
            }
            return !self.must_restore;
        };
        for (id, own) in founders {
            let worker = self.workers.get_mut(&id).expect("it is active");
            match own.map(|own| own.loop_number.cmp(&position.loop_number)) {
                Some(std::cmp::Ordering::Less) => {
                    worker.entry = None;
                    self.awaited.insert(id);
                    self.tell(id, ToWorker::Skip { run: self.record.run, to_loop: position.loop_number });
                }
                Some(std::cmp::Ordering::Greater) => {
                    let text = format!("the job resumes from {position}, which this worker has passed; start it again");
                    self.release(id, Cause::Refusal, "is past the checkpoint", Dismissal::Refused(text));
                }
                _ => worker.entry.iter_mut().for_each(|entry| entry.position = position),
            }
        }
        self.awaited.is_empty() && self.leaving.is_empty()
    }

    /// Has a holder write a checkpoint, and the next if that fails. Says whether there is one; `None` while it waits.
    pub(super) fn save_before_the_end(&mut self) -> Option<bool> {
        if self.last_commit.is_none()
            || self.holders().any(|(_, worker)| worker.asked && worker.saved == Some(self.position))
        {
            return Some(self.last_commit.is_some());
        }
        let next =
            self.holders().find(|(id, worker)| worker.durable && !worker.asked && !self.audits.healing.contains(id));
        let Some((id, _)) = next else { return Some(false) };
        let worker = self.workers.get_mut(&id).expect("it is active");
        (worker.asked, worker.entry) = (true, None);
        self.awaited.insert(id);
        self.tell(id, ToWorker::Save);
        None
    }
}
