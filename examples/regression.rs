//! Fits a line by gradient descent, as one worker of an elastic job.
//!
//! ```sh
//! cargo build --release --bins --example regression
//! target/release/reknit run -n 3 --restarts 1 -- target/release/examples/regression
//! ```
//!
//! Kill a worker while it runs: the others go on, it comes back as a joiner, and the result is the same.

use std::process::ExitCode;
use std::time::Duration;

use reknit_worker::Loop;

/// A point on the line y = 3x - 1.
fn sample(index: u64) -> (f32, f32) {
    let x = index as f32 / 500.0 - 1.0;
    (x, 3.0 * x - 1.0)
}

fn main() -> ExitCode {
    reknit_worker::run(|job| {
        // The training state: slope and intercept. A `Vec` is a `State`; implement that trait for your own type.
        let mut line = vec![0.0_f32; 2];

        let mut steps = job.steps(Loop::over(1000).global_batch(100).micro_batch(10).epochs(30).exact(true))?;
        while let Some(mut step) = steps.next(&mut line)? {
            while let Some(batch) = step.next_batch() {
                let (mut loss, mut gradient) = (0.0, [0.0; 2]);
                let share = 1.0 / batch.samples.len() as f32;
                for (x, y) in batch.samples.into_iter().map(sample) {
                    let error = line[0] * x + line[1] - y;
                    loss += share * error * error;
                    gradient[0] += share * 2.0 * error * x;
                    gradient[1] += share * 2.0 * error;
                }
                step.record("loss", loss.into())?;
                step.add_gradient(&gradient)?;
                // A real model would take its time here.
                std::thread::sleep(Duration::from_millis(2));
            }

            // `None` means that a worker was lost, and the same step comes round again.
            let index = step.index();
            if let Some(commit) = step.commit()? {
                line.iter_mut().zip(commit.gradient()).for_each(|(weight, slope)| *weight -= 0.05 * slope);
                if index % 50 == 0 && job.world().rank() == Some(0) {
                    println!("step {index}: loss {:.6} with {} workers", commit.metrics()["loss"], job.world().size());
                }
            }
        }
        println!("{}: y = {:.4} x {:+.4}", job.worker(), line[0], line[1]);
        Ok(())
    })
}
