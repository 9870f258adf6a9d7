//! Groups and their collectives. They know nothing of steps or of the state.

mod background;
mod call;
mod call_plan;
mod caller;
mod collectives;
mod groups;
mod lane;
mod members;
mod notes;
mod outcome;
mod perform;
mod selection;

pub use background::Handle;
pub(crate) use background::Queued;
pub use collectives::Group;
pub(crate) use groups::Groups;
pub use lane::Peer;
pub use members::Members;
pub(crate) use notes::{decode_note, encode_note, gather_notes};
pub use outcome::{Outcome, Reply};
pub use perform::Results;
