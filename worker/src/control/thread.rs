//! The native thread on which a worker's actors run, and SIGTERM, which it turns into a drain.

use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering::SeqCst};
use std::sync::{Arc, LazyLock, mpsc};
use std::thread::{self, JoinHandle};

use actix::{Actor, System};
use tokio::signal::unix::{SignalKind, signal};

use super::{Control, go_solo};
use crate::station::{Outfit, Station};
use crate::supervisor::Lifeline;
use crate::{Config, Error, Result};

/// Starts the control thread.
pub(crate) fn start(config: Config, outfit: Outfit) -> Result<(Arc<Station>, JoinHandle<()>)> {
    let (started, station) = mpsc::channel();
    let thread = thread::Builder::new().name("reknit-control".into()).spawn(move || serve(config, outfit, &started));
    let thread = thread.map_err(|error| Error::system("start the control thread", error))?;
    let station = station.recv().map_err(|error| Error::system("start the control thread", error))?;
    Ok((station, thread))
}

fn serve(config: Config, outfit: Outfit, started: &mpsc::Sender<Arc<Station>>) {
    let runner = System::new();
    let station = Station::new(config, outfit, System::current());
    let alone = station.config.coordinators.is_empty();
    let (_drain, lifeline) = runner.block_on(async {
        // Alone and without checkpoints, a drain would save nothing.
        let drains = station.config.drain_on_sigterm && (!alone || station.checkpoints.is_some());
        let guards =
            (drains.then(|| DrainOnSigterm::install(station.clone())), (!alone).then(|| Lifeline::hold(station.own)));
        if alone {
            go_solo(&station)
        } else {
            drop(Control::new(station.clone()).start())
        }
        guards
    });
    if started.send(station.clone()).is_ok() {
        let _ = runner.run();
    }
    if station.with(|core| core.is_draining() && matches!(core.end(), Some(Err(Error::Released(_))))) {
        lifeline.iter().flatten().for_each(Lifeline::mark_drained);
    }
}

/// While one of these exists SIGTERM drains; before and after, it ends the process as usual.
struct DrainOnSigterm;

static DRAINERS: AtomicUsize = AtomicUsize::new(0);
static SIGTERM_KILLS: LazyLock<Arc<AtomicBool>> = LazyLock::new(|| {
    let kills = Arc::new(AtomicBool::new(false));
    let _ = signal_hook::flag::register_conditional_default(libc::SIGTERM, kills.clone());
    kills
});

impl DrainOnSigterm {
    fn install(station: Arc<Station>) -> DrainOnSigterm {
        DRAINERS.fetch_add(1, SeqCst);
        match signal(SignalKind::terminate()) {
            Err(error) => tracing::warn!("SIGTERM will not drain this worker: {error}"),
            Ok(mut signals) => drop(actix::spawn(async move {
                while signals.recv().await.is_some() {
                    station.update(|state| state.core.drain());
                }
            })),
        }
        SIGTERM_KILLS.store(false, SeqCst);
        DrainOnSigterm
    }
}

impl Drop for DrainOnSigterm {
    fn drop(&mut self) {
        if DRAINERS.fetch_sub(1, SeqCst) == 1 {
            SIGTERM_KILLS.store(true, SeqCst);
        }
    }
}
