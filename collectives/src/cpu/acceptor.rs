//! Taking the links that peers dial, and knowing when this worker lacks the means to.

use std::collections::BTreeMap;
use std::os::fd::{AsFd, OwnedFd};
use std::sync::{Arc, Weak};
use std::time::{Duration, Instant};
use std::{io, thread};

use reknit_protocol::Incarnation;
use rustix::event::{PollFd, PollFlags, poll};
use rustix::net::{Shutdown, shutdown};

use super::fault::Fault;
use super::handshake::{Ends, LinkRules};
use super::link::Link;
use super::mesh::{Shared, spawn};
use crate::{Unshared, catch_panic};

/// How many connections may be saying who they are. The oldest makes room, so idle ones cannot keep a peer out.
const MOST_GREETINGS: usize = 256;
/// More greetings than this may themselves be what has used up the descriptors or the threads.
const CROWD: usize = 16;
/// How long a shortage counts. By then the peer that it has kept out has given up on both transports.
const SHORTAGE_LASTS: Duration = Duration::from_secs(30);

#[derive(Default)]
pub(super) struct Arrivals {
    /// The connections that are saying who they are.
    greetings: BTreeMap<(Instant, u64), OwnedFd>,
    /// What has kept a connection out, and when first and last, unless a later one has got in.
    shortage: Option<(String, Instant, Instant)>,
}

impl Arrivals {
    fn turn_away_oldest(&mut self) {
        self.greetings.pop_first().map(|(_, oldest)| shutdown(oldest, Shutdown::Both));
    }

    fn note(&mut self, fault: Fault) {
        match fault {
            Fault::Path(cause) => tracing::debug!("refused a link: {cause}"),
            Fault::Own(_) if self.greetings.len() > CROWD => {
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

    /// What has been keeping connections out for at least `time`.
    pub fn shortage(&self, time: Duration) -> Option<String> {
        let (cause, first, last) = self.shortage.as_ref()?;
        (first.elapsed() >= time && last.elapsed() < SHORTAGE_LASTS).then(|| cause.clone())
    }
}

type Greet<S> = fn(S, Incarnation, &LinkRules) -> io::Result<(Ends, Link)>;

/// Accepts links on a thread, until `listener` is shut down.
pub(super) fn serve<L: AsFd + Send + 'static, S: AsFd + Send + 'static>(
    (shared, own): (Weak<Shared>, Incarnation),
    listener: Unshared<L>,
    accept: fn(&L) -> io::Result<S>,
    greet: Greet<S>,
) -> Result<(), Fault> {
    spawn("reknit-accept", move || {
        for number in 0_u64.. {
            // Without a free descriptor `accept` fails even if nobody is there, which is no fault yet.
            let mut waiting = [PollFd::new(listener.get(), PollFlags::IN)];
            let _ = rustix::io::retry_on_intr(|| poll(&mut waiting, None));
            let Some(shared) = shared.upgrade().filter(|_| !waiting[0].revents().contains(PollFlags::HUP)) else {
                return;
            };
            let take = || begin_greeting(&shared, own, accept(listener.get())?, number, greet);
            if let Err(fault) = catch_panic("accepting", take).unwrap_or_else(|panic| Err(Fault::Own(panic))) {
                shared.arrivals.lock().note(fault);
                thread::sleep(Duration::from_millis(100));
            }
        }
    })
}

fn begin_greeting<S: AsFd + Send + 'static>(
    shared: &Arc<Shared>,
    own: Incarnation,
    socket: S,
    number: u64,
    greet: Greet<S>,
) -> Result<(), Fault> {
    let (key, rules, weak) = ((Instant::now(), number), shared.rules.lock().clone(), Arc::downgrade(shared));
    let copy = socket.as_fd().try_clone_to_owned()?;
    let mut arrivals = shared.arrivals.lock();
    spawn("reknit-greet", move || {
        let outcome = catch_panic("a greeting", || Ok(greet(socket, own, &rules)?));
        let Some(shared) = weak.upgrade() else { return };
        let mut arrivals = shared.arrivals.lock();
        // The dialer learns of a failure when the copy closes, and by then it has been noted.
        let _copy = arrivals.greetings.remove(&key);
        match outcome.unwrap_or_else(|panic| Err(Fault::Path(panic))) {
            Ok((ends, link)) => {
                arrivals.shortage = None;
                drop(arrivals);
                if !ends.is_probe() {
                    shared.add_link(ends, link);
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
