//! The connection actor: one socket, its handshake, and the frames in both directions.

use std::cell::RefCell;
use std::io::ErrorKind;
use std::rc::Rc;
use std::time::{Duration, Instant};

use actix::prelude::*;
use reknit_protocol::{
    Channel, Decoder, Dismissal, FrameError, Hello, Intent, MAX_TO_COORDINATOR, MAX_TO_WORKER, Purpose, Security,
    Timeouts, ToCoordinator, ToWorker, check_name, encode,
};
use tokio::io::AsyncReadExt;
use tokio::net::TcpStream;
use tokio::net::tcp::{OwnedReadHalf, OwnedWriteHalf};

use super::election::{Complain, Election};
use super::job::{Event, Forget, JobActor};
use super::lobby::{Lobby, Place};
use super::messages;
use super::registry::{DrainWorker, Find, Found, GetStatus, Registry};
use crate::core::LinkId;

/// What all connections share.
pub struct Reception {
    pub registry: Addr<Registry>,
    pub election: Addr<Election>,
    pub timeouts: Timeouts,
    pub security: Security,
    pub lobby: Lobby,
    /// When a refusal was last logged. Strangers must not be able to flood the log.
    pub refused: std::cell::Cell<Option<Instant>>,
}

/// A connection has this long to say who it is, even if workers may be silent for longer.
const HANDSHAKE: Duration = Duration::from_secs(10);
/// How long a closed link waits for the other side to read the last frames and close too.
const LINGER: Duration = Duration::from_secs(2);

pub struct Connection {
    link: LinkId,
    /// Dropping it ends the stream that the other side reads.
    writer: Option<Rc<OwnedWriteHalf>>,
    channel: Rc<RefCell<Channel>>,
    stalled: bool,
    closing: bool,
    job: Option<Addr<JobActor>>,
}

pub struct Deliver(pub ToWorker);
pub struct Close;
struct Attach(Addr<JobActor>);
struct Flush;

messages!(Deliver => (), Close => (), Attach => (), Flush => ());

impl Connection {
    pub fn open(socket: TcpStream, link: LinkId, reception: Rc<Reception>) {
        // Without it the link is slower, and still right.
        let _ = socket.set_nodelay(true);
        let (socket, writer) = socket.into_split();
        Connection::create(|ctx| {
            let channel = Rc::new(RefCell::new(Channel::accept(Purpose::Control, &reception.security)));
            let (decoder, place) = (Decoder::new(MAX_TO_COORDINATOR), reception.lobby.enter(link));
            let mut reader = Reader { socket, channel: channel.clone(), decoder, link, own: ctx.address(), reception };
            let writer = Some(Rc::new(writer));
            let mut this = Connection { link, writer, channel, stalled: false, closing: false, job: None };
            this.flush(ctx);
            let serve = async move { reader.serve(place).await };
            ctx.spawn(serve.into_actor(&this).map(|_, _, ctx: &mut Context<Self>| ctx.stop()));
            this
        });
    }

    fn flush(&mut self, ctx: &mut Context<Self>) {
        let Some(writer) = self.writer.clone().filter(|_| !self.stalled) else { return };
        let channel = self.channel.clone();
        let outbox = &mut channel.borrow_mut().outgoing;
        while !outbox.is_empty() {
            match writer.try_write(outbox) {
                Ok(written) => drop(outbox.drain(..written)),
                Err(error) if error.kind() == ErrorKind::WouldBlock => {
                    self.stalled = true;
                    ctx.spawn(async move { writer.writable().await }.into_actor(self).map(|_, this, ctx| {
                        this.stalled = false;
                        this.flush(ctx);
                    }));
                    return;
                }
                Err(_) => return ctx.stop(),
            }
        }
        if self.closing {
            self.writer = None;
        }
    }
}

impl Actor for Connection {
    type Context = Context<Self>;

    fn stopped(&mut self, _: &mut Context<Self>) {
        self.job.iter().for_each(|job| job.do_send(Event::Closed(self.link)));
    }
}

impl Handler<Deliver> for Connection {
    type Result = ();

    fn handle(&mut self, Deliver(message): Deliver, ctx: &mut Context<Self>) {
        if self.channel.borrow().outgoing.len() > MAX_TO_WORKER {
            return ctx.stop();
        }
        let mut frame = Vec::with_capacity(128);
        encode(&message, &mut frame);
        self.channel.borrow_mut().send(&frame);
        self.flush(ctx);
    }
}

impl Handler<Flush> for Connection {
    type Result = ();

    fn handle(&mut self, _: Flush, ctx: &mut Context<Self>) {
        self.flush(ctx);
    }
}

impl Handler<Close> for Connection {
    type Result = ();

    fn handle(&mut self, _: Close, ctx: &mut Context<Self>) {
        self.closing = true;
        self.flush(ctx);
        ctx.run_later(LINGER, |_, ctx| ctx.stop());
    }
}

impl Handler<Attach> for Connection {
    type Result = ();

    fn handle(&mut self, Attach(job): Attach, _: &mut Context<Self>) {
        self.job = Some(job);
    }
}

struct Reader {
    socket: OwnedReadHalf,
    channel: Rc<RefCell<Channel>>,
    reception: Rc<Reception>,
    decoder: Decoder,
    link: LinkId,
    own: Addr<Connection>,
}

impl Reader {
    /// Runs until the link ends, which is when anything here gives `None`.
    async fn serve(&mut self, mut place: Place) -> Option<()> {
        let reception = self.reception.clone();
        let Reception { registry, election, timeouts, .. } = &*reception;
        let timeouts = *timeouts;
        let hello = tokio::select! {
            biased;
            hello = self.read_within(timeouts.silence.min(HANDSHAKE)) => hello?,
            _ = &mut place.evicted => return None,
        };
        drop(place);
        let ToCoordinator::Hello(Hello { job: name, intent, complaint, .. }) = hello else { return None };
        let found = match (check_name("job's name", &name), &intent) {
            (_, Intent::Drain(worker)) => {
                let outcome = registry.send(DrainWorker { job: name, worker: worker.clone() }).await.ok()?;
                return self.answer(outcome.map_or(ToWorker::Standby, ToWorker::Done)).await;
            }
            (_, Intent::Status) => {
                let status = Some(registry.send(GetStatus { history: name }).await.ok()?).filter(|own| own.leader);
                let json = status.and_then(|status| serde_json::to_string(&status).ok());
                return self.answer(json.map_or(ToWorker::Standby, ToWorker::Status)).await;
            }
            (Ok(()), _) => registry.send(Find { job: name.clone(), create: intent == Intent::Work }).await.ok()?,
            (Err(problem), _) => Found::Refused(problem),
        };
        let answer = match (found, intent) {
            (Found::Job(job, term), Intent::Work) => {
                self.own.send(Attach(job.clone())).await.ok()?;
                job.send(Event::Opened(self.link, self.own.clone())).await.ok()?;
                self.own.do_send(Deliver(ToWorker::Welcome { term, timeouts }));
                let report = self.read_within(timeouts.silence.min(HANDSHAKE)).await;
                return self.forward(&job, report.filter(|first| matches!(first, ToCoordinator::Report(_)))?).await;
            }
            (Found::Job(job, _), Intent::Died(worker)) => {
                job.do_send(Event::Died(worker));
                ToWorker::Done(Ok(()))
            }
            (Found::Job(job, _), _) => ToWorker::Done(job.send(Forget).await.ok()?),
            (Found::Refused(problem), Intent::Work) => ToWorker::Dismiss(Dismissal::Refused(problem)),
            (Found::Refused(problem), _) => ToWorker::Done(Err(problem)),
            (Found::Standby, _) => {
                if let Some(complaint) = complaint {
                    let _ = election.try_send(Complain(name, complaint));
                }
                ToWorker::Standby
            }
        };
        self.answer(answer).await
    }

    async fn answer(&mut self, answer: ToWorker) -> Option<()> {
        self.own.do_send(Deliver(answer));
        self.own.do_send(Close);
        loop {
            self.read().await?;
        }
    }

    /// Hands messages to the job, and reads no more until it has taken them.
    async fn forward(&mut self, job: &Addr<JobActor>, mut first: ToCoordinator) -> Option<()> {
        loop {
            let mut batch = vec![first];
            while let Some(message) = self.decoder.pop().ok()? {
                batch.push(message);
            }
            job.send(Event::Messages(self.link, batch)).await.ok()?;
            first = self.read().await?;
        }
    }

    async fn read_within(&mut self, limit: Duration) -> Option<ToCoordinator> {
        tokio::time::timeout(limit, self.read()).await.ok()?
    }

    async fn read(&mut self) -> Option<ToCoordinator> {
        let mut buffer = [0; 1024];
        loop {
            if let Some(message) = self.decoder.pop().inspect_err(|error| self.log_refusal(error)).ok()? {
                return Some(message);
            }
            let size = self.socket.read(&mut buffer).await.ok().filter(|&size| size > 0)?;
            let was_open = self.channel.borrow().is_open();
            let received = self.channel.borrow_mut().receive(&buffer[..size], |plain| self.decoder.push(plain));
            if !was_open {
                self.own.send(Flush).await.ok()?;
            }
            received.inspect_err(|error| self.log_refusal(error)).ok()?;
        }
    }

    fn log_refusal(&self, error: &FrameError) {
        if self.reception.refused.get().is_none_or(|last| last.elapsed().as_secs() >= 1) {
            self.reception.refused.set(Some(Instant::now()));
            let peer = self.socket.peer_addr().map(|address| address.to_string()).unwrap_or_default();
            tracing::warn!("refused a connection from {peer}: {error}");
        }
    }
}
