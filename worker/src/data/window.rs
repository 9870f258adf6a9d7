//! One lane's reader, with the samples that it has read and that no step has committed yet.

use std::collections::VecDeque;
use std::fmt;
use std::ops::Range;
use std::time::{Duration, Instant};

use super::cursors::{Anchor, Cursor, Mark};
use super::shuffle::mix;

/// An anchor lies at least this many samples behind its cursor: a quarter of the way, within these bounds.
const PROOF: (u64, u64) = (4, 32);
/// What a sample counts for at least, and how many bytes of samples lie between the anchors of a small state.
const SAMPLE_BYTES: u64 = 256;
const ANCHOR_BYTES: u64 = 64 << 10;
/// Between two anchors lie at least this many times the bytes of one, since all members are sent each.
const ANCHOR_RATIO: u64 = 4;
const SLOW: Duration = Duration::from_secs(2);

/// The program's code that reads a lane.
pub trait Reader {
    type Sample;
    type Error: fmt::Display;

    /// Starts afresh, at the lane's beginning or at an anchor.
    fn open(&mut self, from: Option<&Anchor>) -> Result<(), Self::Error>;

    fn next(&mut self) -> Result<Option<Self::Sample>, Self::Error>;

    /// A digest that is the same in every process, and about how many bytes the sample has.
    fn digest(&mut self, sample: &Self::Sample) -> Result<(u64, u64), Self::Error>;

    /// What [`open`](Self::open) can go on from, if it can seek.
    fn state(&mut self) -> Result<Option<Vec<u8>>, Self::Error>;

    fn warn(&self, text: &str);

    /// Whether the error is a wish to stop, and no fault of the reader.
    fn is_interrupt(&self, _error: &Self::Error) -> bool {
        false
    }
}

#[derive(Clone, Copy, Debug)]
pub struct LaneName {
    pub lane: u64,
    pub lanes: u64,
    pub epoch: u64,
}

impl fmt::Display for LaneName {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "lane {} of {} in epoch {}", self.lane, self.lanes, self.epoch)
    }
}

impl LaneName {
    /// The message for a lane that differs from an earlier reading, somewhere before `position`.
    pub fn changed(&self, position: u64) -> String {
        format!(
            "{self} gives other data than when it was read before, at or before position {position}. A lane must give \
             the same samples each time, on every worker: leave its files alone, sort lists of them, and seed its \
             random generators from the lane and the epoch"
        )
    }
}

#[derive(Debug)]
pub struct Fault<E> {
    pub text: String,
    /// The reader's own error, unless it has given other data.
    pub cause: Option<E>,
}

struct Held<S> {
    sample: S,
    digest: u64,
    after: Mark,
}

pub struct Window<R: Reader> {
    reader: R,
    name: LaneName,
    committed: Cursor,
    /// Where the reader stands; `None` until it has been opened, and after it has failed.
    head: Option<Mark>,
    /// The samples from the committed position to the head.
    held: VecDeque<Held<R::Sample>>,
    has_ended: bool,
    /// The position up to which samples have been given out. The program may have changed those.
    given: u64,
    /// The anchors since the committed one.
    anchors: VecDeque<Anchor>,
    can_seek: bool,
    /// The samples and their bytes since the latest anchor, and the size of that.
    since_anchor: (u64, u64),
    anchor_size: u64,
}

impl<R: Reader> Window<R> {
    pub fn new(reader: R, name: LaneName) -> Window<R> {
        Window {
            reader,
            name,
            committed: Cursor::default(),
            head: None,
            held: VecDeque::new(),
            has_ended: false,
            given: 0,
            anchors: VecDeque::new(),
            can_seek: true,
            since_anchor: (0, 0),
            anchor_size: 0,
        }
    }

    fn failed(&mut self, position: u64, error: R::Error) -> Fault<R::Error> {
        self.head = None;
        Fault {
            text: format!("the reader of {} has failed at position {position}: {error}", self.name),
            cause: Some(error),
        }
    }

    fn changed(&mut self, position: u64) -> Fault<R::Error> {
        self.head = None;
        Fault { text: self.name.changed(position), cause: None }
    }

    /// Where the lane stands before the sample at `position`, if that is held.
    fn mark(&self, position: u64) -> Option<Mark> {
        match position.checked_sub(self.committed.at.position)? {
            0 => Some(self.committed.at),
            count => self.held.get(count as usize - 1).map(|held| held.after),
        }
    }

    /// The job has committed the lane up to `cursor`.
    pub fn follow(&mut self, cursor: Cursor) -> Result<(), Fault<R::Error>> {
        let (from, to) = (self.committed.at.position, cursor.at);
        let own = self.head.and(self.mark(to.position));
        self.committed.follow(cursor);
        self.committed.anchor.take_if(|anchor| anchor.at.position > to.position);
        let anchored = self.committed.anchor.as_ref().map_or(0, |anchor| anchor.at.position);
        self.anchors.retain(|anchor| anchor.at.position > anchored);
        match (own, self.head) {
            (Some(own), _) if own != to => return Err(self.changed(to.position)),
            (Some(_), _) => drop(self.held.drain(..(to.position - from) as usize)),
            (None, Some(head)) if (anchored..to.position).contains(&head.position) => return self.read_forward(head),
            (None, _) => self.head = None,
        }
        Ok(())
    }

    /// Takes an anchor if one is due, and reads the sample at `head`.
    fn read_one(&mut self, head: Mark) -> Result<Option<Held<R::Sample>>, R::Error> {
        let (samples, bytes) = self.since_anchor;
        let usual = (head.position / 4).saturating_mul(SAMPLE_BYTES).min(ANCHOR_BYTES);
        if self.can_seek && samples >= PROOF.0 && bytes >= usual.max(ANCHOR_RATIO * self.anchor_size) {
            let state = self.reader.state()?;
            (self.can_seek, self.since_anchor) = (state.is_some(), (0, 0));
            self.anchor_size = state.as_ref().map_or(0, |state| state.len() as u64);
            self.anchors.extend(state.map(|state| Anchor { at: head, state: state.into() }));
        }
        let Some(sample) = self.reader.next()? else { return Ok(None) };
        let (digest, bytes) = self.reader.digest(&sample)?;
        self.since_anchor = (self.since_anchor.0 + 1, self.since_anchor.1 + bytes.max(SAMPLE_BYTES));
        Ok(Some(Held { sample, digest, after: Mark { position: head.position + 1, digest: mix(head.digest, digest) } }))
    }

    /// Reads from `head` to the committed position, and checks that the samples are those that the job has had.
    fn read_forward(&mut self, mut head: Mark) -> Result<(), Fault<R::Error>> {
        let (goal, mut start) = (self.committed.at, Some(Instant::now()));
        self.held.clear();
        while head.position < goal.position {
            match self.read_one(head) {
                Ok(Some(held)) => head = held.after,
                Ok(None) => return Err(self.changed(head.position)),
                Err(error) => return Err(self.failed(head.position, error)),
            }
            self.anchors.drain(..self.anchors.len().saturating_sub(2));
            if start.take_if(|start| start.elapsed() > SLOW).is_some() {
                self.reader.warn(&format!(
                    "{} is read forward to position {}, and has come to {} after {SLOW:?}. The job waits for that, up \
                     to --step-timeout. A reader that can save and load its state has less to read again",
                    self.name, goal.position, head.position
                ));
            }
        }
        (self.head, self.has_ended, self.given) = (Some(head), false, 0);
        if head == goal { Ok(()) } else { Err(self.changed(goal.position)) }
    }

    fn open_at(&mut self, anchor: Option<&Anchor>) -> Result<(), Fault<R::Error>> {
        let head = anchor.map(|anchor| anchor.at).unwrap_or_default();
        self.anchors.clear();
        (self.since_anchor, self.anchor_size) = ((0, 0), anchor.map_or(0, |anchor| anchor.state.len() as u64));
        self.reader.open(anchor).map_err(|error| self.failed(head.position, error))?;
        self.read_forward(head)
    }

    fn open(&mut self) -> Result<(), Fault<R::Error>> {
        let Some(anchor) = self.committed.anchor.clone().filter(|_| self.can_seek) else { return self.open_at(None) };
        let Err(fault) = self.open_at(Some(&anchor)) else { return Ok(()) };
        if fault.cause.as_ref().is_some_and(|error| self.reader.is_interrupt(error)) {
            return Err(fault);
        }
        self.can_seek = false;
        let how = fault.cause.map_or("gives other samples".into(), |error| format!("fails ({error})"));
        self.reader.warn(&format!("{} {how} from its saved state, so it is read again from its beginning", self.name));
        self.open_at(None)
    }

    /// Reads until `count` samples of the lane have been seen, or it has ended.
    fn fill(&mut self, count: u64) -> Result<Mark, Fault<R::Error>> {
        if self.head.is_none() {
            self.open()?;
        }
        let mut head = self.head.unwrap_or_default();
        while head.position < count && !self.has_ended {
            match self.read_one(head).map_err(|error| self.failed(head.position, error))? {
                Some(held) => {
                    head = held.after;
                    self.held.push_back(held);
                }
                None => self.has_ended = true,
            }
        }
        self.head = Some(head);
        let has_grown = self.committed.end.is_some_and(|end| end < head.position);
        // The last reader has seen a sample after the committed ones, unless it has reported the end.
        let known =
            self.committed.end.unwrap_or(self.committed.at.position + u64::from(self.committed.at.position > 0));
        if has_grown || self.has_ended && head.position < known { Err(self.changed(head.position)) } else { Ok(head) }
    }

    /// The cursor at `upto`, or at the lane's end if that comes first. It tells of an end that is not after `peek`.
    pub fn read(&mut self, upto: u64, peek: u64) -> Result<Cursor, Fault<R::Error>> {
        let head = self.fill(peek.saturating_add(1))?;
        let at = self.mark(upto).unwrap_or(head);
        let proof = (at.position / 4).clamp(PROOF.0, PROOF.1);
        let anchor = self.anchors.iter().rfind(|anchor| anchor.at.position + proof <= at.position).cloned();
        Ok(Cursor { at, anchor, end: self.has_ended.then_some(head.position) })
    }

    /// The samples at these positions, as far as the lane has them.
    pub fn samples(&mut self, positions: Range<u64>) -> Result<impl Iterator<Item = &R::Sample>, Fault<R::Error>> {
        let base = self.committed.at.position;
        let (skipped, count) = (positions.start.saturating_sub(base) as usize, positions.clone().count());
        let again = self.given.saturating_sub(positions.start).min(count as u64) as usize;
        let mut given = self.held.iter().skip(skipped).take(again);
        if given.any(|held| self.reader.digest(&held.sample).map_or(true, |(digest, _)| digest != held.digest)) {
            self.head = None;
        }
        self.fill(positions.end)?;
        self.given = self.given.max(positions.end);
        Ok(self.held.iter().skip(skipped).take(count).map(|held| &held.sample))
    }

    /// Whether [`samples`](Self::samples) can give these without running the reader.
    pub fn holds_fresh(&self, positions: Range<u64>) -> bool {
        positions.start >= self.given && self.head.is_some_and(|head| head.position >= positions.end)
    }
}

#[cfg(test)]
mod tests {
    use std::cell::{Cell, RefCell};

    use super::*;

    /// Gives `salt + position`. A `lossy` state is off by that much.
    #[derive(Default)]
    struct Counting {
        len: u64,
        salt: u64,
        lossy: Option<u64>,
        next: u64,
        reads: u64,
        warnings: RefCell<Vec<String>>,
    }

    impl Reader for Counting {
        type Sample = Cell<u64>;
        type Error = String;

        fn open(&mut self, from: Option<&Anchor>) -> Result<(), String> {
            self.next = from.map_or(0, |anchor| u64::from_le_bytes(anchor.state[..].try_into().unwrap()));
            Ok(())
        }

        fn next(&mut self) -> Result<Option<Cell<u64>>, String> {
            (self.next, self.reads) = (self.next + 1, self.reads + 1);
            Ok((self.next <= self.len).then(|| Cell::new(self.salt + self.next - 1)))
        }

        fn digest(&mut self, sample: &Cell<u64>) -> Result<(u64, u64), String> {
            Ok((sample.get(), 8))
        }

        fn state(&mut self) -> Result<Option<Vec<u8>>, String> {
            Ok(self.lossy.map(|loss| (self.next + loss).to_le_bytes().into()))
        }

        fn warn(&self, text: &str) {
            self.warnings.borrow_mut().push(text.into());
        }
    }

    fn window(lossy: Option<u64>, len: u64, salt: u64) -> Window<Counting> {
        Window::new(Counting { len, salt, lossy, ..Counting::default() }, LaneName { lane: 2, lanes: 4, epoch: 0 })
    }

    fn cursor_at(position: u64, lossy: Option<u64>) -> Cursor {
        let (mut first, mut cursor) = (window(lossy, u64::MAX, 0), Cursor::default());
        for upto in (10..=position).step_by(10) {
            cursor.follow(first.read(upto, upto).unwrap());
            first.follow(cursor.clone()).unwrap();
        }
        assert!(first.reader.reads == position + 1 && first.held.len() == 1 && first.anchors.len() <= 2);
        cursor
    }

    fn next_two(window: &mut Window<Counting>, cursor: Cursor) -> Result<Vec<u64>, String> {
        let start = cursor.at.position;
        window.follow(cursor).map_err(|fault| fault.text)?;
        Ok(window.samples(start..start + 2).map_err(|fault| fault.text)?.map(Cell::get).collect())
    }

    #[test]
    fn a_new_owner_seeks_if_that_is_exact_and_otherwise_reads_forward() {
        for (lossy, reads, warnings) in
            [(Some(0), 34..300, 0), (None, 100_002..100_003, 0), (Some(1), 100_002..100_300, 1)]
        {
            let mut second = window(lossy, u64::MAX, 0);
            assert_eq!(next_two(&mut second, cursor_at(100_000, lossy)), Ok(vec![100_000, 100_001]));
            assert!(reads.contains(&second.reader.reads), "{} reads", second.reader.reads);
            assert_eq!(second.reader.warnings.borrow().iter().filter(|text| text.contains("saved")).count(), warnings);
        }
    }

    #[test]
    fn other_data_and_a_shorter_lane_are_detected() {
        for (lossy, len, salt) in [(None, 500, 1), (Some(0), 500, 1), (None, 60, 0), (Some(0), 100, 0)] {
            let error = next_two(&mut window(lossy, len, salt), cursor_at(100, lossy)).unwrap_err();
            assert!(error.starts_with("lane 2 of 4 in epoch 0 gives other data"), "{error}");
        }
    }

    #[test]
    fn it_follows_a_cursor_back_and_forth_and_reads_again_what_the_program_has_changed() {
        let mut window = window(Some(0), 1000, 0);
        for position in [500, 20, 30, 900] {
            assert_eq!(next_two(&mut window, cursor_at(position, Some(0))), Ok(vec![position, position + 1]));
        }
        window.samples(900..902).unwrap().for_each(|sample| sample.set(0));
        assert!(window.samples(900..902).unwrap().map(Cell::get).eq([900, 901]));
    }
}
