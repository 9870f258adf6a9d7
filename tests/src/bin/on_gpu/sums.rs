//! Sums whose results are known, and steps that are made of them.

use reknit_worker::{Error, Group, Job, Loop, Op, Outcome, Result, Step, Tensor};

/// A sum in a group that this worker is a member of. Inside a step it has only been launched.
pub fn launch_sum(group: &Group, x: &Tensor<'_>) -> Result<Outcome<Tensor<'static>>> {
    group.all_reduce(x, Op::Sum)?.ok_or(Error::StepAborted)
}

pub fn full_of(job: &Job, value: i32) -> Result<Tensor<'static>> {
    Ok(job.gpu().expect("this worker has a GPU").upload(&vec![value; 1000].into())?)
}

pub fn check_sum(sum: &Outcome<Tensor<'static>>, value: i32) -> Result<()> {
    let expected = value * sum.members().len() as i32;
    assert!(sum.to_vec::<i32>()?.iter().all(|&got| got == expected), "a sum that counts is wrong");
    Ok(())
}

/// Commits a step, and gives what its body has made if that counts.
pub fn committed<T>(made: Result<T>, step: Step) -> Result<Option<T>> {
    match (made, step.commit()?) {
        (Ok(made), commit) => Ok(commit.map(|_| made)),
        (Err(Error::StepAborted), _) => Ok(None),
        (Err(error), _) => Err(error),
    }
}

/// Six steps with two all-reduces each. The second is launched without a wait for the first.
pub fn sums(job: &Job) -> Result<()> {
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
