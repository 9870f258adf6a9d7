//! One call's use of the links: sends and receives that never block, and the loop that waits between them.
//!
//! An algorithm is a function that does whatever can be done now. [`Wire::drive`] repeats it. When it gets nowhere,
//! the loop yields the core for a short while, which is cheap and lets a peer on the same core run, and then sleeps
//! until a link that it needs is ready or the mesh is woken.

use std::cell::OnceCell;
use std::io;
use std::os::fd::OwnedFd;
use std::sync::Arc;
use std::time::{Duration, Instant};

use rustix::event::{EventfdFlags, PollFd, PollFlags, Timespec, eventfd, poll};

use super::fault::Fault;
use super::link::{Link, LinkState};
use super::transport::{Content, Label, MAX_PAYLOAD, Need, Pipe};
use crate::tensor::copy_run;
use crate::{Error, Mesh, Result, Tag, Team, Transport, Watch};

/// How long a call yields before it sleeps. Waking from a sleep costs about half of this.
const YIELD_FOR: Duration = Duration::from_micros(100);
const LONGEST_SLEEP: Timespec = Timespec { tv_sec: 0, tv_nsec: 100_000_000 };

thread_local! {
    static WAKE_EVENT: OnceCell<Arc<OwnedFd>> = const { OnceCell::new() };
}

pub(crate) struct Wire<'a> {
    team: &'a Team,
    tag: Tag,
    /// When the first exchange ended, which is when the last member had come.
    met: Option<Instant>,
    /// The bytes that the call has sent.
    sent: usize,
    mesh: &'a Mesh,
    watch: &'a dyn Watch,
    links: Vec<Option<Arc<Link>>>,
    /// Peers whose last frame has not left entirely.
    unflushed: Vec<usize>,
    /// The stream that `send` and `receive` use.
    content: Content,
    /// Whether bulk follows the next headers at once, so that they may leave together.
    bulk_follows: bool,
    /// How far the bulk for each rank has come before the call settled, in the unit of the algorithm that goes on with
    /// it.
    head_start: Vec<usize>,
    /// Peers whose last frame of that head start has not left entirely. They may never read it, so headers do not wait
    /// for it.
    unflushed_early: Vec<usize>,
    /// What the algorithm found it had to wait for, in its latest pass.
    needs: Vec<(usize, Need)>,
    progressed: bool,
    /// False until the watch has let the call begin. A call that it stops at once sends nothing.
    begun: bool,
    /// The mesh's generation when the watch was last asked.
    checked: Option<u64>,
}

impl<'a> Wire<'a> {
    pub fn new(mesh: &'a Mesh, team: &'a Team, tag: Tag, watch: &'a dyn Watch) -> Wire<'a> {
        let (links, unflushed, needs) = (vec![None; team.size()], Vec::new(), Vec::new());
        Wire {
            team,
            tag,
            met: None,
            sent: 0,
            mesh,
            watch,
            links,
            unflushed,
            content: Content::Bulk,
            bulk_follows: false,
            head_start: Vec::new(),
            unflushed_early: Vec::new(),
            needs,
            progressed: false,
            begun: false,
            checked: None,
        }
    }

    pub fn team(&self) -> &'a Team {
        self.team
    }

    pub fn tag(&self) -> Tag {
        self.tag
    }

    pub fn met(&self) -> Option<Instant> {
        self.met
    }

    /// Undoes [`met`](Self::met), after work that has involved no other member.
    pub fn forget_met(&mut self) {
        self.met = None;
    }

    pub fn bytes_sent(&self) -> usize {
        self.sent
    }

    /// Counts bytes that the call sends by other means than the links.
    pub fn count_sent(&mut self, bytes: usize) {
        self.sent += bytes;
    }

    /// Says whether bulk follows the next headers at once. If so, the two may leave in one system call.
    pub fn set_bulk_follows(&mut self, follows: bool) {
        self.bulk_follows = follows;
    }

    /// The other ranks, starting after this one so that the members do not all turn to the same peer first.
    pub(super) fn peers(&self) -> impl Iterator<Item = usize> + Clone + use<> {
        let (rank, size) = (self.team.rank(), self.team.size());
        (1..size).map(move |distance| (rank + distance) % size)
    }

    /// How much of `len` bytes to send `peer` in one frame. Through shared memory, short frames let it copy one out
    /// while the next is copied in. Over TCP, each costs system calls.
    pub(super) fn piece(&self, peer: usize, len: usize) -> usize {
        if self.shares_memory(peer) {
            (len / 16).next_multiple_of(64).clamp(32 << 10, MAX_PAYLOAD)
        } else {
            MAX_PAYLOAD
        }
    }

    /// Whether this call has used a link to `peer`, and that is shared memory.
    pub(super) fn shares_memory(&self, peer: usize) -> bool {
        self.near_link(peer).is_some()
    }

    /// That link.
    pub(super) fn near_link(&self, peer: usize) -> Option<&Link> {
        self.links[peer].as_deref().filter(|link| link.transport() == Transport::Shm)
    }

    /// The algorithm has got further by other means than frames.
    pub(super) fn note_progress(&mut self) {
        self.progressed = true;
    }

    fn label(&self) -> Label {
        Label { tag: self.tag, team: self.team.digest(), content: self.content }
    }

    /// Runs `exchange` on the stream of headers.
    pub(super) fn with_headers<T>(&mut self, exchange: impl FnOnce(&mut Self) -> T) -> T {
        self.content = Content::Headers;
        let outcome = exchange(self);
        (self.content, self.bulk_follows) = (Content::Bulk, false);
        outcome
    }

    /// Runs `action` on the stream of loans.
    pub(super) fn with_loans<T>(&mut self, action: impl FnOnce(&mut Self) -> T) -> T {
        self.content = Content::Loans;
        let outcome = action(self);
        self.content = Content::Bulk;
        outcome
    }

    /// How much bulk has been sent to `peer` while the headers were exchanged.
    pub(super) fn head_start(&self, peer: usize) -> usize {
        self.head_start.get(peer).copied().unwrap_or(0)
    }

    pub(super) fn advance_head_start(&mut self, peer: usize, by: usize) {
        self.head_start.resize(self.team.size(), 0);
        self.head_start[peer] += by;
    }

    /// How far the bulk has come for each rank. An algorithm takes this once, as it begins.
    pub(super) fn take_head_start(&mut self) -> Vec<usize> {
        let mut sent = std::mem::take(&mut self.head_start);
        sent.resize(self.team.size(), 0);
        sent
    }

    fn failure(&self, peer: usize, cause: impl ToString) -> Error {
        self.links[peer].iter().for_each(|link| self.mesh.links().discard(link));
        Error::Link { peer: self.team.members()[peer].profile.id.clone(), cause: cause.to_string() }
    }

    /// The error for a peer whose bytes make no sense.
    pub fn garbled(&self, peer: usize) -> Error {
        self.failure(peer, "it sent malformed data")
    }

    /// Runs `action` on the link to `peer`; `None` while the link is not open yet.
    fn with_link<T>(&mut self, peer: usize, action: impl FnOnce(&mut LinkState) -> io::Result<T>) -> Result<Option<T>> {
        if self.links[peer].is_none() {
            let members = self.team.members();
            let link = self.mesh.link(&members[self.team.rank()], &members[peer]);
            self.links[peer] = link.map_err(|fault| match fault {
                Fault::Own(cause) => self.mesh.own_fault(&format!("open a link to {}", members[peer].name()), &cause),
                Fault::Path(cause) => self.failure(peer, cause),
            })?;
        }
        let Some(link) = &self.links[peer] else { return Ok(None) };
        let mut state = link.lock();
        let outcome = action(&mut state);
        let wake = state.must_wake_sleepers();
        drop(state);
        if wake {
            self.mesh.wake();
        }
        outcome.map(Some).map_err(|error| self.failure(peer, error))
    }

    fn attempt(&mut self, peer: usize, need: Need, met: Option<bool>) -> bool {
        match met {
            Some(true) => self.progressed = true,
            Some(false) => self.needs.push((peer, need)),
            None => {}
        }
        met == Some(true)
    }

    /// Sends one frame, made of `parts`, if there is room for it. An empty one does not travel.
    pub(super) fn send(&mut self, peer: usize, parts: &[&[u8]]) -> Result<bool> {
        if parts.iter().all(|part| part.is_empty()) {
            self.progressed = true;
            return Ok(true);
        }
        let (label, send) = (self.label(), if self.bulk_follows { Pipe::hold } else { Pipe::send });
        let sent = self.with_link(peer, |link| send(link.pipe(), label, parts))?;
        if sent == Some(true) {
            self.sent += parts.iter().map(|part| part.len()).sum::<usize>();
            if !self.unflushed.contains(&peer) {
                self.unflushed.push(peer);
            }
        }
        Ok(self.attempt(peer, Need::Room, sent))
    }

    /// Sends a frame of bulk while the headers are being exchanged. If the call does not run, it is dropped unread. A
    /// peer that has found a mismatch may have left already, and its header gives a better error than a failed write
    /// would.
    pub(super) fn send_early(&mut self, peer: usize, parts: &[&[u8]]) -> Result<bool> {
        if parts.iter().all(|part| part.is_empty()) {
            return self.send(peer, parts);
        }
        let label = Label { content: Content::Bulk, ..self.label() };
        let sent = self.with_link(peer, |link| Ok(link.pipe().send(label, parts).ok()))?.flatten();
        if sent == Some(true) {
            self.sent += parts.iter().map(|part| part.len()).sum::<usize>();
            self.unflushed.retain(|&other| other != peer);
            if !self.unflushed_early.contains(&peer) {
                self.unflushed_early.push(peer);
            }
        }
        Ok(self.attempt(peer, Need::Room, sent))
    }

    /// Sends a frame of bulk to each of `peers` with one copy, and says which have got it. None has, unless this call has
    /// used links to all of them, and those are shared memory.
    pub(super) fn post(&mut self, peers: &[usize], bytes: &[u8]) -> Vec<bool> {
        if !peers.iter().all(|&peer| self.shares_memory(peer)) {
            return vec![false; peers.len()];
        }
        let links: Vec<_> = peers.iter().flat_map(|&peer| &self.links[peer]).collect();
        let posted = self.mesh.outbox().post(&links, Label { content: Content::Bulk, ..self.label() }, bytes);
        let count = posted.iter().filter(|&&posted| posted).count();
        self.sent += count * bytes.len();
        self.progressed |= count > 0;
        posted
    }

    /// Hands the next frame from `peer` to `take`, if it has arrived. `take` says whether the frame made sense.
    pub(super) fn receive(&mut self, peer: usize, take: impl FnOnce(&[u8]) -> bool) -> Result<bool> {
        let label = self.label();
        let taken = self.with_link(peer, |link| {
            let Some(found) = link.find(&label)? else { return Ok(None) };
            let sensible = take(link.payload(found));
            link.consume(found);
            Ok(Some(sensible))
        })?;
        if taken == Some(Some(false)) {
            return Err(self.garbled(peer));
        }
        Ok(self.attempt(peer, Need::Frame, taken.map(|taken| taken.is_some())))
    }

    pub fn check(&self, stuck: Duration) -> Result<()> {
        self.watch.check(stuck)
    }

    /// Whether a header of this call has come from `peer`. It stays where it is.
    pub fn has_frame(&mut self, peer: usize) -> Result<bool> {
        let label = Label { content: Content::Headers, ..self.label() };
        let arrived = self.with_link(peer, |link| {
            link.check_socket();
            link.find(&label)
        })?;
        Ok(arrived.flatten().is_some())
    }

    /// Fills `out` from the next frame, which must be of its size. No frame is read for an empty `out`.
    pub(super) fn receive_exactly(&mut self, peer: usize, out: &mut [u8]) -> Result<bool> {
        if out.is_empty() {
            self.progressed = true;
            return Ok(true);
        }
        self.receive(peer, |frame| (frame.len() == out.len()).then(|| copy_run(out, frame)).is_some())
    }

    /// Hands `take` the next frame from each of `senders`, where they lie, once all have arrived. Each sender is a
    /// rank and the size of its frame, in rank order, which is also the order in which any call locks links.
    pub(super) fn receive_all(&mut self, senders: &[(usize, usize)], take: impl FnOnce(&[&[u8]])) -> Result<bool> {
        let label = self.label();
        for &(peer, len) in senders {
            let arrived = self.with_link(peer, |link| Ok(link.find(&label)?.map(|found| link.payload(found).len())))?;
            match arrived {
                Some(Some(got)) if got == len => {}
                Some(Some(_)) => return Err(self.garbled(peer)),
                _ => return Ok(self.attempt(peer, Need::Frame, arrived.map(|_| false))),
            }
        }
        let mut held = Vec::with_capacity(senders.len());
        for &(peer, len) in senders {
            let mut link = self.links[peer].as_ref().expect("a frame has come on it").lock();
            match link.find(&label) {
                Ok(Some(found)) if link.payload(found).len() == len => held.push((link, found)),
                _ => return Err(self.garbled(peer)),
            }
        }
        take(&held.iter().map(|(link, found)| link.payload(*found)).collect::<Vec<_>>());
        if held.into_iter().fold(false, |wake, (mut link, found)| {
            link.consume(found);
            wake | link.has_sleepers()
        }) {
            self.mesh.wake();
        }
        self.progressed = true;
        Ok(true)
    }

    /// Repeats `pass` until it says that it is done and all that it sent has left.
    pub(super) fn drive(&mut self, mut pass: impl FnMut(&mut Self) -> Result<bool>) -> Result<()> {
        let mut stuck_since: Option<Instant> = None;
        loop {
            let generation = self.mesh.links().generation();
            if self.checked.replace(generation) != Some(generation)
                && let Err(stop) = self.watch.check(stuck_since.map_or(Duration::ZERO, |since| since.elapsed()))
            {
                // A peer that found a mismatch may have left at once. Its header is here, and gives a better error than
                // the stop.
                self.checked = None;
                return if self.begun && self.run(&mut pass).unwrap_or(false) { Ok(()) } else { Err(stop) };
            }
            self.begun = true;
            let mut done = self.run(&mut pass)?;
            if !done && !self.progressed {
                if stuck_since.get_or_insert_with(Instant::now).elapsed() < YIELD_FOR {
                    std::thread::yield_now();
                } else {
                    done = self.sleep(&mut pass)?;
                }
            }
            if done {
                self.met.get_or_insert_with(Instant::now);
                return Ok(());
            }
            if self.progressed {
                stuck_since = None;
            }
        }
    }

    fn run(&mut self, pass: &mut impl FnMut(&mut Self) -> Result<bool>) -> Result<bool> {
        self.needs.clear();
        self.progressed = false;
        let done = pass(self)?;
        for peer in std::mem::take(&mut self.unflushed_early) {
            if self.content == Content::Bulk {
                self.unflushed.push(peer);
            } else if self.with_link(peer, |link| Ok(link.pipe().flush().unwrap_or(true)))? != Some(true) {
                self.unflushed_early.push(peer);
                self.needs.push((peer, Need::Room));
            }
        }
        for index in (0..self.unflushed.len()).rev() {
            let peer = self.unflushed[index];
            if self.with_link(peer, |link| link.pipe().flush())? == Some(true) {
                self.unflushed.swap_remove(index);
            } else {
                self.needs.push((peer, Need::Room));
            }
        }
        Ok(done && self.unflushed.is_empty())
    }

    /// Arms the links that are needed, makes one more pass so that nothing is missed, and sleeps if that gets nowhere.
    fn sleep(&mut self, pass: &mut impl FnMut(&mut Self) -> Result<bool>) -> Result<bool> {
        let event =
            wake_event().map_err(|error| self.mesh.own_fault("wait for other workers", Fault::from(error).cause()))?;
        let needs = self.needs.clone();
        let armed: Vec<(Arc<Link>, PollFlags)> = (needs.iter())
            .filter_map(|&(peer, need)| {
                let link = self.links[peer].clone()?;
                let events = link.lock().begin_sleep(need);
                Some((link, events))
            })
            .collect();
        let mut sockets: Vec<_> = armed.iter().map(|(link, events)| PollFd::new(link.socket(), *events)).collect();
        sockets.push(PollFd::new(&event, PollFlags::IN));

        let mesh = self.mesh;
        let outcome = mesh.links().with_sleeper(&event, || {
            let done = self.run(pass)?;
            if !done && !self.progressed && self.needs == needs && self.checked == Some(mesh.links().generation()) {
                // After a signal or any other failure the loop simply comes round again.
                if poll(&mut sockets, Some(&LONGEST_SLEEP)).unwrap_or(0) == 0 {
                    self.checked = None;
                }
            }
            Ok(done)
        });

        if sockets.last().is_some_and(|event| !event.revents().is_empty()) {
            let _ = rustix::io::read(&event, &mut [0; 8]);
        }
        let mut wake = false;
        for ((link, _), socket) in armed.iter().zip(&sockets) {
            wake |= link.lock().end_sleep(!socket.revents().is_empty());
        }
        if wake {
            mesh.wake();
        }
        outcome
    }
}

fn wake_event() -> io::Result<Arc<OwnedFd>> {
    WAKE_EVENT.with(|cell| match cell.get() {
        Some(event) => Ok(event.clone()),
        None => {
            let event = Arc::new(eventfd(0, EventfdFlags::CLOEXEC | EventfdFlags::NONBLOCK)?);
            Ok(cell.get_or_init(|| event).clone())
        }
    })
}
