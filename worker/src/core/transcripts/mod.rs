//! Scenarios for [`Core`] and [`Link`], as the text files in this folder.
//!
//! A line at the margin is an event or a comment, and the indented lines under it are what the worker does. After a
//! deliberate change of behaviour, `UPDATE_EXPECT=1 cargo test -p reknit-worker transcripts` rewrites those.
//!
//! The worker is `own`, the other members are `b` and `c`, and the coordinators' addresses are `x`, `y` and `z`.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use reknit_collectives::Team;
use reknit_protocol::{
    Attempt, Ballot, CallId, Dismissal, Entry, FrameError, Holding, Incarnation, Lane, Member, Memory, Plan, Policy,
    Position, Profile, Report, Retry, Ruling, RunId, Step, Term, Timeouts, ToCoordinator, ToWorker, View, ViewId,
    WorkerId,
};

use super::link::{Action, DialError, DialId, News, Settings, Time};
use super::{Begin, Core, LaneTeam, Link, Wait};

const WORKERS: [&str; 3] = ["own", "b", "c"];
const ADDRESSES: [&str; 3] = ["x", "y", "z"];
const TIMEOUTS: Timeouts = Timeouts { silence: Duration::from_secs(5), step: Duration::from_secs(8) };

fn id(name: &str) -> Incarnation {
    Incarnation(WORKERS.iter().position(|known| *known == name).expect("a worker's name") as u64)
}

fn names(ids: impl IntoIterator<Item = Incarnation>) -> String {
    ids.into_iter().map(|id| WORKERS[id.0 as usize]).collect::<Vec<_>>().join(",")
}

fn profile(name: &str) -> Arc<Profile> {
    let id = WorkerId { name: name.into(), incarnation: id(name) };
    Arc::new(Profile { id, labels: Default::default(), endpoint: Default::default(), replica: None })
}

/// An attempt is written `TERM.STEP`.
fn attempt(text: &str) -> Attempt {
    let (term, step) = text.split_once('.').expect("TERM.STEP");
    Attempt { term: Term(term.parse().unwrap()), step: Step(step.parse().unwrap()), number: 0 }
}

fn show(attempt: Option<Attempt>) -> String {
    attempt.map_or("none".into(), |attempt| format!("{}.{}", attempt.term, attempt.step))
}

fn describe(message: &ToCoordinator) -> String {
    match message {
        ToCoordinator::Report(Report { memory: Memory { last_commit, open_yes, .. }, draining, .. }) => {
            let draining = if *draining { ", draining" } else { "" };
            format!("Report: last commit {}, open yes {}{draining}", show(*last_commit), show(*open_yes))
        }
        ToCoordinator::Enter { .. } => "Enter".into(),
        ToCoordinator::Vote { attempt, ballot } => {
            format!(
                "Vote {} on {}",
                if matches!(ballot, Ballot::Yes { .. }) { "yes" } else { "no" },
                show(Some(*attempt))
            )
        }
        ToCoordinator::UnresolvedCall { members, holding, .. } => {
            format!("UnresolvedCall among [{}]: {holding:?}", names(members.clone()))
        }
        ToCoordinator::Blocked(Some(wait)) => format!("Blocked in {}", wait.what),
        other => format!("{other:?}"),
    }
}

struct Scenario {
    core: Core,
    link: Link,
    now: Time,
    dials: BTreeMap<&'static str, DialId>,
    news: News,
    /// The program's latest collective.
    call: CallId,
    has_ended: bool,
    output: String,
}

impl Scenario {
    fn new(addresses: usize, has_checkpoints: bool) -> Scenario {
        let addresses = ADDRESSES[..addresses].iter().map(ToString::to_string).collect();
        let settings = Settings { name: "own".into(), addresses, connect_timeout: Duration::from_secs(3) };
        Scenario {
            core: Core::new(id("own"), Policy::default(), has_checkpoints.then_some(false)),
            link: Link::new(settings, Time::ZERO),
            now: Time::ZERO,
            dials: BTreeMap::new(),
            news: News::default(),
            call: CallId::default(),
            has_ended: false,
            output: String::new(),
        }
    }

    fn say(&mut self, text: impl std::fmt::Display) {
        self.output += &format!("    {:.2}s {text}\n", self.now.as_secs_f64());
    }

    fn perform(&mut self, line: &str) {
        match line.split(' ').collect::<Vec<_>>()[..] {
            ["pass", time] => self.pass(humantime::parse_duration(time).unwrap()),
            ["freeze", time] => self.now += humantime::parse_duration(time).unwrap(),
            ["connection", "closes"] => self.link.handle_closed(&mut self.core, "it closed".into(), self.now),
            ["disk", "hangs"] => self.link.handle_checkpoint_hang(Some("the disk hangs".into())),
            ["leader:", ref words @ ..] => {
                let message = self.message(words);
                self.link.handle_message(&mut self.core, message, self.now);
            }
            ["program:", ref words @ ..] => self.run_program(words),
            [address, ref words @ ..] => self.answer(address, words),
            [] => unreachable!("a split gives at least one part"),
        }
        self.pass(Duration::ZERO);
    }

    fn answer(&mut self, address: &str, words: &[&str]) {
        let outcome = match words {
            ["leads", "term", term] => Ok(ToWorker::Welcome { term: Term(term.parse().unwrap()), timeouts: TIMEOUTS }),
            ["stands", "by"] => Ok(ToWorker::Standby),
            ["refuses"] => Err(DialError::Refused("connection refused".into())),
            ["is", "foreign"] => Err(DialError::Frame(FrameError::Stranger)),
            ["needs", "a", "token"] => Err(DialError::Frame(FrameError::TokenNeeded)),
            _ => panic!("{words:?} is no answer"),
        };
        let dial = self.dials.remove(address).expect("that address has been dialled");
        if let Some(leader) = self.link.handle_dial(&mut self.core, dial, outcome, self.now) {
            self.link.attach(&mut self.core, leader, profile("own"));
        }
    }

    fn message(&self, words: &[&str]) -> ToWorker {
        let ids = |list: &str| list.split(',').map(id).collect::<Vec<_>>();
        let last_commit = if let [.., "after", last] = words { Some(attempt(last)) } else { None };
        let plan = |text| Plan { attempt: attempt(text), view: ViewId(1), last_commit, ..Plan::default() };
        match *words {
            ["seated", members, ..] => {
                let members = members.split(',').map(|name| Member { profile: profile(name), since: ViewId(1) });
                let view = Arc::new(View { id: ViewId(1), members: members.collect() });
                ToWorker::Seated {
                    run: RunId(1),
                    view,
                    last_commit,
                    begun: None,
                    after_loss: false,
                    ahead: Arc::default(),
                }
            }
            ["candidate"] => ToWorker::Candidate,
            ["plan", text, ..] => ToWorker::Plan(plan(text)),
            [verdict @ ("commit" | "abort"), text] => {
                ToWorker::Verdict { attempt: attempt(text), committed: verdict == "commit", next: None }
            }
            ["lost", workers] => ToWorker::Lost(Arc::new(ids(workers))),
            ["probe", workers] => ToWorker::Probe(Arc::new(ids(workers))),
            ["poll"] => ToWorker::Poll(self.call),
            ["retry", members] => {
                let retry = Retry { term: Term(1), number: 1 };
                ToWorker::Ruling {
                    call: self.call,
                    ruling: Ruling::Retry { retry, members: ids(members).into_iter().collect() },
                }
            }
            ["heartbeat", ref flags @ ..] => ToWorker::Heartbeat {
                waiting: None,
                cut_off: flags.contains(&"cut-off"),
                stalled: flags.contains(&"stalled"),
            },
            ["diverged"] => ToWorker::Diverged,
            ["name", "in", "use"] => ToWorker::Dismiss(Dismissal::NameInUse("the name is in use".into())),
            ["finished"] => ToWorker::Dismiss(Dismissal::Finished),
            _ => panic!("{words:?} is no message"),
        }
    }

    fn run_program(&mut self, words: &[&str]) {
        let (core, position) = (&mut self.core, Position::default());
        let answer = match *words {
            ["begin"] => match core.poll_begin(&Entry { position, settings: Arc::default() }) {
                Some(Begin::Run(plan)) => format!("Run {}", show(Some(plan.attempt))),
                other => format!("{other:?}"),
            },
            ["verdict?"] => format!("{:?}", core.poll_verdict()),
            ["stop?"] => format!("{:?}", core.stop(self.call)),
            ["ruling?"] => match core.poll_ruling(self.call) {
                Some((_, team)) => format!("goes on among {}", names(team.members().iter().map(Member::incarnation))),
                None => "None".into(),
            },
            ["digest"] => return core.set_first_state(7),
            ["vote", "yes"] => return core.vote(Ballot::Yes { position, settings: 0, effort: Default::default() }),
            ["vote", "no"] => return core.vote(Ballot::No),
            ["call"] => {
                let team = Team::new("world", core.base().unwrap().members.clone(), id("own")).unwrap();
                return self.call =
                    core.open_call(&LaneTeam { lane: Lane(0), team: Arc::new(team) }, "barrier", None).0;
            }
            ["ask", "for", "a", "ruling"] => return core.ask_for_ruling(self.call, Holding::Result),
            ["get", "stuck"] => {
                core.begin_wait(Wait::Lane(Lane(0)));
                return core.set_stuck(self.call, true);
            }
            ["return"] => return core.close_call(self.call),
            ["subgroup", name] => return self.news.groups.push(name.into()),
            ["drain"] => return core.drain(),
            ["finish"] => return core.finish(),
            ["saved"] => return core.end_after_last_save(true),
            _ => panic!("a program cannot {words:?}"),
        };
        self.say(answer);
    }

    fn pass(&mut self, time: Duration) {
        let end = self.now + time;
        self.record();
        while let Some(timeout) = self.link.next_timeout().filter(|&timeout| timeout <= end) {
            self.now = self.now.max(timeout);
            self.link.handle_timeout(&mut self.core, self.now);
            self.record();
        }
        self.now = end;
    }

    /// Writes down what the link and the core ask for.
    fn record(&mut self) {
        while let Some(action) = self.link.poll_action() {
            match action {
                Action::Dial { id, complaint, .. } => {
                    self.dials.insert(ADDRESSES[id.address], id);
                    let complaint = complaint.map_or(String::new(), |complaint| {
                        format!(
                            ": the leader of term {} is {}",
                            complaint.term,
                            if complaint.gone { "gone" } else { "silent" }
                        )
                    });
                    self.say(format_args!("dial {}{complaint}", ADDRESSES[id.address]));
                }
                Action::GatherNews => self.link.handle_news(&mut self.core, self.news.clone(), self.now),
                Action::Probe(peers) => {
                    self.say(format_args!("probe {}", names(peers.iter().map(Member::incarnation))))
                }
                Action::KeepLinks(view) => {
                    self.say(format_args!("keep links to [{}]", names(view.members.iter().map(Member::incarnation))))
                }
                Action::Log(level, text) => self.say(format_args!("{level} {text}")),
                Action::AbortWorkWithLost | Action::CancelDials => {}
                Action::Close | Action::Stop | Action::Itemize => self.say(format_args!("{action:?}")),
            }
        }
        while let Some(message) = self.core.poll_transmit() {
            self.say(format_args!("send {}", describe(&message)));
        }
        if let Some(end) = self.core.end().filter(|_| !self.has_ended).cloned() {
            self.has_ended = true;
            self.say(format_args!("ends with {end:?}"));
        }
    }
}

/// The transcript with what the worker does now. Each `start` line begins a scenario with a new worker.
fn replay(transcript: &str) -> String {
    let (mut scenario, mut replayed) = (Scenario::new(1, false), String::new());
    for line in transcript.lines().filter(|line| !line.starts_with(' ')) {
        match line.split(' ').collect::<Vec<_>>()[..] {
            [""] | ["#", ..] => {}
            ["start", "with", addresses, ref more @ ..] => {
                scenario = Scenario::new(addresses.split(',').count(), more == ["and", "checkpoints"]);
                scenario.pass(Duration::ZERO);
            }
            _ => scenario.perform(line),
        }
        replayed += &format!("{line}\n{}", std::mem::take(&mut scenario.output));
    }
    replayed
}

macro_rules! transcripts {
    ($($name:ident),*) => {$(
        #[test]
        fn $name() {
            let path = concat!(env!("CARGO_MANIFEST_DIR"), "/src/core/transcripts/", stringify!($name), ".txt");
            expect_test::expect_file![path].assert_eq(&replay(&std::fs::read_to_string(path).unwrap()));
        }
    )*};
}

transcripts!(votes, rulings, first_search, failover, heartbeats, endings);
