//! Safe types over the CUDA driver and NCCL: a context, events, memory, kernels and communicators.

mod api;
mod communicator;
mod context;
mod inventory;
mod kernels;
mod memory;
mod transfer;

pub(crate) use api::Nccl;
pub use api::binding_conditions;
pub(crate) use communicator::{Communicator, unique_id};
pub use context::{Allocator, Event, Owner};
pub(crate) use context::{Context, Function, devices};
pub use inventory::Inventory;
pub use kernels::Kernel;
pub(crate) use memory::copy;
pub use memory::{ALIGNMENT, DeviceBuffer};
pub(crate) use transfer::{Native, Transfer};
