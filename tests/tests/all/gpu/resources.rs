//! What the backend asks of a GPU: communicators, memory, and the alignment of NCCL's buffers.

use reknit_tests::{Cluster, Process};

use super::double::{Double, ON_GPU};
use super::lines_with;
use crate::REKNIT;

/// Runs a program on three workers, to its end.
fn run(program: &str) -> Double {
    let double = Double::new();
    let run = double.start(&format!("run -n 3 --device cuda -- {ON_GPU} {program}"), &[]);
    assert_eq!(lines_with(run.succeed(), "is done").len(), 3, "{:?}", run.stderr());
    double
}

#[test]
fn groups_with_the_same_members_share_a_communicator() {
    run("twins").report(0).expect("communicators_made", 1);
}

#[test]
fn steady_steps_map_no_memory_again() {
    run("sums").report(0).expect("pool_remaps", 0);
}

#[test]
fn ragged_gathers_of_odd_sizes_give_nccl_aligned_buffers() {
    let double = run("odd-gathers");
    (0..3).for_each(|number| _ = double.report(number).expect("unaligned_calls", 0));
}

#[test]
fn two_workers_on_one_gpu_of_one_host_get_nccls_refusal() {
    let (double, cluster) = (Double::new(), Cluster::start(REKNIT, None, ""));
    let worker = format!("worker --coordinator {} --device cuda:0 --start-workers 2 --min-workers 2", cluster.listen);
    let workers = ["w0", "w1"].map(|name| double.start(&format!("{worker} --name {name} -- {ON_GPU} sums"), &[]));
    reknit_tests::eventually("a worker to end with NCCL's error", || {
        workers.iter().find(|worker| !lines_with(worker, "error: NCCL error 5").is_empty())
    });
    double.report(0).expect("communicators_made", 0);
}

/// Three workers that are taking steps with a state of odd sizes.
fn founders(double: &Double, cluster: &Cluster) -> [Process; 3] {
    let founders = [0, 1, 2].map(|number| double.worker(cluster, number, "--start-workers 3", "odd-state", &[]));
    founders[0].wait_for_line("stepped among 3");
    founders
}

/// Lets them end. All must have the same state, which the program has checked against its count of steps.
fn finish<'a>(double: &Double, workers: impl IntoIterator<Item = &'a Process>) {
    double.let_programs_end();
    let ends: Vec<_> = workers.into_iter().map(|worker| worker.succeed().wait_for_line("steps left")).collect();
    assert!(ends.iter().all(|end| *end == ends[0]), "{ends:?}");
}

#[test]
fn a_state_of_odd_sizes_reaches_a_joiner_in_aligned_buffers() {
    let (double, cluster) = (Double::new(), Cluster::start(REKNIT, None, ""));
    let (founders, joiner) = (founders(&double, &cluster), double.worker(&cluster, 3, "", "odd-state", &[]));
    joiner.wait_for_line("stepped among 4");
    finish(&double, founders.iter().chain([&joiner]));
    (0..4).for_each(|number| _ = double.report(number).expect("unaligned_calls", 0));
}

#[test]
fn a_joiner_receives_only_into_memory_that_its_stream_has_allocated() {
    let (double, cluster) = (Double::new(), Cluster::start(REKNIT, None, ""));
    let founders = founders(&double, &cluster);
    let joiner = double.worker(&cluster, 3, "", "odd-state", &[("DOUBLE_ALLOCATE_MS", "100")]);
    joiner.wait_for_line("stepped among 4");
    finish(&double, founders.iter().chain([&joiner]));
}

#[test]
fn a_large_state_needs_at_most_256_mib_of_staging_on_either_side() {
    let (double, cluster) = (Double::new(), Cluster::start(REKNIT, None, ""));
    let holder = double.worker(&cluster, 0, "", "large-state", &[]);
    holder.wait_for_line("stepped among 1");
    double.worker(&cluster, 1, "", "large-state", &[]).succeed();
    holder.succeed();
    let (state, staging) = (384 << 20, 256 << 20);
    let peaks = [0, 1].map(|number| double.report(number).count("peak_bytes"));
    assert!(peaks.iter().all(|peak| (state..=state + staging).contains(peak)), "{peaks:?}");
}

#[test]
fn nccl_logs_to_stdout_unless_it_is_given_a_file() {
    let double = Double::new();
    let (run, file) = (format!("run -n 2 --device cuda -- {ON_GPU} sums"), double.path("nccl.log"));
    let logged = |settings: &[_]| lines_with(double.start(&run, settings).succeed(), "NCCL version").len();
    assert_eq!(logged(&[("NCCL_DEBUG", "INFO")]), 2);
    assert_eq!(logged(&[("NCCL_DEBUG", "INFO"), ("NCCL_DEBUG_FILE", file.to_str().unwrap())]), 0);
    assert!(std::fs::read_to_string(file).unwrap().contains("NCCL version"));
}

#[test]
fn a_joiner_with_too_little_memory_fails_alone() {
    let (double, cluster) = (Double::new(), Cluster::start(REKNIT, None, ""));
    let founders = founders(&double, &cluster);
    // The program's own state takes 300,000 bytes or so, which leaves no room for the one that is sent.
    let joiner = double.worker(&cluster, 3, "", "odd-state", &[("DOUBLE_MEMORY", "400000")]);
    let error = joiner.fail();
    assert!(error.contains("out of memory"), "{error}");
    joiner.wait_for_line("has its own state");
    assert!(double.report(3).count("allocations_refused") > 0);
    finish(&double, &founders);
    (0..3).for_each(|number| _ = double.report(number).expect("allocations_refused", 0));
}
