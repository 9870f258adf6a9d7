//! The way of a part's bytes from the program's thread to the checkpoint writer, in chunks whose buffers are used again.

use std::collections::VecDeque;
use std::io;
use std::sync::Arc;
use std::time::Instant;

use parking_lot::{Condvar, Mutex};

use crate::error::{Error, Result};

const CHUNK: usize = 1 << 20;
/// How many chunks may wait for the writer before the pipe counts as full.
const ROOM: usize = 8;

#[derive(Default)]
struct Shared {
    chunks: Mutex<Chunks>,
    changed: Condvar,
}

#[derive(Default)]
struct Chunks {
    filled: VecDeque<Vec<u8>>,
    spare: Vec<Vec<u8>>,
    /// Whether either end has been dropped.
    is_closed: bool,
}

impl Shared {
    fn close(&self) {
        *self.chunks.lock() = Chunks { is_closed: true, ..Chunks::default() };
        self.changed.notify_all();
    }
}

/// The program's end. Dropping it frees the bytes that have not been read, and fails their reader.
pub(super) struct Inlet {
    shared: Arc<Shared>,
    chunk: Vec<u8>,
    /// How many bytes are still to come.
    left: usize,
}

/// The writer's end. Once it is dropped, the inlet takes no more.
pub(super) struct Outlet {
    shared: Arc<Shared>,
    chunk: Vec<u8>,
    read: usize,
}

/// A pipe for exactly `bytes`.
pub(super) fn pipe(bytes: usize) -> (Inlet, Outlet) {
    let shared = Arc::<Shared>::default();
    (Inlet { shared: shared.clone(), chunk: Vec::new(), left: bytes }, Outlet { shared, chunk: Vec::new(), read: 0 })
}

impl Inlet {
    /// Copies `bytes` in, and says whether they are still wanted. While the pipe is full, `wait_until` is asked for a
    /// deadline. If that has passed, the pipe grows. If there is none, the part is given up.
    pub fn push(&mut self, mut bytes: &[u8], mut wait_until: impl FnMut() -> Option<Instant>) -> Result<bool> {
        while !bytes.is_empty() {
            if self.chunk.is_empty() && !self.begin_chunk(&mut wait_until)? {
                return Ok(false);
            }
            let (own, rest) = bytes.split_at(bytes.len().min(CHUNK - self.chunk.len()));
            self.chunk.extend_from_slice(own);
            (bytes, self.left) = (rest, self.left - own.len());
            if self.chunk.len() == CHUNK || self.left == 0 {
                self.shared.chunks.lock().filled.push_back(std::mem::take(&mut self.chunk));
                self.shared.changed.notify_all();
            }
        }
        Ok(true)
    }

    fn begin_chunk(&mut self, mut wait_until: impl FnMut() -> Option<Instant>) -> Result<bool> {
        let mut chunks = self.shared.chunks.lock();
        while chunks.filled.len() >= ROOM {
            match wait_until() {
                None => return Ok(false),
                Some(deadline) if deadline <= Instant::now() => break,
                Some(deadline) => _ = self.shared.changed.wait_until(&mut chunks, deadline),
            }
        }
        if chunks.is_closed {
            return Ok(false);
        }
        self.chunk = chunks.spare.pop().unwrap_or_default();
        drop(chunks);
        let reserved = self.chunk.try_reserve_exact(CHUNK.min(self.left));
        reserved.map(|()| true).map_err(|error| Error::system("copy the state for a checkpoint", error))
    }
}

impl Drop for Inlet {
    fn drop(&mut self) {
        self.shared.close();
    }
}

impl Outlet {
    /// Gives `visit` the next `len` bytes, as they come.
    pub fn read(&mut self, mut len: usize, mut visit: impl FnMut(&[u8]) -> io::Result<()>) -> io::Result<()> {
        while len > 0 {
            if self.read == self.chunk.len() {
                self.next_chunk()?;
            }
            let own = len.min(self.chunk.len() - self.read);
            visit(&self.chunk[self.read..][..own])?;
            (self.read, len) = (self.read + own, len - own);
        }
        Ok(())
    }

    fn next_chunk(&mut self) -> io::Result<()> {
        let (mut chunks, mut used) = (self.shared.chunks.lock(), std::mem::take(&mut self.chunk));
        self.read = 0;
        used.clear();
        // A pipe that has grown shrinks as it is read.
        if chunks.filled.len() + chunks.spare.len() <= ROOM {
            chunks.spare.push(used);
        }
        self.shared.changed.wait_while(&mut chunks, |chunks| chunks.filled.is_empty() && !chunks.is_closed);
        self.chunk = chunks.filled.pop_front().ok_or_else(|| io::Error::other("the worker has given this part up"))?;
        self.shared.changed.notify_all();
        Ok(())
    }
}

impl Drop for Outlet {
    fn drop(&mut self) {
        self.shared.close();
    }
}

#[cfg(test)]
mod tests {
    use std::time::Duration;

    use super::*;

    const BYTES: usize = 3 * ROOM * CHUNK + 5;

    fn bytes() -> Vec<u8> {
        (0..251).collect::<Vec<u8>>().repeat(BYTES / 251 + 1)[..BYTES].into()
    }

    fn patiently() -> Option<Instant> {
        Some(Instant::now() + Duration::from_secs(3600))
    }

    fn held(shared: &Shared) -> usize {
        let chunks = shared.chunks.lock();
        chunks.filled.len() + chunks.spare.len()
    }

    #[test]
    fn a_program_that_waits_stays_within_the_room() {
        let ((mut inlet, mut outlet), mut read) = (pipe(BYTES), Vec::new());
        let shared = inlet.shared.clone();
        std::thread::scope(|scope| {
            scope.spawn(|| assert!(bytes().chunks(700_001).all(|run| inlet.push(run, patiently) == Ok(true))));
            let take = |run: &[u8]| {
                assert!(held(&shared) <= ROOM + 2);
                io::Write::write_all(&mut read, run)
            };
            outlet.read(BYTES, take).unwrap();
        });
        assert!(read == bytes());
    }

    #[test]
    fn past_its_deadline_the_pipe_grows_and_it_shrinks_as_it_is_read() {
        let ((mut inlet, mut outlet), mut read) = (pipe(BYTES), Vec::new());
        assert_eq!(inlet.push(&bytes(), || Some(Instant::now())), Ok(true));
        outlet.read(BYTES, |run| io::Write::write_all(&mut read, run)).unwrap();
        assert!(read == bytes() && held(&inlet.shared) <= ROOM + 1);
    }

    #[test]
    fn a_part_that_is_given_up_is_freed_and_fails_its_reader() {
        let (mut inlet, mut outlet) = pipe(BYTES);
        assert_eq!(inlet.push(&bytes(), || None), Ok(false));
        drop(inlet);
        assert_eq!(held(&outlet.shared), 0);
        assert!(outlet.read(1, |_| Ok(())).is_err());
    }

    #[test]
    fn a_reader_that_goes_ends_the_wait() {
        let (mut inlet, mut outlet) = pipe(BYTES);
        std::thread::scope(|scope| {
            scope.spawn(move || outlet.read(1, |_| Ok(())).unwrap());
            assert_eq!(inlet.push(&bytes(), patiently), Ok(false));
        });
    }
}
