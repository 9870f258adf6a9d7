//! Light workers: all on one thread, each with a real connection on which it speaks the whole protocol.

use std::cell::{Cell, RefCell};
use std::rc::Rc;
use std::sync::Arc;
use std::time::Duration;

use reknit_protocol::*;
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::TcpStream;
use tokio::sync::{Notify, watch};

/// What the workers have seen together.
pub struct Crowd {
    pub size: usize,
    pub bytes: Cell<[u64; 2]>,
    /// The latest commit that any has heard of: its step, and the next plan's view and members.
    pub latest: Cell<(u64, u64, u32)>,
    pub changed: Notify,
    /// While it is false, workers hold back their votes.
    pub running: watch::Sender<bool>,
    /// The next worker to vote declares this.
    pub declaration: RefCell<Option<Descriptor>>,
    /// The last long frame, and its message.
    decoded: RefCell<Option<(Vec<u8>, ToWorker)>>,
}

impl Crowd {
    pub fn new(size: usize) -> Rc<Crowd> {
        let (bytes, latest, changed, declaration, decoded) = Default::default();
        Rc::new(Crowd { size, bytes, latest, changed, running: watch::Sender::new(true), declaration, decoded })
    }

    pub async fn until(&self, wanted: impl Fn((u64, u64, u32)) -> bool) {
        while !wanted(self.latest.get()) {
            tokio::time::timeout(Duration::from_secs(60), self.changed.notified()).await.expect("the job has stopped");
        }
    }

    /// Takes a whole message off `inbox`. Each worker receives the whole view, but real ones decode it on a machine of
    /// their own, so here that is done once and the others' bytes are compared.
    fn pop(&self, inbox: &mut Vec<u8>) -> Option<ToWorker> {
        let frame = inbox.get(..4 + u32::from_le_bytes(*inbox.first_chunk()?) as usize)?;
        let decode = || decode::<ToWorker>(&frame[4..]).expect("the frame is valid").expect("the message is known");
        let mut decoded = self.decoded.borrow_mut();
        let message = match &*decoded {
            _ if frame.len() < 1024 => decode(),
            Some((bytes, message)) if bytes == frame => message.clone(),
            _ => decoded.insert((frame.into(), decode())).1.clone(),
        };
        inbox.drain(..frame.len());
        inbox.shrink_to(inbox.len().max(1024));
        Some(message)
    }

    fn count(&self, direction: usize, bytes: usize) {
        let mut totals = self.bytes.get();
        totals[direction] += bytes as u64;
        self.bytes.set(totals);
    }
}

struct Worker {
    crowd: Rc<Crowd>,
    channel: Channel,
    profile: Arc<Profile>,
    next: Position,
    since: Option<ViewId>,
    has_reported: bool,
}

impl Worker {
    fn send(&mut self, message: &ToCoordinator) {
        let mut frame = Vec::with_capacity(128);
        encode(message, &mut frame);
        self.channel.send(&frame);
        self.crowd.count(0, frame.len());
    }

    fn enter(&mut self) {
        let entry = Entry { position: self.next, settings: Arc::default() };
        self.send(&ToCoordinator::Enter {
            entry,
            since: self.since,
            saved: None,
            trail: Arc::default(),
            first_state: None,
            prepares: false,
        });
    }

    fn vote(&mut self, plan: &Plan) {
        if let Some(descriptor) = self.crowd.declaration.take() {
            let key = ShapeKey { group: "world".into(), name: "boxes".into() };
            self.send(&ToCoordinator::Declare(vec![(key, descriptor)]));
        }
        let time = Duration::from_millis(300);
        let spent = Spent { compute: time, communication: time, waiting: time };
        let effort = Effort {
            batches: 1,
            samples: 32,
            compute: time,
            audit: plan.audit.then_some((1, time)),
            spent,
            site: 0,
            disk: None,
        };
        let ballot = Ballot::Yes { position: self.next, settings: u64::MAX, effort };
        self.send(&ToCoordinator::Vote { attempt: plan.attempt, ballot });
    }

    /// Returns a plan that needs a vote.
    fn handle(&mut self, message: ToWorker) -> Option<Plan> {
        match message {
            ToWorker::Welcome { .. } => {
                self.has_reported = true;
                let policy = Policy { start: self.crowd.size as u32, ..Policy::default() };
                let (profile, memory) = (self.profile.clone(), Memory::default());
                self.send(&ToCoordinator::Report(Report {
                    keeping: Default::default(),
                    offered: None,
                    profile,
                    policy,
                    memory,
                    draining: false,
                    checkpoints: None,
                    first_state: None,
                }));
            }
            ToWorker::Seated { view, .. } => {
                assert_eq!(view.members.len(), self.crowd.size);
                self.since = Some(view.id);
                self.enter();
            }
            ToWorker::Plan(plan) => return Some(plan),
            ToWorker::Verdict { attempt, committed, next } => {
                self.next.index += u64::from(committed);
                assert_eq!(self.next.index, attempt.step.0 + u64::from(committed), "workers disagree on the step");
                match &next {
                    None => self.enter(),
                    Some(plan) if self.next.index > self.crowd.latest.get().0 => {
                        self.crowd.latest.set((self.next.index, plan.view.0, plan.share.total));
                        self.crowd.changed.notify_one();
                    }
                    Some(_) => {}
                }
                return next;
            }
            ToWorker::View(_) | ToWorker::Lost(_) | ToWorker::Heartbeat { .. } => {}
            other => panic!("{} did not expect {other:?}", self.profile.id.name),
        }
        None
    }
}

pub async fn work(crowd: Rc<Crowd>, address: String, number: usize) -> std::io::Result<()> {
    let mut stream = TcpStream::connect(address).await?;
    stream.set_nodelay(true)?;
    let profile = Arc::new(Profile {
        id: WorkerId { name: format!("w{number:04}-3fa91c"), incarnation: Incarnation(fastrand::u64(..)) },
        labels: [("node".into(), format!("node-{:03}", number / 8))].into(),
        endpoint: Endpoint { tcp: Some(stream.local_addr()?), local: None },
        replica: None,
    });
    let (channel, mut running) = (Channel::dial(Purpose::Control, &Security::default()), crowd.running.subscribe());
    let mut worker = Worker { crowd, channel, profile, next: Position::default(), since: None, has_reported: false };
    let (mut inbox, mut buffer, mut plan) = (Vec::new(), vec![0; 16 << 10], None);
    let mut heartbeat = tokio::time::interval(Duration::from_secs(1));
    let mut hello = Some(Hello::new("scale", Intent::Work));
    loop {
        if let Some(hello) = hello.take_if(|_| worker.channel.is_open()) {
            worker.send(&ToCoordinator::Hello(hello));
        }
        while let Some(message) = worker.crowd.pop(&mut inbox) {
            plan = worker.handle(message).or(plan);
        }
        if let Some(plan) = plan.take() {
            running.wait_for(|running| *running).await.map_err(std::io::Error::other)?;
            worker.vote(&plan);
        }
        stream.write_all(&worker.channel.outgoing).await?;
        worker.channel.outgoing.clear();
        let size = tokio::select! {
            biased;
            size = stream.read(&mut buffer) => size?,
            _ = heartbeat.tick(), if worker.has_reported => {
                worker.send(&ToCoordinator::Heartbeat);
                continue;
            }
        };
        assert!(size > 0, "{} was dropped", worker.profile.id.name);
        worker.crowd.count(1, size);
        worker
            .channel
            .receive(&buffer[..size], |plain| inbox.extend_from_slice(plain))
            .map_err(std::io::Error::other)?;
    }
}
