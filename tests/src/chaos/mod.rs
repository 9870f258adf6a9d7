//! Random faults in one exact-mode job of real processes, which must end as an undisturbed run does.

mod faults;
mod job;
mod network;
mod world;

use std::collections::BTreeMap;
use std::time::Duration;

use fastrand::Rng;

use self::faults::{FAULTS, FREEZE_LEADER, Fault, KILL_LEADER, TOTAL_LOSS};
pub use self::job::{Job, Program};
use self::world::{WORKERS, World, gateway, now};
use crate::eventually;

/// The resident KiB and the open descriptors of the worker and the coordinator that are never killed.
fn usage(world: &World) -> [[u64; 2]; 2] {
    [world.workers[0].program(), world.coordinators[0].process.pid()].map(|pid| {
        let status = std::fs::read_to_string(format!("/proc/{pid}/status")).expect("it is alive");
        let resident =
            status.lines().find_map(|line| line.strip_prefix("RssAnon:")?.split_whitespace().next()?.parse().ok());
        [resident.expect("a size"), std::fs::read_dir(format!("/proc/{pid}/fd")).expect("it is alive").count() as u64]
    })
}

/// Total losses come in the first tenth, because they end every worker. Each other kind comes once, and then any.
fn draw(job: Job, count: usize, random: &mut Rng) -> Vec<&'static Fault> {
    let weighted: Vec<_> = FAULTS.iter().flat_map(|fault| std::iter::repeat_n(fault, fault.weight)).collect();
    let mut each: Vec<_> = FAULTS.iter().collect();
    random.shuffle(&mut each);
    let any = std::iter::repeat_with(|| weighted[random.usize(..weighted.len())]);
    let losses = std::iter::repeat_n(&TOTAL_LOSS, job.total_losses(count));
    let mut drawn: Vec<_> = losses.chain(each).chain(any).take(count).collect();
    if job.program == Program::Torch {
        random.shuffle(&mut drawn[..count / 10]);
    }
    drawn
}

/// Panics if a promise is broken, and prints the stalls.
pub fn run(reknit: String, job: Job, count: usize, seed: u64, timeout: Duration) {
    network::enter_namespaces();
    let (mut random, start) = (Rng::with_seed(seed), now());
    let mut world = World::start(reknit, job, timeout);
    world.workers[0].process.wait_for_commit(|commit| commit.step > 100);
    let (mut stalls, mut usages) = (BTreeMap::<_, Vec<f64>>::new(), Vec::new());
    for (number, mut fault) in draw(job, count, &mut random).into_iter().enumerate() {
        // The first coordinator is never killed either.
        if fault.name == KILL_LEADER && world.leader() == 0 {
            fault = FAULTS.iter().find(|fault| fault.name == FREEZE_LEADER).expect("it is listed");
        }
        std::thread::sleep(Duration::from_micros(random.u64(..job.longest_pause().as_micros() as u64)));
        eprintln!("{:6.1} s  fault {}: {}", now() - start, number + 1, fault.name);
        let since = now();
        (fault.inflict)(&mut world, &mut random);
        world.etcd.iter().for_each(|member| gateway(member).wait_until_healthy());
        world.leader();
        world.wait_for_commits(Some(WORKERS));
        stalls.entry(fault.name).or_default().push(1e3 * world.longest_gap(since));
        usages.extend((number >= count / 10).then(|| usage(&world)));
    }

    world.hasten_the_end();
    let alone = world.start_undisturbed_run();
    let digests = world.finish();
    // A long run takes more than the patience for one wait.
    while !alone.has_ended() {
        let since = now();
        eventually("the undisturbed run to go on", || {
            (alone.has_ended() || !alone.commits_after(since).is_empty()).then_some(())
        });
        std::thread::sleep(Duration::from_millis(200));
    }
    let (reference, steps) = (alone.succeed().commits(), digests.len());
    let differing = reference.iter().find(|commit| digests.get(&commit.step) != Some(&commit.digest));
    assert_eq!(differing.map(|commit| commit.step), None, "this step is missing, or differs from an undisturbed run's");
    assert_eq!(steps, reference.len(), "the undisturbed run has fewer steps");

    println!("| fault | count | median | p99 | worst |\n| --- | --- | --- | --- | --- |");
    for (name, mut gaps) in stalls {
        gaps.sort_by(f64::total_cmp);
        let [median, p99, worst] = [0.5, 0.99, 1.0].map(|part| gaps[(part * gaps.len() as f64).ceil() as usize - 1]);
        println!("| {name} | {} | {median:.0} | {p99:.0} | {worst:.0} |", gaps.len());
    }
    println!("\nThe longest time between commits, in ms. {}, and --timeout is {timeout:?}.", job.pace());
    let (early, late) = (&usages[..usages.len().div_ceil(4)], &usages[usages.len() * 3 / 4..]);
    for (process, name) in ["worker", "coordinator"].into_iter().enumerate() {
        let most = |samples: &[[[u64; 2]; 2]], what: usize| {
            samples.iter().map(|usage| usage[process][what]).max().unwrap_or(0)
        };
        let ([memory, files], [later_memory, later_files]) =
            ([0, 1].map(|what| most(early, what)), [0, 1].map(|what| most(late, what)));
        println!(
            "A {name} that lived throughout: {memory} KiB and {files} descriptors early, {later_memory} KiB and {later_files} late."
        );
        // A short run has not warmed up by then.
        assert!(
            count < 200 || later_memory <= memory * 5 / 4 + 1024 && later_files <= files + 8,
            "the {name} has grown"
        );
    }
    println!("After {count} faults, all {steps} steps are bit-identical to those of an undisturbed run.");
}
