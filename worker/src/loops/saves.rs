//! Where a checkpoint made now would resume, and what the program's calls of `save` have left to be done.

use std::collections::BTreeMap;
use std::sync::Arc;

use reknit_protocol::{Place, Position};

use crate::state::{Origin, Resume, Tensors};

/// Stands for a `save` outside any loop, which the next round supersedes.
const OUTSIDE: Position = Position { loop_number: u32::MAX, index: Position::END };

#[derive(Default)]
pub(super) struct Saves {
    /// Where the program would go on from a checkpoint made now.
    mark: Origin,
    /// The position and the digest of the last `save`, until the next commit.
    last: Option<(Position, u64)>,
    /// The state's digest as the program broke off the last loop, if a binding has said so.
    digest_at_break: Option<u64>,
    /// How often each call of `save` has been made since the last loop.
    visits: BTreeMap<String, u64>,
    /// A restored state, until the program has come again to the `save` that it is from.
    restored: Option<Tensors>,
    has_warned_of_late_change: bool,
}

/// What a call of `save` is to do.
pub(super) enum Save {
    Write(Origin),
    /// The same between loops. `at_break` is the digest with which the program left the last loop early.
    WriteAfterLoop {
        origin: Origin,
        at_break: Option<u64>,
    },
    /// Nothing: the job has resumed from a later call.
    Skip,
    /// The job has resumed from this very call, with this state.
    Pass(Tensors),
}

impl Saves {
    /// A loop is opened. This says whether the program has saved since the one before.
    pub fn enter_loop(&mut self) -> bool {
        self.digest_at_break = None;
        !std::mem::take(&mut self.visits).is_empty()
    }

    pub fn begin_round(&mut self, mark: Origin) {
        self.mark = mark;
    }

    pub fn commit_round(&mut self, mark: Origin) {
        (self.mark, self.last) = (mark, None);
    }

    pub fn break_off(&mut self, digest: Option<u64>) {
        self.digest_at_break = digest;
    }

    /// The program leaves the loop `number` early. If it has only just saved, this gives that checkpoint's position.
    pub fn leave_loop(&mut self, number: u32, has_begun: bool) -> Option<Position> {
        let position = &mut self.mark.position;
        let saved = self.last.map(|(saved, _)| saved).filter(|saved| saved == position && saved.loop_number == number);
        if has_begun && position.loop_number == number {
            position.index = Position::END;
        }
        saved
    }

    /// The program calls `save` from `site`.
    pub fn call(&mut self, site: &str, in_loop: bool) -> Save {
        let mut origin = self.mark.clone();
        let Some(trail) = &mut origin.trail else { return Save::Write(Origin { resume: Resume::IfNoOther, ..origin }) };
        if in_loop {
            return Save::Write(origin);
        }
        let visit = *self.visits.entry(site.into()).and_modify(|count| *count += 1).or_insert(1);
        let place = Some(Place { site: site.into(), visit });
        if self.restored.is_some() {
            return self.restored.take_if(|_| trail.saved_at == place).map_or(Save::Skip, Save::Pass);
        }
        Arc::make_mut(trail).saved_at = place;
        // After a `break`, no earlier checkpoint need have the loop's last steps.
        let has_left_early = origin.position.index == Position::END;
        origin.resume = if has_left_early { Resume::Always } else { Resume::IfNoOther };
        origin.position.index = Position::END;
        Save::WriteAfterLoop { origin, at_break: self.digest_at_break.filter(|_| has_left_early) }
    }

    /// A `save` has ended, at `position` unless it is outside any loop. The digest is `None` on a non-member.
    pub fn note_saved(&mut self, position: Option<Position>, digest: Option<u64>) {
        self.last = digest.map(|digest| (position.unwrap_or(OUTSIDE), digest));
    }

    /// The position and the digest of a `save` since the last commit.
    pub fn last(&self) -> Option<(Position, u64)> {
        self.last
    }

    /// True only the first time.
    pub fn warns_of_late_change(&mut self) -> bool {
        !std::mem::replace(&mut self.has_warned_of_late_change, true)
    }

    /// A state has been loaded. It is `restored` if it is from a `save` after the loop, and is needed again there.
    pub fn keep_restored(&mut self, restored: Option<Tensors>) {
        self.restored = restored;
    }

    /// The `save` that the job has resumed from, if the program has not come to it again.
    pub fn awaited(&self) -> Option<Place> {
        self.restored.as_ref().and(self.mark.trail.as_ref())?.saved_at.clone()
    }
}
