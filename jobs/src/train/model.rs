//! A small language model: it embeds the last few bytes, and predicts the next through one hidden layer with dropout.

use super::matrix::Matrix;
use super::random::Random;

const BYTES: usize = 256;
const CONTEXT: usize = 12;
const EMBEDDING: usize = 16;
const INPUT: usize = CONTEXT * EMBEDDING;
/// How many hidden units in 256 are dropped.
const DROPOUT: u8 = 26;

/// The model's sizes. Its weights are one flat vector, laid out as [`Model::layers`] says.
#[derive(Clone, Copy)]
pub(super) struct Model {
    pub hidden: usize,
}

/// A smooth rectifier and its slope. A kink would turn differences in rounding into different gradients.
fn activate(x: f32) -> (f32, f32) {
    let inverse = 1.0 / (1.0 + x * x).sqrt();
    let gate = 0.5 + 0.5 * x * inverse;
    (x * gate, gate + 0.5 * x * inverse * inverse * inverse)
}

fn add(to: &mut [f32], values: &[f32]) {
    to.iter_mut().zip(values).for_each(|(to, value)| *to += value);
}

/// The bytes before `position`, with zeros before the start of the text.
fn context(text: &[u8], position: usize) -> impl Iterator<Item = usize> {
    (1..=CONTEXT).rev().map(move |back| position.checked_sub(back).map_or(0, |at| text[at].into()))
}

impl Model {
    /// Each layer's name and shape.
    pub fn layers(self) -> [(&'static str, [usize; 2]); 5] {
        [
            ("embedding", [BYTES, EMBEDDING]),
            ("hidden.weight", [INPUT, self.hidden]),
            ("hidden.bias", [1, self.hidden]),
            ("output.weight", [self.hidden, BYTES]),
            ("output.bias", [1, BYTES]),
        ]
    }

    pub fn split(self, mut flat: &[f32]) -> [&[f32]; 5] {
        self.layers().map(|(_, [rows, columns])| flat.split_off(..rows * columns).expect("the weights fit the model"))
    }

    pub fn initial_weights(self, seed: u64) -> Vec<f32> {
        let mut random = Random::new(seed);
        let scales = [1.0, (3.0 / INPUT as f32).sqrt(), 0.0, 0.1 / (self.hidden as f32).sqrt(), 0.0];
        let layers = self.layers().into_iter().zip(scales);
        let scales = layers.flat_map(|((_, [rows, columns]), scale)| std::iter::repeat_n(scale, rows * columns));
        scales.map(|scale| scale * random.signed()).collect()
    }

    /// The mean loss, in nats per byte, of predicting the bytes at `positions`. Its gradient replaces `gradient`.
    pub fn backward(self, weights: &[f32], text: &[u8], positions: &[u64], seed: u64, mut gradient: &mut [f32]) -> f64 {
        let (batch, hidden) = (positions.len(), self.hidden);
        let [embedding, w1, b1, w2, b2] = self.split(weights);
        let (w1, w2) = (Matrix::new(w1, hidden), Matrix::new(w2, BYTES));
        let [d_embedding, d_w1, d_b1, d_w2, d_b2] = (self.layers())
            .map(|(_, [rows, columns])| gradient.split_off_mut(..rows * columns).expect("the gradient fits the model"));
        let bytes: Vec<usize> = positions.iter().flat_map(|&position| context(text, position as usize)).collect();

        let mut input = Vec::with_capacity(batch * INPUT);
        bytes.iter().for_each(|byte| input.extend_from_slice(&embedding[byte * EMBEDDING..][..EMBEDDING]));
        let mut units = vec![0.0; batch * hidden];
        Matrix::new(&input, INPUT).times(w1, &mut units);
        units.chunks_mut(hidden).for_each(|row| add(row, b1));
        let mut random = Random::new(seed);
        let draws: Vec<u8> = (0..units.len().div_ceil(8)).flat_map(|_| random.bits().to_le_bytes()).collect();
        let mut slopes = vec![0.0; units.len()];
        for ((unit, slope), &draw) in units.iter_mut().zip(&mut slopes).zip(&draws) {
            let keep = if draw < DROPOUT { 0.0 } else { 256.0 / (256.0 - f32::from(DROPOUT)) };
            let (value, rise) = activate(*unit);
            (*unit, *slope) = (keep * value, keep * rise);
        }
        let mut logits = vec![0.0; batch * BYTES];
        Matrix::new(&units, hidden).times(w2, &mut logits);

        let mut loss = 0.0;
        for (row, &position) in logits.chunks_mut(BYTES).zip(positions) {
            add(row, b2);
            let target = usize::from(text[position as usize]);
            let highest = row.iter().copied().fold(f32::MIN, f32::max);
            let margin = row[target] - highest;
            // The floor keeps subnormal numbers, which are very slow, out of the products below.
            row.iter_mut().for_each(|logit| *logit = (*logit - highest).max(-30.0).exp());
            let total: f32 = row.iter().sum();
            loss += f64::from(total.ln() - margin);
            row[target] -= total;
            row.iter_mut().for_each(|value| *value /= total * batch as f32);
        }

        let d_logits = Matrix::new(&logits, BYTES);
        Matrix::new(&units, hidden).transposed().times(d_logits, d_w2);
        d_b2.fill(0.0);
        logits.chunks(BYTES).for_each(|row| add(d_b2, row));
        d_logits.times(w2.transposed(), &mut units);
        units.iter_mut().zip(&slopes).for_each(|(unit, slope)| *unit *= slope);
        let d_units = Matrix::new(&units, hidden);
        Matrix::new(&input, INPUT).transposed().times(d_units, d_w1);
        d_b1.fill(0.0);
        units.chunks(hidden).for_each(|row| add(d_b1, row));
        d_units.times(w1.transposed(), &mut input);
        d_embedding.fill(0.0);
        for (byte, d_input) in bytes.iter().zip(input.chunks(EMBEDDING)) {
            add(&mut d_embedding[byte * EMBEDDING..], d_input);
        }
        loss / batch as f64
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_gradient_matches_finite_differences_in_every_layer() {
        let (model, text, positions) = (Model { hidden: 9 }, b"the quick brown fox jumps over it", [0, 3, 17, 30]);
        let mut random = Random::new(5);
        let weights: Vec<f32> = model.initial_weights(1).iter().map(|weight| weight + 0.2 * random.signed()).collect();
        let mut gradient = vec![0.0; weights.len()];
        model.backward(&weights, text, &positions, 7, &mut gradient);

        let mut start = 0;
        for (name, [rows, columns]) in model.layers() {
            let layer = start..start + rows * columns;
            start = layer.end;
            let direction: Vec<f32> =
                (0..weights.len()).map(|index| if layer.contains(&index) { random.signed() } else { 0.0 }).collect();
            let loss = |by: f32| {
                let moved: Vec<f32> = weights.iter().zip(&direction).map(|(weight, step)| weight + by * step).collect();
                model.backward(&moved, text, &positions, 7, &mut vec![0.0; moved.len()])
            };
            let measured = (loss(0.003) - loss(-0.003)) / 0.006;
            let claimed: f64 = gradient.iter().zip(&direction).map(|(slope, step)| f64::from(slope * step)).sum();
            assert!((measured - claimed).abs() < 0.02 * claimed.abs() + 1e-4, "{name}: {measured} against {claimed}");
        }
    }

    #[test]
    fn dropout_follows_the_seed() {
        let model = Model { hidden: 32 };
        let weights = model.initial_weights(1);
        let loss = |seed| model.backward(&weights, b"some text", &[4, 5], seed, &mut vec![0.0; weights.len()]);
        assert_eq!(loss(1), loss(1));
        assert_ne!(loss(1), loss(2));
    }
}
