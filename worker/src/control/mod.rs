//! The control actor: it finds the leader, feeds its messages to the core, and sends heartbeats. It runs on a native
//! thread of its own, so none of that waits for the program.

mod probe;
mod socket;
mod solo;
mod thread;

use std::collections::BTreeSet;
use std::os::fd::AsFd;
use std::sync::Arc;
use std::time::{Duration, Instant};

use actix::prelude::*;
use reknit_collectives::{LinkRules, Unshared};
use reknit_protocol::{
    Dismissal, Endpoint, FrameError, Hello, Intent, MAX_SHOWN_GROUPS, Security, Term, Timeouts, ToCoordinator,
    ToWorker, Trouble, View,
};
pub(crate) use socket::{Socket, SocketError};
pub(crate) use solo::Solo;
pub(crate) use thread::start;

use crate::Error;
use crate::checkpoint::Checkpoints;
use crate::station::{Station, Uplink};

const LONGEST_TICK: Duration = Duration::from_millis(100);
const REDIAL_PAUSE: Duration = Duration::from_millis(50);
/// Being out of touch is worth a warning after this long; a failover or a start in the wrong order is over by then.
const WARN_AFTER: Duration = Duration::from_secs(1);
/// How long a holder that is draining looks for a coordinator where none answers. SIGKILL may be seconds away.
const LAST_CALL: Duration = Duration::from_secs(1);

/// Sets up the link of a job of one worker.
fn go_solo(station: &Station) {
    let profile = Arc::new(station.config.profile(station.own, Endpoint::default()));
    station.update(|state| {
        state.uplink = Uplink::Solo(Solo::default());
        state.core.handle_welcome(solo::TERM, profile);
    });
}

struct Control {
    station: Arc<Station>,
    timeouts: Timeouts,
    reader: Option<SpawnHandle>,
    /// How many leaders have welcomed this worker.
    welcomes: u64,
    /// One try to connect for each address, while a leader is looked for.
    dialers: Vec<Option<SpawnHandle>>,
    /// The addresses whose latest answer was in another protocol, or another version of it.
    foreign: BTreeSet<usize>,
    /// How long no leader has been heard. It is summed over ticks, so time in which this process was frozen is left out.
    silence: Duration,
    since_heartbeat: Duration,
    last_error: String,
    warned: bool,
    name_refused: Option<Instant>,
    waiting: Option<Arc<str>>,
    /// The leader's position among the addresses, and its term.
    leader: Option<(usize, Term)>,
    /// Whether that address has been seen to lead to it no more.
    leader_is_gone: bool,
    /// Whether it cannot reach its store, and so may have been replaced.
    leader_is_cut_off: bool,
    endpoint: Endpoint,
    /// Whether a standby has answered since the leader was last heard, and so may be about to take over.
    has_standby: bool,
    /// The subgroups, the last checkpoint and the trouble with checkpoints that this leader has been told of.
    told: (Vec<String>, Option<Instant>, Option<Trouble>),
    /// What has been logged of a checkpoint directory that hangs.
    hang: Option<String>,
}

impl Control {
    pub fn new(station: Arc<Station>) -> Control {
        Control {
            dialers: Vec::new(),
            foreign: BTreeSet::new(),
            station,
            timeouts: Timeouts::default(),
            reader: None,
            welcomes: 0,
            silence: Duration::ZERO,
            since_heartbeat: Duration::ZERO,
            last_error: "no answer".into(),
            warned: false,
            name_refused: None,
            waiting: None,
            leader: None,
            leader_is_gone: false,
            leader_is_cut_off: false,
            endpoint: Endpoint::default(),
            has_standby: false,
            told: Default::default(),
            hang: None,
        }
    }

    fn fail(&mut self, error: Error, ctx: &mut Context<Self>) {
        let text = error.to_string();
        if self.station.update(|state| {
            state.core.lose_job(error);
            state.core.is_orphaned()
        }) {
            tracing::warn!("{}: saves its state at the next step, and ends: {text}", self.station.config.name);
        }
        ctx.stop();
    }

    fn seek(&mut self, pause: Duration, ctx: &mut Context<Self>) {
        if self.dialers.is_empty() {
            self.dialers = vec![None; self.station.config.coordinators.len()];
            (0..self.dialers.len()).for_each(|index| self.dial(index, pause, ctx));
        }
    }

    fn stop_seeking(&mut self, ctx: &mut Context<Self>) {
        self.dialers.drain(..).flatten().for_each(|dialer| _ = ctx.cancel_future(dialer));
    }

    fn dial(&mut self, index: usize, pause: Duration, ctx: &mut Context<Self>) {
        let station = self.station.clone();
        let pause = tokio::time::sleep(pause).into_actor(self);
        let open = pause.then(move |(), this, _| {
            let mut hello = Hello::new(&station.config.job, Intent::Work);
            if this.leader_is_gone || this.silence >= this.timeouts.silence {
                hello.complaint = station.with(|core| core.complaint(this.leader_is_gone));
            }
            let patience = this.timeouts.silence.max(Duration::from_secs(1));
            async move { Socket::open(&station.config.coordinators[index], &station.security, hello, patience).await }
                .into_actor(this)
        });
        let dialer = open.map(move |outcome, this, ctx| {
            let Some(slot) = this.dialers.get_mut(index) else { return };
            *slot = None;
            let address = this.station.config.coordinators[index].clone();
            if this.reader.is_none() && this.leader.is_some_and(|(leader, _)| leader == index) {
                let gone =
                    outcome.as_ref().map_or_else(SocketError::is_refusal, |(_, answer)| *answer == ToWorker::Standby);
                if !std::mem::replace(&mut this.leader_is_gone, gone) && gone {
                    this.stop_seeking(ctx);
                    return this.seek(Duration::ZERO, ctx);
                }
            }
            let pause = match this.silence < WARN_AFTER {
                true if this.reader.is_some() && this.silence < this.timeouts.silence => 5 * REDIAL_PAUSE,
                true if this.leader_is_gone => REDIAL_PAUSE / 5,
                _ => REDIAL_PAUSE,
            };
            match outcome {
                Err(SocketError::Frame(FrameError::Stranger | FrameError::Version(..))) => this.foreign.insert(index),
                _ => this.foreign.remove(&index),
            };
            this.has_standby |= matches!(outcome, Ok((_, ToWorker::Standby)));
            this.last_error = match outcome {
                // The leader that it has is only cut off from its store, and has no successor yet.
                Ok((_, ToWorker::Welcome { term, .. }))
                    if this.reader.is_some()
                        && this.silence < this.timeouts.silence
                        && this.leader.is_some_and(|(_, own)| own == term) =>
                {
                    return;
                }
                Ok((socket, ToWorker::Welcome { term, timeouts })) if this.station.with(|core| core.accepts(term)) => {
                    this.leader = Some((index, term));
                    return this.attach(socket, term, timeouts, ctx);
                }
                Ok((_, ToWorker::Dismiss(dismissal))) => return this.fail(dismissal.into(), ctx),
                Ok((_, ToWorker::Welcome { .. })) => "it leads in an earlier term than this worker has seen".into(),
                Ok(_) => "it is a standby, and the leader is not among the addresses given or not up".into(),
                Err(SocketError::Frame(error))
                    if this.foreign.len() == this.dialers.len() && !this.station.with(|core| core.is_placed()) =>
                {
                    return this
                        .fail(Error::Unreachable(format!("cannot use the coordinator at {address}: {error}")), ctx);
                }
                Err(SocketError::Frame(
                    error @ (FrameError::TokenNeeded | FrameError::PeerHasNoToken | FrameError::WrongToken),
                )) if !this.station.with(|core| core.is_placed()) => {
                    return this.fail(Error::Refused(format!("cannot use the coordinator at {address}: {error}")), ctx);
                }
                Err(error) => error.to_string(),
            };
            this.dial(index, pause, ctx);
        });
        self.dialers[index] = Some(ctx.spawn(dialer));
    }

    /// Turns to a leader that has welcomed this worker. Only now is a silent earlier link given up.
    fn attach(&mut self, socket: Socket, term: Term, timeouts: Timeouts, ctx: &mut Context<Self>) {
        let Station { config, mesh, own, .. } = &*self.station;
        let (encrypted, insecure) = {
            let channel = socket.channel.lock();
            (channel.is_encrypted(), channel.peer_is_insecure() || config.insecure)
        };
        let security = Security { tls: encrypted, insecure, ..self.station.security.clone() };
        mesh.set_rules(LinkRules { security: security.clone(), timeout: timeouts.silence.max(Duration::from_secs(1)) });
        let prepare = || -> std::io::Result<_> {
            let ip = config.advertise.unwrap_or(socket.stream.local_addr()?.ip().to_canonical());
            security.check_listener(ip).map_err(std::io::Error::other)?;
            let endpoint = mesh.listen(ip).map_err(|error| std::io::Error::other(format!("{ip}: {error}")))?;
            Ok((Arc::new(config.profile(*own, endpoint)), socket.stream.as_fd().try_clone_to_owned()?))
        };
        let (profile, writer) = match prepare() {
            Ok(prepared) => prepared,
            Err(error) => return self.fail(Error::system("listen for other workers", error), ctx),
        };
        (self.endpoint, self.leader_is_gone, self.leader_is_cut_off) = (profile.endpoint.clone(), false, false);
        self.station.update(|state| {
            (state.uplink, state.timeouts) =
                (Uplink::Socket { socket: Unshared::new(writer.into()), channel: socket.channel.clone() }, timeouts);
            state.core.handle_welcome(term, profile);
        });
        (self.timeouts, self.told) = (timeouts, Default::default());
        self.station.gpu.iter().for_each(|gpu| gpu.set_abort_patience(2 * timeouts.silence));
        self.station.checkpoints.iter().for_each(|checkpoints| checkpoints.set_timeouts(timeouts));
        self.heard(ctx);
        self.reader.take().map(|reader| ctx.cancel_future(reader));
        self.welcomes += 1;
        self.read(socket, ctx);
    }

    fn read(&mut self, mut socket: Socket, ctx: &mut Context<Self>) {
        let (next, welcomes) = (async move { (socket.read().await, socket) }, self.welcomes);
        self.reader = Some(ctx.spawn(next.into_actor(self).map(move |(message, socket), this, ctx| match message {
            // Actix may poll a cancelled reader once more, and its message is from an earlier leader.
            _ if welcomes != this.welcomes => {}
            Ok(ToWorker::Dismiss(Dismissal::NameInUse(reason))) => this.wait_for_name(reason, ctx),
            Ok(message) => {
                this.handle(message, ctx);
                this.read(socket, ctx);
            }
            Err(error) => this.detach(error.to_string(), ctx),
        })));
    }

    fn detach(&mut self, why: String, ctx: &mut Context<Self>) {
        let ended = self.station.update(|state| {
            state.uplink = Uplink::Down;
            state.core.handle_disconnect();
            state.core.end().is_some() || state.core.is_orphaned()
        });
        (self.reader, self.last_error, self.silence) = (None, why, Duration::ZERO);
        self.stop_seeking(ctx);
        if ended { ctx.stop() } else { self.seek(REDIAL_PAUSE / 5, ctx) }
    }

    /// The name's owner may be a dead process that the coordinator is about to give up on.
    fn wait_for_name(&mut self, reason: String, ctx: &mut Context<Self>) {
        if self.name_refused.get_or_insert_with(Instant::now).elapsed() > self.timeouts.silence * 6 / 5 {
            return self.fail(Error::Refused(reason), ctx);
        }
        self.detach(reason, ctx);
    }

    fn heard(&mut self, ctx: &mut Context<Self>) {
        (self.silence, self.has_standby) = (Duration::ZERO, false);
        if self.leader_is_cut_off {
            self.seek(Duration::ZERO, ctx)
        } else {
            self.stop_seeking(ctx)
        }
        if std::mem::take(&mut self.warned) {
            tracing::info!("{}: reached the coordinator", self.station.config.name);
        }
    }

    fn handle(&mut self, message: ToWorker, ctx: &mut Context<Self>) {
        if let ToWorker::Heartbeat { cut_off, .. } = message {
            self.leader_is_cut_off = cut_off && self.station.config.coordinators.len() > 1;
        }
        self.heard(ctx);
        if let ToWorker::Probe(suspects) = &message {
            return probe::start(self.station.clone(), self.endpoint.clone(), suspects);
        }
        if message == ToWorker::Itemize {
            let items = self.station.upkeep.lock().digests.items();
            return self.station.update(|state| state.send(&ToCoordinator::Itemized(items)));
        }
        if let ToWorker::Heartbeat { waiting, stalled, .. } = message {
            if stalled && self.station.with(|core| core.is_draining() && core.can_save()) {
                return self.fail(Error::Unreachable("the coordinator cannot reach its store".into()), ctx);
            }
            if let Some(reason) = waiting.as_ref().filter(|_| waiting != self.waiting) {
                tracing::info!("{}: {reason}", self.station.config.name);
            }
            self.waiting = waiting;
            return;
        }
        let (dropped, view_changes) =
            (message == ToWorker::Candidate, matches!(message, ToWorker::View(_) | ToWorker::Seated { .. }));
        let may_lose = dropped || view_changes || matches!(message, ToWorker::Lost(_));
        let (was, view) = self.station.update(|state| {
            let was = state.core.view().cloned();
            state.core.handle_message(message);
            (was, state.core.view().cloned())
        });
        if let Some(gpu) = self.station.gpu.as_ref().filter(|_| may_lose) {
            let live = self.station.with(|core| core.live_seats());
            gpu.retain(|seat| live.contains(seat));
        }
        if let Some(was) = was.filter(|_| dropped) {
            tracing::warn!("{}: was dropped from the job, and will join it again", self.station.config.name);
            self.station.mesh.retain(&View { id: was.id, members: Vec::new() });
        } else if let Some(view) = view.filter(|_| view_changes) {
            self.station.mesh.retain(&view);
        }
    }

    fn send_news(&mut self) {
        let groups = self.station.subgroups.lock().keys().take(MAX_SHOWN_GROUPS).cloned().collect();
        let checkpoints = self.station.checkpoints.as_ref();
        let trouble =
            self.hang.clone().map(Trouble::Hung).or(checkpoints.and_then(Checkpoints::failure).map(Trouble::Error));
        let news = (groups, checkpoints.and_then(Checkpoints::written), trouble);
        if news != self.told {
            let (groups, written, trouble) = news.clone();
            let checkpoint_age = written.map(|written| written.elapsed());
            self.station.update(|state| state.send(&ToCoordinator::News { groups, checkpoint_age, trouble }));
            self.told = news;
        }
    }

    fn tick(&mut self, ctx: &mut Context<Self>) {
        let period = self.timeouts.heartbeat();
        let tick = period.min(LONGEST_TICK);
        ctx.run_later(tick, Self::tick);
        let hang = self.station.checkpoints.as_ref().and_then(Checkpoints::hang);
        if let Some(hang) = hang.as_ref().filter(|_| self.hang.is_none()) {
            tracing::error!("{}: {hang}; training goes on without checkpoints", self.station.config.name);
        }
        self.hang = hang;
        self.since_heartbeat += tick;
        if self.since_heartbeat >= period {
            self.since_heartbeat = Duration::ZERO;
            self.station.update(|state| state.send(&ToCoordinator::Heartbeat));
            self.send_news();
        }

        let config = &self.station.config;
        let limit = match self.station.with(|core| (core.is_placed(), core.is_draining(), core.can_save())) {
            (false, ..) => config.connect_timeout,
            (_, false, _) => self.timeouts.step,
            (.., true) if !self.has_standby && self.reader.is_none() => LAST_CALL,
            (.., true) if !self.has_standby => self.timeouts.silence + LAST_CALL,
            // Whoever sent SIGTERM will not wait long. This is time enough for a standby to take over.
            _ => self.timeouts.step.min(3 * self.timeouts.silence),
        };
        let suspect = self.reader.is_none() || self.silence >= self.timeouts.silence;
        let problem = |error: &str| format!("cannot reach a coordinator at {}: {error}", config.coordinators.join(","));
        if suspect && self.silence >= limit {
            let text = format!(
                "{}; gave up after {limit:?}. Check --coordinator, and that it is running",
                problem(&self.last_error)
            );
            return self.fail(Error::Unreachable(text), ctx);
        }
        if suspect && self.silence >= WARN_AFTER && limit > 2 * WARN_AFTER && !std::mem::replace(&mut self.warned, true)
        {
            tracing::warn!("{}: {}; trying for up to {limit:?}", config.name, problem(&self.last_error));
        }
        self.silence += tick;
        if suspect {
            if self.silence < self.timeouts.silence + 2 * tick && self.leader_is_cut_off && self.reader.is_some() {
                self.stop_seeking(ctx);
            }
            self.seek(Duration::ZERO, ctx);
        }
    }
}

impl Actor for Control {
    type Context = Context<Self>;

    fn started(&mut self, ctx: &mut Context<Self>) {
        self.tick(ctx);
    }
}
