//! The step loop of the Rust API.

use std::sync::mpsc;
use std::thread;
use std::time::Duration;

use reknit_coordinator::Options;
use reknit_tests::{Threads, eventually};
use reknit_worker::{Config, Error, Job, Loop, Op, Result, Step, Tensor};

fn alone() -> Job {
    Job::join_with(Config::default()).unwrap()
}

/// Runs a loop whose micro-batches are handled by `body`, and returns each commit's gradient.
fn gradients(job: &Job, settings: Loop, body: impl Fn(&mut Step, &[u64]) -> Result<()>) -> Vec<Vec<f32>> {
    let (mut steps, mut gradients) = (job.steps(settings).unwrap(), Vec::new());
    while let Some(mut step) = steps.next(&mut ()).unwrap() {
        while let Some(batch) = step.next_batch() {
            body(&mut step, &batch.samples).unwrap();
        }
        gradients.extend(step.commit().unwrap().map(|commit| commit.gradient().to_vec()));
    }
    gradients
}

#[test]
fn gradients_are_weighted_by_samples_or_by_a_given_weight() {
    for exact in [false, true] {
        let results = Threads::default().run(2, |_, job| {
            // One worker has a sample with gradient 4 that weighs 1, and the other has gradient 0 that weighs 3.
            let settings = Loop::over(2).global_batch(2).micro_batch(1).steps(1).shuffle(false).exact(exact);
            let by_weight = gradients(job, settings, |step, samples| {
                step.weight(if samples == [0] { 1.0 } else { 3.0 })?;
                step.add_gradient(&[if samples == [0] { 4.0 } else { 0.0 }])
            });
            // Micro-batches of 3 and 2 samples.
            let settings = Loop::over(5).global_batch(5).micro_batch(3).steps(1).exact(exact);
            (
                by_weight,
                gradients(job, settings, |step, samples| {
                    step.add_gradient(&[if samples.len() == 2 { 5.0 } else { 0.0 }])
                }),
            )
        });
        assert_eq!(results, vec![(vec![vec![1.0]], vec![vec![2.0]]); 2]);
    }
}

#[test]
fn five_samples_on_four_workers_count_as_five_and_idle_workers_get_the_metric() {
    for micro_batch in [1, 8] {
        let results = Threads::default().run(4, |_, job| {
            let mut steps = job.steps(Loop::over(5).global_batch(8).micro_batch(micro_batch).epochs(1)).unwrap();
            let (mut step, mut seen) = (steps.next(&mut ()).unwrap().unwrap(), Vec::new());
            while let Some(batch) = step.next_batch() {
                step.record("mean", batch.samples.iter().sum::<u64>() as f64 / batch.samples.len() as f64).unwrap();
                seen.extend(batch.samples);
            }
            (step.commit().unwrap().unwrap().metrics()["mean"], seen)
        });
        assert!(results.iter().all(|(mean, _)| *mean == 2.0));
        let mut seen: Vec<_> = results.into_iter().flat_map(|(_, seen)| seen).collect();
        seen.sort_unstable();
        assert_eq!(seen, [0, 1, 2, 3, 4]);
    }
}

#[test]
fn exact_mode_gives_the_same_bits_with_any_number_of_workers() {
    // Values of very different sizes, so that any other order of summation shows.
    let value =
        |sample: u64, index: u64| ((sample * 31 + index * 17) % 101) as f32 * 10_f32.powi((sample % 9) as i32 - 4);
    let train = |job: &Job, exact| {
        let settings = Loop::over(50).global_batch(23).micro_batch(1).epochs(1).exact(exact);
        gradients(job, settings, |step, samples| {
            step.add_gradient(&(0..70_001).map(|i| value(samples[0], i)).collect::<Vec<_>>())
        })
    };
    let (exact, rounded) = (train(&alone(), true), train(&alone(), false));
    for size in [2, 3, 5, 7] {
        assert!(Threads::default().run(size, |_, job| train(job, true)).iter().all(|result| *result == exact));
    }
    assert!(Threads::default().run(3, |_, job| train(job, false))[0] != rounded, "the data must be sensitive to order");
}

#[test]
fn founders_take_rank_zeros_state() {
    let states = Threads::default().run(3, |number, job| {
        let mut state = vec![number as i64 + 7; 100_003];
        job.steps(Loop::plain(1)).unwrap().next(&mut state).unwrap().unwrap().commit().unwrap().unwrap();
        state
    });
    assert!(states.iter().all(|state| *state == vec![7; 100_003]));
}

#[test]
fn a_joiner_skips_earlier_loops_and_enters_the_current_one() {
    let threads = Threads::default();
    // Counts steps, in the state, until the second loop has had two workers.
    let program = |job: &Job, second_loop: &dyn Fn()| {
        let (mut state, mut seen) = (vec![0_i64], [Vec::new(), Vec::new()]);
        let rank_at_first = job.world().rank();
        for (number, steps) in [3, u64::MAX].into_iter().enumerate() {
            let mut steps = job.steps(Loop::plain(steps)).unwrap();
            while let Some(step) = steps.next(&mut state).unwrap() {
                seen[number].push(step.index());
                let size = job.world().size();
                step.commit().unwrap().unwrap();
                state[0] += 1;
                (number == 1).then(second_loop);
                if size == 2 {
                    break;
                }
            }
        }
        (rank_at_first, state[0], seen)
    };
    let (signal, signals) = mpsc::channel();
    let (founder, joiner) = thread::scope(|scope| {
        let founder = scope.spawn(|| threads.run(1, |_, job| program(job, &|| _ = signal.send(()))).remove(0));
        signals.recv().unwrap();
        let joiner = program(&Job::join_with(threads.config(1, 1)).unwrap(), &|| {});
        (founder.join().unwrap(), joiner)
    });
    let last = *founder.2[1].last().unwrap();
    assert_eq!((founder.0, founder.1, &founder.2[0]), (Some(0), last as i64 + 4, &vec![0, 1, 2]));
    assert_eq!(joiner, (None, founder.1, [vec![], vec![last]]));
}

#[test]
fn a_collective_in_a_step_is_tried_again_under_the_same_index_after_a_loss() {
    let threads = Threads::default();
    let program = |number: usize| {
        let job = Job::join_with(threads.config(number, 3)).unwrap();
        let (mut steps, mut log) = (job.steps(Loop::plain(3)).unwrap(), Vec::new());
        while let Some(step) = steps.next(&mut ()).unwrap() {
            if number == 0 && step.index() == 1 {
                // It goes as a crash would: with no vote.
                drop(job);
                return log;
            }
            let sum = job.world().all_reduce(&Tensor::from(vec![1_i32]), Op::Sum);
            let sum = sum.map(|sum| sum.unwrap().to_vec::<i32>().unwrap()[0]);
            log.push((step.index(), sum, step.commit().unwrap().is_some()));
        }
        log
    };
    let logs = thread::scope(|scope| {
        [0, 1, 2].map(|number| scope.spawn(move || program(number))).map(|worker| worker.join().unwrap())
    });
    let expected = [(0, Ok(3), true), (1, Err(Error::StepAborted), false), (1, Ok(2), true), (2, Ok(2), true)];
    assert_eq!([&logs[1], &logs[2]], [&expected; 2]);
}

#[test]
fn a_worker_that_never_arrives_is_named_and_then_dropped() {
    let mut options = Options::default();
    (options.timeouts.silence, options.timeouts.step) = (Duration::from_secs(2), Duration::from_secs(4));
    let threads = Threads::with(options);
    let status = || threads.coordinator.status().jobs.remove(0);
    let sizes = threads.run(2, |number, job| {
        if number == 1 {
            let reason =
                eventually("the straggler to be named", || status().reason.filter(|reason| reason.contains("r1")));
            assert_eq!(reason, "waiting for r1: not yet in barrier #0 of group \"world\"");
            eventually("the straggler to be dropped", || {
                (!job.world().is_member() || status().members.len() < 2).then_some(())
            });
            return 0;
        }
        job.world().barrier().unwrap().unwrap().members().len()
    });
    assert_eq!(sizes[0], 1);
}

#[test]
fn misuse_gets_an_error_that_says_what_to_do() {
    #[track_caller]
    fn says<T>(result: Result<T>, advice: &str) {
        assert!(matches!(&result, Err(Error::Invalid(text)) if text.contains(advice)), "{:?}", result.err());
    }
    let job = alone();
    let mut steps = job.steps(Loop::over(8).global_batch(4).micro_batch(2).epochs(1)).unwrap();
    says(job.steps(Loop::plain(1)), "do not nest");

    let mut step = steps.next(&mut ()).unwrap().unwrap();
    says(step.add_gradient(&[1.0]), "inside the micro-batch loop");
    step.next_batch().unwrap();
    says(job.world().barrier(), "inside the micro-batch loop");
    says(step.weight(f64::NAN), "must be finite");
    step.add_gradient(&[1.0]).unwrap();
    says(step.add_gradient(&[1.0]), "has a gradient already");
    says(step.commit(), "1 micro-batches left");

    drop(steps.next(&mut ()).unwrap());
    says(steps.next(&mut ()), "without commit()");
    assert_eq!(steps.next(&mut ()).unwrap().unwrap().index(), 0);
}
