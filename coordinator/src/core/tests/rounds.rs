//! Votes, verdicts and rulings.

use expect_test::expect;
use reknit_protocol::{Ballot, CallId, Holding, Retry, ToCoordinator};

use super::script::{Script, id};

fn call_report(holding: Holding) -> ToCoordinator {
    ToCoordinator::UnresolvedCall { call: CallId::default(), members: "abc".chars().map(id).collect(), holding }
}

fn nothing() -> ToCoordinator {
    call_report(Holding::Nothing { retry: Retry::default(), failed_link: None })
}

#[test]
fn the_last_yes_commits_and_brings_the_next_plan() {
    let mut job = Script::running("abc");
    job.yes("a").yes("a").yes("b").yes("c");
    job.expect(expect![[r#"
        a: vote yes
        a: vote yes
        b: vote yes
        c: vote yes
          abc <- commit 1.0; plan 2.0
    "#]]);
}

#[test]
fn one_no_aborts_and_the_step_is_tried_again() {
    let mut job = Script::running("ab");
    job.vote("a", "vote no", Ballot::No).yes("b").enter("ab");
    job.expect(expect![[r#"
        a: vote no
          ab <- abort 1.0; stop at the gate
        b: vote yes
        ab: enter
          ab <- plan 1.1
    "#]]);
}

#[test]
fn a_verdict_waits_for_the_view_without_a_lost_member() {
    let mut job = Script::running("abc");
    job.kill("c").yes("ab").store();
    job.expect(expect![[r#"
        c: die
          c <- close
          ab <- lost [c]
          store view 2 [ab], Running
        ab: vote yes
        the write lands
          log: view 2 has 2 members: c died
          ab <- view 2
          ab <- commit 1.0; plan 2.0
    "#]]);
}

#[test]
fn a_new_leader_commits_an_attempt_that_every_holder_voted_for() {
    let mut job = Script::running("ab");
    job.fail_over_after_yes_of("ab").connect("a").connect("b").store();
    job.expect(expect![[r#"
        ab: vote yes, and a new leader takes over
        a: connect
        b: connect
          store view 2 [ab], Running
        the write lands
          log: view 2 has 2 members: recovered, with every member
          ab <- seated in view 2, last commit 1.0
    "#]]);
}

#[test]
fn a_new_leader_aborts_an_attempt_that_a_holder_did_not_vote_for() {
    let mut job = Script::running("ab");
    job.fail_over_after_yes_of("a").connect("ab").store();
    job.expect(expect![[r#"
        a: vote yes, and a new leader takes over
        ab: connect
          store view 2 [ab], Running
        the write lands
          log: view 2 has 2 members: recovered, with every member
          ab <- seated in view 2, last commit 0.0
    "#]]);
}

#[test]
fn a_new_leader_goes_on_without_a_member_that_does_not_report() {
    let mut job = Script::running("ab");
    job.fail_over_after_yes_of("a").connect("a").wait(6_000).store();
    job.expect(expect![[r#"
        a: vote yes, and a new leader takes over
        a: connect
        6s pass
          after 20ms: log: waiting to hear from b
          after 5s: store view 2 [a], Running
          after 6s: log: waiting for the store to take view 2
        the write lands
          log: view 2 has 1 member: b did not answer
          a <- seated in view 2, last commit 1.0
    "#]]);
}

#[test]
fn a_call_is_tried_again_among_the_survivors_if_one_lacks_its_result() {
    let mut job = Script::running("abc");
    job.say("a", "lack the result", nothing()).say("b", "hold the result", call_report(Holding::Result));
    job.kill("c").store();
    job.expect(expect![[r#"
        a: lack the result
          bc <- what do you have of the call?
        b: hold the result
        c: die
          c <- close
          ab <- lost [c]
          store view 2 [ab], Running
        the write lands
          log: view 2 has 2 members: c died
          ab <- view 2
          ab <- try 1 of the call, among [ab]
    "#]]);
}

#[test]
fn a_call_commits_if_every_survivor_holds_its_result() {
    let mut job = Script::running("abc");
    job.kill("c").say("ab", "hold the result", call_report(Holding::Result)).store();
    job.expect(expect![[r#"
        c: die
          c <- close
          ab <- lost [c]
          store view 2 [ab], Running
        ab: hold the result
          b <- what do you have of the call?
        the write lands
          log: view 2 has 2 members: c died
          ab <- view 2
          ab <- the call commits
    "#]]);
}
