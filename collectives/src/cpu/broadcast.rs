//! The broadcast of a large buffer.

use super::Wire;
use super::exchange::{HEAD_START, exchange, send_first_bytes};
use super::headers::RADIX;
use super::loans::LEAST_LOAN;
use crate::os::SLOT;
use crate::tensor::copy_run;
use crate::{Place, Region, Result, Team};

/// A root sends straight to everyone while it has to copy no more than this.
const DIRECT_BYTES: usize = 1 << 20;

fn shares_memory(team: &Team) -> bool {
    team.hosts().count() == 1 && team.members().iter().all(|member| member.profile.endpoint.local.is_some())
}

/// Whether a root sends `len` bytes straight to everyone. Through its board, it copies them only once for all.
fn is_direct(team: &Team, len: usize) -> bool {
    let copies = if team.size() <= RADIX && shares_memory(team) { 1 } else { team.size() - 1 };
    len.saturating_mul(copies) <= DIRECT_BYTES
}

/// Whether a root may lend `len` bytes to its only peer. Beyond that size, two cores that copy at once are faster.
fn may_lend(team: &Team, len: usize) -> bool {
    team.size() == 2 && (LEAST_LOAN..=DIRECT_BYTES).contains(&len) && shares_memory(team)
}

/// Large buffers flow down a chain, piece by piece, so that every rank sends and receives each byte at most once.
pub(crate) struct Broadcast {
    source: usize,
    /// How many bytes this rank has, and each rank that it sends to with how many have gone there.
    held: usize,
    targets: Vec<(usize, usize)>,
}

impl Broadcast {
    pub fn new(wire: &Wire<'_>, len: usize, root: usize) -> Broadcast {
        let (rank, size) = (wire.team().rank(), wire.team().size());
        let (source, targets) = if is_direct(wire.team(), len) {
            (root, wire.peers().filter(|_| rank == root).map(|peer| (peer, 0)).collect())
        } else {
            (
                (rank + size - 1) % size,
                wire.peers().take(1).filter(|&next| next != root).map(|next| (next, 0)).collect(),
            )
        };
        Broadcast { source, held: if rank == root { len } else { 0 }, targets }
    }

    /// A root's first pieces follow its header, while the others may still be busy.
    pub fn start_early(&mut self, wire: &mut Wire<'_>, buffer: &[u8]) -> Result<()> {
        if may_lend(wire.team(), buffer.len()) {
            return send_first_bytes(wire, buffer);
        }
        self.send(wire, buffer, self.held.min(HEAD_START), Wire::send_early)
    }

    fn send<'w>(
        &mut self,
        wire: &mut Wire<'w>,
        buffer: &[u8],
        end: usize,
        send: fn(&mut Wire<'w>, usize, &[&[u8]]) -> Result<bool>,
    ) -> Result<()> {
        self.post(wire, &buffer[..end]);
        for (target, sent) in &mut self.targets {
            while *sent < end {
                let piece = &buffer[*sent..end.min(*sent + wire.piece(*target, buffer.len()))];
                if !send(wire, *target, &[piece])? {
                    break;
                }
                *sent += piece.len();
            }
        }
        Ok(())
    }

    /// Sends the rest of `bytes` through the board, for as long as there are several targets and all take each piece.
    fn post(&mut self, wire: &mut Wire<'_>, bytes: &[u8]) {
        while let [(_, start), _, ..] = self.targets[..]
            && start < bytes.len()
            && self.targets.iter().all(|&(_, sent)| sent == start)
        {
            let piece = &bytes[start..bytes.len().min(start + SLOT)];
            let posted = wire.post(&self.targets.iter().map(|&(target, _)| target).collect::<Vec<_>>(), piece);
            if !posted.contains(&true) {
                return;
            }
            self.targets
                .iter_mut()
                .zip(posted)
                .filter(|&(_, posted)| posted)
                .for_each(|((_, sent), _)| *sent += piece.len());
        }
    }

    pub fn finish(mut self, wire: &mut Wire<'_>, buffer: &mut [u8]) -> Result<()> {
        if may_lend(wire.team(), buffer.len()) {
            let whole = [Region::run(Place::Output(0), 0..buffer.len())];
            let (sent, received) = whole.split_at(self.targets.len());
            return exchange(wire, &[], &mut [buffer], &[sent; 2], &[received; 2]);
        }
        wire.drive(|wire| {
            if self.held < buffer.len() {
                wire.receive(self.source, |frame| {
                    let place = buffer.get_mut(self.held..self.held + frame.len());
                    self.held += frame.len();
                    place.map(|place| copy_run(place, frame)).is_some()
                })?;
            }
            self.send(wire, buffer, self.held, Wire::send)?;
            Ok(self.held == buffer.len() && self.targets.iter().all(|&(_, sent)| sent == buffer.len()))
        })
    }
}
