//! Laying the members' structures over each other: to compare their dtypes, or to join their tensors.

use std::collections::HashMap;

use reknit_protocol::Descriptor;

use super::{Key, Nested, Outline, is_on_gpu};

/// One tensor of one member: its place among that member's tensors, and what it is.
#[derive(Clone, Copy)]
pub(crate) struct Leaf<'o> {
    pub rank: usize,
    pub index: usize,
    pub descriptor: &'o Descriptor,
    pub mark: u8,
}

/// A place at which the members' structures do not fit together.
pub(crate) struct Clash {
    /// From the innermost key outwards.
    path: Vec<Key>,
    held: Vec<(usize, String)>,
}

impl Clash {
    fn of(leaves: &[Leaf<'_>], describe: impl Fn(&Descriptor) -> String) -> Clash {
        Clash { path: Vec::new(), held: leaves.iter().map(|leaf| (leaf.rank, describe(leaf.descriptor))).collect() }
    }

    /// What `rank` has there.
    pub fn held_by(&self, rank: usize) -> String {
        let held = self.held.iter().find(|(holder, _)| *holder == rank).map_or("nothing", |(_, held)| held);
        let path: String = self.path.iter().rev().map(|key| format!("[{key}]")).collect();
        if path.is_empty() { held.into() } else { format!("{held} at {path}") }
    }
}

type Branch<'t, 'o> = (usize, &'t Nested<Leaf<'o>>);

fn trees<'o>(outlines: impl Iterator<Item = &'o Outline>) -> Vec<Nested<Leaf<'o>>> {
    let tree = |(rank, outline): (usize, &'o Outline)| {
        let mut indices = 0..;
        outline.build(|descriptor, mark| Leaf { rank, index: indices.next().unwrap_or_default(), descriptor, mark })
    };
    outlines.enumerate().map(tree).collect()
}

/// The union of the branches, with what `visit` makes of the tensors at each place. Keys come in the order in which
/// they first appear. Places that hold different kinds of thing are a clash if `strict`, and are passed over if not.
fn overlay<'o, T>(
    branches: &[Branch<'_, 'o>],
    strict: bool,
    visit: &mut impl FnMut(&[Leaf<'o>]) -> Result<T, Clash>,
) -> Result<Nested<T>, Clash> {
    let leaves: Option<Vec<_>> = branches.iter().map(|(_, branch)| branch.tensor().copied()).collect();
    if let Some(leaves) = leaves {
        return visit(&leaves).map(Nested::Tensor);
    }
    let mut places: Vec<(Key, Vec<Branch<'_, 'o>>)> = Vec::new();
    let mut numbers = HashMap::new();
    for &(rank, branch) in branches {
        match (branches[0].1, branch) {
            (Nested::Map(_), Nested::Map(entries)) => {
                for (key, value) in entries {
                    let number = *numbers.entry(key).or_insert_with(|| {
                        places.push((key.clone(), Vec::new()));
                        places.len() - 1
                    });
                    places[number].1.push((rank, value));
                }
            }
            (Nested::List(_) | Nested::Tuple(_), Nested::List(items) | Nested::Tuple(items)) => {
                places.extend((places.len()..items.len()).map(|index| (Key::Number(index as i64), Vec::new())));
                places.iter_mut().zip(items).for_each(|((_, place), item)| place.push((rank, item)));
            }
            _ if !strict => return Ok(Nested::List(Vec::new())),
            _ => {
                let unjoinable = |branch: &Nested<_>| {
                    if matches!(branch, Nested::Encoded(_)) { ", which cannot be joined" } else { "" }
                };
                let held = branches.iter().map(|(rank, branch)| (*rank, branch.kind() + unjoinable(branch))).collect();
                return Err(Clash { path: Vec::new(), held });
            }
        }
    }
    let entries = places.into_iter().map(|(key, place)| match overlay(&place, strict, visit) {
        Ok(value) => Ok((key, value)),
        Err(Clash { mut path, held }) => {
            path.push(key);
            Err(Clash { path, held })
        }
    });
    Ok(match branches[0].1 {
        Nested::Map(_) => Nested::Map(entries.collect::<Result<_, _>>()?),
        Nested::Tuple(_) => Nested::Tuple(entries.map(|entry| Ok(entry?.1)).collect::<Result<_, _>>()?),
        _ => Nested::List(entries.map(|entry| Ok(entry?.1)).collect::<Result<_, _>>()?),
    })
}

fn same_dtype(leaves: &[Leaf<'_>]) -> Result<(), Clash> {
    let kind = |leaf: &Leaf<'_>| (leaf.descriptor.dtype, is_on_gpu(leaf.mark));
    if leaves.iter().all(|leaf| kind(leaf) == kind(&leaves[0])) {
        return Ok(());
    }
    let held =
        |leaf: &Leaf<'_>| format!("{}{}", leaf.descriptor.dtype, if is_on_gpu(leaf.mark) { " on a GPU" } else { "" });
    Err(Clash { path: Vec::new(), held: leaves.iter().map(|leaf| (leaf.rank, held(leaf))).collect() })
}

/// Checks that the tensors which members hold at the same place have one dtype, and are all on a GPU or all not.
pub(crate) fn check_dtypes<'o>(outlines: impl Iterator<Item = &'o Outline> + Clone) -> Result<(), Clash> {
    let mut dtypes = outlines.clone().flat_map(|outline| {
        outline.descriptors().map(|descriptor| descriptor.dtype).zip(outline.marks().map(is_on_gpu))
    });
    let first = dtypes.next();
    if dtypes.all(|dtype| Some(dtype) == first) {
        return Ok(());
    }
    overlay(&trees(outlines).iter().enumerate().collect::<Vec<_>>(), false, &mut same_dtype).map(drop)
}

/// The structure that joins the members' tensors along `dim`. `place` is given each joined tensor's descriptor, the
/// number of rows that its leading dimensions make, and its parts in rank order.
pub(crate) fn concatenate<'o, T>(
    outlines: impl Iterator<Item = &'o Outline>,
    dim: isize,
    mut place: impl FnMut(Descriptor, usize, &[Leaf<'o>]) -> T,
) -> Result<Nested<T>, Clash> {
    let describe = |descriptor: &Descriptor| match descriptor.shape.len().max(1) as isize {
        dims if (-dims..dims).contains(&dim) => descriptor.to_string(),
        _ => format!("{descriptor}, which has no dimension {dim}"),
    };
    overlay(&trees(outlines).iter().enumerate().collect::<Vec<_>>(), true, &mut |leaves| {
        same_dtype(leaves)?;
        let (joined, axis) = joined(leaves, dim).ok_or_else(|| Clash::of(leaves, describe))?;
        let rows = joined.shape[..axis].iter().product();
        Ok(place(joined, rows, leaves))
    })
}

/// The descriptor of the joined tensor, and `dim` counted from the front. A 0-d tensor counts as one element, and one
/// of shape `[0]` fits any other, as in PyTorch.
fn joined(leaves: &[Leaf<'_>], dim: isize) -> Option<(Descriptor, usize)> {
    let dtype = leaves[0].descriptor.dtype;
    let shapes =
        leaves.iter().map(|leaf| if leaf.descriptor.shape.is_empty() { &[1] } else { &leaf.descriptor.shape[..] });
    let mut shapes = shapes.filter(|&shape| shape != [0]);
    let Some(mut joined) = shapes.next().map(<[usize]>::to_vec) else {
        return Some((Descriptor { dtype, shape: vec![0] }, 0));
    };
    let axis = if dim < 0 { joined.len().checked_add_signed(dim)? } else { dim as usize };
    joined.get(axis)?;
    for shape in shapes {
        let fits = shape.len() == joined.len() && (0..shape.len()).all(|at| at == axis || shape[at] == joined[at]);
        joined[axis] = joined[axis].checked_add(*fits.then(|| &shape[axis])?)?;
    }
    let joined = Descriptor { dtype, shape: joined };
    joined.checked_bytes().is_ok().then_some((joined, axis))
}
