//! The gate's part in checkpoints: founding a job from one, and asking for one before the last holders go.

use reknit_protocol::{Bookmark, Dismissal, Incarnation, ToWorker, Trouble};

use super::{Cause, JobCore};

impl JobCore {
    /// The newest checkpoint that a founder has, and the first founder that has it.
    pub(super) fn best_checkpoint(&self) -> Option<(&Bookmark, Incarnation)> {
        let founders = self.last_commit.is_none().then(|| self.active())?;
        let offers = founders.filter_map(|(id, worker)| Some((worker.saved.as_ref()?, id)));
        offers.reduce(|best, offer| if offer.0.position > best.0.position { offer } else { best })
    }

    /// Before the first commit: brings the founders to the loop of the checkpoint, if there is one to restore. False if
    /// the gate has to wait, or they have been sent away.
    pub(super) fn gather_founders(&mut self) -> bool {
        let best = self.best_checkpoint().map(|(bookmark, _)| bookmark.clone());
        self.must_restore |= best.is_some();
        let founders: Vec<_> =
            self.active().map(|(id, worker)| (id, worker.entry.as_ref().map(|entry| entry.position))).collect();
        let Some(Bookmark { position, trail }) = best else {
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
            let is_there = own.is_some_and(|own| own.loop_number == position.loop_number);
            if worker.sent_to != Some(position.loop_number) {
                self.awaited.insert(id);
                self.send_to(id, position.loop_number, trail.clone());
            } else if is_there {
                worker.entry.iter_mut().for_each(|entry| entry.position = position);
            } else {
                let text = format!("the job resumes from {position}, which this worker has passed; start it again");
                self.release(id, Cause::Refusal, "is past the checkpoint", Dismissal::Refused(text));
            }
        }
        self.awaited.is_empty() && self.leaving.is_empty()
    }

    /// Has a holder write a checkpoint, and the next if that fails. Says whether there is one; `None` while it waits.
    pub(super) fn save_before_the_end(&mut self) -> Option<bool> {
        let is_current = |saved: &Bookmark| saved.position == self.position;
        if self.last_commit.is_none()
            || self.holders().any(|(_, worker)| worker.asked && worker.saved.as_ref().is_some_and(is_current))
        {
            return Some(self.last_commit.is_some());
        }
        // A directory that hangs on two members hangs on all.
        let hung = self
            .holders()
            .filter(|(_, worker)| worker.asked && matches!(worker.trouble, Some(Trouble::Hung(_))))
            .count();
        let next = self.holders().find(|(_, worker)| worker.durable && !worker.asked && hung < 2);
        let Some((id, _)) = next else { return Some(false) };
        let worker = self.workers.get_mut(&id).expect("it is active");
        (worker.asked, worker.entry) = (true, None);
        self.awaited.insert(id);
        self.tell(id, ToWorker::Save);
        None
    }
}
