//! Exact training.

use std::collections::BTreeMap;

use fastrand::Rng;
use reknit_collectives::{Operation, Order};
use reknit_worker::{Error, Job, Loop, Nested, Op, Result, State, Tensor, TensorMut};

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
pub fn train(job: &Job) -> Result<()> {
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
        let (next, run) = (model.0.copied()?, step.own_batches());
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
