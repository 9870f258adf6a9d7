//! One collective: who is in it, what names its frames, and when to give up on it.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::time::{Duration, Instant};

use reknit_protocol::{CallId, Incarnation, Member, Retry};
use xxhash_rust::xxh3::Xxh3Default;

use crate::cpu::{Cpu, Wire};
use crate::{Backend, Block, Error, Mesh, OnGpu, Result, Storage};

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
    /// How many launches the GPU had made before this call, and whether this call has made any.
    earlier_launches: u64,
    pub(crate) has_launched: bool,
    /// How many it had made with this call's last. A later one may be held up by a member that still waits in this
    /// call, and that has to hear how this call ended first.
    pub(crate) last_launch: u64,
    /// What the call has found while it waited for the GPU, and the flag that has its work broken off for that.
    trouble: Option<Error>,
    given_up: Option<Arc<AtomicBool>>,
    pub(crate) exchanged_shapes: bool,
    pub(crate) only_plain: bool,
}

impl<'a> Call<'a> {
    /// A call that can take only tensors on the host.
    pub fn new(mesh: &'a Mesh, team: &'a Team, tag: Tag, watch: &'a dyn Watch) -> Call<'a> {
        let wire = Wire::new(mesh, team, tag, watch);
        Call {
            wire,
            gpu: None,
            earlier_launches: 0,
            has_launched: false,
            last_launch: 0,
            trouble: None,
            given_up: None,
            exchanged_shapes: false,
            only_plain: false,
        }
    }

    /// Lets the call take tensors on a GPU too.
    pub fn use_gpu(&mut self, on: OnGpu<'a>) {
        let (flag, doom) = (Arc::new(AtomicBool::new(false)), on.doom.clone());
        (self.given_up, self.earlier_launches) = (Some(flag.clone()), on.gpu.launches());
        self.gpu = Some(OnGpu { doom: Arc::new(move |age| flag.load(Relaxed) || doom(age)), ..on });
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

    /// While the call waits for the GPU: gives up if its watch says so, or if a member's link has closed.
    pub(crate) fn look_around(&mut self, stuck: Duration) {
        let (rank, size) = (self.team().rank(), self.team().size());
        let links = (0..size).filter(|&peer| peer != rank).try_for_each(|peer| self.wire.has_frame(peer).map(drop));
        if let (Err(trouble), Some(flag)) = (links.and(self.wire.check(stuck)), &self.given_up) {
            self.trouble.get_or_insert(trouble);
            flag.store(true, Relaxed);
        }
    }

    /// Waits for what the call has put on a GPU, and fails if that was broken off. It passes on `outcome`.
    pub fn complete<T>(&mut self, outcome: Result<T>) -> Result<T> {
        let Some(gpu) = self.gpu.as_ref().map(|on| on.gpu) else { return outcome };
        let (since, last) = (self.earlier_launches, self.last_launch);
        let waited =
            if self.has_launched { gpu.wait_until(since, last, |stuck| self.look_around(stuck)) } else { Ok(()) };
        // A kernel that is broken off passes garbage on, so a result is good only if every member's kernel has ended well.
        let confirmed = |value| if self.has_launched { self.barrier().map(|()| value) } else { Ok(value) };
        match outcome.and_then(|value| waited.map(|()| value)).and_then(confirmed) {
            Err(Error::Interrupted) => Err(self.trouble.take().unwrap_or(Error::Interrupted)),
            outcome => outcome,
        }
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
        self.has_launched
    }

    pub fn team(&self) -> &'a Team {
        self.wire.team
    }

    /// Says whether this member can take nothing but plain tensors. If so, a structure is a mismatch on every member.
    pub fn take_only_plain(&mut self, only_plain: bool) {
        self.only_plain = only_plain;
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
