//! The exchange of headers that opens every operation.
//!
//! A header has three parts: a *signature*, which is text that must be equal on every member; a *detail*, which may
//! differ and says what this member brings, or why its arguments are unusable; and a *payload* of small data. Every
//! member sees every header, so all of them reach the same conclusion. A header also says how much memory its member
//! has, so that all of them refuse a result that one could never hold, and what its member has launched on a GPU
//! already.

use std::cell::Cell;
use std::ops::Range;
use std::sync::LazyLock;

use serde::Serialize;
use serde::de::DeserializeOwned;

use crate::cpu::{Headers, Wire, gather_headers};
use crate::{Error, Result, Team};

/// A call's data travels in its headers when all members together have no more than this.
const INLINE_BYTES: usize = 64 << 10;
/// The most that a signature and a detail may take.
pub(crate) const MAX_HEADER: usize = 16 << 20;
/// A header opens with the sizes of its signature and its detail, as `u32`s. Then come its member's memory, in seven
/// bytes, a byte of flags, and the `u64` claim of its early launch, which is 0 if it has made none.
const SIZES: usize = 24;
const FLAGS: usize = 15;
const CLAIM: usize = 16;
const ONLY_PLAIN: u8 = 1;
const HAS_GPU: u8 = 2;

static MEMORY: LazyLock<u64> = LazyLock::new(|| {
    let machine = rustix::system::sysinfo();
    (machine.totalram + machine.totalswap) * u64::from(machine.mem_unit)
});

/// What the members' first headers say of their early launches.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub(crate) enum Claims {
    #[default]
    None,
    /// All have made this launch at the same place.
    All,
    /// Some have made it, with this claim, and the others have made none.
    Some(u64),
    Conflicting,
}

impl Claims {
    /// A claim names an early launch on a GPU and its place in the order. 0 stands for no launch.
    fn of(claims: impl Iterator<Item = u64> + Clone) -> Claims {
        let mut made = claims.clone().filter(|&claim| claim != 0);
        match made.next() {
            None => Claims::None,
            Some(first) if made.any(|other| other != first) => Claims::Conflicting,
            Some(first) if claims.into_iter().any(|claim| claim == 0) => Claims::Some(first),
            Some(_) => Claims::All,
        }
    }
}

/// Every member's header, in rank order.
pub(crate) struct Settled<D> {
    pub details: Vec<D>,
    headers: Headers,
}

impl<D> Settled<D> {
    pub fn takes_only_plain(&self, rank: usize) -> bool {
        self.headers.of(rank)[FLAGS] & ONLY_PLAIN != 0
    }

    pub fn has_gpu(&self, rank: usize) -> bool {
        self.headers.of(rank)[FLAGS] & HAS_GPU != 0
    }

    pub fn payload_len(&self, rank: usize) -> usize {
        let header = self.headers.of(rank);
        parts(header).map_or(0, |(_, _, start)| header.len() - start)
    }

    fn memory(&self, rank: usize) -> u64 {
        u64::from_le(bytemuck::pod_read_unaligned(&self.headers.of(rank)[8..CLAIM])) << 8 >> 8
    }
}

/// Fails if a result of `need` bytes is larger than a machine's `memory`.
fn check_memory(need: usize, memory: u64) -> Result<(), String> {
    if need as u64 <= memory {
        Ok(())
    } else {
        Err(format!("it needs {need} bytes, and its machine's memory is {memory}"))
    }
}

/// Where a header's signature and detail are, and where its payload starts.
fn parts(header: &[u8]) -> Option<(Range<usize>, Range<usize>, usize)> {
    let &[a, b, c, d, e, f, g, h, ..] = header.first_chunk::<SIZES>()?;
    let detail = SIZES + u32::from_le_bytes([a, b, c, d]) as usize;
    let end = detail + u32::from_le_bytes([e, f, g, h]) as usize;
    let payload = end.next_multiple_of(16);
    (payload <= header.len()).then_some((SIZES..detail, detail..end, payload))
}

fn header<D: Serialize>(signature: &str, detail: &Result<D, String>, flags: u8, claim: u64) -> Vec<u8> {
    let mut header = Vec::with_capacity(128);
    header.extend([0; SIZES]);
    header.extend(signature.as_bytes());
    postcard::to_io(detail, &mut header).expect("details always serialise into a vector");
    let detail_size = header.len() - SIZES - signature.len();
    header[..4].copy_from_slice(&(signature.len() as u32).to_le_bytes());
    header[4..8].copy_from_slice(&(detail_size as u32).to_le_bytes());
    header[8..CLAIM].copy_from_slice(&MEMORY.to_le_bytes());
    header[FLAGS] = flags;
    header[CLAIM..SIZES].copy_from_slice(&claim.to_le_bytes());
    header.resize(header.len().next_multiple_of(16), 0);
    header
}

/// The part of a call that is on the host: its use of the links, and its rounds of headers.
pub(crate) struct HostCall<'a> {
    wire: Wire<'a>,
    /// What this member's headers say of it.
    only_plain: bool,
    has_gpu: bool,
    claim: u64,
    claims: Claims,
    /// How many rounds of headers there have been, and how many had been when the first data left or was launched.
    rounds: u64,
    rounds_before_data: Option<u64>,
    /// For each rank in the last mismatch, a number that those which did the same share.
    kinds: Cell<Vec<usize>>,
}

impl<'a> HostCall<'a> {
    pub fn new(wire: Wire<'a>) -> HostCall<'a> {
        let (only_plain, has_gpu, claim, claims, rounds, rounds_before_data, kinds) = Default::default();
        HostCall { wire, only_plain, has_gpu, claim, claims, rounds, rounds_before_data, kinds }
    }

    pub fn team(&self) -> &'a Team {
        self.wire.team()
    }

    pub fn wire(&self) -> &Wire<'a> {
        &self.wire
    }

    pub fn wire_mut(&mut self) -> &mut Wire<'a> {
        &mut self.wire
    }

    pub fn announce_only_plain(&mut self, only_plain: bool) {
        self.only_plain = only_plain;
    }

    pub fn announce_gpu(&mut self) {
        self.has_gpu = true;
    }

    pub fn announce_claim(&mut self, claim: u64) {
        self.claim = claim;
    }

    pub fn claims(&self) -> Claims {
        self.claims
    }

    pub fn has_exchanged_headers(&self) -> bool {
        self.rounds > 0
    }

    pub fn note_data_leaving(&mut self) {
        self.rounds_before_data.get_or_insert(self.rounds);
    }

    /// Notes that data was launched before the first round.
    pub fn note_data_left_first(&mut self) {
        self.rounds_before_data.get_or_insert(0);
    }

    pub fn rounds_before_data(&self) -> u64 {
        self.rounds_before_data.unwrap_or(0)
    }

    pub fn take_mismatched_kinds(&self) -> Vec<usize> {
        self.kinds.take()
    }

    /// Returns once every member has called it.
    pub fn barrier(&mut self) -> Result<()> {
        self.settle("barrier()", Ok(()), &[]).map(drop)
    }

    /// Gathers one small value from every member, in rank order.
    pub fn share<T: Serialize + DeserializeOwned>(
        &mut self,
        signature: &str,
        own: Result<T, String>,
    ) -> Result<Vec<T>> {
        Ok(self.settle(signature, own, &[])?.details)
    }

    /// Takes this member's part in a call that its arguments rule out, so that every member learns why.
    pub fn refuse(&mut self, called: &str, problem: &str) -> Error {
        let signature = format!("{called} with unusable arguments ({problem})");
        self.share(&signature, Ok(())).err().unwrap_or_else(|| self.mismatch(|_| format!("called {signature}")))
    }

    /// How a root is named in a signature: by worker, so that members who mean different workers find out.
    pub fn root_name(&mut self, verb: &str, rank: usize) -> Result<&'a str> {
        let members = self.team().members();
        let member = members.get(rank).map(|member| member.name());
        member.ok_or_else(|| self.refuse(verb, &format!("there is no rank {rank} among {}", members.len())))
    }

    /// Whether a member's `bytes` of data are few enough to travel in its header.
    pub fn fits_inline(&self, bytes: usize) -> bool {
        bytes <= INLINE_BYTES / self.team().size()
    }

    /// Exchanges headers. A member whose `detail` is an error makes the call fail on every member.
    pub fn settle<D: Serialize + DeserializeOwned>(
        &mut self,
        signature: &str,
        detail: Result<D, String>,
        payload: &[&[u8]],
    ) -> Result<Settled<D>> {
        self.settle_with(signature, detail, payload, |_| Ok(()))
    }

    /// [`settle`](Self::settle), with something to do once this member's header has left.
    pub fn settle_with<D: Serialize + DeserializeOwned>(
        &mut self,
        signature: &str,
        detail: Result<D, String>,
        payload: &[&[u8]],
        meanwhile: impl FnMut(&mut Wire<'_>) -> Result<()>,
    ) -> Result<Settled<D>> {
        let flags = (u8::from(self.only_plain) * ONLY_PLAIN) | (u8::from(self.has_gpu) * HAS_GPU);
        let claim = self.claim;
        let mut own = header(signature, &detail, flags, claim);
        if own.len() > MAX_HEADER {
            let problem = format!("describing them takes {} bytes; the limit is {MAX_HEADER}", own.len());
            own = header::<D>(signature, &Err(problem), flags, claim);
        }
        if payload.iter().any(|part| !part.is_empty()) {
            self.note_data_leaving();
        }
        let headers = gather_headers(&mut self.wire, &own, payload, MAX_HEADER + INLINE_BYTES, meanwhile)?;

        let size = self.team().size();
        let mut described = Vec::with_capacity(size);
        for rank in 0..size {
            let header = headers.of(rank);
            let (signature, detail, _) = parts(header).ok_or_else(|| self.wire.garbled(rank))?;
            described.push((&header[signature], &header[detail]));
        }
        if self.rounds == 0 {
            let claim = |rank| u64::from_le(bytemuck::pod_read_unaligned(&headers.of(rank)[CLAIM..SIZES]));
            self.claims = Claims::of((0..size).map(claim));
        }
        self.rounds += 1;
        if described.iter().any(|(other, _)| *other != signature.as_bytes()) {
            return Err(self.mismatch(|rank| format!("called {}", String::from_utf8_lossy(described[rank].0))));
        }
        let decode = |rank: usize| postcard::from_bytes(described[rank].1).map_err(|_| self.wire.garbled(rank));
        let details = self.all_usable(signature, (0..size).map(decode).collect::<Result<_>>()?)?;
        Ok(Settled { details, headers })
    }

    /// Every member's value, or the error that says whose arguments are unusable.
    pub fn all_usable<T>(&self, signature: &str, values: Vec<Result<T, String>>) -> Result<Vec<T>> {
        if values.iter().any(Result::is_err) {
            return Err(self.mismatch(|rank| match &values[rank] {
                Ok(_) => format!("called {signature}"),
                Err(problem) => format!("called {signature} with unusable arguments ({problem})"),
            }));
        }
        Ok(values.into_iter().flatten().collect())
    }

    /// Fails if a member's result, which has `need` bytes, is larger than its machine's memory.
    pub fn check_room<D>(&self, signature: &str, settled: &Settled<D>, need: impl Fn(usize) -> usize) -> Result<()> {
        let fits = |rank: usize| check_memory(need(rank), settled.memory(rank));
        self.all_usable(signature, (0..self.team().size()).map(fits).collect()).map(drop)
    }

    /// Refuses the call if this member would need more memory than its machine has. It comes before `settle`.
    pub fn check_own_room(&mut self, verb: &str, need: usize) -> Result<()> {
        check_memory(need, *MEMORY).map_err(|problem| self.refuse(verb, &problem))
    }

    /// The payload of `rank`'s header, which must have `len` bytes. It is aligned for any dtype.
    pub fn payload<'s, D>(&self, settled: &'s Settled<D>, rank: usize, len: usize) -> Result<&'s [u8]> {
        let header = settled.headers.of(rank);
        let payload = parts(header).map(|(_, _, start)| &header[start..]);
        payload.filter(|payload| payload.len() == len).ok_or_else(|| self.wire.garbled(rank))
    }

    /// The error that lists what each member did, in `describe`'s words. Members that did the same are named together.
    pub fn mismatch(&self, describe: impl Fn(usize) -> String) -> Error {
        const SHOWN: usize = 8;
        let mut kinds: Vec<(String, Vec<&str>)> = Vec::new();
        let mut by_rank = Vec::new();
        for (rank, member) in self.team().members().iter().enumerate() {
            let did = describe(rank);
            let kind = kinds.iter().position(|(other, _)| *other == did).unwrap_or(kinds.len());
            kinds.extend((kind == kinds.len()).then(|| (did, Vec::new())));
            kinds[kind].1.push(member.name());
            by_rank.push(kind);
        }
        self.kinds.set(by_rank);
        let lines = kinds.iter().map(|(did, names)| match names.split_at_checked(SHOWN) {
            Some((shown, more)) if !more.is_empty() => format!("{} and {} more {did}", shown.join(", "), more.len()),
            _ => format!("{} {did}", names.join(", ")),
        });
        let (group, sequence) = (self.team().name(), self.wire.tag().call.sequence);
        Error::Mismatch(format!(
            "call #{sequence} of group {group:?} cannot run: {}",
            lines.collect::<Vec<_>>().join("; ")
        ))
    }
}
