//! Collectives: who is in each group, how many calls each lane has made, and the state of each running call.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use reknit_collectives::Team;
use reknit_protocol::{CallId, Holding, Incarnation, Lane, Member, Ruling, Scope, ToCoordinator, View};

/// A group as one view makes it.
#[derive(Clone, Debug)]
pub struct LaneTeam {
    pub lane: Lane,
    pub team: Arc<Team>,
}

/// What retries have left of a lane's team.
#[derive(Clone, Debug)]
pub struct Narrowed {
    lane: Lane,
    team: Arc<Team>,
    scope: Scope,
    membership: u64,
}

/// Why a call cannot go on.
#[derive(Clone, Debug, PartialEq)]
pub enum Stop {
    /// A member is lost, the attempt is aborted, or another member has asked for a ruling on the call.
    Disturbed,
    /// This worker is no longer a member.
    Dropped,
    Deadlock(Arc<str>),
}

#[derive(Debug)]
struct Running {
    verb: &'static str,
    team: Arc<Team>,
    /// Whether it has moved no data for long enough to report.
    is_stuck: bool,
    /// The lane whose work in the background made this call.
    within: Option<Lane>,
    membership: u64,
    /// What this worker has of the call, while it waits for a ruling.
    unresolved: Option<Holding>,
    ruling: Option<Ruling>,
}

impl Running {
    fn request_for_ruling(&self, call: CallId) -> Option<ToCoordinator> {
        let holding = self.unresolved.clone()?;
        let members = self.team.members().iter().map(Member::incarnation).collect();
        Some(ToCoordinator::UnresolvedCall { call, members, holding })
    }
}

#[derive(Debug, Default)]
pub struct Calls {
    scope: Scope,
    /// The oldest scope that another member can still be in.
    oldest_scope: Scope,
    /// The view that groups are drawn from. `None` while this worker is not a member.
    base: Option<Arc<View>>,
    /// Counts this worker's memberships, so that a call from an earlier one is known as such.
    membership: u64,
    /// The teams that retries in this scope have left.
    narrowed: BTreeMap<Lane, Arc<Team>>,
    /// Those of them that the program has been given with an outcome. Its ranks refer to these, so that they do not
    /// depend on how far work in the background has come.
    published: BTreeMap<Lane, Arc<Team>>,
    /// How many calls each lane has made, in each scope from the oldest on.
    counts: BTreeMap<(Scope, Lane), u64>,
    running: BTreeMap<CallId, Running>,
    /// The calls that the leader has asked about, and that are running or still to come.
    polled: BTreeSet<CallId>,
    /// The calls that can never run, with the error for each.
    deadlocked: BTreeMap<CallId, Arc<str>>,
}

impl Calls {
    pub fn new() -> Calls {
        let scope = Scope { after: true, ..Scope::default() };
        Calls { scope, oldest_scope: scope, ..Calls::default() }
    }

    pub fn check_invariants(&self) {
        assert!(self.published.len() <= self.narrowed.len(), "the program was given a team that no retry has left");
    }

    pub fn scope(&self) -> Scope {
        self.scope
    }

    pub fn oldest_scope(&self) -> Scope {
        self.oldest_scope
    }

    pub fn base(&self) -> Option<&Arc<View>> {
        self.base.as_ref()
    }

    pub fn counts(&self) -> &BTreeMap<(Scope, Lane), u64> {
        &self.counts
    }

    /// A membership begins or ends.
    pub fn rebase(&mut self, base: Option<Arc<View>>) {
        (self.base, self.membership) = (base, self.membership + 1);
        // It must not answer for calls that it made with other members, or under another seat.
        self.counts.clear();
        self.narrowed.clear();
        self.published.clear();
    }

    pub fn open_scope(&mut self, scope: Scope, base: Option<Arc<View>>) {
        if !scope.after {
            self.oldest_scope = self.scope;
        }
        (self.scope, self.base) = (scope, base);
        self.narrowed.clear();
        self.published.clear();
        self.counts.retain(|&(counted, _), _| counted >= self.oldest_scope);
        self.deadlocked.retain(|call, _| call.scope >= scope);
    }

    pub fn published_team(&self, lane_team: &LaneTeam) -> Arc<Team> {
        self.published.get(&lane_team.lane).unwrap_or(&lane_team.team).clone()
    }

    pub fn narrowed(&self, lane: Lane) -> Option<Narrowed> {
        Some(Narrowed { lane, team: self.narrowed.get(&lane)?.clone(), scope: self.scope, membership: self.membership })
    }

    pub fn publish_team(&mut self, Narrowed { lane, team, scope, membership }: Narrowed) {
        let is_current = (scope, membership) == (self.scope, self.membership);
        if is_current && self.published.get(&lane).is_none_or(|published| team.size() < published.size()) {
            self.published.insert(lane, team);
        }
    }

    pub fn open(&mut self, lane_team: &LaneTeam, verb: &'static str, within: Option<Lane>) -> (CallId, Arc<Team>) {
        let team = self.narrowed.get(&lane_team.lane).unwrap_or(&lane_team.team).clone();
        let count = self.counts.entry((self.scope, lane_team.lane)).or_default();
        let call = CallId { scope: self.scope, lane: lane_team.lane, sequence: std::mem::replace(count, *count + 1) };
        let (membership, unresolved, ruling) = (self.membership, None, None);
        let running = Running { verb, team: team.clone(), is_stuck: false, within, membership, unresolved, ruling };
        self.running.insert(call, running);
        (call, team)
    }

    /// Ends a call. Gives the answer for the leader, if that has asked about it.
    pub fn close(&mut self, call: CallId) -> Option<ToCoordinator> {
        self.running.remove(&call);
        self.polled.remove(&call).then(|| self.handle_poll(call))?
    }

    /// The team of a running call.
    pub fn team(&self, call: CallId) -> Option<&Arc<Team>> {
        self.running.get(&call).map(|running| &running.team)
    }

    /// Why a running call must be broken off, as far as these records tell.
    pub fn stop(&self, call: CallId) -> Option<Stop> {
        if self.running.get(&call)?.membership != self.membership || self.base.is_none() {
            return Some(Stop::Dropped);
        }
        let deadlock = self.deadlocked.get(&call).cloned().map(Stop::Deadlock);
        deadlock.or(self.polled.contains(&call).then_some(Stop::Disturbed))
    }

    /// Marks a running call as waiting for a ruling, and gives the request for that.
    pub fn ask_for_ruling(&mut self, call: CallId, holding: Holding) -> Option<ToCoordinator> {
        let running = self.running.get_mut(&call)?;
        running.unresolved = Some(holding);
        running.request_for_ruling(call)
    }

    /// The requests of this membership that have had no ruling.
    pub fn open_requests(&self) -> impl Iterator<Item = ToCoordinator> {
        let own = self.running.iter().filter(|(_, running)| running.membership == self.membership);
        own.filter_map(|(&call, running)| running.request_for_ruling(call))
    }

    pub fn handle_ruling(&mut self, call: CallId, ruling: Ruling) {
        self.polled.remove(&call);
        let asks = |running: &&mut Running| running.unresolved.is_some() && running.membership == self.membership;
        if let Some(running) = self.running.get_mut(&call).filter(asks) {
            (running.unresolved, running.ruling) = (None, Some(ruling));
        }
    }

    pub fn take_ruling(&mut self, call: CallId, own: Incarnation) -> Option<(Ruling, Arc<Team>)> {
        let running = self.running.get_mut(&call)?;
        let ruling = running.ruling.take()?;
        if let Ruling::Retry { members, .. } = &ruling {
            let kept = running.team.members().iter().filter(|member| members.contains(&member.incarnation()));
            running.team = Arc::new(Team::new(running.team.name(), kept.cloned().collect(), own)?);
            self.narrowed.insert(call.lane, running.team.clone());
        }
        Some((ruling, running.team.clone()))
    }

    /// The leader asks what this worker has of `call`. Gives the answer if the call has returned. Otherwise the call is
    /// broken off, now or when the program makes it, and answers for itself.
    pub fn handle_poll(&mut self, call: CallId) -> Option<ToCoordinator> {
        if self.deadlocked.contains_key(&call) {
            return None;
        }
        // A call that the program has passed without making is left to the search for deadlocks.
        let was_made = self.counts.get(&(call.scope, call.lane)).is_some_and(|&count| call.sequence < count);
        if !self.running.contains_key(&call) && (was_made || call.scope < self.oldest_scope) {
            return Some(ToCoordinator::UnresolvedCall { call, members: Vec::new(), holding: Holding::Returned });
        }
        self.polled.insert(call);
        None
    }

    pub fn forget_polls(&mut self) {
        self.polled.clear();
    }

    /// `is_caught` says that this worker is one of those whose waits make the deadlock.
    pub fn handle_deadlock(&mut self, calls: &[CallId], is_caught: bool, text: &Arc<str>) {
        for &call in calls {
            self.polled.remove(&call);
            self.deadlocked.insert(call, text.clone());
            // A caught worker gets its error from the wait that it is in. It steps over the other calls, so that all
            // members count alike afterwards. Any other worker gets the error when it comes to the call.
            if is_caught {
                let count = self.counts.entry((call.scope, call.lane)).or_default();
                *count = (*count).max(call.sequence + 1);
            }
        }
    }

    /// Says whether the call is running.
    pub fn set_stuck(&mut self, call: CallId, is_stuck: bool) -> bool {
        self.running.get_mut(&call).map(|running| running.is_stuck = is_stuck).is_some()
    }

    /// A call of an earlier membership is left out. It is about to end, and a report of it would have the counts of the
    /// new one, by which the program seems to wait for itself.
    pub fn stuck(&self) -> impl Iterator<Item = CallId> {
        let is_stuck = |running: &Running| running.is_stuck && running.membership == self.membership;
        self.running.iter().filter(move |(_, running)| is_stuck(running)).map(|(&call, _)| call)
    }

    /// Whether `lane` cannot go on before the running `call` has ended.
    pub fn holds_up(&self, call: CallId, lane: Lane) -> bool {
        call.lane == lane || self.running[&call].within == Some(lane)
    }

    /// A running call in words, and its members unless those are the whole view.
    pub fn describe(&self, call: CallId) -> (String, Option<BTreeSet<Incarnation>>) {
        let Running { verb, team, .. } = &self.running[&call];
        let is_everyone = self.base().is_some_and(|view| view.members.len() == team.size());
        let members = (!is_everyone).then(|| team.members().iter().map(Member::incarnation).collect());
        (format!("{verb} #{} of group {:?}", call.sequence, team.name()), members)
    }
}
