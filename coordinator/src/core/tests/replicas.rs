//! Replicas of two, `ab`, `cd` and so on, come and go whole.

use std::time::Duration;

use expect_test::expect;
use reknit_protocol::{Ballot, Effort, Policy, ToCoordinator};

use super::script::{Script, id};

fn in_pairs(policy: Policy) -> Script {
    let mut job = Script::new(policy);
    job.replica_size = Some(2);
    job
}

fn running(founders: &str) -> Script {
    in_pairs(Policy { start: founders.len() as u32, ..Policy::default() }).start(founders)
}

#[test]
fn a_job_begins_only_with_whole_replicas() {
    let mut job = in_pairs(Policy { start: 2, ..Policy::default() });
    job.connect("ac").connect("b").store().enter("ab");
    job.expect(expect![[r#"
        ac: connect
        b: connect
          store view 1 [ab], Running
        the write lands
          log: view 1 has 2 members: a joined, b joined
          ab <- seated in view 1, last commit none
          c <- candidate
        ab: enter
          a <- plan 0.0, all take the state of a
          b <- plan 0.0, all take the state of b
    "#]]);
}

#[test]
fn the_death_of_a_rank_takes_its_replica_out_in_one_view() {
    let mut job = running("abcd");
    job.yes("ad").kill("c").store().yes("b");
    job.expect(expect![[r#"
        ad: vote yes
        c: die
          c <- close
          ab <- lost [cd]
          store view 2 [ab], Running
        the write lands
          log: view 2 has 2 members: c died, d left with c
          ab <- view 2
          d <- ReplicaDropped("the replica r1 has been dropped from job \"job\"")
          d <- close
        b: vote yes
          ab <- commit 1.0; plan 2.0
    "#]]);
}

#[test]
fn a_replica_joins_when_all_its_ranks_have_entered_and_each_fetches_for_itself() {
    let mut job = running("ab");
    job.connect("cd").enter("c").yes("ab").enter("d").yes("ab").enter("ab").store();
    job.expect(expect![[r#"
        cd: connect
          cd <- candidate
        c: enter
        ab: vote yes
          ab <- commit 1.0; plan 2.0
        d: enter
        ab: vote yes
          ab <- commit 2.0; stop at the gate
        ab: enter
          store view 2 [abcd], Running, joiners [cd]
        the write lands
          log: view 2 has 4 members: c joined, d joined
          ab <- view 2
          cd <- seated in view 2, last commit 2.0
          abcd <- plan 3.0, [cd] fetch the state, rank 1 has 0 parts
    "#]]);
}

#[test]
fn the_ranks_that_are_left_of_two_replicas_do_not_hold_the_state() {
    let mut job = running("abcd");
    job.kill("ad").wait(6_000).store();
    job.expect(expect![[r#"
        ad: die
          ad <- close
          store view 2 [], Lost("a died, b left with a, c left with d, d died")
        6s pass
          after 1s: log: waiting for the store to take view 2
        the write lands
          log: view 2 has 0 members: a died, b left with a, c left with d, d died
          log: every holder is gone, so the job has lost its state. Workers that have a checkpoint can resume it
          b <- StateLost("job \"job\" has lost its state: a died, b left with a, c left with d, d died. To start afresh under that name, run `reknit forget job --coordinator ADDR`")
          b <- close
          c <- StateLost("job \"job\" has lost its state: a died, b left with a, c left with d, d died. To start afresh under that name, run `reknit forget job --coordinator ADDR`")
          c <- close
    "#]]);
}

#[test]
fn one_rank_drains_its_replica() {
    let mut job = running("abcd");
    job.say("d", "drain", ToCoordinator::Drain).yes("abcd").enter("abcd").store();
    job.expect(expect![[r#"
        d: drain
          c <- drain
        abcd: vote yes
          abcd <- commit 1.0; stop at the gate
        abcd: enter
          store view 2 [ab], Running
        the write lands
          log: view 2 has 2 members: c was drained, d left with c
          c <- Released("drained")
          c <- close
          d <- Released("drained")
          d <- close
          ab <- view 2
          ab <- plan 2.0
    "#]]);
}

#[test]
fn a_new_leader_drops_a_replica_of_which_one_rank_is_missing() {
    let mut job = running("abcd");
    job.fail_over_after_yes_of("abcd").connect("abc").wait(6_000).store();
    job.expect(expect![[r#"
        abcd: vote yes, and a new leader takes over
        abc: connect
        6s pass
          after 20ms: log: waiting to hear from d
          after 5s: store view 2 [ab], Running
          after 6s: log: waiting for the store to take view 2
        the write lands
          log: view 2 has 2 members: c left with d, d did not answer
          ab <- seated in view 2, last commit 1.0
          c <- ReplicaDropped("the replica r1 has been dropped from job \"job\"")
          c <- close
    "#]]);
}

#[test]
fn a_worker_of_another_size_is_refused() {
    let mut job = running("ab");
    job.replica_size = None;
    job.connect("c");
    job.expect(expect![[r#"
        c: connect
          c <- Refused("c has the replica size 1, and job \"job\" has 2. Start it with --replica-size 2")
          c <- close
    "#]]);
}

#[test]
fn a_rank_that_outlives_its_replica_is_refused() {
    let mut job = running("abcd");
    job.yes("abcd").say("c", "finish", ToCoordinator::Finish).store().yes("abd").enter("abd").store();
    job.expect(expect![[r#"
        abcd: vote yes
          abcd <- commit 1.0; plan 2.0
        c: finish
          store view 2 [abd], Running
        the write lands
          log: view 2 has 3 members: c finished
          c <- Finished
          c <- close
          abd <- view 2
        abd: vote yes
          abd <- commit 2.0; stop at the gate
        abd: enter
          store view 3 [ab], Running
        the write lands
          log: view 3 has 2 members: d has outlived its replica
          d <- Refused("d goes on to another step, and the rest of its replica has finished its program")
          d <- close
          ab <- view 3
          ab <- plan 3.0
    "#]]);
}

#[test]
fn a_diverged_rank_names_its_tensors_before_it_is_dismissed() {
    let mut job = running("abcdef");
    let audited = |digest| Effort { audit: Some((digest, Duration::from_millis(1))), ..Effort::default() };
    let itemized = |digest| ToCoordinator::Itemized([("weight".into(), digest)].into());
    job.yes_with("ace", "vote yes with 1", audited(1)).yes_with("bf", "vote yes with 2", audited(2));
    job.yes_with("d", "vote yes with 3", audited(3)).store();
    job.say("d", "itemize", itemized(3)).say("b", "itemize", itemized(2));
    job.expect(expect![[r#"
        ace: vote yes with 1
        bf: vote yes with 2
        d: vote yes with 3
          log: the state of r1 has diverged before step 1, and is healed from that of r0, r2
          bd <- itemize
          cd <- diverged
          abef <- abort 1.0; stop at the gate
          store view 2 [abef], Running
        the write lands
          log: view 2 has 4 members: c has diverged, d left with c
          abef <- view 2
          c <- ReplicaDropped("the replica r1 has been dropped from job \"job\"")
          c <- close
        d: itemize
          d <- ReplicaDropped("the replica r1 has been dropped from job \"job\"")
          d <- close
        b: itemize
          log: d has differed from the others in weight. Steps since then have used its gradients. Unless its hardware is faulty, the program writes that from one worker's data: change the state only after a commit, and alike on all members
    "#]]);
}

#[test]
fn a_replica_that_was_dropped_for_its_links_backs_off_and_may_return_again() {
    let mut job = in_pairs(Policy { start: 4, min: 4, max: 4 }).start("abcd");
    let cut_off = |job: &mut Script, peer, all: &str| {
        job.vote("a", "fail on a link", Ballot::LinkFailed { peer: id(peer), error: "reset".into() }).enter(all);
        job.say("a", "cannot reach it", ToCoordinator::Probed(vec![(id(peer), "no route".into())]));
        job.say(&all[1..], "reach all", ToCoordinator::Probed(Vec::new())).store();
    };
    cut_off(&mut job, 'c', "abcd");
    job.skip();
    job.connect("op").enter("op").wait(10_100).store();
    cut_off(&mut job, 'o', "abop");
    job.expect(expect![[r#"
        op: connect
          op <- candidate
        op: enter
        10.1s pass
          after 20ms: log: paused with 2 of at least 4 workers
          after 10s: store view 3 [abop], Running, joiners [op]
        the write lands
          log: view 3 has 4 members: o joined, p joined
          ab <- view 3
          op <- seated in view 3, last commit 0.0
          abop <- plan 1.1, [op] fetch the state, rank 1 has 0 parts
        a: fail on a link
          abop <- abort 1.1; stop at the gate
        abop: enter
          abop <- probe [ao]
        a: cannot reach it
        bop: reach all
          store view 4 [ab], Running
        the write lands
          log: view 4 has 2 members: o cannot reach the others (no route), p left with o
          ab <- view 4
          o <- ReplicaDropped("the replica r1 has been dropped from job \"job\"")
          o <- close
          p <- ReplicaDropped("the replica r1 has been dropped from job \"job\"")
          p <- close
    "#]]);
}
