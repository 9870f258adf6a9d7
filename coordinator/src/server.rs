//! Starts a coordinator on a thread of its own.

use std::io;
use std::net::{SocketAddr, TcpListener};
use std::rc::Rc;
use std::sync::mpsc;
use std::thread::{self, JoinHandle};
use std::time::{Duration, Instant};

use actix::prelude::*;
use reknit_protocol::Timeouts;
use tokio::sync::oneshot;

use crate::actors::{Connection, Election, Excuse, GetStatus, Registry, Resign, Round, Status, StoreActor};
use crate::core::LinkId;
use crate::metrics::Metrics;
use crate::store::{EtcdStore, MemoryStore, Store, StoreError};

/// How a coordinator is set up. The default is for one machine: free loopback ports, and views kept in memory.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Options {
    /// `HOST:PORT` for workers.
    pub listen: String,
    /// `HOST:PORT` for metrics, health and status.
    pub http: String,
    /// etcd's client URLs. With none, views are kept in memory.
    pub etcd: Vec<String>,
    /// Coordinators that share a prefix in one etcd are replicas of each other.
    pub etcd_prefix: String,
    pub timeouts: Timeouts,
}

impl Default for Options {
    fn default() -> Self {
        Options {
            listen: "127.0.0.1:0".into(),
            http: "127.0.0.1:0".into(),
            etcd: Vec::new(),
            etcd_prefix: "/reknit".into(),
            timeouts: Timeouts::default(),
        }
    }
}

#[derive(Debug, thiserror::Error)]
pub enum StartError {
    #[error("cannot listen on {address}: {cause}; choose another address with {flag}")]
    Listen { address: String, flag: &'static str, cause: io::Error },
    #[error("cannot reach etcd at {endpoints}: {cause}; check --etcd, and that etcd is running")]
    Etcd { endpoints: String, cause: String },
    #[error("cannot start the coordinator: {0}")]
    System(#[from] io::Error),
}

/// A running coordinator. Dropping it stops it, and lets a standby take over at once.
pub struct Coordinator {
    listen: SocketAddr,
    http: SocketAddr,
    system: System,
    registry: Addr<Registry>,
    running: Option<(oneshot::Sender<()>, JoinHandle<()>)>,
}

impl Coordinator {
    /// Returns once the coordinator is the leader or a standby.
    pub fn start(options: Options) -> Result<Coordinator, StartError> {
        let bind = |address: &str, flag| {
            TcpListener::bind(address).map_err(|cause| StartError::Listen { address: address.into(), flag, cause })
        };
        let (control, web) = (bind(&options.listen, "--listen")?, bind(&options.http, "--http")?);
        let (listen, http) = (control.local_addr()?, web.local_addr()?);
        let (started, outcome) = mpsc::channel();
        let (stop, stopped) = oneshot::channel();
        let thread = thread::Builder::new().name("coordinator".into()).spawn(move || {
            System::new().block_on(async move {
                match launch(options, control, web).await {
                    Err(error) => drop(started.send(Err(error))),
                    Ok((registry, election)) => {
                        let _ = started.send(Ok((System::current(), registry)));
                        let _ = stopped.await;
                        let _ = election.send(Resign).await;
                    }
                }
            });
        })?;
        let (system, registry) = outcome.recv().map_err(io::Error::other)??;
        Ok(Coordinator { listen, http, system, registry, running: Some((stop, thread)) })
    }

    /// Where workers connect.
    pub fn listen(&self) -> SocketAddr {
        self.listen
    }

    pub fn http(&self) -> SocketAddr {
        self.http
    }

    pub fn status(&self) -> Status {
        let (answer, status) = mpsc::channel();
        let request = self.registry.send(GetStatus);
        self.system.arbiter().spawn(async move { drop(answer.send(request.await)) });
        status.recv().ok().and_then(Result::ok).unwrap_or_default()
    }

    /// Lets `job` start with one worker fewer, because one that was started for it has ended for good.
    pub fn excuse(&self, job: &str) {
        self.registry.do_send(Excuse(job.into()));
    }
}

impl Drop for Coordinator {
    fn drop(&mut self) {
        if let Some((stop, thread)) = self.running.take() {
            drop(stop);
            let _ = thread.join();
        }
    }
}

async fn launch(
    options: Options,
    control: TcpListener,
    web: TcpListener,
) -> Result<(Addr<Registry>, Addr<Election>), StartError> {
    let Options { etcd, etcd_prefix, timeouts, .. } = options;
    let unreachable = |error: StoreError| StartError::Etcd { endpoints: etcd.join(","), cause: error.to_string() };
    let store: Rc<dyn Store> = if etcd.is_empty() {
        Rc::new(MemoryStore::default())
    } else {
        let address = control.local_addr()?.to_string();
        Rc::new(EtcdStore::connect(&etcd, &etcd_prefix, address, timeouts.silence).await.map_err(unreachable)?)
    };
    let metrics = Metrics::new();
    let writer = StoreActor { store: store.clone(), latency: metrics.store_writes.clone() }.start();
    let registry = Registry::new(timeouts, writer, metrics.clone()).start();
    let election = Election::new(store, registry.clone()).start();

    let deadline = Instant::now() + timeouts.silence;
    while let Err(error) = election.send(Round).await.map_err(io::Error::other)? {
        if Instant::now() >= deadline {
            return Err(unreachable(error));
        }
        tokio::time::sleep(Duration::from_millis(100)).await;
    }

    control.set_nonblocking(true)?;
    actix::spawn(accept(tokio::net::TcpListener::from_std(control)?, registry.clone(), timeouts));
    actix::spawn(crate::http::serve(web, registry.clone(), metrics)?);
    Ok((registry, election))
}

async fn accept(listener: tokio::net::TcpListener, registry: Addr<Registry>, timeouts: Timeouts) {
    for link in (0..).map(LinkId) {
        match listener.accept().await {
            Ok((socket, _)) => Connection::open(socket, link, registry.clone(), timeouts),
            Err(error) => {
                tracing::warn!("cannot accept a connection: {error}");
                tokio::time::sleep(Duration::from_millis(100)).await;
            }
        }
    }
}
