//! A simulated worker: the real core, under a program that trains and calls a collective after each attempt.

use std::sync::Arc;

use reknit_collectives::Team;
use reknit_coordinator::core::Time;
use reknit_protocol::{
    Attempt, Ballot, CallId, Endpoint, Entry, Holding, Incarnation, Plan, Policy, Position, Profile, Retry, Ruling,
    RunId, Transfer, WorkerId,
};
use reknit_worker::core::{Begin, Core, Roster, Stop};

use super::Ledger;

fn hash(values: &[u64]) -> u64 {
    xxhash_rust::xxh3::xxh3_64(&values.iter().flat_map(|value| value.to_le_bytes()).collect::<Vec<_>>())
}

enum Stage {
    Joining,
    Entering,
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
    stage: Stage,
    /// The run of the attempt that it last began.
    run: RunId,
    pub(super) link: Option<usize>,
    pub(super) heard: Time,
    pub(super) may_connect: bool,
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

    fn open_call(&mut self) -> Option<(CallId, Arc<Team>)> {
        let team = Team::new("world", self.core.base()?.members.clone(), self.profile.id.incarnation)?;
        Some(self.core.open_call(&Roster { lane: Default::default(), team: Arc::new(team) }, "call", None))
    }

    /// Takes one turn, and says whether that got anywhere.
    pub(super) fn run(&mut self, ledger: &mut Ledger) -> bool {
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
                    errand => {
                        let mut saved = ledger.checkpoints.keys().next_back().copied();
                        if errand == Begin::Save {
                            ledger.save(self.run, *saved.insert(self.index));
                        }
                        self.core.set_saved(saved.map(|index| Position { loop_number: 0, index }));
                        return Some(Stage::Entering);
                    }
                };
                (self.attempt, self.run) = (Some(plan.attempt), self.core.run());
                let (call, team) = self.open_call().expect("a worker with a plan is a member");
                Some(Stage::Working { exchange: (plan.transfer == Transfer::None).into(), plan, call, team })
            }
            Stage::Working { plan, call, team, exchange } => {
                let (plan, call, team, exchange) = (plan.clone(), *call, team.clone(), *exchange);
                let mut vote = (Ballot::No, 0);
                if self.core.stop(call).is_none() && !std::mem::take(&mut self.vetoes) {
                    let restores = matches!(plan.transfer, Transfer::Restore(_));
                    if exchange == 1 && !restores {
                        ledger.check_start(&name, self.run, self.index, self.state);
                    }
                    let states = ledger.gather((call, Retry::default(), team.digest(), exchange), &team, self.state)?;
                    if exchange == 0 {
                        let joins = |id: Incarnation| matches!(&plan.transfer, Transfer::To(all) if all.contains(&id));
                        let holder = team.members().iter().position(|member| !joins(member.incarnation()));
                        if joins(own) || plan.transfer == Transfer::Founding {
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
                    vote = (
                        Ballot::Yes { position, settings: 0, effort: Default::default() },
                        hash(&[term.0, step.0, number.into(), team.digest()]),
                    );
                }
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
                    if plan.scribe == Some(own) && self.index % 3 == 2 {
                        ledger.save(self.run, self.index);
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
                let returns = match (self.core.poll_ruling(call), self.core.stop(call)) {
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
