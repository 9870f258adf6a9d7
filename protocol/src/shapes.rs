//! The shape table: what workers have declared of their named tensors.

use minicbor::{Decode, Encode};

use crate::{Descriptor, Incarnation};

/// The most tensors that one worker may have declared.
pub const MAX_DECLARATIONS: usize = 1024;

/// Names a tensor within a job.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Encode, Decode)]
pub struct ShapeKey {
    #[n(0)]
    pub group: String,
    #[n(1)]
    pub name: String,
}

/// One worker's declaration of one tensor.
#[derive(Clone, Debug, PartialEq, Eq, Encode, Decode)]
pub struct ShapeRow {
    #[n(0)]
    pub key: ShapeKey,
    #[n(1)]
    pub worker: Incarnation,
    #[n(2)]
    pub descriptor: Descriptor,
}
