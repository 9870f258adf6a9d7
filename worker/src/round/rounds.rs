//! The rounds of one top-level loop: finding out whether it is the job's, and beginning each.

use std::ops::Deref;
use std::sync::Arc;

use reknit_protocol::{Ballot, Bookmark, Entry, Incarnation, Plan, Position, Preparation, Trail, Transfer};

use super::attempt::{Attempt, Cursor};
use super::holder::Holder;
use crate::core::{Begin, Core};
use crate::error::{Error, Result};
use crate::host::{Host, ending};
use crate::site::Site;

/// How many rounds a loop has.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Length {
    /// This many. A checkpoint resumes at its own round.
    Fixed(u64),
    /// As many as this many epochs take, as the holder finds out. A checkpoint resumes at its own round.
    Epochs(u64),
    /// As many as its work takes, as in a map. A checkpoint has none of that work, so it resumes at round 0.
    UntilDone,
}

pub struct Rounds<H> {
    host: H,
    own: Incarnation,
    length: Length,
    /// The loop's number in the job. It may change until the first attempt.
    number: u32,
    trail: Arc<Trail>,
    cursor: Arc<Cursor>,
}

impl<H: Deref<Target: Host> + Clone> Rounds<H> {
    /// The program of the worker `own` has come to a loop at `site`.
    pub fn open(host: H, own: Incarnation, site: Site, length: Length) -> Result<Rounds<H>> {
        let count = if let Length::Fixed(count) | Length::Epochs(count) = length { Some(count) } else { None };
        let (number, trail) = host.with(|core| {
            let number = core.itinerary().next_number();
            let opened = core.itinerary_mut().open(site, count).map_err(Error::Refused);
            opened
                .inspect_err(|refusal| core.fail(refusal.clone()))
                .map(|()| (number, core.itinerary().trail().clone()))
        })?;
        Ok(Rounds { host, own, length, number, trail, cursor: Arc::default() })
    }

    /// The round that comes next.
    pub fn position(&self) -> Position {
        Position { loop_number: self.number, index: self.cursor.index() }
    }

    /// Has the loop begin with the round `index`, unless the job is in it already.
    pub fn start_at(&self, index: u64) {
        self.cursor.set_index(index);
    }

    /// [`position`](Self::position), with the way by which the program has come there.
    pub fn bookmark(&self) -> Bookmark {
        Bookmark { position: self.position(), trail: Some(self.trail.clone()) }
    }

    /// Begins the next round, or the same one again if it was aborted. This is where workers join, leave and pause.
    /// `None` means that the loop is over, or that the job is in a later one.
    pub fn begin(&mut self, holder: &mut impl Holder) -> Result<Option<Attempt<H>>> {
        if self.cursor.take_abandoned() || self.host.with(|core| core.in_step() && core.end().is_none()) {
            return Err(Error::Invalid("a step was left without commit(); end every step with it".into()));
        }
        let end = if let Length::Fixed(count) = self.length { count } else { Position::END };
        // A worker whose state is void must not take the loop for finished.
        while self.cursor.index() < end && !holder.has_run_out(self.cursor.index())
            || self.host.with(|core| core.void_state().is_some())
        {
            let (settings, digest) = holder.settings();
            let entry = Entry { position: self.position(), settings };
            match self.enter(&entry, Core::poll_begin)? {
                Begin::Run(plan) => {
                    if let Some(attempt) = self.open_attempt(plan, digest, holder)? {
                        return Ok(Some(attempt));
                    }
                }
                Begin::Skip => break,
                Begin::Prepare(_) => {}
                Begin::Arrive(number) => self.arrive(number),
                Begin::Digest => {
                    let digest = holder.digest()?;
                    self.host.with(|core| core.set_first_state(digest));
                }
                Begin::FindCheckpoint => {
                    let found = holder.find_checkpoint(&entry)?;
                    self.host.with(|core| core.set_saved(found));
                }
                Begin::Save(order) => {
                    let saved = holder
                        .save(&self.bookmark(), &order)?
                        .then_some(Bookmark { position: entry.position, trail: None });
                    self.host.with(|core| core.set_saved(saved));
                }
                // A call that has failed with the orphan's error may have cut the program's update short.
                Begin::LastSave => holder.save_as_orphan(&self.bookmark(), self.host.with(|core| core.end().is_none())),
            }
        }
        Ok(None)
    }

    /// Before the first [`begin`](Self::begin): if this worker is a candidate and this is the job's loop, asks how to
    /// prepare. `None` if it is not, or if the job needs it at once.
    pub fn ask_to_prepare(&mut self, holder: &mut impl Holder) -> Result<Option<Preparation>> {
        while self.length != Length::Fixed(0) && !holder.has_run_out(0) {
            let entry = Entry { position: self.position(), settings: holder.settings().0 };
            match self.enter(&entry, Core::poll_preparation)? {
                Begin::Arrive(number) => self.arrive(number),
                Begin::Prepare(preparation) => return Ok(Some(preparation)),
                _ => break,
            }
        }
        Ok(None)
    }

    fn arrive(&mut self, number: u32) {
        self.number = number;
        self.follow_trail();
    }

    /// The program leaves the loop before its end.
    pub fn leave_early(&self) {
        self.host.update(|core| {
            core.itinerary_mut().leave_early();
            core.void_state().into_iter().for_each(|error| core.fail(error));
        });
    }

    /// Waits until the core has something for the program to do.
    fn enter(&self, entry: &Entry, poll: fn(&mut Core, &Entry) -> Option<Begin>) -> Result<Begin> {
        self.host.join_lanes();
        self.host.ask(|core| {
            let failure = ending(core).filter(|_| !core.is_orphaned());
            let failure = failure.or_else(|| core.take_deadlock().map(|text| Error::Mismatch(text.to_string())));
            failure.map(Err).or_else(|| poll(core, entry).map(Ok))
        })
    }

    fn follow_trail(&mut self) {
        self.trail = self.host.with(|core| core.itinerary().trail().clone());
    }

    /// Opens the attempt of `plan`, in which members that lack the state are given it. `None` if the program has no part
    /// in that attempt.
    fn open_attempt(&mut self, plan: Plan, settings: u64, holder: &mut impl Holder) -> Result<Option<Attempt<H>>> {
        let (entered_at, restores) = (self.cursor.index(), matches!(plan.transfer, Transfer::Restore(_)));
        let fetches = restores || matches!(&plan.transfer, Transfer::To(joiners) if joiners.contains(&self.own));
        if plan.paths_differ {
            self.follow_trail();
        }
        if fetches {
            self.cursor.set_index(if restores && self.length == Length::UntilDone { 0 } else { plan.position.index });
        }
        let (at, site) = (self.bookmark(), xxhash_rust::xxh3::xxh3_64(self.trail.stop.place.site.as_bytes()));
        let mut attempt = Attempt::new(self.host.clone(), self.cursor.clone(), plan, at.position, settings, site);
        let is_founding = matches!(attempt.plan().transfer, Transfer::Founding(_));
        if is_founding && self.host.with(|core| core.lacks_restored_state()) {
            return Err(Error::StateLost("the only workers that had the job's checkpoint are gone".into()));
        }
        match holder.open(attempt.plan(), &at, fetches) {
            Ok(()) if restores => {
                let is_restored = attempt.commit(holder.finish_restore())?.is_some();
                self.cursor.set_index(if is_restored { at.position.index } else { entered_at });
                return if is_restored { holder.restored(&at).map(|()| None) } else { Ok(None) };
            }
            Ok(()) => {}
            // Without the state, this worker must not run the round's body.
            Err(Error::StepAborted) if fetches => {
                attempt.abort();
                if restores {
                    self.cursor.set_index(entered_at);
                }
                return Ok(None);
            }
            Err(Error::StepAborted) => self.host.update(|core| core.vote(Ballot::No)),
            Err(error) => return Err(error),
        }
        let audit = holder.prepare(attempt.plan(), &at, fetches)?;
        attempt.set_audit(audit);
        Ok(Some(attempt))
    }
}
