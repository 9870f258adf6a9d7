//! The call after an update, in which each member gets the new weights of the pieces that it does not keep.
//!
//! It writes straight into the weights. That is safe in a retry too, because no keeper's own run is ever written.

use std::collections::BTreeMap;
use std::ops::Range;
use std::sync::Arc;

use parking_lot::Mutex;
use reknit_collectives::{self as collectives, BufferMut, Call, Exchange, Place, Region, Stream, Team, TensorMut};
use reknit_protocol::placement::Keepers;

use super::gpu::{self, Role};
use super::pieces::Piece;
use crate::digest::digest;
use crate::error::{Error, Result};
use crate::group::Group;

/// The gathers under one layout.
pub(super) struct Gather {
    group: Group,
    /// How many members the layout was made for.
    members: usize,
    /// Those of the last try, with a digest of what they were made for. They rarely change from step to step.
    routes: Mutex<Option<(u64, Arc<Routes>)>>,
}

/// What this member sends and receives.
struct Routes {
    /// On the host, for each rank.
    sends: Vec<Vec<Region>>,
    receives: Vec<Vec<Region>>,
    on_gpu: Vec<Run>,
}

struct Run {
    tensor: usize,
    bytes: Range<usize>,
    sender: usize,
    /// On the sender, all that need it. On any other member, itself if it does.
    receivers: Vec<usize>,
}

impl Gather {
    pub fn new(group: Group, members: usize) -> Gather {
        Gather { group, members, routes: Mutex::default() }
    }

    pub fn group(&self) -> &Group {
        &self.group
    }

    /// All pieces of one state have equally many keepers.
    pub fn is_needed(&self, keepers: &Keepers) -> bool {
        keepers.of(0).is_some_and(|keepers| keepers.len() < self.members)
    }

    pub fn run(
        &self,
        keepers: &Keepers,
        pieces: &[Piece],
        weights: &mut [Option<TensorMut<'_>>],
        stream: Stream,
    ) -> Result<()> {
        let forms: Vec<_> =
            weights.iter().map(|one| one.as_ref().map(|one| (one.byte_len(), one.is_on_gpu()))).collect();
        let form = |piece: &Piece| forms.get(piece.tensor).copied().flatten();
        if pieces.iter().any(|piece| form(piece).is_some_and(|(len, _)| len < piece.bytes.end)) {
            return Err(Error::Invalid("the weights are smaller than when their state was sharded".into()));
        }
        let is_needed = |&(number, piece): &(usize, &Piece)| form(piece).is_some() && keepers.of(number).is_some();
        let needed = || pieces.iter().enumerate().filter(is_needed);
        let (count, shape) = (forms.iter().flatten().count(), digest(&forms));
        let signature = format!("the update of {count} tensors with sharded state (layout {:08x})", shape as u32);
        let outcome = self.group.on_stream(stream).run("sharded update", |call| {
            call.share(&signature, Ok(()))?;
            let key = digest(&(call.team().digest(), shape));
            let known = self.routes.lock().clone().filter(|(known, _)| *known == key).map(|(_, routes)| routes);
            let is_on_gpu = |piece: &Piece| form(piece).is_some_and(|(_, on_gpu)| on_gpu);
            let made = || Routes::new(call.team(), keepers, needed().map(|(at, _)| at), pieces, is_on_gpu);
            let Some(routes) = known.or_else(|| made().map(Arc::new)) else { return Ok(false) };
            *self.routes.lock() = Some((key, routes.clone()));
            routes.follow(call, weights).map(|()| true)
        })?;
        match outcome {
            Some(outcome) if outcome.value => Ok(()),
            Some(_) => Err(self.group.runtime().fail_for_lost_pieces()),
            None => {
                let name = self.group.runtime().name();
                tracing::warn!("{name}: is out of the job, so its weights are incomplete until its next step begins");
                Ok(())
            }
        }
    }
}

impl Routes {
    /// `None` if one of the `needed` pieces has no keeper in `team`.
    fn new(
        team: &Team,
        keepers: &Keepers,
        needed: impl Iterator<Item = usize>,
        pieces: &[Piece],
        is_on_gpu: impl Fn(&Piece) -> bool,
    ) -> Option<Routes> {
        let ranks: BTreeMap<_, _> = team.members().iter().enumerate().map(|(rank, one)| (one.seat(), rank)).collect();
        let (keepers, own) = (keepers.among(|seat| ranks.contains_key(&seat)), team.rank());
        let (sends, receives) = (vec![Vec::new(); team.size()], vec![Vec::new(); team.size()]);
        let mut routes = Routes { sends, receives, on_gpu: Vec::new() };
        let sized = needed.map(|number| (number, pieces[number].bytes.len() as u64));
        for (number, sender) in keepers.senders(sized, &[]).ok()? {
            let (piece, sender, have_it) = (&pieces[number], ranks[&sender], keepers.of(number)?);
            let asked = if sender == own { 0..team.size() } else { own..own + 1 };
            let receivers = asked.filter(|&rank| !have_it.contains(&team.members()[rank].seat()));
            let (tensor, bytes) = (piece.tensor, piece.bytes.clone());
            if is_on_gpu(piece) {
                routes.on_gpu.push(Run { tensor, bytes, sender, receivers: receivers.collect() });
                continue;
            }
            for receiver in receivers {
                let regions = if sender == own { &mut routes.sends[receiver] } else { &mut routes.receives[sender] };
                regions.push(Region::run(Place::Output(tensor), bytes.clone()));
            }
        }
        Some(routes)
    }

    fn follow(&self, call: &mut Call<'_>, weights: &mut [Option<TensorMut<'_>>]) -> collectives::Result<()> {
        let (mut outputs, mut on_gpu) = (Vec::new(), BTreeMap::new());
        for (number, tensor) in weights.iter_mut().enumerate() {
            let strided = || collectives::Error::Invalid("the weights of sharded state must be contiguous".into());
            outputs.push(match tensor.as_mut().map(|tensor| tensor.buffer().ok_or_else(strided)).transpose()? {
                Some(host @ BufferMut::Host(_)) => host,
                Some(BufferMut::Device(buffer)) => {
                    on_gpu.insert(number, buffer);
                    BufferMut::Host(&mut [])
                }
                None => BufferMut::Host(&mut []),
            });
        }
        let [sends, receives] = [&self.sends, &self.receives].map(|each| each.iter().map(Vec::as_slice).collect());
        call.exchange(Exchange { inputs: Vec::new(), outputs, sends, receives, same_to_all: false }, false)?;
        let own = call.team().rank();
        let roles = self.on_gpu.iter().map(|run| {
            let buffer = on_gpu[&run.tensor].slice(run.bytes.clone());
            let role = match &run.receivers[..] {
                [] => Role::None,
                receivers if run.sender == own => Role::Send(buffer, receivers),
                _ => Role::Receive(buffer, run.sender),
            };
            (run.bytes.len(), role)
        });
        gpu::pass(call, roles)
    }
}
