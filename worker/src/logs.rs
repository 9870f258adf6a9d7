//! Logs for programs that have not set up their own.

use std::backtrace::{Backtrace, BacktraceStatus};
use std::str::FromStr;
use std::sync::OnceLock;
use std::sync::atomic::Ordering::SeqCst;
use std::time::SystemTime;
use std::{fmt, io};

use humantime::format_rfc3339_millis;
use json_subscriber::JsonLayer;
use tracing::{Level, Metadata};
use tracing_subscriber::filter::Targets;
use tracing_subscriber::fmt::MakeWriter;
use tracing_subscriber::fmt::format::{Writer, debug_fn};
use tracing_subscriber::prelude::*;
use tracing_subscriber::{Layer, Registry};

use crate::output::{HAS_OWN_SUBSCRIBER, NEVER_DROPPED, STDERR, STDOUT, log_directly};

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum LogFormat {
    #[default]
    Text,
    Json,
}

impl FromStr for LogFormat {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<LogFormat, Self::Err> {
        match text.trim() {
            "text" | "" => Ok(LogFormat::Text),
            "json" => Ok(LogFormat::Json),
            _ => Err("expected text or json"),
        }
    }
}

static FORMAT: OnceLock<LogFormat> = OnceLock::new();
/// The names of this process's job and worker, once it has joined.
static JOB: OnceLock<String> = OnceLock::new();
static WORKER: OnceLock<String> = OnceLock::new();

pub(crate) fn is_json() -> bool {
    FORMAT.get() == Some(&LogFormat::Json)
}

pub(crate) fn identify(job: &str, worker: &str) {
    let _ = (JOB.set(job.into()), WORKER.set(worker.into()));
}

/// Hands each formatted line to the queue of stderr, so that logging never waits for a reader.
#[derive(Clone, Copy)]
struct QueuedStderr {
    may_drop: bool,
}

impl MakeWriter<'_> for QueuedStderr {
    type Writer = QueuedStderr;

    fn make_writer(&self) -> QueuedStderr {
        *self
    }

    fn make_writer_for(&self, event: &Metadata<'_>) -> QueuedStderr {
        QueuedStderr { may_drop: event.target() != NEVER_DROPPED }
    }
}

impl io::Write for QueuedStderr {
    fn write(&mut self, line: &[u8]) -> io::Result<usize> {
        let text = String::from_utf8_lossy(line).into_owned();
        if self.may_drop {
            STDERR.log(text)
        } else {
            STDERR.insist(text)
        }
        Ok(line.len())
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

const TIME: fn(&mut Writer<'_>) -> fmt::Result = |out| write!(out, "{}", format_rfc3339_millis(SystemTime::now()));

/// Lines with the time, the level and the message.
fn text_layer(writer: impl for<'w> MakeWriter<'w> + Send + Sync + 'static) -> impl Layer<Registry> {
    // A message may quote a peer. The library escapes some control characters, but lets a carriage return through.
    let message = debug_fn(|out, field, value| match field.name() {
        "message" => out.write_str(&format!("{value:?}").replace(|c: char| c.is_control() && c != '\n', "\u{fffd}")),
        _ => Ok(()),
    });
    tracing_subscriber::fmt::layer().with_writer(writer).with_timer(TIME).with_target(false).fmt_fields(message)
}

/// Objects with the fields that `docs/monitoring.md` lists. `tracing-subscriber`'s own JSON format can neither name
/// them so, nor add the job and the worker.
fn json_layer(writer: impl for<'w> MakeWriter<'w> + Send + Sync + 'static) -> impl Layer<Registry> {
    let mut layer = JsonLayer::new(writer);
    layer.with_timer("time", TIME).with_flattened_event();
    layer.add_dynamic_field("level", |event, _| Some(event.metadata().level().as_str().to_lowercase()));
    for (key, value) in [("job", &JOB), ("worker", &WORKER)] {
        // An event's own field of that name prevails.
        layer.add_dynamic_field(key, move |event, _| {
            value.get().filter(|_| event.metadata().fields().field(key).is_none())
        });
    }
    layer
}

/// Sends Reknit's logs to stderr, unless a `tracing` subscriber is installed already.
pub fn log_to_stderr(level: Level, format: LogFormat) {
    let stderr = QueuedStderr { may_drop: true };
    let layer = match FORMAT.get_or_init(|| format) {
        LogFormat::Text => text_layer(stderr).boxed(),
        LogFormat::Json => json_layer(stderr).boxed(),
    };
    if tracing_subscriber::registry().with(layer).with(Targets::new().with_target("reknit", level)).try_init().is_ok() {
        HAS_OWN_SUBSCRIBER.store(true, SeqCst);
        log_own_panics();
    }
}

/// Has a panic on one of Reknit's threads logged. The usual hook would wait for stderr before the panic can be handled.
fn log_own_panics() {
    let usual = std::panic::take_hook();
    std::panic::set_hook(Box::new(move |panic| {
        let thread = std::thread::current();
        let Some(name) = thread.name().filter(|name| name.starts_with("reknit-")) else { return usual(panic) };
        let trace = Some(Backtrace::capture()).filter(|trace| trace.status() == BacktraceStatus::Captured);
        let trace = trace.map(|trace| format!("\n{trace}")).unwrap_or_default();
        tracing::error!("thread {name} {panic}{trace}");
    }));
}

/// Writes the error that ends a program, as one line after all earlier output.
pub fn print_error(error: &dyn std::fmt::Display) {
    STDOUT.flush();
    if is_json() {
        log_directly(error.to_string());
    } else {
        STDERR.insist(format!("error: {error}\n"));
    }
    STDERR.flush();
}

/// Says why this worker leaves. Only a plain drain is routine: otherwise the user may expect a result that never comes.
pub fn log_release(reason: &str) {
    match reason {
        "drained" => tracing::info!("leaving the job: {reason}"),
        _ => tracing::warn!("leaving the job: {reason}"),
    }
}

/// [`log_to_stderr`] as `REKNIT_LOG` and `REKNIT_LOG_FORMAT` say.
pub fn log_as_configured() {
    fn variable<T: FromStr>(name: &str) -> Option<T> {
        std::env::var(name).ok()?.parse().ok()
    }
    log_to_stderr(variable("REKNIT_LOG").unwrap_or(Level::INFO), variable("REKNIT_LOG_FORMAT").unwrap_or_default());
}

#[cfg(test)]
mod tests {
    use std::io::Read;
    use std::sync::Mutex;

    use serde_json::{Value, json};

    use super::*;

    fn logged<L: Layer<Registry> + Send + Sync>(layer: fn(Mutex<std::fs::File>) -> L, log: fn()) -> String {
        let (mut file, mut text) = (tempfile::NamedTempFile::new().unwrap(), String::new());
        let writer = Mutex::new(file.reopen().unwrap());
        tracing::subscriber::with_default(tracing_subscriber::registry().with(layer(writer)), log);
        file.read_to_string(&mut text).unwrap();
        text
    }

    fn check_time(time: &str) {
        assert_eq!(format_rfc3339_millis(humantime::parse_rfc3339(time).unwrap()).to_string(), time);
    }

    #[test]
    fn a_text_line_has_the_time_the_level_and_the_message_without_control_characters() {
        let text = logged(text_layer, || tracing::warn!(job = "lm", "a\x1b[2J\rb\nc"));
        let (time, rest) = text.split_once(' ').unwrap();
        check_time(time);
        assert_eq!(rest, " WARN a\u{fffd}[2J\u{fffd}b\nc\n");
    }

    #[test]
    fn an_error_is_logged_even_after_the_formatters_thread_locals_are_gone() {
        struct LogsAtExit;
        impl Drop for LogsAtExit {
            fn drop(&mut self) {
                log_directly("at the exit".into());
            }
        }
        thread_local!(static DROPPED_LAST: LogsAtExit = const { LogsAtExit });
        let file = tempfile::NamedTempFile::new().unwrap();
        tracing_subscriber::registry().with(text_layer(Mutex::new(file.reopen().unwrap()))).init();
        HAS_OWN_SUBSCRIBER.store(true, SeqCst);
        std::thread::spawn(|| DROPPED_LAST.with(|_| tracing::error!("before the exit"))).join().unwrap();
        assert!(std::fs::read_to_string(file.path()).unwrap().contains(" ERROR at the exit\n"));
    }

    #[test]
    fn a_json_line_has_the_released_fields_once_each() {
        identify("lm", "w0");
        let text = logged(json_layer, || {
            tracing::info!("a \"b\"\n");
            tracing::error!(job = "other", "c");
        });
        assert_eq!(text.matches("\"job\":").count(), 2);
        let without_time = |line| {
            let mut fields: Value = serde_json::from_str(line).unwrap();
            check_time(fields.as_object_mut().unwrap().remove("time").unwrap().as_str().unwrap());
            fields
        };
        let (job, worker) = (JOB.get().unwrap(), WORKER.get().unwrap());
        let expected = [
            json!({"level": "info", "message": "a \"b\"\n", "job": job, "worker": worker}),
            json!({"level": "error", "message": "c", "job": "other", "worker": worker}),
        ];
        assert_eq!(text.lines().map(without_time).collect::<Vec<_>>(), expected);
    }
}
