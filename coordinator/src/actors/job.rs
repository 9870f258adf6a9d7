//! The job actor: it feeds one job's core with events and the time, and carries out the core's actions.

use std::collections::HashMap;
use std::sync::Arc;
use std::time::{Duration, Instant};

use actix::prelude::*;
use prometheus::proto::MetricFamily;
use reknit_protocol::{Incarnation, Term, Timeouts, ToCoordinator, ToWorker};

use super::messages::{Deposed, messages};
use super::outbox::{Frame, Outbox};
use super::writer::{StoreActor, Write};
use crate::core::{Action, Cause, JobCore, LinkId, Note, Time};
use crate::history::History;
use crate::record::Record;
use crate::status::JobStatus;

/// What holds for every job.
#[derive(Clone, Copy)]
pub struct Rules {
    pub timeouts: Timeouts,
    /// How long the record of a job that has ended is kept.
    pub retention: Duration,
    /// How long a last holder that is draining waits for a successor.
    pub handover: Duration,
}

/// Where a job's actor reports its end.
pub struct Supervisor {
    pub deposed: Recipient<Deposed>,
    pub retired: Recipient<Retired>,
}

pub struct JobActor {
    name: String,
    term: Term,
    core: JobCore,
    born: Instant,
    links: HashMap<LinkId, Arc<Outbox>>,
    store: Addr<StoreActor>,
    supervisor: Supervisor,
    history: History,
    flush_is_due: bool,
    /// The next tick, and when it is due.
    timer: Option<(SpawnHandle, Time)>,
    retention: Duration,
    /// When the job last had a worker, or had not ended.
    last_alive: Instant,
}

pub enum Event {
    Opened(LinkId, Arc<Outbox>),
    /// The connection sees by the `Arc` whether they have been handled.
    Messages(LinkId, Vec<ToCoordinator>, Arc<()>),
    Closed(LinkId),
    Died(Incarnation),
    Excuse(String),
    StoreReachable(bool),
}
pub struct Drain(pub String);
pub struct Describe {
    pub with_history: bool,
}
pub struct IsSeated(pub Incarnation);
pub struct Gather;
pub struct Forget;
pub struct Stop;
struct Flush;
/// A job's actor has stopped, and its record is gone.
pub struct Retired(pub String, pub Term);

messages! {
    Event => (), Drain => (), Describe => JobStatus, Gather => Vec<MetricFamily>, Forget => Result<(), String>,
    IsSeated => bool, Stop => (), Flush => (), Retired => (),
}

impl JobActor {
    pub fn new(
        name: &str,
        term: Term,
        Rules { timeouts, retention, handover }: Rules,
        record: Record,
        store: Addr<StoreActor>,
        supervisor: Supervisor,
    ) -> JobActor {
        JobActor {
            name: name.into(),
            term,
            history: History::new(name, record.steps.0, super::unix_time()),
            core: JobCore::new(name, term, timeouts, record, Duration::ZERO).with_handover(handover),
            born: Instant::now(),
            links: HashMap::new(),
            store,
            supervisor,
            flush_is_due: false,
            timer: None,
            retention,
            last_alive: Instant::now(),
        }
    }

    fn flush(&mut self, ctx: &mut Context<Self>) {
        self.flush_is_due = false;
        let (now, mut last) = (self.born.elapsed(), None);
        while let Some(action) = self.core.poll_action(now) {
            match action {
                Action::Send(link, message) => {
                    if let (ToWorker::Candidate | ToWorker::Seated { .. }, Some(outbox)) =
                        (&message, self.links.get(&link))
                    {
                        outbox.send(Frame::new(&ToWorker::StartWorkers(self.core.start_workers())));
                    }
                    let frame = last.take().filter(|(sent, _)| is_same_broadcast(sent, &message));
                    let (_, frame) = last.insert(frame.unwrap_or_else(|| {
                        let frame = Frame::new(&message);
                        (message, frame)
                    }));
                    self.links.get(&link).into_iter().for_each(|outbox| outbox.send(frame.clone()));
                }
                Action::Close(link) => self.links.remove(&link).iter().for_each(|outbox| outbox.close()),
                Action::Store(record) => {
                    ctx.spawn(self.write(Some(record)).map(|stored, job, ctx| {
                        if stored {
                            job.core.handle_stored();
                            job.flush(ctx);
                        }
                    }));
                }
                Action::Note(note) => {
                    self.history.record(&note, now);
                    log(&self.name, note);
                }
            }
        }
        self.set_timer(ctx);
    }

    /// Makes sure that a tick comes by the core's next timeout.
    fn set_timer(&mut self, ctx: &mut Context<Self>) {
        let deadline = self.core.next_timeout();
        if let Some((too_late, _)) = self.timer.take_if(|(_, due)| *due > deadline) {
            ctx.cancel_future(too_late);
        }
        let born = self.born;
        self.timer
            .get_or_insert_with(|| (ctx.run_later(deadline.saturating_sub(born.elapsed()), Self::tick), deadline));
    }

    fn tick(&mut self, ctx: &mut Context<Self>) {
        self.timer = None;
        self.core.handle_tick(self.born.elapsed());
        self.flush(ctx);
        self.history.tick(&self.core, self.born.elapsed());
        if !self.core.is_over() {
            self.last_alive = Instant::now();
        }
        let expired = self.core.is_over() && self.last_alive.elapsed() > self.retention;
        if self.links.is_empty() && (self.core.is_vacant() || expired) {
            ctx.wait(self.retire().map(|_, _, _| ()));
        }
    }

    fn write(&self, record: Option<Record>) -> impl ActorFuture<Self, Output = bool> + use<> {
        let request = self.store.send(Write { term: self.term, job: self.name.clone(), record });
        request.into_actor(self).map(|stored, job, _| {
            let stored = stored.unwrap_or(false);
            if !stored {
                job.supervisor.deposed.do_send(Deposed(job.term));
            }
            stored
        })
    }

    /// Removes the record and stops. Workers that connect meanwhile are turned away, and try again.
    fn retire(&self) -> impl ActorFuture<Self, Output = bool> + use<> {
        self.write(None).map(|removed, job, ctx: &mut Context<Self>| {
            job.supervisor.retired.do_send(Retired(job.name.clone(), job.term));
            ctx.stop();
            removed
        })
    }
}

/// Whether two messages are one that grows with the job, and so is worth encoding once. Equal `Arc`s compare at once.
fn is_same_broadcast(a: &ToWorker, b: &ToWorker) -> bool {
    matches!(a, ToWorker::Seated { .. } | ToWorker::View(_) | ToWorker::Lost(_)) && a == b
}

fn log(job: &str, note: Note) {
    match note {
        Note::Aborted(attempt) => tracing::debug!(job, "job {job:?}: aborted {attempt}"),
        Note::View { cause: Cause::Refusal | Cause::Timeout | Cause::Death, text, .. }
        | Note::Warning(text)
        | Note::Diverged(text) => tracing::warn!(job, "job {job:?}: {text}"),
        Note::View { text, .. } => tracing::info!(job, "job {job:?}: {text}"),
        Note::Waiting(reason) => tracing::info!(job, "job {job:?}: {reason}"),
        Note::Deadlock(text) => tracing::warn!(job, "job {job:?}: {text}"),
        Note::Ended(text) => tracing::error!(job, "job {job:?}: {text}"),
        Note::Refused(reason) => tracing::info!(job, "job {job:?}: refused a worker: {reason}"),
        Note::Planned | Note::Committed { .. } | Note::Recorded(..) | Note::Retry | Note::Checkpoint { .. } => {}
    }
}

impl Actor for JobActor {
    type Context = Context<Self>;

    fn started(&mut self, ctx: &mut Context<Self>) {
        // Each connection has at most two batches of messages in the mailbox, so they bound it.
        ctx.set_mailbox_capacity(0);
        self.set_timer(ctx);
    }
}

/// However the actor ends, its workers look for the leader again.
impl Drop for JobActor {
    fn drop(&mut self) {
        self.links.values().for_each(|outbox| outbox.close());
    }
}

impl Handler<Event> for JobActor {
    type Result = ();

    fn handle(&mut self, event: Event, ctx: &mut Context<Self>) {
        match event {
            Event::Opened(link, outbox) => drop(self.links.insert(link, outbox)),
            Event::Messages(link, messages, _receipt) if self.links.contains_key(&link) => {
                let now = self.born.elapsed();
                messages.into_iter().for_each(|message| self.core.handle_message(link, message, now));
            }
            Event::Messages(..) => {}
            Event::Closed(link) => {
                self.links.remove(&link);
                self.core.handle_close(link);
            }
            Event::Died(worker) => self.core.handle_death(worker),
            Event::Excuse(worker) => self.core.handle_excuse(worker),
            Event::StoreReachable(reachable) => self.core.handle_store_reachable(reachable),
        }
        // The flush comes after the rest of the mailbox, so losses that arrive together make one view.
        if !std::mem::replace(&mut self.flush_is_due, true) {
            ctx.notify(Flush);
        }
    }
}

impl Handler<Flush> for JobActor {
    type Result = ();

    fn handle(&mut self, _: Flush, ctx: &mut Context<Self>) {
        self.flush(ctx);
    }
}

impl Handler<Drain> for JobActor {
    type Result = ();

    fn handle(&mut self, Drain(worker): Drain, ctx: &mut Context<Self>) {
        self.core.handle_drain(&worker);
        self.flush(ctx);
    }
}

impl Handler<IsSeated> for JobActor {
    type Result = bool;

    fn handle(&mut self, IsSeated(worker): IsSeated, _: &mut Context<Self>) -> bool {
        self.core.is_seated(worker)
    }
}

impl Handler<Describe> for JobActor {
    type Result = MessageResult<Describe>;

    fn handle(&mut self, Describe { with_history }: Describe, _: &mut Context<Self>) -> Self::Result {
        MessageResult(self.history.status(&self.core, with_history, self.born.elapsed()))
    }
}

impl Handler<Gather> for JobActor {
    type Result = MessageResult<Gather>;

    fn handle(&mut self, _: Gather, _: &mut Context<Self>) -> Self::Result {
        MessageResult(self.history.gather(&self.core, self.born.elapsed()))
    }
}

impl Handler<Forget> for JobActor {
    type Result = AtomicResponse<Self, Result<(), String>>;

    fn handle(&mut self, _: Forget, _: &mut Context<Self>) -> Self::Result {
        if !self.core.is_deserted() {
            let refusal = format!("job {:?} still has workers; stop them first", self.name);
            return AtomicResponse::new(Box::pin(fut::ready(Err(refusal))));
        }
        let deposed = || "the coordinator lost the lead; try again".to_owned();
        AtomicResponse::new(Box::pin(self.retire().map(move |removed, _, _| removed.then_some(()).ok_or_else(deposed))))
    }
}

impl Handler<Stop> for JobActor {
    type Result = ();

    fn handle(&mut self, _: Stop, ctx: &mut Context<Self>) {
        ctx.stop();
    }
}
