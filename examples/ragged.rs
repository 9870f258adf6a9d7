//! Gathers detections of different shapes in a subgroup, as one worker of a job.
//!
//! ```sh
//! cargo build --release --bins --example ragged
//! target/release/reknit run -n 4 -- target/release/examples/ragged
//! ```

use std::process::ExitCode;

use reknit_worker::{Members, Nested, Op, Tensor};

fn main() -> ExitCode {
    reknit_worker::run(|job| {
        // Every worker runs the same lines. On w0, which is not a member, each call gives `None` at once.
        let evaluators = job.group("evaluators", Members::named(["w1", "w2", "w3"]))?;
        let rank = job.world().rank().unwrap_or(0);

        // Nobody is told the others' shapes, and nothing is padded.
        let boxes = Tensor::from_vec(vec![rank as f32; rank * 4], &[rank, 4])?;
        let Some(gathered) = evaluators.all_gather(&boxes)? else {
            println!("{} is not an evaluator", job.worker());
            return Ok(());
        };

        // Each worker has scores for some classes only. One call joins them, class by class.
        let scores = Nested::map((0..rank as i64).map(|class| (class, Tensor::from(vec![rank as f32 / 10.0; 2]))));
        let joined = evaluators.all_gather_concat(&scores, 0)?.ok_or("this worker was dropped")?;

        // This one runs in the background.
        let count = Tensor::from(vec![rank as i64]);
        let total = evaluators.start(move |group| group.all_reduce(&count, Op::Sum));

        if evaluators.rank() == Some(0) {
            for (member, boxes) in gathered.members().iter().zip(gathered.iter()) {
                println!("boxes of {member}: {:?}", boxes.shape());
            }
            for (class, scores) in (0..).map_while(|class| Some((class, joined.get(class)?.tensor()?))) {
                println!("scores of class {class}: {:?}", scores.as_slice::<f32>()?);
            }
        }
        if let Some(total) = total.wait()? {
            println!("{} counts {} boxes", job.worker(), total.as_slice::<i64>()?[0]);
        }
        Ok(())
    })
}
