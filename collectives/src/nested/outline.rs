//! A structure without its bytes, as it travels in a header.
//!
//! It is a flat list, parents before their children, so that reading a peer's takes no recursion and no more memory
//! than the bytes that really arrived. Nothing is built from it before [`Outline::check`].

use std::fmt;

use reknit_protocol::Descriptor;
use serde::{Deserialize, Serialize};

use super::{Key, Nested};
use crate::tensor::{ON_GPU, describe_placed};
use crate::{Encoded, Tensor};

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
enum Node {
    Tensor(Descriptor),
    Encoded(Box<(String, Descriptor, Vec<Descriptor>)>),
    List(usize),
    Tuple(usize),
    Map(Vec<Key>),
}

/// The nodes, and each tensor's [mark](Tensor::mark).
#[derive(Clone, Debug, Serialize, Deserialize)]
pub(crate) struct Outline(Vec<Node>, Vec<u8>);

impl PartialEq for Outline {
    fn eq(&self, other: &Outline) -> bool {
        self.0 == other.0 && self.marks().map(is_on_gpu).eq(other.marks().map(is_on_gpu))
    }
}

pub(crate) fn is_on_gpu(mark: u8) -> bool {
    mark & ON_GPU != 0
}

fn too_deep() -> String {
    format!("a structure is nested deeper than the limit of {} levels", Nested::MAX_DEPTH)
}

impl Outline {
    /// The outline of `x`, and its tensors in order.
    pub fn of<'x, 'a>(x: &'x Nested<Tensor<'a>>) -> Result<(Outline, Vec<&'x Tensor<'a>>), String> {
        let (mut outline, mut tensors) = (Outline(Vec::new(), Vec::new()), Vec::new());
        outline.push(x, 0, &mut tensors)?;
        outline.1 = tensors.iter().map(|tensor| tensor.travelling_mark()).collect();
        outline.check().map(|_| (outline, tensors))
    }

    fn push<'x, 'a>(
        &mut self,
        x: &'x Nested<Tensor<'a>>,
        depth: usize,
        tensors: &mut Vec<&'x Tensor<'a>>,
    ) -> Result<(), String> {
        if depth > Nested::MAX_DEPTH {
            return Err(too_deep());
        }
        self.0.push(match x {
            Nested::Tensor(tensor) => Node::Tensor(tensor.descriptor().clone()),
            Nested::Encoded(encoded) => {
                let parts = encoded.parts.iter().map(|part| part.descriptor().clone()).collect();
                Node::Encoded(Box::new((encoded.layout.clone(), encoded.descriptor.clone(), parts)))
            }
            Nested::List(items) => Node::List(items.len()),
            Nested::Tuple(items) => Node::Tuple(items.len()),
            Nested::Map(entries) => Node::Map(entries.iter().map(|(key, _)| key.clone()).collect()),
        });
        match x {
            Nested::Tensor(tensor) => tensors.push(tensor),
            Nested::Encoded(encoded) => tensors.extend(&encoded.parts),
            Nested::List(items) | Nested::Tuple(items) => {
                items.iter().try_for_each(|item| self.push(item, depth + 1, tensors))?;
            }
            Nested::Map(entries) => entries.iter().try_for_each(|(_, value)| self.push(value, depth + 1, tensors))?,
        }
        Ok(())
    }

    pub fn tensor(descriptor: Descriptor, on_gpu: bool) -> Outline {
        Outline(vec![Node::Tensor(descriptor)], vec![if on_gpu { ON_GPU } else { 0 }])
    }

    /// One for each tensor, whatever a peer has sent.
    pub fn marks(&self) -> impl Iterator<Item = u8> {
        self.descriptors().zip(self.1.iter().copied().chain(std::iter::repeat(0))).map(|(_, mark)| mark)
    }

    pub fn uses_gpu(&self) -> bool {
        self.marks().any(is_on_gpu)
    }

    /// The descriptor, if this is one plain tensor.
    pub fn as_tensor(&self) -> Option<&Descriptor> {
        if let [Node::Tensor(descriptor)] = &self.0[..] { Some(descriptor) } else { None }
    }

    /// The tensors' descriptors, in order.
    pub fn descriptors(&self) -> impl Iterator<Item = &Descriptor> {
        self.0.iter().flat_map(|node| match node {
            Node::Tensor(descriptor) => std::slice::from_ref(descriptor),
            Node::Encoded(encoded) => &encoded.2,
            Node::List(_) | Node::Tuple(_) | Node::Map(_) => &[],
        })
    }

    /// The bytes of all tensors together, or the limit that the outline breaks.
    pub fn check(&self) -> Result<usize, String> {
        if self.0.len() > Nested::MAX_NODES {
            return Err(format!("a structure has {} parts; the limit is {}", self.0.len(), Nested::MAX_NODES));
        }
        // How many children each open level still lacks.
        let mut open = vec![1_usize];
        for node in &self.0 {
            *open.last_mut().ok_or("a structure has parts left over")? -= 1;
            if open.len() > Nested::MAX_DEPTH + 1 {
                return Err(too_deep());
            }
            match node {
                Node::Tensor(_) => {}
                Node::Encoded(encoded) => encoded.1.checked_dims()?,
                Node::List(len) | Node::Tuple(len) => open.push(*len),
                Node::Map(keys) => open.push(keys.len()),
            }
            while open.pop_if(|lacking| *lacking == 0).is_some() {}
        }
        if !open.is_empty() {
            return Err("a structure claims more parts than it has".into());
        }
        let add = |sum: usize, descriptor: &Descriptor| match sum + descriptor.checked_bytes()? {
            sum @ ..=Descriptor::MAX_BYTES => Ok(sum),
            _ => Err("a structure is over the limit of 1 TiB".to_owned()),
        };
        self.descriptors().try_fold(0, add)
    }

    /// The structure, with what `leaf` makes of each tensor and its mark. The outline must have been checked.
    pub fn build<'o, T>(&'o self, mut leaf: impl FnMut(&'o Descriptor, u8) -> T) -> Nested<T> {
        fn next<'o, T>(
            nodes: &mut std::slice::Iter<'o, Node>,
            leaf: &mut impl FnMut(&'o Descriptor) -> T,
        ) -> Nested<T> {
            match nodes.next().expect("the outline has been checked") {
                Node::Tensor(descriptor) => Nested::Tensor(leaf(descriptor)),
                Node::Encoded(encoded) => Nested::Encoded(Encoded {
                    layout: encoded.0.clone(),
                    descriptor: encoded.1.clone(),
                    parts: encoded.2.iter().map(leaf).collect(),
                }),
                Node::List(len) => Nested::List((0..*len).map(|_| next(nodes, leaf)).collect()),
                Node::Tuple(len) => Nested::Tuple((0..*len).map(|_| next(nodes, leaf)).collect()),
                Node::Map(keys) => Nested::Map(keys.iter().map(|key| (key.clone(), next(nodes, leaf))).collect()),
            }
        }
        let mut marks = self.1.iter().copied();
        next(&mut self.0.iter(), &mut |descriptor| leaf(descriptor, marks.next().unwrap_or(0)))
    }
}

impl fmt::Display for Outline {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match &self.0[..] {
            [Node::Tensor(descriptor)] => f.write_str(&describe_placed(descriptor, self.uses_gpu())),
            [Node::Encoded(encoded)] => write!(f, "{} in the layout {:?}", encoded.1, encoded.0),
            _ => write!(f, "a structure of {} tensors", self.descriptors().count()),
        }
    }
}

/// Reads a peer's description of a structure as a gather does, for fuzzing. Returns how many bytes it announces.
pub fn read_outline(bytes: &[u8]) -> Option<usize> {
    let outline: Outline = postcard::from_bytes(bytes).ok()?;
    let announced = outline.check().ok()?;
    outline.build(|descriptor, _| descriptor.to_string());
    Some(announced)
}
