//! The native thread on which a worker's actors run, and SIGTERM, which it turns into a drain.

use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering::SeqCst};
use std::sync::{Arc, LazyLock, mpsc};
use std::thread::{self, JoinHandle};

use actix::{Context, System};
use reknit_collectives::panic_message;
use tokio::signal::unix::{SignalKind, signal};

use super::{Control, go_solo};
use crate::lifeline::Lifeline;
use crate::station::{Outfit, Station};
use crate::{Config, Error, Result};

/// Starts the control thread.
pub(crate) fn start(config: Config, outfit: Outfit) -> Result<(Arc<Station>, JoinHandle<()>)> {
    let (started, station) = mpsc::channel();
    let thread = thread::Builder::new().name("reknit-control".into()).spawn(move || serve(config, outfit, &started));
    let thread = thread.map_err(|error| Error::system("start the control thread", error))?;
    match station.recv() {
        Ok(station) => Ok((station, thread)),
        // Actix panics if it cannot have a descriptor.
        Err(_) => {
            let panic = thread.join().err();
            Err(Error::system("start the control thread", panic.as_deref().map_or("it has ended", panic_message)))
        }
    }
}

/// Runs `task` on the control thread. If it panics, this worker leaves the job, which ends every wait with an error.
fn supervise(station: Arc<Station>, name: &'static str, task: impl Future<Output = ()> + 'static) {
    let task = actix::spawn(task);
    actix::spawn(async move {
        if let Some(panic) = task.await.err().and_then(|error| error.try_into_panic().ok()) {
            let error = Error::System(format!("this worker's {name} has panicked: {}", panic_message(&*panic)));
            station.update(|state| state.core.lose_job(error));
        }
    });
}

/// Has the worker leave as soon as it cannot open a link through a fault of its own, before a peer is blamed for that.
fn leave_on_own_fault(station: &Arc<Station>) {
    let weak = Arc::downgrade(station);
    station.mesh.on_own_fault(move |error| {
        weak.upgrade().inspect(|station| station.update(|state| state.core.lose_job(error.clone().into())));
    });
}

fn serve(config: Config, outfit: Outfit, started: &mpsc::Sender<Arc<Station>>) {
    let runner = System::new();
    let station = Station::new(config, outfit, System::current());
    leave_on_own_fault(&station);
    let alone = station.config.coordinators.is_empty();
    let (_drain, lifeline) = runner.block_on(async {
        // Alone and without checkpoints, a drain would save nothing.
        let drains = station.config.drain_on_sigterm && (!alone || station.checkpoints.is_some());
        let guards =
            (drains.then(|| DrainOnSigterm::install(station.clone())), (!alone).then(|| Lifeline::hold(station.own)));
        if alone {
            go_solo(&station)
        } else {
            supervise(station.clone(), "control actor", Context::new().into_future(Control::new(station.clone())))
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
            Ok(mut signals) => supervise(station.clone(), "handler of SIGTERM", async move {
                while signals.recv().await.is_some() {
                    station.update(|state| state.core.drain());
                }
            }),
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
