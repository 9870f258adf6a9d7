//! The Python class of a fixed group.

use std::borrow::Cow;
use std::net::IpAddr;
use std::sync::Arc;
use std::time::Duration;

use pyo3::prelude::*;
use reknit_collectives::{self as collectives, Operation, Route};
use reknit_protocol::{Member, Profile, Security, Token, VERSION, ViewId, WorkerId};

use super::gpu;
use super::launcher::Launcher;
use super::peers::Peers;
use crate::calls::{blocking, to_python, usage};
use crate::ffi::array::Placer;
use crate::ffi::plain::Plain;
use crate::process_local::ProcessLocal;
use crate::request::{self, Kind};

#[pyclass(frozen, module = "reknit._native")]
pub struct FixedGroup {
    peers: ProcessLocal<Arc<Peers>>,
    launcher: ProcessLocal<Arc<Launcher>>,
}

#[pymethods]
impl FixedGroup {
    #[new]
    fn new(rank: usize, transport: &str, timeout: Duration, token: &[u8], tls: bool) -> PyResult<FixedGroup> {
        let transport = transport.parse().map_err(|error| usage(format!("REKNIT_TRANSPORT={transport:?}: {error}")))?;
        let security = Security { token: Token::new(token), tls, insecure: false };
        let peers = Arc::new(Peers::new(rank, transport, timeout, security));
        let launcher = Arc::new(Launcher::new(peers.clone()));
        Ok(FixedGroup { peers: ProcessLocal::new(peers), launcher: ProcessLocal::new(launcher) })
    }

    /// What the other members need in order to reach this one.
    fn listen(&self, ip: IpAddr) -> PyResult<Vec<u8>> {
        let (own, endpoint) = self.peers.get()?.listen(ip).map_err(to_python)?;
        Ok(postcard::to_stdvec(&(VERSION, own, endpoint)).expect("an endpoint always serialises into a vector"))
    }

    /// `members` are each rank's name, and what its `listen` gave.
    fn connect(&self, py: Python<'_>, name: &str, members: Vec<(String, Vec<u8>)>) -> PyResult<()> {
        let member = |(name, bytes): (String, Vec<u8>)| {
            let Ok((VERSION, incarnation, endpoint)) = postcard::from_bytes(&bytes) else {
                let other: u16 = postcard::from_bytes(&bytes).unwrap_or_default();
                return Err(usage(format!(
                    "{name} speaks version {other} of Reknit's protocol, and this rank version {VERSION}; install the \
                     same release on all"
                )));
            };
            let profile =
                Profile { id: WorkerId { name, incarnation }, labels: Default::default(), endpoint, replica: None };
            Ok(Member { profile: Arc::new(profile), since: ViewId(0) })
        };
        let (peers, members) = (self.peers.get()?, members.into_iter().map(member).collect::<PyResult<_>>()?);
        blocking(py, || peers.connect(name, members))
    }

    fn perform<'py>(&self, py: Python<'py>, call: &request::Call, tag: i64) -> PyResult<Vec<Bound<'py, PyAny>>> {
        let gpu = call.gpu().map(|index| blocking(py, || gpu::open(index))).transpose()?;
        let (peers, mut placer) = (self.peers.get()?, Placer::new(py, gpu)?);
        let (mut request, stream) = (call.take(py, &mut placer)?, placer.stream());
        let launcher = self.launcher.get()?;
        let (team, lane, operation) = match request.kind() {
            Kind::Collective(operation) => {
                peers.team().and_then(|team| Ok((Cow::Borrowed(team), peers.lane()?, operation.clone())))
            }
            Kind::Pass(peer) => peers
                .pair(*peer, tag)
                .map(|pair| (Cow::Owned(pair.team), pair.lane, Operation::Route(Route::Send(pair.from)))),
        }
        .map_err(to_python)?;
        let answer = blocking(py, || {
            request.run(|_, inputs, outputs| {
                let op = |call: &mut collectives::Call<'_>| call.perform(&operation, inputs, outputs);
                match gpu {
                    Some(gpu) => launcher.launch((gpu, stream), (&team, lane), operation.verb(), op),
                    None => peers.call(&team, lane, operation.verb(), op),
                }
            })
        })?;
        answer.into_values(py)
    }

    /// A blocking collective on the host. `split` says whether the input, and the output, has a flat part for each rank.
    fn perform_plain(
        &self,
        py: Python<'_>,
        operation: &request::Operation,
        input: Option<Plain>,
        mut output: Plain,
        split: [bool; 2],
    ) -> PyResult<()> {
        let (peers, Kind::Collective(operation)) = (self.peers.get()?, &operation.0) else {
            return Err(usage("a send or a receive is no collective"));
        };
        let (team, lane) = peers.team().and_then(|team| Ok((team, peers.lane()?))).map_err(to_python)?;
        let [split_input, split_output] = split.map(|is_split| is_split.then(|| team.size()));
        blocking(py, || {
            let inputs = input.as_ref().map(|input| input.as_inputs(split_input)).transpose()?.unwrap_or_default();
            let mut outputs = output.as_outputs(split_output)?;
            peers
                .call(team, lane, operation.verb(), |call| call.perform(operation, &inputs, Some(&mut outputs)))
                .map(drop)
        })
    }

    fn refuse(&self, py: Python<'_>, verb: &str, problem: &str) -> PyResult<()> {
        let peers = self.peers.get()?;
        blocking(py, || peers.call(peers.team()?, peers.lane()?, verb, |call| Err(call.refuse(verb, problem))))
    }

    fn wait_for_sender(&self, py: Python<'_>, tag: i64) -> PyResult<usize> {
        let peers = self.peers.get()?;
        blocking(py, || peers.next_sender(tag))
    }

    fn set_timeout(&self, timeout: Duration) -> PyResult<()> {
        self.peers.get()?.set_timeout(timeout);
        Ok(())
    }

    /// Returns when all calls on a GPU are known to have ended well on every rank.
    fn flush(&self, py: Python<'_>) -> PyResult<()> {
        let launcher = self.launcher.here();
        blocking(py, || Ok(launcher.map(|launcher| launcher.flush()))).map(drop)
    }

    fn close(&self) {
        if let Some(peers) = self.peers.here() {
            peers.destroy();
        }
    }
}
