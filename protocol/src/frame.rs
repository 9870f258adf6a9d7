//! Frames: a little-endian `u32` length and one postcard message. Bytes after the message are ignored, which leaves room
//! for fields that an older reader does not know.

use serde::Serialize;
use serde::de::DeserializeOwned;

use crate::channel::{OLDEST_VERSION, VERSION};

/// The largest frame that a coordinator reads.
pub const MAX_TO_COORDINATOR: usize = 1 << 20;
/// The largest frame that a worker reads from a coordinator.
pub const MAX_TO_WORKER: usize = 64 << 20;

#[derive(Debug, PartialEq, Eq, thiserror::Error)]
pub enum FrameError {
    #[error("the other side does not speak Reknit's protocol; check the address and the port")]
    Stranger,
    #[error(
        "the other side speaks protocol versions {0} to {1}, and this one {OLDEST_VERSION} to {VERSION}; \
         upgrade the older of the two"
    )]
    Version(u16, u16),
    #[error("a frame of {size} bytes is over the limit of {limit}")]
    TooLarge { size: usize, limit: usize },
    #[error("a malformed frame: {0}")]
    Malformed(postcard::Error),
    #[error("the other side needs a token; give the same one with --token-file")]
    TokenNeeded,
    #[error("the other side has no token, and this one has; give both the same --token-file")]
    PeerHasNoToken,
    #[error("the other side has another token; give both the same --token-file")]
    WrongToken,
    #[error("TLS has failed: {0}")]
    Tls(String),
}

/// Appends `message` to `out` as one frame.
pub fn encode<T: Serialize>(message: &T, out: &mut Vec<u8>) {
    let start = out.len();
    out.extend([0; 4]);
    postcard::to_io(message, &mut *out).expect("messages always serialise into a vector");
    let size = u32::try_from(out.len() - start - 4).unwrap_or(u32::MAX);
    out[start..start + 4].copy_from_slice(&size.to_le_bytes());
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

    /// The next whole message, if there is one.
    pub fn pop<T: DeserializeOwned>(&mut self) -> Result<Option<T>, FrameError> {
        let Some((size, rest)) = self.buffer[self.read..].split_first_chunk() else { return Ok(None) };
        let size = u32::from_le_bytes(*size) as usize;
        if size > self.limit {
            return Err(FrameError::TooLarge { size, limit: self.limit });
        }
        let Some(body) = rest.get(..size) else { return Ok(None) };
        let (message, _newer_fields) = postcard::take_from_bytes(body).map_err(FrameError::Malformed)?;
        self.read += 4 + size;
        Ok(Some(message))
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
        assert_eq!(bytes, b"\x08\0\0\0\0\x03job\0\0\0");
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
    fn a_newer_peer_may_append_fields() {
        let mut bytes = Vec::new();
        encode(&(hello(), "a newer field"), &mut bytes);
        let mut decoder = Decoder::new(100);
        decoder.push(&bytes);
        assert_eq!(decoder.pop(), Ok(Some(hello())));
    }

    #[test]
    fn bad_input_is_refused_before_it_is_buffered() {
        assert_eq!(decode(b"\x65\0\0\0"), Err(FrameError::TooLarge { size: 101, limit: 100 }));
        assert!(matches!(decode(b"\x01\0\0\0\x7f"), Err(FrameError::Malformed(_))));
    }
}
