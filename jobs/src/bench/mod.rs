//! The benchmark of the collectives, with the sizes, columns and bus bandwidths of nccl-tests.

mod case;
mod settings;
mod values;

use std::time::Instant;

use reknit_worker::{Error, Job, Loop, Result, Stream, Tensor};
use serde::{Deserialize, Serialize};
pub use settings::{Collective, Settings, Shapes};
pub use values::DTYPES;

use self::case::Case;

/// One collective at one size.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Row {
    pub collective: String,
    pub workers: usize,
    /// The bytes of the largest buffer on a rank.
    pub size: usize,
    /// The elements of one rank's part.
    pub count: usize,
    pub dtype: String,
    pub op: Option<String>,
    /// The slowest rank's mean.
    pub time_us: f64,
    /// `size` over time, in GB/s.
    pub algbw: f64,
    /// What each link has to carry at the least, over time, in GB/s.
    pub busbw: f64,
    /// Elements of all ranks' results that differ from a one-process reference.
    pub wrong: u64,
}

/// Runs the benchmark as one worker of `job`, and gives `report` each row on rank 0. Returns the wrong elements of all.
pub fn bench(job: &Job, settings: &Settings, mut report: impl FnMut(Row)) -> Result<u64> {
    let cases: Vec<_> =
        settings.collectives.iter().flat_map(|&kind| settings.sizes.iter().map(move |&size| (kind, size))).collect();
    let (world, mut wrong) = (job.world(), 0);
    // Each case takes two steps, so that the plan of the timed one has the shapes that the warm-up declared.
    let mut steps = job.steps(Loop::plain(2 * cases.len() as u64).require("benchmark", format!("{settings:?}")))?;
    let mut case: Option<Case> = None;
    let mut made_for = None;
    while let Some(step) = steps.next(&mut ())? {
        let (number, timed) = (step.index() as usize / 2, step.index() % 2 == 1);
        if made_for.replace((number, step.view())) != Some((number, step.view())) {
            drop(case.take());
            case = Some(Case::new(cases[number].0, cases[number].1, settings, job)?);
        }
        let case = case.as_mut().expect("it has just been made");
        let row = if timed {
            measure(case, job, settings).map(Some)
        } else {
            case.repeat(world, settings.warmup).map(|()| None)
        };
        let row = row.or_else(|error| if error == Error::StepAborted { Ok(None) } else { Err(error) })?;
        if let (Some(_), Some(row)) = (step.commit()?, row) {
            wrong += row.wrong;
            (world.rank() == Some(0)).then(|| report(row));
        }
    }
    Ok(wrong)
}

fn measure(case: &mut Case, job: &Job, settings: &Settings) -> Result<Row> {
    let world = job.world();
    let iterations = settings.iterations.unwrap_or(((256 << 20) / case.size().max(1)).clamp(20, 2000) as u32);
    job.gpu().map(|gpu| gpu.synchronize(Stream::default())).transpose()?;
    world.barrier()?;
    let start = Instant::now();
    case.repeat(world, iterations)?;
    job.gpu().map(|gpu| gpu.synchronize(Stream::default())).transpose()?;
    let own = vec![start.elapsed().as_secs_f64() / f64::from(iterations), case.count_wrong()? as f64];
    let all = world.all_gather(&Tensor::from(own))?.ok_or(Error::StepAborted)?;
    let all = all.iter().map(Tensor::to_vec::<f64>).collect::<Result<Vec<_>, _>>()?;
    let seconds = all.iter().map(|own| own[0]).fold(0.0, f64::max);
    let algbw = case.size() as f64 / seconds / 1e9;
    Ok(Row {
        collective: case.kind.to_string(),
        workers: all.len(),
        size: case.size(),
        count: case.count,
        dtype: settings.dtype.to_string(),
        op: case.kind.reduces().then(|| settings.op.to_string()),
        time_us: seconds * 1e6,
        algbw,
        busbw: algbw * case.kind.bus_factor(all.len()),
        wrong: all.iter().map(|own| own[1] as u64).sum(),
    })
}
