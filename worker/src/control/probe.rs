//! A worker's answer to a probe: which of the suspects it can open a link to. A worker that lacks the means to try
//! leaves the job instead, because its answer would blame others.

use std::sync::Arc;

use reknit_collectives::catch_panic;
use reknit_protocol::{Endpoint, Incarnation};

use crate::Error;
use crate::station::Station;

pub(super) fn start(station: Arc<Station>, own: Endpoint, suspects: &[Incarnation]) {
    let view = station.with(|core| core.view().cloned()).unwrap_or_default();
    let peers: Vec<_> =
        suspects.iter().filter(|&&id| id != station.own).filter_map(|&id| view.member(id).cloned()).collect();
    let prober = station.clone();
    let probe = move || match catch_panic("a probe", || prober.mesh.probe(&own, &peers)) {
        Ok(Ok(failures)) => prober.update(|state| state.core.probed(failures)),
        Ok(Err(error)) => prober.update(|state| state.core.lose_job(error.into())),
        Err(panic) => prober.update(|state| state.core.lose_job(Error::System(panic))),
    };
    if let Err(error) = std::thread::Builder::new().name("reknit-probe".into()).spawn(probe) {
        station.update(|state| state.core.lose_job(Error::system("start a thread to probe other workers", error)));
    }
}
