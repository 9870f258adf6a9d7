//! Memory on a GPU: the program's own, its allocator's, or else the driver's.
#![allow(unsafe_code)]

use std::any::Any;
use std::fmt;
use std::ops::Range;
use std::sync::Arc;

use super::api::{Address, Driver};
use super::context::{Context, Event, Owner};
use crate::{Error, Result, Stream};

/// NCCL copies byte by byte unless its buffers start at a multiple of this.
pub const ALIGNMENT: usize = 16;

struct Memory {
    context: Arc<Context>,
    address: Address,
    /// The stream on which its owner uses it, and the one on which it was allocated.
    stream: Stream,
    first: Stream,
    /// What keeps it alive, unless Reknit has allocated it.
    owner: Option<Owner>,
}

impl Drop for Memory {
    fn drop(&mut self) {
        if self.owner.is_none() {
            if self.first != self.stream {
                let _ = Event::record(&self.context, self.stream).and_then(|last_use| last_use.hold_back(self.first));
            }
            // SAFETY: this comes after its owner's work, and the collectives hold their buffers until they are done.
            self.context.with(|driver| unsafe { (driver.cuMemFreeAsync)(self.address, self.first.0) });
        }
    }
}

/// Memory that the host cannot read. Clones share it.
#[derive(Clone)]
pub struct DeviceBuffer {
    memory: Arc<Memory>,
    offset: usize,
    len: usize,
}

impl DeviceBuffer {
    /// New memory that exists from now on in the order of `first`, and is then used on `stream`.
    pub(crate) fn allocate(context: &Arc<Context>, len: usize, first: Stream, stream: Stream) -> Result<DeviceBuffer> {
        let doing = || format!("allocate {len} bytes");
        if let Some(given) = context.allocator().and_then(|allocate| allocate(len.max(1), first, stream)) {
            let failed = |problem| Error::Device(format!("cuda:{}: cannot {}: {problem}", context.index(), doing()));
            return given
                .map(|(address, owner)| DeviceBuffer::new(context, address, len, stream, owner))
                .map_err(failed);
        }
        context.keep_pool_memory()?;
        let mut address = 0;
        // SAFETY: the pointer is to a local.
        let allocate = |driver: &Driver| unsafe { (driver.cuMemAllocAsync)(&mut address, len.max(1), first.0) };
        context.call(&doing(), allocate)?;
        let memory = Memory { context: context.clone(), address, stream, first, owner: None };
        Ok(DeviceBuffer { memory: Arc::new(memory), offset: 0, len })
    }

    /// Memory that something else has allocated, and uses on `stream`.
    ///
    /// # Safety
    /// It must be on this GPU, have `len` bytes, and live as long as `owner`.
    pub(crate) unsafe fn wrap(
        context: &Arc<Context>,
        address: Address,
        len: usize,
        stream: Stream,
        owner: Owner,
    ) -> DeviceBuffer {
        DeviceBuffer::new(context, address, len, stream, owner)
    }

    fn new(context: &Arc<Context>, address: Address, len: usize, stream: Stream, owner: Owner) -> DeviceBuffer {
        DeviceBuffer {
            memory: Arc::new(Memory { context: context.clone(), address, stream, first: stream, owner: Some(owner) }),
            offset: 0,
            len,
        }
    }

    pub fn address(&self) -> Address {
        self.memory.address + self.offset as u64
    }

    #[doc(hidden)]
    pub fn byte_len(&self) -> usize {
        self.len
    }

    /// What the memory came with, unless it is the driver's.
    #[doc(hidden)]
    pub fn owner(&self) -> Option<&(dyn Any + Send + Sync)> {
        self.memory.owner.as_deref()
    }

    pub(crate) fn is_aligned(&self) -> bool {
        self.address().is_multiple_of(ALIGNMENT as u64)
    }

    /// The number of its GPU.
    pub fn index(&self) -> u32 {
        self.memory.context.index()
    }

    pub fn slice(&self, range: Range<usize>) -> DeviceBuffer {
        assert!(range.start <= range.end && range.end <= self.len);
        DeviceBuffer { memory: self.memory.clone(), offset: self.offset + range.start, len: range.len() }
    }

    /// This buffer and `next` as one, if that follows it directly.
    pub(crate) fn joined(&self, next: &DeviceBuffer) -> Option<DeviceBuffer> {
        let follows = Arc::ptr_eq(&self.memory, &next.memory) && self.offset + self.len == next.offset;
        follows.then(|| DeviceBuffer { len: self.len + next.len, ..self.clone() })
    }

    /// Copies `from` here, after the work that is on this buffer's stream.
    pub fn copy_from(&self, from: &DeviceBuffer) -> Result<()> {
        copy(&self.memory.context, self, from, self.memory.stream)
    }

    /// New memory on the same GPU and stream.
    pub fn new_like(&self, len: usize) -> Result<DeviceBuffer> {
        let Memory { context, stream, .. } = &*self.memory;
        DeviceBuffer::allocate(context, len, *stream, *stream)
    }

    pub(crate) fn upload(&self, bytes: &[u8]) -> Result<()> {
        let Memory { context, stream, .. } = &*self.memory;
        assert_eq!(bytes.len(), self.len);
        // SAFETY: both have that length, and `bytes` stays borrowed until the copy is done.
        context.call("upload", |driver| unsafe {
            (driver.cuMemcpyHtoDAsync_v2)(self.address(), bytes.as_ptr(), self.len, stream.0)
        })?;
        context.synchronize(*stream)
    }

    pub(crate) fn download(&self, bytes: &mut [u8]) -> Result<()> {
        let Memory { context, stream, .. } = &*self.memory;
        assert_eq!(bytes.len(), self.len);
        // SAFETY: both have that length, and `bytes` stays borrowed until the copy is done.
        context.call("download", |driver| unsafe {
            (driver.cuMemcpyDtoHAsync_v2)(bytes.as_mut_ptr(), self.address(), self.len, stream.0)
        })?;
        context.synchronize(*stream)
    }
}

/// Puts a copy between two buffers of one length on `stream`.
pub(crate) fn copy(context: &Context, to: &DeviceBuffer, from: &DeviceBuffer, stream: Stream) -> Result<()> {
    assert_eq!(to.len, from.len);
    if to.len == 0 || to.address() == from.address() {
        return Ok(());
    }
    // SAFETY: both buffers have that length.
    context
        .call("copy", |driver| unsafe { (driver.cuMemcpyDtoDAsync_v2)(to.address(), from.address(), to.len, stream.0) })
}

impl fmt::Debug for DeviceBuffer {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} bytes on cuda:{}", self.len, self.index())
    }
}
