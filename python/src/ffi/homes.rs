//! The arrays on the host that a joiner receives the state into.

use std::collections::BTreeMap;

use reknit_worker::{Descriptor, Home};

use super::array::Array;

/// A contiguous array that overlaps no other home.
struct HostArray(Array);

impl Home for HostArray {
    fn descriptor(&self) -> &Descriptor {
        self.0.descriptor()
    }

    fn bytes(&self) -> &[u8] {
        self.0.as_ref()
    }

    fn bytes_mut(&mut self) -> &mut [u8] {
        let span = self.0.span();
        // SAFETY: the span is the owner's memory, is not empty, and overlaps no other home. The package offers only
        // arrays that loading would write or replace, and the program waits while the transfer runs.
        unsafe { std::slice::from_raw_parts_mut(span.start as *mut u8, span.len()) }
    }
}

/// Those of `arrays` that can be written side by side.
pub fn on_host(mut arrays: Vec<(String, Array)>) -> BTreeMap<String, Box<dyn Home>> {
    arrays.retain(|(_, array)| array.gpu().is_none() && array.is_contiguous() && !array.span().is_empty());
    arrays.sort_unstable_by_key(|(_, array)| array.span().start);
    let (mut overlaps, mut furthest) = (vec![false; arrays.len()], 0);
    for at in 1..arrays.len() {
        if arrays[at].1.overlaps(&arrays[furthest].1) {
            (overlaps[at], overlaps[furthest]) = (true, true);
        }
        furthest = std::cmp::max_by_key(furthest, at, |&one| arrays[one].1.span().end);
    }
    let apart = arrays.into_iter().zip(overlaps).filter(|(_, overlaps)| !overlaps);
    apart.map(|((name, array), _)| (name, Box::new(HostArray(array)) as Box<dyn Home>)).collect()
}
