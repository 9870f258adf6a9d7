//! A group as programs call it. `docs/collectives.md` gives the rules of its collectives.

use std::slice::from_mut;
use std::sync::Arc;

use reknit_collectives::{
    Call, Codec, EarlyLaunch, Gathering, Gpu, Nested, Op, Operation, Reduced, Route, Shapes, Stream, Team, Tensor,
    TensorMut, Transport,
};
use reknit_protocol::{Descriptor, MAX_DECLARATIONS, ShapeKey, check_name};

use super::background::{self, Calls, Handle, Queued};
use super::call;
use super::caller::Caller;
use super::groups::Groups;
use super::lane::{LaneKind, Peer};
use super::members::Members;
use super::outcome::{Outcome, Reply};
use super::perform::{self, Results};
use crate::core::LaneTeam;
use crate::error::{Error, Result};
use crate::host::Host;
use crate::runtime::Runtime;

fn nested<'a>(tensors: &[Tensor<'a>]) -> Vec<Nested<Tensor<'a>>> {
    tensors.iter().map(Into::into).collect()
}

fn finish<T, U>(reply: Reply<T>, convert: impl FnOnce(T) -> reknit_collectives::Result<U>) -> Reply<U> {
    Ok(reply?.map(|outcome| outcome.try_map(convert)).transpose()?)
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

/// Workers that run collectives together.
///
/// Its members hold from one step or retry to the next. On a non-member, every collective returns `None` at once.
/// Inside a step, a collective's result is provisional until the commit, and a lost member makes it fail with
/// [`StepAborted`](Error::StepAborted). Outside a step, it is tried again among the survivors.
#[derive(Clone)]
pub struct Group(Caller);

/// Who is in it, and how it is called.
impl Group {
    pub(crate) fn new(groups: Arc<Groups>, name: &str, members: Members) -> Group {
        Group(Caller::new(groups, name, members))
    }

    pub fn name(&self) -> &str {
        self.0.selection().name()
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
            None => {
                self.runtime().with(|core| core.base().map(|view| self.0.selection().select(view))).unwrap_or_default()
            }
        };
        members.iter().map(|member| member.name().to_owned()).collect()
    }

    /// Those that it will have once this worker, which prepares to join, has been admitted.
    #[doc(hidden)]
    pub fn expected_members(&self) -> Vec<String> {
        let members = self.0.selection().select(&self.0.groups().expected_view());
        members.iter().map(|member| member.name().to_owned()).collect()
    }

    /// How this worker's link to the member `rank` carries data, once a collective has opened it.
    pub fn transport_to(&self, rank: usize) -> Option<Transport> {
        let team = self.team()?;
        self.runtime().mesh().transport_to(&team.members()[team.rank()], team.members().get(rank)?)
    }

    /// A copy whose calls on a GPU come after the work that is on `stream` when they are made, and before later work.
    /// Without this, that is the default stream.
    pub fn on_stream(&self, stream: Stream) -> Group {
        Group(self.0.on_stream(stream))
    }

    /// Runs `work` in the background, where it makes this group's calls through its argument.
    ///
    /// A group's calls keep the order in which they were made or started. Different groups run independently. Ranks
    /// in `work` are those of the group as it is now, whoever is lost before its turn comes. If `work` panics, this
    /// worker leaves the job, and [`Handle::wait`] resumes the panic.
    ///
    /// ```
    /// # use reknit_worker::{Job, Op, Tensor};
    /// # let job = Job::join()?;
    /// let x = Tensor::from(vec![1.0_f32, 2.0]);
    /// let handle = job.world().start(move |world| world.all_reduce(&x, Op::Sum));
    /// assert_eq!(handle.wait()?.unwrap().as_slice::<f32>()?, [1.0, 2.0]);
    /// # Ok::<(), reknit_worker::Error>(())
    /// ```
    pub fn start<T: Send + 'static>(&self, work: impl FnOnce(&Group) -> Result<T> + Send + 'static) -> Handle<T> {
        self.start_with(Calls::Any, work)
    }

    fn start_with<T: Send + 'static>(
        &self,
        calls: Calls,
        work: impl FnOnce(&Group) -> Result<T> + Send + 'static,
    ) -> Handle<T> {
        let (pinned, lane_team) = (self.0.pinned(), self.0.team_to_call("start"));
        background::start(&pinned, LaneKind::Collectives, calls, lane_team, |caller| work(&Group(caller)))
    }

    fn plain(&self) -> Group {
        Group(self.0.only_plain())
    }
}

/// For the rest of the crate.
impl Group {
    pub(crate) fn runtime(&self) -> &Arc<Runtime> {
        self.0.runtime()
    }

    /// Runs work of Reknit's own whose calls would otherwise count as the program's.
    pub(crate) fn uncounted<T>(&self, work: impl FnOnce() -> T) -> T {
        self.0.groups().uncounted(work)
    }

    pub(crate) fn team(&self) -> Option<Arc<Team>> {
        self.0.team()
    }

    /// Runs `op` as this group's next collective. It is run again for each retry.
    pub(crate) fn run<T>(
        &self,
        verb: &'static str,
        mut op: impl FnMut(&mut Call<'_>) -> reknit_collectives::Result<T>,
    ) -> Reply<T> {
        let Some(lane_team) = self.0.team_to_call(verb)? else { return Ok(None) };
        call::run(&self.0, &lane_team, self.0.bound_team(&lane_team), verb, |call, _| op(call))
    }

    /// Takes a place in the order of this group's calls, for an actor that makes its calls with
    /// [`in_turn`](Self::in_turn). Only a member inside a step may ask.
    pub(crate) fn queue<T>(&self) -> Result<(Queued<T>, Handle<T>)> {
        let lane_team = self.0.team_to_call("start")?.ok_or(Error::StepAborted)?;
        Ok(Queued::new(&self.0.pinned(), lane_team.lane, Calls::OwnLane(None)))
    }

    /// Runs `work` when the turn of `place` has come, and gives its outcome to that place's handle.
    pub(crate) fn in_turn<T>(place: Queued<T>, work: impl FnOnce(&Group) -> Result<T>) {
        place.run(|caller| work(&Group(caller)));
    }

    /// A copy for queued work whose calls on a GPU also wait for what that work itself puts on the stream.
    pub(crate) fn following_stream(&self) -> Group {
        Group(self.0.ready_at(None))
    }

    /// Waits until everyone with whom this worker has launched work in this attempt has seen its own end well. A kernel
    /// that is broken off passes garbage on, and its worker may die before it has voted.
    pub(crate) fn confirm_launches(&self) -> Result<()> {
        let confirm = |lane_team: LaneTeam| {
            call::run(&self.0, &lane_team, lane_team.team.clone(), "commit", |call, _| call.barrier())
        };
        self.0.groups().take_launches().try_for_each(|lane_team| confirm(lane_team).map(drop))
    }
}

/// For language bindings.
#[doc(hidden)]
impl Group {
    pub fn gpu(&self) -> Option<&Gpu> {
        self.runtime().gpu()
    }

    /// The members as `NAME@VIEW`, which tells a worker from an earlier one of the same name.
    pub fn seats(&self) -> Vec<String> {
        let members = self.team().map(|team| team.members().to_vec()).unwrap_or_default();
        members.iter().map(|member| format!("{}@{}", member.name(), member.since)).collect()
    }

    /// A copy for gradients, whose sums the plan covers. It may be called inside the micro-batch loop, by code that
    /// makes the same calls on every member.
    pub fn usable_in_batches(&self) -> Group {
        Group(self.0.usable_in_batches())
    }

    /// A copy whose ranks keep the meaning that they have now, or `None` on a non-member. It fails if a call made now
    /// would.
    pub fn bind(&self, verb: &str) -> Result<Option<Group>> {
        Ok(self.0.bind(verb)?.map(Group))
    }

    /// Has the newcomers answer for a mismatch, if only they differ. Members with equal `kinds` did the same. They get
    /// an error and leave the job. The others get true, and go on as after the loss of a member.
    pub fn blames_newcomers<K: PartialEq>(&self, kinds: &[K], mismatch: &str) -> Result<bool> {
        self.team().map_or(Ok(false), |team| call::blames_newcomers(self.runtime(), &team, kinds, mismatch))
    }

    /// Runs any operation. This is what language bindings call; every other verb is a case of it.
    pub fn perform(
        &self,
        operation: &Operation,
        inputs: &[Nested<Tensor<'_>>],
        outputs: Option<&mut [TensorMut<'_>]>,
    ) -> Reply<Results> {
        let Some(lane_team) = self.0.team_to_call(operation.verb())? else { return Ok(None) };
        perform::perform(&self.0, &lane_team, self.0.bound_team(&lane_team), operation, inputs, outputs)
    }

    /// Sends the one input to `peer`, or receives from it.
    pub fn pass(
        &self,
        peer: Peer,
        inputs: &[Nested<Tensor<'_>>],
        outputs: Option<&mut [TensorMut<'_>]>,
    ) -> Reply<Results> {
        let Some((lane_team, from)) = perform::pair(&self.0, peer)? else { return Ok(None) };
        perform::perform(
            &self.0,
            &lane_team,
            lane_team.team.clone(),
            &Operation::Route(Route::Send(from)),
            inputs,
            outputs,
        )
    }

    /// Takes this member's part in a call that its arguments rule out, so that every member gets an error.
    pub fn refuse<T>(&self, verb: &str, problem: &str) -> Reply<T> {
        self.run("a call", |call| Err(call.refuse(verb, problem)))
    }

    /// [`start`](Self::start) for `work` that sends to or receives from `peer`, and makes no other call.
    pub fn start_pass<T: Send + 'static>(
        &self,
        peer: Peer,
        work: impl FnOnce(&Group) -> Result<T> + Send + 'static,
    ) -> Handle<T> {
        let pinned = self.0.pinned();
        let lane_team = perform::pair(&pinned, peer).map(|pair| Some(pair?.0));
        background::start(&pinned, LaneKind::Pair(peer), Calls::OwnLane(None), lane_team, |caller| work(&Group(caller)))
    }

    /// Launches the work of a call on this thread, if the plan covers it. The call itself must then be given to
    /// [`start_launched`](Self::start_launched), with the same arguments.
    pub fn launch_ahead(
        &self,
        operation: &Operation,
        inputs: &[Nested<Tensor<'_>>],
        out: &TensorMut<'_>,
    ) -> Option<EarlyLaunch> {
        perform::launch_ahead(&self.0, operation, inputs, out)
    }

    /// [`start`](Self::start) for `work` that makes one collective call on this group. `early` is what
    /// [`launch_ahead`](Self::launch_ahead) gave for that call.
    pub fn start_launched<T: Send + 'static>(
        &self,
        early: Option<EarlyLaunch>,
        work: impl FnOnce(&Group) -> Result<T> + Send + 'static,
    ) -> Handle<T> {
        self.start_with(Calls::OwnLane(early), work)
    }
}

/// Reductions, and the barrier.
impl Group {
    /// Returns once every member has called it.
    pub fn barrier(&self) -> Reply<()> {
        written(self.perform(&Operation::Barrier, &[], None))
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
        let reply = self.run("all_reduce", |call| call.all_reduce_encoded(&x.encode(), &|| x.to_dense(), op));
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
        let group = Group(self.0.pinned());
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
        if !self.0.selection().selects_self() || self.runtime().with(|core| core.declare(&key, descriptor)) {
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
