//! Sparse tensors, in PyTorch's COO and CSR forms.

use reknit_protocol::{DType, Descriptor};

use super::{Codec, Encoded};
use crate::fold::fold;
use crate::{Error, Op, Reduction, Result, Tensor};

const COO: &str = "sparse_coo";
const CSR: &str = "sparse_csr";

/// A sparse tensor as a list of coordinates. They may come in any order, and equal ones add up.
#[derive(Clone, Debug, PartialEq)]
pub struct SparseCoo(Encoded<Tensor<'static>>);

/// A sparse matrix with compressed rows.
#[derive(Clone, Debug, PartialEq)]
pub struct SparseCsr(Encoded<Tensor<'static>>);

impl SparseCoo {
    /// `indices` is `i64` of shape (sparse dimensions, entries). `values` has one row for each entry, with the rest of
    /// `shape`.
    pub fn new(shape: &[usize], indices: Tensor<'_>, values: Tensor<'_>) -> Result<SparseCoo> {
        Self::decode(encode(COO, shape, [indices, values])?)
    }

    pub fn indices(&self) -> &Tensor<'static> {
        &self.0.parts[0]
    }
}

impl SparseCsr {
    /// Row `r` has the entries from `row_starts[r]` up to `row_starts[r + 1]`. Both kinds of index are `i64`.
    pub fn new(shape: &[usize], row_starts: Tensor<'_>, columns: Tensor<'_>, values: Tensor<'_>) -> Result<SparseCsr> {
        Self::decode(encode(CSR, shape, [row_starts, columns, values])?)
    }

    pub fn row_starts(&self) -> &Tensor<'static> {
        &self.0.parts[0]
    }

    pub fn columns(&self) -> &Tensor<'static> {
        &self.0.parts[1]
    }
}

macro_rules! sparse_codec {
    ($($type:ident: $layout:ident),+) => {
        $(impl $type {
            pub fn shape(&self) -> &[usize] {
                &self.0.descriptor.shape
            }

            pub fn values(&self) -> &Tensor<'static> {
                &self.0.parts[self.0.parts.len() - 1]
            }
        }

        impl Codec for $type {
            fn encode(&self) -> Encoded<Tensor<'_>> {
                self.0.clone()
            }

            fn decode(encoded: Encoded<Tensor<'static>>) -> Result<Self> {
                if encoded.layout != $layout {
                    return Err(Error::Invalid(format!("the layout is {:?}, not {:?}", encoded.layout, $layout)));
                }
                Entries::of(&encoded).map_err(Error::Invalid)?;
                Ok($type(encoded))
            }

            fn to_dense(&self) -> Option<Tensor<'static>> {
                sparse_to_dense(&self.0)
            }
        })+
    };
}
sparse_codec!(SparseCoo: COO, SparseCsr: CSR);

fn encode<const N: usize>(layout: &str, shape: &[usize], parts: [Tensor<'_>; N]) -> Result<Encoded<Tensor<'static>>> {
    let descriptor = Descriptor { dtype: parts[N - 1].dtype(), shape: shape.into() };
    let parts = parts.iter().map(|part| part.contiguous()?.into_owned()).collect::<Result<_>>()?;
    Ok(Encoded { layout: layout.into(), descriptor, parts })
}

pub(crate) fn is_sparse(layout: &str) -> bool {
    layout == COO || layout == CSR
}

/// A sparse tensor's entries, in either form.
struct Entries<'a> {
    /// The sparse dimensions.
    dims: Vec<usize>,
    /// Each entry's position in row-major order of those.
    keys: Vec<u64>,
    values: Tensor<'a>,
}

impl<'a> Entries<'a> {
    fn of(encoded: &Encoded<Tensor<'a>>) -> Result<Entries<'a>, String> {
        let Encoded { layout, descriptor, parts } = encoded;
        let broken = |what: &str| format!("a {layout} tensor of {descriptor} has {what}");
        let read = |part: &Tensor<'_>| part.to_vec::<i64>().map_err(|_| broken("indices that are not i64"));
        // One run of coordinates for each sparse dimension.
        let (coordinates, sparse, count, values) = match (&layout[..], &parts[..]) {
            (COO, [indices, values]) if indices.shape().len() == 2 => {
                (read(indices)?, indices.shape()[0], indices.shape()[1], values)
            }
            (CSR, [starts, columns, values]) if descriptor.shape.len() >= 2 && columns.shape().len() == 1 => {
                let (starts, columns) = (read(starts)?, read(columns)?);
                let ends = [starts.first(), starts.last()] == [Some(&0), Some(&(columns.len() as i64))];
                if starts.len() - usize::from(ends) != descriptor.shape[0] || !ends || !starts.is_sorted() {
                    return Err(broken("row starts that do not fit its rows and entries"));
                }
                let rows = (0..).zip(starts.windows(2)).flat_map(|(row, pair)| (pair[0]..pair[1]).map(move |_| row));
                (rows.chain(columns.iter().copied()).collect(), 2, columns.len(), values)
            }
            _ => return Err(broken("the wrong parts")),
        };
        let (dims, dense) = descriptor.shape.split_at_checked(sparse).ok_or_else(|| broken("too many indices"))?;
        if values.dtype() != descriptor.dtype || values.shape().split_first() != Some((&count, dense)) {
            return Err(broken(&format!("{count} entries and values of {}", values.descriptor())));
        }
        dims.iter()
            .try_fold(1_u64, |size, &dim| size.checked_mul(dim as u64))
            .ok_or_else(|| broken("too many places"))?;
        if count > coordinates.len() + values.byte_len() {
            return Err(broken("entries with neither indices nor values"));
        }
        let mut keys = vec![0_u64; count];
        for (run, &dim) in coordinates.chunks(count.max(1)).zip(dims) {
            for (key, &index) in keys.iter_mut().zip(run) {
                let index = u64::try_from(index).ok().filter(|&index| index < dim as u64);
                *key = *key * dim as u64 + index.ok_or_else(|| broken("an index out of range"))?;
            }
        }
        Ok(Entries {
            dims: dims.into(),
            keys,
            values: values.to_host().and_then(|values| values.contiguous()).map_err(|error| error.to_string())?,
        })
    }
}

/// Every term's rows of values, by key. Equal keys keep the order of the terms.
fn sorted_rows<'e>(terms: &'e [Entries<'_>]) -> Vec<(u64, &'e [u8])> {
    let rows = terms.iter().flat_map(|term| {
        let (bytes, width) = (term.values.packed(), term.values.byte_len() / term.keys.len().max(1));
        term.keys.iter().enumerate().map(move |(at, &key)| (key, &bytes[at * width..][..width]))
    });
    let mut rows: Vec<_> = rows.collect();
    rows.sort_by_key(|&(key, _)| key);
    rows
}

fn add_up(out: &mut [u8], rows: &[(u64, &[u8])], dtype: DType) {
    let terms: Vec<_> = rows.iter().map(|&(_, row)| row).collect();
    fold(out, false, &terms, Reduction { dtype, op: Op::Sum, order: None });
}

/// `None` if `encoded` is not a sound sparse tensor of numbers, or is too large.
pub(crate) fn sparse_to_dense(encoded: &Encoded<Tensor<'_>>) -> Option<Tensor<'static>> {
    let (entries, dtype) = ([Entries::of(encoded).ok()?], encoded.descriptor.dtype);
    Op::Sum.check(dtype).ok()?;
    let fill = |out: &mut [u8]| {
        for rows in sorted_rows(&entries).chunk_by(|a, b| a.0 == b.0) {
            let (key, width) = (rows[0].0 as usize, rows[0].1.len());
            add_up(&mut out[key * width..][..width], rows, dtype);
        }
        Ok(())
    };
    Tensor::filled(encoded.descriptor.clone(), fill).ok()
}

/// The sum of sparse tensors of one layout and descriptor, sorted and with no coordinate twice. An error names the
/// term that is at fault.
pub(crate) fn sum_sparse(terms: &[Encoded<Tensor<'_>>]) -> Result<Result<Encoded<Tensor<'static>>, (usize, String)>> {
    let entries = terms.iter().enumerate().map(|(at, term)| Entries::of(term).map_err(|problem| (at, problem)));
    let entries: Vec<_> = match entries.collect() {
        Ok(entries) => entries,
        Err(fault) => return Ok(Err(fault)),
    };
    let (Encoded { layout, descriptor, .. }, dims) = (&terms[0], &entries[0].dims);
    if let Some(at) = entries.iter().position(|term| term.dims != *dims) {
        return Ok(Err((at, format!("it has {} sparse dimensions, not {}", entries[at].dims.len(), dims.len()))));
    }
    let rows = sorted_rows(&entries);
    let sums: Vec<_> = rows.chunk_by(|a, b| a.0 == b.0).collect();
    let shape = [&[sums.len()], &descriptor.shape[dims.len()..]].concat();
    let values = Tensor::filled(Descriptor { dtype: descriptor.dtype, shape }, |out| {
        let width = (out.len() / sums.len().max(1)).max(1);
        out.chunks_mut(width).zip(&sums).for_each(|(out, rows)| add_up(out, rows, descriptor.dtype));
        Ok(())
    })?;

    let coordinates = |axis: usize| {
        let below = dims[axis + 1..].iter().fold(1_u64, |size, &dim| size.saturating_mul(dim as u64));
        sums.iter().map(move |rows| (rows[0].0 / below % dims[axis] as u64) as i64)
    };
    let parts = if layout == COO {
        let indices = (0..dims.len()).flat_map(coordinates).collect();
        vec![Tensor::from_vec(indices, &[dims.len(), sums.len()])?, values]
    } else {
        let rows: Vec<_> = coordinates(0).collect();
        let starts = (0..=dims[0] as i64).map(|row| rows.partition_point(|&before| before < row) as i64);
        vec![starts.collect::<Vec<_>>().into(), coordinates(1).collect::<Vec<_>>().into(), values]
    };
    Ok(Ok(Encoded { layout: layout.clone(), descriptor: descriptor.clone(), parts }))
}
