//! The parts that a coordinator cannot do without. When one ends, all are stopped, so that a standby takes over.

use std::collections::HashMap;

use actix::dev::{Context, channel};
use actix::{Actor, Addr};
use tokio::sync::watch;
use tokio::task::{Id, JoinError, JoinSet};

/// Why the coordinator has stopped, once it has. An ordinary stop closes it without a cause.
pub type Failure = watch::Receiver<Option<String>>;

#[derive(Default)]
pub struct CriticalTasks {
    tasks: JoinSet<()>,
    names: HashMap<Id, &'static str>,
}

/// A context whose address is known before its actor is made.
pub fn new_context<A: Actor<Context = Context<A>>>() -> (Context<A>, Addr<A>) {
    let (sender, receiver) = channel::channel(16);
    (Context::with_receiver(receiver), Addr::new(sender))
}

/// How a task has ended, as the rest of a sentence about it.
pub fn describe_end(error: JoinError) -> String {
    let Ok(panic) = error.try_into_panic() else { return "has stopped".into() };
    let text = panic.downcast_ref::<String>().map(String::as_str);
    format!("has panicked: {}", text.or(panic.downcast_ref::<&str>().copied()).unwrap_or("no message"))
}

impl CriticalTasks {
    pub fn spawn(&mut self, name: &'static str, task: impl Future<Output = ()> + 'static) {
        let handle = self.tasks.spawn_local(task);
        self.names.insert(handle.id(), name);
    }

    /// Waits until a part ends, and says which and how. It can be cancelled.
    pub async fn first_failure(&mut self) -> String {
        let (id, how) = match self.tasks.join_next_with_id().await {
            Some(Ok((id, ()))) => (id, "has stopped".into()),
            Some(Err(error)) => (error.id(), describe_end(error)),
            None => return std::future::pending().await,
        };
        format!("the coordinator's {} {how}", self.names[&id])
    }
}
