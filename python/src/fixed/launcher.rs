//! A fixed group's calls on a GPU. Each returns once it is launched, and is confirmed in the background.
//!
//! The program's stream goes on with a result whether or not its kernel has ended well. So if a confirmation fails, the
//! process ends, as it does under torch's NCCL backend.

use std::collections::hash_map::Entry;
use std::collections::{HashMap, VecDeque};
use std::sync::Arc;
use std::time::Duration;

use parking_lot::{Condvar, Mutex};
use reknit_collectives::{self as collectives, Call, Gpu, Launched, OnGpu, Stream, Team};
use reknit_protocol::Lane;
use reknit_worker::{Error, Result};

use super::peers::Peers;
use crate::calls::is_interrupted;
use crate::exit;

pub struct Launcher {
    peers: Arc<Peers>,
    /// Each lane's calls that have yet to be confirmed, with their verbs. A lane that is listed has a thread for them.
    lanes: Mutex<HashMap<Lane, VecDeque<(&'static str, Launched)>>>,
    emptied: Condvar,
}

impl Launcher {
    pub fn new(peers: Arc<Peers>) -> Launcher {
        Launcher { peers, lanes: Mutex::default(), emptied: Condvar::new() }
    }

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

    fn on_gpu(&self, gpu: &'static Gpu, stream: Stream) -> OnGpu<'static> {
        let limit = self.peers.timeout();
        OnGpu { gpu, stream, ready: None, doom: Arc::new(move |age| age > limit) }
    }

    /// [`Peers::call`] for tensors on a GPU. What is put on `stream` afterwards comes after the call's work.
    pub fn launch<T>(
        self: &Arc<Self>,
        (gpu, stream): (&'static Gpu, Stream),
        (team, lane): (&Team, Lane),
        verb: &'static str,
        op: impl FnOnce(&mut Call<'_>) -> collectives::Result<T>,
    ) -> Result<T> {
        self.peers.call(team, lane, verb, |call| {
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
        match self.lanes.lock().entry(lane) {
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
        while let Some((verb, launched)) = self.next(lane) {
            // A lane of their own lets the confirmations fall behind the calls.
            let confirmed: Result<(), Error> = self.peers.call(team, Lane(!lane.0), verb, |call| {
                call.use_gpu(self.on_gpu(gpu, Stream::default()));
                call.adopt(launched);
                call.complete(Ok(()))
            });
            if let Some(error) = confirmed.err().filter(|_| !self.peers.is_destroyed()) {
                exit::fail(&format!(
                    "{error}. Its result on cuda:{} may be garbage, so this process ends",
                    gpu.index()
                ));
            }
        }
    }
}
