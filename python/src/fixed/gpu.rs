//! A fixed group's calls on a GPU. Each returns once it is launched, and is confirmed in the background.
//!
//! The program's stream goes on with a result whether or not its kernel has ended well. So if a confirmation fails, the
//! process ends, as it does under torch's NCCL backend.

use std::collections::hash_map::Entry;
use std::collections::{HashMap, VecDeque};
use std::sync::Arc;
use std::sync::atomic::Ordering::SeqCst;
use std::time::Duration;

use parking_lot::{Condvar, Mutex};
use reknit_collectives::{self as collectives, Call, Gpu, Launched, OnGpu, Stream, Team};
use reknit_protocol::{Lane, Member};
use reknit_worker::{Error, Result};

use super::Inner;
use crate::calls::is_interrupted;
use crate::{allocator, exit};

/// The one GPU of this process. All groups share it, so that they have one launch order.
static GPU: Mutex<Option<&'static Gpu>> = Mutex::new(None);

pub fn open(index: u32) -> Result<&'static Gpu> {
    let mut slot = GPU.lock();
    if let Some(gpu) = *slot {
        return Ok(gpu);
    }
    let gpu: &Gpu = slot.insert(Box::leak(Box::new(Gpu::open(index)?)));
    allocator::install(gpu);
    exit::at_exit(|_| {
        gpu.close();
        Ok(())
    });
    Ok(gpu)
}

/// Stops the communicators of a group that has failed. An abort can wait for the idle ones of the node's other ranks.
pub fn stop_communicators(team: &Team) {
    let seats: Vec<_> = team.members().iter().map(Member::seat).collect();
    let own = seats[team.rank()];
    GPU.lock().iter().for_each(|gpu| gpu.retain(|seat| *seat == own || !seats.contains(seat)));
}

/// Each lane's calls that have yet to be confirmed, with their verbs. A lane that is listed has a thread for them.
#[derive(Default)]
pub struct Unconfirmed {
    lanes: Mutex<HashMap<Lane, VecDeque<(&'static str, Launched)>>>,
    emptied: Condvar,
}

impl Unconfirmed {
    /// Returns when every call has been confirmed, or a signal handler has raised.
    pub fn flush(&self) {
        while !self.wait_a_while() && !is_interrupted() {}
    }

    fn wait_a_while(&self) -> bool {
        let mut lanes = self.lanes.lock();
        self.emptied.wait_while_for(&mut lanes, |lanes| !lanes.is_empty(), Duration::from_millis(50));
        lanes.is_empty()
    }

    fn next(&self, lane: Lane) -> Option<(&'static str, Launched)> {
        let mut lanes = self.lanes.lock();
        let next = lanes.get_mut(&lane)?.pop_front();
        if next.is_none() {
            lanes.remove(&lane);
            self.emptied.notify_all();
        }
        next
    }
}

impl Inner {
    fn on_gpu(&self, gpu: &'static Gpu, stream: Stream) -> OnGpu<'static> {
        let limit = *self.timeout.lock();
        OnGpu { gpu, stream, ready: None, doom: Arc::new(move |age| age > limit) }
    }

    /// [`call`](Self::call) for tensors on a GPU. What is put on `stream` afterwards comes after the call's work.
    pub(super) fn launch<T>(
        self: &Arc<Self>,
        (gpu, stream): (&'static Gpu, Stream),
        (team, lane): (&Team, Lane),
        verb: &'static str,
        op: impl FnOnce(&mut Call<'_>) -> collectives::Result<T>,
    ) -> Result<T> {
        self.call(team, lane, verb, |call| {
            call.use_gpu(self.on_gpu(gpu, stream));
            let value = op(call).map_err(|error| call.explain(error))?;
            if let Some(done) = call.done() {
                self.confirm_later(gpu, team, lane, (verb, call.launched()));
                done.hold_back(stream)?;
            }
            Ok(value)
        })
    }

    fn confirm_later(self: &Arc<Self>, gpu: &'static Gpu, team: &Team, lane: Lane, call: (&'static str, Launched)) {
        match self.unconfirmed.lanes.lock().entry(lane) {
            Entry::Occupied(queue) => queue.into_mut().push_back(call),
            Entry::Vacant(queue) => {
                queue.insert([call].into());
                let (this, team) = (self.clone(), team.clone());
                let thread = std::thread::Builder::new().name("reknit-confirm".into());
                let confirm = move || collectives::catch_panic("reknit-confirm", || this.confirm(gpu, &team, lane));
                if let Err(error) = thread.spawn(move || confirm().map_err(|panic| exit::fail(&panic))) {
                    exit::fail(&format!("cannot start a thread: {error}"));
                }
            }
        }
    }

    fn confirm(&self, gpu: &'static Gpu, team: &Team, lane: Lane) {
        while let Some((verb, launched)) = self.unconfirmed.next(lane) {
            // A lane of their own lets the confirmations fall behind the calls.
            let confirmed: Result<(), Error> = self.call(team, Lane(!lane.0), verb, |call| {
                call.use_gpu(self.on_gpu(gpu, Stream::default()));
                call.adopt(launched);
                call.complete(Ok(()))
            });
            if let Some(error) = confirmed.err().filter(|_| !self.destroyed.load(SeqCst)) {
                exit::fail(&format!(
                    "{error}. Its result on cuda:{} may be garbage, so this process ends",
                    gpu.index()
                ));
            }
        }
    }
}
