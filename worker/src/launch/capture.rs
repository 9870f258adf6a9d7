//! What a supervisor does with its workers' output besides passing it on: tags, and a file for each worker.

use std::fs::{self, File};
use std::io::Write;
use std::path::PathBuf;
use std::sync::Arc;

use parking_lot::Mutex;

use crate::{Error, Result};

/// The start of a line is held back for its end, up to this length.
const MOST_HELD: usize = 64 << 10;

#[derive(Clone, Default)]
pub struct Capture {
    /// Whether each line begins with its worker's name.
    pub tags: bool,
    /// Where each worker's stdout and stderr are appended to `NAME.log`.
    pub log_dir: Option<PathBuf>,
}

/// What takes one worker's output, through all of its starts.
#[derive(Clone)]
pub(super) struct Tap {
    tag: Option<String>,
    /// The file goes once a write has failed.
    log: Option<Arc<(PathBuf, Mutex<Option<File>>)>>,
}

impl Capture {
    pub(super) fn tap(&self, worker: &str) -> Result<Tap> {
        let open = |directory: &PathBuf| {
            let path = directory.join(format!("{}.log", worker.replace('/', "_")));
            let file =
                fs::create_dir_all(directory).and_then(|()| File::options().create(true).append(true).open(&path));
            let file =
                file.map_err(|error| Error::system(&format!("write {} for --log-dir", path.display()), error))?;
            Ok::<_, Error>(Arc::new((path, Mutex::new(Some(file)))))
        };
        Ok(Tap { tag: self.tags.then(|| format!("[{worker}] ")), log: self.log_dir.as_ref().map(open).transpose()? })
    }
}

impl Tap {
    pub fn is_in_use(&self) -> bool {
        self.tag.is_some() || self.log.is_some()
    }

    /// One stream of one start, whose output goes on to `pass`.
    pub fn stream<F: Fn(Vec<u8>)>(&self, pass: F) -> Stream<F> {
        Stream { tap: self.clone(), pass, held: Vec::new(), is_in_line: false }
    }

    fn log(&self, bytes: &[u8]) {
        let Some((path, file)) = self.log.as_deref() else { return };
        let mut file = file.lock();
        if let Some(Err(error)) = file.as_mut().map(|file| file.write_all(bytes)) {
            *file = None;
            tracing::warn!("cannot write {} any more: {error}", path.display());
        }
    }
}

pub(super) struct Stream<F: Fn(Vec<u8>)> {
    tap: Tap,
    pass: F,
    held: Vec<u8>,
    /// Whether the last line that has gone on has its tag, and has not ended.
    is_in_line: bool,
}

impl<F: Fn(Vec<u8>)> Stream<F> {
    pub fn take(&mut self, bytes: Vec<u8>) {
        self.tap.log(&bytes);
        if self.tap.tag.is_none() {
            return (self.pass)(bytes);
        }
        self.held.extend(bytes);
        let whole = self.held.iter().rposition(|&byte| byte == b'\n').map_or(0, |at| at + 1);
        // A progress bar redraws its line, and never ends it.
        let is_due = self.held[whole..].contains(&b'\r') || self.held.len() - whole > MOST_HELD;
        self.pass_tagged(if is_due { self.held.len() } else { whole });
    }

    fn pass_tagged(&mut self, len: usize) {
        let (tag, mut tagged) = (self.tap.tag.as_deref().unwrap_or_default(), Vec::new());
        let mut last = b'\n';
        for byte in self.held.drain(..len) {
            if !self.is_in_line && byte != b'\r' && (byte, last) != (b'\n', b'\r') {
                tagged.extend(tag.bytes());
            }
            tagged.push(byte);
            (self.is_in_line, last) = (!matches!(byte, b'\n' | b'\r'), byte);
        }
        if !tagged.is_empty() {
            (self.pass)(tagged);
        }
    }
}

/// A last line that was cut short must not run into another worker's.
impl<F: Fn(Vec<u8>)> Drop for Stream<F> {
    fn drop(&mut self) {
        if self.is_in_line || !self.held.is_empty() {
            self.held.push(b'\n');
            self.pass_tagged(self.held.len());
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn passed(writes: &[&str]) -> Vec<String> {
        let passed = Mutex::new(Vec::new());
        let tap = Capture { tags: true, log_dir: None }.tap("w0").unwrap();
        let mut stream = tap.stream(|bytes| passed.lock().push(String::from_utf8(bytes).unwrap()));
        writes.iter().for_each(|text| stream.take(text.as_bytes().into()));
        drop(stream);
        passed.into_inner()
    }

    #[test]
    fn lines_go_on_whole_and_each_has_one_tag() {
        assert_eq!(passed(&["a", "b\n\nc\r\nd"]), ["[w0] ab\n[w0] \n[w0] c\r\n", "[w0] d\n"]);
    }

    #[test]
    fn a_progress_bar_is_not_held_back() {
        assert_eq!(passed(&["\r1 %", "\r2 %", "\n", "a\n"]), ["\r[w0] 1 %", "\r[w0] 2 %", "\n", "[w0] a\n"]);
    }
}
