//! The training state: weights, Adam's moments, and the position in the learning-rate schedule.

use std::collections::BTreeMap;
use std::ops::Range;

use reknit_worker::{Error, Result, Sharded, Shards, State, Tensor};

const PEAK_RATE: f64 = 0.006;
const BETAS: [f32; 2] = [0.9, 0.99];
const EPSILON: f32 = 1e-6;
/// A moment below this is taken for zero, before it decays into a subnormal number.
const NEGLIGIBLE: f32 = 1e-30;

const MOMENTS: [&str; 2] = ["mean", "square"];

enum Moments {
    Whole([Vec<f32>; 2]),
    Sharded(Sharded<2>),
}

pub(super) struct Adam {
    pub weights: Vec<f32>,
    moments: Moments,
    updates: [i64; 1],
    total_updates: u64,
}

impl Adam {
    /// With `copies`, the moments are sharded.
    pub fn new(weights: Vec<f32>, total_updates: u64, copies: Option<u32>) -> Result<Adam> {
        let moments = match copies {
            Some(copies) => Moments::Sharded(Sharded::new(MOMENTS, weights.len(), copies)?),
            None => Moments::Whole(MOMENTS.map(|_| vec![0.0; weights.len()])),
        };
        Ok(Adam { weights, moments, updates: [0], total_updates })
    }

    /// A linear warm-up over the first twentieth of the run, then a linear decay to a tenth.
    fn rate(&self) -> f64 {
        let progress = self.updates[0] as f64 / self.total_updates as f64;
        PEAK_RATE * (20.0 * progress).min(1.0 - 0.9 * progress)
    }

    pub fn update(&mut self, gradient: &[f32]) -> Result<()> {
        self.updates[0] += 1;
        let [first, second] = BETAS.map(|beta| 1.0 - f64::from(beta).powf(self.updates[0] as f64));
        let (rate, correction) = ((self.rate() / first) as f32, (1.0 / second) as f32);
        let blend = |old: f32, new: f32, beta: f32| {
            let blended = beta * old + (1.0 - beta) * new;
            if blended.abs() < NEGLIGIBLE { 0.0 } else { blended }
        };
        let update = |run: Range<usize>, weights: &mut [f32], [mean, square]: [&mut [f32]; 2]| {
            let moments = mean.iter_mut().zip(square);
            for ((weight, (mean, square)), &slope) in weights.iter_mut().zip(moments).zip(&gradient[run]) {
                (*mean, *square) = (blend(*mean, slope, BETAS[0]), blend(*square, slope * slope, BETAS[1]));
                *weight -= rate * *mean / ((*square * correction).sqrt() + EPSILON);
            }
        };
        match &mut self.moments {
            Moments::Whole(whole) => {
                update(0..gradient.len(), &mut self.weights, whole.each_mut().map(Vec::as_mut_slice))
            }
            Moments::Sharded(sharded) => sharded.update(&mut self.weights, update)?,
        }
        Ok(())
    }
}

impl State for Adam {
    fn save(&self) -> BTreeMap<String, Tensor<'_>> {
        let moments = if let Moments::Whole(whole) = &self.moments { &whole[..] } else { &[] };
        let vectors = MOMENTS.into_iter().zip(moments).chain([("weights", &self.weights)]);
        let vectors = vectors.map(|(name, values)| (name.into(), Tensor::from(&values[..])));
        vectors.chain([("updates".into(), Tensor::from(&self.updates[..]))]).collect()
    }

    fn load(&mut self, tensors: BTreeMap<String, Tensor<'static>>) -> Result<()> {
        let get = |name: &str| tensors.get(name).ok_or_else(|| Error::Invalid(format!("the state has no {name}")));
        self.weights = get("weights")?.to_vec()?;
        if let Moments::Whole(whole) = &mut self.moments {
            *whole = [get(MOMENTS[0])?.to_vec()?, get(MOMENTS[1])?.to_vec()?];
        }
        self.updates = [get("updates")?.as_slice::<i64>()?.iter().sum()];
        Ok(())
    }

    fn shards(&self) -> BTreeMap<String, Shards> {
        match &self.moments {
            Moments::Whole(_) => BTreeMap::new(),
            Moments::Sharded(sharded) => [("moments".into(), sharded.shards())].into(),
        }
    }

    fn fingerprint(&self) -> String {
        format!("a byte-level model of {} weights", self.weights.len())
    }
}
