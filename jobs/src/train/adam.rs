//! The training state: weights, Adam's moments, and the position in the learning-rate schedule.

use std::collections::BTreeMap;

use reknit_worker::{Error, Result, State, Tensor};

const PEAK_RATE: f64 = 0.006;
const BETAS: [f32; 2] = [0.9, 0.99];
const EPSILON: f32 = 1e-6;
/// A moment below this is taken for zero, before it decays into a subnormal number.
const NEGLIGIBLE: f32 = 1e-30;

pub(super) struct Adam {
    pub weights: Vec<f32>,
    mean: Vec<f32>,
    square: Vec<f32>,
    updates: [i64; 1],
    total_updates: u64,
}

impl Adam {
    pub fn new(weights: Vec<f32>, total_updates: u64) -> Adam {
        let zeros = vec![0.0; weights.len()];
        Adam { weights, mean: zeros.clone(), square: zeros, updates: [0], total_updates }
    }

    /// A linear warm-up over the first twentieth of the run, then a linear decay to a tenth.
    fn rate(&self) -> f64 {
        let progress = self.updates[0] as f64 / self.total_updates as f64;
        PEAK_RATE * (20.0 * progress).min(1.0 - 0.9 * progress)
    }

    pub fn update(&mut self, gradient: &[f32]) {
        self.updates[0] += 1;
        let [first, second] = BETAS.map(|beta| 1.0 - f64::from(beta).powf(self.updates[0] as f64));
        let (rate, correction) = ((self.rate() / first) as f32, (1.0 / second) as f32);
        let blend = |old: f32, new: f32, beta: f32| {
            let blended = beta * old + (1.0 - beta) * new;
            if blended.abs() < NEGLIGIBLE { 0.0 } else { blended }
        };
        let moments = self.mean.iter_mut().zip(&mut self.square);
        for ((weight, (mean, square)), &slope) in self.weights.iter_mut().zip(moments).zip(gradient) {
            (*mean, *square) = (blend(*mean, slope, BETAS[0]), blend(*square, slope * slope, BETAS[1]));
            *weight -= rate * *mean / ((*square * correction).sqrt() + EPSILON);
        }
    }
}

impl State for Adam {
    fn save(&self) -> BTreeMap<String, Tensor<'_>> {
        let vectors = [("weights", &self.weights), ("mean", &self.mean), ("square", &self.square)];
        let vectors = vectors.map(|(name, values)| (name.into(), Tensor::from(&values[..])));
        vectors.into_iter().chain([("updates".into(), Tensor::from(&self.updates[..]))]).collect()
    }

    fn load(&mut self, tensors: BTreeMap<String, Tensor<'static>>) -> Result<()> {
        let get = |name: &str| tensors.get(name).ok_or_else(|| Error::Invalid(format!("the state has no {name}")));
        (self.weights, self.mean, self.square) =
            (get("weights")?.to_vec()?, get("mean")?.to_vec()?, get("square")?.to_vec()?);
        self.updates = [get("updates")?.as_slice::<i64>()?.iter().sum()];
        Ok(())
    }

    fn fingerprint(&self) -> String {
        format!("a byte-level model of {} weights", self.weights.len())
    }
}
