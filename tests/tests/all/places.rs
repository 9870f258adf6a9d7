//! A resumed Rust program finds its checkpoint's loop, whatever branches it takes on the way.

use std::collections::BTreeMap;
use std::path::Path;

use reknit_worker::{Config, Error, Job, Loop, Map, Result, State, Tensor};
use tempfile::TempDir;

/// A hash of every sample in order, and how often it has been restored.
#[derive(Debug, Default)]
struct Hash(Vec<u64>, u32);

impl State for Hash {
    fn save(&self) -> BTreeMap<String, Tensor<'_>> {
        self.0.save()
    }

    fn load(&mut self, tensors: BTreeMap<String, Tensor<'static>>) -> Result<()> {
        self.0.load(tensors)
    }

    fn on_restore(&mut self) -> Result<()> {
        self.1 += 1;
        Ok(())
    }
}

fn start(folder: &Path) -> (Job, Hash) {
    let mut config = Config::default();
    (config.checkpoint_dir, config.drain_on_sigterm) = (Some(folder.into()), false);
    (Job::join_with(config).unwrap(), Hash(vec![1], 0))
}

/// Leaves the loop after the first epoch.
#[track_caller]
fn train(job: &Job, state: &mut Hash, epochs: u64) -> Result<()> {
    let mut steps = job.steps(Loop::over(6).global_batch(3).epochs(epochs))?;
    while let Some(mut step) = steps.next(state)? {
        let samples: Vec<_> = std::iter::from_fn(|| step.next_batch()).flat_map(|batch| batch.samples).collect();
        let stops = step.ends_epoch() && epochs > 1;
        step.commit()?.expect("a lone worker commits");
        state.0[0] = samples.into_iter().fold(state.0[0], |hash, sample| hash.wrapping_mul(31).wrapping_add(sample));
        if stops {
            break;
        }
    }
    Ok(())
}

#[test]
fn a_job_that_stopped_early_resumes_in_its_later_loop() {
    let program = |folder: &Path, tuning_epochs| {
        let (job, mut state) = start(folder);
        for epoch in 0..10 {
            train(&job, &mut state, 1).unwrap();
            let scores = job.map(Map::over(1), &mut state, |_, _| Ok(Tensor::from(vec![0_u8]).into())).unwrap();
            if scores.is_some() && epoch == 2 {
                break;
            }
        }
        for _ in 0..tuning_epochs {
            train(&job, &mut state, 1).unwrap();
        }
        job.finish().unwrap();
        state
    };
    let (folder, other) = (TempDir::new().unwrap(), TempDir::new().unwrap());
    program(folder.path(), 2);
    let (resumed, undisturbed) = (program(folder.path(), 4), program(other.path(), 4));
    assert_eq!((resumed.0, resumed.1, undisturbed.1), (undisturbed.0, 1, 0));
}

#[test]
fn a_save_after_a_break_resumes_unless_the_state_would_be_changed_twice() {
    for change in [0, 1] {
        let folder = TempDir::new().unwrap();
        let program = || {
            let (job, mut state) = start(folder.path());
            train(&job, &mut state, 5)?;
            state.0[0] += change;
            job.save(&state).map(|()| state.0)
        };
        match (program().unwrap(), program()) {
            (first, Ok(again)) => assert_eq!((first, change), (again, 0)),
            (_, Err(error)) => {
                assert!(change == 1 && matches!(error, Error::Refused(text) if text.contains("second time")))
            }
        }
    }
}
