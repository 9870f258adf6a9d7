//! Logs for programs that have not set up their own.

use std::io::Write;

use tracing::{Event, Level, Subscriber};
use tracing_subscriber::filter::Targets;
use tracing_subscriber::fmt::format::Writer;
use tracing_subscriber::fmt::{FmtContext, FormatEvent, FormatFields};
use tracing_subscriber::prelude::*;
use tracing_subscriber::registry::LookupSpan;

struct Line;

impl<S: Subscriber + for<'a> LookupSpan<'a>, N: for<'a> FormatFields<'a> + 'static> FormatEvent<S, N> for Line {
    fn format_event(&self, context: &FmtContext<'_, S, N>, mut out: Writer<'_>, event: &Event<'_>) -> std::fmt::Result {
        let now = humantime::format_rfc3339_millis(std::time::SystemTime::now());
        write!(out, "{now} {:<5} ", event.metadata().level())?;
        context.format_fields(out.by_ref(), event)?;
        writeln!(out)
    }
}

/// Sends Reknit's logs to stderr, unless a `tracing` subscriber is installed already.
pub fn log_to_stderr(level: Level) {
    let lines =
        tracing_subscriber::fmt::layer().event_format(Line).with_writer(std::io::stderr).log_internal_errors(false);
    let _ =
        tracing_subscriber::registry().with(lines.with_filter(Targets::new().with_target("reknit", level))).try_init();
}

/// Writes an error as one line, in one write, so that lines from several workers do not mix.
pub fn print_error(error: &dyn std::fmt::Display) {
    let _ = std::io::stderr().write_all(format!("error: {error}\n").as_bytes());
}

/// Says why this worker leaves. Only a plain drain is routine: otherwise the user may expect a result that never comes.
pub fn log_release(reason: &str) {
    match reason {
        "drained" => tracing::info!("leaving the job: {reason}"),
        _ => tracing::warn!("leaving the job: {reason}"),
    }
}

/// [`log_to_stderr`] at the level in `REKNIT_LOG`.
pub fn log_as_configured() {
    log_to_stderr(std::env::var("REKNIT_LOG").ok().and_then(|level| level.parse().ok()).unwrap_or(Level::INFO));
}
