//! A worker that gathers in the subgroup labelled `team=a`, until a file exists: `gatherer outside|steps STOP_FILE`.
//!
//! It checks every result against what its contributors must have sent, and prints a line for each that counts.

use std::path::Path;
use std::process::ExitCode;
use std::time::Duration;

use reknit_worker::{Error, Group, Job, Loop, Members, Op, Result, Tensor};
use xxhash_rust::xxh3::{Xxh3Default, xxh3_64_with_seed};

/// What `worker` sends in a round: from nothing to several frames.
fn part(worker: &str, round: u64) -> Tensor<'static> {
    let mut random = fastrand::Rng::with_seed(xxh3_64_with_seed(worker.as_bytes(), round));
    let (rows, columns, first) = (random.usize(..5), [1, 100, 30_000][random.usize(..3)], random.i64(..1 << 40));
    Tensor::from_vec((first..).take(rows * columns).collect(), &[rows, columns]).expect("the shape fits")
}

/// The line for one round, and whether any member has seen the file.
fn gather(job: &Job, team: &Group, round: u64, stop: &Path) -> Result<(String, bool)> {
    let parts = team.all_gather(&part(job.worker(), round))?.ok_or(Error::StepAborted)?;
    let mut digest = Xxh3Default::new();
    for (member, got) in parts.members().into_iter().zip(parts.iter()) {
        assert_eq!(*got, part(member, round), "round {round} has wrong bytes from {member}");
        digest.update(got.as_bytes().expect("results are contiguous"));
    }
    let seen = team.all_reduce(&Tensor::from(vec![stop.exists()]), Op::Max)?.ok_or(Error::StepAborted)?;
    let line = format!("round {round} of {} gave {:x}", parts.members().join(","), digest.digest());
    Ok((line, seen.as_slice::<bool>()?[0]))
}

fn main() -> ExitCode {
    let [_, mode, stop] = &std::env::args().collect::<Vec<_>>()[..] else { panic!("outside|steps STOP_FILE") };
    let stop = Path::new(stop);
    reknit_worker::run(|job| {
        let team = job.group("team", Members::labelled([("team", "a")]))?;
        println!("pid {}", std::process::id());
        if mode == "steps" {
            let mut steps = job.steps(Loop::plain(u64::MAX))?;
            while let Some(step) = steps.next(&mut ())? {
                match (gather(job, &team, step.index(), stop), step.commit()?) {
                    (Ok((_, true)), Some(_)) => break,
                    (Ok((line, _)), Some(_)) => println!("{line}"),
                    (Ok(_) | Err(Error::StepAborted), _) => {}
                    (Err(error), _) => return Err(error.into()),
                }
            }
        } else if team.is_member() {
            for round in 0.. {
                let (line, done) = gather(job, &team, round, stop)?;
                println!("{line}");
                if done {
                    break;
                }
            }
        } else {
            while !stop.exists() {
                std::thread::sleep(Duration::from_millis(10));
            }
        }
        Ok(())
    })
}
