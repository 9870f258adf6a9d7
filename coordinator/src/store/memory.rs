//! The store of a coordinator that has no standby. It ends with the process.

use std::cell::{Cell, RefCell};
use std::collections::BTreeMap;
use std::future::ready;
use std::time::{SystemTime, UNIX_EPOCH};

use reknit_protocol::Term;

use super::{Reply, Store, StoreError};

#[derive(Debug, Default)]
pub struct MemoryStore {
    term: Cell<Term>,
    records: RefCell<BTreeMap<String, Vec<u8>>>,
}

impl MemoryStore {
    fn fence(&self, term: Term) -> Result<(), StoreError> {
        if term == self.term.get() { Ok(()) } else { Err(StoreError::Deposed) }
    }
}

impl Store for MemoryStore {
    fn campaign(&self, _: Option<Term>) -> Reply<'_, Option<Term>> {
        // Counting from the clock makes the workers of an earlier process listen, so that they learn their job is gone.
        let now = SystemTime::now().duration_since(UNIX_EPOCH).map_or(0, |time| time.as_millis() as u64);
        self.term.set(Term(now.max(self.term.get().0 + 1)));
        Box::pin(ready(Ok(Some(self.term.get()))))
    }

    fn renew(&self, term: Term) -> Reply<'_, ()> {
        Box::pin(ready(self.fence(term)))
    }

    fn resign(&self) -> Reply<'_, ()> {
        Box::pin(ready(Ok(())))
    }

    fn load(&self) -> Reply<'_, Vec<(String, Vec<u8>)>> {
        Box::pin(ready(Ok(self.records.borrow().clone().into_iter().collect())))
    }

    fn read<'a>(&'a self, job: &'a str) -> Reply<'a, Option<Vec<u8>>> {
        Box::pin(ready(Ok(self.records.borrow().get(job).cloned())))
    }

    fn write<'a>(&'a self, term: Term, job: &'a str, record: Option<&'a [u8]>) -> Reply<'a, ()> {
        Box::pin(ready(self.fence(term).map(|()| {
            match record {
                Some(record) => self.records.borrow_mut().insert(job.into(), record.into()),
                None => self.records.borrow_mut().remove(job),
            };
        })))
    }
}
