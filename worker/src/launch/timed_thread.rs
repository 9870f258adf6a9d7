//! A thread whose end can be waited for with a timeout.

use std::sync::mpsc;
use std::time::Duration;
use std::{io, thread};

pub(super) struct TimedThread(mpsc::Receiver<()>);

impl TimedThread {
    pub fn spawn(name: &str, work: impl FnOnce() + Send + 'static) -> io::Result<TimedThread> {
        let (alive, ended) = mpsc::channel();
        thread::Builder::new().name(name.into()).spawn(move || {
            let _alive = alive;
            work();
        })?;
        Ok(TimedThread(ended))
    }

    pub fn ends_within(&self, timeout: Duration) -> bool {
        self.0.recv_timeout(timeout) != Err(mpsc::RecvTimeoutError::Timeout)
    }
}
