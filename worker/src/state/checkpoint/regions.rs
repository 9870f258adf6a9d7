//! Putting a tensor together from the shards that the ranks of a replica have saved.

use reknit_collectives::Descriptor;
use serde::Deserialize;

/// Where a shard lies in its tensor.
#[derive(Clone, Debug, Deserialize)]
pub struct Region {
    /// That of the whole tensor.
    pub shape: Vec<usize>,
    pub offsets: Vec<usize>,
}

impl Region {
    /// Copies `bytes`, which are a tensor like `shard`, into their place in `whole`. `None` if they do not fit there.
    pub fn fill(&self, whole: &mut [u8], shard: &Descriptor, bytes: &[u8]) -> Option<()> {
        if bytes.is_empty() {
            return Some(());
        }
        let dims = || self.shape.iter().zip(&self.offsets).zip(&shard.shape);
        let fits = dims().all(|((&size, &offset), &own)| offset.checked_add(own).is_some_and(|end| end <= size));
        if !fits || [self.offsets.len(), shard.shape.len()] != [self.shape.len(); 2] {
            return None;
        }
        let (item, row) = (shard.dtype.size(), shard.shape.last().copied().unwrap_or(1));
        for (number, own) in bytes.chunks(row * item).enumerate() {
            let (mut rest, mut start, mut stride) = (number * row, 0, item);
            for ((size, offset), own) in dims().rev() {
                (start, rest, stride) = (start + (offset + rest % own) * stride, rest / own, stride * size);
            }
            whole.get_mut(start..start + own.len())?.copy_from_slice(own);
        }
        Some(())
    }
}

#[cfg(test)]
mod tests {
    use reknit_collectives::DType;

    use super::*;

    #[test]
    fn a_shard_lands_in_its_rows_and_columns_and_never_outside() {
        let (mut whole, shard) = ([0; 12], Descriptor { dtype: DType::U8, shape: vec![2, 2] });
        let at = |offsets: [usize; 2]| Region { shape: vec![3, 4], offsets: offsets.into() };
        assert_eq!(at([1, 2]).fill(&mut whole, &shard, &[1, 2, 3, 4]), Some(()));
        assert_eq!(whole, [0, 0, 0, 0, 0, 0, 1, 2, 0, 0, 3, 4]);
        assert_eq!(at([0, 3]).fill(&mut whole, &shard, &[1, 2, 3, 4]), None);
    }
}
