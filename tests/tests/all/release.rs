//! The documented items of each pinned release, which must compile, and the bits of its exact mode.
//!
//! `tests/release` has the rest of a pin.

use reknit_tests::Threads;

#[path = "../../release/exact.rs"]
mod exact;
#[rustfmt::skip]
#[path = "../../release/1f2a83d/items.rs"]
mod items_1f2a83d;

#[test]
fn exact_mode_gives_the_releases_bits() {
    for workers in [1, 3] {
        let found = Threads::default().run(workers, |_, job| exact::describe(job).unwrap());
        assert_eq!(found, vec![include_str!("../../release/1f2a83d/exact.txt"); workers]);
    }
}
