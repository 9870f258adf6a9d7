//! The connections that have not said who they are yet.

use std::cell::RefCell;
use std::collections::BTreeMap;
use std::rc::Rc;

use tokio::sync::oneshot;

use crate::core::LinkId;

/// When it is full the oldest has to go, so idle connections cannot keep a worker out.
#[derive(Clone)]
pub struct Lobby {
    waiting: Rc<RefCell<BTreeMap<LinkId, oneshot::Sender<()>>>>,
    capacity: usize,
}

/// A place in the lobby, until this is dropped.
pub struct Place {
    lobby: Lobby,
    link: LinkId,
    pub evicted: oneshot::Receiver<()>,
}

impl Lobby {
    pub fn new(capacity: usize) -> Lobby {
        Lobby { waiting: Rc::default(), capacity }
    }

    pub fn enter(&self, link: LinkId) -> Place {
        let ((evict, evicted), mut waiting) = (oneshot::channel(), self.waiting.borrow_mut());
        waiting.insert(link, evict);
        if waiting.len() > self.capacity {
            waiting.pop_first();
        }
        Place { lobby: self.clone(), link, evicted }
    }
}

impl Drop for Place {
    fn drop(&mut self) {
        self.lobby.waiting.borrow_mut().remove(&self.link);
    }
}
