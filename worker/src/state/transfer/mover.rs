//! Turns the moves that a plan asks for into requests to the transfer actor.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use reknit_protocol::placement::{Move, Piece, planned_moves};
use reknit_protocol::{Incarnation, Plan, Preparation, Transfer};

use super::actor::{Request, TransferActor};
use super::ahead::{Lender, Loan, fetch_ahead};
use super::fetch::Fetched;
use super::send::{MayBorrow, Outgoing};
use crate::error::{Error, Result};
use crate::group::{Group, Groups, Handle};
use crate::host::Host;
use crate::runtime::Address;
use crate::state::interface::{Homes, State};

/// The sends that run in the background. The attempt must not commit before they have ended.
#[derive(Default)]
pub(crate) struct Sending(Vec<Handle<()>>);

impl Sending {
    pub fn wait(&mut self) -> Result<()> {
        self.0.drain(..).try_for_each(Handle::wait)
    }
}

pub(in crate::state) struct Mover {
    groups: Arc<Groups>,
    actor: Address<TransferActor>,
    lender: Address<Lender>,
    may_borrow: Arc<AtomicBool>,
}

impl Mover {
    pub fn new(groups: Arc<Groups>) -> Mover {
        let may_borrow = Arc::new(AtomicBool::new(true));
        let lender = groups.runtime().spawn(Lender(Arc::downgrade(groups.runtime())));
        Mover { actor: groups.runtime().spawn(TransferActor::new(may_borrow.clone())), lender, groups, may_borrow }
    }

    /// Begins to send a rough copy of the state to the candidates that `plan` names.
    pub fn lend(&self, plan: &Plan, state: &dyn State) -> Result<()> {
        let own = || self.groups.runtime().with(|core| core.base()?.member(core.own()).cloned());
        if let Some(own) = (!plan.lends_to.is_empty()).then(own).flatten() {
            Loan::for_each(state, &own, &plan.lends_to, plan.view)?.into_iter().for_each(|loan| self.lender.send(loan));
        }
        Ok(())
    }

    /// Loads such a copy, and gives the cue that comes with it. `None` if it could not be had.
    pub fn fetch_ahead(&self, preparation: &Preparation, state: &mut dyn State) -> Result<Option<Vec<u8>>> {
        fetch_ahead(self.groups.runtime(), preparation, state)
    }

    /// Does this worker's part in the transfer of `plan`. What it fetches is in `state` when this returns.
    pub fn carry_out(&self, plan: &Plan, state: &mut dyn State) -> Result<Sending> {
        let (mut sending, transfer) = (Sending::default(), &plan.transfer);
        if *transfer == Transfer::None {
            return Ok(sending);
        }
        let group =
            Group::new(self.groups.clone(), "reknit:state", self.groups.counterparts()).on_stream(state.stream());
        let team = group.team().ok_or(Error::StepAborted)?;
        let members: Vec<Incarnation> = team.members().iter().map(|member| member.incarnation()).collect();
        for Move { piece: Piece::Replicated, sources, .. } in planned_moves(transfer, &members) {
            let mut sources = sources.iter().peekable();
            let senders: Vec<_> =
                (0..team.size()).filter(|&rank| sources.next_if_eq(&&members[rank]).is_some()).collect();
            match senders.binary_search(&team.rank()) {
                Ok(index) => {
                    // An earlier attempt may have failed because its step wrote what was lent on a GPU.
                    let may = MayBorrow { on_host: self.may_borrow.load(Relaxed), on_gpu: plan.attempt.number == 0 };
                    sending.0.extend(self.send(&group, Outgoing::take(state, senders, index, may, group.gpu())?)?);
                }
                Err(_) => {
                    let homes = if self.may_overwrite(transfer) { state.all_homes()? } else { Homes::default() };
                    let (place, handle) = group.queue()?;
                    self.actor.send(Request::Fetch { place, senders, homes });
                    self.load(handle.wait()?, state)?;
                }
            }
        }
        Ok(sending)
    }

    fn load(&self, Fetched { tensors, lent_on_gpu }: Fetched, state: &mut dyn State) -> Result<()> {
        let lent = tensors.iter().filter(|(name, _)| lent_on_gpu.contains_key(*name));
        let lent = lent.map(|(name, tensor)| (name.clone(), tensor.clone())).collect();
        if !lent_on_gpu.is_empty() && state.checksums(lent)? != lent_on_gpu {
            let name = self.groups.runtime().name();
            tracing::warn!("{name}: a step has written the state on its way here, so the job waits for it this time");
            return Err(Error::StepAborted);
        }
        state.load(tensors)
    }

    fn send(&self, group: &Group, part: Outgoing) -> Result<Option<Handle<()>>> {
        let ((place, handle), in_background) = (group.queue()?, part.allows_computing());
        self.actor.send(Request::Send { place, part });
        if in_background { Ok(Some(handle)) } else { handle.wait().map(|()| None) }
    }

    /// A transfer that fails leaves garbage, so it writes straight into a state only if nobody could need that.
    fn may_overwrite(&self, transfer: &Transfer) -> bool {
        !matches!(transfer, Transfer::Founding(_)) && !self.groups.runtime().with(|core| core.has_committed())
    }
}
