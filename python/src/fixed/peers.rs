//! A fixed group's links to its other members, and the calls over them.

use std::collections::HashMap;
use std::hash::{BuildHasher, RandomState};
use std::net::IpAddr;
use std::sync::atomic::{AtomicBool, Ordering::SeqCst};
use std::sync::{Arc, LazyLock, OnceLock};
use std::time::{Duration, Instant};

use parking_lot::Mutex;
use reknit_collectives::{self as collectives, Call, Mesh, Operation, Route, Tag, Team, Transport};
use reknit_protocol::{CallId, Endpoint, Incarnation, Lane, Member, Security};
use reknit_worker::{Error, Peer, Result, Tensor};

use super::gpu;
use crate::calls::is_interrupted;

/// Up to this many members open all their links at the start, so that each of them sees any death for itself.
const FULL_MESH: usize = 64;

/// What a rank of this process is known by. Groups in which the same processes have the same ranks share a communicator.
fn incarnation(rank: usize) -> Incarnation {
    static RANDOM: LazyLock<RandomState> = LazyLock::new(RandomState::new);
    Incarnation(RANDOM.hash_one((std::process::id(), rank)))
}

pub struct Peers {
    mesh: Mesh,
    rank: usize,
    own: Incarnation,
    team: OnceLock<Team>,
    timeout: Mutex<Duration>,
    /// Each lane's count of calls. It is locked while one runs.
    lanes: Mutex<HashMap<Lane, Arc<Mutex<u64>>>>,
    broken: OnceLock<Error>,
    /// Whether the program has closed the group itself.
    destroyed: AtomicBool,
}

/// The two members of a send, their lane, and the sender's rank among the two.
pub struct Pair {
    pub team: Team,
    pub lane: Lane,
    pub from: usize,
}

impl Peers {
    pub fn new(rank: usize, transport: Transport, timeout: Duration, security: Security) -> Peers {
        let own = incarnation(rank);
        let (mesh, timeout) = (Mesh::new(own, transport), Mutex::new(timeout));
        mesh.set_rules(collectives::LinkRules { security, ..Default::default() });
        let (team, lanes, broken, destroyed) = Default::default();
        Peers { mesh, rank, own, team, timeout, lanes, broken, destroyed }
    }

    /// What the other members need in order to reach this one.
    pub fn listen(&self, ip: IpAddr) -> Result<(Incarnation, Endpoint)> {
        let endpoint =
            self.mesh.listen(ip).map_err(|error| Error::Invalid(format!("cannot listen on {ip}: {error}")))?;
        Ok((self.own, endpoint))
    }

    pub fn connect(&self, name: &str, members: Vec<Member>) -> Result<()> {
        let team = Team::new(name, members, self.own).ok_or_else(|| Error::Invalid("the rank is too high".into()))?;
        let team = self.team.get_or_init(|| team);
        let greeting = Tensor::from(vec![0_u8; 64 << 10]).into();
        let greetings = vec![greeting; if team.size() <= FULL_MESH { team.size() } else { 0 }];
        let operation = if greetings.is_empty() { Operation::Barrier } else { Operation::Route(Route::AllToAll) };
        self.call(team, Lane(1), "connect", |call| call.perform(&operation, &greetings, None)).map(drop)
    }

    pub fn timeout(&self) -> Duration {
        *self.timeout.lock()
    }

    pub fn set_timeout(&self, timeout: Duration) {
        *self.timeout.lock() = timeout;
    }

    /// The program closes the group.
    pub fn destroy(&self) {
        self.destroyed.store(true, SeqCst);
        self.close(Error::Invalid("this process group has been destroyed".into()));
    }

    pub fn is_destroyed(&self) -> bool {
        self.destroyed.load(SeqCst)
    }

    pub fn team(&self) -> Result<&Team> {
        self.broken.get().cloned().map_or(Ok(()), Err)?;
        self.team.get().ok_or_else(|| Error::Invalid("the group has not been connected".into()))
    }

    pub fn pair(&self, peer: Peer, tag: i64) -> Result<Pair> {
        let (all, Peer::To(other) | Peer::From(other)) = (self.team()?, peer);
        if other == self.rank || other >= all.size() {
            return Err(Error::Invalid(format!("rank {} cannot send to or receive from rank {other}", self.rank)));
        }
        let (from, to) = if peer == Peer::To(other) { (self.rank, other) } else { (other, self.rank) };
        let members = [from.min(to), from.max(to)].map(|rank| all.members()[rank].clone());
        let name = format!("{}: {from} to {to}, tag {tag}", all.name());
        let team = Team::new(&name, members.into(), self.own).expect("this rank is in the pair");
        Ok(Pair { lane: Lane(team.digest()), team, from: usize::from(from > to) })
    }

    /// The lane of the collectives. Groups that share a communicator have different ones.
    pub fn lane(&self) -> Result<Lane> {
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
    pub fn call<T>(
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
        self.team.get().filter(|_| !self.is_destroyed()).into_iter().for_each(gpu::stop_communicators);
        self.close(error)
    }

    fn close(&self, error: Error) -> Error {
        let first = self.broken.get_or_init(|| error).clone();
        self.mesh.hang_up();
        first
    }

    /// The next rank whose send with `tag` has nobody receiving it yet.
    pub fn next_sender(&self, tag: i64) -> Result<usize> {
        let others = (0..self.team()?.size()).filter(|&rank| rank != self.rank);
        let mut pairs = others.map(|rank| Ok((rank, self.pair(Peer::From(rank), tag)?))).collect::<Result<Vec<_>>>()?;
        let (start, watch) = (Instant::now(), |stuck| self.watch(stuck));
        while !pairs.is_empty() {
            watch(start.elapsed()).map_err(|error| self.fail("recv from any rank", error))?;
            for at in (0..pairs.len()).rev() {
                let (rank, Pair { team, lane, .. }) = &pairs[at];
                let Some(sequence) = self.counter(*lane).try_lock().map(|count| *count) else { continue };
                match Call::new(&self.mesh, team, Self::tag(*lane, sequence), &watch).peer_has_called() {
                    Ok(true) => return Ok(*rank),
                    Ok(false) => {}
                    // A rank that has finished its program may be gone, while another has yet to send.
                    Err(_) => drop(pairs.remove(at)),
                }
            }
            std::thread::sleep((start.elapsed() / 8).min(Duration::from_millis(2)));
        }
        Err(self.close(Error::MemberLost("recv from any rank failed, because no other rank is left".into())))
    }
}
