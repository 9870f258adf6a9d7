//! Tensors, collective algorithms and the backends that run them.
//!
//! A worker has one [`Mesh`] of links to its peers. Each collective is a [`Call`] on it, by one [`Team`]. A call first
//! *settles* on the host: the members exchange a header that says what each has called, and small payloads ride
//! along. When the headers agree, a [`Backend`] moves the bulk. A call that a step's plan covers starts that at once.
//!
//! Invariants:
//! - This crate knows no coordinator and no actor. Its caller names the members and decides when to give up.
//! - No output is written before the call has settled, so a mismatch leaves buffers untouched. The exception is a
//!   gradient bucket on a GPU, whose step then cannot commit.
//! - A call that is broken off leaves every healthy link usable.
//! - Members that get the same result get the same bytes.

mod backend;
mod buffer;
mod call;
mod cpu;
mod error;
mod fork;
mod gpu;
mod layouts;
mod nested;
mod ops;
mod panics;
mod reduction;
mod settle;
mod tensor;

pub use backend::{Backend, Device, Exchange, Place, Region, Stream};
pub use buffer::{Block, Buffer, BufferMut};
#[doc(hidden)]
pub use call::Launched;
pub use call::{Call, Tag, Team, Watch};
#[doc(hidden)]
pub use cpu::read_header;
pub use cpu::{LinkRules, Mesh, Transport};
pub use error::{Error, Result};
pub use fork::{NotInherited, Unshared};
pub use gpu::{ABORT_HUNG, DeviceBuffer, Doom, Event, Gpu, Inventory, Kernel, OnGpu, binding_conditions};
#[doc(hidden)]
pub use gpu::{ALIGNMENT, Allocator, EarlyLaunch, Owner};
pub use layouts::{Codec, Encoded, Reduced, SparseCoo, SparseCsr};
#[doc(hidden)]
pub use nested::read_outline;
pub use nested::{Key, Nested};
#[doc(hidden)]
pub use ops::{BegunSum, Planned};
pub use ops::{Gathering, Operation, Route, Shapes};
#[doc(hidden)]
pub use panics::{catch_panic, panic_message};
pub use reduction::{Op, Order, Reduction};
pub use reknit_protocol::{DType, Descriptor};
pub use tensor::{Element, Storage, Tensor, TensorMut};
