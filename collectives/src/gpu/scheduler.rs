//! How the members of a call come to launch its work on the same communicator, and in the same order.
//!
//! A *late* launch follows the call's headers and two more rounds on the host. The first shows that all members have
//! their work ready, and the second fixes its place in the [order](super::order) and its communicator.
//!
//! An *early* launch comes before any round. Its header carries a *claim*: the communicator's history with that launch.
//! If the calls fit together and all claims are equal, all members have launched the same work at the same place, and
//! the launch is *verified*. Members without a claim follow, with a late launch at the claimed place. In any other case
//! the early launch is broken off, so that its step cannot commit.
//!
//! Two rules keep one order on all GPUs. Nothing is launched early while a late launch has been proposed. And while an
//! early launch is not verified, only other early launches on the same communicator may come after it. A member that
//! cannot propose yet says so, and the others withdraw their proposals, which might hold up what it waits for.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use reknit_protocol::{Member, Seat};
use xxhash_rust::xxh3::xxh3_64_with_seed;

use super::order::{LaunchOrder, Turn};
use super::queue::{Doom, Launch, Queue, State, Ticket};
use crate::cuda::{Communicator, Context, Nccl, unique_id};
use crate::settle::{Claims, HostCall};
use crate::{Error, Result};

/// Work that was launched before its call had settled. If it is dropped before it is verified, it is broken off.
pub struct EarlyLaunch {
    queue: Arc<Queue>,
    ticket: Arc<Ticket>,
    communicator: u64,
    claim: u64,
    verified: Arc<AtomicBool>,
}

impl EarlyLaunch {
    pub(super) fn claim(&self) -> u64 {
        self.claim
    }
}

impl Drop for EarlyLaunch {
    fn drop(&mut self) {
        self.queue.end_early_launch(&self.ticket, self.communicator, self.verified.load(Relaxed));
    }
}

/// What the members' proposals for a launch add up to.
struct Agreed<'a> {
    turn: Turn<'a>,
    /// The highest time, and the communicator if all members have the same.
    time: u64,
    communicator: Option<u64>,
}

fn seats(call: &HostCall<'_>) -> Vec<Seat> {
    call.team().members().iter().map(Member::seat).collect()
}

/// The same on all members, and different for any other call.
fn name(call: &HostCall<'_>) -> u64 {
    let tag = call.wire().tag();
    let name = postcard::to_stdvec(&(tag.call, tag.retry)).expect("a tag always serialises into a vector");
    xxh3_64_with_seed(&name, call.team().digest())
}

/// The communicator that all members have, if they have the same.
fn common(mut communicators: impl Iterator<Item = Option<u64>>) -> Option<u64> {
    communicators.next()?.filter(|&first| communicators.all(|other| other == Some(first)))
}

/// Its launches return the work's ticket as soon as that is queued.
pub(super) struct Scheduler {
    context: Arc<Context>,
    nccl: &'static Nccl,
    queue: Arc<Queue>,
    order: LaunchOrder,
}

impl Scheduler {
    pub fn new(context: Arc<Context>, nccl: &'static Nccl, queue: Arc<Queue>) -> Scheduler {
        Scheduler { context, nccl, queue, order: LaunchOrder::default() }
    }

    /// The communicator on which `call` could launch early now.
    fn early_communicator(&self, state: &State, call: &HostCall<'_>) -> Option<Arc<Communicator>> {
        let communicator = state.communicators().of(&seats(call))?;
        (self.order.is_idle() && state.unverified().iter().all(|&id| id == communicator.id())).then_some(communicator)
    }

    pub fn could_launch_early(&self, call: &HostCall<'_>) -> bool {
        self.early_communicator(&self.queue.lock(), call).is_some()
    }

    /// `None` if that cannot be done now. It does not wait for the launcher, which may have to wait for the others.
    /// Until the launch is verified, `unmatched` too can have it broken off.
    pub fn launch_early(&self, call: &HostCall<'_>, mut launch: Launch, unmatched: Doom) -> Option<EarlyLaunch> {
        let verified = Arc::new(AtomicBool::new(false));
        let (is_verified, doom) = (verified.clone(), launch.doom);
        launch.doom = Arc::new(move |age| doom(age) || !is_verified.load(Relaxed) && unmatched(age));
        let launch = Arc::new(launch);
        let mut state = self.queue.lock();
        let communicator = self.early_communicator(&state, call)?;
        let claim = state.communicators().claim(communicator.seats(), launch.lane)?;
        let ticket = self.queue.submit(&mut state, Some(communicator.clone()), launch.clone()).ok()?;
        state.begin_early_launch(communicator.id());
        Some(EarlyLaunch { queue: self.queue.clone(), ticket, communicator: communicator.id(), claim, verified })
    }

    /// Checks `early` against the other members' claims. Its call has settled.
    pub fn verify(&self, call: &mut HostCall<'_>, early: EarlyLaunch) -> Result<Arc<Ticket>> {
        match call.claims() {
            Claims::All => {}
            Claims::Some(_) => {
                let agreed = self.agree(call, |_| Ok(true), || Some(early.communicator))?;
                self.order.observe(agreed.time);
            }
            Claims::None | Claims::Conflicting => return Err(Error::Interrupted),
        }
        early.verified.store(true, Relaxed);
        Ok(early.ticket.clone())
    }

    /// Proposes a place for the call, at a moment at which every member `is_ready` to.
    fn agree(
        &self,
        call: &mut HostCall<'_>,
        is_ready: impl Fn(&State) -> Result<bool>,
        communicator: impl Fn() -> Option<u64>,
    ) -> Result<Agreed<'_>> {
        loop {
            call.barrier()?;
            let state = self.queue.lock();
            let turn = is_ready(&state)?.then(|| self.order.propose(name(call)));
            drop(state);
            let all = call.share("a launch on the GPU", Ok((turn.as_ref().map(Turn::time), communicator())))?;
            let times: Option<Vec<_>> = all.iter().map(|&(time, _)| time).collect();
            if let Some((turn, time)) = turn.zip(times.into_iter().flatten().max()) {
                return Ok(Agreed { turn, time, communicator: common(all.iter().map(|&(_, other)| other)) });
            }
            self.wait_until_ready(call, &is_ready)?;
        }
    }

    /// What this waits for may in turn wait for this call, if members make their calls in different orders.
    fn wait_until_ready(&self, call: &HostCall<'_>, is_ready: impl Fn(&State) -> Result<bool>) -> Result<()> {
        let patience = self.queue.abort_patience() / 2;
        let look = |stuck| {
            if stuck <= patience {
                return call.wire().check(stuck);
            }
            tracing::warn!(
                "cuda:{}: a call of group {:?} has waited {patience:?} for an earlier one that another member has not \
                 made, so the step is tried again; make calls in the same order on all members",
                self.context.index(),
                call.team().name()
            );
            Err(Error::Interrupted)
        };
        self.queue.wait_for(|state| is_ready(state).map(|ready| ready.then_some(())).transpose(), look)
    }

    /// Launches work that needs no other member.
    pub fn launch_alone(&self, launch: Launch) -> Result<Arc<Ticket>> {
        let launch = Arc::new(launch);
        // If this fails, `launch` is dropped only after the lock, since that calls CUDA.
        let mut state = self.queue.lock();
        self.queue.submit(&mut state, None, launch.clone())
    }

    /// Launches the work of a call that has settled.
    pub fn launch_late(&self, call: &mut HostCall<'_>, launch: Launch, is_first: bool) -> Result<Arc<Ticket>> {
        // Only a call's first launch can be early.
        let claim = match call.claims() {
            _ if !is_first => None,
            Claims::None => None,
            Claims::Some(claim) => Some(claim),
            Claims::All | Claims::Conflicting => return Err(Error::Interrupted),
        };
        let (seats, lane) = (seats(call), launch.lane);
        let is_ready = |state: &State| match (claim, state.communicators().claim(&seats, lane)) {
            (Some(_), None) => Err(Error::Interrupted),
            (Some(claim), Some(own)) if claim != own => Ok(false),
            _ => Ok(state.unverified().is_empty()),
        };
        let own = || self.queue.lock().communicators().of(&seats).map(|communicator| communicator.id());
        let mut agreed = self.agree(call, is_ready, own);
        let submitted = agreed.as_mut().map_err(|error| error.clone());
        let submitted = submitted.and_then(|agreed| self.submit_in_order(call, agreed, claim, launch));
        // Others may have launched it, and would pair it with this member's next launch.
        if submitted.is_err() {
            self.queue.lock().stop_communicator_of(&seats);
        }
        drop(agreed);
        call.note_data_leaving();
        submitted
    }

    fn submit_in_order(
        &self,
        call: &mut HostCall<'_>,
        agreed: &mut Agreed<'_>,
        claim: Option<u64>,
        mut launch: Launch,
    ) -> Result<Arc<Ticket>> {
        let (seats, rank, time, mut shared) = (seats(call), call.team().rank(), agreed.time, agreed.communicator);
        agreed.turn.wait_at(time, |stuck| call.wire().check(stuck))?;
        if shared.is_none() && claim.is_none() {
            // A call that came before this one in the order may have made it meanwhile.
            let own = self.queue.lock().communicators().of(&seats).map(|communicator| communicator.id());
            shared = common(call.share("a communicator", Ok(own))?.into_iter());
            if shared.is_none() {
                let unique = (rank == 0).then(|| self.context.while_current(|| unique_id(self.nccl)));
                let unique = unique.transpose().map_err(Error::Device)?.unwrap_or_default();
                launch.init = Some((call.share("an NCCL id", Ok(unique))?.swap_remove(0), rank));
            }
        }

        let launch = Arc::new(launch);
        let mut state = self.queue.lock();
        state.outcome(false)?;
        let communicator = if let Some((unique, _)) = &launch.init {
            let new = Communicator::new(self.nccl, xxh3_64_with_seed(unique, name(call) ^ time), seats);
            state.replace_communicator(new.clone());
            new
        } else {
            let is_in_place = claim.is_none() || claim == state.communicators().claim(&seats, launch.lane);
            state
                .communicators()
                .of(&seats)
                .filter(|held| Some(held.id()) == shared && is_in_place)
                .ok_or(Error::Interrupted)?
        };
        self.queue.submit(&mut state, Some(communicator), launch.clone())
    }
}
