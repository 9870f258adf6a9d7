//! How far a job has come in a stream. Every member has all of it, and checkpoints keep it.

use std::sync::Arc;

use serde::{Deserialize, Serialize};

/// The first byte of stored cursors. The rest is [`Cursors`] in postcard.
const FORMAT: u8 = 1;

/// A place in a lane: how many samples come before it, and a digest of those.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Mark {
    pub position: u64,
    pub digest: u64,
}

/// A reader's own state at some place, from which another can go on.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Anchor {
    pub at: Mark,
    pub state: Arc<[u8]>,
}

#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Cursor {
    pub at: Mark,
    /// It lies some samples earlier, so that reading on from it to `at` shows whether it has restored the reader.
    /// In a message, `None` leaves the anchor as it is.
    pub anchor: Option<Anchor>,
    /// The lane's length, once a reader has come to its end. Readers look one sample ahead.
    pub end: Option<u64>,
}

impl Cursor {
    pub fn is_dry(&self) -> bool {
        self.end == Some(self.at.position)
    }

    /// Moves on to where a reader has come.
    pub fn follow(&mut self, later: Cursor) {
        let anchor = later.anchor.clone().or(self.anchor.take()).filter(|_| !later.is_dry());
        *self = Cursor { anchor, ..later };
    }
}

/// What a lane's reader reports.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Reading {
    pub lane: u64,
    pub cursor: Cursor,
    /// Whether the source has turned out to know nothing of lanes, so that lane 0 has all of it.
    pub is_whole: bool,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Cursors {
    /// The index of the step that comes next.
    pub step: u64,
    pub epoch: u64,
    pub is_whole: bool,
    pub lanes: Vec<Cursor>,
}

impl Cursors {
    pub fn at_start(step: u64, epoch: u64, lanes: usize) -> Cursors {
        Cursors { step, epoch, is_whole: false, lanes: vec![Cursor::default(); lanes] }
    }

    /// Whether the epoch has had no step yet.
    pub fn is_at_start(&self) -> bool {
        self.lanes.iter().all(|cursor| cursor.at.position == 0)
    }

    /// Those after a step that has left the lanes like this.
    pub fn after_step(self, ends_epoch: bool) -> Cursors {
        if ends_epoch {
            return Cursors::at_start(self.step + 1, self.epoch + 1, self.lanes.len());
        }
        Cursors { step: self.step + 1, ..self }
    }

    pub fn encode(&self) -> Vec<u8> {
        postcard::to_extend(self, vec![FORMAT]).expect("plain data always serialises into a vector")
    }

    pub fn decode(bytes: &[u8]) -> Result<Cursors, String> {
        match bytes {
            [FORMAT, rest @ ..] => postcard::from_bytes(rest).map_err(|error| format!("they are damaged ({error})")),
            [format, ..] => Err(format!("they have format {format}, and this Reknit reads {FORMAT}; upgrade it")),
            [] => Err("they are empty".into()),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_stored_bytes_are_fixed() {
        let anchor = Some(Anchor { at: Mark { position: 2, digest: 3 }, state: [7, 8].into() });
        let lane = Cursor { at: Mark { position: 9, digest: 300 }, anchor, end: Some(11) };
        let cursors = Cursors { step: 5, epoch: 1, is_whole: false, lanes: vec![lane, Cursor::default()] };
        let bytes = [1, 5, 1, 0, 2, 9, 172, 2, 1, 2, 3, 2, 7, 8, 1, 11, 0, 0, 0, 0];
        assert_eq!((cursors.encode(), Cursors::decode(&bytes)), (bytes.into(), Ok(cursors)));
        assert!(Cursors::decode(&[2]).unwrap_err().contains("format 2"));
    }
}
