//! The control link of a job of one worker, which agrees with itself.

use std::sync::Arc;

use reknit_protocol::{
    Attempt, Ballot, Bookmark, Dismissal, Incarnation, Member, Plan, RunId, ShapeRow, Share, Step, Term, ToCoordinator,
    ToWorker, Transfer, View, ViewId,
};

pub(crate) const TERM: Term = Term(1);
const VIEW: ViewId = ViewId(1);

#[derive(Default)]
pub(crate) struct Solo {
    last_commit: Option<Attempt>,
    next: Attempt,
    draining: bool,
    own: Incarnation,
    shapes: Vec<ShapeRow>,
    durable: bool,
    is_disk_behind: bool,
    has_saved: bool,
    has_sent_ahead: bool,
}

impl Solo {
    pub fn answer(&mut self, message: &ToCoordinator) -> Option<ToWorker> {
        Some(match message {
            ToCoordinator::Report(report) => {
                self.own = report.profile.id.incarnation;
                self.durable = report.checkpoints.is_some();
                let members = vec![Member { profile: report.profile.clone(), since: VIEW }];
                ToWorker::Seated {
                    run: RunId(self.own.0),
                    view: Arc::new(View { id: VIEW, members }),
                    last_commit: None,
                    begun: None,
                    after_loss: false,
                    ahead: Arc::default(),
                }
            }
            ToCoordinator::Enter { .. } if self.draining => {
                let must_save =
                    self.durable && self.last_commit.is_some() && !std::mem::replace(&mut self.has_saved, true);
                if must_save {
                    ToWorker::Save(Default::default())
                } else {
                    ToWorker::Dismiss(Dismissal::Released("drained".into()))
                }
            }
            ToCoordinator::Enter { entry, saved, .. } => match saved.as_ref().filter(|_| self.last_commit.is_none()) {
                Some(Bookmark { position, trail }) if !std::mem::replace(&mut self.has_sent_ahead, true) => {
                    ToWorker::Skip { run: RunId(self.own.0), to_loop: position.loop_number, trail: trail.clone() }
                }
                Some(Bookmark { position, .. }) if position.loop_number != entry.position.loop_number => {
                    let text = format!("the checkpoint is at {position}, and that loop has no steps here");
                    ToWorker::Dismiss(Dismissal::Refused(text))
                }
                saved => ToWorker::Plan(Plan {
                    attempt: Attempt { term: TERM, ..self.next },
                    view: VIEW,
                    last_commit: self.last_commit,
                    position: saved.map_or(entry.position, |saved| saved.position),
                    share: Share { start: 0, end: 1, total: 1 },
                    transfer: saved.map_or(Transfer::None, |_| Transfer::Restore(self.own)),
                    shapes: Arc::new(std::mem::take(&mut self.shapes)),
                    checkpoint_writer: self.durable.then_some(self.own),
                    is_disk_behind: self.is_disk_behind,
                    ..Plan::default()
                }),
            },
            &ToCoordinator::Vote { attempt, ballot: Ballot::Yes { effort, .. } } => {
                self.is_disk_behind = effort.disk.is_some_and(|disk| disk.is_behind);
                (self.last_commit, self.next) =
                    (Some(attempt), Attempt { step: Step(attempt.step.0 + 1), number: 0, ..attempt });
                ToWorker::Verdict { attempt, committed: true, next: None }
            }
            &ToCoordinator::Vote { attempt, .. } => {
                self.next.number += 1;
                ToWorker::Verdict { attempt, committed: false, next: None }
            }
            ToCoordinator::Finish => ToWorker::Dismiss(Dismissal::Finished),
            ToCoordinator::Declare(declarations) => {
                let rows = declarations.iter().cloned().map(|(key, descriptor)| ShapeRow {
                    key,
                    worker: self.own,
                    descriptor,
                });
                self.shapes.extend(rows);
                return None;
            }
            ToCoordinator::Drain => {
                self.draining = true;
                return None;
            }
            _ => return None,
        })
    }
}
