//! Logs for programs that have not set up their own.

use std::fmt::Debug;
use std::io::Write;
use std::str::FromStr;
use std::sync::OnceLock;

use serde_json::{Map, Value};
use tracing::field::Field;
use tracing::{Event, Level, Subscriber};
use tracing_subscriber::filter::Targets;
use tracing_subscriber::layer::Context;
use tracing_subscriber::prelude::*;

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

/// Writes a line in one piece, so that lines from several workers do not mix.
fn write_line(level: Level, Fields(mut fields): Fields) {
    let now = humantime::format_rfc3339_millis(std::time::SystemTime::now());
    let line = if is_json() {
        let own = [("time", now.to_string()), ("level", level.as_str().to_lowercase())];
        for (key, value) in own.iter().chain(IDENTITY.get().into_iter().flatten()) {
            fields.entry(*key).or_insert_with(|| value.as_str().into());
        }
        format!("{}\n", Value::Object(fields))
    } else {
        let message = fields.get("message").and_then(Value::as_str).unwrap_or_default();
        // What a peer has said must not steer the terminal.
        format!("{now} {level:<5} {}\n", message.replace(|c: char| c.is_control() && c != '\n', "\u{fffd}"))
    };
    let _ = std::io::stderr().write_all(line.as_bytes());
}

struct Stderr;

impl<S: Subscriber> tracing_subscriber::Layer<S> for Stderr {
    fn on_event(&self, event: &Event<'_>, _: Context<'_, S>) {
        let mut fields = Fields(Map::new());
        event.record(&mut fields);
        write_line(*event.metadata().level(), fields);
    }
}

/// Sends Reknit's logs to stderr, unless a `tracing` subscriber is installed already.
pub fn log_to_stderr(level: Level, format: LogFormat) {
    let _ = FORMAT.set(format);
    let _ =
        tracing_subscriber::registry().with(Stderr.with_filter(Targets::new().with_target("reknit", level))).try_init();
}

/// Writes the error that ends a program, as one line.
pub fn print_error(error: &dyn std::fmt::Display) {
    if is_json() {
        return write_line(Level::ERROR, Fields(Map::from_iter([("message".into(), error.to_string().into())])));
    }
    let _ = std::io::stderr().write_all(format!("error: {error}\n").as_bytes());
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
