//! What Reknit's processes say to each other: ids, messages, tensor descriptors and frames.
//!
//! Invariants:
//! - No I/O, no clock and no runtime.
//! - Within a protocol version, fields and variants keep their numbers, and new ones take the next.
//! - The types that also derive `serde`'s traits are stored, hashed or sent inside a collective in that form.

mod calls;
mod channel;
mod error;
mod frame;
mod ids;
mod keeping;
mod messages;
pub mod placement;
mod places;
mod replica;
mod shapes;
mod steps;
mod tensor;
mod tls;
mod token;
mod version;
mod view;
mod wire;

pub use calls::{Awaited, Blocked, CallId, Holding, Retry, Ruling, Scope};
pub use channel::{Channel, Purpose};
pub use error::FrameError;
pub use frame::{Decoder, MAX_TO_COORDINATOR, MAX_TO_WORKER, Message, decode, encode};
pub use ids::{Attempt, Incarnation, Lane, Position, ReplicaId, RunId, Seat, Step, Term, ViewId, WorkerId, check_name};
pub use keeping::{Census, Keeping, Kept, MAX_PIECES};
pub use messages::{
    Complaint, Dismissal, Hello, Intent, MAX_RECORDED, MAX_RECORDED_NAME, MAX_SHOWN_GROUPS, Memory, Report, SaveOrder,
    Timeouts, ToCoordinator, ToWorker, Trouble, WrittenPart,
};
pub use places::{Bookmark, Place, Stop, Tally, Trail};
pub use replica::{MAX_REPLICA_SIZE, Replica, majorities};
pub use shapes::{MAX_DECLARATIONS, ShapeKey, ShapeRow};
pub use steps::{Ballot, Chore, Disk, Effort, Entry, LoopSettings, Plan, Preparation, Share, Spent, Transfer};
pub use tensor::{DType, Descriptor};
pub use token::{Security, Token};
pub use version::VERSION;
pub use view::{Endpoint, Labels, LocalAddress, Member, Policy, Profile, View, ViewChange, every_address};
