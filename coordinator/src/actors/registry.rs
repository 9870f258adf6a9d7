//! The registry actor: it knows whether this coordinator leads, and keeps one actor per job while it does.

use std::collections::BTreeMap;

use actix::prelude::*;
use reknit_protocol::{Term, Timeouts};
use serde::{Deserialize, Serialize};

use super::job::{Describe, Event, JobActor, Stop};
use super::{StoreActor, messages};
use crate::core::JobStatus;
use crate::metrics::Metrics;
use crate::record::Record;

/// The body of `/api/v1/status`.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Status {
    pub leader: bool,
    /// Empty on a standby.
    pub jobs: Vec<JobStatus>,
}

pub struct Registry {
    timeouts: Timeouts,
    store: Addr<StoreActor>,
    metrics: Metrics,
    term: Option<Term>,
    store_reachable: bool,
    /// Each job's actor, or why its record cannot be read.
    jobs: BTreeMap<String, Result<Addr<JobActor>, String>>,
}

pub struct Elected {
    pub term: Term,
    pub records: Vec<(String, Vec<u8>)>,
}
pub struct Deposed(pub Term);
pub struct StoreReachable(pub bool);
/// A job's actor has stopped, and its record is gone.
pub struct Retired(pub String, pub Term);
pub struct Find {
    pub job: String,
    pub create: bool,
}
pub enum Found {
    Standby,
    Job(Addr<JobActor>, Term),
    Refused(String),
}
/// One of the workers that this job's start waits for will never come.
pub struct Excuse(pub String);
pub struct GetStatus;
pub struct IsReady;

messages! {
    Elected => (), Deposed => (), StoreReachable => (), Retired => (), Find => Found, Excuse => (),
    GetStatus => Status, IsReady => bool,
}

impl Registry {
    pub fn new(timeouts: Timeouts, store: Addr<StoreActor>, metrics: Metrics) -> Registry {
        Registry { timeouts, store, metrics, term: None, store_reachable: true, jobs: BTreeMap::new() }
    }

    fn start_job(&self, name: &str, term: Term, record: Record, ctx: &Context<Self>) -> Addr<JobActor> {
        let metrics = self.metrics.for_job(name);
        JobActor::new(name, term, self.timeouts, record, self.store.clone(), ctx.address(), metrics).start()
    }

    fn find(&mut self, name: String, create: bool, ctx: &Context<Self>) -> Found {
        let Some(term) = self.term else { return Found::Standby };
        if create && !self.jobs.contains_key(&name) {
            self.jobs.insert(name.clone(), Ok(self.start_job(&name, term, Record::default(), ctx)));
        }
        match self.jobs.get(&name) {
            Some(Ok(job)) => Found::Job(job.clone(), term),
            Some(Err(problem)) => Found::Refused(problem.clone()),
            None => Found::Refused(format!("there is no job named {name:?}")),
        }
    }
}

impl Actor for Registry {
    type Context = Context<Self>;
}

impl Handler<Elected> for Registry {
    type Result = ();

    fn handle(&mut self, Elected { term, records }: Elected, ctx: &mut Context<Self>) {
        tracing::debug!("leading in term {term}, with {} stored jobs", records.len());
        self.term = Some(term);
        self.metrics.leader.set(1);
        for (name, bytes) in records {
            let job = Record::decode(&bytes)
                .map(|record| self.start_job(&name, term, record, ctx))
                .map_err(|problem| format!("the stored record of job {name:?} cannot be read: {problem}"))
                .inspect_err(|problem| tracing::error!("{problem}"));
            self.jobs.insert(name, job);
        }
    }
}

impl Handler<Deposed> for Registry {
    type Result = ();

    fn handle(&mut self, Deposed(term): Deposed, _: &mut Context<Self>) {
        if self.term.take_if(|current| *current == term).is_none() {
            return;
        }
        tracing::warn!("another coordinator has taken over; this one is now a standby");
        self.metrics.leader.set(0);
        for (name, job) in std::mem::take(&mut self.jobs) {
            self.metrics.forget_job(&name);
            job.iter().for_each(|job| job.do_send(Stop));
        }
    }
}

impl Handler<StoreReachable> for Registry {
    type Result = ();

    fn handle(&mut self, StoreReachable(reachable): StoreReachable, _: &mut Context<Self>) {
        self.store_reachable = reachable;
    }
}

impl Handler<Retired> for Registry {
    type Result = ();

    fn handle(&mut self, Retired(name, term): Retired, _: &mut Context<Self>) {
        if self.term == Some(term) {
            self.jobs.remove(&name);
            self.metrics.forget_job(&name);
        }
    }
}

impl Handler<Find> for Registry {
    type Result = MessageResult<Find>;

    fn handle(&mut self, Find { job, create }: Find, ctx: &mut Context<Self>) -> Self::Result {
        MessageResult(self.find(job, create, ctx))
    }
}

impl Handler<Excuse> for Registry {
    type Result = ();

    fn handle(&mut self, Excuse(job): Excuse, ctx: &mut Context<Self>) {
        if let Found::Job(job, _) = self.find(job, true, ctx) {
            job.do_send(Event::Excuse);
        }
    }
}

impl Handler<GetStatus> for Registry {
    type Result = ResponseFuture<Status>;

    fn handle(&mut self, _: GetStatus, _: &mut Context<Self>) -> Self::Result {
        let mut status = Status { leader: self.term.is_some(), jobs: Vec::new() };
        let requests: Vec<_> = self.jobs.values().flatten().map(|job| job.send(Describe)).collect();
        Box::pin(async move {
            for request in requests {
                status.jobs.extend(request.await);
            }
            status
        })
    }
}

impl Handler<IsReady> for Registry {
    type Result = bool;

    fn handle(&mut self, _: IsReady, _: &mut Context<Self>) -> bool {
        self.term.is_some() || self.store_reachable
    }
}
