//! What survivors do with the driver and with their communicators when a member is lost.
//!
//! The program `sums` launches two kernels in each step, so its kernels 3 and 4 are those of the second step.

use reknit_tests::{Cluster, Process};

use super::double::{Double, VERSIONS};
use super::lines_with;
use crate::REKNIT;

type Settings<'a> = &'a [(&'a str, &'a str)];

/// Three workers that run `sums`. The last is the one that a test does harm to.
struct Trio {
    others: [Process; 2],
    victim: Option<Process>,
    _cluster: Cluster,
    double: Double,
}

/// Whether the workers are on one host, or use the network.
#[derive(Clone, Copy, PartialEq)]
enum Hosts {
    One,
    Three,
}

impl Trio {
    fn start(version: &str, hosts: Hosts, others: Settings<'_>, victim: Settings<'_>) -> Trio {
        Trio::start_on(Cluster::start(REKNIT, None, ""), version, hosts, others, victim)
    }

    fn start_on(cluster: Cluster, version: &str, hosts: Hosts, others: Settings<'_>, victim: Settings<'_>) -> Trio {
        let double = Double::new();
        let start = |number: usize, own: Settings<'_>| {
            let host = if hosts == Hosts::One { "a" } else { ["a", "b", "c"][number] };
            let settings = [own, &[("DOUBLE_NCCL", version), ("NCCL_HOSTID", host)]].concat();
            double.worker(&cluster, number, "--start-workers 3", "sums", &settings)
        };
        Trio { others: [start(0, others), start(1, others)], victim: Some(start(2, victim)), _cluster: cluster, double }
    }

    /// Kills the victim once both others have counted something.
    fn kill_after(&mut self, counter: &str) {
        (0..2).for_each(|number| self.double.wait_for(number, counter));
        self.victim = None;
    }

    /// The others must finish in the processes that they began in, with every step from the second on by `members`.
    /// The program itself checks each committed sum.
    #[track_caller]
    fn finish_among(&self, members: &str) {
        let among = |step| if step == 0 { "w0,w1,w2" } else { members };
        let expected: Vec<_> = (0..6).map(|step| format!("step {step} of {}", among(step))).collect();
        for (number, worker) in self.others.iter().enumerate() {
            worker.succeed();
            self.double.report(number);
            let steps: Vec<_> = worker.stdout().into_iter().filter(|line| line.starts_with("step ")).collect();
            assert_eq!(steps, expected);
        }
    }
}

#[test]
fn a_survivor_does_not_hang_while_a_lazy_load_holds_the_drivers_lock() {
    for version in VERSIONS {
        let (load, stall) = ([("DOUBLE_LOAD_AFTER_KERNEL", "3")], [("DOUBLE_STALL_IN_KERNEL", "3")]);
        let mut trio = Trio::start(version, Hosts::One, &load, &stall);
        trio.kill_after("torch_loads");
        trio.finish_among("w0,w1");
    }
}

#[test]
fn a_thread_that_a_lazy_load_blocks_inside_an_nccl_call_is_freed() {
    let (load, stall) = ([("DOUBLE_LOAD_BEFORE_KERNEL", "4")], [("DOUBLE_STALL_IN_KERNEL", "3")]);
    let mut trio = Trio::start("22809", Hosts::One, &load, &stall);
    trio.kill_after("torch_loads");
    trio.finish_among("w0,w1");
}

#[test]
fn a_death_while_the_first_communicator_is_being_made_is_survived() {
    for version in VERSIONS {
        let mut trio = Trio::start(version, Hosts::One, &[], &[("DOUBLE_STALL_INIT", "1")]);
        trio.kill_after("communicators_alive");
        for (number, worker) in trio.others.iter().enumerate() {
            assert_eq!(lines_with(worker.succeed(), "step 0 of"), ["step 0 of w0,w1"]);
            trio.double.report(number).expect("communicators_made", 1).expect("communicators_aborted", 2);
        }
    }
}

#[test]
fn a_kernel_that_nccl_launches_during_an_abort_still_has_its_buffers() {
    for version in VERSIONS {
        let mut trio = Trio::start(version, Hosts::One, &[("DOUBLE_STALL_BEFORE_KERNEL", "4")], &[]);
        trio.kill_after("groups_stalled");
        trio.finish_among("w0,w1");
    }
}

#[test]
fn no_worker_makes_a_context_on_another_gpu() {
    for version in VERSIONS {
        let trio = Trio::start(version, Hosts::One, &[], &[("DOUBLE_DIE_IN_KERNEL", "4")]);
        trio.finish_among("w0,w1");
        // An abort on a thread with no context would make one on GPU 0, which is a violation in w1.
        trio.double.report(1).expect("communicators_aborted:w0,w1,w2", 1);
    }
}

#[test]
fn the_new_communicator_is_made_before_the_old_ones_abort_has_returned() {
    for version in VERSIONS {
        let hold = [("DOUBLE_HOLD_ABORTS_UNTIL", "2")];
        let mut trio = Trio::start(version, Hosts::One, &hold, &[("DOUBLE_STALL_IN_KERNEL", "4")]);
        // The loss comes between NCCL calls. If it catches a group call that is stuck, recovery waits for the abort.
        trio.others.iter().for_each(|worker| _ = worker.wait_for_line("launched step 1"));
        trio.victim = None;
        trio.finish_among("w0,w1");
        trio.double.report(1).expect("communicators_made", 2).expect("communicators_aborted:w0,w1,w2", 1);
    }
}

#[test]
fn an_abort_does_not_hold_up_the_thread_whose_call_it_has_broken_off() {
    let mut trio =
        Trio::start("22809", Hosts::One, &[("DOUBLE_HOLD_ABORTS_UNTIL", "1")], &[("DOUBLE_STALL_INIT", "1")]);
    trio.kill_after("communicators_alive");
    for (number, worker) in trio.others.iter().enumerate() {
        worker.succeed();
        trio.double.report(number).expect("communicators_made", 1).expect("communicators_aborted", 2);
    }
}

#[test]
fn an_abort_that_has_stopped_its_kernels_may_take_longer_than_the_watchdog_waits() {
    // The watchdog waits for twice the timeout.
    let (cluster, slow) = (Cluster::start(REKNIT, None, "--timeout 2s"), [("DOUBLE_PROXY_MS", "5000")]);
    Trio::start_on(cluster, "22809", Hosts::One, &slow, &[("DOUBLE_DIE_IN_KERNEL", "4")]).finish_among("w0,w1");
}

#[test]
fn survivors_recover_from_the_error_that_a_death_causes_on_the_network() {
    for version in VERSIONS {
        let trio = Trio::start(version, Hosts::Three, &[], &[("DOUBLE_DIE_IN_KERNEL", "4")]);
        trio.finish_among("w0,w1");
        trio.double.report(1).expect("async_errors", 1).expect("communicators_made:w0,w1", 1);
    }
}

#[test]
fn garbage_from_a_member_that_then_dies_is_not_committed() {
    let mut trio = Trio::start("22809", Hosts::One, &[], &[("DOUBLE_GARBAGE_IN_KERNEL", "4")]);
    trio.kill_after("kernels_given_garbage");
    trio.finish_among("w0,w1");
}

#[test]
fn garbage_from_a_member_that_has_met_a_network_error_is_not_committed() {
    let trio = Trio::start("22809", Hosts::Three, &[], &[("DOUBLE_FAIL_IN_KERNEL", "4")]);
    trio.finish_among("w0,w1,w2");
    trio.victim.iter().for_each(|victim| _ = victim.succeed());
    trio.double.report(2).expect("async_errors", 1);
}

#[test]
fn garbage_is_not_returned_by_a_call_outside_a_step() {
    let (double, cluster) = (Double::new(), Cluster::start(REKNIT, None, ""));
    let start = |number, kernel| {
        double.worker(&cluster, number, "--start-workers 3", "gather", &[("DOUBLE_GARBAGE_IN_KERNEL", kernel)])
    };
    let (others, victim) = ([start(1, ""), start(2, "")], start(3, "3"));
    [1, 2].into_iter().for_each(|number| double.wait_for(number, "kernels_given_garbage"));
    drop(victim);
    for worker in &others {
        assert_eq!(lines_with(worker.succeed(), "round ")[1..3], ["round 1 of w1,w2,w3", "round 2 of w1,w2"]);
    }
}

#[test]
fn a_loss_stops_the_communicators_that_had_the_member_even_if_idle_and_no_others() {
    for version in VERSIONS {
        let (double, cluster) = (Double::new(), Cluster::start(REKNIT, None, ""));
        let start = |number| double.worker(&cluster, number, "--start-workers 4", "idle", &[("DOUBLE_NCCL", version)]);
        let (survivors, victim) = ([0, 1, 2].map(start), start(3));
        victim.wait_for_line("every group has been used");
        drop(victim);
        for number in [0, 1] {
            survivors[number].wait_for_line("has recovered");
            double.wait_for(number, "communicators_aborted:w0,w1,w2,w3");
            double.wait_for(number, "communicators_aborted:w0,w1,w3");
            double.report(number).expect("communicators_made:w1,w2", number as u64).expect("aborts_begun", 2);
        }
        double.let_programs_end();
        survivors.iter().for_each(|worker| _ = worker.succeed());
    }
}

#[test]
fn a_normal_end_leaves_nothing_for_nccl_to_do_after_its_exit_handler() {
    for version in VERSIONS {
        let trio = Trio::start(version, Hosts::One, &[], &[]);
        trio.finish_among("w0,w1,w2");
        let report = trio.double.report(1);
        report.expect("exit_handlers", 1).expect("communicators_alive", 0);
    }
}
