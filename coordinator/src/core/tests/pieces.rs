//! Sharded state. A layout lists the keepers of each piece.

use expect_test::expect;
use reknit_protocol::{Policy, ToCoordinator};

use super::script::Script;

const RING: [&str; 3] = ["ab", "bc", "ca"];

/// A job of three that has the plan of step 2.
fn sharded(layout: &[&str]) -> Script {
    let mut job = Script::new(Policy { start: 3, ..Policy::default() });
    job.has_checkpoint_directories = true;
    let mut job = job.start("abc");
    job.keep("abc", layout).skip();
    job
}

#[test]
fn a_death_that_leaves_each_piece_a_keeper_costs_the_attempt() {
    let mut job = sharded(&RING);
    job.kill("c").store().keep("ab", &["ab"; 3]).kill("a").store();
    job.expect(expect![[r#"
        c: die
          c <- close
          ab <- lost [c]
          store view 2 [ab], Running
        the write lands
          log: view 2 has 2 members: c died
          ab <- view 2
        ab: offer ["ab", "ab", "ab"]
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
fn the_loss_of_a_piece_ends_the_run() {
    let mut job = sharded(&RING);
    job.kill("bc").connect("a").wait(100).store();
    job.expect(expect![[r#"
        bc: die
          bc <- close
          a <- lost [bc]
          a <- close
        a: connect
          store view 2 [], Lost("b died, c died, and 1 of the 3 pieces of sharded state have no other keeper")
        100ms pass
        the write lands
          log: view 2 has 0 members: a cannot go on without the lost pieces, b died, c died
          log: b died, c died, and 1 of the 3 pieces of sharded state have no other keeper, so the job has lost its state. It goes back to its checkpoint, and fails if it has none
          a <- candidate
          store view 3 [a], Running
    "#]]);
}

#[test]
fn an_attempt_that_would_leave_a_piece_only_with_the_dead_does_not_commit() {
    let mut job = sharded(&["a", "b", "b"]);
    job.keep("c", &["a", "b", "c"]).kill("c").keep("ab", &["a", "b", "c"]).store();
    job.expect(expect![[r#"
        c: offer ["a", "b", "c"]
        c: vote yes
        c: die
          c <- close
          ab <- lost [c]
          store view 2 [ab], Running
        ab: offer ["a", "b", "c"]
        ab: vote yes
        the write lands
          log: view 2 has 2 members: c died
          ab <- view 2
          ab <- abort 2.0; stop at the gate
    "#]]);
}

#[test]
fn a_keeper_that_drains_stays_until_its_pieces_are_elsewhere() {
    let mut job = sharded(&["a", "b", "c"]);
    job.say("c", "drain", ToCoordinator::Drain).yes("abc").enter("abc");
    job.keep("abc", &["a", "b", "a"]).enter("abc").store();
    job.expect(expect![[r#"
        c: drain
        abc: vote yes
          abc <- commit 2.0; stop at the gate
        abc: enter
          abc <- plan 3.0, [c] hand their pieces over
        abc: offer ["a", "b", "a"]
        abc: vote yes
          abc <- commit 3.0; stop at the gate
        abc: enter
          store view 2 [ab], Running
        the write lands
          log: view 2 has 2 members: c was drained
          c <- Released("drained")
          c <- close
          ab <- view 2
          ab <- plan 4.0
    "#]]);
}

#[test]
fn keepers_that_all_drain_write_a_checkpoint_together() {
    let mut job = sharded(&RING);
    job.say("abc", "drain", ToCoordinator::Drain).yes("abc").enter("abc");
    job.save_and_enter('a').save_and_enter('b').save_and_enter('c').store();
    job.expect(expect![[r#"
        abc: drain
        abc: vote yes
          abc <- commit 2.0; stop at the gate
        abc: enter
          abc <- save among [abc]
        a: save and enter
        b: save and enter
        c: save and enter
          store view 2 [], Lost("a was drained, b was drained, c was drained"), suspended
        the write lands
          log: view 2 has 0 members: a was drained, b was drained, c was drained
          a <- Released("drained")
          a <- close
          b <- Released("drained")
          b <- close
          c <- Released("drained")
          c <- close
    "#]]);
}

#[test]
fn a_new_leader_learns_the_pieces_that_an_adopted_commit_has_moved() {
    let mut job = sharded(&["a", "b", "b"]);
    job.keep("ac", &["c", "a", "a"]).kill("b").fail_over_after_yes_of("ac").connect("ac").wait(6_000).store();
    job.expect(expect![[r#"
        ac: offer ["c", "a", "a"]
        ac: vote yes
        b: die
          b <- close
          ac <- lost [b]
          ac <- close
        ac: vote yes, and a new leader takes over
        ac: connect
        6s pass
          after 20ms: log: waiting to hear from b
          after 5s: store view 2 [ac], Running
          after 6s: log: waiting for the store to take view 2
        the write lands
          log: view 2 has 2 members: b did not answer
          ac <- seated in view 2, last commit 2.0
    "#]]);
}
