//! Frames: a little-endian `u32` length and one message in CBOR.
//!
//! A struct is the array of its fields, in the order of their numbers. An enum is its variant's number and the array of
//! that variant's fields. `docs/protocol.md` has the rules for adding to either, and `tests/growth.rs` shows them.

use minicbor::{Decode, Encode};

use crate::{FrameError, wire};

/// The largest frame that a coordinator reads.
pub const MAX_TO_COORDINATOR: usize = 1 << 20;
/// The largest frame that a worker reads from a coordinator.
pub const MAX_TO_WORKER: usize = 64 << 20;

/// Where the number of a message's own variant is: after the byte that opens its array.
const VARIANT_OFFSET: usize = 1;

/// What a frame can carry: any type that derives `minicbor`'s `Encode` and `Decode`.
pub trait Message: Encode<()> + for<'b> Decode<'b, ()> {}

impl<T: Encode<()> + for<'b> Decode<'b, ()>> Message for T {}

/// Most of a message is written one byte at a time. Pushing those takes half as long as `minicbor`'s writer for a `Vec`.
struct Appender<'a>(&'a mut Vec<u8>);

impl minicbor::encode::Write for Appender<'_> {
    type Error = std::convert::Infallible;

    #[inline(always)]
    fn write_all(&mut self, bytes: &[u8]) -> Result<(), Self::Error> {
        match *bytes {
            [byte] => self.0.push(byte),
            _ => self.0.extend_from_slice(bytes),
        }
        Ok(())
    }
}

/// Appends `message` to `out` as one frame.
pub fn encode(message: &impl Message, out: &mut Vec<u8>) {
    let start = out.len();
    out.extend([0; 4]);
    minicbor::encode(message, Appender(out)).expect("messages always serialise into a vector");
    let size = u32::try_from(out.len() - start - 4).unwrap_or(u32::MAX);
    out[start..start + 4].copy_from_slice(&size.to_le_bytes());
}

/// The message in a frame's `body`, which is what follows its length. `None` if only a newer release knows it.
pub fn decode<T: Message>(body: &[u8]) -> Result<Option<T>, FrameError> {
    let mut input = minicbor::Decoder::new(body);
    match input.decode() {
        Ok(message) if input.position() == body.len() => Ok(Some(message)),
        Ok(_) => Err(FrameError::Malformed("bytes follow the message".into())),
        Err(error) if error.is_unknown_variant() && error.position() == Some(VARIANT_OFFSET) => Ok(None),
        Err(error) => Err(match wire::unknown_variant(&error) {
            Some(cause) => FrameError::UnknownVariant(cause.to_string()),
            None => FrameError::Malformed(error.to_string()),
        }),
    }
}

/// Turns the bytes of one direction of a link into messages.
#[derive(Debug)]
pub struct Decoder {
    buffer: Vec<u8>,
    read: usize,
    limit: usize,
}

impl Decoder {
    /// A decoder that refuses frames over `limit` bytes.
    pub fn new(limit: usize) -> Decoder {
        Decoder { buffer: Vec::new(), read: 0, limit }
    }

    pub fn push(&mut self, bytes: &[u8]) {
        self.buffer.drain(..std::mem::take(&mut self.read));
        self.buffer.extend_from_slice(bytes);
    }

    /// The next whole message, if there is one. Messages that only a newer release knows are skipped.
    pub fn pop<T: Message>(&mut self) -> Result<Option<T>, FrameError> {
        while let Some((size, rest)) = self.buffer[self.read..].split_first_chunk() {
            let size = u32::from_le_bytes(*size) as usize;
            if size > self.limit {
                return Err(FrameError::TooLarge { size, limit: self.limit });
            }
            let Some(body) = rest.get(..size) else { break };
            let message = decode(body)?;
            self.read += 4 + size;
            if message.is_some() {
                return Ok(message);
            }
        }
        Ok(None)
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::{Hello, Intent, ToCoordinator};

    fn hello() -> ToCoordinator {
        ToCoordinator::Hello(Hello::new("job", Intent::Work))
    }

    fn decode(bytes: &[u8]) -> Result<Option<ToCoordinator>, FrameError> {
        let mut decoder = Decoder::new(100);
        decoder.push(bytes);
        decoder.pop()
    }

    #[test]
    fn the_opening_bytes_are_fixed() {
        let mut bytes = Vec::new();
        encode(&hello(), &mut bytes);
        assert_eq!(bytes, b"\x0d\0\0\0\x82\0\x81\x84\x63job\x82\0\x80\xf6\xa0");
    }

    #[test]
    fn messages_survive_any_split() {
        let mut bytes = Vec::new();
        encode(&hello(), &mut bytes);
        encode(&ToCoordinator::Drain, &mut bytes);
        for size in 1..bytes.len() {
            let mut decoder = Decoder::new(100);
            let mut messages = Vec::new();
            for piece in bytes.chunks(size) {
                decoder.push(piece);
                messages.extend(std::iter::from_fn(|| decoder.pop::<ToCoordinator>().unwrap()));
            }
            assert_eq!(messages, [hello(), ToCoordinator::Drain]);
        }
    }

    #[test]
    fn bad_input_is_refused_before_it_is_buffered() {
        assert_eq!(decode(b"\x65\0\0\0"), Err(FrameError::TooLarge { size: 101, limit: 100 }));
        assert!(matches!(decode(b"\x01\0\0\0\x7f"), Err(FrameError::Malformed(_))));
    }

    #[test]
    fn lengths_and_nesting_cost_no_more_than_the_bytes_that_came() {
        let malformed = |body: &[u8]| matches!(super::decode::<ToCoordinator>(body), Err(FrameError::Malformed(_)));
        // `Probed` with a list, `Busy` with a text and `Itemized` with a map, each of the greatest length.
        for start in [b"\x82\x0c\x81\x9b", b"\x82\x0e\x81\x7b", b"\x82\x0f\x81\xbb"] {
            assert!(malformed(&[&start[..], &[0xff; 8]].concat()));
        }
        // A heartbeat with an unknown field of a million nested arrays, with and without lengths.
        for array in [0x81, 0x9f] {
            assert!(malformed(&[b"\x82\x02\x81".to_vec(), vec![array; 1 << 20]].concat()));
        }
        let nested = [b"\x82\x02".to_vec(), vec![0x81; 1 << 20], vec![0]].concat();
        assert_eq!(super::decode(&nested), Ok(Some(ToCoordinator::Heartbeat)));
        assert!(malformed(b"\x82\x02\x80\0"), "a byte follows the message");
    }
}
