//! Streams from Rust.

use std::collections::BTreeMap;
use std::convert::Infallible;
use std::error::Error as Failure;
use std::path::Path;
use std::sync::mpsc;
use std::thread;

use reknit_tests::Threads;
use reknit_worker::{Config, Job, Lane, Loop, Map, Nested, Result, Tensor};

/// The lanes have the samples 0 to 119 between them.
const ENDS: [u64; 6] = [0, 50, 50, 53, 90, 120];

/// A lane that can seek. Odd epochs run backwards.
struct Numbers {
    lane: usize,
    epoch: u64,
    position: u64,
}

impl Lane for Numbers {
    type Sample = (u64, String);

    fn read(&mut self) -> Result<Option<(u64, String)>, Box<dyn Failure>> {
        let (mut all, at) = (ENDS[self.lane]..ENDS[self.lane + 1], self.position as usize);
        self.position += 1;
        Ok(if self.epoch == 0 { all.nth(at) } else { all.nth_back(at) }.map(|number| (number, number.to_string())))
    }

    fn save(&self) -> Option<Vec<u8>> {
        Some(self.position.to_le_bytes().into())
    }

    fn load(&mut self, saved: &[u8]) -> Result<(), Box<dyn Failure>> {
        self.position = u64::from_le_bytes(saved.try_into()?);
        Ok(())
    }
}

fn open(lane: u64, _: u64, epoch: u64) -> Result<Numbers, Box<dyn Failure>> {
    Ok(Numbers { lane: lane as usize, epoch, position: 0 })
}

fn alone() -> Job {
    Job::join_with(Config::default()).unwrap()
}

/// Gives a weight, and then how often each sample has been committed. It gives up in the middle of the step `stop`.
fn train(job: &Job, stop: u64, mut on_step: impl FnMut(u64)) -> Result<Option<Vec<f32>>> {
    let mut state = vec![0.0_f32; 121];
    let mut steps =
        job.stream(Loop::streamed().lanes(5).global_batch(16).micro_batch(3).epochs(2).exact(true), open)?;
    while let Some(mut step) = steps.next(&mut state)? {
        on_step(step.index());
        let (samples, ends_epoch) = (step.samples(), step.ends_epoch());
        assert_eq!((samples, ends_epoch), if step.index() % 8 == 7 { (8, true) } else { (16, false) });
        while let Some(batch) = step.next_batch() {
            let (mut gradient, size) = (vec![0.0; 121], batch.samples.len() as f32);
            for (number, text) in batch.samples {
                assert_eq!(number.to_string(), text);
                gradient[0] += (state[0] - number as f32).sin() / size;
                gradient[1 + number as usize] = 1.0 / size;
            }
            step.add_gradient(&gradient)?;
        }
        if step.index() == stop {
            return Ok(None);
        }
        if let Some(commit) = step.commit()? {
            state[0] -= commit.gradient()[0];
            state[1..]
                .iter_mut()
                .zip(&commit.gradient()[1..])
                .for_each(|(count, mean)| *count += (mean * samples as f32).round());
            if job.world().size() > 1 && state[1..].iter().sum::<f32>() == 184.0 {
                job.save(&state)?;
            }
        }
    }
    Ok(Some(state))
}

fn saving(mut config: Config, directory: &Path) -> Config {
    config.checkpoint_dir = Some(directory.into());
    config
}

#[test]
fn each_sample_once_and_one_workers_bits_through_a_loss_a_join_and_a_resume() {
    let (expected, directory) = (train(&alone(), u64::MAX, drop).unwrap().unwrap(), tempfile::tempdir().unwrap());
    assert_eq!(expected[1..], [2.0; 120]);
    let (threads, (lost, has_lost)) = (Threads::default(), mpsc::channel());
    let worker = |number, stop| {
        let mut config = saving(threads.config(number, 2), directory.path());
        config.min_workers = 2;
        let job = Job::join_with(config).unwrap();
        // One that had not been given the step when the other left would wait for a second member for ever.
        let meet = |index| _ = (index == 13).then(|| job.world().barrier());
        train(&job, stop, meet).unwrap()
    };
    thread::scope(|scope| {
        scope.spawn(|| lost.send(worker(0, 4)));
        scope.spawn(|| worker(1, 13));
        has_lost.recv().unwrap();
        worker(2, 13);
    });
    let resumed = Threads::default().run_with(
        4,
        |_, config| *config = saving(config.clone(), directory.path()),
        |_, job| {
            let mut first = None;
            (train(job, u64::MAX, |index| _ = first.get_or_insert(index)).unwrap(), first)
        },
    );
    assert_eq!(resumed, vec![(Some(expected), Some(12)); 4]);
    assert_eq!(Vec::from_iter(reknit_worker::load(directory.path()).unwrap().into_keys()), ["values"]);
}

#[test]
fn an_iterator_is_a_lane_and_its_error_is_named() {
    let job = alone();
    let open = |lane, _, _| Ok((0..9_u8).map(move |at| if (lane, at) == (1, 5) { Err("torn") } else { Ok(at) }));
    let mut steps = job.stream(Loop::streamed().global_batch(4).micro_batch(2).epochs(1), open).unwrap();
    let mut seen = Vec::new();
    let error = loop {
        let mut step = match steps.next(&mut ()) {
            Ok(step) => step.unwrap(),
            Err(error) => break error,
        };
        seen.extend(std::iter::from_fn(|| step.next_batch()).flat_map(|batch| batch.samples));
        step.commit().unwrap();
    };
    assert_eq!(seen, [0, 1, 0, 1, 2, 3, 2, 3]);
    assert_eq!(error.to_string(), "the reader of lane 1 of 2 in epoch 0 has failed at position 5: torn");
}

#[test]
fn samples_that_could_not_be_sent_are_refused_by_one_worker_too() {
    let (job, open) = (alone(), |_, _, _| Ok((0..9).map(|at| Ok::<_, Infallible>(serde_json::json!({ "at": at })))));
    let mut steps = job.stream(Loop::streamed().global_batch(4).epochs(1), open).unwrap();
    let error = steps.next(&mut ()).err().unwrap().to_string();
    assert!(error.contains("another worker could not decode its samples"), "{error}");
}

#[test]
fn a_map_over_a_stream_goes_on_without_a_worker_that_fails() {
    let outcomes = Threads::default().run(3, |number, job| {
        let results = job.map_stream(Map::streamed(5).batch(7), open, &mut (), |(), samples| match number {
            1 => Err("broken".into()),
            _ => Ok(Tensor::from(Vec::from_iter(samples.into_iter().map(|(number, _)| number))).into()),
        });
        let numbers = |result: Nested<Tensor>| result.into_tensor().unwrap().to_vec::<u64>().unwrap();
        results.map(|all| Vec::from_iter(all.unwrap().into_iter().flat_map(numbers))).map_err(|error| error.to_string())
    });
    assert_eq!(outcomes, [Ok(Vec::from_iter(0..120)), Err("broken".into()), Ok(Vec::from_iter(0..120))]);
}

#[test]
fn settings_of_the_wrong_kind_are_named() {
    let (job, empty) = (alone(), |_, _, _| Ok(std::iter::empty::<Result<u8, Infallible>>()));
    let streamed = || Loop::streamed().global_batch(4).epochs(1);
    let errors = BTreeMap::from([
        ("Loop::streamed", job.stream(Loop::over(5).global_batch(2).epochs(1), empty).err()),
        ("a global batch", job.stream(Loop::streamed().epochs(1), empty).err()),
        ("no known number of steps", streamed().total().err()),
    ]);
    errors.into_iter().for_each(|(text, error)| assert!(error.unwrap().to_string().contains(text), "{text}"));
    assert!(job.steps(streamed()).unwrap().next(&mut ()).err().unwrap().to_string().contains("call stream()"));
    assert!(job.stream(streamed(), empty).unwrap().next(&mut ()).err().unwrap().to_string().contains("is empty"));
}
