//! A worker's answer to a probe: which of the suspects it can open a link to.

use std::sync::Arc;

use reknit_protocol::{Endpoint, Incarnation};

use crate::station::Station;

pub(super) fn start(station: Arc<Station>, own: Endpoint, suspects: &[Incarnation]) {
    let view = station.with(|core| core.view().cloned()).unwrap_or_default();
    let peers: Vec<_> =
        suspects.iter().filter(|&&id| id != station.own).filter_map(|&id| view.member(id).cloned()).collect();
    std::thread::spawn(move || {
        let failures = station.mesh.probe(&own, &peers);
        station.update(|state| state.core.probed(failures));
    });
}
