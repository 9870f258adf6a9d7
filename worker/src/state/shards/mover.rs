//! Laying the pieces out anew when the members have changed, within one attempt.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::{Arc, OnceLock};

use reknit_collectives::{Stream, Team};
use reknit_protocol::placement::Taker;
use reknit_protocol::{Keeping, Kept, MAX_PIECES, Member, Plan, Seat, Transfer};

use super::delivery::{Courier, Delivered, Delivery, Parcel, Target};
use super::gather::Gather;
use super::handle::{Placed, States};
use crate::digest::digest;
use crate::error::{Error, Result};
use crate::group::{Group, Groups, Handle};
use crate::host::Host;
use crate::runtime::Address;
use crate::state::tensors::Tensors;

pub(crate) struct PieceMover {
    groups: Arc<Groups>,
    /// A job without sharded state has none, since groups are counted.
    group: OnceLock<Group>,
    courier: Address<Courier>,
}

/// A new layout, from the start of its attempt to the commit that puts it into effect.
pub(crate) struct Moving {
    group: Group,
    states: States,
    key: u64,
    own: Seat,
    members: usize,
    /// Whether this worker's pieces are the job's, and not fresh ones of its own.
    is_holder: bool,
    handle: Option<Handle<Delivered>>,
    delivered: Option<Delivered>,
}

/// The seats of the members that have the state as the attempt of `plan` begins, in ascending order.
fn holders(plan: &Plan, team: &Team) -> Vec<Seat> {
    let holds = |seat: &Seat| match &plan.transfer {
        Transfer::None => true,
        Transfer::To(joiners) => !joiners.contains(&seat.incarnation),
        Transfer::Founding(source) | Transfer::Restore(source) => *source == seat.incarnation,
    };
    BTreeSet::from_iter(team.members().iter().map(Member::seat).filter(holds)).into_iter().collect()
}

impl PieceMover {
    pub fn new(groups: Arc<Groups>) -> PieceMover {
        PieceMover { courier: groups.runtime().spawn(Courier), group: OnceLock::new(), groups }
    }

    fn group(&self) -> &Group {
        self.group.get_or_init(|| Group::new(self.groups.clone(), "reknit:pieces", self.groups.counterparts()))
    }

    /// Begins the moves that the attempt of `plan` needs, if any. The pieces of the states `on_disk` are in the
    /// checkpoint that this worker has just loaded the rest of.
    pub fn begin(
        &self,
        plan: &Plan,
        states: States,
        on_disk: &BTreeSet<String>,
        stream: Stream,
    ) -> Result<Option<Moving>> {
        if states.is_empty() {
            self.groups.runtime().with(|core| core.has_sharded_state().then(|| core.offer_pieces(Keeping::default())));
            return Ok(None);
        }
        states.iter().try_for_each(|(name, shards)| shards.enter_job(name, self.group()))?;
        let team = self.group().team().ok_or(Error::StepAborted)?;
        let cuts: Vec<_> = states.iter().map(|(name, shards)| (name, shards.copies(), shards.cut().digest)).collect();
        let key = digest(&(team.digest(), &plan.leaving, cuts));
        if plan.transfer == Transfer::None && states.values().all(|one| one.placed().is_some_and(|one| one.key == key))
        {
            return Ok(None);
        }
        let pieces: usize = states.values().map(|shards| shards.cut().pieces.len()).sum();
        if pieces > MAX_PIECES {
            return Err(Error::Invalid(format!("the sharded state has {pieces} pieces; the limit is {MAX_PIECES}")));
        }
        let (holders, own) = (holders(plan, &team), team.members()[team.rank()].seat());
        let tells = holders.first() == Some(&own) && holders.len() < team.size();
        let mut delivery = Delivery { key, targets: None, tells, outgoing: Vec::new() };
        let is_holder = holders.contains(&own);
        if is_holder {
            self.plan(&mut delivery, plan, &team, &states, &holders, on_disk)?;
        }
        let (place, handle) = self.group().on_stream(stream).queue()?;
        self.courier.send((place, delivery));
        let (group, members) = (self.group().clone(), team.size());
        Ok(Some(Moving { group, states, key, own, members, is_holder, handle: Some(handle), delivered: None }))
    }

    /// Fills in the new layouts, and the pieces that this holder sends.
    fn plan(
        &self,
        delivery: &mut Delivery,
        plan: &Plan,
        team: &Team,
        states: &States,
        holders: &[Seat],
        on_disk: &BTreeSet<String>,
    ) -> Result<()> {
        let ranks: BTreeMap<_, _> = team.members().iter().enumerate().map(|(rank, one)| (one.seat(), rank)).collect();
        let takers = Taker::among(team.members().iter().filter(|member| !plan.leaving.contains(&member.incarnation())));
        let targets = delivery.targets.insert(Vec::new());
        for (state, (name, shards)) in states.iter().enumerate() {
            let (old, sizes) =
                (shards.keepers_among(|seat| holders.binary_search(&seat).is_ok()), shards.cut().sizes());
            let keepers = old.placed(&sizes, shards.copies() as usize, &takers, digest(name));
            let is_on_disk = on_disk.contains(name);
            let handoffs = if is_on_disk { Ok(Vec::new()) } else { old.handoffs(&keepers, &sizes, holders) };
            let handoffs = handoffs.map_err(|_| self.groups.runtime().fail_for_lost_pieces())?;
            for handoff in handoffs.into_iter().filter(|handoff| ranks[&handoff.sender] == team.rank()) {
                let saved = shards.store().save(handoff.piece, false)?.into_iter();
                let tensors = saved.map(|(name, one)| Ok((name, one.contiguous()?))).collect::<Result<Tensors>>()?;
                if !tensors.is_empty() {
                    let fetchers = handoff.fetchers.iter().map(|seat| ranks[seat]).collect();
                    delivery.outgoing.push((Parcel { state, piece: handoff.piece, tensors }, fetchers));
                }
            }
            targets.push(Target { keepers, is_on_disk });
        }
        Ok(())
    }
}

impl Moving {
    fn keeps(&self, target: &Target, piece: usize) -> bool {
        target.keepers.of(piece).is_some_and(|keepers| keepers.contains(&self.own))
    }

    /// Waits for the pieces, and tells the coordinator which this worker has if the attempt commits.
    pub fn wait(&mut self) -> Result<()> {
        let Some(handle) = self.handle.take() else { return Ok(()) };
        let delivered = handle.wait()?;
        let kept = self.states.values().zip(&delivered.targets).map(|(shards, target)| {
            let own: Vec<_> = (0..shards.cut().pieces.len()).map(|piece| self.keeps(target, piece)).collect();
            Kept::new(shards.copies(), &own)
        });
        let keeping = Keeping(kept.collect());
        self.group.runtime().with(|core| core.offer_pieces(keeping));
        self.delivered = Some(delivered);
        Ok(())
    }

    /// After [`wait`](Self::wait): has `read` fetch this worker's pieces of each state that is on the disk. It is given
    /// the state's name, the digest of its bounds, and the pieces.
    pub fn read_from_disk(
        &mut self,
        read: impl Fn(&str, u64, BTreeSet<usize>) -> Result<BTreeMap<usize, Tensors>>,
    ) -> Result<()> {
        let Some(mut delivered) = self.delivered.take() else { return Ok(()) };
        for (state, ((name, shards), target)) in self.states.iter().zip(&delivered.targets).enumerate() {
            if target.is_on_disk {
                let own = (0..shards.cut().pieces.len()).filter(|&piece| self.keeps(target, piece));
                let pieces = read(name, shards.cut().bounds(), own.collect())?.into_iter();
                delivered.parcels.extend(pieces.map(|(piece, tensors)| Parcel { state, piece, tensors }));
            }
        }
        self.delivered = Some(delivered);
        Ok(())
    }

    /// The attempt has committed. The job counts on this worker's new pieces now, so a failure ends its part.
    pub fn apply(self) -> Result<()> {
        let Moving { group, states, key, own, members, is_holder, delivered, .. } = self;
        let Delivered { targets, parcels } = delivered.expect("a yes vote follows the wait");
        let states: Vec<_> = states.into_values().collect();
        let apply = || {
            for (shards, Target { keepers, .. }) in states.iter().zip(targets) {
                shards.set_placed(Placed { keepers, own, key, gather: Gather::new(group.clone(), members) });
                shards.store().retain(&if is_holder { shards.kept() } else { Vec::new() })?;
            }
            parcels.into_iter().try_for_each(|one| states[one.state].store().load(one.piece, one.tensors))
        };
        apply().map_err(|error| group.runtime().fail(error))
    }
}
