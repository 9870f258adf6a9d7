//! The native thread on which a worker's actors run, and SIGTERM, which it turns into a drain.

use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering::SeqCst};
use std::sync::{Arc, LazyLock, mpsc};
use std::thread::{self, JoinHandle};

use actix::{Context, System};
use reknit_collectives::panic_message;
use reknit_protocol::{Endpoint, Security};
use tokio::signal::unix::{SignalKind, signal};

use super::core_lock::Uplink;
use super::link::Control;
use super::process::{Resources, Runtime};
use super::solo::{self, Solo};
use crate::config::Config;
use crate::error::{Error, Result};
use crate::host::Host;
use crate::lifeline::Lifeline;

/// Starts the control thread.
pub(crate) fn start(
    config: Config,
    security: Security,
    resources: Resources,
) -> Result<(Arc<Runtime>, JoinHandle<()>)> {
    let (started, runtime) = mpsc::channel();
    let thread = thread::Builder::new()
        .name("reknit-control".into())
        .spawn(move || serve(config, security, resources, &started));
    let thread = thread.map_err(|error| Error::system("start the control thread", error))?;
    match runtime.recv() {
        Ok(runtime) => Ok((runtime, thread)),
        // Actix panics if it cannot have a descriptor.
        Err(_) => {
            let panic = thread.join().err();
            Err(Error::system("start the control thread", panic.as_deref().map_or("it has ended", panic_message)))
        }
    }
}

/// Runs `task` on the control thread. If it panics, this worker leaves the job, which ends every wait with an error.
fn supervise(runtime: Arc<Runtime>, name: &'static str, task: impl Future<Output = ()> + 'static) {
    let task = actix::spawn(task);
    actix::spawn(async move {
        if let Some(panic) = task.await.err().and_then(|error| error.try_into_panic().ok()) {
            let error = Error::System(format!("this worker's {name} has panicked: {}", panic_message(&*panic)));
            runtime.update(|core| core.lose_job(error));
        }
    });
}

/// Has the worker leave as soon as it cannot open a link through a fault of its own, before a peer is blamed for that.
fn leave_on_own_fault(runtime: &Arc<Runtime>) {
    let weak = Arc::downgrade(runtime);
    runtime.mesh().on_own_fault(move |error| {
        weak.upgrade().inspect(|runtime| runtime.update(|core| core.lose_job(error.clone().into())));
    });
}

/// Sets up the link of a job of one worker.
fn go_solo(runtime: &Runtime) {
    let profile = Arc::new(runtime.config().profile(runtime.own(), Endpoint::default()));
    runtime.update_link(|linked| {
        linked.set_uplink(Uplink::Solo(Solo::default()));
        linked.core().handle_welcome(solo::TERM, profile);
    });
}

fn serve(config: Config, security: Security, resources: Resources, started: &mpsc::Sender<Arc<Runtime>>) {
    let runner = System::new();
    let runtime = Runtime::new(config, resources, System::current());
    leave_on_own_fault(&runtime);
    let alone = runtime.config().coordinators.is_empty();
    let (_drain, lifeline) = runner.block_on(async {
        // Alone and without checkpoints, a drain would save nothing.
        let drains = runtime.config().drain_on_sigterm && (!alone || runtime.news().disk().is_some());
        let guards =
            (drains.then(|| DrainOnSigterm::install(runtime.clone())), (!alone).then(|| Lifeline::hold(runtime.own())));
        if alone {
            go_solo(&runtime)
        } else {
            supervise(
                runtime.clone(),
                "control actor",
                Context::new().into_future(Control::new(runtime.clone(), security)),
            )
        }
        guards
    });
    if started.send(runtime.clone()).is_ok() {
        let _ = runner.run();
    }
    if runtime.with(|core| core.is_draining() && matches!(core.end(), Some(Err(Error::Released(_))))) {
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
    fn install(runtime: Arc<Runtime>) -> DrainOnSigterm {
        DRAINERS.fetch_add(1, SeqCst);
        match signal(SignalKind::terminate()) {
            Err(error) => tracing::warn!("SIGTERM will not drain this worker: {error}"),
            Ok(mut signals) => supervise(runtime.clone(), "handler of SIGTERM", async move {
                while signals.recv().await.is_some() {
                    runtime.update(|core| core.drain());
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
