//! Shapes that the coordinator pushes.

use std::thread;

use reknit_tests::{Cluster, Etcd, Threads};
use reknit_worker::{Config, Error, Job, Loop, Members, Op, Tensor};

use super::{assert_says, marked, mismatch, tensor, value};

/// Gathers `rows(rank)` rows from each rank, and says whether that took a shape exchange.
fn exchanges(job: &Job, rows: impl Fn(usize) -> usize) -> bool {
    let (world, before) = (job.world(), job.shape_exchanges());
    let all: Vec<_> = (0..world.size()).map(|rank| marked(rank, &[rows(rank), 5000])).collect();
    assert_eq!(value(world.all_gather_named("boxes", &all[world.rank().unwrap()])), all);
    job.shape_exchanges() > before
}

#[test]
fn pushed_and_given_shapes_need_no_exchange_and_a_changed_one_needs_one() {
    let program = |rank: usize, job: &Job| {
        job.world().declare("boxes", marked(rank, &[rank, 5000]).descriptor()).unwrap();
        let (mut steps, mut log) = (job.steps(Loop::plain(4)).unwrap(), Vec::new());
        while let Some(step) = steps.next(&mut ()).unwrap() {
            let grown = usize::from(step.index() >= 2);
            log.push(exchanges(job, |rank| rank + if rank == 0 { grown } else { 0 }));
            step.commit().unwrap().unwrap();
        }
        assert_eq!(log, [false, false, true, false]);
        let (x, size) = (marked(rank, &[2]), job.world().size());
        value(job.world().all_gather_given(&x, &vec![vec![2]; size]));
        assert_eq!(job.shape_exchanges(), 1);
        value(job.world().all_gather(&x));
        assert_eq!(job.shape_exchanges(), 2);
    };
    Threads::default().run(3, program);
    program(0, &Job::join_with(Config::default()).unwrap());
}

#[test]
fn declarations_that_disagree_fail_the_gather_on_every_member() {
    Threads::default().run(2, |rank, job| {
        let x = if rank == 0 { marked(0, &[2]) } else { tensor(&[2], |_| 0_i64) };
        job.world().declare("x", x.descriptor()).unwrap();
        let mut steps = job.steps(Loop::plain(1)).unwrap();
        let step = steps.next(&mut ()).unwrap().unwrap();
        assert_says(&mismatch(job.world().all_gather_named("x", &x)), &["r0 called", "with f32", "with i64"]);
        assert_says(&mismatch(job.world().all_gather_named(["x", "y"][rank], &x)), &["name=\"x\"", "name=\"y\""]);
        step.commit().unwrap().unwrap();
    });
}

#[test]
fn a_worker_may_declare_only_so_many_names_and_gathers_go_on_without() {
    let (job, x) = (Job::join_with(Config::default()).unwrap(), marked(0, &[1]));
    (0..1024).for_each(|number| job.world().declare(&number.to_string(), x.descriptor()).unwrap());
    assert!(matches!(job.world().declare("more", x.descriptor()), Err(Error::Invalid(text)) if text.contains("1024")));
    assert_eq!(value(job.world().all_gather_named("more", &x)), [x]);
}

#[test]
fn a_matching_joiner_is_in_the_subgroup_and_the_table_from_its_first_step() {
    let threads = Threads::default();
    let program = |number: usize, running: &dyn Fn()| {
        let mut config = threads.config(number, 2);
        config.labels.insert("zone".into(), if number == 1 { "b" } else { "a" }.into());
        let job = Job::join_with(config).unwrap();
        let (zone, x) = (job.group("zone", Members::labelled([("zone", "a")])).unwrap(), marked(number, &[number + 1]));
        zone.declare("x", x.descriptor()).unwrap();
        let mut steps = job.steps(Loop::plain(u64::MAX)).unwrap();
        loop {
            let step = steps.next(&mut ()).unwrap().unwrap();
            let (all, size) = (zone.all_gather_named("x", &x).unwrap(), job.world().size());
            step.commit().unwrap().unwrap();
            running();
            if size == 3 {
                return (all.map(|all| (all.members().join(","), all.value)), job.shape_exchanges());
            }
        }
    };
    let (signal, signals) = std::sync::mpsc::channel();
    let results = thread::scope(|scope| {
        let founders = [0, 1].map(|number| (number, signal.clone()));
        let [a, b] = founders.map(|(number, signal)| scope.spawn(move || program(number, &|| _ = signal.send(()))));
        signals.recv().unwrap();
        let joiner = program(2, &|| {});
        [a.join().unwrap(), b.join().unwrap(), joiner]
    });
    let expected = (Some(("r0,r2".to_owned(), vec![marked(0, &[1]), marked(2, &[3])])), 0);
    assert_eq!(results, [expected.clone(), (None, 0), expected]);
}

#[test]
fn workers_declare_again_to_a_new_leader() {
    let etcd = Etcd::start();
    let mut leader = Cluster::start(crate::REKNIT, Some(&etcd), "--timeout 2s");
    let standby = leader.add_standby();
    let join = |name: &str| {
        let mut config = Config::default();
        (config.coordinators, config.name) = (leader.addresses.split(',').map(Into::into).collect(), name.into());
        config.drain_on_sigterm = false;
        Job::join_with(config).unwrap()
    };
    // The joiner learns the founder's shape from the new leader alone.
    let program = |job: &Job, rank: usize, committed: &dyn Fn()| {
        job.world().declare("boxes", marked(0, &[rank + 1, 5000]).descriptor()).unwrap();
        let mut steps = job.steps(Loop::plain(u64::MAX)).unwrap();
        while let Some(step) = steps.next(&mut ()).unwrap() {
            let exchanged = (job.world().size() == 2).then(|| exchanges(job, |rank| rank + 1));
            if step.commit().unwrap().is_some() {
                committed();
                let Some(exchanged) = exchanged else { continue };
                value(job.world().all_reduce(&Tensor::from(vec![1]), Op::Sum));
                return exchanged;
            }
        }
        unreachable!("the loop has no end")
    };
    let (signal, signals) = std::sync::mpsc::channel();
    thread::scope(|scope| {
        let founder = scope.spawn(move || program(&join("r0"), 0, &|| _ = signal.send(())));
        signals.recv().unwrap();
        leader.coordinator.signal(rustix::process::Signal::KILL);
        standby.wait_for_job(|job| job.step > 0 && job.view > 1);
        assert!(!program(&join("r1"), 1, &|| {}) && !founder.join().unwrap());
    });
}
