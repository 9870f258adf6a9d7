//! The operations of a [`Call`](crate::Call), which documents them. Each settles first, and then finishes from the
//! headers or on a backend.

mod broadcast;
mod checks;
mod delivery;
mod encoded;
mod gather;
mod gradient_sum;
mod operation;
mod reduce;
mod route;
mod scatter_reduce;

pub(crate) use broadcast::{broadcast, broadcast_into};
pub(crate) use encoded::all_reduce_encoded;
pub(crate) use gather::all_gather;
pub use gather::{Gathering, Shapes};
pub use gradient_sum::BegunSum;
pub(crate) use gradient_sum::{begin_sum, finish_sum};
pub use operation::Operation;
pub(crate) use operation::{launch_ahead, perform};
pub(crate) use reduce::{all_reduce, all_reduce_into, sum_in_order};
pub use route::Route;
pub(crate) use route::route;
pub(crate) use scatter_reduce::{reduce, reduce_scatter};
