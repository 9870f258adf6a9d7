//! Arrivals, departures and views.

use expect_test::expect;
use reknit_protocol::{Policy, ToCoordinator};

use super::script::Script;

#[test]
fn founders_hear_nothing_until_their_view_is_stored() {
    let mut job = Script::new(Policy { start: 2, ..Policy::default() });
    job.connect("b").wait(100).connect("a").store().enter("ab");
    job.expect(expect![[r#"
        b: connect
        100ms pass
          after 20ms: log: waiting for 2 workers to start
        a: connect
          store view 1 [ab], Running
        the write lands
          log: view 1 has 2 members: a joined, b joined
          ab <- seated in view 1, last commit none
        ab: enter
          ab <- plan 0.0, all take the state of a
    "#]]);
}

#[test]
fn a_candidate_joins_at_the_gate_after_a_commit() {
    let mut job = Script::running("ab");
    job.connect("c").enter("c").yes("ab").enter("ab").store().yes("abc");
    job.expect(expect![[r#"
        c: connect
          c <- candidate
        c: enter
        ab: vote yes
          ab <- commit 1.0; stop at the gate
        ab: enter
          store view 2 [abc], Running, joiners [c]
        the write lands
          log: view 2 has 3 members: c joined
          ab <- view 2
          c <- seated in view 2, last commit 1.0
          abc <- plan 2.0, [c] fetch the state, rank 2 has 0 parts
        abc: vote yes
          abc <- commit 2.0; plan 3.0
    "#]]);
}

#[test]
fn a_candidate_that_prepares_is_admitted_only_when_it_asks_again() {
    let mut job = Script::running("ab");
    job.connect("c").enter_to_prepare("c").yes("ab").enter("ab").yes("ab");
    job.enter("c").yes("ab").enter("ab").store();
    job.expect(expect![[r#"
        c: connect
          c <- candidate
        c: enter, to prepare
        ab: vote yes
          ab <- commit 1.0; stop at the gate
        ab: enter
          c <- prepare, with the state of b
          a <- plan 2.0
          b <- plan 2.0, lend to [c]
        ab: vote yes
          ab <- commit 2.0; plan 3.0
        c: enter
        ab: vote yes
          ab <- commit 3.0; stop at the gate
        ab: enter
          store view 2 [abc], Running, joiners [c]
        the write lands
          log: view 2 has 3 members: c joined
          ab <- view 2
          c <- seated in view 2, last commit 3.0
          abc <- plan 4.0, [c] fetch the state, rank 2 has 0 parts
    "#]]);
}

#[test]
fn a_job_below_its_minimum_takes_a_candidate_unprepared() {
    let mut job = Script::new(Policy { start: 2, min: 2, max: 2 }).start("ab");
    job.kill("b").store().yes("a").enter("a").connect("c").enter_to_prepare("c").store();
    job.expect(expect![[r#"
        b: die
          b <- close
          a <- lost [b]
          store view 2 [a], Running
        the write lands
          log: view 2 has 1 member: b died
          a <- view 2
        a: vote yes
          a <- commit 1.0; stop at the gate
        a: enter
        c: connect
          c <- candidate
        c: enter, to prepare
          store view 3 [ac], Running, joiners [c]
        the write lands
          log: view 3 has 2 members: c joined
          a <- view 3
          c <- seated in view 3, last commit 1.0
          ac <- plan 2.0, [c] fetch the state, rank 1 has 0 parts
    "#]]);
}

#[test]
fn a_spare_stops_the_job_once_and_takes_the_first_free_seat() {
    let mut job = Script::new(Policy { start: 2, min: 1, max: 2 }).start("ab");
    job.connect("c").enter("c").yes("ab").enter("ab").yes("ab");
    job.kill("b").store().yes("a").enter("a").store();
    job.expect(expect![[r#"
        c: connect
          c <- candidate
        c: enter
        ab: vote yes
          ab <- commit 1.0; stop at the gate
        ab: enter
          ab <- plan 2.0
        ab: vote yes
          ab <- commit 2.0; plan 3.0
        b: die
          b <- close
          a <- lost [b]
          store view 2 [a], Running
        the write lands
          log: view 2 has 1 member: b died
          a <- view 2
        a: vote yes
          a <- commit 3.0; stop at the gate
        a: enter
          store view 3 [ac], Running, joiners [c]
        the write lands
          log: view 3 has 2 members: c joined
          a <- view 3
          c <- seated in view 3, last commit 3.0
          ac <- plan 4.0, [c] fetch the state, rank 1 has 0 parts
    "#]]);
}

#[test]
fn a_candidate_with_other_settings_is_refused() {
    let mut job = Script::running("a");
    job.connect("b").enter_with_seed("b", "2").yes("a").enter("a");
    job.expect(expect![[r#"
        b: connect
          b <- candidate
        b: enter with seed 2
        a: vote yes
          a <- commit 1.0; stop at the gate
        a: enter
          b <- Refused("b does not match job \"job\": its seed is 2 and the job's is 1. Start it with the same program and settings as the others")
          b <- close
          a <- plan 2.0
    "#]]);
}

#[test]
fn a_member_that_reconnects_comes_back_as_a_candidate() {
    let mut job = Script::running("ab");
    job.hang_up("b").connect("b").store();
    job.expect(expect![[r#"
        b: hang up
          b <- close
          a <- lost [b]
          store view 2 [a], Running
        b: connect
        the write lands
          log: view 2 has 1 member: b closed its connection
          a <- view 2
          b <- candidate
    "#]]);
}

#[test]
fn a_drained_member_is_released_only_once_that_is_stored() {
    let mut job = Script::running("ab");
    job.say("b", "drain", ToCoordinator::Drain).yes("ab").enter("ab").store();
    job.expect(expect![[r#"
        b: drain
        ab: vote yes
          ab <- commit 1.0; stop at the gate
        ab: enter
          store view 2 [a], Running
        the write lands
          log: view 2 has 1 member: b was drained
          b <- Released("drained")
          b <- close
          a <- view 2
          a <- plan 2.0
    "#]]);
}

#[test]
fn a_job_below_its_minimum_pauses() {
    let mut job = Script::new(Policy { start: 2, min: 2, max: 4 }).start("ab");
    job.kill("b").store().yes("a").enter("a").wait(100).connect("c").enter("c").store();
    job.expect(expect![[r#"
        b: die
          b <- close
          a <- lost [b]
          store view 2 [a], Running
        the write lands
          log: view 2 has 1 member: b died
          a <- view 2
        a: vote yes
          a <- commit 1.0; stop at the gate
        a: enter
        100ms pass
          after 20ms: log: paused with 1 of at least 2 workers
        c: connect
          c <- candidate
        c: enter
          store view 3 [ac], Running, joiners [c]
        the write lands
          log: view 3 has 2 members: c joined
          a <- view 3
          c <- seated in view 3, last commit 1.0
          ac <- plan 2.0, [c] fetch the state, rank 1 has 0 parts
    "#]]);
}

#[test]
fn a_slow_write_that_only_adds_joiners_is_left_behind_and_undone() {
    let mut job = Script::running("a");
    job.connect("b").enter("b").yes("a").enter("a").wait(600).yes("a").store().store();
    job.expect(expect![[r#"
        b: connect
          b <- candidate
        b: enter
        a: vote yes
          a <- commit 1.0; stop at the gate
        a: enter
          store view 2 [ab], Running, joiners [b]
        600ms pass
          after 500ms: a <- plan 2.0
        a: vote yes
          a <- commit 2.0; plan 3.0
        the write lands
          log: view 2 has 2 members: b joined
          a <- view 2
          store view 3 [a], Running
        the write lands
          log: view 3 has 1 member: b was stored too late, and waits again
          a <- view 3
    "#]]);
}

#[test]
fn a_large_job_stores_losses_that_come_close_together_as_one_view() {
    let mut job = Script::running("ABCDEFGHIJKLMNOPQRSTUVWXYZabcdef");
    job.kill("A").wait(1).kill("B").wait(5);
    job.expect(expect![[r#"
        A: die
          A <- close
          BCDEFGHIJKLMNOPQRSTUVWXYZabcdef <- lost [A]
        1ms pass
        B: die
          B <- close
          CDEFGHIJKLMNOPQRSTUVWXYZabcdef <- lost [B]
        5ms pass
          after 1.32ms: store view 2 [CDEFGHIJKLMNOPQRSTUVWXYZabcdef], Running
    "#]]);
}
