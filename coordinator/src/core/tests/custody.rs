//! Whether the state is safe, and what the job does when it is not.

use std::time::Duration;

use expect_test::expect;
use reknit_protocol::{Effort, Policy, ToCoordinator};

use super::script::Script;

fn audited(digest: u64) -> Effort {
    Effort { audit: Some((digest, Duration::from_millis(1))), ..Effort::default() }
}

#[test]
fn a_joiner_does_not_keep_the_state_alive() {
    let mut job = Script::running("a");
    job.connect("b").enter("b").yes("a").enter("a").store().kill("a").wait(6_000).store();
    job.expect(expect![[r#"
        b: connect
          b <- candidate
        b: enter
        a: vote yes
          a <- commit 1.0; stop at the gate
        a: enter
          store view 2 [ab], Running, joiners [b]
        the write lands
          log: view 2 has 2 members: b joined
          a <- view 2
          b <- seated in view 2, last commit 1.0
          ab <- plan 2.0, [b] fetch the state, rank 1 has 0 parts
        a: die
          a <- close
          b <- lost [a]
          store view 3 [], Lost("a died, b did not hold the state yet")
        6s pass
          after 1s: log: waiting for the store to take view 3
        the write lands
          log: view 3 has 0 members: a died, b did not hold the state yet
          log: every holder is gone, so the job has lost its state. Workers that have a checkpoint can resume it
          b <- StateLost("job \"job\" has lost its state: a died, b did not hold the state yet. To start afresh under that name, run `reknit forget job --coordinator ADDR`")
          b <- close
    "#]]);
}

#[test]
fn a_joiner_is_a_holder_from_its_first_commit() {
    let mut job = Script::running("a");
    job.connect("b").enter("b").yes("a").enter("a").store().yes("ab").kill("a").store();
    job.expect(expect![[r#"
        b: connect
          b <- candidate
        b: enter
        a: vote yes
          a <- commit 1.0; stop at the gate
        a: enter
          store view 2 [ab], Running, joiners [b]
        the write lands
          log: view 2 has 2 members: b joined
          a <- view 2
          b <- seated in view 2, last commit 1.0
          ab <- plan 2.0, [b] fetch the state, rank 1 has 0 parts
        ab: vote yes
          ab <- commit 2.0; plan 3.0
        a: die
          a <- close
          b <- lost [a]
          store view 3 [b], Running
        the write lands
          log: view 3 has 1 member: a died
          b <- view 3
    "#]]);
}

#[test]
fn the_view_stays_while_the_last_holder_may_come_back() {
    let mut job = Script::running("a");
    job.hang_up("a").wait(1_000).connect("a").store();
    job.expect(expect![[r#"
        a: hang up
          a <- close
        1s pass
          after 20ms: log: waiting to hear from a
        a: connect
          store view 2 [a], Running
        the write lands
          log: view 2 has 1 member: recovered, with every member
          a <- seated in view 2, last commit 0.0
    "#]]);
}

#[test]
fn the_last_holder_saves_before_it_is_drained() {
    let mut job = Script::new(Policy::default());
    job.has_checkpoint_directories = true;
    let mut job = job.start("a");
    job.say("a", "drain", ToCoordinator::Drain).yes("a").enter("a").save_and_enter('a').store();
    job.expect(expect![[r#"
        a: drain
        a: vote yes
          a <- commit 1.0; stop at the gate
        a: enter
          a <- save among [a]
        a: save and enter
          store view 2 [], Lost("a was drained"), suspended
        the write lands
          log: view 2 has 0 members: a was drained
          a <- Released("drained")
          a <- close
    "#]]);
}

#[test]
fn the_last_holder_stays_until_a_successor_has_the_state() {
    let mut job = Script::running("a");
    job.connect("b").enter("b").say("a", "drain", ToCoordinator::Drain).yes("a").enter("a").store();
    job.yes("ab").enter("ab").store();
    job.expect(expect![[r#"
        b: connect
          b <- candidate
        b: enter
        a: drain
        a: vote yes
          a <- commit 1.0; stop at the gate
        a: enter
          store view 2 [ab], Running, joiners [b]
        the write lands
          log: view 2 has 2 members: b joined
          a <- view 2
          b <- seated in view 2, last commit 1.0
          ab <- plan 2.0, [b] fetch the state, rank 1 has 0 parts
        ab: vote yes
          ab <- commit 2.0; stop at the gate
        ab: enter
          store view 3 [b], Running
        the write lands
          log: view 3 has 1 member: a was drained
          a <- Released("drained")
          a <- close
          b <- view 3
          b <- plan 3.0
    "#]]);
}

#[test]
fn founders_wait_for_the_one_whose_state_the_job_begins_from() {
    let mut job = Script::new(Policy { start: 2, ..Policy::default() });
    job.connect("ab").store().kill("a").store().enter("b").wait(61_000).store();
    job.expect(expect![[r#"
        ab: connect
          store view 1 [ab], Running
        the write lands
          log: view 1 has 2 members: a joined, b joined
          ab <- seated in view 1, last commit none
        a: die
          a <- close
          b <- lost [a]
          store view 2 [b], Running
        the write lands
          log: view 2 has 1 member: a died
          b <- view 2
        b: enter
        61s pass
          after 20ms: log: waiting for a, whose state the job begins from and no other founder has
          after 60s: store view 3 [], Failed("a was lost before the first step, and no other founder has its state, which the job begins from. Let it restart, or give all founders the same state")
          after 61s: log: waiting for the store to take view 3
        the write lands
          log: view 3 has 0 members: b was stopped
          log: the job has failed: a was lost before the first step, and no other founder has its state, which the job begins from. Let it restart, or give all founders the same state
          b <- StateLost("a was lost before the first step, and no other founder has its state, which the job begins from. Let it restart, or give all founders the same state")
          b <- close
    "#]]);
}

#[test]
fn a_holder_that_has_diverged_is_dropped_and_waited_for() {
    let mut job = Script::running("abc");
    job.yes_with("ab", "vote yes with digest 1", audited(1)).yes_with("c", "vote yes with digest 2", audited(2));
    job.store().enter("ab").enter("c").store();
    job.expect(expect![[r#"
        ab: vote yes with digest 1
        c: vote yes with digest 2
          log: the state of c has diverged before step 1, and is healed from that of a, b
          ac <- itemize
          c <- diverged
          ab <- abort 1.0; stop at the gate
          store view 2 [ab], Running
        the write lands
          log: view 2 has 2 members: c has diverged
          ab <- view 2
          c <- candidate
        ab: enter
        c: enter
          store view 3 [abc], Running, joiners [c]
        the write lands
          log: view 3 has 3 members: c joined
          ab <- view 3
          c <- seated in view 3, last commit 0.0
          abc <- plan 1.1, [c] fetch the state, rank 2 has 0 parts
    "#]]);
}

#[test]
fn the_wait_for_a_holder_that_has_diverged_ends() {
    let mut job = Script::running("ab");
    job.yes_with("a", "vote yes with digest 1", audited(1)).yes_with("b", "vote yes with digest 2", audited(2));
    job.store().enter("a").wait(6_000);
    job.expect(expect![[r#"
        a: vote yes with digest 1
        b: vote yes with digest 2
          log: the state of b has diverged before step 1, and is healed from that of a. There is no majority, so the lower rank prevails
          ab <- itemize
          b <- diverged
          a <- abort 1.0; stop at the gate
          store view 2 [a], Running
        the write lands
          log: view 2 has 1 member: b has diverged
          a <- view 2
          b <- candidate
        a: enter
        6s pass
          after 5s: a <- plan 1.1
    "#]]);
}
