//! The books on collectives: who is in each group, whose turn it is on each lane, and the state of each running call.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use reknit_collectives::Team;
use reknit_protocol::{CallId, Holding, Lane, Member, Ruling, Scope, ToCoordinator, View};

use super::Core;

/// A group as one view makes it.
#[derive(Clone, Debug)]
pub struct Roster {
    pub lane: Lane,
    pub team: Arc<Team>,
}

#[derive(Clone, Debug)]
pub struct Narrowed {
    lane: Lane,
    team: Arc<Team>,
    when: (Scope, u64),
}

/// Why a call cannot go on.
#[derive(Clone, Debug, PartialEq)]
pub enum Stop {
    /// A member is lost, the attempt is aborted, or another member doubts the call.
    Disturbed,
    /// This worker is no longer a member.
    Dropped,
    Deadlock(Arc<str>),
}

#[derive(Debug)]
pub(super) struct Running {
    pub verb: &'static str,
    pub team: Arc<Team>,
    pub stuck: bool,
    /// The lane whose work in the background made this call.
    pub within: Option<Lane>,
    /// Which membership of this worker the call belongs to.
    membership: u64,
    doubt: Option<Holding>,
    ruling: Option<Ruling>,
}

#[derive(Debug)]
pub(super) struct Calls {
    scope: Scope,
    /// The oldest scope that another member can still be in.
    pub since: Scope,
    /// The view that groups are drawn from. `None` while this worker is not a member.
    base: Option<Arc<View>>,
    membership: u64,
    /// The teams that retries in this scope have left.
    narrowed: BTreeMap<Lane, Arc<Team>>,
    /// Those of them that the program has been given with an outcome. Its ranks refer to these, so that they do not
    /// depend on how far work in the background has come.
    shown: BTreeMap<Lane, Arc<Team>>,
    pub entered: BTreeMap<(Scope, Lane), u64>,
    /// For each lane that is in use: the turn that is being served, and the next to be given out.
    pub turns: BTreeMap<Lane, (u64, u64)>,
    pub running: BTreeMap<CallId, Running>,
    polled: BTreeSet<CallId>,
    void: BTreeMap<CallId, Arc<str>>,
}

impl Default for Calls {
    fn default() -> Calls {
        let scope = Scope { after: true, ..Scope::default() };
        Calls {
            scope,
            since: scope,
            base: None,
            membership: 0,
            narrowed: BTreeMap::new(),
            shown: BTreeMap::new(),
            entered: BTreeMap::new(),
            turns: BTreeMap::new(),
            running: BTreeMap::new(),
            polled: BTreeSet::new(),
            void: BTreeMap::new(),
        }
    }
}

impl Calls {
    pub fn scope(&self) -> Scope {
        self.scope
    }

    pub fn base(&self) -> Option<&Arc<View>> {
        self.base.as_ref()
    }

    /// A membership begins or ends.
    pub fn rebase(&mut self, base: Option<Arc<View>>) {
        (self.base, self.membership) = (base, self.membership + 1);
        // It must not answer for calls that it made with other members, or under another seat.
        self.entered.clear();
        self.narrowed.clear();
        self.shown.clear();
    }

    pub fn open_scope(&mut self, scope: Scope, base: Option<Arc<View>>) {
        if !scope.after {
            self.since = self.scope;
        }
        (self.scope, self.base) = (scope, base);
        self.narrowed.clear();
        self.shown.clear();
        self.entered.retain(|&(entered, _), _| entered >= self.since);
        self.void.retain(|call, _| call.scope >= scope);
    }

    pub fn has_doubts(&self) -> bool {
        self.running.values().any(|running| running.doubt.is_some() && running.membership == self.membership)
    }

    pub fn forget_polls(&mut self) {
        self.polled.clear();
    }

    pub fn rule(&mut self, call: CallId, ruling: Ruling) {
        self.polled.remove(&call);
        if let Some(running) = self.running.get_mut(&call).filter(|running| running.doubt.is_some()) {
            (running.doubt, running.ruling) = (None, Some(ruling));
        }
    }

    fn has_entered(&self, call: CallId) -> bool {
        self.entered.get(&(call.scope, call.lane)).is_some_and(|&count| call.sequence < count)
    }
}

impl Core {
    /// The view that groups are drawn from: that of the last plan. `None` while this worker is not a member.
    pub fn base(&self) -> Option<&Arc<View>> {
        self.calls.base()
    }

    pub fn scope(&self) -> Scope {
        self.calls.scope
    }

    pub fn in_step(&self) -> bool {
        !self.calls.scope.after
    }

    /// A group's team as the program knows it: its roster's, less those that it has been told that retries dropped.
    pub fn team(&self, roster: &Roster) -> Arc<Team> {
        self.calls.shown.get(&roster.lane).unwrap_or(&roster.team).clone()
    }

    /// What retries have left of a lane's team so far, if there were any.
    pub fn narrowed(&self, lane: Lane) -> Option<Narrowed> {
        let Calls { narrowed, scope, membership, .. } = &self.calls;
        Some(Narrowed { lane, team: narrowed.get(&lane)?.clone(), when: (*scope, *membership) })
    }

    /// The program has been given the outcome of the work that ended with `narrowed`.
    pub fn show(&mut self, Narrowed { lane, team, when }: Narrowed) {
        let Calls { shown, scope, membership, .. } = &mut self.calls;
        if when == (*scope, *membership) && shown.get(&lane).is_none_or(|shown| team.size() < shown.size()) {
            shown.insert(lane, team);
        }
    }

    /// Takes a place in a lane's queue.
    pub fn take_turn(&mut self, lane: Lane) -> u64 {
        let (_, next) = self.calls.turns.entry(lane).or_default();
        std::mem::replace(next, *next + 1)
    }

    pub fn is_turn(&self, lane: Lane, turn: u64) -> bool {
        self.calls.turns.get(&lane).is_some_and(|&(serving, _)| serving == turn)
    }

    pub fn end_turn(&mut self, lane: Lane) {
        self.calls.turns.retain(|&other, (serving, next)| {
            *serving += u64::from(other == lane);
            serving < next
        });
    }

    pub fn lanes_are_idle(&self) -> bool {
        self.calls.turns.is_empty()
    }

    /// Numbers the next call of a group, whose turn it must be.
    pub fn open_call(&mut self, roster: &Roster, verb: &'static str, within: Option<Lane>) -> (CallId, Arc<Team>) {
        let team = self.calls.narrowed.get(&roster.lane).unwrap_or(&roster.team).clone();
        let Calls { scope, membership, entered, running, .. } = &mut self.calls;
        let count = entered.entry((*scope, roster.lane)).or_default();
        let call = CallId { scope: *scope, lane: roster.lane, sequence: std::mem::replace(count, *count + 1) };
        let membership = *membership;
        running.insert(
            call,
            Running { verb, team: team.clone(), stuck: false, within, membership, doubt: None, ruling: None },
        );
        (call, team)
    }

    /// Why `call` must be broken off, if it must.
    pub fn stop(&self, call: CallId) -> Option<Stop> {
        let running = self.calls.running.get(&call)?;
        if self.end.is_some() || self.calls.base.is_none() || running.membership != self.calls.membership {
            return Some(Stop::Dropped);
        }
        if let Some(text) = self.calls.void.get(&call) {
            return Some(Stop::Deadlock(text.clone()));
        }
        let aborted = !call.scope.after && self.is_aborted();
        (aborted || self.calls.polled.contains(&call) || self.misses_any(running.team.members()))
            .then_some(Stop::Disturbed)
    }

    /// Whether work that `call` has put on a device must be broken off. Inside a step, that work outlives its call.
    pub fn dooms(&self, call: CallId, team: &Team) -> bool {
        let in_vain = self.end.is_some() || self.is_aborted() || self.misses_any(team.members());
        self.stop(call).is_some() || !call.scope.after && (call.scope != self.calls.scope || in_vain)
    }

    /// Who answers for a mismatch among `members`, of whom those with equal `kinds` did the same. `None` if it is all
    /// of them. If only newcomers differ, they must go, and this says whether this worker is one of those.
    pub fn blame<K: PartialEq>(&self, members: &[Member], kinds: &[K]) -> Option<bool> {
        let newcomers_since = self.current.as_ref()?.plan.newcomers_since?;
        let each = || members.iter().zip(kinds);
        let (oldest, right) = each().min_by_key(|(member, _)| member.since)?;
        let odd: Vec<_> = each().filter(|(_, kind)| *kind != right).map(|(member, _)| member).collect();
        let are_new = odd.iter().all(|member| member.since >= newcomers_since && member.since > oldest.since);
        (are_new && !odd.is_empty()).then(|| odd.iter().any(|member| member.incarnation() == self.own))
    }

    /// Asks the coordinator what has become of a call outside a step.
    pub fn doubt(&mut self, call: CallId, holding: Holding) {
        let Some(running) = self.calls.running.get_mut(&call) else { return };
        let members = running.team.members().iter().map(|member| member.incarnation()).collect();
        running.doubt = Some(holding.clone());
        self.send(ToCoordinator::Doubt { call, members, holding });
        self.end_as_orphan();
    }

    pub(super) fn repeat_doubts(&mut self) {
        let own = self.calls.running.iter().filter(|(_, running)| running.membership == self.calls.membership);
        let doubts: Vec<_> = own.filter_map(|(call, running)| Some((*call, running.doubt.clone()?))).collect();
        doubts.into_iter().for_each(|(call, holding)| self.doubt(call, holding));
    }

    /// The coordinator's answer to a doubt, and the team that it leaves.
    pub fn poll_ruling(&mut self, call: CallId) -> Option<(Ruling, Arc<Team>)> {
        let running = self.calls.running.get_mut(&call)?;
        let ruling = running.ruling.take()?;
        if let Ruling::Retry { members, .. } = &ruling {
            let kept = running.team.members().iter().filter(|member| members.contains(&member.incarnation()));
            running.team = Arc::new(Team::new(running.team.name(), kept.cloned().collect(), self.own)?);
            self.calls.narrowed.insert(call.lane, running.team.clone());
        }
        Some((ruling, running.team.clone()))
    }

    /// The program has been given the call's outcome.
    pub fn close_call(&mut self, call: CallId) {
        self.calls.running.remove(&call);
        if self.calls.polled.remove(&call) {
            self.handle_poll(call);
        }
        self.review_wait();
    }

    pub(super) fn handle_poll(&mut self, call: CallId) {
        let calls = &mut self.calls;
        if calls.void.contains_key(&call) {
            return;
        }
        // A call that the program has passed without making is left to the search for deadlocks.
        if !calls.running.contains_key(&call) && (calls.has_entered(call) || call.scope < calls.since) {
            self.send(ToCoordinator::Doubt { call, members: Vec::new(), holding: Holding::Returned });
        } else {
            calls.polled.insert(call);
        }
    }

    pub(super) fn handle_deadlock(&mut self, calls: &[CallId], caught: bool, text: &Arc<str>) {
        for &call in calls {
            self.calls.polled.remove(&call);
            self.calls.void.insert(call, text.clone());
            // A caught worker gets its error from the wait that it is in. It steps over the other calls, so that all
            // members count alike afterwards. Any other worker gets the error when it comes to the call.
            if caught {
                let count = self.calls.entered.entry((call.scope, call.lane)).or_default();
                *count = (*count).max(call.sequence + 1);
            }
        }
        if caught {
            self.fail_wait(text);
        }
    }
}
