//! How a map's notes and results are wrapped for a gather.

use reknit_collectives::{Key, Nested, Tensor};
use serde::Serialize;
use serde::de::DeserializeOwned;

use crate::error::{Error, Result};
use crate::group::{decode_note, encode_note};

pub(super) type Value = Nested<Tensor<'static>>;

/// A round's results, and a part of those that a joiner is sent, stop growing at this many nodes.
pub(super) const NODES: usize = Nested::MAX_NODES / 2;
pub(super) const DEPTH: usize = Nested::MAX_DEPTH - 2;

/// A note and the values that go with it, under their sender's name: a gather wants one dtype at each path.
pub(super) fn pack(sender: &str, note: &impl Serialize, values: Vec<Value>) -> Value {
    Nested::map([(sender, Nested::List([encode_note(note).into()].into_iter().chain(values).collect()))])
}

pub(super) fn unpack<T: DeserializeOwned>(packed: Value) -> Result<(T, Vec<Value>)> {
    let Nested::Map(mut entries) = packed else { return Err(garbled()) };
    match entries.pop() {
        Some((_, Nested::List(mut items))) if !items.is_empty() => {
            Ok((items.remove(0).tensor().and_then(decode_note).ok_or_else(garbled)?, items))
        }
        _ => Err(garbled()),
    }
}

pub(super) fn garbled() -> Error {
    Error::Mismatch("a member's part in the map cannot be read".into())
}

/// How many nodes a structure has, and how many levels.
pub(super) fn measure(value: &Value) -> (usize, usize) {
    let inside: Vec<&Value> = match value {
        Nested::List(items) | Nested::Tuple(items) => items.iter().collect(),
        Nested::Map(entries) => entries.iter().map(|(_, value): &(Key, _)| value).collect(),
        Nested::Encoded(encoded) => return (1 + encoded.parts.len(), 1),
        _ => return (1, 0),
    };
    inside.into_iter().map(measure).fold((1, 1), |(nodes, depth), (more, deep)| (nodes + more, depth.max(deep + 1)))
}
