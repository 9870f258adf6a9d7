//! Ragged gathers.

use reknit_worker::{Error, Job, Members, Result, Tensor};

/// Ragged gathers outside any step, in the subgroup of all but w0.
pub fn gather(job: &Job) -> Result<()> {
    let part = |worker: &str, round: i64| Tensor::from(vec![round; 1 + usize::from(worker.as_bytes()[1] - b'0')]);
    let team = job.group("team", Members::named(["w1", "w2", "w3", "w4"]))?;
    for round in 0..8 {
        let own = job.gpu().expect("this worker has a GPU").upload(&part(job.worker(), round))?;
        let Some(all) = team.all_gather(&own)? else { break };
        assert!(all.members().iter().zip(all.iter()).all(|(member, got)| *got == part(member, round)));
        println!("round {round} of {}", all.members().join(","));
    }
    Ok(())
}

/// Gathers of bytes whose counts are odd: ragged, ragged and joined, and equal.
pub fn odd_gathers(job: &Job) -> Result<()> {
    let (world, gpu) = (job.world(), job.gpu().expect("this worker has a GPU"));
    let (rank, size) = (world.rank().unwrap_or(0), world.size());
    for growth in [1002, 0] {
        let part = |rank: usize| vec![rank as u8; 4099 + growth * rank];
        let own = gpu.upload(&part(rank).into())?;
        let all = world.all_gather(&own)?.ok_or(Error::StepAborted)?;
        assert!((0..size).all(|rank| all[rank] == part(rank).into()));
        let joined = world.all_gather_concat(&own.into(), 0)?.ok_or(Error::StepAborted)?;
        assert_eq!(joined.tensor(), Some(&(0..size).flat_map(part).collect::<Vec<_>>().into()));
    }
    Ok(())
}
