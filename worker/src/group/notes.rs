//! Plain data that Reknit's own code sends through a group.

use reknit_collectives::Tensor;
use serde::Serialize;
use serde::de::DeserializeOwned;

use super::collectives::Group;
use crate::error::{Error, Result};

pub(crate) fn encode_note(note: &impl Serialize) -> Tensor<'static> {
    Tensor::from(postcard::to_stdvec(note).expect("plain data always serialises into a vector"))
}

pub(crate) fn decode_note<T: DeserializeOwned>(note: &Tensor<'_>) -> Option<T> {
    postcard::from_bytes(note.as_bytes()?).ok()
}

/// Every member's name and note; `None` on a non-member.
pub(crate) fn gather_notes<T: Serialize + DeserializeOwned>(
    group: &Group,
    note: &T,
) -> Result<Option<Vec<(String, T)>>> {
    let Some(notes) = group.all_gather(&encode_note(note))? else { return Ok(None) };
    let decode = |(name, note): (&str, &Tensor<'_>)| {
        let garbled = || Error::Mismatch(format!("{name}'s part in a call of group {:?} cannot be read", group.name()));
        Ok((name.into(), decode_note(note).ok_or_else(garbled)?))
    };
    notes.members().into_iter().zip(notes.iter()).map(decode).collect::<Result<_>>().map(Some)
}
