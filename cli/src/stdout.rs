//! Output of the commands that may simply end when nobody reads it.

use std::io::Write;

/// The exit status of a command that has stopped because its stdout was closed, as SIGPIPE would give.
pub const CLOSED_STATUS: u8 = 141;

/// Writes `text` to stdout in one piece, and waits for the reader. If that has closed it, this ends the process. So a
/// command that holds or looks after a job's state uses [`STDOUT`](reknit_worker::output::STDOUT) instead.
pub fn write(text: impl AsRef<[u8]>) {
    let mut stdout = std::io::stdout().lock();
    match stdout.write_all(text.as_ref()).and_then(|()| stdout.flush()) {
        Ok(()) => {}
        Err(error) if error.kind() == std::io::ErrorKind::BrokenPipe => std::process::exit(CLOSED_STATUS.into()),
        Err(error) => {
            static WARNED: std::sync::Once = std::sync::Once::new();
            WARNED.call_once(|| tracing::error!("cannot write to stdout, so output is being lost: {error}"));
        }
    }
}
