//! One non-blocking NCCL communicator. Only the engine's thread uses it.

use std::ffi::c_int;
use std::sync::atomic::{AtomicUsize, Ordering::Acquire};

use super::api::{self, Config, Handle, Nccl, UniqueId};
use super::program::{Native, Transfer};
use crate::Stream;

pub(super) struct Communicator {
    nccl: &'static Nccl,
    /// NCCL may write it from a thread of its own, after the call that makes the communicator has returned.
    handle: &'static AtomicUsize,
    pub revoked: bool,
}

/// A new id for a communicator. It starts a listener, at which the members meet.
pub(super) fn unique_id(nccl: &Nccl) -> Result<Vec<u8>, String> {
    let mut id = UniqueId([0; 128]);
    // SAFETY: the pointer is to a local.
    nccl.check(unsafe { (nccl.api.ncclGetUniqueId)(&mut id) }).map(|()| id.0.into())
}

impl Communicator {
    /// One that does not exist yet. Its word is never freed, because an abort that hangs may still write it.
    pub fn new(nccl: &'static Nccl) -> Communicator {
        Communicator { nccl, handle: Box::leak(Box::default()), revoked: false }
    }

    fn handle(&self) -> Handle {
        self.handle.load(Acquire)
    }

    pub fn begin_init(&self, id: &[u8], rank: usize, size: usize) -> Result<(), String> {
        let (id, mut config) =
            (UniqueId(id.try_into().map_err(|_| "a member sent a malformed NCCL id")?), Config::NON_BLOCKING);
        // SAFETY: the handle's word lives for good, and NCCL copies the configuration.
        self.nccl.check(unsafe {
            (self.nccl.api.ncclCommInitRankConfig)(self.handle.as_ptr(), size as c_int, id, rank as c_int, &mut config)
        })
    }

    /// Begins to make this one of `parent`'s ranks without `lost`. It exists once `parent` is ready again.
    pub fn begin_shrink(&self, parent: &Communicator, lost: &[usize]) -> Result<(), String> {
        let shrink = self.nccl.shrink.as_ref().ok_or("this NCCL cannot shrink a communicator")?.ncclCommShrink;
        let (mut lost, mut config): (Vec<_>, _) =
            (lost.iter().map(|&rank| rank as c_int).collect(), Config::NON_BLOCKING);
        let flags = if parent.revoked { api::SHRINK_DEFAULT } else { api::SHRINK_ABORT };
        // SAFETY: as in `begin_init`; NCCL copies the list as well.
        self.nccl.check(unsafe {
            shrink(parent.handle(), lost.as_mut_ptr(), lost.len() as c_int, self.handle.as_ptr(), &mut config, flags)
        })
    }

    /// Whether the last call has been carried out, so that another may be made.
    pub fn is_ready(&self) -> Result<bool, String> {
        let mut state = api::IN_PROGRESS;
        if self.handle() != 0 {
            // SAFETY: the communicator has not been aborted, since that consumes `self`.
            self.nccl.check(unsafe { (self.nccl.api.ncclCommGetAsyncError)(self.handle(), &mut state) })?;
        }
        self.nccl.check(state).map(|()| state != api::IN_PROGRESS)
    }

    /// Begins to put `transfers` on `stream`. They are there once this is ready again.
    pub fn begin(&self, transfers: &[Transfer], Stream(stream): Stream) -> Result<(), String> {
        let (nccl, this) = (&self.nccl.api, self.handle());
        // SAFETY: each count is what its buffers hold, and the engine keeps those until the stream has passed them.
        let call = |transfer: &Transfer| unsafe {
            match *transfer {
                Transfer::AllReduce(ref from, ref to, Native(kind, size, op)) => {
                    (nccl.ncclAllReduce)(from.address(), to.address(), to.len / size, kind, op, this, stream)
                }
                Transfer::Reduce(ref from, ref to, Native(kind, size, op), root) => (nccl.ncclReduce)(
                    from.address(),
                    to.address(),
                    to.len / size,
                    kind,
                    op,
                    root as c_int,
                    this,
                    stream,
                ),
                Transfer::ReduceScatter(ref from, ref to, Native(kind, size, op)) => {
                    (nccl.ncclReduceScatter)(from.address(), to.address(), to.len / size, kind, op, this, stream)
                }
                Transfer::AllGather(ref from, ref to) => {
                    (nccl.ncclAllGather)(from.address(), to.address(), from.len, api::UINT8, this, stream)
                }
                Transfer::Broadcast(ref from, ref to, root) => {
                    (nccl.ncclBroadcast)(from.address(), to.address(), to.len, api::UINT8, root as c_int, this, stream)
                }
                Transfer::Send(ref from, peer) => {
                    (nccl.ncclSend)(from.address(), from.len, api::UINT8, peer as c_int, this, stream)
                }
                Transfer::Recv(ref to, peer) => {
                    (nccl.ncclRecv)(to.address(), to.len, api::UINT8, peer as c_int, this, stream)
                }
            }
        };
        // SAFETY: the group is closed whatever happens inside it.
        unsafe {
            self.nccl.check((nccl.ncclGroupStart)())?;
            let called = transfers.iter().try_for_each(|transfer| self.nccl.check(call(transfer)));
            called.and(self.nccl.check((nccl.ncclGroupEnd)()))
        }
    }

    /// Begins to stop its kernels in a way that leaves it fit to shrink. False if that cannot be done.
    pub fn begin_revoke(&mut self) -> bool {
        let Some(revoke) =
            self.nccl.revoke.as_ref().filter(|_| self.nccl.shrink.is_some() && self.is_ready() == Ok(true))
        else {
            return false;
        };
        // SAFETY: the communicator is ready, and has not been aborted.
        self.revoked = self.nccl.check(unsafe { (revoke.ncclCommRevoke)(self.handle(), 0) }).is_ok();
        self.revoked
    }

    /// Stops its kernels and frees it. This blocks, and can hang.
    pub fn abort(self) {
        if self.handle() != 0 {
            // SAFETY: nothing uses the communicator afterwards.
            let aborted = self.nccl.check(unsafe { (self.nccl.api.ncclCommAbort)(self.handle()) });
            aborted.unwrap_or_else(|problem| tracing::debug!("an abort has failed: {problem}"));
        }
    }
}
