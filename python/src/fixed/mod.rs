//! A group with fixed members and no coordinator, for the `torch.distributed` backend.
//!
//! Nothing is tried again. A member that meets a dead link or a timeout hangs up on all the others, so that every one of
//! them fails promptly, and not only those that were talking to the dead one.

mod gpu;

use std::borrow::Cow;
use std::collections::HashMap;
use std::hash::{BuildHasher, RandomState};
use std::net::IpAddr;
use std::sync::atomic::{AtomicBool, Ordering::SeqCst};
use std::sync::{Arc, LazyLock, OnceLock};
use std::time::{Duration, Instant};

use parking_lot::Mutex;
use pyo3::prelude::*;
use reknit_collectives::{self as collectives, Call, Mesh, Operation, Route, Tag, Team};
use reknit_protocol::{CallId, Incarnation, Lane, Member, Profile, Security, Token, VERSION, ViewId, WorkerId};
use reknit_worker::{Descriptor, Error, Nested, Peer, Result, Tensor, TensorMut};

use crate::arrays::{Placer, dtype};
use crate::calls::{Own, blocking, is_interrupted, to_python, usage};
use crate::request::{self, Kind};

/// Up to this many members open all their links at the start, so that each of them sees any death for itself.
const FULL_MESH: usize = 64;

/// What a rank of this process is known by. Groups in which the same processes have the same ranks share a communicator.
fn incarnation(rank: usize) -> Incarnation {
    static RANDOM: LazyLock<RandomState> = LazyLock::new(RandomState::new);
    Incarnation(RANDOM.hash_one((std::process::id(), rank)))
}

#[pyclass(frozen, module = "reknit._native")]
pub struct FixedGroup(Own<Arc<Inner>>);

struct Inner {
    mesh: Mesh,
    rank: usize,
    own: Incarnation,
    team: OnceLock<Team>,
    timeout: Mutex<Duration>,
    /// Each lane's count of calls. It is locked while one runs.
    lanes: Mutex<HashMap<Lane, Arc<Mutex<u64>>>>,
    unconfirmed: gpu::Unconfirmed,
    broken: OnceLock<Error>,
    /// Whether the program has closed the group itself.
    destroyed: AtomicBool,
}

type Plain = (usize, u64, Vec<usize>);

/// Who is in a call, on which lane, and the sender's rank if it is a send.
struct Party {
    team: Team,
    lane: Lane,
    from: usize,
}

impl Inner {
    fn team(&self) -> Result<&Team> {
        self.broken.get().cloned().map_or(Ok(()), Err)?;
        self.team.get().ok_or_else(|| Error::Invalid("the group has not been connected".into()))
    }

    fn pair(&self, peer: Peer, tag: i64) -> Result<Party> {
        let (all, Peer::To(other) | Peer::From(other)) = (self.team()?, peer);
        if other == self.rank || other >= all.size() {
            return Err(Error::Invalid(format!("rank {} cannot send to or receive from rank {other}", self.rank)));
        }
        let (from, to) = if peer == Peer::To(other) { (self.rank, other) } else { (other, self.rank) };
        let members = [from.min(to), from.max(to)].map(|rank| all.members()[rank].clone());
        let name = format!("{}: {from} to {to}, tag {tag}", all.name());
        let team = Team::new(&name, members.into(), self.own).expect("this rank is in the pair");
        Ok(Party { lane: Lane(team.digest()), team, from: usize::from(from > to) })
    }

    /// The lane of the collectives. Groups that share a communicator have different ones.
    fn lane(&self) -> Result<Lane> {
        Ok(Lane(self.team()?.digest()))
    }

    fn counter(&self, lane: Lane) -> Arc<Mutex<u64>> {
        self.lanes.lock().entry(lane).or_default().clone()
    }

    fn watch(&self, stuck: Duration) -> collectives::Result<()> {
        let stop =
            self.broken.get().is_some() || stuck > *self.timeout.lock() || stuck.as_millis() >= 50 && is_interrupted();
        if stop { Err(collectives::Error::Interrupted) } else { Ok(()) }
    }

    fn tag(lane: Lane, sequence: u64) -> Tag {
        Tag { call: CallId { lane, sequence, ..CallId::default() }, ..Tag::default() }
    }

    /// Runs the next call of a lane. The caller makes them one at a time.
    fn call<T>(
        &self,
        team: &Team,
        lane: Lane,
        verb: &str,
        op: impl FnOnce(&mut Call<'_>) -> collectives::Result<T>,
    ) -> Result<T> {
        let counter = self.counter(lane);
        let mut count = counter.lock();
        let sequence = *count;
        *count += 1;
        op(&mut Call::new(&self.mesh, team, Self::tag(lane, sequence), &|stuck| self.watch(stuck)))
            .map_err(|error| self.fail(&format!("{verb} #{sequence} of group {:?}", team.name()), error))
    }

    fn fail(&self, place: &str, error: collectives::Error) -> Error {
        let error = match error {
            collectives::Error::Mismatch(text) => return Error::Mismatch(text),
            collectives::Error::Link { peer, cause } => Error::MemberLost(format!(
                "{place} failed, because {} has died or has lost another rank: {cause}",
                peer.name
            )),
            collectives::Error::Interrupted => Error::Unreachable(format!(
                "{place} was interrupted, or reached its timeout of {:?}",
                self.timeout.lock()
            )),
            other => other.into(),
        };
        self.team.get().filter(|_| !self.destroyed.load(SeqCst)).into_iter().for_each(gpu::stop_communicators);
        self.close(error)
    }

    fn close(&self, error: Error) -> Error {
        let first = self.broken.get_or_init(|| error).clone();
        self.mesh.hang_up();
        first
    }

    /// The next rank whose send with `tag` has nobody receiving it yet.
    fn next_sender(&self, tag: i64) -> Result<usize> {
        let others = (0..self.team()?.size()).filter(|&rank| rank != self.rank);
        let mut parties =
            others.map(|rank| Ok((rank, self.pair(Peer::From(rank), tag)?))).collect::<Result<Vec<_>>>()?;
        let (start, watch) = (Instant::now(), |stuck| self.watch(stuck));
        while !parties.is_empty() {
            watch(start.elapsed()).map_err(|error| self.fail("recv from any rank", error))?;
            for at in (0..parties.len()).rev() {
                let (rank, Party { team, lane, .. }) = &parties[at];
                let Some(sequence) = self.counter(*lane).try_lock().map(|count| *count) else { continue };
                match Call::new(&self.mesh, team, Self::tag(*lane, sequence), &watch).peer_has_called() {
                    Ok(true) => return Ok(*rank),
                    Ok(false) => {}
                    // A rank that has finished its program may be gone, while another has yet to send.
                    Err(_) => drop(parties.remove(at)),
                }
            }
            std::thread::sleep((start.elapsed() / 8).min(Duration::from_millis(2)));
        }
        Err(self.close(Error::MemberLost("recv from any rank failed, because no other rank is left".into())))
    }
}

#[pymethods]
impl FixedGroup {
    #[new]
    fn new(rank: usize, transport: &str, timeout: Duration, token: &[u8], tls: bool) -> PyResult<FixedGroup> {
        let transport = transport.parse().map_err(|error| usage(format!("REKNIT_TRANSPORT={transport:?}: {error}")))?;
        let own = incarnation(rank);
        let (mesh, timeout) = (Mesh::new(own, transport), Mutex::new(timeout));
        let security = Security { token: Token::new(token), tls, insecure: false };
        mesh.set_rules(collectives::LinkRules { security, ..Default::default() });
        let (team, lanes, unconfirmed, broken, destroyed) = Default::default();
        Ok(FixedGroup(Own::new(Arc::new(Inner {
            mesh,
            rank,
            own,
            team,
            timeout,
            lanes,
            unconfirmed,
            broken,
            destroyed,
        }))))
    }

    /// What the other members need in order to reach this one.
    fn listen(&self, ip: IpAddr) -> PyResult<Vec<u8>> {
        let inner = self.0.get()?;
        let endpoint = inner.mesh.listen(ip).map_err(|error| usage(format!("cannot listen on {ip}: {error}")))?;
        Ok(postcard::to_stdvec(&(VERSION, inner.own, endpoint)).expect("an endpoint always serialises into a vector"))
    }

    /// `members` are each rank's name, and what its `listen` gave.
    fn connect(&self, py: Python<'_>, name: &str, members: Vec<(String, Vec<u8>)>) -> PyResult<()> {
        let member = |(name, bytes): (String, Vec<u8>)| {
            let Ok((VERSION, incarnation, endpoint)) = postcard::from_bytes(&bytes) else {
                let other: u16 = postcard::from_bytes(&bytes).unwrap_or_default();
                return Err(usage(format!(
                    "{name} speaks version {other} of Reknit's protocol, and this rank version {VERSION}; install the \
                     same release on all"
                )));
            };
            let profile = Profile { id: WorkerId { name, incarnation }, labels: Default::default(), endpoint };
            Ok(Member { profile: Arc::new(profile), since: ViewId(0) })
        };
        let (inner, members) = (self.0.get()?, members.into_iter().map(member).collect::<PyResult<_>>()?);
        let team = Team::new(name, members, inner.own).ok_or_else(|| usage("the rank is too high"))?;
        let team = inner.team.get_or_init(|| team);
        let greeting = reknit_worker::Tensor::from(vec![0_u8; 64 << 10]).into();
        let greetings = vec![greeting; if team.size() <= FULL_MESH { team.size() } else { 0 }];
        let operation = if greetings.is_empty() { Operation::Barrier } else { Operation::Route(Route::AllToAll) };
        blocking(py, || {
            inner.call(team, Lane(1), "connect", |call| call.perform(&operation, &greetings, None)).map(drop)
        })
    }

    fn perform<'py>(&self, py: Python<'py>, call: &request::Call, tag: i64) -> PyResult<Vec<Bound<'py, PyAny>>> {
        let gpu = call.gpu().map(|index| blocking(py, || gpu::open(index))).transpose()?;
        let (inner, mut placer) = (self.0.get()?, Placer::new(py, gpu)?);
        let (request, stream) = (call.take(py, &mut placer)?, placer.stream);
        let (team, lane, operation) = match &request.kind {
            Kind::Collective(operation) => {
                inner.team().and_then(|team| Ok((Cow::Borrowed(team), inner.lane()?, operation.clone())))
            }
            Kind::Pass(peer) => inner
                .pair(*peer, tag)
                .map(|pair| (Cow::Owned(pair.team), pair.lane, Operation::Route(Route::Send(pair.from)))),
        }
        .map_err(to_python)?;
        let answer = blocking(py, || {
            request.run(|inputs, outputs| {
                let op = |call: &mut Call<'_>| call.perform(&operation, inputs, outputs);
                match gpu {
                    Some(gpu) => inner.launch((gpu, stream), (&team, lane), operation.verb(), op),
                    None => inner.call(&team, lane, operation.verb(), op),
                }
            })
        })?;
        answer.into_values(py)
    }

    /// A blocking collective on contiguous tensors on the host, each given as its address, dtype and shape. The caller
    /// keeps them alive, and has made sure that they do not overlap. Those that are `split` have a flat part for each rank.
    #[allow(unsafe_code)]
    fn perform_plain(
        &self,
        py: Python<'_>,
        operation: &request::Operation,
        input: Option<Plain>,
        output: Plain,
        split: [bool; 2],
    ) -> PyResult<()> {
        let (inner, Kind::Collective(operation)) = (self.0.get()?, &operation.0) else {
            return Err(usage("a send or a receive is no collective"));
        };
        let (team, lane) = inner.team().and_then(|team| Ok((team, inner.lane()?))).map_err(to_python)?;
        let parts = |(address, number, shape): Plain, split: bool| {
            let (mut part, count) = (Descriptor { dtype: dtype(number), shape }, if split { team.size() } else { 1 });
            if split {
                part.shape = vec![part.elements() / count];
            }
            let len = part.elements() * part.dtype.size();
            (0..count).map(move |at| ((address + at * len) as *mut u8, len, part.clone()))
        };
        blocking(py, || {
            let inputs = input.into_iter().flat_map(|input| parts(input, split[0])).map(|(start, len, descriptor)| {
                // SAFETY: the caller vouches for the memory.
                Tensor::from_bytes(unsafe { std::slice::from_raw_parts(start, len) }, descriptor).map(Nested::from)
            });
            let outputs = parts(output, split[1]).map(|(start, len, descriptor)| {
                // SAFETY: as above, and the parts are apart.
                TensorMut::from_bytes(unsafe { std::slice::from_raw_parts_mut(start, len) }, descriptor)
            });
            let (inputs, mut outputs) =
                (inputs.collect::<Result<Vec<_>, _>>()?, outputs.collect::<Result<Vec<_>, _>>()?);
            inner
                .call(team, lane, operation.verb(), |call| call.perform(operation, &inputs, Some(&mut outputs)))
                .map(drop)
        })
    }

    fn refuse(&self, py: Python<'_>, verb: &str, problem: &str) -> PyResult<()> {
        let inner = self.0.get()?;
        blocking(py, || inner.call(inner.team()?, inner.lane()?, verb, |call| Err(call.refuse(verb, problem))))
    }

    fn wait_for_sender(&self, py: Python<'_>, tag: i64) -> PyResult<usize> {
        let inner = self.0.get()?;
        blocking(py, || inner.next_sender(tag))
    }

    fn set_timeout(&self, timeout: Duration) -> PyResult<()> {
        *self.0.get()?.timeout.lock() = timeout;
        Ok(())
    }

    /// Returns when all calls on a GPU are known to have ended well on every rank.
    fn flush(&self, py: Python<'_>) -> PyResult<()> {
        let inner = self.0.here();
        blocking(py, || Ok(inner.map(|inner| inner.unconfirmed.flush()))).map(drop)
    }

    fn close(&self) {
        if let Some(inner) = self.0.here() {
            inner.destroyed.store(true, SeqCst);
            inner.close(Error::Invalid("this process group has been destroyed".into()));
        }
    }
}
