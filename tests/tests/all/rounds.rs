//! Somebody else's loop over the Rust API's rounds.

use std::ops::Range;
use std::sync::{Barrier, mpsc};
use std::thread;

use reknit_tests::Threads;
use reknit_worker::{Config, Error, Job, Loop, Result, Round};

const ROUNDS: u64 = 30;

fn alone() -> Job {
    Job::join_with(Config::default()).unwrap()
}

/// The rounds have from 1 to 7 micro-batches.
fn micro_batches(round: u64) -> u64 {
    1 + round * 3 % 7
}

/// A micro-batch's weight, and the gradient of its loss.
fn micro_batch(model: &[f32], round: u64, number: u64) -> (f64, Vec<f32>) {
    let target = |index: usize| ((round * 31 + number * 17 + index as u64 * 7) % 23) as f32 / 3.0;
    ((1 + number % 3) as f64, model.iter().enumerate().map(|(index, weight)| weight - target(index)).collect())
}

/// The same training without Reknit.
fn plain() -> Vec<f32> {
    let mut model = vec![0.0_f32; 5];
    for round in 0..ROUNDS {
        let batches: Vec<_> = (0..micro_batches(round)).map(|number| micro_batch(&model, round, number)).collect();
        let total: f64 = batches.iter().map(|(weight, _)| weight).sum();
        for (index, value) in model.iter_mut().enumerate() {
            let sum: f64 = batches.iter().map(|(weight, gradient)| weight * f64::from(gradient[index])).sum();
            *value -= 0.1 * (sum / total) as f32;
        }
    }
    model
}

/// Gives the model and the index of each attempt. It is given up in the middle of a round for which `goes_on` is false.
fn train(job: &Job, mut goes_on: impl FnMut(&Round) -> bool) -> Result<Option<(Vec<f32>, Vec<u64>)>> {
    let (mut model, mut attempts) = (vec![0.0_f32; 5], Vec::new());
    let mut rounds = job.rounds(Loop::plain(ROUNDS).exact(true))?;
    while let Some(mut round) = rounds.begin(&mut model)? {
        attempts.push(round.index());
        round.split(micro_batches(round.index()))?;
        if !goes_on(&round) {
            return Ok(None);
        }
        while let Some(number) = round.next_batch() {
            let (weight, gradient) = micro_batch(&model, round.index(), number);
            round.weight(weight)?;
            round.add_gradient(&gradient)?;
        }
        if let Some(commit) = round.commit()? {
            model.iter_mut().zip(commit.gradient()).for_each(|(value, gradient)| *value -= 0.1 * gradient);
        }
    }
    Ok(Some((model, attempts)))
}

fn undisturbed() -> Vec<f32> {
    train(&alone(), |_| true).unwrap().unwrap().0
}

#[test]
fn any_number_of_workers_gives_the_result_of_a_plain_loop() {
    let expected = undisturbed();
    assert!(expected.iter().zip(plain()).all(|(ours, plain)| (ours - plain).abs() < 1e-5), "{expected:?}");
    for size in [2, 3] {
        let models = Threads::default().run(size, |_, job| train(job, |_| true).unwrap().unwrap().0);
        assert_eq!(models, vec![expected.clone(); size]);
    }
}

#[test]
fn a_round_comes_again_after_a_loss_and_a_joiner_begins_at_the_jobs_index() {
    let (threads, (lost, losses)) = (&Threads::default(), mpsc::channel());
    let join = |number| {
        let mut config = threads.config(number, 2);
        // After the loss, the job waits for the joiner.
        config.min_workers = 2;
        Job::join_with(config).unwrap()
    };
    let (survivor, joiner) = thread::scope(|scope| {
        let survivor = scope.spawn(|| {
            let job = join(0);
            let trained = train(&job, |_| true);
            job.finish().unwrap();
            trained.unwrap().unwrap()
        });
        scope.spawn(move || {
            assert_eq!(train(&join(1), |round| round.index() < 5), Ok(None));
            lost.send(()).unwrap();
        });
        losses.recv().unwrap();
        let job = join(2);
        let trained = train(&job, |_| true).unwrap().unwrap();
        job.finish().unwrap();
        (survivor.join().unwrap(), trained)
    });
    assert_eq!((&survivor.0, &joiner.0), (&undisturbed(), &undisturbed()));
    assert!(survivor.1.iter().filter(|&&index| index == 5).count() > 1, "{:?}", survivor.1);
    assert_eq!(joiner.1, Vec::from_iter(5..ROUNDS));
}

#[test]
fn survivors_compute_only_what_went_with_the_lost_member() {
    const BATCHES: u64 = 12;
    let program = |job: &Job, keeps: bool, finished: Option<&Barrier>| {
        let (mut model, mut taken, mut attempts) = (vec![0.0_f32; 5], Vec::new(), 0);
        let mut rounds = job.rounds(Loop::plain(1).exact(true).keep_work(keeps)).unwrap();
        while let Some(mut round) = rounds.begin(&mut model).unwrap() {
            round.split(BATCHES).unwrap();
            while let Some(number) = round.next_batch() {
                let (weight, gradient) = micro_batch(&model, 0, number);
                round.weight(weight).unwrap();
                round.add_gradient(&gradient).unwrap();
                taken.push(number);
            }
            attempts += 1;
            if finished.filter(|_| attempts == 1).map(Barrier::wait).is_some() && job.world().rank() == Some(1) {
                return None;
            }
            if let Some(commit) = round.commit().unwrap() {
                model = commit.gradient().to_vec();
            }
        }
        Some((model, taken))
    };
    let (expected, _) = program(&alone(), true, None).unwrap();
    for (keeps, shares) in [(true, [vec![4, 5], vec![6, 7]]), (false, [0..6, 6..12].map(Vec::from_iter))] {
        let (threads, finished, program) = (&Threads::default(), &Barrier::new(3), &program);
        let worker = |number| {
            let job = Job::join_with(threads.config(number, 3)).unwrap();
            program(&job, keeps, Some(finished)).inspect(|_| job.finish().unwrap())
        };
        let ends = thread::scope(|scope| {
            [0, 1, 2].map(|number| scope.spawn(move || worker(number))).map(|worker| worker.join().unwrap())
        });
        let [first, last] = shares;
        let with = |own: Range<u64>, more: Vec<u64>| Some((expected.clone(), own.chain(more).collect()));
        assert_eq!(ends, [with(0..4, first), None, with(8..12, last)]);
    }
}

#[test]
fn a_job_resumes_from_a_checkpoint_with_other_workers() {
    let directory = tempfile::tempdir().unwrap();
    let durable = |config: &mut Config| {
        (config.checkpoint_dir, config.checkpoint_every) = (Some(directory.path().into()), Some(10));
    };
    let mut config = Config::default();
    durable(&mut config);
    assert_eq!(train(&Job::join_with(config).unwrap(), |round| round.index() < 15), Ok(None));
    let resumed = Threads::default().run_with(3, |_, config| durable(config), |_, job| train(job, |_| true));
    assert_eq!(resumed, vec![Ok(Some((undisturbed(), (10..ROUNDS).collect()))); 3]);
}

#[test]
fn members_that_split_differently_get_a_mismatch() {
    for counts in [[4, 5], [5, 4], [1, 2], [0, 2], [2, 0]] {
        let outcomes = Threads::default().run(2, |number, job| {
            let mut rounds = job.rounds(Loop::plain(1)).unwrap();
            loop {
                let mut round = rounds.begin(&mut ())?.unwrap();
                round.split(counts[number])?;
                while round.next_batch().is_some() {
                    round.add_gradient(&[1.0])?;
                }
                if let Some(commit) = round.commit()? {
                    return Ok(commit.weight());
                }
            }
        });
        let is_named = |outcome: &Result<f64>| matches!(outcome, Err(Error::Mismatch(_) | Error::Invalid(_)));
        assert!(outcomes.iter().all(is_named), "{counts:?}: {outcomes:?}");
    }
}

#[test]
fn misuse_is_named() {
    let job = alone();
    let text = |error: Option<Error>| error.expect("it is refused").to_string();
    assert!(text(job.rounds(Loop::over(4).global_batch(2).steps(1)).err()).contains("use Loop::plain"));
    let mut rounds = job.rounds(Loop::plain(2)).unwrap();
    let mut round = rounds.begin(&mut ()).unwrap().unwrap();
    assert!(text(round.add_gradient(&[1.0]).err()).contains("after next_batch()"));
    round.split(2).unwrap();
    assert!(text(round.split(2).err()).contains("twice"));
    assert!(text(round.commit().err()).contains("2 micro-batches left"));
    let mut round = rounds.begin(&mut ()).unwrap().unwrap();
    assert_eq!(round.next_batch(), None);
    assert!(text(round.commit().err()).contains("before split()"));
}
