//! Accepting the links that peers dial, and noticing when this worker lacks the descriptors or threads for that.

use std::collections::BTreeMap;
use std::os::fd::{AsFd, OwnedFd};
use std::sync::Arc;
use std::time::{Duration, Instant};
use std::{io, thread};

use parking_lot::Mutex;
use reknit_protocol::Incarnation;
use rustix::event::{PollFd, PollFlags, poll};
use rustix::net::{Shutdown, shutdown};

use super::fault::{Fault, spawn};
use super::handshake::{Ends, LinkRules};
use super::link::Link;
use super::link_table::LinkTable;
use crate::{Unshared, catch_panic};

/// How many connections may be in their handshake. Beyond that the oldest is closed, so idle ones cannot keep a peer
/// out.
const MOST_GREETINGS: usize = 256;
/// More greetings than this may themselves be what has used up the descriptors or the threads.
const MANY_GREETINGS: usize = 16;
/// How long a shortage counts. By then the peer that it has kept out has given up on both transports.
const SHORTAGE_LASTS: Duration = Duration::from_secs(30);

#[derive(Default)]
struct Arrivals {
    /// The connections that are in their handshake.
    greetings: BTreeMap<(Instant, u64), OwnedFd>,
    /// Why connections could not be accepted, and the first and last time of that. An accepted one clears it.
    shortage: Option<(String, Instant, Instant)>,
}

impl Arrivals {
    fn turn_away_oldest(&mut self) {
        self.greetings.pop_first().map(|(_, oldest)| shutdown(oldest, Shutdown::Both));
    }

    fn note(&mut self, fault: Fault) {
        match fault {
            Fault::Path(cause) => tracing::debug!("refused a link: {cause}"),
            Fault::Own(_) if self.greetings.len() > MANY_GREETINGS => {
                (0..self.greetings.len() / 2).for_each(|_| self.turn_away_oldest());
            }
            Fault::Own(cause) => {
                let earlier = self.shortage.take().filter(|(.., last)| last.elapsed() < SHORTAGE_LASTS);
                if earlier.is_none() {
                    tracing::warn!("cannot accept a link from another worker: {cause}");
                }
                self.shortage = Some((cause, earlier.map_or_else(Instant::now, |(_, first, _)| first), Instant::now()));
            }
        }
    }
}

type Greet<S> = fn(S, Incarnation, &LinkRules) -> io::Result<(Ends, Link)>;

pub(super) struct Acceptor {
    own: Incarnation,
    rules: Arc<Mutex<LinkRules>>,
    links: Arc<LinkTable>,
    arrivals: Mutex<Arrivals>,
}

impl Acceptor {
    pub fn new(own: Incarnation, rules: Arc<Mutex<LinkRules>>, links: Arc<LinkTable>) -> Arc<Acceptor> {
        Arc::new(Acceptor { own, rules, links, arrivals: Mutex::default() })
    }

    /// The lack of descriptors, memory or threads that has been keeping connections out for at least `time`.
    pub fn shortage(&self, time: Duration) -> Option<String> {
        let arrivals = self.arrivals.lock();
        let (cause, first, last) = arrivals.shortage.as_ref()?;
        (first.elapsed() >= time && last.elapsed() < SHORTAGE_LASTS).then(|| cause.clone())
    }

    /// Accepts links on a thread, until `listener` is shut down.
    pub fn serve<L: AsFd + Send + 'static, S: AsFd + Send + 'static>(
        self: &Arc<Self>,
        listener: Unshared<L>,
        accept: fn(&L) -> io::Result<S>,
        greet: Greet<S>,
    ) -> Result<(), Fault> {
        let weak = Arc::downgrade(self);
        spawn("reknit-accept", move || {
            for number in 0_u64.. {
                // Without a free descriptor `accept` fails even if nobody is there, which is no fault yet.
                let mut waiting = [PollFd::new(listener.get(), PollFlags::IN)];
                let _ = rustix::io::retry_on_intr(|| poll(&mut waiting, None));
                let Some(this) = weak.upgrade().filter(|_| !waiting[0].revents().contains(PollFlags::HUP)) else {
                    return;
                };
                let take = || this.begin_greeting(accept(listener.get())?, number, greet);
                if let Err(fault) = catch_panic("accepting", take).unwrap_or_else(|panic| Err(Fault::Own(panic))) {
                    this.arrivals.lock().note(fault);
                    thread::sleep(Duration::from_millis(100));
                }
            }
        })
    }

    fn begin_greeting<S: AsFd + Send + 'static>(
        self: &Arc<Self>,
        socket: S,
        number: u64,
        greet: Greet<S>,
    ) -> Result<(), Fault> {
        let (key, rules, weak) = ((Instant::now(), number), self.rules.lock().clone(), Arc::downgrade(self));
        let (own, copy) = (self.own, socket.as_fd().try_clone_to_owned()?);
        let mut arrivals = self.arrivals.lock();
        spawn("reknit-greet", move || {
            let outcome = catch_panic("a greeting", || Ok(greet(socket, own, &rules)?));
            let Some(this) = weak.upgrade() else { return };
            let mut arrivals = this.arrivals.lock();
            // The dialer learns of a failure when the copy closes, and by then it has been noted.
            let _copy = arrivals.greetings.remove(&key);
            match outcome.unwrap_or_else(|panic| Err(Fault::Path(panic))) {
                Ok((ends, link)) => {
                    arrivals.shortage = None;
                    drop(arrivals);
                    if !ends.is_probe() {
                        this.links.add_accepted(ends, link);
                    }
                }
                Err(fault) => arrivals.note(fault),
            }
        })?;
        arrivals.greetings.insert(key, copy);
        if arrivals.greetings.len() > MOST_GREETINGS {
            arrivals.turn_away_oldest();
        }
        Ok(())
    }
}
