//! Serves `/metrics` on threads of its own, so that no scrape delays a heartbeat.

use std::net::{SocketAddr, TcpListener, ToSocketAddrs};
use std::time::Duration;
use std::{io, thread};

use actix_web::web::get;
use actix_web::{App, HttpResponse, HttpServer};
use prometheus::{Registry, TextEncoder};
use reknit_collectives::{NotInherited, catch_panic};
use reknit_protocol::{Security, every_address};
use tokio::sync::oneshot;

use crate::{Error, Result};

const MOST_CONNECTIONS: usize = 64;

/// It serves until this is dropped.
pub(super) struct Server {
    _stop: oneshot::Sender<()>,
}

impl Server {
    pub fn start(address: &str, worker: &str, security: &Security, registry: Registry) -> Result<Server> {
        let unusable = |problem: String| Error::Invalid(format!("--metrics {problem}"));
        let addresses = every_address(address).map_or_else(|| address.to_socket_addrs().map(Vec::from_iter), Ok);
        let (addresses, worker) =
            (addresses.map_err(|error| unusable(format!("{address}: {error}")))?, worker.to_owned());
        addresses.iter().try_for_each(|address| security.check_listener(address.ip())).map_err(unusable)?;
        let (stop, stopped) = oneshot::channel();
        let work = move || {
            // Actix panics if it cannot have a thread or a descriptor.
            let run = || actix::System::new().block_on(serve(&addresses, &worker, registry, stopped));
            if let Err(error) = catch_panic("the server", run).unwrap_or_else(|panic| Err(io::Error::other(panic))) {
                tracing::warn!("{worker}: cannot serve metrics: {error}");
            }
        };
        let started = thread::Builder::new().name("reknit-metrics".into()).spawn(work);
        started.map(|_| Server { _stop: stop }).map_err(|error| Error::system("serve metrics", error))
    }
}

async fn serve(
    addresses: &[SocketAddr],
    worker: &str,
    registry: Registry,
    mut stopped: oneshot::Receiver<()>,
) -> io::Result<()> {
    // The port may still belong to this worker's previous process. That is no reason to stay out of the job.
    let mut warned = false;
    let listener = loop {
        match TcpListener::bind(addresses) {
            Ok(listener) => break listener,
            Err(error) if !std::mem::replace(&mut warned, true) => {
                tracing::warn!("{worker}: cannot serve metrics at {addresses:?} yet: {error}");
            }
            Err(_) => {}
        }
        if tokio::time::timeout(Duration::from_secs(1), &mut stopped).await.is_ok() {
            return Ok(());
        }
    };
    tracing::info!("{worker}: metrics at http://{}/metrics", listener.local_addr()?);
    let not_inherited = NotInherited::new(&listener);
    let app = move || {
        let registry = registry.clone();
        let scrape = move || {
            let text = TextEncoder::new().encode_to_string(&registry.gather()).unwrap_or_default();
            async move { HttpResponse::Ok().content_type(prometheus::TEXT_FORMAT).body(text) }
        };
        App::new().route("/metrics", get().to(scrape))
    };
    let stop = async move {
        let _ = stopped.await;
        drop(not_inherited);
    };
    let server = HttpServer::new(app).workers(1).max_connections(MOST_CONNECTIONS).shutdown_timeout(0);
    server.shutdown_signal(stop).listen(listener)?.run().await
}
