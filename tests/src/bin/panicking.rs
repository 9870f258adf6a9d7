//! The `reknit` command with a logger that panics, so that a test can make any actor panic where it logs.
//!
//! With the argument `panic-once=TEXT` or `panic-always=TEXT`, it panics at log lines that contain `TEXT`, in which `+`
//! stands for a space. A line begins with the module that logs it.

use std::process::ExitCode;
use std::sync::atomic::{AtomicBool, Ordering::SeqCst};

use tracing::field::Field;
use tracing::{Event, Level, Subscriber};
use tracing_subscriber::filter::Targets;
use tracing_subscriber::layer::Context;
use tracing_subscriber::prelude::*;

struct Panicking {
    on: String,
    always: bool,
    has_panicked: AtomicBool,
}

impl<S: Subscriber> tracing_subscriber::Layer<S> for Panicking {
    fn on_event(&self, event: &Event<'_>, _: Context<'_, S>) {
        let mut line = format!("{}:", event.metadata().target());
        event.record(&mut |_: &Field, value: &dyn std::fmt::Debug| line += &format!(" {value:?}"));
        if line.contains(&self.on) && (self.always || !self.has_panicked.swap(true, SeqCst)) {
            panic!("an injected fault");
        }
        eprintln!("{line}");
    }
}

fn main() -> ExitCode {
    let (orders, arguments): (Vec<_>, Vec<_>) = std::env::args().partition(|argument| argument.starts_with("panic-"));
    if let Some((how, on)) = orders.first().and_then(|order| order.split_once('=')) {
        let logger = Panicking { on: on.replace('+', " "), always: how == "panic-always", has_panicked: false.into() };
        let targets = Targets::new().with_target("reknit", Level::DEBUG);
        tracing_subscriber::registry().with(logger.with_filter(targets)).init();
    }
    let own_command = std::env::current_exe().expect("this program has a path");
    ExitCode::from(reknit_cli::main(arguments.into_iter().map(Into::into), &[own_command.into()]))
}
