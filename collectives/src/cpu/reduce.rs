//! The direct all-reduce and reduce-scatter for large buffers, which use a link to every peer.
//!
//! Each rank owns one chunk. The others send it their terms for that chunk, piece by piece; it reduces them straight
//! out of the links, and in an all-reduce sends each finished piece back while later ones are still coming. Every rank
//! sends and receives the least that any algorithm can, 2(n-1)/n of the buffer, in two hops. Because one rank sees all
//! terms of an element at once, half-precision sums can accumulate in f32, and everyone gets the same bytes.

use std::ops::Range;

use super::Wire;
use super::transport::MAX_PAYLOAD;
use crate::fold::fold;
use crate::{Order, Reduction, Result, Storage};

/// Chunks and pieces are multiples of this, which is a whole number of elements of any dtype that can be reduced.
pub(super) const GRAIN: usize = 64;
/// How many pieces of terms travel ahead of the first result.
const LEAD: usize = 2;

/// The longest piece for which all terms of any rank fit one frame.
pub(super) fn longest_piece(order: Option<&Order>) -> usize {
    let most_terms = order.and_then(|order| order.terms().iter().copied().max()).unwrap_or(1);
    MAX_PAYLOAD / most_terms.max(1) / GRAIN * GRAIN
}

/// This rank's terms.
enum Terms<'a> {
    /// The output is the one term.
    InPlace,
    /// Buffers as long as the output.
    Whole(&'a [&'a [u8]]),
    /// One term, as a chunk for each rank.
    Chunks(&'a [&'a [u8]]),
}

/// What a link carries, in this order: terms `0..LEAD`, then a result and the next terms in turn.
#[derive(Clone, Copy, PartialEq)]
enum Item {
    Terms(usize),
    Result(usize),
}

/// How a buffer is cut into chunks, and those into pieces.
struct Cut {
    /// Each rank's chunk: a range of the output in an all-reduce, and otherwise just a size.
    chunks: Vec<Range<usize>>,
    piece: usize,
    pieces: usize,
}

impl Cut {
    fn new(chunks: Vec<Range<usize>>, order: Option<&Order>) -> Cut {
        let piece = longest_piece(order);
        let pieces = chunks.iter().map(|chunk| chunk.len().div_ceil(piece)).max().unwrap_or(0);
        Cut { chunks, piece, pieces }
    }

    /// The cut of an all-reduce of `len` bytes among `size` ranks.
    fn even(len: usize, size: usize, order: Option<&Order>) -> Cut {
        let chunk = len.div_ceil(size).next_multiple_of(GRAIN);
        Cut::new((0..size).map(|rank| len.min(rank * chunk)..len.min((rank + 1) * chunk)).collect(), order)
    }

    /// Piece `index` of `owner`'s chunk. It is empty past the chunk's end, and then no frame travels.
    fn span(&self, owner: usize, index: usize) -> Range<usize> {
        let Range { start, end } = self.chunks[owner];
        end.min(start + index * self.piece)..end.min(start + (index + 1) * self.piece)
    }
}

struct Pipeline<'a> {
    terms: Terms<'a>,
    output: &'a mut [u8],
    reduction: Reduction<'a>,
    cut: Cut,
    /// How many items have been sent to, and received from, each rank.
    sent: Vec<usize>,
    received: Vec<usize>,
    reduced: usize,
    /// A copy of the piece that is being reduced in place, where that keeps the terms in rank order.
    scratch: Storage,
}

/// Sends each peer the next of the pieces with which the coming [`all_reduce`] of `terms` begins.
pub(super) fn send_first_terms(wire: &mut Wire<'_>, terms: &[&[u8]], order: Option<&Order>) -> Result<()> {
    let Some(first) = terms.first() else { return Ok(()) };
    let cut = Cut::even(first.len(), wire.team().size(), order);
    for peer in wire.peers() {
        let index = wire.head_start(peer);
        let parts: Vec<_> = terms.iter().map(|term| &term[cut.span(peer, index)]).collect();
        if index < LEAD.min(cut.pieces) && wire.send_early(peer, &parts)? {
            wire.advance_head_start(peer, 1);
        }
    }
    Ok(())
}

pub(super) fn all_reduce(
    wire: &mut Wire<'_>,
    terms: Option<&[&[u8]]>,
    output: &mut [u8],
    reduction: Reduction<'_>,
    finished: &mut Vec<Range<usize>>,
) -> Result<()> {
    let cut = Cut::even(output.len(), wire.team().size(), reduction.order);
    let terms = terms.map_or(Terms::InPlace, Terms::Whole);
    let mut pipeline = Pipeline::new(terms, output, reduction, cut, wire.take_head_start());
    pipeline.run(wire).inspect_err(|_| *finished = pipeline.finished(wire.team().rank()))
}

pub(crate) fn reduce_scatter(
    wire: &mut Wire<'_>,
    chunks: &[&[u8]],
    output: &mut [u8],
    reduction: Reduction<'_>,
) -> Result<()> {
    let cut = Cut::new(chunks.iter().map(|chunk| 0..chunk.len()).collect(), reduction.order);
    Pipeline::new(Terms::Chunks(chunks), output, reduction, cut, vec![0; chunks.len()]).run(wire)
}

impl<'a> Pipeline<'a> {
    fn new(terms: Terms<'a>, output: &'a mut [u8], reduction: Reduction<'a>, cut: Cut, sent: Vec<usize>) -> Self {
        let received = vec![0; sent.len()];
        Pipeline { terms, output, reduction, cut, sent, received, reduced: 0, scratch: Storage::default() }
    }

    fn run(&mut self, wire: &mut Wire<'_>) -> Result<()> {
        wire.drive(|wire| {
            for peer in wire.peers() {
                while self.send(wire, peer)? {}
            }
            self.reduce(wire)?;
            for peer in wire.peers() {
                while self.receive_result(wire, peer)? {}
            }
            let through = |peer: usize| self.item(self.sent[peer]).or(self.item(self.received[peer])).is_none();
            Ok(self.reduced == self.cut.pieces && wire.peers().all(through))
        })
    }

    /// The start of each chunk, as far as this rank has reduced or received it.
    fn finished(&self, rank: usize) -> Vec<Range<usize>> {
        let is_result = |&index: &usize| matches!(self.item(index), Some(Item::Result(_)));
        let pieces =
            |owner| if owner == rank { self.reduced } else { (0..self.received[owner]).filter(is_result).count() };
        let chunks = self.cut.chunks.iter().enumerate();
        chunks.map(|(owner, chunk)| chunk.start..self.cut.span(owner, pieces(owner)).start).collect()
    }

    fn item(&self, index: usize) -> Option<Item> {
        let lead = if matches!(self.terms, Terms::Chunks(_)) { usize::MAX } else { LEAD.min(self.cut.pieces) };
        match index.checked_sub(lead) {
            None => (index < self.cut.pieces).then_some(Item::Terms(index)),
            Some(after) if after >= 2 * (self.cut.pieces - lead) => {
                (index < 2 * self.cut.pieces).then(|| Item::Result(index - self.cut.pieces))
            }
            Some(after) if after % 2 == 0 => Some(Item::Result(after / 2)),
            Some(after) => Some(Item::Terms(lead + after / 2)),
        }
    }

    /// This rank's terms for `span` of `owner`'s chunk, unless they are in the output.
    fn given(&self, owner: usize, span: Range<usize>) -> Option<Vec<&'a [u8]>> {
        match self.terms {
            Terms::InPlace => None,
            Terms::Whole(terms) => Some(terms.iter().map(|term| &term[span.clone()]).collect()),
            Terms::Chunks(chunks) => Some(vec![&chunks[owner][span]]),
        }
    }

    fn send(&mut self, wire: &mut Wire<'_>, peer: usize) -> Result<bool> {
        let parts = match self.item(self.sent[peer]) {
            Some(Item::Terms(index)) => {
                let span = self.cut.span(peer, index);
                self.given(peer, span.clone()).unwrap_or_else(|| vec![&self.output[span]])
            }
            Some(Item::Result(index)) if index < self.reduced => {
                vec![&self.output[self.cut.span(wire.team().rank(), index)]]
            }
            _ => return Ok(false),
        };
        let sent = wire.send(peer, &parts)?;
        self.sent[peer] += usize::from(sent);
        Ok(sent)
    }

    /// Reduces the next piece of this rank's chunk, if every term for it has come.
    fn reduce(&mut self, wire: &mut Wire<'_>) -> Result<()> {
        let next = Some(Item::Terms(self.reduced));
        if self.reduced == self.cut.pieces || wire.peers().any(|peer| self.item(self.received[peer]) != next) {
            return Ok(());
        }
        let (rank, reduction) = (wire.team().rank(), self.reduction);
        let span = self.cut.span(rank, self.reduced);
        let (len, own) = (span.len(), self.given(rank, span.clone()));
        let frame = |peer: usize| (peer, len * reduction.order.map_or(1, |order| order.terms()[peer]));
        let senders: Vec<_> =
            (0..wire.team().size()).filter(|&peer| peer != rank).map(frame).filter(|sender| sender.1 > 0).collect();
        let arrived = wire.receive_all(&senders, |frames| {
            let (before, after) = frames.split_at(senders.partition_point(|&(peer, _)| peer < rank));
            let [before, after] = [before, after].map(|frames| frames.iter().flat_map(|frame| frame.chunks(len)));
            // In place, this rank's term is added first. That keeps the result of rank order only on ranks 0 and 1.
            let own = own.or_else(|| (rank >= 2).then(|| vec![self.scratch.set(&self.output[span.clone()])]));
            let terms: Vec<_> = before.chain(own.iter().flatten().copied()).chain(after).collect();
            if len > 0 {
                fold(&mut self.output[span], own.is_none(), &terms, reduction);
            }
        })?;
        if arrived {
            self.reduced += 1;
            self.received.iter_mut().for_each(|received| *received += 1);
        }
        Ok(())
    }

    fn receive_result(&mut self, wire: &mut Wire<'_>, peer: usize) -> Result<bool> {
        let Some(Item::Result(index)) = self.item(self.received[peer]) else { return Ok(false) };
        let span = self.cut.span(peer, index);
        let arrived = wire.receive_exactly(peer, &mut self.output[span])?;
        self.received[peer] += usize::from(arrived);
        Ok(arrived)
    }
}
