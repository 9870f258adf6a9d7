//! A rough copy of the state for a candidate, while the job goes on.
//!
//! One holder reads its large tensors while steps write them, so the copy is of no single step. It gives the candidate
//! the state's form and its memory, something to warm up with, and the parts that never change. The transfer that admits
//! the candidate compares hashes, and so relies on none of it. Tensors on a GPU are left out.

use std::collections::BTreeMap;
use std::fs::File;
use std::os::unix::fs::FileExt;
use std::sync::{Arc, Weak};
use std::time::Duration;

use reknit_collectives::{self as collectives, Buffer, Call, Exchange, Place, Region, Tag, Team, Tensor};
use reknit_protocol::{Member, Preparation, Profile, ViewId};

use super::homes::{OWN_BLOCK, Room};
use super::layout::Layout;
use crate::error::{Error, Result};
use crate::host::Host;
use crate::runtime::{Actor, Runtime};
use crate::state::interface::{Homes, State};
use crate::state::tensors::{Inventory, Tensors, inventory};

const SIGNATURE: &str = "rough_copy()";
/// How many times `--timeout` either end waits for the other. A holder serves one candidate at a time.
const PATIENCE: u32 = 4;

/// What the holder says first: the tensors, and the binding's cue for a warm-up.
type Preface = Option<(Inventory, Vec<u8>)>;

/// Runs `work` between the holder and the candidate, until either has moved nothing for too long or `goes_on` is false.
fn call_between<T>(
    runtime: &Runtime,
    (holder, candidate): (Member, Member),
    goes_on: impl Fn() -> bool,
    work: impl FnOnce(&mut Call<'_>) -> collectives::Result<T>,
) -> collectives::Result<T> {
    let team =
        Team::new("reknit:ahead", vec![holder, candidate], runtime.own()).ok_or(collectives::Error::Interrupted)?;
    let watch = |stuck: Duration| {
        runtime.check_interrupt();
        let is_alive =
            stuck < PATIENCE * runtime.timeouts().silence && runtime.with(|core| core.end().is_none()) && goes_on();
        is_alive.then_some(()).ok_or(collectives::Error::Interrupted)
    };
    work(&mut Call::new(runtime.mesh(), &team, Tag::default(), &watch))
}

/// A holder's tensors, for one candidate.
pub(super) struct Loan {
    ends: (Member, Member),
    inventory: Inventory,
    cue: Vec<u8>,
    /// Those on the host, in the inventory's order. Small ones are copies.
    tensors: Arc<Vec<Tensor<'static>>>,
}

impl Loan {
    /// One for each of the `candidates`, which would have their seats in the view after `view`.
    pub fn for_each(state: &dyn State, own: &Member, candidates: &[Arc<Profile>], view: ViewId) -> Result<Vec<Loan>> {
        let (all, cue) = state.lend_all()?;
        let inventory = inventory(&all);
        let on_host = all.into_values().filter(|tensor| !tensor.is_on_gpu());
        let keep =
            |tensor: Tensor<'static>| if tensor.byte_len() < OWN_BLOCK { tensor.copied() } else { tensor.contiguous() };
        let tensors = Arc::new(on_host.map(keep).collect::<Result<Vec<_>, _>>()?);
        let loan = |profile: &Arc<Profile>| Loan {
            ends: (own.clone(), Member { profile: profile.clone(), since: ViewId(view.0 + 1) }),
            inventory: inventory.clone(),
            cue: cue.clone(),
            tensors: tensors.clone(),
        };
        Ok(candidates.iter().map(loan).collect())
    }

    fn send(&self, call: &mut Call<'_>) -> collectives::Result<()> {
        // The kernel does the reading, so memory that the program frees meanwhile gives an error and not a crash.
        let unreadable = |error| collectives::Error::Invalid(format!("the state cannot be read: {error}"));
        let memory = File::open("/proc/self/mem");
        let preface: Preface = Some((self.inventory.clone(), self.cue.clone()));
        call.share(SIGNATURE, memory.as_ref().map(|_| preface).map_err(ToString::to_string))?;
        let (memory, mut buffer) = (memory.map_err(unreadable)?, vec![0; OWN_BLOCK]);
        for part in self.tensors.iter().filter_map(Tensor::as_bytes).flat_map(|bytes| bytes.chunks(OWN_BLOCK)) {
            let buffer = &mut buffer[..part.len()];
            // The candidate still gets that many bytes, as any others would do.
            let _ = memory.read_exact_at(buffer, part.as_ptr().addr() as u64);
            let regions = [Region::run(Place::Input(0), 0..buffer.len())];
            let (inputs, sends) = (vec![Buffer::Host(buffer)], vec![&[][..], &regions]);
            let exchange = Exchange { inputs, outputs: Vec::new(), sends, receives: vec![&[]; 2], same_to_all: false };
            call.exchange(exchange, false)?;
        }
        Ok(())
    }
}

/// The actor that sends a holder's loans. Steps never wait for it.
pub(super) struct Lender(pub Weak<Runtime>);

impl Actor for Lender {
    const NAME: &'static str = "a rough copy of the state";
    type Message = Loan;

    fn handle(&mut self, loan: Loan) {
        let Some(runtime) = self.0.upgrade() else { return };
        if let Err(error) = call_between(&runtime, loan.ends.clone(), || true, |call| loan.send(call)) {
            tracing::debug!(
                "{}: cannot send {} a rough copy of the state: {error}",
                runtime.name(),
                loan.ends.1.name()
            );
        }
    }
}

fn receive(call: &mut Call<'_>, homes: Homes) -> collectives::Result<(Inventory, Tensors, Vec<u8>)> {
    let preface = call.share::<Preface>(SIGNATURE, Ok(None))?.swap_remove(0);
    let (inventory, cue) = preface.ok_or(collectives::Error::Interrupted)?;
    let layout = Layout::new(&inventory)?;
    let mut room = Room::new(&inventory, &layout, homes.on_host)?;
    let regions = Vec::from_iter(layout.stripe(0, 1).into_iter().map(|(tensor, part)| room.region(tensor, part)));
    let (outputs, receives) = (room.outputs(), vec![&regions[..], &[]]);
    call.exchange(Exchange { inputs: Vec::new(), outputs, sends: vec![&[]; 2], receives, same_to_all: false }, false)?;
    room.into_tensors(&inventory).map(|tensors| (inventory, tensors, cue))
}

/// Loads a rough copy into `state`, and gives the holder's cue. If that fails this worker joins unprepared.
pub(super) fn fetch_ahead(
    runtime: &Runtime,
    preparation: &Preparation,
    state: &mut dyn State,
) -> Result<Option<Vec<u8>>> {
    let member = |id| preparation.view.member(id).cloned();
    let Some(ends) = member(preparation.source).zip(member(runtime.own())) else { return Ok(None) };
    let homes = state.all_homes()?;
    let (inventory, mut tensors, cue) = match call_between(
        runtime,
        ends,
        || runtime.with(|core| core.since().is_none()),
        |call| receive(call, homes),
    ) {
        Ok(received) => received,
        Err(error) => {
            tracing::info!(
                "{}: joins without a warm-up, since its copy of the state has failed: {error}",
                runtime.name()
            );
            return Ok(None);
        }
    };
    if cue.is_empty() {
        tracing::info!(
            "{}: joins without a warm-up, since the job's last step has called a collective or a map",
            runtime.name()
        );
    }
    tensors.extend(stand_ins(runtime, &inventory, state)?);
    state.load_rough(tensors).map(|()| Some(cue))
}

/// For the job's tensors on a GPU: this worker's own where it has their like, and otherwise zeros.
fn stand_ins(runtime: &Runtime, inventory: &Inventory, state: &dyn State) -> Result<Tensors> {
    let mut wanted = inventory.iter().filter(|(.., on_gpu)| *on_gpu).peekable();
    let mut own = if wanted.peek().is_some() { state.try_save()? } else { BTreeMap::new() };
    let stand_in = |(name, descriptor, _): &(String, _, _)| {
        let tensor = match own.remove(name).filter(|own| own.is_on_gpu() && own.descriptor() == descriptor) {
            Some(own) => own.into_owned()?,
            None => {
                let gpu = runtime.gpu().ok_or_else(|| Error::Refused("the job's state is on a GPU".into()))?;
                let zeros = collectives::Storage::zeroed(descriptor.checked_bytes().map_err(Error::Invalid)?)?;
                gpu.upload(&Tensor::from_bytes(&zeros, descriptor.clone())?)?
            }
        };
        Ok((name.clone(), tensor))
    };
    wanted.map(stand_in).collect()
}
