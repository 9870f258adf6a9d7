//! Reading a command's stdout or stderr on a thread, and passing it on.

use std::io::{self, BufRead, BufReader, Read};
use std::sync::Arc;
use std::time::{Duration, Instant};

use parking_lot::Mutex;

use super::timed_thread::TimedThread;

/// A longer line is passed on in pieces of this size.
const LONGEST_LINE: u64 = 64 << 20;
/// What a pipe holds. A read of this size ends where a write has ended.
const PIPE_SIZE: usize = 64 << 10;
/// How long the last of a dead command's output is waited for. Only a process that left its group can hold it up.
const PATIENCE: Duration = Duration::from_secs(2);

pub(super) struct Relay {
    thread: TimedThread,
    /// Since when it has been waiting for more, if it is.
    reading: Arc<Mutex<Option<Instant>>>,
}

impl Relay {
    /// Passes on whole lines.
    pub fn lines(pipe: impl Read + Send + 'static, pass: impl FnMut(Vec<u8>) + Send + 'static) -> io::Result<Relay> {
        let mut pipe = BufReader::with_capacity(PIPE_SIZE, pipe);
        let read = move || {
            let mut line = Vec::new();
            pipe.by_ref().take(LONGEST_LINE).read_until(b'\n', &mut line).ok().filter(|&len| len > 0)?;
            // A last line that was cut short must not run into another worker's.
            if !line.ends_with(b"\n") && (line.len() as u64) < LONGEST_LINE {
                line.push(b'\n');
            }
            line.shrink_to_fit();
            Some(line)
        };
        Relay::start(read, pass)
    }

    /// Passes on whatever has come, so that a progress bar is not held back.
    pub fn bytes(
        mut pipe: impl Read + Send + 'static,
        pass: impl FnMut(Vec<u8>) + Send + 'static,
    ) -> io::Result<Relay> {
        let mut buffer = vec![0; PIPE_SIZE];
        let read = move || loop {
            match pipe.read(&mut buffer) {
                Err(error) if error.kind() == io::ErrorKind::Interrupted => {}
                Ok(0) | Err(_) => return None,
                Ok(len) => return Some(buffer[..len].to_vec()),
            }
        };
        Relay::start(read, pass)
    }

    fn start(
        mut read: impl FnMut() -> Option<Vec<u8>> + Send + 'static,
        pass: impl FnMut(Vec<u8>) + Send + 'static,
    ) -> io::Result<Relay> {
        let reading = Arc::new(Mutex::new(None));
        let since = reading.clone();
        let next = move || {
            *since.lock() = Some(Instant::now());
            read().inspect(|_| *since.lock() = None)
        };
        Ok(Relay { thread: TimedThread::spawn("reknit-relay", || std::iter::from_fn(next).for_each(pass))?, reading })
    }

    /// Waits for the end of a dead command's output. Time that it spends on its way to a slow reader does not count.
    pub fn wait(&self) {
        while !self.thread.ends_within(PATIENCE) && self.reading.lock().is_none_or(|since| since.elapsed() < PATIENCE) {
        }
    }
}
