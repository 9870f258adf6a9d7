//! Silence, waits, broken links and poison.

use std::collections::BTreeMap;

use expect_test::expect;
use reknit_protocol::{Attempt, Awaited, Ballot, Blocked, CallId, Policy, Scope, Step, Term, ToCoordinator};

use super::script::{Script, id};

/// A wait between steps, in a call that no other member has made. Calls with different `number`s are in different scopes.
fn wait_in(what: &str, number: u32) -> ToCoordinator {
    wait_in_scope(what, Scope { attempt: Attempt { number, ..Attempt::default() }, after: true })
}

fn wait_in_scope(what: &str, scope: Scope) -> ToCoordinator {
    let call = CallId { scope, ..CallId::default() };
    ToCoordinator::Blocked(Some(Blocked {
        what: what.into(),
        awaited: Awaited::Call(call),
        members: None,
        entered: Some(BTreeMap::from([((call.scope, call.lane), 1)])),
        since: Scope::default(),
    }))
}

#[test]
fn workers_that_fall_silent_within_a_heartbeat_are_dropped_together() {
    let mut job = Script::running("abc");
    job.freeze("b").wait(500).freeze("c").wait(6_000).store();
    job.expect(expect![[r#"
        b: freeze
        500ms pass
        c: freeze
        6s pass
          after 5s: bc <- close
          after 5s: a <- lost [bc]
          after 5s: store view 2 [a], Running
          after 6s: log: waiting for the store to take view 2
        the write lands
          log: view 2 has 1 member: b was silent for 5s, c was silent for 5s
          a <- view 2
    "#]]);
}

#[test]
fn a_pause_of_the_coordinator_counts_against_nobody() {
    let mut job = Script::running("ab");
    job.freeze("b").pause(30_000).wait(6_000);
    job.expect(expect![[r#"
        b: freeze
        the coordinator is paused for 30s
        6s pass
          after 5s: b <- close
          after 5s: a <- lost [b]
          after 5s: store view 2 [a], Running
          after 6s: log: waiting for the store to take view 2
    "#]]);
}

#[test]
fn a_member_that_keeps_others_waiting_is_named_and_then_dropped() {
    let mut job = Script::running("ab");
    job.say("a", "wait in barrier", wait_in("barrier", 0)).wait(61_000).store();
    job.expect(expect![[r#"
        a: wait in barrier
        61s pass
          after 5s: log: waiting for b: not yet in barrier
          after 60s: b <- close
          after 60s: a <- lost [b]
          after 60s: store view 2 [a], Running
          after 61s: log: waiting for the store to take view 2
        the write lands
          log: view 2 has 1 member: b kept the others waiting for 60s
          a <- view 2
    "#]]);
}

#[test]
fn a_member_that_works_for_all_has_no_deadline() {
    let mut job = Script::running("ab");
    job.say("b", "begin a once", ToCoordinator::Busy(Some("runs a once".into())));
    job.say("a", "wait in once", wait_in("once", 0)).wait(100_000);
    job.say("b", "end the once", ToCoordinator::Busy(None)).wait(61_000);
    job.expect(expect![[r#"
        b: begin a once
        a: wait in once
        100s pass
          after 5s: log: waiting for b, which runs a once
        b: end the once
        61s pass
          after 5s: log: waiting for b: not yet in once
          after 60s: b <- close
          after 60s: a <- lost [b]
          after 60s: store view 2 [a], Running
          after 61s: log: waiting for the store to take view 2
    "#]]);
}

#[test]
fn a_cycle_of_waits_becomes_an_error() {
    let mut job = Script::running("ab");
    job.say("a", "wait in barrier", wait_in("barrier", 0)).say("b", "wait in gather", wait_in("gather", 1)).wait(100);
    job.expect(expect![[r#"
        a: wait in barrier
        b: wait in gather
        100ms pass
          after 20ms: ab <- a cycle of waits: a waits in barrier for b; b waits in gather for a. Members must make the same calls, in the same order across groups
    "#]]);
}

#[test]
fn a_member_that_has_not_heard_of_an_abort_is_in_no_cycle() {
    let (mut job, attempt) = (Script::running("ab"), Attempt { term: Term(1), step: Step(1), number: 0 });
    job.vote("a", "vote no", Ballot::No);
    job.say("a", "wait after the step", wait_in_scope("barrier", Scope { attempt, after: true }));
    job.say("b", "wait in the step", wait_in_scope("gather", Scope { attempt, after: false })).wait(100);
    job.expect(expect![[r#"
        a: vote no
          ab <- abort 1.0; stop at the gate
        a: wait after the step
        b: wait in the step
        100ms pass
    "#]]);
}

#[test]
fn the_member_with_most_broken_links_is_dropped_and_may_return_later() {
    let mut job = Script::new(Policy { start: 3, min: 3, max: 3 }).start("abc");
    job.vote("a", "fail on the link to b", Ballot::LinkFailed { peer: id('b'), error: "reset".into() }).enter("abc");
    job.say("ac", "cannot reach b", ToCoordinator::Probed(vec![(id('b'), "no route".into())]));
    job.say("b", "reach all", ToCoordinator::Probed(Vec::new())).store().enter("b").wait(10_100);
    job.expect(expect![[r#"
        a: fail on the link to b
          abc <- abort 1.0; stop at the gate
        abc: enter
          abc <- probe [ab]
        ac: cannot reach b
        b: reach all
          store view 2 [ac], Running
        the write lands
          log: view 2 has 2 members: b cannot reach the others (no route)
          ac <- view 2
          b <- candidate
        b: enter
        10.1s pass
          after 20ms: log: paused with 2 of at least 3 workers
          after 10s: store view 3 [acb], Running, joiners [b]
    "#]]);
}

#[test]
fn a_holder_that_is_back_from_a_partition_before_its_links_is_not_refused_as_a_newcomer_is() {
    let mut job = Script::new(Policy { start: 3, min: 3, max: 3 }).start("abc");
    job.freeze("c").wait(6_000).store().vote("ab", "vote no", Ballot::No).enter("ab");
    let join_without_links = |job: &mut Script, name: char| {
        let (joiner, all) = (name.to_string(), format!("ab{name}"));
        job.connect(&joiner).enter(&joiner).store();
        job.vote("a", "fail on a link", Ballot::LinkFailed { peer: id(name), error: "reset".into() }).enter(&all);
        job.say("ab", "cannot reach it", ToCoordinator::Probed(vec![(id(name), "no route".into())]));
        job.skip();
        job.say(&joiner, "reach all", ToCoordinator::Probed(Vec::new())).store();
    };
    join_without_links(&mut job, 'c');
    job.expect(expect![[r#"
        c: reach all
          store view 4 [ab], Running
        the write lands
          log: view 4 has 2 members: c cannot reach the others (no route)
          ab <- view 4
          c <- candidate
    "#]]);
    join_without_links(&mut job, 'd');
    job.expect(expect![[r#"
        d: reach all
          store view 6 [ab], Running
        the write lands
          log: view 6 has 2 members: d cannot reach the others
          d <- Refused("d was dropped because its links to other workers keep failing (no route). Check --advertise, --transport and the network between the workers")
          d <- close
          ab <- view 6
    "#]]);
}

#[test]
fn a_micro_batch_that_kills_two_of_three_holders_stops_the_job() {
    let mut job = Script::running("abc");
    let take = || ToCoordinator::Taking(Some((0, 3)));
    job.say("a", "take micro-batch 0", take()).kill("a").store().vote("b", "vote no", Ballot::No).enter("bc");
    job.say("c", "take micro-batch 0", take()).kill("c").store().vote("b", "vote no", Ballot::No).enter("b").store();
    job.expect(expect![[r#"
        a: take micro-batch 0
        a: die
          a <- close
          bc <- lost [a]
          store view 2 [bc], Running
        the write lands
          log: view 2 has 2 members: a died
          bc <- view 2
        b: vote no
          bc <- abort 1.0; stop at the gate
        bc: enter
          bc <- plan 1.1, rank 0 has 0 parts
        c: take micro-batch 0
        c: die
          c <- close
          b <- lost [c]
          store view 3 [b], Running
        the write lands
          log: view 3 has 1 member: c died
          b <- view 3
        b: vote no
          b <- abort 1.1; stop at the gate
        b: enter
          store view 4 [], Failed("a, c died, one after another, with micro-batch 0 of step 1 of loop 0")
        the write lands
          log: view 4 has 0 members: b was stopped
          log: the job has failed: a, c died, one after another, with micro-batch 0 of step 1 of loop 0
          b <- Poisoned { batch: 0, victims: "a, c" }
          b <- close
    "#]]);
}
