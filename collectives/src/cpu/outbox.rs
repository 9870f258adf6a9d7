//! Sending the same bytes to several workers of this host with one copy, through this worker's board.
//!
//! A slot is written again only when every link that it was posted on says that it has been read. A link that is gone
//! can never say so, and its worker may still be reading. So the board is then given up, and the next one is new.

use std::sync::{Arc, Weak};

use super::link::Link;
use super::transport::Label;
use crate::os::{OwnBoard, SLOTS};
use crate::tensor::copy_run;

#[derive(Default)]
pub(super) struct Outbox {
    board: Option<OwnBoard>,
    /// The links on which the board has been passed.
    readers: Vec<Weak<Link>>,
    /// For each slot, the readers that it was last posted to, each with its pipe's receipt.
    receipts: [Vec<(usize, u64)>; SLOTS],
    next: usize,
}

impl Outbox {
    /// Sends `bytes`, which fit a slot, as a frame on each of `links` that takes it now, and says which have. It never
    /// waits: the caller sends the ordinary way on the others, and meets any error there.
    pub fn post(&mut self, links: &[&Arc<Link>], label: Label, bytes: &[u8]) -> Vec<bool> {
        if self.readers.iter().any(|reader| reader.strong_count() == 0) {
            *self = Outbox::default();
        }
        if self.board.is_none() {
            self.board = OwnBoard::create().ok();
        }
        let free = (self.next..self.next + SLOTS).map(|slot| slot % SLOTS).find(|&slot| self.is_free(slot));
        let (Some(slot), Some(board)) = (free, &mut self.board) else { return vec![false; links.len()] };
        copy_run(&mut board.slot_mut(slot)[..bytes.len()], bytes);
        self.receipts[slot].clear();
        self.next = slot + 1;
        let post = |link: &&Arc<Link>| {
            let known = self.readers.iter().position(|reader| reader.as_ptr() == Arc::as_ptr(link));
            let file = known.is_none().then(|| board.file());
            let Some(receipt) = link.lock().pipe().post(label, slot, bytes.len(), file) else { return false };
            self.receipts[slot].push((known.unwrap_or(self.readers.len()), receipt));
            self.readers.extend(known.is_none().then(|| Arc::downgrade(link)));
            true
        };
        links.iter().map(post).collect()
    }

    fn is_free(&self, slot: usize) -> bool {
        self.receipts[slot].iter().all(|&(reader, receipt)| {
            self.readers[reader].upgrade().is_some_and(|link| link.lock().pipe().has_read(receipt))
        })
    }
}
