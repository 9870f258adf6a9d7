//! The all-gather of a call's headers, which are small and differ in size, in as few hops as possible.
//!
//! It is Bruck's algorithm with a radix of 8: up to 8 members take one hop, up to 64 take two. A member holds the
//! headers of a run of ranks that starts at its own, and each round makes that run eight times as long.

use std::ops::Range;

use super::Wire;
use super::transport::MAX_PAYLOAD;
use crate::{Result, Storage};

pub(super) const RADIX: usize = 8;
/// Each header, and each message of headers, starts with its size in this many bytes, which keeps what follows aligned.
const PREFIX: usize = 16;

/// Every member's header.
pub(crate) struct Headers {
    rank: usize,
    bytes: Storage,
    /// Where each header is in `bytes`, from this rank's onwards.
    ranges: Vec<Range<usize>>,
}

impl Headers {
    pub fn of(&self, rank: usize) -> &[u8] {
        let size = self.ranges.len();
        &self.bytes[self.ranges[(rank + size - self.rank) % size].clone()]
    }

    /// The first `count` headers, as they travel.
    fn message(&self, count: usize) -> &[u8] {
        &self.bytes[..self.ranges[count - 1].end.next_multiple_of(PREFIX)]
    }

    /// Adds the `count` headers of a message. `None` if that is not what it holds.
    fn append(&mut self, message: &[u8], count: usize) -> Option<()> {
        let mut at = self.bytes.len();
        self.bytes.extend(message);
        for _ in 0..count {
            let start = at + PREFIX;
            let end = start.checked_add(size_at(self.bytes.get(at..)?)?).filter(|&end| end <= self.bytes.len())?;
            self.ranges.push(start..end);
            at = end.next_multiple_of(PREFIX);
        }
        (at == self.bytes.len()).then_some(())
    }
}

fn prefix(size: usize) -> [u8; PREFIX] {
    (size as u128).to_le_bytes()
}

fn size_at(bytes: &[u8]) -> Option<usize> {
    u128::from_le_bytes(*bytes.first_chunk()?).try_into().ok()
}

/// One message out and one in.
struct Hop {
    to: usize,
    from: usize,
    count: usize,
    sent: usize,
    expected: Option<usize>,
    received: Vec<u8>,
}

/// Gathers every member's header: `head` followed by `parts`. A header of more than `limit` bytes is treated as
/// malformed. `meanwhile` is called while this member waits for headers, and has none to send.
pub(crate) fn gather_headers(
    wire: &mut Wire<'_>,
    head: &[u8],
    parts: &[&[u8]],
    limit: usize,
    mut meanwhile: impl FnMut(&mut Wire<'_>) -> Result<()>,
) -> Result<Headers> {
    let (rank, size) = (wire.team().rank(), wire.team().size());
    let len = head.len() + parts.iter().map(|part| part.len()).sum::<usize>();
    let mut headers = Headers {
        rank,
        bytes: Storage::with_capacity((len + 2 * PREFIX) * size.min(RADIX)),
        ranges: Vec::with_capacity(size),
    };
    [&prefix(len)[..], head].iter().chain(parts).for_each(|part| headers.bytes.extend(part));
    headers.bytes.align();
    headers.ranges.push(PREFIX..PREFIX + len);

    while headers.ranges.len() < size {
        let held = headers.ranges.len();
        let mut hops: Vec<_> = (held..size.min(held * RADIX))
            .step_by(held)
            .map(|distance| Hop {
                to: (rank + size - distance) % size,
                from: (rank + distance) % size,
                count: held.min(size - distance),
                sent: 0,
                expected: None,
                received: Vec::new(),
            })
            .collect();
        let pass = |wire: &mut Wire<'_>| {
            let mut done = true;
            for hop in &mut hops {
                done &= hop.send(wire, headers.message(hop.count))?;
            }
            if done {
                meanwhile(wire)?;
            }
            for hop in &mut hops {
                done &= hop.receive(wire, hop.count * (limit + 2 * PREFIX))?;
            }
            Ok(done)
        };
        wire.with_headers(|wire| wire.drive(pass))?;
        for hop in hops {
            headers.append(&hop.received, hop.count).ok_or_else(|| wire.garbled(hop.from))?;
        }
    }
    Ok(headers)
}

impl Hop {
    fn send(&mut self, wire: &mut Wire<'_>, message: &[u8]) -> Result<bool> {
        while self.sent < message.len() {
            let size = prefix(message.len());
            let head = if self.sent == 0 { &size[..] } else { &[] };
            let body = &message[self.sent..message.len().min(self.sent + MAX_PAYLOAD - PREFIX)];
            if !wire.send(self.to, &[head, body])? {
                return Ok(false);
            }
            self.sent += body.len();
        }
        Ok(true)
    }

    /// Memory grows with the bytes that arrive, never with the size that is claimed.
    fn receive(&mut self, wire: &mut Wire<'_>, limit: usize) -> Result<bool> {
        while self.expected != Some(self.received.len()) {
            let arrived = wire.receive(self.from, |mut frame| {
                if self.expected.is_none() {
                    self.expected = size_at(frame).filter(|&size| size <= limit);
                    frame = frame.get(PREFIX..).unwrap_or_default();
                }
                self.received.extend_from_slice(frame);
                self.expected.is_some_and(|expected| self.received.len() <= expected)
            })?;
            if !arrived {
                return Ok(false);
            }
        }
        Ok(true)
    }
}
