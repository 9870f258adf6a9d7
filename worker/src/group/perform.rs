//! Any collective on a group: binding its ranks to the workers that are left, and guarding its outputs.

use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use reknit_collectives::{
    self as collectives, Block, Call, Gathering, Nested, Operation, Route, Shapes, Team, Tensor, TensorMut,
};
use reknit_protocol::{Lane, ShapeKey, check_name};

use super::background::Queue;
use super::{Binding, Group, Handle, Reply};
use crate::core::Roster;
use crate::{Error, Result, digest};

/// What an operation gives a member: its results in rank order, unless they were written to outputs.
pub type Results = Vec<Nested<Tensor<'static>>>;

/// The other end of a send or a receive.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Peer {
    To(usize),
    From(usize),
}

/// Results that go to these outputs once the outcome is sure.
type Pending = Vec<(usize, Tensor<'static>)>;

impl Group {
    /// Runs any operation. This is what language bindings call; every other verb is a case of it.
    #[doc(hidden)]
    pub fn perform(
        &self,
        operation: &Operation,
        inputs: &[Nested<Tensor<'_>>],
        outputs: Option<&mut [TensorMut<'_>]>,
    ) -> Reply<Results> {
        let Some(roster) = self.roster_to_call(operation.verb())? else { return Ok(None) };
        self.perform_on(&roster, self.bound_team(&roster), operation, inputs, outputs)
    }

    /// A copy whose calls fail on every member if one of them sends anything but a plain tensor.
    pub(super) fn plain(&self) -> Group {
        Group { plain: true, ..self.clone() }
    }

    /// Sends the one input to `peer`, or receives from it.
    #[doc(hidden)]
    pub fn pass(
        &self,
        peer: Peer,
        inputs: &[Nested<Tensor<'_>>],
        outputs: Option<&mut [TensorMut<'_>]>,
    ) -> Reply<Results> {
        let Some((roster, from)) = self.pair(peer)? else { return Ok(None) };
        self.perform_on(&roster, roster.team.clone(), &Operation::Route(Route::Send(from)), inputs, outputs)
    }

    /// Takes this member's part in a call that its arguments rule out, so that every member gets an error.
    #[doc(hidden)]
    pub fn refuse<T>(&self, verb: &str, problem: &str) -> Reply<T> {
        self.run("a call", |call, _| Err(call.refuse(verb, problem)))
    }

    /// [`start`](Self::start) for `work` that sends to or receives from `peer`, and makes no other call.
    #[doc(hidden)]
    pub fn start_pass<T: Send + 'static>(
        &self,
        peer: Peer,
        work: impl FnOnce(&Group) -> Result<T> + Send + 'static,
    ) -> Handle<T> {
        let pinned = self.pinned();
        pinned.start_on(Queue::Pair(peer), false, None, pinned.pair(peer).map(|pair| Some(pair?.0)), work)
    }

    /// The team of this worker and `peer`, with a lane for that direction alone, and the sender's rank in it.
    fn pair(&self, peer: Peer) -> Result<Option<(Roster, usize)>> {
        let verb = if matches!(peer, Peer::To(_)) { "send" } else { "recv" };
        let Some(roster) = self.roster_to_call(verb)? else { return Ok(None) };
        let team = self.bound_team(&roster);
        let (from, to) = match peer {
            Peer::To(rank) | Peer::From(rank) if rank >= team.size() || rank == team.rank() => {
                let (own, size) = (team.rank(), team.size());
                return Err(Error::Invalid(format!(
                    "{verb} on rank {own} needs another of the {size} ranks, not {rank}"
                )));
            }
            Peer::To(to) => (team.rank(), to),
            Peer::From(from) => (from, team.rank()),
        };
        let [sender, receiver] = [from, to].map(|rank| team.members()[rank].name());
        let members = [from.min(to), from.max(to)].map(|rank| team.members()[rank].clone());
        let pair = Team::new(&format!("{}: {sender} to {receiver}", team.name()), members.into(), self.station().own);
        let lane = Lane(digest(&(roster.lane, sender, receiver)));
        Ok(pair.map(|pair| (Roster { lane, team: Arc::new(pair) }, usize::from(from > to))))
    }

    fn perform_on(
        &self,
        roster: &Roster,
        bound: Arc<Team>,
        operation: &Operation,
        inputs: &[Nested<Tensor<'_>>],
        mut outputs: Option<&mut [TensorMut<'_>]>,
    ) -> Reply<Results> {
        let receives = matches!(operation, Operation::Route(Route::Send(from)) if *from != bound.rank());
        let (verb, mut exchanged_shapes) = (if receives { "recv" } else { operation.verb() }, false);
        let outcome = self.run_on(roster, bound, verb, |call, binding| {
            call.take_only_plain(self.plain);
            let operation = self.rebind(operation, inputs, binding, call)?;
            let (key, call_plan) = (self.key_on_gpu(&operation), &self.station().call_plan);
            if key.as_ref().is_some_and(|key| call_plan.lock().is_changing(key)) {
                call.forgo_early_launch();
            }
            let outcome = run_bound(call, binding, &operation, inputs, outputs.as_deref_mut());
            key.into_iter().for_each(|key| call_plan.lock().note_gather(key, call));
            exchanged_shapes |= call.exchanged_shapes();
            outcome
        })?;
        let Some(mut outcome) = outcome else { return Ok(None) };
        for (number, result) in std::mem::take(&mut outcome.value.1) {
            outputs.as_deref_mut().unwrap_or_default()[number].copy_from(&result)?;
        }
        self.count_shapes(operation, exchanged_shapes);
        Ok(Some(outcome.map(|(results, _)| results)))
    }

    /// The gathers that Reknit makes for a step's gradients do not count: the program can do nothing about them.
    fn count_shapes(&self, operation: &Operation, exchanged: bool) {
        if self.in_batches {
            return;
        }
        self.station().shape_exchanges.fetch_add(exchanged.into(), Relaxed);
        if let Operation::AllGather(Gathering { name: Some(_), .. }) = operation {
            self.station().metrics.iter().for_each(|metrics| metrics.count_lookup(!exchanged));
        }
    }

    /// What the shape table knows the tensor of a named gather by, on a worker that has a GPU.
    fn key_on_gpu(&self, operation: &Operation) -> Option<ShapeKey> {
        let Operation::AllGather(Gathering { name: Some(name), .. }) = operation else { return None };
        self.gpu().map(|_| ShapeKey { group: self.name().into(), name: name.clone() })
    }

    /// `operation` in the ranks of this try, with what the shape table has for them.
    fn rebind(
        &self,
        operation: &Operation,
        inputs: &[Nested<Tensor<'_>>],
        binding: &Binding<'_>,
        call: &mut Call<'_>,
    ) -> collectives::Result<Operation> {
        let mut operation = operation.clone();
        if let Operation::Route(Route::Send(from)) = operation {
            binding.rank(1 - from, call)?;
        }
        if let Some(root) = operation.root_mut() {
            *root = binding.rank(*root, call)?;
        }
        let Operation::AllGather(Gathering { name, shapes, .. }) = &mut operation else { return Ok(operation) };
        if let Some(Err(problem)) = name.as_ref().map(|name| check_name("tensor's name", name)) {
            return Err(call.refuse("all_gather", &problem));
        }
        match (&*shapes, name, inputs) {
            (Shapes::Given(given), ..) => {
                let kept = binding.kept(given.len(), "all_gather", call)?;
                *shapes = Shapes::Given(kept.into_iter().map(|rank| given[rank].clone()).collect());
            }
            (_, Some(name), [Nested::Tensor(x)]) => {
                let key = ShapeKey { group: self.name().into(), name: name.clone() };
                *shapes = Shapes::Pushed(self.station().with(|core| {
                    core.declare(&key, x.descriptor());
                    core.pushed_shapes(&key, call.team().members())
                }));
            }
            _ => {}
        }
        Ok(operation)
    }
}

/// Runs `operation` without the inputs and outputs of lost workers. Outside a step it writes to stand-ins.
fn run_bound(
    call: &mut Call<'_>,
    binding: &Binding<'_>,
    operation: &Operation,
    inputs: &[Nested<Tensor<'_>>],
    outputs: Option<&mut [TensorMut<'_>]>,
) -> collectives::Result<(Results, Pending)> {
    let (rank, verb) = (call.team().rank(), operation.verb());
    let (kept_inputs, originals): (Vec<_>, Vec<_>);
    let mut inputs = inputs;
    let ignores_inputs = matches!(operation, Operation::Route(Route::Scatter(root)) if *root != rank);
    if operation.has_input_per_rank() && binding.has_lost_any() && !ignores_inputs {
        kept_inputs = binding.kept(inputs.len(), verb, call)?.into_iter().map(|rank| inputs[rank].clone()).collect();
        inputs = &kept_inputs;
    }
    let Some(outputs) = outputs else { return Ok((call.perform(operation, inputs, None)?, Vec::new())) };
    if !operation.has_result_on(rank) || binding.in_step && !binding.has_lost_any() {
        return Ok((call.perform(operation, inputs, Some(outputs))?, Vec::new()));
    }

    let kept = match operation.has_output_per_rank() {
        true => binding.kept(outputs.len(), verb, call)?,
        false => (0..outputs.len()).collect(),
    };
    if inputs.is_empty() && operation.works_in_place() {
        originals = outputs.iter().map(|out| out.as_tensor().into()).collect();
        inputs = &originals;
    }
    let allocate = |&at: &usize| call.allocate(outputs[at].byte_len(), outputs[at].is_on_gpu());
    let mut blocks = kept.iter().map(allocate).collect::<Result<Vec<_>, _>>()?;
    let stand_ins =
        kept.iter().zip(&mut blocks).map(|(&at, block)| TensorMut::over(block, outputs[at].descriptor().clone()));
    call.perform(operation, inputs, Some(&mut stand_ins.collect::<Result<Vec<_>, _>>()?))?;
    let result = |(at, block): (usize, Block)| Ok((at, block.into_tensor(outputs[at].descriptor().clone())?));
    Ok((Vec::new(), kept.into_iter().zip(blocks).map(result).collect::<collectives::Result<_>>()?))
}
