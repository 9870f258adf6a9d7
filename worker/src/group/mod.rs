//! Groups: who is in them, and how their calls take turns.

mod agreement;
mod background;
mod lane_threads;
mod perform;
mod planned;
mod verbs;

use std::collections::{BTreeMap, BTreeSet};
use std::ops::Deref;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

pub(crate) use agreement::Binding;
pub use background::Handle;
pub(crate) use lane_threads::LaneThreads;
use parking_lot::Mutex;
pub use perform::{Peer, Results};
pub(crate) use planned::CallPlan;
use reknit_collectives::{Event, Gpu, Stream, Team, Transport};
use reknit_protocol::{Labels, Lane, Member, View};
use serde::Serialize;

use crate::core::{Core, Roster};
use crate::station::Station;
use crate::{Error, Result, digest};

/// How many groups a worker may have at once.
pub(crate) const MOST_GROUPS: u32 = 16_384;

/// Which of the job's members are in a group. They keep the order that they have in the job.
#[derive(Clone, Debug, PartialEq, Eq, Serialize)]
#[non_exhaustive]
pub enum Members {
    All,
    /// Those with one of these names.
    Named(BTreeSet<String>),
    /// Those with all of these labels.
    Labelled(BTreeMap<String, String>),
}

impl Members {
    pub fn named(names: impl IntoIterator<Item = impl Into<String>>) -> Members {
        Members::Named(names.into_iter().map(Into::into).collect())
    }

    pub fn labelled(labels: impl IntoIterator<Item = (impl Into<String>, impl Into<String>)>) -> Members {
        Members::Labelled(labels.into_iter().map(|(key, value)| (key.into(), value.into())).collect())
    }

    fn includes(&self, name: &str, labels: &Labels) -> bool {
        match self {
            Members::All => true,
            Members::Named(names) => names.contains(name),
            Members::Labelled(wanted) => wanted.iter().all(|(key, value)| labels.get(key) == Some(value)),
        }
    }
}

/// What a collective returns: `None` on a non-member.
pub type Reply<T> = Result<Option<Outcome<T>>>;

/// Workers that run collectives together.
///
/// Its members hold from one step or retry to the next. On a non-member, every collective returns `None` at once.
/// Inside a step, a collective's result is provisional until the commit, and a lost member makes it fail with
/// [`StepAborted`](crate::Error::StepAborted). Outside a step, it is tried again among the survivors.
#[derive(Clone)]
pub struct Group {
    shared: Arc<Shared>,
    /// The team that this copy's ranks refer to, if that is not the latest.
    pinned: Option<Arc<Team>>,
    /// Whether this copy may be called inside the micro-batch loop.
    in_batches: bool,
    plain: bool,
    /// The stream on which the caller uses tensors on a GPU, and the point in it at which the inputs are ready.
    stream: Stream,
    ready: Option<Arc<Event>>,
}

struct Shared {
    station: Arc<Station>,
    name: String,
    members: Members,
    /// Made from the name and the selection, so it is the same in every view.
    lane: Lane,
    /// What the last view that was looked at makes of the group.
    drawn: Mutex<Option<Drawn>>,
    actors: background::Actors,
}

impl Shared {
    /// Whether this worker is in the group whenever it is in the job.
    fn selects_self(&self) -> bool {
        self.members.includes(&self.station.config.name, &self.station.config.labels)
    }

    /// Whether status lists this worker under the group.
    fn is_shown(&self) -> bool {
        self.members != Members::All && self.selects_self()
    }
}

impl Drop for Shared {
    fn drop(&mut self) {
        self.station.groups.fetch_sub(1, Relaxed);
        if self.is_shown() {
            let mut subgroups = self.station.subgroups.lock();
            subgroups.entry(self.name.clone()).and_modify(|count| *count -= 1);
            if subgroups.get(&self.name) == Some(&0) {
                subgroups.remove(&self.name);
            }
        }
    }
}

struct Drawn {
    view: Arc<View>,
    roster: Option<Roster>,
}

/// The result of a collective, and who contributed to it. Both are the same on every member.
#[derive(Clone, Debug)]
pub struct Outcome<T> {
    pub value: T,
    team: Arc<Team>,
}

impl<T> Outcome<T> {
    /// The contributors' names, in rank order.
    pub fn members(&self) -> Vec<&str> {
        self.team.members().iter().map(Member::name).collect()
    }

    pub(crate) fn map<U>(self, convert: impl FnOnce(T) -> U) -> Outcome<U> {
        Outcome { value: convert(self.value), team: self.team }
    }
}

impl<T> Deref for Outcome<T> {
    type Target = T;

    fn deref(&self) -> &T {
        &self.value
    }
}

impl Group {
    pub(crate) fn new(station: Arc<Station>, name: &str, members: Members) -> Group {
        station.groups.fetch_add(1, Relaxed);
        let shared = Shared {
            station,
            name: name.into(),
            lane: Lane(digest(&(name, &members))),
            members,
            drawn: Mutex::new(None),
            actors: Default::default(),
        };
        if shared.is_shown() {
            *shared.station.subgroups.lock().entry(name.into()).or_default() += 1;
        }
        Group {
            shared: Arc::new(shared),
            pinned: None,
            in_batches: false,
            plain: false,
            stream: Stream::default(),
            ready: None,
        }
    }

    pub fn name(&self) -> &str {
        &self.shared.name
    }

    /// This worker's position among the members; `None` on a non-member.
    pub fn rank(&self) -> Option<usize> {
        self.team().map(|team| team.rank())
    }

    pub fn is_member(&self) -> bool {
        self.rank().is_some()
    }

    pub fn size(&self) -> usize {
        self.team().map_or_else(|| self.members().len(), |team| team.size())
    }

    /// The members' names, in rank order. A joiner that has not been admitted knows of none.
    pub fn members(&self) -> Vec<String> {
        let members = match self.team() {
            Some(team) => team.members().to_vec(),
            None => self.station().with(|core| core.base().map(|view| self.select(view))).unwrap_or_default(),
        };
        members.iter().map(|member| member.name().to_owned()).collect()
    }

    /// How this worker's link to the member `rank` carries data, once a collective has opened it.
    pub fn transport_to(&self, rank: usize) -> Option<Transport> {
        let team = self.team()?;
        self.station().mesh.transport_to(&team.members()[team.rank()], team.members().get(rank)?)
    }

    fn station(&self) -> &Station {
        &self.shared.station
    }

    /// [`Job::save`](crate::Job::save) for a binding, which knows its caller's `site` and can load the state.
    #[doc(hidden)]
    pub fn save(&self, state: &mut dyn crate::State, site: &str) -> Result<()> {
        crate::steps::save(&self.shared.station, state, site)?.map_or(Ok(()), |saved| state.load(saved))
    }

    /// Has the newcomers answer for a mismatch, if only they differ. Members with equal `kinds` did the same. They get
    /// an error and leave the job. The others get true, and go on as after the loss of a member.
    #[doc(hidden)]
    pub fn blames_newcomers<K: PartialEq>(&self, kinds: &[K], mismatch: &str) -> Result<bool> {
        self.team().map_or(Ok(false), |team| self.blames_newcomers_in(&team, kinds, mismatch))
    }

    fn blames_newcomers_in<K: PartialEq>(&self, team: &Team, kinds: &[K], mismatch: &str) -> Result<bool> {
        let blame = self.station().with(|core| core.blame(team.members(), kinds));
        if blame == Some(true) {
            let refusal = Error::Refused(format!("this worker has just joined, and its calls do not fit: {mismatch}"));
            self.station().update(|state| state.core.fail(refusal.clone()));
            return Err(refusal);
        }
        Ok(blame.is_some())
    }

    pub(crate) fn shared_station(&self) -> Arc<Station> {
        self.shared.station.clone()
    }

    /// The members as `NAME@VIEW`, which tells a worker from an earlier one of the same name.
    #[doc(hidden)]
    pub fn seats(&self) -> Vec<String> {
        let members = self.team().map(|team| team.members().to_vec()).unwrap_or_default();
        members.iter().map(|member| format!("{}@{}", member.name(), member.since)).collect()
    }

    fn select(&self, view: &View) -> Vec<Member> {
        view.members
            .iter()
            .filter(|member| self.shared.members.includes(member.name(), &member.profile.labels))
            .cloned()
            .collect()
    }

    pub(crate) fn team(&self) -> Option<Arc<Team>> {
        self.pinned
            .clone()
            .or_else(|| self.team_of_work())
            .or_else(|| self.station().with(|core| Some(core.team(&self.roster(core)?))))
    }

    /// The team that the caller's ranks refer to.
    fn bound_team(&self, roster: &Roster) -> Arc<Team> {
        self.pinned
            .clone()
            .or_else(|| self.team_of_work())
            .unwrap_or_else(|| self.station().with(|core| core.team(roster)))
    }

    /// A copy whose calls on a GPU come after the work that is on `stream` when they are made, and before later work.
    /// Without this, that is the default stream.
    pub fn on_stream(&self, stream: Stream) -> Group {
        Group { stream, ready: None, ..self.clone() }
    }

    #[doc(hidden)]
    pub fn gpu(&self) -> Option<&Gpu> {
        self.station().gpu.as_ref()
    }

    /// A copy for gradients, whose sums the plan covers. It may be called inside the micro-batch loop, by code that
    /// makes the same calls on every member.
    #[doc(hidden)]
    pub fn usable_in_batches(&self) -> Group {
        Group { in_batches: true, ..self.clone() }
    }

    /// [`pinned`](Self::pinned), or `None` on a non-member. It fails if a call made now would.
    #[doc(hidden)]
    pub fn bind(&self, verb: &str) -> Result<Option<Group>> {
        Ok(self.roster_to_call(verb)?.map(|roster| Group { pinned: Some(self.bound_team(&roster)), ..self.clone() }))
    }

    /// A copy whose ranks keep the meaning that they have now. It is for calls that are made before the next step.
    pub(crate) fn pinned(&self) -> Group {
        Group { pinned: self.team(), ..self.clone() }
    }

    /// The group in the view of the last plan; `None` on a non-member.
    fn roster(&self, core: &Core) -> Option<Roster> {
        let (view, mut drawn) = (core.base()?, self.shared.drawn.lock());
        if drawn.as_ref().is_none_or(|drawn| !Arc::ptr_eq(&drawn.view, view)) {
            let team = Team::new(self.name(), self.select(view), self.station().own);
            *drawn = Some(Drawn {
                view: view.clone(),
                roster: team.map(|team| Roster { lane: self.shared.lane, team: Arc::new(team) }),
            });
        }
        drawn.as_ref()?.roster.clone()
    }
}
