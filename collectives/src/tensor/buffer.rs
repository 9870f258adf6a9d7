//! Contiguous bytes, on the host or on a GPU.

use std::ops::Range;

use crate::{DeviceBuffer, Error, Result};

#[derive(Clone, Debug)]
pub enum Buffer<'a> {
    Host(&'a [u8]),
    Device(DeviceBuffer),
}

#[derive(Debug)]
pub enum BufferMut<'a> {
    Host(&'a mut [u8]),
    Device(DeviceBuffer),
}

fn misplaced() -> Error {
    Error::Invalid("a call mixes buffers on the host and on a GPU".into())
}

impl<'a> Buffer<'a> {
    pub(crate) fn host(&self) -> Result<&'a [u8]> {
        if let Buffer::Host(bytes) = self { Ok(bytes) } else { Err(misplaced()) }
    }

    pub(crate) fn device(&self) -> Result<DeviceBuffer> {
        if let Buffer::Device(buffer) = self { Ok(buffer.clone()) } else { Err(misplaced()) }
    }

    pub(crate) fn len(&self) -> usize {
        match self {
            Buffer::Host(bytes) => bytes.len(),
            Buffer::Device(buffer) => buffer.byte_len(),
        }
    }

    pub(crate) fn slice(&self, range: Range<usize>) -> Buffer<'a> {
        match self {
            Buffer::Host(bytes) => Buffer::Host(&bytes[range]),
            Buffer::Device(buffer) => Buffer::Device(buffer.slice(range)),
        }
    }
}

impl<'a> BufferMut<'a> {
    pub(crate) fn host(self) -> Result<&'a mut [u8]> {
        if let BufferMut::Host(bytes) = self { Ok(bytes) } else { Err(misplaced()) }
    }

    pub(crate) fn as_buffer(&self) -> Buffer<'_> {
        match self {
            BufferMut::Host(bytes) => Buffer::Host(bytes),
            BufferMut::Device(buffer) => Buffer::Device(buffer.clone()),
        }
    }

    pub(crate) fn is_on_gpu(&self) -> bool {
        matches!(self, BufferMut::Device(_))
    }

    pub(crate) fn len(&self) -> usize {
        self.as_buffer().len()
    }

    pub(crate) fn slice(&mut self, range: Range<usize>) -> BufferMut<'_> {
        match self {
            BufferMut::Host(bytes) => BufferMut::Host(&mut bytes[range]),
            BufferMut::Device(buffer) => BufferMut::Device(buffer.slice(range)),
        }
    }
}
