//! The collectives. `docs/collectives.md` gives their rules.

use std::slice::from_mut;

use reknit_collectives::{Codec, Gathering, Nested, Op, Operation, Reduced, Route, Shapes, Tensor, TensorMut};
use reknit_protocol::{Descriptor, MAX_DECLARATIONS, ShapeKey, check_name};

use super::perform::{Peer, Results};
use super::{Group, Handle, Outcome, Reply};
use crate::{Error, Result};

fn nested<'a>(tensors: &[Tensor<'a>]) -> Vec<Nested<Tensor<'a>>> {
    tensors.iter().map(Into::into).collect()
}

fn finish<T, U>(reply: Reply<T>, convert: impl FnOnce(T) -> reknit_collectives::Result<U>) -> Reply<U> {
    reply?.map(|Outcome { value, team }| Ok(Outcome { value: convert(value)?, team })).transpose()
}

fn each(reply: Reply<Results>) -> Reply<Vec<Tensor<'static>>> {
    finish(reply, |results| results.into_iter().map(Nested::into_tensor).collect())
}

fn one(reply: Reply<Results>) -> Reply<Nested<Tensor<'static>>> {
    finish(reply, |mut results| Ok(results.remove(0)))
}

fn one_tensor(reply: Reply<Results>) -> Reply<Tensor<'static>> {
    finish(one(reply), Nested::into_tensor)
}

fn written(reply: Reply<Results>) -> Reply<()> {
    finish(reply, |_| Ok(()))
}

/// Reductions, and the barrier.
impl Group {
    /// Returns once every member has called it.
    pub fn barrier(&self) -> Reply<()> {
        written(self.perform(&Operation::Barrier, &[], None))
    }

    /// [`Job::once`](crate::Job::once), among this group's members.
    pub(crate) fn once<T, E: From<Error>>(&self, action: impl FnOnce() -> Result<T, E>) -> Result<Option<T>, E> {
        let (mut action, mut outcome, mut failed) = (Some(action), None, Vec::new());
        while self.bind("once")?.is_some() {
            let Some(runner) = self.members().into_iter().find(|member| !failed.contains(member)) else { break };
            let _waiting = self.attend_once(&runner);
            if runner == self.station().config.name {
                outcome = action.take().map(|action| action());
            }
            let succeeded = Tensor::from(vec![u8::from(matches!(outcome, Some(Ok(_))))]);
            let Some(reports) = self.all_gather_named("once", &succeeded)? else { break };
            if reports.iter().any(|report| report.as_bytes() == Some(&[1])) {
                break;
            }
            failed.push(runner);
        }
        outcome.transpose()
    }

    /// The members wait for `runner` without a deadline, until the guard is dropped.
    #[doc(hidden)]
    pub fn attend_once(&self, runner: &str) -> crate::Attending {
        self.shared.station.attend((runner == self.station().config.name).then_some("runs once()"))
    }

    /// Every member's `x`, reduced element by element.
    pub fn all_reduce(&self, x: &Tensor<'_>, op: Op) -> Reply<Tensor<'static>> {
        one_tensor(self.perform(&Operation::AllReduce(op), &[x.into()], None))
    }

    /// [`all_reduce`](Self::all_reduce) into `out`.
    pub fn all_reduce_into(&self, x: &Tensor<'_>, op: Op, out: &mut TensorMut<'_>) -> Reply<()> {
        written(self.perform(&Operation::AllReduce(op), &[x.into()], Some(from_mut(out))))
    }

    /// [`all_reduce`](Self::all_reduce) into `x` itself. If a step is aborted meanwhile, `x` may be half written.
    pub fn all_reduce_in_place(&self, x: &mut TensorMut<'_>, op: Op) -> Reply<()> {
        written(self.perform(&Operation::AllReduce(op), &[], Some(from_mut(x))))
    }

    /// [`all_reduce`](Self::all_reduce) of a sparse or blocked tensor; see [`Codec`].
    pub fn all_reduce_encoded<C: Codec>(&self, x: &C, op: Op) -> Reply<Reduced<C>> {
        let reply = self.run("all_reduce", |call, _| call.all_reduce_encoded(&x.encode(), &|| x.to_dense(), op));
        finish(reply, |result| match result {
            Nested::Encoded(encoded) => C::decode(encoded).map(Reduced::Same),
            dense => dense.into_tensor().map(Reduced::Dense),
        })
    }

    /// Every member's `x`, reduced on rank `root`. The other members get `None`.
    pub fn reduce(&self, x: &Tensor<'_>, op: Op, root: usize) -> Reply<Option<Tensor<'static>>> {
        finish(each(self.perform(&Operation::Reduce(op, root), &[x.into()], None)), |mut results| Ok(results.pop()))
    }

    /// Every member's `chunks[r]`, reduced on rank `r`. The chunks of one member may differ in shape.
    pub fn reduce_scatter(&self, chunks: &[Tensor<'_>], op: Op) -> Reply<Tensor<'static>> {
        one_tensor(self.perform(&Operation::ReduceScatter(op), &nested(chunks), None))
    }

    /// [`reduce_scatter`](Self::reduce_scatter) of the chunks that [`Tensor::split`] makes of `x`.
    pub fn reduce_scatter_flat(&self, x: &Tensor<'_>, op: Op) -> Reply<Tensor<'static>> {
        let group = self.pinned();
        match x.split(group.size()) {
            Ok(chunks) => group.reduce_scatter(&chunks, op),
            Err(problem) => group.refuse("reduce_scatter", &problem.to_string()),
        }
    }

    /// [`reduce_scatter`](Self::reduce_scatter) into `out`.
    pub fn reduce_scatter_into(&self, chunks: &[Tensor<'_>], op: Op, out: &mut TensorMut<'_>) -> Reply<()> {
        written(self.perform(&Operation::ReduceScatter(op), &nested(chunks), Some(from_mut(out))))
    }

    /// [`reduce_scatter`](Self::reduce_scatter) into `chunks[slot]`, which is one of the inputs.
    pub fn reduce_scatter_in_place(&self, chunks: &mut [TensorMut<'_>], op: Op, slot: usize) -> Reply<()> {
        let Some((before, [out, after @ ..])) = chunks.split_at_mut_checked(slot) else {
            return self.refuse("reduce_scatter", &format!("it has no chunk {slot} to write to"));
        };
        let own = [out.as_tensor().into_owned()?];
        let inputs = before.iter().map(TensorMut::as_tensor).chain(own).chain(after.iter().map(TensorMut::as_tensor));
        self.reduce_scatter_into(&inputs.collect::<Vec<_>>(), op, out)
    }
}

/// All-gathers. The members' tensors may differ in every dimension, and in how many they have.
impl Group {
    /// Every member's `x`, in rank order. The shapes are discovered.
    pub fn all_gather(&self, x: &Tensor<'_>) -> Reply<Vec<Tensor<'static>>> {
        each(self.plain().all_gather_nested(&x.into()))
    }

    /// [`all_gather`](Self::all_gather) with the shapes that the coordinator has pushed for `name`. A tensor that is
    /// not what was declared is declared now, and its shape travels with it.
    pub fn all_gather_named(&self, name: &str, x: &Tensor<'_>) -> Reply<Vec<Tensor<'static>>> {
        let gathering = Gathering { name: Some(name.into()), ..Gathering::default() };
        each(self.plain().perform(&Operation::AllGather(gathering), &[x.into()], None))
    }

    /// [`all_gather`](Self::all_gather) with every rank's shape given. If one is wrong, every member gets an error.
    pub fn all_gather_given(&self, x: &Tensor<'_>, shapes: &[Vec<usize>]) -> Reply<Vec<Tensor<'static>>> {
        let gathering = Gathering { shapes: Shapes::Given(shapes.into()), ..Gathering::default() };
        each(self.plain().perform(&Operation::AllGather(gathering), &[x.into()], None))
    }

    /// [`all_gather`](Self::all_gather) into one output for each rank. A lost worker's output is left as it is.
    pub fn all_gather_into(&self, x: &Tensor<'_>, outputs: &mut [TensorMut<'_>]) -> Reply<()> {
        written(self.perform(&Operation::AllGather(Gathering::default()), &[x.into()], Some(outputs)))
    }

    /// Every member's structure, in rank order and in one call. Keys and lengths may differ between members.
    pub fn all_gather_nested(&self, x: &Nested<Tensor<'_>>) -> Reply<Vec<Nested<Tensor<'static>>>> {
        self.perform(&Operation::AllGather(Gathering::default()), std::slice::from_ref(x), None)
    }

    /// One structure, in which each tensor is the members' joined along `dim`; a negative one counts from the last. A
    /// key or a list position that a member lacks adds nothing.
    pub fn all_gather_concat(&self, x: &Nested<Tensor<'_>>, dim: isize) -> Reply<Nested<Tensor<'static>>> {
        let gathering = Gathering { concat: Some(dim), ..Gathering::default() };
        one(self.perform(&Operation::AllGather(gathering), std::slice::from_ref(x), None))
    }

    /// Tells the coordinator what this worker will gather under `name`. It goes with the next vote, and comes back to all
    /// members with the next plan. A joiner may declare before it is admitted.
    pub fn declare(&self, name: &str, descriptor: &Descriptor) -> Result<()> {
        check_name("tensor's name", name).and(descriptor.checked_bytes()).map_err(Error::Invalid)?;
        let key = ShapeKey { group: self.name().into(), name: name.into() };
        if !self.shared.selects_self() || self.station().with(|core| core.declare(&key, descriptor)) {
            return Ok(());
        }
        Err(Error::Invalid(format!("cannot declare {name:?}: a worker may declare {MAX_DECLARATIONS} names")))
    }
}

/// Moves from one member, or to one.
impl Group {
    /// The `x` of rank `source`. The others may pass `None`; a tensor that they do pass must have its dtype and shape.
    pub fn broadcast<'a>(&self, x: impl Into<Option<&'a Tensor<'a>>>, source: usize) -> Reply<Tensor<'static>> {
        finish(self.plain().broadcast_nested(x.into().map(Nested::from).as_ref(), source), Nested::into_tensor)
    }

    /// The structure of rank `source`. The others pass `None`.
    pub fn broadcast_nested(&self, x: Option<&Nested<Tensor<'_>>>, source: usize) -> Reply<Nested<Tensor<'static>>> {
        one(self.perform(&Operation::Broadcast(source), x.map_or(&[], std::slice::from_ref), None))
    }

    /// Overwrites every other member's `x` with that of rank `source`.
    pub fn broadcast_in_place(&self, x: &mut TensorMut<'_>, source: usize) -> Reply<()> {
        written(self.perform(&Operation::Broadcast(source), &[], Some(from_mut(x))))
    }

    /// Every member's `x`, of any shape, on rank `root`. The other members get an empty list.
    pub fn gather(&self, x: &Tensor<'_>, root: usize) -> Reply<Vec<Tensor<'static>>> {
        each(self.plain().perform(&Operation::Route(Route::Gather(root)), &[x.into()], None))
    }

    /// On rank `r`, the `parts[r]` of rank `source`. They may have any shapes. The other members' `parts` are ignored.
    pub fn scatter(&self, parts: &[Tensor<'_>], source: usize) -> Reply<Tensor<'static>> {
        one_tensor(self.plain().perform(&Operation::Route(Route::Scatter(source)), &nested(parts), None))
    }

    /// On rank `r`, every member's `parts[r]`, in rank order. They may have any shapes.
    pub fn all_to_all(&self, parts: &[Tensor<'_>]) -> Reply<Vec<Tensor<'static>>> {
        each(self.plain().perform(&Operation::Route(Route::AllToAll), &nested(parts), None))
    }

    /// [`all_to_all`](Self::all_to_all) into one output for each rank. A lost worker's output is left as it is.
    pub fn all_to_all_into(&self, parts: &[Tensor<'_>], outputs: &mut [TensorMut<'_>]) -> Reply<()> {
        written(self.perform(&Operation::Route(Route::AllToAll), &nested(parts), Some(outputs)))
    }

    /// Returns once rank `to` has received `x`. No other member takes part.
    pub fn send(&self, x: &Tensor<'_>, to: usize) -> Reply<()> {
        written(self.pass(Peer::To(to), &[x.into()], None))
    }

    /// The next tensor that rank `from` sends to this member, whatever its shape.
    pub fn recv(&self, from: usize) -> Reply<Tensor<'static>> {
        one_tensor(self.plain().pass(Peer::From(from), &[], None))
    }

    /// [`send`](Self::send) in the background. It waits for nothing but earlier sends to the same member.
    pub fn start_send(&self, x: Tensor<'static>, to: usize) -> Handle<Option<Outcome<()>>> {
        self.start_pass(Peer::To(to), move |group| group.send(&x, to))
    }

    /// [`recv`](Self::recv) in the background. It waits for nothing but earlier receives from the same member.
    pub fn start_recv(&self, from: usize) -> Handle<Option<Outcome<Tensor<'static>>>> {
        self.start_pass(Peer::From(from), move |group| group.recv(from))
    }
}
