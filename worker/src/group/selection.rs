//! What all copies of one group share: who it selects from a view, and its lanes.

use std::collections::HashMap;
use std::sync::Arc;

use parking_lot::Mutex;
use reknit_collectives::Team;
use reknit_protocol::{Lane, Member, View};

use super::groups::Groups;
use super::lane::{LaneActor, LaneKind, Started};
use super::members::Members;
use crate::core::{Core, LaneTeam};
use crate::digest::digest;
use crate::runtime::Address;

pub(super) struct Selection {
    groups: Arc<Groups>,
    name: String,
    members: Members,
    /// Made from the name and the members' rule, so it is the same in every view.
    lane: Lane,
    /// The last view that was looked at, and the group in it.
    latest: Mutex<Option<(Arc<View>, Option<LaneTeam>)>>,
    actors: Mutex<HashMap<LaneKind, Address<LaneActor>>>,
}

impl Selection {
    pub fn new(groups: Arc<Groups>, name: &str, members: Members) -> Selection {
        groups.note_created();
        let (lane, (latest, actors)) = (Lane(digest(&(name, &members))), Default::default());
        let selection = Selection { groups, name: name.into(), members, lane, latest, actors };
        if selection.is_shown() {
            selection.groups.runtime().news().add_subgroup(name);
        }
        selection
    }

    pub fn groups(&self) -> &Arc<Groups> {
        &self.groups
    }

    pub fn name(&self) -> &str {
        &self.name
    }

    pub fn lane(&self) -> Lane {
        self.lane
    }

    /// Whether this worker is in the group whenever it is in the job.
    pub fn selects_self(&self) -> bool {
        let config = self.groups.runtime().config();
        self.members.includes(&config.name, &config.labels, config.replica_rank())
    }

    /// Whether status lists this worker under the group.
    fn is_shown(&self) -> bool {
        !matches!(self.members, Members::All | Members::AtRanks(_)) && self.selects_self()
    }

    pub fn select(&self, view: &View) -> Vec<Member> {
        let is_included =
            |one: &&Member| self.members.includes(one.name(), &one.profile.labels, one.profile.replica_rank() as usize);
        view.members.iter().filter(is_included).cloned().collect()
    }

    /// The group in the view of the last plan; `None` on a non-member.
    pub fn lane_team(&self, core: &Core) -> Option<LaneTeam> {
        let (view, mut latest) = (core.base()?, self.latest.lock());
        if latest.as_ref().is_none_or(|(seen, _)| !Arc::ptr_eq(seen, view)) {
            let team = Team::new(&self.name, self.select(view), self.groups.runtime().own());
            *latest = Some((view.clone(), team.map(|team| LaneTeam { lane: self.lane, team: Arc::new(team) })));
        }
        latest.as_ref()?.1.clone()
    }

    /// Sends work to a lane's actor. `queue` takes the work's turn, under a lock that keeps messages in the order of turns.
    pub fn send<T>(&self, kind: LaneKind, queue: impl FnOnce() -> (Box<dyn Started>, T)) -> T {
        let mut actors = self.actors.lock();
        let (work, handle) = queue();
        actors.entry(kind).or_insert_with(|| self.groups.runtime().spawn(LaneActor)).send(work);
        handle
    }
}

impl Drop for Selection {
    fn drop(&mut self) {
        self.groups.note_dropped();
        if self.is_shown() {
            self.groups.runtime().news().remove_subgroup(&self.name);
        }
    }
}
