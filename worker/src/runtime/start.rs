//! The native thread on which a worker's actors run, and SIGTERM, which it turns into a drain.

use std::rc::Rc;
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering::SeqCst};
use std::sync::{Arc, LazyLock, mpsc};
use std::thread::{self, JoinHandle};
use std::time::Duration;

use actix::{Context, System};
use futures_util::StreamExt;
use reknit_collectives::panic_message;
use reknit_protocol::{Endpoint, Security};
use signal_hook_tokio::Signals;

use super::link::Control;
use super::linked_core::Uplink;
use super::process::{Resources, Runtime};
use super::solo::{self, Solo};
use crate::config::Config;
use crate::core::Core;
use crate::error::{Error, Result};
use crate::host::Host;
use crate::lifeline::{Lifeline, Parting};

/// How soon the supervisor of a replica learns that a rank is out of the job.
const PARTING_POLL: Duration = Duration::from_millis(50);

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
        let drain = drains.then(|| DrainOnSigterm::install(runtime.clone())).flatten();
        let lifeline = (!alone).then(|| Lifeline::hold(runtime.own())).flatten().map(Rc::new);
        if let Some(lifeline) = lifeline.as_ref().filter(|_| runtime.config().replica.is_some()) {
            supervise(
                runtime.clone(),
                "report to its supervisor",
                report_parting(runtime.clone(), Rc::downgrade(lifeline)),
            );
        }
        if alone {
            go_solo(&runtime)
        } else {
            supervise(
                runtime.clone(),
                "control actor",
                Context::new().into_future(Control::new(runtime.clone(), security)),
            )
        }
        (drain, lifeline)
    });
    if started.send(runtime.clone()).is_ok() {
        let _ = runner.run();
    }
    let is_told = |parting: &Parting| *parting == Parting::Drained || runtime.config().replica.is_some();
    if let Some((lifeline, parting)) = lifeline.zip(runtime.with(parting).filter(is_told)) {
        lifeline.mark(parting);
    }
}

fn parting(core: &mut Core) -> Option<Parting> {
    Some(match core.end() {
        None if core.is_orphaned() => Parting::Orphaned,
        None => return None,
        Some(Ok(())) => Parting::Finished,
        Some(Err(Error::Released(_))) if core.is_draining() => Parting::Drained,
        Some(Err(Error::Released(_))) => Parting::Unneeded,
        Some(Err(Error::ReplicaDropped(_))) => Parting::Dropped,
        Some(Err(_)) => Parting::Failed,
    })
}

/// A rank that hangs in a collective of its replica never sees its error, so this thread tells the supervisor.
async fn report_parting(runtime: Arc<Runtime>, lifeline: std::rc::Weak<Lifeline>) {
    loop {
        tokio::time::sleep(PARTING_POLL).await;
        lifeline
            .upgrade()
            .zip(runtime.with(parting))
            .into_iter()
            .for_each(|(lifeline, parting)| lifeline.mark(parting));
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
    fn install(runtime: Arc<Runtime>) -> Option<DrainOnSigterm> {
        // Tokio's own signals wake through one pipe, which all forks of a process share and could empty for each other.
        let signals = Signals::new([libc::SIGTERM]);
        let mut signals =
            signals.inspect_err(|error| tracing::warn!("SIGTERM will not drain this worker: {error}")).ok()?;
        supervise(runtime.clone(), "handler of SIGTERM", async move {
            while signals.next().await.is_some() {
                runtime.update(|core| core.drain());
            }
        });
        DRAINERS.fetch_add(1, SeqCst);
        SIGTERM_KILLS.store(false, SeqCst);
        Some(DrainOnSigterm)
    }
}

impl Drop for DrainOnSigterm {
    fn drop(&mut self) {
        if DRAINERS.fetch_sub(1, SeqCst) == 1 {
            SIGTERM_KILLS.store(true, SeqCst);
        }
    }
}
