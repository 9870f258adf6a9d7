//! The bits of exact mode's gradients, with uneven weights. This compiles against every release.
//!
//! The gradients are given and not computed, so all arithmetic is Reknit's own, and is the same on every machine.

use reknit_worker::{Job, Loop, Result};

/// The bits of each step's gradient, as a line of text.
pub fn describe(job: &Job) -> Result<String> {
    let settings = Loop::over(61).global_batch(22).micro_batch(2).epochs(1).shuffle(false).exact(true);
    let (mut steps, mut text) = (job.steps(settings)?, String::new());
    while let Some(mut step) = steps.next(&mut ())? {
        while let Some(batch) = step.next_batch() {
            let sample = batch.samples[0];
            let element = |at: u64| ((at * 7919 + step.index() * 104_729 + sample * 1_299_709) % 2003) as f32;
            let gradient: Vec<f32> = (0..12).map(|at| (element(at) - 1001.0) / 997.0).collect();
            step.weight((sample * 13 % 7) as f64 * 1.7)?;
            step.add_gradient(&gradient)?;
        }
        if let Some(commit) = step.commit()? {
            let bits: Vec<_> = commit.gradient().iter().map(|value| format!("{:08x}", value.to_bits())).collect();
            text += &(bits.join(" ") + "\n");
        }
    }
    Ok(text)
}
