//! The shape table: what workers have declared of their named tensors.

use serde::{Deserialize, Serialize};

use crate::{Descriptor, Incarnation};

/// The most tensors that one worker may have declared.
pub const MAX_DECLARATIONS: usize = 1024;

/// Names a tensor within a job.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct ShapeKey {
    pub group: String,
    pub name: String,
}

/// One worker's declaration of one tensor.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct ShapeRow {
    pub key: ShapeKey,
    pub worker: Incarnation,
    pub descriptor: Descriptor,
}
