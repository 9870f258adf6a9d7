//! What Reknit's processes say to each other: ids, messages, tensor descriptors and frames.
//!
//! Invariants:
//! - No I/O, no clock and no runtime.
//! - Within a protocol version, variants and fields are only ever appended, and only at the end of a message.

mod calls;
mod channel;
mod frame;
mod ids;
mod messages;
pub mod placement;
mod places;
mod shapes;
mod steps;
mod tensor;
mod tls;
mod token;
mod view;

pub use calls::{Awaited, Blocked, CallId, Holding, Retry, Ruling, Scope};
pub use channel::{Channel, Purpose, VERSION};
pub use frame::{Decoder, FrameError, MAX_TO_COORDINATOR, MAX_TO_WORKER, encode};
pub use ids::{Attempt, Incarnation, Lane, Position, RunId, Seat, Step, Term, ViewId, WorkerId, check_name};
pub use messages::{
    Complaint, Dismissal, Hello, Intent, MAX_SHOWN_GROUPS, Memory, Report, Timeouts, ToCoordinator, ToWorker, Trouble,
};
pub use places::{Bookmark, Place, Stop, Tally, Trail};
pub use shapes::{MAX_DECLARATIONS, ShapeKey, ShapeRow};
pub use steps::{Ballot, Effort, Entry, LoopSettings, Plan, Share, Spent, Transfer};
pub use tensor::{DType, Descriptor};
pub use token::{Security, Token};
pub use view::{Endpoint, Labels, LocalAddress, Member, Policy, Profile, View, ViewChange, every_address};
