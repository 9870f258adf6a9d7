//! Plays the workers, the store and the clock for one core, and writes down what happens.
//!
//! Events start at the margin, and the core's actions are indented below them. Workers are named by single letters.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;
use std::time::Duration;

use expect_test::Expect;
use reknit_protocol::{
    Attempt, Ballot, Bookmark, Effort, Endpoint, Entry, Incarnation, Keeping, Kept, Memory, Plan, Policy, Position,
    Profile, Replica, ReplicaId, Report, Term, Timeouts, ToCoordinator, ToWorker, Transfer, WorkerId,
};

use crate::core::{Action, JobCore, LinkId, Note, Time};
use crate::record::Record;

const TIMEOUTS: Timeouts = Timeouts { silence: Duration::from_secs(5), step: Duration::from_secs(60) };
const PREPARING: &str = "enter, to prepare";

pub fn id(name: char) -> Incarnation {
    Incarnation(name.into())
}

fn name(id: Incarnation) -> char {
    char::from_u32(id.0 as u32).expect("ids are made from letters")
}

fn names(ids: impl IntoIterator<Item = Incarnation>) -> String {
    ids.into_iter().map(name).collect()
}

fn replica_of(name: char, size: Option<u32>) -> Option<Replica> {
    let (number, size) = (u32::from(name).checked_sub('a'.into())?, size?);
    let id = ReplicaId((number / size * size).into());
    // From `m` on, they are the earlier ones after a restart.
    Some(Replica { name: format!("r{}", number % 12 / size), id, rank: number % size, size })
}

fn link(name: char) -> LinkId {
    LinkId(name.into())
}

/// What a worker has been told, and has voted.
#[derive(Default)]
struct Worker {
    memory: Memory,
    plan: Plan,
    saved: Option<Bookmark>,
    keeping: Keeping,
    offered: Option<Keeping>,
}

pub struct Script {
    core: JobCore,
    term: Term,
    policy: Policy,
    pub has_checkpoint_directories: bool,
    /// Workers that connect are in replicas of this size, which begin at `a`.
    pub replica_size: Option<u32>,
    workers: BTreeMap<char, Worker>,
    /// The workers that send heartbeats.
    beating: BTreeSet<char>,
    stored: Record,
    write: Option<Record>,
    /// The position after the last commit.
    position: Position,
    now: Time,
    lines: Vec<String>,
}

impl Script {
    pub fn new(policy: Policy) -> Script {
        Script {
            core: JobCore::new("job", Term(1), TIMEOUTS, Record::default(), Time::ZERO).with_invariant_checks(),
            term: Term(1),
            policy,
            has_checkpoint_directories: false,
            replica_size: None,
            workers: BTreeMap::new(),
            beating: BTreeSet::new(),
            stored: Record::default(),
            write: None,
            position: Position::default(),
            now: Time::ZERO,
            lines: Vec::new(),
        }
    }

    /// A job of these founders that has committed step 0, and has the plan of step 1.
    pub fn running(founders: &str) -> Script {
        Script::new(Policy { start: founders.chars().count() as u32, ..Policy::default() }).start(founders)
    }

    /// Takes the job to the plan of step 1, and leaves that out of the transcript.
    pub fn start(mut self, founders: &str) -> Script {
        self.connect(founders).store().enter(founders).yes(founders).skip();
        self
    }

    /// Leaves all so far out of the transcript.
    pub fn skip(&mut self) {
        self.lines.clear();
    }

    /// Compares the transcript since the last comparison.
    pub fn expect(&mut self, transcript: Expect) {
        transcript.assert_eq(&(std::mem::take(&mut self.lines).join("\n") + "\n"));
    }

    /// Has each of `workers` send a message. The core answers once all have.
    fn each(
        &mut self,
        workers: &str,
        what: &str,
        mut make: impl FnMut(char, &mut Worker) -> ToCoordinator,
    ) -> &mut Self {
        for name in workers.chars() {
            let message = make(name, self.workers.entry(name).or_default());
            self.core.handle_message(link(name), message, self.now);
        }
        self.event(format!("{workers}: {what}"))
    }

    pub fn say(&mut self, workers: &str, what: &str, message: ToCoordinator) -> &mut Self {
        self.each(workers, what, |_, _| message.clone())
    }

    pub fn connect(&mut self, workers: &str) -> &mut Self {
        let size = self.replica_size;
        let (policy, checkpoints) = (self.policy, self.has_checkpoint_directories.then_some(false));
        self.beating.extend(workers.chars());
        self.each(workers, "connect", |name, worker| {
            let profile = Arc::new(Profile {
                id: WorkerId { name: name.into(), incarnation: id(name) },
                labels: Default::default(),
                endpoint: Endpoint { tcp: Some("127.0.0.1:1".parse().unwrap()), local: None },
                replica: replica_of(name, size),
            });
            let (memory, first_state) = (worker.memory, Some(name.into()));
            let (keeping, offered) = (worker.keeping.clone(), worker.offered.clone());
            ToCoordinator::Report(Report {
                profile,
                policy,
                memory,
                draining: false,
                checkpoints,
                first_state,
                keeping,
                offered,
            })
        })
    }

    pub fn enter(&mut self, workers: &str) -> &mut Self {
        self.enter_with(workers, "enter", "1")
    }

    pub fn enter_with_seed(&mut self, workers: &str, seed: &str) -> &mut Self {
        self.enter_with(workers, &format!("enter with seed {seed}"), seed)
    }

    pub fn save_and_enter(&mut self, worker: char) -> &mut Self {
        self.workers.entry(worker).or_default().saved = Some(Bookmark { position: self.position, trail: None });
        self.enter_with(&worker.to_string(), "save and enter", "1")
    }

    pub fn enter_to_prepare(&mut self, workers: &str) -> &mut Self {
        self.enter_with(workers, PREPARING, "1")
    }

    fn enter_with(&mut self, workers: &str, what: &str, seed: &str) -> &mut Self {
        let entry = Entry { position: self.position, settings: Arc::new([("seed".into(), seed.into())].into()) };
        self.each(workers, what, |name, worker| ToCoordinator::Enter {
            entry: entry.clone(),
            since: worker.memory.since,
            saved: worker.saved.clone(),
            trail: Arc::default(),
            first_state: Some(name.into()),
            prepares: what == PREPARING,
        })
    }

    /// Each of `workers` offers the pieces that are marked with its name in `layout`, and votes yes.
    pub fn keep(&mut self, workers: &str, layout: &[&str]) -> &mut Self {
        self.each(workers, &format!("offer {layout:?}"), |name, worker| {
            let own: Vec<_> = layout.iter().map(|keepers| keepers.contains(name)).collect();
            let keeping = Keeping(vec![Kept::new(layout[0].len() as u32, &own)]);
            ToCoordinator::Offer(worker.plan.attempt, worker.offered.insert(keeping).clone())
        });
        self.yes(workers)
    }

    pub fn yes(&mut self, workers: &str) -> &mut Self {
        self.yes_with(workers, "vote yes", Effort::default())
    }

    pub fn yes_with(&mut self, workers: &str, what: &str, effort: Effort) -> &mut Self {
        self.each(workers, what, |_, worker| {
            let Plan { attempt, position, .. } = worker.plan;
            worker.memory.open_yes = Some(attempt);
            ToCoordinator::Vote { attempt, ballot: Ballot::Yes { position, settings: 0, effort } }
        })
    }

    pub fn vote(&mut self, workers: &str, what: &str, ballot: Ballot) -> &mut Self {
        self.each(workers, what, |_, worker| ToCoordinator::Vote {
            attempt: worker.plan.attempt,
            ballot: ballot.clone(),
        })
    }

    pub fn kill(&mut self, workers: &str) -> &mut Self {
        workers.chars().for_each(|name| self.core.handle_death(id(name)));
        self.event(format!("{workers}: die"))
    }

    pub fn hang_up(&mut self, workers: &str) -> &mut Self {
        workers.chars().for_each(|name| self.core.handle_close(link(name)));
        self.event(format!("{workers}: hang up"))
    }

    pub fn freeze(&mut self, workers: &str) -> &mut Self {
        self.beating.retain(|&name| !workers.contains(name));
        self.event(format!("{workers}: freeze"))
    }

    /// The write in flight lands.
    pub fn store(&mut self) -> &mut Self {
        self.stored = self.write.take().expect("a write is in flight");
        self.core.handle_stored();
        self.event("the write lands".into())
    }

    /// A new leader reads the store. The last one has taken these votes, and has sent no verdict.
    pub fn fail_over_after_yes_of(&mut self, voters: &str) -> &mut Self {
        for worker in self.workers.iter_mut().filter(|(name, _)| voters.contains(**name)).map(|(_, worker)| worker) {
            worker.memory.open_yes = Some(worker.plan.attempt);
        }
        self.term.0 += 1;
        self.core = JobCore::new("job", self.term, TIMEOUTS, self.stored.clone(), self.now).with_invariant_checks();
        self.beating.clear();
        self.event(format!("{voters}: vote yes, and a new leader takes over"))
    }

    /// Lets time pass, with a tick exactly at each timeout that the core asks for.
    pub fn wait(&mut self, millis: u64) -> &mut Self {
        let (start, end) = (self.now, self.now + Duration::from_millis(millis));
        self.lines.push(format!("{:?} pass", end - start));
        while self.core.next_timeout() <= end {
            self.now = self.now.max(self.core.next_timeout());
            self.beating
                .iter()
                .for_each(|&name| self.core.handle_message(link(name), ToCoordinator::Heartbeat, self.now));
            self.core.handle_tick(self.now);
            self.take_actions(&format!("after {:?}: ", self.now - start));
        }
        self.now = end;
        self
    }

    /// Lets time pass in which the coordinator does not run.
    pub fn pause(&mut self, millis: u64) -> &mut Self {
        self.now += Duration::from_millis(millis);
        self.core.handle_tick(self.now);
        self.event(format!("the coordinator is paused for {:?}", Duration::from_millis(millis)))
    }

    fn event(&mut self, line: String) -> &mut Self {
        self.lines.push(line);
        self.take_actions("");
        self
    }

    fn take_actions(&mut self, when: &str) {
        // Each line with the workers that it is sent to, so that a broadcast is one line.
        let mut lines: Vec<(String, String)> = Vec::new();
        while let Some(action) = self.core.poll_action(self.now) {
            let Some((to, text)) = self.perform(action) else { continue };
            match (lines.last_mut(), to) {
                (Some((others, last)), Some(to)) if *last == text => others.push(to),
                _ => lines.push((to.into_iter().collect(), text)),
            }
        }
        let format = |(to, text): (String, String)| match to.is_empty() {
            true => format!("  {when}{text}"),
            false => format!("  {when}{to} <- {text}"),
        };
        self.lines.extend(lines.into_iter().map(format));
    }

    /// Carries an action out, and returns whom it is for and what to write down.
    fn perform(&mut self, action: Action) -> Option<(Option<char>, String)> {
        match action {
            Action::Send(link, message) => {
                let to = name(Incarnation(link.0));
                self.deliver(to, &message);
                Some((Some(to), describe(&message)?))
            }
            Action::Close(link) => {
                let to = name(Incarnation(link.0));
                self.beating.remove(&to);
                Some((Some(to), "close".into()))
            }
            Action::Store(record) => {
                let members = names(record.view.members.iter().map(|member| member.incarnation()));
                let mut text = format!("store view {} [{members}], {:?}", record.view.id, record.fate);
                if !record.joiners.is_empty() {
                    text += &format!(", joiners [{}]", names(record.joiners.iter().copied()));
                }
                text += if record.suspended { ", suspended" } else { "" };
                assert!(self.write.replace(record).is_none(), "two writes at once");
                Some((None, text))
            }
            Action::Note(Note::View { text, .. } | Note::Warning(text) | Note::Ended(text) | Note::Diverged(text)) => {
                Some((None, format!("log: {text}")))
            }
            Action::Note(Note::Waiting(text)) => Some((None, format!("log: {text}"))),
            Action::Note(_) => None,
        }
    }

    fn deliver(&mut self, to: char, message: &ToWorker) {
        let worker = self.workers.entry(to).or_default();
        match message {
            ToWorker::Candidate => worker.memory = Memory::default(),
            ToWorker::Seated { view, last_commit, .. } => {
                let since = view.members.iter().find(|member| member.incarnation() == id(to)).map(|own| own.since);
                worker.memory =
                    Memory { since, last_commit: worker.memory.last_commit.and(*last_commit), ..Memory::default() };
            }
            ToWorker::Plan(plan) => worker.plan = plan.clone(),
            ToWorker::Verdict { attempt, committed, next } => {
                let offered = worker.offered.take();
                worker.memory.open_yes = None;
                if *committed {
                    worker.keeping = offered.unwrap_or(worker.keeping.clone());
                    worker.memory.last_commit = Some(*attempt);
                    self.position.index = worker.plan.position.index + 1;
                }
                worker.plan = next.clone().unwrap_or(worker.plan.clone());
            }
            _ => {}
        }
    }
}

/// An attempt as its step and its number.
fn short(attempt: Attempt) -> String {
    format!("{}.{}", attempt.step, attempt.number)
}

fn describe_plan(plan: &Plan) -> String {
    let transfer = match &plan.transfer {
        Transfer::None => String::new(),
        Transfer::Founding(source) => format!(", all take the state of {}", name(*source)),
        Transfer::Restore(source) => format!(", {} restores", name(*source)),
        Transfer::To(joiners) => format!(", [{}] fetch the state", names(joiners.iter().copied())),
    };
    let parts = plan.uneven_parts.iter().map(|(rank, parts)| format!(", rank {rank} has {parts} parts"));
    let leaving = names(plan.leaving.iter().copied());
    let leaving = if leaving.is_empty() { leaving } else { format!(", [{leaving}] hand their pieces over") };
    format!("plan {}{transfer}{leaving}{}", short(plan.attempt), parts.collect::<String>())
}

fn describe(message: &ToWorker) -> Option<String> {
    Some(match message {
        ToWorker::Heartbeat { .. } => return None,
        ToWorker::Seated { view, last_commit, .. } => {
            format!("seated in view {}, last commit {}", view.id, last_commit.map_or("none".into(), short))
        }
        ToWorker::View(change) => format!("view {}", change.id),
        ToWorker::Lost(lost) => format!("lost [{}]", names(lost.iter().copied())),
        ToWorker::Probe(suspects) => format!("probe [{}]", names(suspects.iter().copied())),
        ToWorker::Prepare(preparation) => format!("prepare, with the state of {}", name(preparation.source)),
        ToWorker::Plan(plan) if !plan.lends_to.is_empty() => {
            let candidates = names(plan.lends_to.iter().map(|profile| profile.id.incarnation));
            format!("{}, lend to [{candidates}]", describe_plan(plan))
        }
        ToWorker::Plan(plan) => describe_plan(plan),
        ToWorker::Verdict { attempt, committed, next } => {
            let next = next.as_ref().map_or("stop at the gate".into(), describe_plan);
            format!("{} {}; {next}", if *committed { "commit" } else { "abort" }, short(*attempt))
        }
        ToWorker::Dismiss(dismissal) => format!("{dismissal:?}"),
        ToWorker::Save(order) => format!("save among [{}]", names(order.writers.iter().copied())),
        ToWorker::Poll(_) => "what do you have of the call?".into(),
        ToWorker::Ruling { ruling: reknit_protocol::Ruling::Retry { retry, members }, .. } => {
            format!("try {} of the call, among [{}]", retry.number, names(members.iter().copied()))
        }
        ToWorker::Ruling { .. } => "the call commits".into(),
        ToWorker::Deadlock { text, .. } => text.to_string(),
        other => format!("{other:?}").to_lowercase(),
    })
}
