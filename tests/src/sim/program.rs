//! A simulated worker's program: one loop of real rounds over a state of one number, with a collective after each.
//! It may have sharded state too.

use std::sync::Arc;
use std::time::Duration;

use reknit_protocol::{Bookmark, Entry, LoopSettings, Plan, Position, RunId, SaveOrder, Transfer};
use reknit_worker::Site;
use reknit_worker::host::Host;
use reknit_worker::round::{Attempt, Holder, Length, Rounds};
use reknit_worker::{Error, Result};

use super::collective::{call_between_steps, gather_states};
use super::pieces::{Pieces, is_source};
use super::process::Process;
use super::worker::hash;

pub(super) fn main(process: &Process<'_>) {
    match train(process) {
        Ok(()) => {
            process.update(|core| core.finish());
            process.block(|core| core.end().map(drop), |_| {});
        }
        Err(error @ (Error::Mismatch(_) | Error::Invalid(_) | Error::StepAborted)) => {
            process.touch(|worker, _, _| panic!("{}'s program is correct, and is told: {error}", worker.name()))
        }
        Err(error) => drop(process.fail(error)),
    }
}

fn train(process: &Process<'_>) -> Result<()> {
    process.block(|core| core.end().cloned().or(core.is_placed().then_some(Ok(()))), |_| {})?;
    let (own, steps) = process.touch(|worker, ledger, _| (worker.core.own(), ledger.steps));
    let mut rounds = Rounds::open(process, own, Site::named("train"), Length::Fixed(steps))?;
    let mut model = Model { process, run: RunId(0), settings: Arc::default(), moved: None };
    while let Some(mut attempt) = rounds.begin(&mut model)? {
        let gradient = model.compute(&attempt);
        process.touch(|worker, _, _| worker.is_voting = true);
        let committed = attempt.commit(gradient)?;
        process.touch(|worker, _, _| worker.is_voting = false);
        if let Some(gradient) = committed {
            model.update(&attempt, gradient);
            model.gather()?;
        }
        if process.touch(|worker, _, _| worker.calls) {
            call_between_steps(process)?;
        }
    }
    assert_eq!(rounds.position().index, steps, "the only loop has been skipped");
    process.touch(|worker, _, _| assert!(!worker.pieces.is_torn, "{} ends with torn weights", worker.name()));
    Ok(())
}

/// The worker's state, and its checkpoints in the ledger.
struct Model<'a> {
    process: &'a Process<'a>,
    /// The run of the attempt that it last began.
    run: RunId,
    settings: Arc<LoopSettings>,
    /// Its pieces if that attempt commits.
    moved: Option<Pieces>,
}

/// Whether a periodic checkpoint is written before the step `index`.
fn is_checkpoint_due(index: u64) -> bool {
    index % 3 == 2
}

impl Model<'_> {
    /// Gives a gradient that depends on the attempt and on its members.
    fn compute(&self, attempt: &Attempt<&Process<'_>>) -> Result<u64> {
        let plan = attempt.plan();
        let gathered = gather_states(self.process, |worker, ledger| {
            ledger.check_start(worker.name(), self.run, attempt.position().index, worker.state);
            let first = worker.lingers.and_then(|count| Some((plan.share.of(count).next()?, count)));
            if plan.watched && first.map(|(batch, _)| batch) != worker.batch {
                worker.core.report_micro_batch(first);
            }
            worker.batch = first.map(|(batch, _)| batch);
            worker.batch.is_none()
        });
        self.process.touch(|worker, _, _| worker.batch = None);
        let (states, team) = gathered?;
        assert!(states.iter().all(|&state| state == states[0]), "members hold different states");
        Ok(hash(&[plan.attempt.term.0, plan.attempt.step.0, plan.attempt.number.into(), team.digest()]))
    }

    /// The call after an update of sharded state.
    fn gather(&self) -> Result<()> {
        if self.process.touch(|worker, _, _| worker.pieces.copies == 0) {
            return Ok(());
        }
        let team = call_between_steps(self.process)?;
        self.process.touch(|worker, _, _| {
            worker.pieces.is_torn = team.is_none();
            let contributes =
                |id| team.as_ref().is_none_or(|team| team.members().iter().any(|one| one.incarnation() == id));
            assert!(worker.pieces.are_with(contributes), "{} gathers without a keeper of each piece", worker.name());
        });
        Ok(())
    }

    /// Lays the pieces out for the attempt of `plan`, and offers those that this worker then has.
    fn move_pieces(&mut self, plan: &Plan) -> Result<()> {
        self.process.touch(|worker, ledger, _| {
            if let Some(view) = worker.core.base().filter(|_| is_source(&plan.transfer, worker.core.own())) {
                let held = (worker.pieces.clone(), worker.pieces.plan(plan, &view.members));
                ledger.shelf.insert((plan.attempt, worker.core.own()), held);
            }
        });
        let (_, team) = gather_states(self.process, |_, _| true)?;
        let moved =
            self.process.touch(|worker, ledger, _| worker.pieces.fetch(plan, &team, &ledger.shelf, worker.state));
        let moved = self.moved.insert(moved.expect("a plan is out although a piece has no keeper"));
        self.process.with(|core| core.offer_pieces(moved.keeping()));
        Ok(())
    }

    /// Makes the replicated state the job's.
    fn transfer(&self, plan: &Plan, fetches: bool) -> Result<()> {
        let (states, team) = gather_states(self.process, |_, _| true)?;
        let source = team.members().iter().position(|member| is_source(&plan.transfer, member.incarnation()));
        self.process.touch(|worker, _, _| {
            if !is_source(&plan.transfer, worker.core.own()) {
                worker.state = states[source.expect("a member has the state")];
            }
            if fetches {
                (worker.flaw, worker.is_condemned, worker.pieces.is_torn) = (0, false, false);
            }
        });
        Ok(())
    }

    fn update(&mut self, attempt: &Attempt<&Process<'_>>, gradient: u64) {
        let (plan, index) = (attempt.plan(), attempt.position().index);
        self.process.touch(|worker, ledger, _| {
            assert!(!worker.is_condemned, "{} commits with a state that has diverged", worker.name());
            if plan.checkpoint_writer == Some(worker.core.own()) && is_checkpoint_due(index) {
                worker.writing = Some((self.run, index));
            }
            assert!(!worker.pieces.is_torn, "{} commits with torn weights", worker.name());
            self.moved.take().into_iter().for_each(|moved| worker.pieces = moved);
            worker.pieces.update(worker.state, hash(&[worker.state, gradient]));
            (worker.state, worker.index) = (hash(&[worker.state, gradient]), index + 1);
            ledger.check_commit(worker.name(), self.run, index, plan.attempt, worker.state);
        });
    }

    fn write_checkpoint(&self, at: &Bookmark) {
        self.process.touch(|worker, ledger, _| {
            assert!(!worker.is_condemned, "{} saves a state that has diverged", worker.name());
            ledger.check_start(worker.name(), self.run, at.position.index, worker.state);
            ledger.save(self.run, at.position.index);
        });
    }
}

impl Holder for Model<'_> {
    fn settings(&mut self) -> (Arc<LoopSettings>, u64) {
        (self.settings.clone(), 0)
    }

    fn digest(&mut self) -> Result<u64> {
        Ok(0)
    }

    fn find_checkpoint(&mut self, _: &Entry) -> Result<Option<Bookmark>> {
        let newest = self.process.touch(|_, ledger, _| ledger.checkpoints.keys().next_back().copied());
        Ok(newest.map(|index| Bookmark { position: Position { loop_number: 0, index }, trail: None }))
    }

    fn save(&mut self, at: &Bookmark, order: &SaveOrder) -> Result<bool> {
        if !self.process.touch(|worker, _, _| worker.pieces.are_with(|id| order.writers.contains(&id))) {
            return Ok(false);
        }
        self.process.with(|core| core.set_busy(Some("saves".into())));
        self.process.wait(|worker, _, _, _| (worker.disk_delay == 0).then_some(()));
        self.write_checkpoint(at);
        self.process.with(|core| core.set_busy(None));
        Ok(true)
    }

    fn save_as_orphan(&mut self, at: &Bookmark, is_whole: bool) {
        if is_whole && self.process.touch(|worker, _, _| worker.pieces.are_with(|id| id == worker.core.own())) {
            self.write_checkpoint(at);
        }
        self.process.update(|core| core.end_after_last_save(is_whole));
    }

    fn open(&mut self, plan: &Plan, at: &Bookmark, fetches: bool) -> Result<()> {
        let copies = self.process.touch(|worker, ledger, _| {
            (worker.attempt, self.run, self.moved) = (Some(plan.attempt), worker.core.run(), None);
            if plan.transfer == Transfer::Restore(worker.core.own()) {
                worker.state = ledger.saved_state(at.position.index);
            }
            if fetches {
                let is_torn = worker.pieces.is_torn;
                worker.pieces = Pieces::new(worker.pieces.copies);
                worker.pieces.is_torn = is_torn;
            }
            worker.pieces.copies
        });
        if plan.transfer != Transfer::None {
            self.transfer(plan, fetches)?;
        }
        if copies > 0 { self.move_pieces(plan) } else { Ok(()) }
    }

    fn finish_restore(&mut self) -> Result<()> {
        Ok(())
    }

    fn restored(&mut self, at: &Bookmark) -> Result<()> {
        self.process.touch(|worker, ledger, _| {
            self.moved.take().into_iter().for_each(|moved| worker.pieces = moved);
            worker.index = at.position.index;
            ledger.check_restore(worker.name(), self.run, worker.index, worker.state);
        });
        Ok(())
    }

    fn prepare(&mut self, plan: &Plan, at: &Bookmark, has_fetched: bool) -> Result<Option<(u64, Duration)>> {
        let is_due = plan.audit || plan.last_commit.is_some() && is_checkpoint_due(at.position.index);
        Ok(self.process.touch(|worker, _, _| {
            worker.index = at.position.index;
            (is_due && !has_fetched).then_some((worker.flaw, worker.audit_cost))
        }))
    }
}
