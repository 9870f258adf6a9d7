//! Tensors with no plain buffer.

use reknit_tests::Threads;
use reknit_worker::{
    Codec, DType, Descriptor, Encoded, Nested, Op, Reduced, SparseCoo, SparseCsr, Tensor, TensorError,
};

use super::{assert_says, mismatch, tensor, value};

fn coo(indices: [&[i64]; 2], values: &[f32]) -> SparseCoo {
    SparseCoo::new(&[2, 3], Tensor::from_vec(indices.concat(), &[2, values.len()]).unwrap(), values.into()).unwrap()
}

fn csr(starts: &[i64], columns: &[i64], values: &[f32]) -> SparseCsr {
    SparseCsr::new(&[2, 3], starts.into(), columns.into(), values.into()).unwrap()
}

#[test]
fn sparse_tensors_are_gathered_and_summed() {
    let coos =
        [coo([&[1, 0, 1], &[2, 1, 2]], &[1.0, 2.0, 3.0]), coo([&[], &[]], &[]), coo([&[0, 1], &[0, 2]], &[5.0, 6.0])];
    let csrs =
        [csr(&[0, 1, 2], &[1, 2], &[2.0, 4.0]), csr(&[0, 0, 0], &[], &[]), csr(&[0, 1, 2], &[0, 2], &[5.0, 6.0])];
    let dense = Tensor::from_vec(vec![5.0_f32, 2.0, 0.0, 0.0, 0.0, 10.0], &[2, 3]).unwrap();
    Threads::default().run(3, |rank, job| {
        let world = job.world();
        let gathered = value(world.all_gather_nested(&Nested::list([coos[rank].encode(), csrs[rank].encode()])));
        for (from, got) in gathered.into_iter().enumerate() {
            let Nested::List(items) = got else { panic!("a list was sent") };
            let [Nested::Encoded(first), Nested::Encoded(second)] = &items[..] else { panic!("two were sent") };
            assert_eq!(SparseCoo::decode(first.clone()).unwrap(), coos[from]);
            assert_eq!(SparseCsr::decode(second.clone()).unwrap(), csrs[from]);
        }
        let sum = coo([&[0, 0, 1], &[0, 1, 2]], &[5.0, 2.0, 10.0]);
        assert_eq!(value(world.all_reduce_encoded(&coos[rank], Op::Sum)), Reduced::Same(sum));
        let sum = csr(&[0, 2, 3], &[0, 1, 2], &[5.0, 2.0, 10.0]);
        assert_eq!(value(world.all_reduce_encoded(&csrs[rank], Op::Sum)), Reduced::Same(sum));
        assert_says(&mismatch(world.all_reduce_encoded(&coos[rank], Op::Max)), &["can only be summed"]);

        // One of each form, and a plain tensor.
        match rank {
            0 => assert_eq!(value(world.all_reduce_encoded(&coos[0], Op::Sum)), Reduced::Dense(dense.clone())),
            1 => assert_eq!(value(world.all_reduce(&tensor(&[2, 3], |_| 0.0_f32), Op::Sum)), dense),
            _ => assert_eq!(value(world.all_reduce_encoded(&csrs[2], Op::Sum)), Reduced::Dense(dense.clone())),
        }

        // Rows of an embedding table that could never be dense.
        let rows = |indices: Vec<i64>, values: Vec<i32>| {
            let count = indices.len();
            SparseCoo::new(
                &[1 << 50, 2],
                Tensor::from_vec(indices, &[1, count]).unwrap(),
                Tensor::from_vec(values, &[count, 2]).unwrap(),
            )
        };
        let sum =
            world.all_reduce_encoded(&rows(vec![(rank as i64 % 2) << 49], vec![1, rank as i32]).unwrap(), Op::Sum);
        assert_eq!(value(sum), Reduced::Same(rows(vec![0, 1 << 49], vec![2, 2, 1, 1]).unwrap()));
    });
}

#[test]
fn unsound_sparse_tensors_are_refused() {
    let one = Tensor::from(vec![1.0_f32]);
    let problem = |index: i64| SparseCoo::new(&[2], Tensor::from_vec(vec![index], &[1, 1]).unwrap(), one.clone());
    assert!([-1, 2].iter().all(|&index| problem(index).unwrap_err().to_string().contains("out of range")));
    for starts in [vec![], vec![0, 1], vec![0, 2, 1], vec![1, 1, 1], vec![0_i64, 1, 1 << 60]] {
        let error = SparseCsr::new(&[2, 3], starts.into(), vec![0_i64].into(), one.clone()).unwrap_err();
        assert_says(&error.to_string(), &["row starts"]);
    }
}

/// A vector of six whose blocks are each stored backwards, and padded to a whole number of them.
#[derive(Clone, Debug, PartialEq)]
struct Blocked {
    block: usize,
    stored: Vec<f32>,
    convertible: bool,
}

impl Blocked {
    fn new(block: usize, values: [f32; 6], convertible: bool) -> Blocked {
        let mut stored = values.to_vec();
        stored.resize(6_usize.next_multiple_of(block), 0.0);
        stored.chunks_mut(block).for_each(<[f32]>::reverse);
        Blocked { block, stored, convertible }
    }
}

impl Codec for Blocked {
    fn encode(&self) -> Encoded<Tensor<'_>> {
        let descriptor = Descriptor { dtype: DType::F32, shape: vec![6] };
        Encoded { layout: format!("blocks of {}", self.block), descriptor, parts: vec![self.stored[..].into()] }
    }

    fn decode(encoded: Encoded<Tensor<'static>>) -> Result<Blocked, TensorError> {
        let block = encoded.layout.trim_start_matches("blocks of ").parse().unwrap();
        Ok(Blocked { block, stored: encoded.parts[0].to_vec()?, convertible: false })
    }

    fn to_dense(&self) -> Option<Tensor<'static>> {
        let values = self.stored.chunks(self.block).flat_map(|block| block.iter().rev().copied());
        self.convertible.then(|| values.take(6).collect::<Vec<_>>().into())
    }
}

#[test]
fn equal_tags_reduce_as_they_are_and_unequal_ones_convert_or_fail_everywhere() {
    let (values, twice) = ([1.0, 2.0, 3.0, 4.0, 5.0, 6.0], [2.0, 4.0, 6.0, 8.0, 10.0, 12.0]);
    Threads::default().run(2, |rank, job| {
        let sum =
            |block, convertible| job.world().all_reduce_encoded(&Blocked::new(block, values, convertible), Op::Sum);
        assert_eq!(value(sum(4, false)), Reduced::Same(Blocked::new(4, twice, false)));
        // These two have buffers of the same size, so only the tag tells them apart.
        assert_eq!(value(sum([4, 8][rank], true)), Reduced::Dense(twice.to_vec().into()));
        assert_says(
            &mismatch(sum([4, 8][rank], rank == 0)),
            &["r1 called", "\"blocks of 8\" f32[8], which cannot be converted"],
        );
    });
}
