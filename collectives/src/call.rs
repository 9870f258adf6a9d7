//! One collective: who is in it, what names its frames, and when to give up on it.

use std::cell::Cell;
use std::sync::Arc;
use std::time::{Duration, Instant};

use reknit_protocol::{CallId, Descriptor, Incarnation, Member, Retry};
use xxhash_rust::xxh3::Xxh3Default;

use crate::cpu::{Cpu, Wire};
use crate::gpu::{Claims, Ticket};
use crate::{
    Backend, Block, DeviceBuffer, Doom, EarlyLaunch, Error, Event, Mesh, OnGpu, Planned, Result, Storage, Tensor,
};

/// The members of a call in rank order, and which of them this worker is.
#[derive(Clone, Debug)]
pub struct Team {
    name: String,
    members: Vec<Member>,
    rank: usize,
    digest: u64,
}

impl Team {
    /// `None` if `own` is not among `members`. The name is for messages.
    pub fn new(name: &str, members: Vec<Member>, own: Incarnation) -> Option<Team> {
        let rank = members.iter().position(|member| member.incarnation() == own)?;
        let mut digest = Xxh3Default::new();
        digest.update(name.as_bytes());
        for seat in members.iter().map(Member::seat) {
            digest.update(&seat.since.0.to_le_bytes());
            digest.update(&seat.incarnation.0.to_le_bytes());
        }
        Some(Team { name: name.into(), members, rank, digest: digest.digest() })
    }

    pub fn name(&self) -> &str {
        &self.name
    }

    pub fn members(&self) -> &[Member] {
        &self.members
    }

    pub fn rank(&self) -> usize {
        self.rank
    }

    pub fn size(&self) -> usize {
        self.members.len()
    }

    /// A hash of the name and the members' seats.
    pub fn digest(&self) -> u64 {
        self.digest
    }
}

/// One try at a call. All of its frames carry this.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Tag {
    pub call: CallId,
    pub retry: Retry,
}

impl Tag {
    /// Whether the try `self` is over, given that this worker has come to `current`.
    pub(crate) fn is_before(&self, current: &Tag) -> bool {
        let (own, now) = (self.call, current.call);
        let same_lane = own.scope == now.scope && own.lane == now.lane;
        own.scope < now.scope || same_lane && (own.sequence, self.retry) < (now.sequence, current.retry)
    }
}

/// Decides when a call is given up.
pub trait Watch {
    /// An error ends the call. It is asked after every [`Mesh::wake`], and ten times a second while the call is
    /// stuck; `stuck` is the time since any byte moved.
    fn check(&self, stuck: Duration) -> Result<()>;
}

impl<F: Fn(Duration) -> Result<()>> Watch for F {
    fn check(&self, stuck: Duration) -> Result<()> {
        self(stuck)
    }
}

/// One member's side of a call. Operations on it run in order, and every member must make the same ones.
pub struct Call<'a> {
    pub(crate) wire: Wire<'a>,
    gpu: Option<OnGpu<'a>>,
    pub(crate) device: OnDevice,
    pub(crate) plan: Planned,
    /// How many rounds of headers there have been, and how many had been when the first data left or was launched.
    pub(crate) rounds: u64,
    pub(crate) rounds_before_data: Option<u64>,
    pub(crate) exchanged_shapes: bool,
    pub(crate) only_plain: bool,
    /// For each rank in the last mismatch, a number that those which did the same share.
    pub(crate) kinds: Cell<Vec<usize>>,
}

/// What a call has put on a GPU.
#[derive(Default)]
pub(crate) struct OnDevice {
    pub tickets: Vec<Arc<Ticket>>,
    /// Set while the next launch is to be an early one, with that launch's [`Planned::early`].
    pub launching_early: Option<Doom>,
    /// This member's early launch until it is verified, and what the headers have said of everyone's.
    pub early: Option<EarlyLaunch>,
    pub claims: Claims,
    /// Why the call has broken off its own work.
    trouble: Option<Error>,
}

/// Work that one call has launched, and that another is to wait for.
pub struct Launched(Vec<Arc<Ticket>>);

impl<'a> Call<'a> {
    /// A call that can take only tensors on the host.
    pub fn new(mesh: &'a Mesh, team: &'a Team, tag: Tag, watch: &'a dyn Watch) -> Call<'a> {
        let wire = Wire::new(mesh, team, tag, watch);
        Call {
            wire,
            gpu: None,
            device: OnDevice::default(),
            plan: Planned::default(),
            rounds: 0,
            rounds_before_data: None,
            exchanged_shapes: false,
            only_plain: false,
            kinds: Cell::default(),
        }
    }

    /// Lets the call take tensors on a GPU too.
    pub fn use_gpu(&mut self, on: OnGpu<'a>) {
        self.gpu = Some(on);
    }

    pub(crate) fn has_gpu(&self) -> bool {
        self.gpu.is_some()
    }

    pub(crate) fn on_gpu(&self) -> Result<&OnGpu<'a>> {
        self.gpu.as_ref().ok_or_else(|| Error::Invalid("a tensor is on a GPU that this worker was not given".into()))
    }

    pub(crate) fn backend(&self, on_gpu: bool) -> Result<&'a dyn Backend> {
        Ok(if on_gpu { self.on_gpu()?.gpu } else { &Cpu })
    }

    /// Memory for a result of this call.
    pub fn allocate(&self, len: usize, on_gpu: bool) -> Result<Block> {
        match on_gpu {
            true => self.on_gpu().and_then(|on| on.gpu.result(len, on.stream)).map(Block::Device),
            false => Storage::zeroed(len).map(Block::Host),
        }
    }

    /// A tensor on the GPU that the caller will keep, so its memory belongs to the caller's stream.
    #[doc(hidden)]
    pub fn allocate_to_keep(&self, descriptor: &Descriptor) -> Result<Tensor<'static>> {
        let (on, len) = (self.on_gpu()?, descriptor.checked_bytes().map_err(Error::Invalid)?);
        Tensor::on_gpu(on.gpu.allocate(len, on.stream)?, descriptor.clone())
    }

    /// While the call waits for the GPU: breaks off its work if its watch says so, or if a member's link has closed.
    pub(crate) fn look_around(&mut self, stuck: Duration) {
        let (rank, size) = (self.team().rank(), self.team().size());
        let links = (0..size).filter(|&peer| peer != rank).try_for_each(|peer| self.wire.has_frame(peer).map(drop));
        if let (Err(trouble), Some(on)) = (links.and(self.wire.check(stuck)), &self.gpu) {
            self.device.trouble.get_or_insert(trouble);
            on.gpu.break_off(&self.device.tickets);
        }
    }

    /// Waits for what the call has put on a GPU, and fails if that was broken off. It passes on `outcome`.
    pub fn complete<T>(&mut self, outcome: Result<T>) -> Result<T> {
        let Some(gpu) = self.gpu.as_ref().map(|on| on.gpu).filter(|_| self.has_launched()) else { return outcome };
        let waited = gpu.wait_for(&self.device.tickets.clone(), |stuck| self.look_around(stuck));
        // A kernel that is broken off passes garbage on, so a result is good only if every member's kernel has ended well.
        let outcome = outcome.and_then(|value| waited.and_then(|()| self.barrier()).map(|()| value));
        outcome.map_err(|error| self.explain(error))
    }

    /// The cause in place of `error`, if that only says that the call has broken off its own work.
    #[doc(hidden)]
    pub fn explain(&mut self, error: Error) -> Error {
        self.device.trouble.take_if(|_| error == Error::Interrupted).unwrap_or(error)
    }

    /// What the call has launched, for another call to [`adopt`](Self::adopt).
    #[doc(hidden)]
    pub fn launched(&self) -> Launched {
        Launched(self.device.tickets.clone())
    }

    /// Makes [`complete`](Self::complete) wait for another call's work.
    #[doc(hidden)]
    pub fn adopt(&mut self, Launched(tickets): Launched) {
        self.device.tickets.extend(tickets);
    }

    /// The end of the work that the call has put on a GPU.
    #[doc(hidden)]
    pub fn done(&self) -> Option<Arc<Event>> {
        self.device.tickets.last()?.done()
    }

    /// Sends each buffer on a GPU to its ranks, and fills each from its rank. Between two ranks, the buffers must have
    /// the same sizes and the same order on both ends.
    #[doc(hidden)]
    pub fn pass_buffers(
        &mut self,
        sends: &[(DeviceBuffer, &[usize])],
        receives: &[(DeviceBuffer, usize)],
    ) -> Result<()> {
        self.on_gpu()?.gpu.pass(self, sends, receives)
    }

    pub(crate) fn note_data_leaving(&mut self) {
        self.rounds_before_data.get_or_insert(self.rounds);
    }

    /// How many rounds on the host this member made before its first data left, or was launched.
    #[doc(hidden)]
    pub fn rounds_before_data(&self) -> u64 {
        self.rounds_before_data.unwrap_or(0)
    }

    /// When the last member had come to the call, if all have.
    pub fn met(&self) -> Option<Instant> {
        self.wire.met
    }

    /// The bytes that this member has sent, or has given NCCL.
    pub fn bytes_sent(&self) -> usize {
        self.wire.sent
    }

    /// Whether the call has put work on a GPU.
    pub fn has_launched(&self) -> bool {
        !self.device.tickets.is_empty()
    }

    pub fn team(&self) -> &'a Team {
        self.wire.team
    }

    /// Says whether this member can take nothing but plain tensors. If so, a structure is a mismatch on every member.
    pub fn take_only_plain(&mut self, only_plain: bool) {
        self.only_plain = only_plain;
    }

    /// Takes a number for each rank in the last mismatch. Those that did the same have the same.
    pub fn mismatched_kinds(&self) -> Vec<usize> {
        self.kinds.take()
    }

    /// Whether any member had to send its shapes in the latest all-gather.
    pub fn exchanged_shapes(&self) -> bool {
        self.exchanged_shapes
    }

    /// Whether the other member of a team of two has begun this call. It does not wait.
    pub fn peer_has_called(&mut self) -> Result<bool> {
        self.wire.has_frame(1 - self.team().rank())
    }
}
