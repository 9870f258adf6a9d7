//! The connection actor: one socket, its handshake, and the frames in both directions.

use std::io::ErrorKind;
use std::rc::Rc;
use std::time::Duration;

use actix::prelude::*;
use reknit_protocol::{
    Decoder, Dismissal, Hello, Intent, MAX_TO_COORDINATOR, MAX_TO_WORKER, Timeouts, ToCoordinator, ToWorker,
    check_name, encode, preamble,
};
use tokio::io::AsyncReadExt;
use tokio::net::TcpStream;
use tokio::net::tcp::{OwnedReadHalf, OwnedWriteHalf};

use super::job::{Event, Forget, JobActor};
use super::messages;
use super::registry::{Find, Found, Registry};
use crate::core::LinkId;

/// How long a closed link waits for the other side to read the last frames and close too.
const LINGER: Duration = Duration::from_secs(2);

pub struct Connection {
    link: LinkId,
    /// Dropping it ends the stream that the other side reads.
    writer: Option<Rc<OwnedWriteHalf>>,
    outbox: Vec<u8>,
    stalled: bool,
    closing: bool,
    job: Option<Addr<JobActor>>,
}

pub struct Deliver(pub ToWorker);
pub struct Close;
struct Attach(Addr<JobActor>);

messages!(Deliver => (), Close => (), Attach => ());

impl Connection {
    pub fn open(socket: TcpStream, link: LinkId, registry: Addr<Registry>, timeouts: Timeouts) {
        // Without it the link is slower, and still right.
        let _ = socket.set_nodelay(true);
        let (socket, writer) = socket.into_split();
        Connection::create(|ctx| {
            let mut reader = Reader { socket, decoder: Decoder::new(MAX_TO_COORDINATOR), link, own: ctx.address() };
            let writer = Some(Rc::new(writer));
            let mut this = Connection { link, writer, outbox: preamble(), stalled: false, closing: false, job: None };
            this.flush(ctx);
            let serve = async move { reader.serve(registry, timeouts).await };
            ctx.spawn(serve.into_actor(&this).map(|_, _, ctx: &mut Context<Self>| ctx.stop()));
            this
        });
    }

    fn flush(&mut self, ctx: &mut Context<Self>) {
        let Some(writer) = self.writer.clone().filter(|_| !self.stalled) else { return };
        while !self.outbox.is_empty() {
            match writer.try_write(&self.outbox) {
                Ok(written) => drop(self.outbox.drain(..written)),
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
        if self.outbox.len() > MAX_TO_WORKER {
            return ctx.stop();
        }
        encode(&message, &mut self.outbox);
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
    decoder: Decoder,
    link: LinkId,
    own: Addr<Connection>,
}

impl Reader {
    /// Runs until the link ends, which is when anything here gives `None`.
    async fn serve(&mut self, registry: Addr<Registry>, timeouts: Timeouts) -> Option<()> {
        let ToCoordinator::Hello(Hello { job, intent, .. }) = self.read_within(timeouts.silence).await? else {
            return None;
        };
        let found = match check_name("job's name", &job) {
            Ok(()) => registry.send(Find { job, create: intent == Intent::Work }).await.ok()?,
            Err(problem) => Found::Refused(problem),
        };
        let answer = match (found, intent) {
            (Found::Job(job, term), Intent::Work) => {
                self.own.send(Attach(job.clone())).await.ok()?;
                job.send(Event::Opened(self.link, self.own.clone())).await.ok()?;
                self.own.do_send(Deliver(ToWorker::Welcome { term, timeouts }));
                let report = self.read_within(timeouts.silence).await;
                return self.forward(&job, report.filter(|first| matches!(first, ToCoordinator::Report(_)))?).await;
            }
            (Found::Job(job, _), Intent::Died(worker)) => {
                job.do_send(Event::Died(worker));
                ToWorker::Done(Ok(()))
            }
            (Found::Job(job, _), Intent::Forget) => ToWorker::Done(job.send(Forget).await.ok()?),
            (Found::Refused(problem), Intent::Work) => ToWorker::Dismiss(Dismissal::Refused(problem)),
            (Found::Refused(problem), _) => ToWorker::Done(Err(problem)),
            (Found::Standby, _) => ToWorker::Standby,
        };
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
            let complain = |error: &_| tracing::info!("closing a connection: {error}");
            if let Some(message) = self.decoder.pop().inspect_err(complain).ok()? {
                return Some(message);
            }
            let size = self.socket.read(&mut buffer).await.ok().filter(|&size| size > 0)?;
            self.decoder.push(&buffer[..size]);
        }
    }
}
