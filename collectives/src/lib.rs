//! Tensors, collective algorithms and the backends that run them.
//!
//! A worker has one [`Mesh`] of links to its peers. Each collective is a [`Call`] on it, by one [`Team`]. A call first
//! *settles* on the host: the members exchange a header that says what each has called, and carries small
//! payloads. When the headers agree, a backend moves the bulk. A call that a step's plan covers starts that at once.
//!
//! Invariants:
//! - This crate knows no coordinator and no actor. Its caller names the members and decides when to give up.
//! - No output is written before the call has settled, so a mismatch leaves buffers untouched. The exception is a
//!   gradient bucket on a GPU, whose step then cannot commit.
//! - A call that is broken off leaves every healthy link usable.
//! - Members that get the same result get the same bytes.

mod backend;
mod call;
mod call_state;
mod cpu;
mod cuda;
mod device;
mod error;
mod exchange;
mod fold;
mod gpu;
mod hosts;
mod layouts;
mod nested;
mod ops;
pub mod os;
mod panics;
mod reduction;
mod settle;
mod team;
mod tensor;

pub use call::Call;
#[doc(hidden)]
pub use call_state::Planned;
#[doc(hidden)]
pub use cpu::read_header;
pub use cpu::{LinkRules, Mesh, Transport};
#[doc(hidden)]
pub use cuda::{ALIGNMENT, Allocator, Owner};
pub use cuda::{DeviceBuffer, Event, Inventory, Kernel, binding_conditions};
pub use device::{Device, Stream};
pub use error::{Error, Result};
pub use exchange::{Exchange, Place, Region};
pub use gpu::{ABORT_HUNG, Doom, Gpu, OnGpu};
#[doc(hidden)]
pub use gpu::{EarlyLaunch, Launched};
pub use layouts::{Codec, Encoded, Reduced, SparseCoo, SparseCsr};
#[doc(hidden)]
pub use nested::read_outline;
pub use nested::{Key, Nested};
#[doc(hidden)]
pub use ops::BegunSum;
pub use ops::{Gathering, Operation, Route, Shapes};
pub use os::{NotInherited, Unshared};
#[doc(hidden)]
pub use panics::{catch_panic, panic_message};
pub use reduction::{Op, Order, Reduction};
pub use reknit_protocol::{DType, Descriptor};
pub use team::{Tag, Team, Watch};
pub use tensor::{Block, Buffer, BufferMut, Element, Storage, Tensor, TensorMut};
