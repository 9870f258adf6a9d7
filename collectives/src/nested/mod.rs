//! Maps and lists of tensors, which travel as one.

mod join;
mod outline;

use std::fmt;

pub(crate) use join::{Clash, check_dtypes, concatenate};
pub use outline::read_outline;
pub(crate) use outline::{Outline, is_on_gpu};
use serde::{Deserialize, Serialize};

use crate::{Encoded, Error, Result, Tensor};

/// A tensor, or a structure of them. `T` is a [`Tensor`] wherever you meet it.
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub enum Nested<T> {
    Tensor(T),
    /// A tensor that has no plain buffer; see [`Codec`](crate::Codec).
    Encoded(Encoded<T>),
    List(Vec<Nested<T>>),
    /// A list that Python gets back as a tuple.
    Tuple(Vec<Nested<T>>),
    /// Entries keep their order.
    Map(Vec<(Key, Nested<T>)>),
}

/// The key of an entry in a [`Nested::Map`].
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
#[non_exhaustive]
pub enum Key {
    Number(i64),
    Text(String),
}

impl From<i64> for Key {
    fn from(number: i64) -> Key {
        Key::Number(number)
    }
}

impl From<&str> for Key {
    fn from(text: &str) -> Key {
        Key::Text(text.into())
    }
}

impl From<String> for Key {
    fn from(text: String) -> Key {
        Key::Text(text)
    }
}

impl fmt::Display for Key {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Key::Number(number) => number.fmt(f),
            Key::Text(text) => write!(f, "{text:?}"),
        }
    }
}

impl Nested<()> {
    /// The most levels of maps and lists in a structure.
    pub const MAX_DEPTH: usize = 32;
    /// The most maps, lists and tensors in one member's structure.
    pub const MAX_NODES: usize = 1 << 20;
}

impl<T> Nested<T> {
    pub fn list(items: impl IntoIterator<Item = impl Into<Nested<T>>>) -> Nested<T> {
        Nested::List(items.into_iter().map(Into::into).collect())
    }

    pub fn map(entries: impl IntoIterator<Item = (impl Into<Key>, impl Into<Nested<T>>)>) -> Nested<T> {
        Nested::Map(entries.into_iter().map(|(key, value)| (key.into(), value.into())).collect())
    }

    /// A map's entry, or a list's item by its position.
    pub fn get(&self, key: impl Into<Key>) -> Option<&Nested<T>> {
        match (self, key.into()) {
            (Nested::Map(entries), key) => entries.iter().find(|(other, _)| *other == key).map(|(_, value)| value),
            (Nested::List(items) | Nested::Tuple(items), Key::Number(index)) => items.get(usize::try_from(index).ok()?),
            _ => None,
        }
    }

    /// The tensor, if this is a plain one.
    pub fn tensor(&self) -> Option<&T> {
        if let Nested::Tensor(tensor) = self { Some(tensor) } else { None }
    }

    /// Fails unless this is a plain tensor.
    pub fn into_tensor(self) -> Result<T> {
        match self {
            Nested::Tensor(tensor) => Ok(tensor),
            other => Err(Error::Mismatch(format!("a member sent {} where a plain tensor was expected", other.kind()))),
        }
    }

    /// The same structure, with a reference to each tensor.
    #[doc(hidden)]
    pub fn each_ref(&self) -> Nested<&T> {
        match self {
            Nested::Tensor(tensor) => Nested::Tensor(tensor),
            Nested::Encoded(Encoded { layout, descriptor, parts }) => Nested::Encoded(Encoded {
                layout: layout.clone(),
                descriptor: descriptor.clone(),
                parts: parts.iter().collect(),
            }),
            Nested::List(items) => Nested::List(items.iter().map(Nested::each_ref).collect()),
            Nested::Tuple(items) => Nested::Tuple(items.iter().map(Nested::each_ref).collect()),
            Nested::Map(entries) => {
                Nested::Map(entries.iter().map(|(key, value)| (key.clone(), value.each_ref())).collect())
            }
        }
    }

    /// The same structure, with each tensor converted in order.
    #[doc(hidden)]
    pub fn try_map<U, E>(self, convert: &mut impl FnMut(T) -> Result<U, E>) -> Result<Nested<U>, E> {
        let mut each =
            |items: Vec<Nested<T>>| items.into_iter().map(|item| item.try_map(convert)).collect::<Result<_, E>>();
        Ok(match self {
            Nested::Tensor(tensor) => Nested::Tensor(convert(tensor)?),
            Nested::Encoded(Encoded { layout, descriptor, parts }) => {
                let parts = parts.into_iter().map(convert).collect::<Result<_, E>>()?;
                Nested::Encoded(Encoded { layout, descriptor, parts })
            }
            Nested::List(items) => Nested::List(each(items)?),
            Nested::Tuple(items) => Nested::Tuple(each(items)?),
            Nested::Map(entries) => {
                let entries = entries.into_iter().map(|(key, value)| Ok((key, value.try_map(convert)?)));
                Nested::Map(entries.collect::<Result<_, E>>()?)
            }
        })
    }

    /// What this is, for messages.
    pub(crate) fn kind(&self) -> String {
        match self {
            Nested::Tensor(_) => "a tensor".into(),
            Nested::Encoded(encoded) => format!("a value in the layout {:?}", encoded.layout),
            Nested::List(_) | Nested::Tuple(_) => "a list".into(),
            Nested::Map(_) => "a map".into(),
        }
    }
}

impl<'a> From<Tensor<'a>> for Nested<Tensor<'a>> {
    fn from(tensor: Tensor<'a>) -> Self {
        Nested::Tensor(tensor)
    }
}

impl<'a> From<&Tensor<'a>> for Nested<Tensor<'a>> {
    fn from(tensor: &Tensor<'a>) -> Self {
        Nested::Tensor(tensor.clone())
    }
}

impl<'a> From<Encoded<Tensor<'a>>> for Nested<Tensor<'a>> {
    fn from(encoded: Encoded<Tensor<'a>>) -> Self {
        Nested::Encoded(encoded)
    }
}
