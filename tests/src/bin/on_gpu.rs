//! A worker with a GPU: `on_gpu PROGRAM`, for a program that `main` names. It checks its own results.

use std::collections::BTreeMap;
use std::process::ExitCode;
use std::time::Duration;

use fastrand::Rng;
use reknit_collectives::{Gathering, Operation, Order, Route};
use reknit_worker::{
    DType, Descriptor, Error, Gpu, Group, Job, Loop, Members, Nested, Op, Outcome, Result, State, Step, Tensor,
    TensorMut,
};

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

fn compare(job: &Job) -> Result<()> {
    use DType::*;
    let dtypes = [F16, BF16, F32, F64, I8, I16, I32, I64, U8, U16, U32, U64, Bool, Complex64, Complex128];
    let mut steps = job.steps(Loop::plain(dtypes.len() as u64))?;
    while let Some(step) = steps.next(&mut ())? {
        let index = step.index();
        compare_all(job, dtypes[index as usize], 2 * index)?;
        assert!(step.commit()?.is_some());
        compare_all(job, dtypes[index as usize], 2 * index + 1)?;
    }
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

/// Members start the calls of many groups, and a ring of sends, each in another order.
fn crossed(job: &Job) -> Result<()> {
    let (world, gpu) = (job.world(), job.gpu().expect("this worker has a GPU"));
    let (rank, size) = (world.rank().unwrap_or(0), world.size());
    let mut groups = (0..20).map(|number| job.group(&format!("{number}"), Members::All)).collect::<Result<Vec<_>>>()?;
    for _ in 0..4 {
        Rng::new().shuffle(&mut groups);
        let sending = world.start_send(gpu.upload(&vec![rank as i32].into())?, (rank + 1) % size);
        let start = |group: &Group| {
            let x = gpu.upload(&vec![group.name().parse::<i32>().unwrap_or(0)].into())?;
            Ok(group.start(move |group| group.all_reduce(&x, Op::Sum)))
        };
        let handles = groups.iter().map(start).collect::<Result<Vec<_>>>()?;
        let before = (rank + size - 1) % size;
        assert_eq!(world.recv(before)?.map(|got| got.value), Some(vec![before as i32].into()));
        for (group, handle) in groups.iter().zip(handles) {
            let expected = group.name().parse::<i32>().unwrap_or(0) * size as i32;
            assert_eq!(handle.wait()?.map(|sum| sum.value), Some(vec![expected].into()));
        }
        sending.wait()?;
    }
    Ok(())
}

/// Ragged gathers outside any step, in the subgroup of all but w0.
fn gather(job: &Job) -> Result<()> {
    let part = |worker: &str, round: i64| Tensor::from(vec![round; 1 + usize::from(worker.as_bytes()[1] - b'0')]);
    let team = job.group("team", Members::named(["w1", "w2", "w3", "w4"]))?;
    for round in 0..8 {
        let own = job.gpu().expect("this worker has a GPU").upload(&part(job.worker(), round))?;
        let Some(all) = team.all_gather(&own)? else { break };
        assert!(all.members().iter().zip(all.iter()).all(|(member, got)| *got == part(member, round)));
        println!("round {round} of {}", all.members().join(","));
    }
    Ok(())
}

/// Weights on the GPU, and a count of steps on the host.
struct Model(Tensor<'static>, i64);

impl State for Model {
    fn save(&self) -> BTreeMap<String, Tensor<'_>> {
        [("weights".into(), self.0.clone()), ("steps".into(), vec![self.1].into())].into()
    }

    fn load(&mut self, tensors: BTreeMap<String, Tensor<'static>>) -> Result<()> {
        assert!(tensors["weights"].is_on_gpu());
        *self = Model(tensors["weights"].clone(), tensors["steps"].to_vec()?[0]);
        Ok(())
    }
}

/// Exact training: each step's gradient is an ordered sum on the GPU, followed by a native all-reduce.
fn train(job: &Job) -> Result<()> {
    let (world, gpu) = (job.world(), job.gpu().expect("this worker has a GPU"));
    let mut model = Model(gpu.upload(&vec![1.0_f32; 301].into())?, 0);
    let mut steps = job.steps(Loop::over(70).global_batch(7).micro_batch(1).epochs(1))?;
    while let Some(mut step) = steps.next(&mut model)? {
        let (weights, (mut blocks, mut sums)) = (model.0.to_vec::<f32>()?, (Vec::new(), Vec::<Vec<f32>>::new()));
        while let Some(batch) = step.next_batch() {
            let mut random = Rng::with_seed(batch.seed);
            let mut sum: Vec<_> = weights.iter().map(|weight| weight * random.f32().powi(9)).collect();
            for _ in 0..Order::push(&mut blocks, batch.index..batch.index + 1) {
                sum = sums.pop().into_iter().flatten().zip(sum).map(|(left, right)| left + right).collect();
            }
            sums.push(sum);
        }
        let terms =
            sums.into_iter().map(|sum| gpu.upload(&sum.into()).map(Nested::from)).collect::<Result<Vec<_>, _>>()?;
        let (next, run) = (model.0.copied()?, step.share().of(step.index()));
        let summed = world.perform(&Operation::SumInOrder(run), &terms, Some(&mut [TensorMut::on_gpu(&next)?]));
        // Reading a result blocks on the stream, as a program's own `.item()` would, whether or not a member is lost.
        let counted = summed.and_then(|_| world.all_reduce(&gpu.upload(&vec![1_i32].into())?, Op::Sum));
        let count = counted.and_then(|count| Ok(count.ok_or(Error::StepAborted)?.to_vec::<i32>()?[0]));
        match (count, step.commit()?) {
            (Ok(count), Some(_)) => {
                assert_eq!(count as usize, world.size());
                model = Model(next, model.1 + 1);
            }
            (Ok(_) | Err(Error::StepAborted), _) => {}
            (Err(error), _) => return Err(error),
        }
    }
    let digest = xxhash_rust::xxh3::xxh3_64(bytemuck::cast_slice(&model.0.to_vec::<f32>()?));
    println!("{} steps gave {digest:x}", model.1);
    Ok(())
}

/// A sum in a group that this worker is a member of. Inside a step it has only been launched.
fn launch_sum(group: &Group, x: &Tensor<'_>) -> Result<Outcome<Tensor<'static>>> {
    group.all_reduce(x, Op::Sum)?.ok_or(Error::StepAborted)
}

fn full_of(job: &Job, value: i32) -> Result<Tensor<'static>> {
    Ok(job.gpu().expect("this worker has a GPU").upload(&vec![value; 1000].into())?)
}

fn check_sum(sum: &Outcome<Tensor<'static>>, value: i32) -> Result<()> {
    let expected = value * sum.members().len() as i32;
    assert!(sum.to_vec::<i32>()?.iter().all(|&got| got == expected), "a sum that counts is wrong");
    Ok(())
}

/// Commits a step, and gives what its body has made if that counts.
fn committed<T>(made: Result<T>, step: Step) -> Result<Option<T>> {
    match (made, step.commit()?) {
        (Ok(made), commit) => Ok(commit.map(|_| made)),
        (Err(Error::StepAborted), _) => Ok(None),
        (Err(error), _) => Err(error),
    }
}

/// Six steps with two all-reduces each. The second is launched without a wait for the first.
fn sums(job: &Job) -> Result<()> {
    let (world, mut steps) = (job.world(), job.steps(Loop::plain(6))?);
    while let Some(step) = steps.next(&mut ())? {
        let index = step.index() as i32;
        let inputs = [full_of(job, index + 1)?, full_of(job, -index)?];
        let launched = inputs.iter().map(|x| launch_sum(world, x)).collect::<Result<Vec<_>>>();
        println!("launched step {index}");
        if let Some(sums) = committed(launched, step)? {
            check_sum(&sums[0], index + 1).and(check_sum(&sums[1], -index))?;
            println!("step {index} of {}", sums[0].members().join(","));
        }
    }
    Ok(())
}

/// Sums in each of the groups that this worker is a member of, outside any step.
fn sum_in_each(job: &Job, groups: &[&Group]) -> Result<()> {
    let mut own = groups.iter().filter(|group| group.is_member());
    own.try_for_each(|group| check_sum(&launch_sum(group, &full_of(job, 3)?)?, 3))
}

/// Three groups that have the same members.
fn twins(job: &Job) -> Result<()> {
    let (all, named) = (job.group("all", Members::All)?, job.group("named", Members::named(["w2", "w1", "w0"]))?);
    sum_in_each(job, &[job.world(), &all, &named])
}

/// Whether the test has made the file that tells programs to end.
fn may_end() -> bool {
    std::fs::exists(std::env::var_os("ON_GPU_END").expect("the test names a file")).unwrap_or(false)
}

/// Uses a group with w3 and one without, leaves the GPU idle until w3 is lost, and then uses all but the first again.
fn idle(job: &Job) -> Result<()> {
    let (world, with) = (job.world(), job.group("with", Members::named(["w0", "w1", "w3"]))?);
    let without = job.group("without", Members::named(["w1", "w2"]))?;
    sum_in_each(job, &[world, &with, &without])?;
    world.barrier()?;
    let mut steps = job.steps(Loop::plain(1 << 40))?;
    while let Some(step) = steps.next(&mut ())? {
        let index = step.index();
        match committed(Ok(world.size()), step)? {
            Some(3) => break,
            Some(_) if index == 0 => println!("every group has been used"),
            _ => std::thread::sleep(Duration::from_millis(5)),
        }
    }
    drop(steps);
    sum_in_each(job, &[world, &without])?;
    println!("{} has recovered", job.worker());
    reknit_tests::eventually("the file that ends the program", || may_end().then_some(()));
    Ok(())
}

/// Gathers of bytes whose counts are odd: ragged, ragged and joined, and equal.
fn odd_gathers(job: &Job) -> Result<()> {
    let (world, gpu) = (job.world(), job.gpu().expect("this worker has a GPU"));
    let (rank, size) = (world.rank().unwrap_or(0), world.size());
    for growth in [1002, 0] {
        let part = |rank: usize| vec![rank as u8; 4099 + growth * rank];
        let own = gpu.upload(&part(rank).into())?;
        let all = world.all_gather(&own)?.ok_or(Error::StepAborted)?;
        assert!((0..size).all(|rank| all[rank] == part(rank).into()));
        let joined = world.all_gather_concat(&own.into(), 0)?.ok_or(Error::StepAborted)?;
        assert_eq!(joined.tensor(), Some(&(0..size).flat_map(part).collect::<Vec<_>>().into()));
    }
    Ok(())
}

/// Tensors of bytes on the GPU, by name. Their lengths are odd.
struct OddState(BTreeMap<String, Tensor<'static>>);

impl State for OddState {
    fn save(&self) -> BTreeMap<String, Tensor<'_>> {
        self.0.clone()
    }

    fn load(&mut self, tensors: BTreeMap<String, Tensor<'static>>) -> Result<()> {
        self.0 = tensors;
        Ok(())
    }
}

impl OddState {
    /// What the state is after a number of steps.
    fn after(gpu: &Gpu, steps: u64) -> Result<OddState> {
        let tensor = |len: u64| Ok((len.to_string(), gpu.upload(&OddState::bytes(len, steps).into())?));
        [1001, 3, 77_777, 13, 222_223].into_iter().map(tensor).collect::<Result<_>>().map(OddState)
    }

    fn bytes(len: u64, steps: u64) -> Vec<u8> {
        (0..len).map(|at| ((at + len + steps) % 251) as u8).collect()
    }

    fn check(&self, steps: u64) -> Result<()> {
        for tensor in self.0.values() {
            assert!(tensor.is_on_gpu() && tensor.to_vec::<u8>()? == OddState::bytes(tensor.byte_len() as u64, steps));
        }
        Ok(())
    }
}

/// Takes steps with an [`OddState`] until the test lets it end.
fn odd_state(job: &Job) -> Result<()> {
    let (world, gpu) = (job.world(), job.gpu().expect("this worker has a GPU"));
    let (mut state, mut steps, mut size) = (OddState::after(gpu, 0)?, job.steps(Loop::plain(1 << 40))?, 0);
    println!("{} has its own state", job.worker());
    while let Some(step) = steps.next(&mut state)? {
        let index = step.index();
        state.check(index)?;
        let launched = launch_sum(world, &full_of(job, 7)?)
            .and_then(|sum| Ok((sum, launch_sum(world, &vec![i32::from(may_end())].into())?)));
        let Some((sum, ending)) = committed(launched, step)? else { continue };
        check_sum(&sum, 7)?;
        state = OddState::after(gpu, index + 1)?;
        if std::mem::replace(&mut size, sum.members().len()) != size {
            println!("stepped among {size}");
        }
        if ending.to_vec::<i32>()? != [0] {
            println!("{} steps left the right state", index + 1);
            break;
        }
    }
    Ok(())
}

/// Tensors on the GPU into which a joiner receives, so that all else that it allocates is staging.
struct LargeState(BTreeMap<String, Tensor<'static>>);

impl State for LargeState {
    fn save(&self) -> BTreeMap<String, Tensor<'_>> {
        self.0.clone()
    }

    fn homes(&self) -> Result<BTreeMap<String, Tensor<'static>>> {
        Ok(self.0.clone())
    }

    fn load(&mut self, tensors: BTreeMap<String, Tensor<'static>>) -> Result<()> {
        self.0 = tensors;
        Ok(())
    }
}

/// Takes steps with a state of 384 MiB, most of it in one tensor, until there are two members. Both must then have w0's.
fn large_state(job: &Job) -> Result<()> {
    let gpu = job.gpu().expect("this worker has a GPU");
    let lengths = [("large", 300 << 20), ("small", 84 << 20)];
    // The pattern's length is odd, so a piece in the wrong place shows.
    let bytes = |worker: &str, len: usize| {
        let mut bytes = format!("{worker}'s own bytes.").into_bytes().repeat(len / 15 + 1);
        bytes.truncate(len);
        bytes
    };
    let own = lengths.map(|(name, len)| Ok((name.into(), gpu.upload(&bytes(job.worker(), len).into())?)));
    let (mut state, mut steps) =
        (LargeState(own.into_iter().collect::<Result<_>>()?), job.steps(Loop::plain(1 << 40))?);
    while let Some(step) = steps.next(&mut state)? {
        let index = step.index();
        match committed(Ok(job.world().size()), step)? {
            Some(2) => break,
            Some(_) if index == 0 => println!("stepped among 1"),
            _ => std::thread::sleep(Duration::from_millis(5)),
        }
    }
    drop(steps);
    for (name, len) in lengths {
        assert!(state.0[name].to_vec::<u8>()? == bytes("w0", len), "the {name} tensor is wrong");
    }
    Ok(())
}

fn main() -> ExitCode {
    let program = match std::env::args().nth(1).as_deref() {
        Some("compare") => compare,
        Some("crossed") => crossed,
        Some("gather") => gather,
        Some("sums") => sums,
        Some("twins") => twins,
        Some("idle") => idle,
        Some("odd-gathers") => odd_gathers,
        Some("odd-state") => odd_state,
        Some("large-state") => large_state,
        _ => train,
    };
    reknit_worker::run(|job| Ok(program(job).map(|()| println!("{} is done", job.worker()))?))
}
