//! The attempt that the program is in, from its plan to its verdict, and the plan that waits for the program.

use std::sync::Arc;

use reknit_protocol::{Attempt, Incarnation, Member, Plan, Transfer, View, ViewId};

#[derive(Clone, Copy, Debug, PartialEq)]
enum Stage {
    Working,
    VotedYes,
    Committed,
    Aborted,
}

#[derive(Debug)]
struct Planned {
    plan: Plan,
    view: Arc<View>,
    stage: Stage,
}

#[derive(Debug, Default)]
pub struct Attempts {
    /// A plan that the program has not taken yet.
    pushed: Option<Planned>,
    /// The plan that it took last.
    current: Option<Planned>,
}

impl Attempts {
    pub fn check_invariants(&self) {
        let pushed = self.pushed.as_ref().map(|pushed| pushed.stage);
        assert!(!matches!(pushed, Some(Stage::VotedYes | Stage::Committed)), "a vote precedes its attempt");
    }

    pub fn push(&mut self, plan: Plan, view: Arc<View>) {
        self.pushed = Some(Planned { plan, view, stage: Stage::Working });
    }

    /// Queues an attempt that other members have begun and this worker has missed. Its program runs it as aborted.
    pub fn push_missed(&mut self, attempt: Attempt, last_commit: Option<Attempt>, view: Arc<View>) {
        let plan = Plan { attempt, view: view.id, last_commit, ..Plan::default() };
        self.pushed = Some(Planned { plan, view, stage: Stage::Aborted });
    }

    /// The program takes the pushed plan, if there is one.
    pub fn begin(&mut self) -> Option<(&Plan, &Arc<View>)> {
        let Planned { plan, view, .. } = self.current.insert(self.pushed.take()?);
        Some((plan, view))
    }

    /// Rule 1: records a vote, and says whether it is the first on this attempt.
    pub fn vote(&mut self, is_yes: bool) -> bool {
        self.advance(Stage::Working, if is_yes { Stage::VotedYes } else { Stage::Aborted })
    }

    /// Rule 6: an open yes vote has committed if it is the last commit, and has been aborted if not. Gives the attempt
    /// if it has committed.
    pub fn settle_vote(&mut self, last_commit: Option<Attempt>) -> Option<Attempt> {
        let committed = self.open_yes().filter(|&open| Some(open) == last_commit);
        self.advance(Stage::VotedYes, if committed.is_some() { Stage::Committed } else { Stage::Aborted });
        committed
    }

    pub fn abort(&mut self, attempt: Attempt) {
        for planned in self.pushed.iter_mut().chain(&mut self.current).filter(|one| one.plan.attempt == attempt) {
            planned.stage = Stage::Aborted;
        }
    }

    /// Rule 4: gives up every attempt that this worker has not voted on, so that it never will.
    pub fn abandon_unvoted(&mut self) {
        self.pushed = None;
        self.advance(Stage::Working, Stage::Aborted);
    }

    /// Gives up an open yes vote too. That is safe only if no leader will take this worker for a holder again.
    pub fn abandon_all(&mut self) {
        self.abandon_unvoted();
        self.advance(Stage::VotedYes, Stage::Aborted);
    }

    fn advance(&mut self, from: Stage, to: Stage) -> bool {
        self.current.as_mut().filter(|current| current.stage == from).map(|current| current.stage = to).is_some()
    }

    fn stage(&self) -> Option<Stage> {
        self.current.as_ref().map(|current| current.stage)
    }

    /// The plan that the program took last.
    pub fn plan(&self) -> Option<&Plan> {
        self.current.as_ref().map(|current| &current.plan)
    }

    /// Whether no attempt waits for the program, for its vote, or for a verdict.
    pub fn are_settled(&self) -> bool {
        self.pushed.is_none() && !matches!(self.stage(), Some(Stage::Working | Stage::VotedYes))
    }

    pub fn is_aborted(&self) -> bool {
        self.stage() == Some(Stage::Aborted)
    }

    /// The attempt whose yes vote has had no verdict.
    pub fn open_yes(&self) -> Option<Attempt> {
        Some(self.plan().filter(|_| self.stage() == Some(Stage::VotedYes))?.attempt)
    }

    /// The last attempt that the program of `own` began, if it did so as a member admitted by `since`. A restore does
    /// not count, because the program does not see it.
    pub fn begun(&self, own: Incarnation, since: Option<ViewId>) -> Option<Attempt> {
        let Planned { plan, view, .. } = self.current.as_ref()?;
        let is_same_seat = view.member(own).map(|own| own.since) == since;
        (is_same_seat && !matches!(plan.transfer, Transfer::Restore(_))).then_some(plan.attempt)
    }

    /// Whether the current attempt has committed, once that is known.
    pub fn verdict(&self) -> Option<bool> {
        match self.stage()? {
            Stage::Working | Stage::VotedYes => None,
            stage => Some(stage == Stage::Committed),
        }
    }

    /// The members that make the calls between the current attempt and the next.
    pub fn view_afterwards(&self) -> Option<Arc<View>> {
        let Planned { plan, view, stage } = self.current.as_ref()?;
        Some(match (stage, &plan.transfer) {
            // The joiners may not have received the state, so they are left out.
            (Stage::Aborted, Transfer::To(joiners)) => {
                let holders = view.members.iter().filter(|member| !joiners.contains(&member.incarnation()));
                Arc::new(View { id: view.id, members: holders.cloned().collect() })
            }
            _ => view.clone(),
        })
    }

    /// Those of `members` that differ from the oldest in their `kinds`, if there are some and all are newcomers.
    pub fn differing_newcomers<'a, K: PartialEq>(&self, members: &'a [Member], kinds: &[K]) -> Option<Vec<&'a Member>> {
        let newcomers_since = self.plan()?.newcomers_since?;
        let each = || members.iter().zip(kinds);
        let (oldest, right) = each().min_by_key(|(member, _)| member.since)?;
        let odd: Vec<_> = each().filter(|(_, kind)| *kind != right).map(|(member, _)| member).collect();
        let are_new = odd.iter().all(|member| member.since >= newcomers_since && member.since > oldest.since);
        (are_new && !odd.is_empty()).then_some(odd)
    }
}
