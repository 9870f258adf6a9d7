//! The general exchange behind gathers and scatters. Every pair of ranks streams directly.

use std::ops::Range;

use super::Wire;
use super::cursor::Cursor;
use super::loan_costs::Way;
use super::loans::Loans;
use super::transport::MAX_PARTS;
use crate::{Place, Region, Result};

/// How much of a buffer may leave before the call has settled. It leaves room in the link for other calls.
pub(crate) const HEAD_START: usize = 512 << 10;
/// In a gather through shared memory, this much takes as long as the headers do. More would only push data out of the
/// cache.
const NEAR_HEAD_START: usize = 32 << 10;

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

/// The two streams between this rank and a peer.
struct Flow<'a> {
    peer: usize,
    sending: Cursor<'a>,
    receiving: Cursor<'a>,
    loans: Loans,
}

impl Flow<'_> {
    /// Lends the next run if it is long, and otherwise packs short ones into a frame.
    fn send(&mut self, wire: &mut Wire<'_>, inputs: &[&[u8]], outputs: &[&mut [u8]]) -> Result<()> {
        let bytes = |(place, run): (Place, Range<usize>)| match place {
            Place::Input(index) => &inputs[index][run],
            Place::Output(index) => &outputs[index][run],
        };
        let mut ahead = self.sending;
        if ahead.left() == 0 || self.loans.lend(wire, bytes({ ahead }.next(usize::MAX)))? {
            return Ok(());
        }
        let (mut parts, mut room) = (Vec::new(), wire.piece(self.peer, ahead.whole()));
        while ahead.left() > 0 && room > 0 && parts.len() < MAX_PARTS {
            let part = bytes(ahead.next(room));
            room -= part.len();
            parts.push(part);
        }
        if wire.send(self.peer, &parts)? {
            self.sending = ahead;
        }
        Ok(())
    }

    fn receive(&mut self, wire: &mut Wire<'_>, outputs: &mut [&mut [u8]]) -> Result<()> {
        let is_coming = self.receiving.left() > 0;
        let fill = |frame: &[u8]| self.loans.timed(Way::Frames, frame.len(), || self.receiving.fill(outputs, frame));
        if is_coming && wire.receive(self.peer, fill)? {
            return Ok(());
        }
        let taken = self.loans.serve(wire, &mut self.receiving, outputs)?;
        self.sending.skip(taken);
        Ok(())
    }

    fn is_done(&self) -> bool {
        self.sending.left() == 0 && self.receiving.left() == 0 && !self.loans.owes_receipt()
    }
}

pub(crate) fn exchange(
    wire: &mut Wire<'_>,
    inputs: &[&[u8]],
    outputs: &mut [&mut [u8]],
    sends: &[&[Region]],
    receives: &[&[Region]],
) -> Result<()> {
    let head_start = wire.take_head_start();
    let flow = |peer: usize| {
        let (mut sending, receiving) = (Cursor::new(sends[peer]), Cursor::new(receives[peer]));
        sending.skip(head_start[peer]);
        Flow { peer, sending, receiving, loans: Loans::new(peer, sending.whole(), receiving.whole()) }
    };
    let mut flows = Vec::from_iter(wire.peers().map(flow));
    // A frame for each peer in turn, so that a piece that goes to all of them is read from memory once.
    wire.drive(|wire| {
        flows.iter_mut().try_for_each(|flow| flow.send(wire, inputs, outputs))?;
        flows.iter_mut().try_for_each(|flow| flow.receive(wire, outputs))?;
        Ok(flows.iter().all(Flow::is_done))
    })?;
    flows.iter_mut().for_each(|flow| flow.loans.note_cost(wire, Way::Frames));
    Ok(())
}
