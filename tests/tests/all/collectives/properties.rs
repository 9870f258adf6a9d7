//! Random collectives against a one-process reference. Every worker draws the whole case from the same seed.

use fastrand::Rng;
use half::{bf16, f16};
use reknit_tests::Threads;
use reknit_worker::{DType, Descriptor, Group, Job, Loop, Members, Nested, Op, Tensor, TensorMut, Transport};

use super::value;

pub(super) const REDUCIBLE: [DType; 15] = {
    use DType::*;
    [F16, BF16, F32, F64, I8, I16, I32, I64, U8, U16, U32, U64, Bool, Complex64, Complex128]
};
const MOVABLE: [DType; 3] = [DType::F8E4M3, DType::F8E5M2, DType::Opaque { code: 7, size: 3 }];

/// A tensor of small whole numbers, as (real, imaginary) in row-major order. Arithmetic on them is exact in `f32`.
#[derive(Clone, Debug)]
struct Model {
    descriptor: Descriptor,
    elements: Vec<(f64, f64)>,
}

fn encode(dtype: DType, (real, imaginary): (f64, f64)) -> Vec<u8> {
    match dtype {
        DType::F16 => f16::from_f32(real as f32).to_le_bytes().into(),
        DType::BF16 => bf16::from_f32(real as f32).to_le_bytes().into(),
        DType::F32 => (real as f32).to_le_bytes().into(),
        DType::F64 => real.to_le_bytes().into(),
        DType::Complex64 => [real as f32, imaginary as f32].map(f32::to_le_bytes).concat(),
        DType::Complex128 => [real, imaginary].map(f64::to_le_bytes).concat(),
        DType::Bool => vec![u8::from(real != 0.0)],
        _ => (real as i64).to_le_bytes()[..dtype.size()].into(),
    }
}

fn owned(bytes: &[u8], descriptor: Descriptor) -> Tensor<'static> {
    let aligned: Vec<u128> = bytemuck::pod_collect_to_vec(bytes);
    Tensor::from_bytes(&bytemuck::cast_slice(&aligned)[..bytes.len()], descriptor).unwrap().into_owned().unwrap()
}

/// Strides for `shape` in a buffer with its dimensions in any order, with gaps, and some reversed.
struct Layout {
    strides: Vec<isize>,
    offset: usize,
    len: usize,
}

impl Layout {
    fn draw(random: &mut Rng, shape: &[usize]) -> Layout {
        let (mut order, plain): (Vec<_>, _) = ((0..shape.len()).rev().collect(), random.bool());
        (!plain).then(|| random.shuffle(&mut order));
        let mut layout = Layout { strides: vec![0; shape.len()], offset: 0, len: 1 };
        for dim in order {
            let (step, reversed) = if plain { (1, false) } else { (random.usize(1..=2), random.u8(..4) == 0) };
            let stride = layout.len * step;
            layout.strides[dim] = if reversed { -(stride as isize) } else { stride as isize };
            layout.offset += if reversed { stride * shape[dim].saturating_sub(1) } else { 0 };
            layout.len = stride * shape[dim].max(1);
        }
        layout
    }

    fn position(&self, shape: &[usize], mut index: usize) -> usize {
        shape.iter().zip(&self.strides).rev().fold(self.offset, |at, (&dim, &stride)| {
            let coordinate = index % dim;
            index /= dim;
            at.wrapping_add_signed(coordinate as isize * stride)
        })
    }
}

impl Model {
    fn draw(random: &mut Rng, dtype: DType, shape: &[usize]) -> Model {
        let (least, most) = match dtype {
            DType::Bool => (0, 1),
            DType::U8 | DType::U16 | DType::U32 | DType::U64 => (0, 3),
            _ => (-2, 3),
        };
        let complex = matches!(dtype, DType::Complex64 | DType::Complex128);
        let mut draw = || f64::from(random.i32(least..=most));
        let elements = (0..shape.iter().product()).map(|_| (draw(), if complex { draw() } else { 0.0 })).collect();
        Model { descriptor: Descriptor { dtype, shape: shape.into() }, elements }
    }

    fn packed(&self) -> Tensor<'static> {
        let bytes: Vec<_> = self.elements.iter().flat_map(|&element| encode(self.descriptor.dtype, element)).collect();
        owned(&bytes, self.descriptor.clone())
    }

    /// The tensor in a random layout, with rubbish in the gaps.
    fn strided(&self, random: &mut Rng) -> Tensor<'static> {
        let Descriptor { dtype, shape } = &self.descriptor;
        let layout = Layout::draw(random, shape);
        let mut bytes = vec![0x55; layout.len * dtype.size()];
        for (index, &element) in self.elements.iter().enumerate() {
            bytes[layout.position(shape, index) * dtype.size()..][..dtype.size()]
                .copy_from_slice(&encode(*dtype, element));
        }
        let whole = owned(&bytes, Descriptor { dtype: *dtype, shape: vec![layout.len] });
        whole.strided(shape, &layout.strides, layout.offset).unwrap()
    }

    fn reduce(terms: &[Model], op: Op) -> Model {
        let complex = matches!(terms[0].descriptor.dtype, DType::Complex64 | DType::Complex128);
        let combine = |(a, b): (f64, f64), (c, d): (f64, f64)| match op {
            Op::Sum | Op::Avg => (a + c, b + d),
            Op::Prod if complex => (a * c - b * d, a * d + b * c),
            Op::Prod => (a * c, 0.0),
            Op::Min => (a.min(c), 0.0),
            Op::Max => (a.max(c), 0.0),
        };
        let divisor = if op == Op::Avg { terms.len() as f64 } else { 1.0 };
        let reduced = |index: usize| terms.iter().map(|term| term.elements[index]).reduce(combine).unwrap();
        let elements =
            (0..terms[0].elements.len()).map(reduced).map(|(real, imaginary)| (real / divisor, imaginary / divisor));
        Model { descriptor: terms[0].descriptor.clone(), elements: elements.collect() }
    }

    fn join(parts: &[&Model], dim: usize) -> Model {
        let mut descriptor = parts[0].descriptor.clone();
        descriptor.shape[dim] = parts.iter().map(|part| part.descriptor.shape[dim]).sum();
        let rows: usize = descriptor.shape[..dim].iter().product();
        let row = |row: usize| {
            parts
                .iter()
                .flat_map(move |part| &part.elements[row * part.elements.len() / rows..][..part.elements.len() / rows])
        };
        Model { elements: (0..rows).flat_map(row).copied().collect(), descriptor }
    }
}

/// Has `call` write outputs in random layouts, and checks them and the gaps in them.
fn check_written(random: &mut Rng, expected: &[Model], call: impl FnOnce(&mut [TensorMut<'_>])) {
    let layouts: Vec<_> = expected.iter().map(|model| Layout::draw(random, &model.descriptor.shape)).collect();
    let mut buffers: Vec<_> = layouts.iter().map(|layout| vec![u128::MAX; layout.len]).collect();
    let views = buffers.iter_mut().zip(&layouts).zip(expected).map(|((buffer, layout), model)| {
        let Descriptor { dtype, shape } = &model.descriptor;
        let bytes = &mut bytemuck::cast_slice_mut(buffer)[..layout.len * dtype.size()];
        let whole = TensorMut::from_bytes(bytes, Descriptor { dtype: *dtype, shape: vec![layout.len] }).unwrap();
        whole.strided(shape, &layout.strides, layout.offset).unwrap()
    });
    call(&mut views.collect::<Vec<_>>());
    for ((buffer, layout), model) in buffers.iter().zip(&layouts).zip(expected) {
        let Descriptor { dtype, shape } = &model.descriptor;
        let mut wanted = vec![0xff; 16 * layout.len];
        for (index, &element) in model.elements.iter().enumerate() {
            wanted[layout.position(shape, index) * dtype.size()..][..dtype.size()]
                .copy_from_slice(&encode(*dtype, element));
        }
        assert!(bytemuck::cast_slice::<_, u8>(buffer) == wanted, "a wrong output of {}", model.descriptor);
    }
}

/// Mostly small, sometimes empty or 0-d, and now and then too large for a header.
fn shape(random: &mut Rng) -> Vec<usize> {
    let mut shape: Vec<_> = (0..random.usize(..=3)).map(|_| random.usize(..5)).collect();
    if random.u8(..5) == 0 {
        shape = vec![random.usize(1..4), random.usize(2000..12_000)];
    }
    shape
}

fn packed(models: &[Model]) -> Vec<Tensor<'static>> {
    models.iter().map(Model::packed).collect()
}

/// `random` is the same on all members. `own` is this member's alone.
fn check_reduction(group: &Group, random: &mut Rng, own: &mut Rng) {
    let (rank, size) = (group.rank().unwrap(), group.size());
    let (dtype, op) = match (REDUCIBLE[random.usize(..15)], Op::ALL[random.usize(..5)]) {
        (dtype @ DType::Bool, Op::Avg) | (dtype @ (DType::Complex64 | DType::Complex128), Op::Min | Op::Max) => {
            (dtype, Op::Sum)
        }
        other => other,
    };
    let mut terms = || {
        let shape = shape(random);
        (0..size).map(|_| Model::draw(random, dtype, &shape)).collect::<Vec<_>>()
    };
    // For each rank's chunk, every rank's term.
    let chunks: Vec<_> = (0..size).map(|_| terms()).collect();
    let (x, whole, root) = (chunks[0][rank].strided(own), Model::reduce(&chunks[0], op), random.usize(..size));

    assert_eq!(value(group.all_reduce(&x, op)), whole.packed());
    assert_eq!(value(group.reduce(&x, op, root)), (rank == root).then(|| whole.packed()));
    check_written(own, std::slice::from_ref(&whole), |out| value(group.all_reduce_into(&x, op, &mut out[0])));
    check_written(own, &[whole], |out| {
        out[0].copy_from(&x).unwrap();
        value(group.all_reduce_in_place(&mut out[0], op));
    });
    let (parts, part): (Vec<_>, _) =
        (chunks.iter().map(|chunk| chunk[rank].strided(own)).collect(), Model::reduce(&chunks[rank], op));
    assert_eq!(value(group.reduce_scatter(&parts, op)), part.packed());
    check_written(own, &[part], |out| value(group.reduce_scatter_into(&parts, op, &mut out[0])));

    let rows = random.usize(..20);
    let flat: Vec<_> = (0..size).map(|_| Model::draw(random, dtype, &[rows, 3])).collect();
    let (start, len) = (rank * (rows / size) + rank.min(rows % size), rows / size + usize::from(rank < rows % size));
    let elements = Model::reduce(&flat, op).elements[3 * start..3 * (start + len)].to_vec();
    let expected = Model { descriptor: Descriptor { dtype, shape: vec![len, 3] }, elements };
    assert_eq!(value(group.reduce_scatter_flat(&flat[rank].strided(own), op)), expected.packed());
}

fn check_moves(group: &Group, random: &mut Rng, own: &mut Rng) {
    let (rank, size) = (group.rank().unwrap(), group.size());
    let (dtype, root) = (random.choice([&REDUCIBLE[..], &MOVABLE].concat()).unwrap(), random.usize(..size));
    let mut draw = || {
        let shape = shape(random);
        Model::draw(random, dtype, &shape)
    };
    // What each rank has for each rank.
    let grid: Vec<Vec<_>> = (0..size).map(|_| (0..size).map(|_| draw()).collect()).collect();
    let column = |to: usize| grid.iter().map(|row| row[to].clone()).collect::<Vec<_>>();
    let parts: Vec<_> = grid[rank].iter().map(|model| model.strided(own)).collect();
    let (x, all) = (parts[0].clone(), column(0));

    assert_eq!(value(group.all_gather(&x)), packed(&all));
    assert_eq!(value(group.all_gather_named("x", &x)), packed(&all));
    let shapes: Vec<_> = all.iter().map(|model| model.descriptor.shape.clone()).collect();
    assert_eq!(value(group.all_gather_given(&x, &shapes)), packed(&all));
    check_written(own, &all, |outputs| value(group.all_gather_into(&x, outputs)));
    assert_eq!(value(group.gather(&x, root)), packed(&all[..size * usize::from(rank == root)]));
    assert_eq!(value(group.scatter(&parts, root)), grid[root][rank].packed());
    assert_eq!(value(group.all_to_all(&parts)), packed(&column(rank)));
    check_written(own, &column(rank), |outputs| value(group.all_to_all_into(&parts, outputs)));
    assert_eq!(value(group.broadcast((rank == root).then_some(&x), root)), all[root].packed());
    check_written(own, &all[root..=root], |out| {
        (rank == root).then(|| out[0].copy_from(&x).unwrap());
        value(group.broadcast_in_place(&mut out[0], root));
    });
    if size > 1 {
        let sending = group.start_send(x.clone(), (rank + 1) % size);
        assert_eq!(value(group.recv((rank + size - 1) % size)), all[(rank + size - 1) % size].packed());
        value(sending.wait());
    }
    assert_eq!(value(group.start(move |group| group.all_gather(&x)).wait()), packed(&all));
}

fn check_structures(group: &Group, random: &mut Rng, own: &mut Rng) {
    let (rank, size, dim) = (group.rank().unwrap(), group.size(), random.usize(..3));
    // For each key, what each rank has under it.
    let mut key = || {
        let (dtype, mut shape) = (REDUCIBLE[random.usize(..15)], [(); 3].map(|()| random.usize(..4)));
        let mut held = || {
            shape[dim] = if random.u8(..8) == 0 { random.usize(..3000) } else { random.usize(..4) };
            (random.u8(..4) > 0).then(|| Model::draw(random, dtype, &shape))
        };
        (0..size).map(|_| held()).collect::<Vec<_>>()
    };
    let keys = [key(), key(), key(), key()];
    let structure = |rank: usize, make: &mut dyn FnMut(&Model) -> Tensor<'static>| {
        let entries =
            (0..).zip(&keys).filter_map(|(key, held)| Some((key, Nested::list([make(held[rank].as_ref()?)]))));
        Nested::map(entries.collect::<Vec<(i64, _)>>())
    };
    let x = structure(rank, &mut |model| model.strided(own));
    let all: Vec<_> = (0..size).map(|rank| structure(rank, &mut Model::packed)).collect();
    assert_eq!(value(group.all_gather_nested(&x)), all);
    let joined = value(group.all_gather_concat(&x, dim as isize - 3 * isize::from(random.bool())));
    for (key, held) in (0..).zip(&keys) {
        let parts: Vec<_> = held.iter().flatten().collect();
        let expected = (!parts.is_empty()).then(|| Nested::list([Model::join(&parts, dim).packed()]));
        assert_eq!(joined.get(key), expected.as_ref());
    }
}

fn check_round(job: &Job, rank: usize, seed: u64) {
    let (mut random, mut own) = (Rng::with_seed(seed), Rng::with_seed(seed ^ (rank as u64 + 1) << 32));
    let everyone = random.bool();
    let members = job.world().members().into_iter().filter(|_| random.bool() || everyone).collect::<Vec<_>>();
    let group = job.group(&format!("seed {seed}"), Members::named(members)).unwrap();
    if group.is_member() {
        [check_reduction, check_moves, check_structures].iter().for_each(|check| check(&group, &mut random, &mut own));
    }
}

#[test]
fn every_collective_equals_the_reference_at_1_to_9_ranks_inside_and_outside_steps() {
    for size in 1..=9 {
        let transport = |rank: usize| if (rank + size).is_multiple_of(3) { Transport::Tcp } else { Transport::Auto };
        Threads::default().run_with(
            size,
            |rank, config| config.transport = transport(rank),
            |rank, job| {
                let mut steps = job.steps(Loop::plain(60 / size as u64)).unwrap();
                while let Some(step) = steps.next(&mut ()).unwrap() {
                    let seed = 1000 * size as u64 + 2 * step.index();
                    check_round(job, rank, seed);
                    step.commit().unwrap().expect("nothing aborts");
                    check_round(job, rank, seed + 1);
                }
            },
        );
    }
}
