//! Memory for a result, before it becomes a tensor.

use std::sync::Arc;

use reknit_protocol::{DType, Descriptor};

use crate::{BufferMut, DeviceBuffer, Result, Storage, Tensor};

/// New memory for a result. On the host it starts as zeros.
pub enum Block {
    Host(Storage),
    Device(DeviceBuffer),
}

impl Block {
    pub fn buffer(&mut self) -> BufferMut<'_> {
        match self {
            Block::Host(storage) => BufferMut::Host(storage),
            Block::Device(buffer) => BufferMut::Device(buffer.clone()),
        }
    }

    /// All of it, as a tensor of `u8`.
    pub fn into_bytes(mut self) -> Result<Tensor<'static>> {
        let shape = vec![self.buffer().len()];
        self.into_tensor(Descriptor { dtype: DType::U8, shape })
    }

    pub fn into_tensor(self, descriptor: Descriptor) -> Result<Tensor<'static>> {
        match self {
            Block::Host(storage) => Tensor::from_shared(Arc::new(storage), descriptor),
            Block::Device(buffer) => Tensor::on_gpu(buffer, descriptor),
        }
    }
}
