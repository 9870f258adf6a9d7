//! Any collective on a group: binding its ranks to the workers that are left, and guarding its outputs.

use std::sync::Arc;

use reknit_collectives::{
    self as collectives, Block, Call, EarlyLaunch, Gathering, Nested, Operation, Route, Shapes, Tag, Team, Tensor,
    TensorMut,
};
use reknit_protocol::{CallId, Lane, ShapeKey, check_name};

use super::call::{self, Binding};
use super::caller::{Caller, lane_held};
use super::lane::Peer;
use super::outcome::Reply;
use crate::core::LaneTeam;
use crate::digest::digest;
use crate::error::{Error, Result};
use crate::host::Host;

/// What an operation gives a member: its results in rank order, unless they were written to outputs.
pub type Results = Vec<Nested<Tensor<'static>>>;

/// Results that go to these outputs once the outcome is sure.
type Pending = Vec<(usize, Tensor<'static>)>;

/// The team of this worker and `peer`, with a lane for that direction alone, and the sender's rank in it.
pub(super) fn pair(caller: &Caller, peer: Peer) -> Result<Option<(LaneTeam, usize)>> {
    let verb = if matches!(peer, Peer::To(_)) { "send" } else { "recv" };
    let Some(lane_team) = caller.team_to_call(verb)? else { return Ok(None) };
    let team = caller.bound_team(&lane_team);
    let (from, to) = match peer {
        Peer::To(rank) | Peer::From(rank) if rank >= team.size() || rank == team.rank() => {
            let (own, size) = (team.rank(), team.size());
            return Err(Error::Invalid(format!("{verb} on rank {own} needs another of the {size} ranks, not {rank}")));
        }
        Peer::To(to) => (team.rank(), to),
        Peer::From(from) => (from, team.rank()),
    };
    let [sender, receiver] = [from, to].map(|rank| team.members()[rank].name());
    let members = [from.min(to), from.max(to)].map(|rank| team.members()[rank].clone());
    let pair = Team::new(&format!("{}: {sender} to {receiver}", team.name()), members.into(), caller.runtime().own());
    let lane = Lane(digest(&(lane_team.lane, sender, receiver)));
    Ok(pair.map(|pair| (LaneTeam { lane, team: Arc::new(pair) }, usize::from(from > to))))
}

/// Runs `operation` among `lane_team`, whose ranks were `bound` when the call was made.
pub(super) fn perform(
    caller: &Caller,
    lane_team: &LaneTeam,
    bound: Arc<Team>,
    operation: &Operation,
    inputs: &[Nested<Tensor<'_>>],
    mut outputs: Option<&mut [TensorMut<'_>]>,
) -> Reply<Results> {
    let receives = matches!(operation, Operation::Route(Route::Send(from)) if *from != bound.rank());
    let (verb, mut exchanged_shapes) = (if receives { "recv" } else { operation.verb() }, false);
    if !caller.is_usable_in_batches() && !matches!(operation, Operation::Barrier) {
        caller.groups().count_program_call();
    }
    let outcome = call::run(caller, lane_team, bound, verb, |call, binding| {
        call.take_only_plain(caller.takes_only_plain());
        let operation = rebind(caller, operation, inputs, binding, call)?;
        let (key, groups) = (key_on_gpu(caller, &operation), caller.groups());
        if key.as_ref().is_some_and(|key| groups.call_plan().is_changing(key)) {
            call.forgo_early_launch();
        }
        let outcome = run_bound(call, binding, &operation, inputs, outputs.as_deref_mut());
        key.into_iter().for_each(|key| groups.call_plan().note_gather(key, call));
        exchanged_shapes |= call.exchanged_shapes();
        outcome
    })?;
    let deliver = |(results, pending): (Results, Pending)| {
        for (number, result) in pending {
            let out = &mut outputs.as_deref_mut().unwrap_or_default()[number];
            out.copy_from(&result)?;
            out.set_finished();
        }
        count_shapes(caller, operation, exchanged_shapes);
        Ok(results)
    };
    outcome.map(|outcome| outcome.try_map(deliver)).transpose()
}

/// The gathers that Reknit makes for a step's gradients do not count: the program can do nothing about them.
fn count_shapes(caller: &Caller, operation: &Operation, exchanged: bool) {
    if caller.is_usable_in_batches() {
        return;
    }
    exchanged.then(|| caller.groups().count_shape_exchange());
    if let Operation::AllGather(Gathering { name: Some(_), .. }) = operation {
        caller.runtime().metrics().iter().for_each(|metrics| metrics.count_lookup(!exchanged));
    }
}

/// What the shape table knows the tensor of a named gather by, on a worker that has a GPU.
fn key_on_gpu(caller: &Caller, operation: &Operation) -> Option<ShapeKey> {
    let Operation::AllGather(Gathering { name: Some(name), .. }) = operation else { return None };
    caller.runtime().gpu().map(|_| ShapeKey { group: caller.selection().name().into(), name: name.clone() })
}

/// `operation` in the ranks of this try, with what the shape table has for them.
fn rebind(
    caller: &Caller,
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
            let key = ShapeKey { group: caller.selection().name().into(), name: name.clone() };
            *shapes = Shapes::Pushed(caller.runtime().with(|core| {
                core.declare(&key, x.descriptor());
                core.pushed_shapes(&key, call.team().members())
            }));
        }
        _ => {}
    }
    Ok(operation)
}

/// [`Group::launch_ahead`](super::Group::launch_ahead).
pub(super) fn launch_ahead(
    caller: &Caller,
    operation: &Operation,
    inputs: &[Nested<Tensor<'_>>],
    out: &TensorMut<'_>,
) -> Option<EarlyLaunch> {
    let (runtime, lane_team) = (caller.runtime(), caller.team_to_call(operation.verb()).ok()??);
    let scope = runtime.with(|core| Some(core.scope()).filter(|_| core.in_step() && !core.is_doomed()))?;
    if lane_held().is_some() || caller.bound_team(&lane_team).digest() != lane_team.team.digest() {
        return None;
    }
    // Its number is given out when its turn comes.
    let id = CallId { scope, lane: lane_team.lane, sequence: u64::MAX };
    let mut call = Call::new(runtime.mesh(), &lane_team.team, Tag { call: id, ..Tag::default() }, &|_| Ok(()));
    call.use_gpu(caller.on_gpu(id, &lane_team.team)?);
    call.follow(caller.planned(None), None);
    call.launch_ahead(operation, inputs, out).inspect(|_| caller.groups().call_plan().note_early_launch())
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
    if !operation.has_result_on(rank) || binding.is_in_step() && !binding.has_lost_any() {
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
