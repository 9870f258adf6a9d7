//! The documented items of each pinned release. The test is that they compile; `tests/release` has the rest of a pin.

#[rustfmt::skip]
#[path = "../../release/1f2a83d/items.rs"]
mod items_1f2a83d;
