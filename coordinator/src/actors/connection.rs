//! The connection actor: one socket, its handshake, and the frames that come in.

use std::rc::Rc;
use std::sync::Arc;
use std::time::{Duration, Instant};

use actix::prelude::*;
use reknit_protocol::{
    Channel, Decoder, Dismissal, FrameError, Hello, Incarnation, Intent, MAX_TO_COORDINATOR, Purpose, Security,
    Timeouts, ToCoordinator, ToWorker, check_name,
};
use tokio::io::AsyncReadExt;
use tokio::net::TcpStream;
use tokio::net::tcp::OwnedReadHalf;

use super::election::{Complain, Election};
use super::job::{Event, Forget, IsSeated, JobActor};
use super::lobby::{Lobby, Place};
use super::outbox::{Frame, Outbox};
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

pub struct Connection;

impl Connection {
    pub fn open(socket: TcpStream, link: LinkId, reception: Rc<Reception>) {
        // Without it the link is slower, and still right.
        let _ = socket.set_nodelay(true);
        let (socket, writer) = socket.into_split();
        Connection::create(|ctx| {
            let outbox = Outbox::new(writer, Channel::accept(Purpose::Control, &reception.security));
            let (decoder, place) = (Decoder::new(MAX_TO_COORDINATOR), reception.lobby.enter(link));
            let mut reader = Reader { socket, outbox: outbox.clone(), decoder, link, job: None, reception };
            let serve = async move {
                tokio::select! {
                    biased;
                    _ = reader.serve(place) => {}
                    () = outbox.serve(LINGER) => {}
                }
            };
            ctx.spawn(serve.into_actor(&Connection).map(|(), _, ctx: &mut Context<Self>| ctx.stop()));
            Connection
        });
    }
}

impl Actor for Connection {
    type Context = Context<Self>;
}

/// The answer to the notice of a death. Until a view without the worker is stored, a later leader would wait for it.
async fn once_unseated(job: &Addr<JobActor>, worker: Incarnation) -> ToWorker {
    loop {
        match job.send(IsSeated(worker)).await {
            Ok(true) => tokio::time::sleep(Duration::from_millis(10)).await,
            Ok(false) => return ToWorker::Done(Ok(())),
            Err(_) => return ToWorker::Standby,
        }
    }
}

struct Reader {
    socket: OwnedReadHalf,
    outbox: Arc<Outbox>,
    reception: Rc<Reception>,
    decoder: Decoder,
    link: LinkId,
    job: Option<Addr<JobActor>>,
}

impl Drop for Reader {
    fn drop(&mut self) {
        self.job.iter().for_each(|job| job.do_send(Event::Closed(self.link)));
    }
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
                self.job = Some(job.clone());
                job.send(Event::Opened(self.link, self.outbox.clone())).await.ok()?;
                self.outbox.send(Frame::new(&ToWorker::Welcome { term, timeouts }));
                let report = self.read_within(timeouts.silence.min(HANDSHAKE)).await;
                return self.forward(&job, report.filter(|first| matches!(first, ToCoordinator::Report(_)))?).await;
            }
            (Found::Job(job, _), Intent::Died(worker)) => {
                job.do_send(Event::Died(worker));
                tokio::time::timeout(HANDSHAKE, once_unseated(&job, worker)).await.ok()?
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
        self.outbox.send(Frame::new(&answer));
        self.outbox.close();
        loop {
            self.read().await?;
        }
    }

    /// Hands messages to the job. If it has not yet taken those before, no more are read until it has taken all.
    async fn forward(&mut self, job: &Addr<JobActor>, mut first: ToCoordinator) -> Option<()> {
        let receipt = Arc::new(());
        loop {
            let mut batch = vec![first];
            while let Some(message) = self.decoder.pop().inspect_err(|error| self.log_refusal(error)).ok()? {
                batch.push(message);
            }
            let is_behind = Arc::strong_count(&receipt) > 1;
            let event = Event::Messages(self.link, batch, receipt.clone());
            match is_behind {
                true => job.send(event).await.ok()?,
                // Waiting for an answer would wake this actor once more for each vote.
                false => job.connected().then(|| job.do_send(event))?,
            }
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
            let take = |channel: &mut Channel| channel.receive(&buffer[..size], |plain| self.decoder.push(plain));
            let received = self.outbox.with_channel(take);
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
