//! Turns the moves that a plan asks for into requests to the transfer actor.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use reknit_protocol::placement::{Move, Piece, planned_moves};
use reknit_protocol::{Incarnation, Plan, Preparation, Transfer};

use super::actor::{Request, TransferActor};
use super::ahead::{Lender, Loan, fetch_ahead};
use super::send::Outgoing;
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

    /// Does this worker's part in `transfer`. What it fetches is in `state` when this returns.
    pub fn carry_out(&self, transfer: &Transfer, state: &mut dyn State) -> Result<Sending> {
        let mut sending = Sending::default();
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
                Ok(index) => sending.0.extend(self.send(&group, senders, index, state)?),
                Err(_) => {
                    let homes = if self.may_overwrite(transfer) { state.all_homes()? } else { Homes::default() };
                    let (place, handle) = group.queue()?;
                    self.actor.send(Request::Fetch { place, senders, homes });
                    state.load(handle.wait()?)?;
                }
            }
        }
        Ok(sending)
    }

    fn send(&self, group: &Group, senders: Vec<usize>, index: usize, state: &dyn State) -> Result<Option<Handle<()>>> {
        let part = Outgoing::take(state, senders, index, self.may_borrow.load(Relaxed), group.gpu())?;
        let ((place, handle), in_background) = (group.queue()?, part.allows_computing());
        self.actor.send(Request::Send { place, part });
        if in_background { Ok(Some(handle)) } else { handle.wait().map(|()| None) }
    }

    /// A transfer that fails leaves garbage, so it writes straight into a state only if nobody could need that.
    fn may_overwrite(&self, transfer: &Transfer) -> bool {
        !matches!(transfer, Transfer::Founding(_)) && !self.groups.runtime().with(|core| core.has_committed())
    }
}
