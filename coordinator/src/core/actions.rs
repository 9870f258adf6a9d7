//! What the core asks of its driver.

use std::collections::VecDeque;

use reknit_protocol::ToWorker;

use super::notes::Note;
use crate::record::Record;

/// One connection from one worker.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct LinkId(pub u64);

#[derive(Clone, Debug, PartialEq)]
pub enum Action {
    Send(LinkId, ToWorker),
    /// Close the link after what was sent on it.
    Close(LinkId),
    /// Write this record, fenced by the term, and then call `handle_stored`.
    Store(Record),
    Note(Note),
}

/// The actions that the driver has yet to take, in order.
#[derive(Debug, Default)]
pub struct Actions(VecDeque<Action>);

impl Actions {
    pub fn push(&mut self, action: Action) {
        self.0.push_back(action);
    }

    pub fn note(&mut self, note: Note) {
        self.push(Action::Note(note));
    }

    pub fn warn(&mut self, text: String) {
        self.note(Note::Warning(text));
    }

    pub fn pop(&mut self) -> Option<Action> {
        self.0.pop_front()
    }

    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }
}
