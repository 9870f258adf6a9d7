//! Logs for programs that have not set up their own.

use std::backtrace::{Backtrace, BacktraceStatus};
use std::fmt::Debug;
use std::str::FromStr;
use std::sync::OnceLock;

use serde_json::{Map, Value};
use tracing::field::Field;
use tracing::{Event, Level, Subscriber};
use tracing_subscriber::filter::Targets;
use tracing_subscriber::layer::Context;
use tracing_subscriber::prelude::*;

use crate::output::{STDERR, STDOUT};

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
/// The job and the worker that this process is, once it has joined.
static IDENTITY: OnceLock<[(&str, String); 2]> = OnceLock::new();

pub(crate) fn is_json() -> bool {
    FORMAT.get() == Some(&LogFormat::Json)
}

pub(crate) fn identify(job: &str, worker: &str) {
    let _ = IDENTITY.set([("job", job.into()), ("worker", worker.into())]);
}

struct Fields(Map<String, Value>);

impl tracing::field::Visit for Fields {
    fn record_str(&mut self, field: &Field, value: &str) {
        self.0.insert(field.name().into(), value.into());
    }

    fn record_debug(&mut self, field: &Field, value: &dyn Debug) {
        self.record_str(field, &format!("{value:?}"));
    }
}

impl From<String> for Fields {
    fn from(message: String) -> Fields {
        Fields(Map::from_iter([("message".into(), message.into())]))
    }
}

fn format_line(level: Level, Fields(mut fields): Fields) -> String {
    let now = humantime::format_rfc3339_millis(std::time::SystemTime::now());
    if is_json() {
        let own = [("time", now.to_string()), ("level", level.as_str().to_lowercase())];
        for (key, value) in own.iter().chain(IDENTITY.get().into_iter().flatten()) {
            fields.entry(*key).or_insert_with(|| value.as_str().into());
        }
        format!("{}\n", Value::Object(fields))
    } else {
        let message = fields.get("message").and_then(Value::as_str).unwrap_or_default();
        // What a peer has said must not steer the terminal.
        format!("{now} {level:<5} {}\n", message.replace(|c: char| c.is_control() && c != '\n', "\u{fffd}"))
    }
}

/// Logs a loss of output. The line is never dropped, and does not go through `tracing`, which may be the caller.
pub(crate) fn log_directly(message: String) {
    STDERR.insist(format_line(Level::ERROR, message.into()));
}

struct Stderr;

impl<S: Subscriber> tracing_subscriber::Layer<S> for Stderr {
    fn on_event(&self, event: &Event<'_>, _: Context<'_, S>) {
        let mut fields = Fields(Map::new());
        event.record(&mut fields);
        STDERR.log(format_line(*event.metadata().level(), fields));
    }
}

/// Sends Reknit's logs to stderr, unless a `tracing` subscriber is installed already.
pub fn log_to_stderr(level: Level, format: LogFormat) {
    let _ = FORMAT.set(format);
    let logger = Stderr.with_filter(Targets::new().with_target("reknit", level));
    if tracing_subscriber::registry().with(logger).try_init().is_ok() {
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
        STDERR.log(format_line(Level::ERROR, format!("thread {name} {panic}{trace}").into()));
    }));
}

/// Writes the error that ends a program, as one line after all earlier output.
pub fn print_error(error: &dyn std::fmt::Display) {
    STDOUT.flush();
    STDERR.insist(if is_json() {
        format_line(Level::ERROR, error.to_string().into())
    } else {
        format!("error: {error}\n")
    });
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
