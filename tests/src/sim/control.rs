//! A simulated worker's control thread: it drives the real [`Link`], as the link actor does.

use std::collections::{BTreeMap, VecDeque};
use std::ops::Range;
use std::time::Duration;

use reknit_protocol::{Complaint, Member, ToWorker};
use reknit_worker::core::Link;
use reknit_worker::core::link::{Action, DialError, DialId, News, Settings, Time};

use super::peers::Peers;
use super::worker::Worker;

pub(super) const ADDRESSES: [&str; 3] = ["x", "y", "z"];
const CONNECT_TIMEOUT: Duration = Duration::from_secs(600);
/// Covers the link's pause after it has lost a connection.
const MOMENT: Duration = Duration::from_millis(10);

/// A try to connect that has had no answer.
struct Dial {
    id: DialId,
    complaint: Option<Complaint>,
    deadline: Time,
}

pub(super) struct Control {
    link: Link,
    /// The worker's own clock, and how far that is ahead of the simulation's. The latter moves in whole seconds.
    clock: Time,
    ahead: Duration,
    /// By address.
    dials: [Option<Dial>; ADDRESSES.len()],
    probes: VecDeque<Vec<Member>>,
    is_closing: bool,
}

impl Control {
    pub fn start(worker: &mut Worker, now: Time) -> Control {
        let addresses = ADDRESSES.map(String::from).into();
        let link = Link::new(Settings { name: worker.name().into(), addresses, connect_timeout: CONNECT_TIMEOUT }, now);
        let (dials, probes) = Default::default();
        let mut control = Control { link, clock: now, ahead: Duration::ZERO, dials, probes, is_closing: false };
        control.run(worker, now..now);
        control
    }

    /// The process runs for this span of the simulation's time. It was frozen for any time since the last span.
    pub fn run(&mut self, worker: &mut Worker, span: Range<Time>) {
        self.clock = self.clock.max(span.start + self.ahead);
        let end = span.end + self.ahead;
        self.carry_out(worker);
        while let Some(timeout) = self.link.next_timeout().filter(|&timeout| timeout <= end) {
            self.clock = self.clock.max(timeout);
            self.link.handle_timeout(&mut worker.core, self.clock);
            self.carry_out(worker);
        }
        self.clock = end;
        for address in 0..ADDRESSES.len() {
            if let Some(dial) = self.dials[address].take_if(|dial| dial.deadline <= end) {
                self.link.handle_dial(&mut worker.core, dial.id, Err(DialError::Other("no answer".into())), end);
                self.carry_out(worker);
            }
        }
    }

    /// The addresses whose answer the worker waits for.
    pub fn dialled(&self) -> impl Iterator<Item = usize> {
        self.dials.iter().flatten().map(|dial| dial.id.address)
    }

    /// What the worker's hello to `address` says of its last leader.
    pub fn complaint(&self, address: usize) -> Option<Complaint> {
        self.dials[address].as_ref()?.complaint
    }

    /// Says whether the worker has turned to the leader at `address`.
    pub fn handle_answer(
        &mut self,
        worker: &mut Worker,
        address: usize,
        outcome: Result<ToWorker, DialError>,
        now: Time,
    ) -> bool {
        let dial = self.dials[address].take().expect("that address has been dialled");
        let leader = self.link.handle_dial(&mut worker.core, dial.id, outcome, now + self.ahead);
        if let Some(leader) = leader {
            self.link.attach(&mut worker.core, leader, worker.profile.clone());
        }
        self.run(worker, now..now);
        leader.is_some()
    }

    pub fn handle_message(&mut self, worker: &mut Worker, message: ToWorker, now: Time) {
        worker.is_condemned |= message == ToWorker::Diverged && !worker.core.is_orphaned();
        self.link.handle_message(&mut worker.core, message, now + self.ahead);
        self.run(worker, now..now);
    }

    /// The connection has ended. The worker dials again without waiting for the next tick.
    pub fn handle_closed(&mut self, worker: &mut Worker, now: Time) {
        self.link.handle_closed(&mut worker.core, "it closed the connection".into(), now + self.ahead);
        self.run(worker, now..now + MOMENT);
        self.ahead += MOMENT;
    }

    /// Whether the link has asked for its connection to be closed since the last call.
    pub fn take_closing(&mut self) -> bool {
        std::mem::take(&mut self.is_closing)
    }

    pub fn is_probing(&self) -> bool {
        !self.probes.is_empty()
    }

    pub fn end_probe(&mut self, worker: &mut Worker, peers: &Peers) {
        let suspects = self.probes.pop_front().expect("a probe is running");
        worker.core.probed(peers.probe(worker.core.own(), &suspects));
    }

    fn carry_out(&mut self, worker: &mut Worker) {
        while let Some(action) = self.link.poll_action() {
            match action {
                Action::Dial { id, complaint, patience } => {
                    self.dials[id.address] = Some(Dial { id, complaint, deadline: self.clock + patience });
                }
                Action::CancelDials => self.dials = Default::default(),
                Action::Close => self.is_closing = true,
                Action::GatherNews => self.link.handle_news(&mut worker.core, News::default(), self.clock),
                Action::Probe(suspects) => self.probes.push_back(suspects),
                Action::Itemize => worker.core.itemized(BTreeMap::from([("weights".into(), worker.flaw)])),
                Action::Stop | Action::AbortWorkWithLost | Action::KeepLinks(_) | Action::Log(..) => {}
            }
        }
    }
}
