//! Moving large buffers unchanged: the broadcast, and the general exchange behind gathers and scatters.

use std::ops::Range;

use super::Wire;
use super::headers::RADIX;
use super::transport::MAX_PARTS;
use crate::os::SLOT;
use crate::tensor::copy_run;
use crate::{Place, Region, Result, Team};

/// A root sends straight to everyone while it has to copy no more than this.
const DIRECT_BYTES: usize = 1 << 20;

/// How much of a buffer may leave before the call has settled. It leaves room in the link for other calls.
pub(crate) const HEAD_START: usize = 512 << 10;
/// In a gather through shared memory, this much takes as long as the headers do. More would only push data out of the
/// cache.
const NEAR_HEAD_START: usize = 32 << 10;

/// Whether a root sends `len` bytes straight to everyone. Through its board, it copies them only once for all.
fn is_direct(team: &Team, len: usize) -> bool {
    let shares_memory =
        || team.hosts().count() == 1 && team.members().iter().all(|member| member.profile.endpoint.local.is_some());
    let copies = if team.size() <= RADIX && shares_memory() { 1 } else { team.size() - 1 };
    len.saturating_mul(copies) <= DIRECT_BYTES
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

/// A position in a list of regions.
#[derive(Clone, Copy)]
pub(crate) struct Cursor<'a> {
    regions: &'a [Region],
    row: usize,
    column: usize,
    whole: usize,
    left: usize,
}

impl<'a> Cursor<'a> {
    pub fn new(regions: &'a [Region]) -> Self {
        let whole = regions.iter().map(Region::len).sum();
        Cursor { regions, row: 0, column: 0, whole, left: whole }
    }

    /// The next run of at most `most` bytes. Some must be left.
    #[inline]
    fn next(&mut self, most: usize) -> (Place, Range<usize>) {
        while self.row == self.regions[0].rows || self.regions[0].width == 0 {
            (self.regions, self.row) = (&self.regions[1..], 0);
        }
        let region = &self.regions[0];
        let start = region.offset + self.row * region.pitch + self.column;
        let len = most.min(region.width - self.column);
        self.left -= len;
        self.column += len;
        if self.column == region.width {
            (self.row, self.column) = (self.row + 1, 0);
        }
        (region.place, start..start + len)
    }

    /// Writes `bytes` to the next regions of `outputs`, and says whether there was room for all of them.
    #[inline]
    pub fn fill(&mut self, outputs: &mut [&mut [u8]], mut bytes: &[u8]) -> bool {
        while !bytes.is_empty() && self.left > 0 {
            let (Place::Output(index), run) = self.next(bytes.len()) else { return false };
            let (part, rest) = bytes.split_at(run.len());
            copy_run(&mut outputs[index][run], part);
            bytes = rest;
        }
        bytes.is_empty()
    }
}

/// Sends each peer the next piece of `bytes`, with which this rank's part in the coming [`exchange`] begins.
pub(crate) fn send_first_bytes(wire: &mut Wire<'_>, bytes: &[u8]) -> Result<()> {
    for peer in wire.peers() {
        let sent = wire.head_start(peer);
        // A link's kind is known only once this call has used it, which may be for the piece before.
        let most = if wire.shares_memory(peer) { NEAR_HEAD_START.max(sent) } else { HEAD_START };
        let piece = &bytes[sent..bytes.len().min(most).min(sent + wire.piece(peer, bytes.len()))];
        if !piece.is_empty() && wire.send_early(peer, &[piece])? {
            wire.advance_head_start(peer, piece.len());
        }
    }
    Ok(())
}

/// Every pair of ranks streams directly. Small regions are packed together into frames.
pub(crate) fn exchange(
    wire: &mut Wire<'_>,
    inputs: &[&[u8]],
    outputs: &mut [&mut [u8]],
    sends: &[&[Region]],
    receives: &[&[Region]],
) -> Result<()> {
    let mut flows: Vec<_> =
        wire.peers().map(|peer| (peer, Cursor::new(sends[peer]), Cursor::new(receives[peer]))).collect();
    let head_start = wire.take_head_start();
    for (peer, sending, _) in &mut flows {
        while sending.whole - sending.left < head_start[*peer] {
            sending.next(head_start[*peer] - (sending.whole - sending.left));
        }
    }
    // A frame for each peer in turn, so that a piece that goes to all of them is read from memory once.
    wire.drive(|wire| {
        for (peer, sending, _) in flows.iter_mut().filter(|(_, sending, _)| sending.left > 0) {
            let (mut ahead, mut parts, mut room) = (*sending, Vec::new(), wire.piece(*peer, sending.whole));
            while ahead.left > 0 && room > 0 && parts.len() < MAX_PARTS {
                let (place, run) = ahead.next(room);
                room -= run.len();
                parts.push(match place {
                    Place::Input(index) => &inputs[index][run],
                    Place::Output(index) => &outputs[index][run],
                });
            }
            if wire.send(*peer, &parts)? {
                *sending = ahead;
            }
        }
        for (peer, _, receiving) in flows.iter_mut().filter(|(_, _, receiving)| receiving.left > 0) {
            wire.receive(*peer, |frame| receiving.fill(outputs, frame))?;
        }
        Ok(flows.iter().all(|(_, sending, receiving)| sending.left == 0 && receiving.left == 0))
    })
}
