//! The control link of a job of one worker, which agrees with itself.

use std::sync::Arc;

use reknit_protocol::{
    Attempt, Ballot, Dismissal, Incarnation, Member, Plan, RunId, ShapeRow, Share, Step, Term, ToCoordinator, ToWorker,
    Transfer, View, ViewId,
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
}

impl Solo {
    pub fn answer(&mut self, message: &ToCoordinator) -> Option<ToWorker> {
        Some(match message {
            ToCoordinator::Report(report) => {
                self.own = report.profile.id.incarnation;
                let members = vec![Member { profile: report.profile.clone(), since: VIEW }];
                ToWorker::Seated {
                    run: RunId(0),
                    view: Arc::new(View { id: VIEW, members }),
                    last_commit: None,
                    begun: None,
                }
            }
            ToCoordinator::Enter { .. } if self.draining => ToWorker::Dismiss(Dismissal::Released("drained".into())),
            ToCoordinator::Enter { entry, .. } => ToWorker::Plan(Plan {
                attempt: Attempt { term: TERM, ..self.next },
                view: VIEW,
                last_commit: self.last_commit,
                position: entry.position,
                share: Share { start: 0, end: 1, total: 1 },
                transfer: Transfer::None,
                shapes: Arc::new(std::mem::take(&mut self.shapes)),
            }),
            &ToCoordinator::Vote { attempt, ballot: Ballot::Yes { .. } } => {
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
