//! A simulated worker: the real core, under a program that trains and calls a collective after each attempt.

use std::sync::Arc;
use std::time::Duration;

use reknit_collectives::Team;
use reknit_coordinator::core::Time;
use reknit_protocol::{
    Attempt, Ballot, Bookmark, CallId, Effort, Endpoint, Entry, Holding, Incarnation, Plan, Policy, Position, Profile,
    Retry, Ruling, RunId, Transfer, WorkerId,
};
use reknit_worker::core::{Begin, Core, Roster, Stop};

use super::Ledger;

fn hash(values: &[u64]) -> u64 {
    xxhash_rust::xxh3::xxh3_64(&values.iter().flat_map(|value| value.to_le_bytes()).collect::<Vec<_>>())
}

fn bookmark(index: u64) -> Bookmark {
    Bookmark { position: Position { loop_number: 0, index }, trail: None }
}

enum Stage {
    Joining,
    Entering,
    /// It writes a checkpoint that the coordinator has asked for.
    Saving,
    /// `exchange` 0 copies the state, and 1 reduces the gradients.
    Working {
        plan: Plan,
        call: CallId,
        team: Arc<Team>,
        exchange: u8,
    },
    Voted {
        plan: Plan,
        result: u64,
    },
    /// A collective outside any step: `exchange` 0 moves the data, and 1 is the barrier after it.
    Calling {
        call: CallId,
        team: Arc<Team>,
        retry: Retry,
        exchange: u8,
        in_doubt: bool,
    },
    Finishing,
}

pub struct Worker {
    pub core: Core,
    pub profile: Arc<Profile>,
    /// The weights, as a hash of all that went into them.
    pub state: u64,
    /// The step that it takes next.
    pub index: u64,
    /// The attempt that it last began.
    pub attempt: Option<Attempt>,
    pub alive: bool,
    pub frozen: bool,
    /// Nothing travels between it and any leader.
    pub cut: bool,
    /// Nothing travels down to it.
    pub deaf: bool,
    /// It votes no on its next attempt.
    pub vetoes: bool,
    /// Whether it calls a collective between steps.
    pub calls: bool,
    /// Not 0 if its copy of the weights has silently gone wrong.
    pub flaw: u64,
    /// Whether it has been told so, and has not fetched the state since.
    pub is_condemned: bool,
    /// How many more seconds its disk takes, and the step whose checkpoint waits for that.
    pub disk_delay: u32,
    pub(super) writing: Option<(RunId, u64)>,
    /// While this is set, it stays in its first micro-batch of a step that has this many.
    pub lingers: Option<u64>,
    /// That micro-batch.
    pub batch: Option<u64>,
    stage: Stage,
    /// The run of the attempt that it last began.
    run: RunId,
    pub(super) link: Option<usize>,
    pub(super) heard: Time,
    /// Whether it has noticed that it needs a new link.
    pub may_connect: bool,
}

impl Worker {
    pub(super) fn new(name: &str, incarnation: Incarnation, policy: Policy, checkpoints: Option<bool>) -> Worker {
        let id = WorkerId { name: name.into(), incarnation };
        Worker {
            core: Core::new(incarnation, policy, checkpoints),
            profile: Arc::new(Profile { id, labels: Default::default(), endpoint: Endpoint::default() }),
            state: hash(&[incarnation.0]),
            index: 0,
            attempt: None,
            alive: true,
            frozen: false,
            cut: false,
            deaf: false,
            vetoes: false,
            calls: false,
            flaw: 0,
            is_condemned: false,
            disk_delay: 0,
            writing: None,
            lingers: None,
            batch: None,
            stage: Stage::Joining,
            run: RunId(0),
            link: None,
            heard: Time::ZERO,
            may_connect: true,
        }
    }

    /// Whether it has voted and waits for the verdict.
    pub fn has_voted(&self) -> bool {
        matches!(self.stage, Stage::Voted { .. })
    }

    fn save(&mut self, ledger: &mut Ledger) {
        assert!(!self.is_condemned, "{} saves a state that has diverged", self.profile.id.name);
        ledger.save(self.run, self.index);
    }

    /// Without a coordinator, a call that waits ends on a closed link or at its deadline.
    fn stop(&self, call: CallId) -> Option<Stop> {
        self.core.stop(call).or((self.core.is_orphaned() && self.may_connect).then_some(Stop::Disturbed))
    }

    /// Whether it stays in a micro-batch.
    fn linger(&mut self, plan: &Plan) -> bool {
        let first = self.lingers.and_then(|count| Some((plan.share.of(count).next()?, count)));
        if plan.watched && first.map(|(batch, _)| batch) != self.batch {
            self.core.take(first);
        }
        self.batch = first.map(|(batch, _)| batch);
        self.batch.is_some()
    }

    fn open_call(&mut self) -> Option<(CallId, Arc<Team>)> {
        let team = Team::new("world", self.core.base()?.members.clone(), self.profile.id.incarnation)?;
        Some(self.core.open_call(&Roster { lane: Default::default(), team: Arc::new(team) }, "call", None))
    }

    /// Takes one turn, and says whether that got anywhere.
    pub(super) fn run(&mut self, ledger: &mut Ledger) -> bool {
        if let Some((run, index)) = self.writing.take_if(|_| self.disk_delay == 0) {
            ledger.save(run, index);
        }
        self.advance(ledger).map(|stage| self.stage = stage).is_some()
    }

    fn advance(&mut self, ledger: &mut Ledger) -> Option<Stage> {
        let (name, own) = (self.profile.id.name.clone(), self.profile.id.incarnation);
        match &self.stage {
            Stage::Joining => self.core.is_placed().then_some(Stage::Entering),
            Stage::Entering if self.index == ledger.steps => {
                self.core.finish();
                Some(Stage::Finishing)
            }
            Stage::Entering => {
                let entry =
                    Entry { position: Position { loop_number: 0, index: self.index }, settings: Arc::default() };
                let plan = match self.core.poll_begin(&entry)? {
                    Begin::Run(plan) => plan,
                    Begin::Skip => panic!("there is only one loop"),
                    Begin::Arrive(_) => return Some(Stage::Entering),
                    Begin::Digest => {
                        self.core.set_first_state(0);
                        return Some(Stage::Entering);
                    }
                    Begin::Survey => {
                        self.core.set_saved(ledger.checkpoints.keys().next_back().copied().map(bookmark));
                        return Some(Stage::Entering);
                    }
                    Begin::Save => {
                        self.core.set_busy(Some("saves".into()));
                        return Some(Stage::Saving);
                    }
                    Begin::LastSave => {
                        self.save(ledger);
                        self.core.end_after_last_save(true);
                        return Some(Stage::Finishing);
                    }
                };
                (self.attempt, self.run) = (Some(plan.attempt), self.core.run());
                let (call, team) = self.open_call().expect("a worker with a plan is a member");
                Some(Stage::Working { exchange: (plan.transfer == Transfer::None).into(), plan, call, team })
            }
            Stage::Saving if self.disk_delay > 0 => None,
            Stage::Saving => {
                self.save(ledger);
                self.core.set_saved(Some(bookmark(self.index)));
                self.core.set_busy(None);
                Some(Stage::Entering)
            }
            Stage::Working { plan, call, team, exchange } => {
                let (plan, call, team, exchange) = (plan.clone(), *call, team.clone(), *exchange);
                let mut vote = (Ballot::No, 0);
                if self.core.stop(call).is_none() && !std::mem::take(&mut self.vetoes) {
                    let restores = matches!(plan.transfer, Transfer::Restore(_));
                    if exchange == 1 && !restores {
                        ledger.check_start(&name, self.run, self.index, self.state);
                    }
                    if exchange == 1 && self.linger(&plan) {
                        return None;
                    }
                    let states = ledger.gather((call, Retry::default(), team.digest(), exchange), &team, self.state)?;
                    if exchange == 0 {
                        let joins = |id: Incarnation| matches!(&plan.transfer, Transfer::To(all) if all.contains(&id));
                        let sends =
                            |id| if let Transfer::Founding(source) = plan.transfer { id == source } else { !joins(id) };
                        let holder = team.members().iter().position(|member| sends(member.incarnation()));
                        if joins(own) || restores {
                            (self.flaw, self.is_condemned) = (0, false);
                        }
                        if joins(own) || matches!(plan.transfer, Transfer::Founding(_)) {
                            (self.state, self.index) = (states[holder.expect("a holder")], plan.position.index);
                        }
                        if restores {
                            self.state = ledger.saved_state(plan.position.index);
                        }
                        return Some(Stage::Working { plan, call, team, exchange: 1 });
                    }
                    assert!(states.iter().all(|&state| state == self.state), "members hold different states");
                    let Attempt { term, step, number } = plan.attempt;
                    let position =
                        if restores { plan.position } else { Position { loop_number: 0, index: self.index } };
                    // Every attempt is audited, as if each came before a checkpoint.
                    let audit = plan.last_commit.map(|_| (self.flaw, Duration::ZERO));
                    vote = (
                        Ballot::Yes { position, settings: 0, effort: Effort { audit, ..Effort::default() } },
                        hash(&[term.0, step.0, number.into(), team.digest()]),
                    );
                }
                self.batch = None;
                self.core.close_call(call);
                self.core.vote(vote.0);
                Some(Stage::Voted { plan, result: vote.1 })
            }
            Stage::Voted { plan, result } => {
                let committed = self.core.poll_verdict()?;
                if matches!(plan.transfer, Transfer::Restore(_)) {
                    if committed {
                        self.index = plan.position.index;
                        ledger.check_restore(&name, self.run, self.index, self.state);
                    }
                    return Some(Stage::Entering);
                }
                if committed {
                    assert!(!self.is_condemned, "{name} commits with a state that has diverged");
                    if plan.scribe == Some(own) && self.index % 3 == 2 {
                        self.writing = Some((self.run, self.index));
                    }
                    self.state = hash(&[self.state, *result]);
                    ledger.check_commit(&name, self.run, self.index, plan.attempt, self.state);
                    self.index += 1;
                }
                Some(match self.calls.then(|| self.open_call()).flatten() {
                    Some((call, team)) => {
                        Stage::Calling { call, team, retry: Retry::default(), exchange: 0, in_doubt: false }
                    }
                    None => Stage::Entering,
                })
            }
            Stage::Calling { call, team, retry, exchange, in_doubt } => {
                let (call, team, retry, exchange) = (*call, team.clone(), *retry, *exchange);
                let returns = match (self.core.poll_ruling(call), self.stop(call)) {
                    (Some((Ruling::Commit, _)), _) => true,
                    (Some((Ruling::Retry { retry, .. }, team)), _) => {
                        return Some(Stage::Calling { call, team, retry, exchange: 0, in_doubt: false });
                    }
                    (_, Some(Stop::Dropped)) => false,
                    _ if *in_doubt => return None,
                    (_, Some(_)) => {
                        let nothing = Holding::Nothing { retry, failed_link: None };
                        self.core.doubt(call, if exchange == 1 { Holding::Result } else { nothing });
                        return Some(Stage::Calling { call, team, retry, exchange, in_doubt: true });
                    }
                    (_, None) => {
                        ledger.gather((call, retry, team.digest(), exchange), &team, 0)?;
                        if exchange == 0 {
                            return Some(Stage::Calling { call, team, retry, exchange: 1, in_doubt: false });
                        }
                        true
                    }
                };
                if returns {
                    assert_eq!(exchange, 1, "{name} is told to commit a result that it does not hold");
                    ledger.check_outcome(&name, call, &team);
                }
                self.core.close_call(call);
                Some(Stage::Entering)
            }
            Stage::Finishing => None,
        }
    }
}
