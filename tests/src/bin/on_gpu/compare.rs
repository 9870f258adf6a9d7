//! Every collective on the GPU, beside the same one on the host.

use fastrand::Rng;
use reknit_collectives::{Gathering, Operation, Route};
use reknit_worker::{DType, Descriptor, Error, Gpu, Job, Loop, Nested, Op, Result, Tensor, TensorMut};

fn upload(gpu: &Gpu, x: &Nested<Tensor<'static>>) -> Nested<Tensor<'static>> {
    // Opaque tensors stay on the host, so that structures are mixed.
    let stays = |x: &Tensor<'_>| matches!(x.dtype(), DType::Opaque { .. });
    x.clone().try_map(&mut |x| if stays(&x) { Ok(x) } else { gpu.upload(&x) }).expect("the upload works")
}

/// Any bits for integers, and for floats a wide range with some NaNs.
fn draw(random: &mut Rng, dtype: DType, shape: &[usize]) -> Tensor<'static> {
    let descriptor = Descriptor { dtype, shape: shape.into() };
    let mut words = vec![0_u128; descriptor.elements()];
    let bytes = &mut bytemuck::cast_slice_mut(&mut words)[..descriptor.elements() * dtype.size()];
    for part in
        bytes.chunks_mut(dtype.size() / if matches!(dtype, DType::Complex64 | DType::Complex128) { 2 } else { 1 })
    {
        let value = if random.u8(..40) == 0 { f32::NAN } else { (random.f32() - 0.5) * 10_f32.powi(random.i32(-2..3)) };
        match dtype {
            DType::F16 => part.copy_from_slice(&half::f16::from_f32(value).to_le_bytes()),
            DType::BF16 => part.copy_from_slice(&half::bf16::from_f32(value).to_le_bytes()),
            DType::F32 | DType::Complex64 => part.copy_from_slice(&value.to_le_bytes()),
            DType::F64 | DType::Complex128 => part.copy_from_slice(&f64::from(value).to_le_bytes()),
            DType::Bool => part[0] = random.bool().into(),
            _ => random.fill(part),
        }
    }
    Tensor::from_bytes(bytes, descriptor).and_then(Tensor::into_owned).expect("the bytes fit")
}

/// Runs an operation on the host and on the GPU, with and without outputs, and requires the same bytes.
fn compare_one(job: &Job, operation: &Operation, inputs: &[Nested<Tensor<'static>>]) -> Result<()> {
    let (world, gpu) = (job.world(), job.gpu().expect("this worker has a GPU"));
    let expected = world.perform(operation, inputs, None)?.ok_or(Error::StepAborted)?.value;
    let inputs: Vec<_> = inputs.iter().map(|x| upload(gpu, x)).collect();
    let got = world.perform(operation, &inputs, None)?.ok_or(Error::StepAborted)?.value;
    assert_eq!(got, expected, "{operation:?}");
    if inputs.iter().all(|x| x.tensor().is_some())
        && !matches!(operation, Operation::AllGather(Gathering { concat: Some(_), .. }))
    {
        assert!(got.iter().filter_map(Nested::tensor).all(Tensor::is_on_gpu));
        let blank = |x: &Tensor<'_>| gpu.upload(&draw(&mut Rng::new(), x.dtype(), x.shape()));
        let written = expected.iter().filter_map(Nested::tensor).map(blank).collect::<Result<Vec<_>, _>>()?;
        let mut outputs = written.iter().map(TensorMut::on_gpu).collect::<Result<Vec<_>, _>>()?;
        world.perform(operation, &inputs, (!outputs.is_empty()).then_some(&mut outputs[..]))?;
        assert!(written.iter().eq(expected.iter().filter_map(Nested::tensor)), "{operation:?} into outputs");
    }
    Ok(())
}

fn compare_all(job: &Job, dtype: DType, seed: u64) -> Result<()> {
    let (rank, size) = (job.world().rank().unwrap_or(0), job.world().size());
    let (mut shared, mut own) = (Rng::with_seed(seed), Rng::with_seed(seed << 8 | rank as u64));
    let complex = matches!(dtype, DType::Complex64 | DType::Complex128);
    let usable = |op: &Op| !(complex && matches!(op, Op::Min | Op::Max) || (dtype, *op) == (DType::Bool, Op::Avg));
    for op in Op::ALL.into_iter().filter(usable) {
        let x = [draw(&mut own, dtype, &[shared.usize(..400)]).into()];
        compare_one(job, &Operation::AllReduce(op), &x)?;
        compare_one(job, &Operation::Reduce(op, shared.usize(..size)), &x)?;
        let even = shared.bool();
        let chunks: Vec<_> =
            (0..size).map(|_| draw(&mut own, dtype, &[if even { 5 } else { shared.usize(..4) }, 3]).into()).collect();
        compare_one(job, &Operation::ReduceScatter(op), &chunks)?;
    }
    let mut ragged = |rows: usize| draw(&mut own.fork(), dtype, &[rows, own.usize(..4)]);
    let (parts, root): (Vec<_>, _) = ((0..size).map(|_| ragged(3).into()).collect(), shared.usize(..size));
    let joined = |dim| Operation::AllGather(Gathering { concat: Some(dim), ..Gathering::default() });
    for operation in [Operation::AllGather(Gathering::default()), joined(1), Operation::Route(Route::Gather(root))] {
        compare_one(job, &operation, &parts[..1])?;
    }
    compare_one(job, &Operation::Route(Route::Scatter(root)), &parts)?;
    compare_one(job, &Operation::Route(Route::AllToAll), &parts)?;
    compare_one(job, &Operation::Broadcast(root), &parts[..usize::from(rank == root)])?;
    let word = draw(&mut Rng::new(), DType::Opaque { code: 1, size: 8 }, &[2, rank]);
    let structure =
        [Nested::map([("host", Nested::from(word)), ("device", Nested::list((0..=rank).map(|_| ragged(2))))])];
    for operation in [Operation::AllGather(Gathering::default()), joined(-1), Operation::Broadcast(root)] {
        compare_one(job, &operation, &structure)?;
    }
    compare_one(job, &Operation::AllGather(Gathering::default()), &[draw(&mut own, dtype, &[7]).into()])
}

/// An ordered sum in which each member has two leaves that lie apart, and names the later one first.
fn compare_scattered_runs(job: &Job) -> Result<()> {
    let (world, gpu) = (job.world(), job.gpu().expect("this worker has a GPU"));
    let (rank, size) = (world.rank().unwrap_or(0) as u64, world.size() as u64);
    let (operation, mut own) =
        (Operation::SumRunsInOrder(vec![size + rank..size + rank + 1, rank..rank + 1]), Rng::with_seed(rank));
    let terms = [(); 2].map(|()| Tensor::from((0..999).map(|_| own.f32().powi(9)).collect::<Vec<_>>()).into());
    let (mut expected, got) = (vec![0_f32; 999], gpu.upload(&vec![0_f32; 999].into())?);
    world.perform(&operation, &terms, Some(&mut [(&mut expected[..]).into()]))?;
    world.perform(&operation, &terms.map(|term| upload(gpu, &term)), Some(&mut [TensorMut::on_gpu(&got)?]))?;
    assert_eq!(got.to_vec::<f32>()?, expected);
    Ok(())
}

pub fn compare(job: &Job) -> Result<()> {
    use DType::*;
    let dtypes = [F16, BF16, F32, F64, I8, I16, I32, I64, U8, U16, U32, U64, Bool, Complex64, Complex128];
    let mut steps = job.steps(Loop::plain(dtypes.len() as u64))?;
    while let Some(step) = steps.next(&mut ())? {
        let index = step.index();
        compare_all(job, dtypes[index as usize], 2 * index)?;
        assert!(step.commit()?.is_some());
        compare_all(job, dtypes[index as usize], 2 * index + 1)?;
    }
    compare_scattered_runs(job)?;
    let (world, x) = (job.world(), Tensor::from(vec![1.0_f32]));
    let on_gpu = job.gpu().expect("this worker has a GPU").upload(&x)?;
    if world.size() > 1 {
        let text =
            world.all_reduce(if world.rank() == Some(0) { &x } else { &on_gpu }, Op::Sum).unwrap_err().to_string();
        assert!(text.contains("w0 called all_reduce(f32[1], sum)") && text.contains("f32[1] on a GPU"), "{text}");
        let longer =
            job.gpu().expect("this worker has a GPU").upload(&vec![0_u8; 1 + world.rank().unwrap_or(0)].into())?;
        assert!(matches!(world.all_reduce(&longer, Op::Sum), Err(Error::Mismatch(_))));
    }
    Ok(())
}
