//! Which samples each step has. It knows nothing of workers, rounds or the state.

mod cursors;
mod draft;
mod indexed;
mod lane;
mod layout;
mod order;
mod schedule;
mod shuffle;
mod window;

pub use cursors::{Anchor, Cursor, Cursors, Mark, Reading};
pub use draft::{Draft, Note};
pub use indexed::even_part;
pub use lane::Lane;
pub(crate) use lane::{Open, OpenLanes};
pub use layout::{Ask, Demand, Layout, Piece, slot_of};
pub(crate) use schedule::MOST_LANES;
pub use schedule::{Loop, MicroBatch, Schedule, Streamed};
pub use window::{Fault, LaneName, Reader, Window};
