//! Tensors that have no plain buffer.

mod sparse;

use reknit_protocol::Descriptor;
pub use sparse::{SparseCoo, SparseCsr};
pub(crate) use sparse::{is_sparse, sparse_to_dense, sum_sparse};

use crate::{Result, Tensor};

/// A tensor as a tag and some plain parts, which is how it travels. `T` is a [`Tensor`] wherever you meet it.
#[derive(Clone, Debug, PartialEq)]
pub struct Encoded<T> {
    /// Equal tags mean equal arrangements of the elements, such as `"onednn:aBcd16b"`.
    pub layout: String,
    /// The dtype and shape of the tensor that this stands for.
    pub descriptor: Descriptor,
    pub parts: Vec<T>,
}

/// A type that can travel as an [`Encoded`] tensor.
///
/// Any such value can be gathered, scattered, broadcast and sent. In a reduction, members with equal tags have their
/// parts reduced element by element, without conversion; so those parts must hold only elements, and padding. Members
/// with unequal tags convert with [`to_dense`](Codec::to_dense), and if one of them cannot, all get an error.
pub trait Codec: Sized {
    fn encode(&self) -> Encoded<Tensor<'_>>;

    /// Fails if the tag is not this type's, or the parts do not fit it.
    fn decode(encoded: Encoded<Tensor<'static>>) -> Result<Self>;

    /// The plain tensor that this stands for, if there is a way to make it.
    fn to_dense(&self) -> Option<Tensor<'static>> {
        None
    }
}

/// What a reduction of [`Codec`] values gives.
#[derive(Clone, Debug, PartialEq)]
pub enum Reduced<C> {
    /// All members had the same layout, and the result has it too.
    Same(C),
    /// Their layouts differed.
    Dense(Tensor<'static>),
}
