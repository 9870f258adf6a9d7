//! Calls that a step's plan covers, on the host: their data leaves with their headers.

use reknit_tests::Threads;
use reknit_worker::{Error, Group, Job, Loop, Members, Op, Tensor, TensorMut, Transport};

use super::{assert_says, marked, mismatch, value};

/// More than a header takes, and more than may leave before a call has settled.
const LENGTHS: [usize; 3] = [40_000, 65_536, 700_001];

/// Runs `program` on teams whose headers take one hop and two, on both transports.
fn everywhere(program: impl Fn(usize, &Job) + Sync) {
    for (size, transport) in [(2, Transport::Tcp), (3, Transport::Shm), (4, Transport::Tcp), (9, Transport::Shm)] {
        Threads::default().run_with(size, |_, config| config.transport = transport, &program);
    }
}

fn rounds(job: &Job) -> u64 {
    job.counters()["rounds_before_launch"]
}

fn gradient_group(job: &Job) -> Group {
    job.group("gradients", Members::All).unwrap().usable_in_batches()
}

fn gathers(job: &Job, name: &str, len: impl Fn(usize) -> usize) {
    let all: Vec<_> = (0..job.world().size()).map(|rank| marked(rank, &[len(rank)])).collect();
    assert!(value(job.world().all_gather_named(name, &all[job.world().rank().unwrap()])) == all);
}

#[test]
fn a_gather_with_pushed_shapes_makes_no_round_before_its_data_and_others_make_one() {
    everywhere(|rank, job| {
        let len = |step: usize, rank: usize| LENGTHS[(rank + step / 2) % 3];
        job.world().declare("x", marked(rank, &[len(0, rank)]).descriptor()).unwrap();
        let mut steps = job.steps(Loop::plain(6)).unwrap();
        while let Some(step) = steps.next(&mut ()).unwrap() {
            let before = rounds(job);
            // Every second step has other shapes than the plan says.
            gathers(job, "x", |rank| len(step.index() as usize, rank));
            assert_eq!(rounds(job), before);
            gathers(job, &format!("undeclared {}", step.index()), |rank| len(0, rank));
            assert_eq!(rounds(job), before + 1);
            step.commit().unwrap().unwrap();
        }
    });
}

#[test]
fn gradients_make_no_round_before_their_data_whoever_is_idle() {
    everywhere(|_, job| {
        for (exact, batches) in [(false, 1), (false, 7), (true, 1), (true, 7), (true, 23)] {
            let settings = Loop::over(batches).global_batch(batches).micro_batch(1).steps(4).exact(exact);
            let mut steps = job.steps(settings).unwrap();
            while let Some(mut step) = steps.next(&mut ()).unwrap() {
                let (before, len) = (rounds(job), [3, LENGTHS[0], LENGTHS[2], 0][step.index() as usize]);
                let mut is_idle = true;
                while let Some(batch) = step.next_batch() {
                    let gradient: Vec<_> = (0..len).map(|at| (at % 1000) as f32 + batch.samples[0] as f32).collect();
                    step.add_gradient(&gradient).unwrap();
                    is_idle = false;
                }
                let mean = |at| (at % 1000) as f32 + (batches - 1) as f32 / 2.0;
                assert!(step.commit().unwrap().unwrap().gradient().iter().copied().eq((0..len).map(mean)));
                assert!(is_idle || rounds(job) == before, "exact: {exact}, {batches} batches of {len}");
            }
        }
    });
}

#[test]
fn a_member_that_makes_another_call_gets_everyone_a_mismatch_and_the_links_stay_usable() {
    everywhere(|rank, job| {
        let (world, gradients, size) = (job.world(), gradient_group(job), job.world().size());
        let x = marked(rank, &[LENGTHS[2]]);
        world.declare("x", x.descriptor()).unwrap();
        let mut steps = job.steps(Loop::plain(2)).unwrap();
        while let Some(step) = steps.next(&mut ()).unwrap() {
            let strays = rank == [0, size - 1][step.index() as usize];
            let text = if strays { mismatch(world.barrier()) } else { mismatch(world.all_gather_named("x", &x)) };
            assert_says(&text, &["called barrier", "called all_gather"]);
            gathers(job, "x", |_| LENGTHS[2]);

            let mut bucket = vec![1.0_f32; LENGTHS[2] + usize::from(strays)];
            let text = mismatch(gradients.all_reduce_in_place(&mut TensorMut::from(&mut bucket[..]), Op::Sum));
            assert_says(&text, &["f32[700001]", "f32[700002]"]);
            let (before, bucket) = (rounds(job), &mut bucket[..LENGTHS[2]]);
            value(gradients.all_reduce_in_place(&mut TensorMut::from(&mut *bucket), Op::Sum));
            assert!(rounds(job) == before && bucket.iter().all(|&sum| sum == size as f32));
            step.commit().unwrap().unwrap();
        }
        assert_eq!(value(world.all_reduce(&Tensor::from(vec![1_u64]), Op::Sum)), Tensor::from(vec![size as u64]));
    });
}

#[test]
fn gradients_of_different_lengths_are_a_mismatch_though_they_have_left_already() {
    everywhere(|rank, job| {
        for exact in [false, true] {
            let mut steps = job.steps(Loop::over(9).global_batch(9).micro_batch(1).steps(1).exact(exact)).unwrap();
            // The second attempt has the right lengths.
            for len in [LENGTHS[2 - rank.min(1)], LENGTHS[2]] {
                let mut step = steps.next(&mut ()).unwrap().unwrap();
                while step.next_batch().is_some() {
                    step.add_gradient(&vec![2.0; len]).unwrap();
                }
                match step.commit() {
                    Err(Error::Mismatch(text)) => assert_says(&text, &["65536", "700001"]),
                    other => assert!(other.unwrap().unwrap().gradient() == vec![2.0; LENGTHS[2]]),
                }
            }
            assert!(steps.next(&mut ()).unwrap().is_none());
        }
    });
}
