//! Several groups, and their communicators.

use std::time::Duration;

use fastrand::Rng;
use reknit_worker::{Group, Job, Loop, Members, Op, Result};

use crate::ending::may_end;
use crate::sums::{check_sum, committed, full_of, launch_sum};

/// Members start the calls of many groups, and a ring of sends, each in another order.
pub fn crossed(job: &Job) -> Result<()> {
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

/// Sums in each of the groups that this worker is a member of, outside any step.
fn sum_in_each(job: &Job, groups: &[&Group]) -> Result<()> {
    let mut own = groups.iter().filter(|group| group.is_member());
    own.try_for_each(|group| check_sum(&launch_sum(group, &full_of(job, 3)?)?, 3))
}

/// Three groups that have the same members.
pub fn twins(job: &Job) -> Result<()> {
    let (all, named) = (job.group("all", Members::All)?, job.group("named", Members::named(["w2", "w1", "w0"]))?);
    sum_in_each(job, &[job.world(), &all, &named])
}

/// Uses a group with w3 and one without, leaves the GPU idle until w3 is lost, and then uses all but the first again.
pub fn idle(job: &Job) -> Result<()> {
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
