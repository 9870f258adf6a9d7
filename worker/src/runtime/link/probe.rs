//! A worker's answer to a probe: which of the suspects it can open a link to. A worker that lacks the means to try
//! leaves the job instead, because its answer would blame others.

use std::sync::Arc;

use reknit_collectives::catch_panic;
use reknit_protocol::{Endpoint, Member};

use crate::error::Error;
use crate::host::Host;
use crate::runtime::process::Runtime;

pub(super) fn start(runtime: Arc<Runtime>, own: Endpoint, peers: Vec<Member>) {
    let prober = runtime.clone();
    let probe = move || match catch_panic("a probe", || prober.mesh().probe(&own, &peers)) {
        Ok(Ok(failures)) => prober.update(|core| core.probed(failures)),
        Ok(Err(error)) => prober.update(|core| core.lose_job(error.into())),
        Err(panic) => prober.update(|core| core.lose_job(Error::System(panic))),
    };
    if let Err(error) = std::thread::Builder::new().name("reknit-probe".into()).spawn(probe) {
        runtime.update(|core| core.lose_job(Error::system("start a thread to probe other workers", error)));
    }
}
