//! Random faults in one exact-mode job of real processes, which must end as an undisturbed run does.

mod faults;
mod network;
mod world;

use std::collections::BTreeMap;
use std::time::Duration;

use fastrand::Rng;

use self::faults::{FAULTS, FREEZE_LEADER, Fault, KILL_LEADER, TOTAL_LOSS};
use self::world::{WORKERS, World, gateway, now};
use crate::Process;

/// The job must outlast the faults. It makes up to 100 steps a second while they last.
fn steps_for(faults: usize) -> u64 {
    8000 + 110 * faults as u64
}

/// The resident KiB and the open descriptors of the worker and the coordinator that are never killed.
fn usage(world: &World) -> [[u64; 2]; 2] {
    [world.workers[0].program(), world.coordinators[0].process.pid()].map(|pid| {
        let status = std::fs::read_to_string(format!("/proc/{pid}/status")).expect("it is alive");
        let resident =
            status.lines().find_map(|line| line.strip_prefix("RssAnon:")?.split_whitespace().next()?.parse().ok());
        [resident.expect("a size"), std::fs::read_dir(format!("/proc/{pid}/fd")).expect("it is alive").count() as u64]
    })
}

/// Total losses come first, because they end every worker. Then each other kind comes once, and then any.
fn draw(count: usize, random: &mut Rng) -> Vec<&'static Fault> {
    let weighted: Vec<_> = FAULTS.iter().flat_map(|fault| std::iter::repeat_n(fault, fault.weight)).collect();
    let mut each: Vec<_> = FAULTS.iter().collect();
    random.shuffle(&mut each);
    let any = std::iter::repeat_with(|| weighted[random.usize(..weighted.len())]);
    std::iter::repeat_n(&TOTAL_LOSS, count.div_ceil(100)).chain(each).chain(any).take(count).collect()
}

/// Panics if a promise is broken, and prints the stalls.
pub fn run(reknit: String, count: usize, seed: u64, timeout: Duration) {
    network::enter_namespaces();
    let (mut random, steps, start) = (Rng::with_seed(seed), steps_for(count), now());
    let mut world = World::start(reknit, steps, timeout);
    world.workers[0].process.wait_for_commit(|commit| commit.step > 100);
    let (mut stalls, mut usages) = (BTreeMap::<_, Vec<f64>>::new(), Vec::new());
    for (number, mut fault) in draw(count, &mut random).into_iter().enumerate() {
        // The first coordinator is never killed either.
        if fault.name == KILL_LEADER && world.leader() == 0 {
            fault = FAULTS.iter().find(|fault| fault.name == FREEZE_LEADER).expect("it is listed");
        }
        std::thread::sleep(Duration::from_micros(random.u64(..12_000)));
        eprintln!("{:6.1} s  fault {}: {}", now() - start, number + 1, fault.name);
        let since = now();
        (fault.inflict)(&mut world, &mut random);
        world.etcd.iter().for_each(|member| gateway(member).wait_until_healthy());
        world.leader();
        world.wait_for_commits(Some(WORKERS));
        stalls.entry(fault.name).or_default().push(1e3 * world.longest_gap(since));
        usages.extend((number >= count / 10).then(|| usage(&world)));
    }

    let alone = Process::start(&world.reknit, &world.train);
    let digests = world.finish();
    let reference = alone.succeed().commits();
    assert_eq!(digests.len(), reference.len(), "steps are missing");
    assert!(
        reference.iter().all(|commit| digests[&commit.step] == commit.digest),
        "the weights differ from an undisturbed run's"
    );

    println!("| fault | count | median | p99 | worst |\n| --- | --- | --- | --- | --- |");
    for (name, mut gaps) in stalls {
        gaps.sort_by(f64::total_cmp);
        let [median, p99, worst] = [0.5, 0.99, 1.0].map(|part| gaps[(part * gaps.len() as f64).ceil() as usize - 1]);
        println!("| {name} | {} | {median:.0} | {p99:.0} | {worst:.0} |", gaps.len());
    }
    println!("\nThe longest time between commits, in ms. A step takes about 10 ms, and --timeout is {timeout:?}.");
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
