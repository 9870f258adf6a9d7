//! Moving a long run of bytes between two workers of one host with a single copy.
//!
//! The sender *lends* the run: it says where that is, and sends nothing more until it has a receipt. The receiver reads
//! as much of it as it can straight into place. The receipt says how much that was, and the rest travels in frames.

use std::os::fd::AsFd;
use std::time::{Duration, Instant};

use serde::{Deserialize, Serialize};

use super::Wire;
use super::cursor::Cursor;
use super::loan_costs::Way;
use crate::os::{Lent, Witness};
use crate::{Place, Result};

/// Below this, the system call and the receipt cost more than the second copy.
pub(super) const LEAST_LOAN: usize = 128 << 10;
/// The same for a row of the receiver's. And the most that is read before the other peers have their turn.
const LEAST_READ: usize = 32 << 10;
const MOST_READ: usize = 4 << 20;
/// The pause after a read that has failed. Mostly the kernel forbids all of them.
const UNREADABLE: u32 = 1000;

#[derive(Clone, Copy, Serialize, Deserialize)]
enum Note {
    /// These bytes follow the frames that were sent before.
    Loan(Lent),
    /// The receiver wants the next `pause` streams of this size in frames.
    Receipt { taken: usize, pause: u32 },
}

/// One call's loans to and from one peer. Dropping it ends the former.
pub(super) struct Loans {
    peer: usize,
    /// The lengths of the stream to the peer, and of that from it.
    sent: usize,
    received: usize,
    /// The loan that has no receipt yet, and its length.
    out: Option<(Witness, usize)>,
    /// `None` before the first long run. It is false once the peer has left a part of one.
    may_lend: Option<bool>,
    /// The peer's loan that is being read, and how much of it has been.
    borrowed: Option<(Lent, usize)>,
    receipt: Option<Note>,
    /// The bytes that have been copied since the last receipt, and the time for that: out of frames, and from a loan.
    copied: [(usize, Duration); 2],
}

impl Loans {
    pub fn new(peer: usize, sent: usize, received: usize) -> Loans {
        let (out, may_lend, borrowed, receipt, copied) = Default::default();
        Loans { peer, sent, received, out, may_lend, borrowed, receipt, copied }
    }

    /// Says whether the stream waits for a loan. That is an earlier one, or its next `run`.
    pub fn lend(&mut self, wire: &mut Wire<'_>, run: &[u8]) -> Result<bool> {
        let Some(link) = wire.near_link(self.peer).filter(|_| self.out.is_none() && run.len() >= LEAST_LOAN) else {
            return Ok(self.out.is_some());
        };
        if !*self.may_lend.get_or_insert_with(|| link.loan_costs().of(self.sent).begin_stream()) {
            return Ok(false);
        }
        let witness = Witness::new();
        if self.send(wire, Note::Loan(witness.lend(run)))? {
            self.out = Some((witness, run.len()));
        }
        Ok(true)
    }

    /// Runs `copy`, which takes `bytes` from the peer.
    pub fn timed<T>(&mut self, way: Way, bytes: usize, copy: impl FnOnce() -> T) -> T {
        let (start, outcome, copied) = (Instant::now(), copy(), &mut self.copied[way as usize]);
        *copied = (copied.0 + bytes, copied.1 + start.elapsed());
        outcome
    }

    /// Tells the link what the copies so far have cost, if they were enough to measure.
    pub fn note_cost(&mut self, wire: &Wire<'_>, way: Way) {
        let (bytes, time) = std::mem::take(&mut self.copied[way as usize]);
        if let Some(link) = wire.near_link(self.peer).filter(|_| bytes >= LEAST_LOAN) {
            link.loan_costs().of(self.received).note(way, bytes, time);
        }
    }

    pub fn owes_receipt(&self) -> bool {
        self.receipt.is_some() || self.borrowed.is_some()
    }

    /// Reads a part of the peer's loan into `outputs`, if it has made one. Gives the bytes that its receipt is for.
    ///
    /// Call it when no frame of the peer's is left. Those before a loan have arrived by the time that it has.
    pub fn serve(&mut self, wire: &mut Wire<'_>, to: &mut Cursor<'_>, outputs: &mut [&mut [u8]]) -> Result<usize> {
        if let Some((bytes, taken)) = self.borrowed.take() {
            self.read(wire, bytes, taken, to, outputs);
            wire.note_progress();
        }
        if let Some(receipt) = self.receipt
            && self.send(wire, receipt)?
        {
            self.receipt = None;
        }
        let may_come = self.out.is_some() || to.left() > 0 && self.borrowed.is_none();
        if may_come && wire.shares_memory(self.peer) { self.take_note(wire) } else { Ok(0) }
    }

    fn send(&self, wire: &mut Wire<'_>, note: Note) -> Result<bool> {
        let mut room = [0; 64];
        let note = postcard::to_slice(&note, &mut room).expect("a note has at most four numbers");
        wire.with_loans(|wire| wire.send(self.peer, &[note]))
    }

    fn take_note(&mut self, wire: &mut Wire<'_>) -> Result<usize> {
        let mut note = None;
        let decode = |frame: &[u8]| postcard::from_bytes(frame).map(|sent| note = Some(sent)).is_ok();
        wire.with_loans(|wire| wire.receive(self.peer, decode))?;
        match (note, &self.out) {
            (None, _) => Ok(0),
            (Some(Note::Loan(bytes)), _) => {
                self.borrowed = Some((bytes, 0));
                Ok(0)
            }
            (Some(Note::Receipt { taken, pause }), &Some((_, len))) if taken <= len => {
                (self.out, self.may_lend) = (None, Some(taken == len && pause == 0));
                wire.near_link(self.peer).inspect(|link| link.loan_costs().of(self.sent).set_pause(pause));
                wire.count_sent(taken);
                Ok(taken)
            }
            _ => Err(wire.garbled(self.peer)),
        }
    }

    /// Reads on after the `taken` bytes. That ends with a receipt, unless there is more to read.
    fn read(&mut self, wire: &Wire<'_>, bytes: Lent, taken: usize, to: &mut Cursor<'_>, outputs: &mut [&mut [u8]]) {
        let (left, mut ahead) = (bytes.len - taken, *to);
        let next = (left.min(to.left()) > 0).then(|| ahead.next(left.min(MOST_READ)));
        let next = next.filter(|(_, run)| run.len() >= left.min(LEAST_READ));
        let Some(((Place::Output(index), run), link)) = next.zip(wire.near_link(self.peer)) else {
            self.receipt = Some(Note::Receipt { taken, pause: 0 });
            return;
        };
        let out = &mut outputs[index][run];
        if !self.timed(Way::Loan, out.len(), || bytes.read(link.socket().as_fd(), taken, out)) {
            self.receipt = Some(Note::Receipt { taken, pause: UNREADABLE });
            return;
        }
        *to = ahead;
        if out.len() < left {
            self.borrowed = Some((bytes, taken + out.len()));
            return;
        }
        self.note_cost(wire, Way::Loan);
        // A peer that only sends makes its copy while this rank makes the other.
        let copies = if self.sent >= LEAST_LOAN { 2.0 } else { 1.0 };
        let pause = link.loan_costs().of(self.received).pause_to_ask(copies);
        self.receipt = Some(Note::Receipt { taken: bytes.len, pause });
    }
}
