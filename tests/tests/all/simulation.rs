//! The cores and the workers' rounds in simulation. Every event of every run is checked against promises 1, 5 and 7.

use reknit_coordinator::Fate;
use reknit_protocol::{Ballot, Entry, Position, Term, ToCoordinator, ViewId};
use reknit_tests::sim::{HOSTS, Sim, TIMEOUTS, run_seed};
use reknit_worker::Error;

const A: usize = 0;
const B: usize = 1;

#[test]
fn random_faults_break_no_promise() {
    let run =
        |seed| std::panic::catch_unwind(|| run_seed(seed)).unwrap_or_else(|_| panic!("replay with `simulate {seed}`"));
    let endings: Vec<_> = (0..4000).map(run).collect();
    // The runs must be hard enough to mean something.
    let survived_much = endings.iter().filter(|ending| ending.complete && ending.leaders > 2 && ending.views > 6);
    assert!(survived_much.count() > 300);
    assert!(endings.iter().filter(|ending| !ending.complete).count() > 100);
    assert!(endings.iter().filter(|ending| ending.complete && ending.restores > 0).count() > 30);
    assert!(endings.iter().filter(|ending| ending.complete && ending.probes > 0).count() > 100);
    assert!(endings.iter().filter(|ending| ending.complete && ending.divergences > 0).count() > 100);
    let sharded = || endings.iter().filter(|ending| ending.complete && ending.copies > 0);
    assert!(sharded().filter(|ending| ending.restores == 0 && ending.views > 4).count() > 50);
    assert!(sharded().filter(|ending| ending.restores > 0).count() > 20);
}

/// Each fault comes at a random moment, once the pieces have all their copies again. The job has no checkpoints.
#[test]
fn with_two_copies_any_worker_or_host_may_die_or_drain_at_any_moment() {
    for seed in 0..600 {
        let mut random = fastrand::Rng::with_seed(seed);
        let mut sim = Sim::sharded(&["a", "b", "c", "d", "e", "f"], 40, false, 2);
        for turn in 0..3 {
            let steps = sim.ledger.history.len();
            sim.run_until(|sim| {
                let members = &sim.record.view.members;
                let live = || sim.workers.iter().filter(|worker| worker.alive && worker.core.view().is_some());
                let is_settled = live().count() == members.len() && sim.ledger.history.len() > steps + 2;
                is_settled && live().all(|worker| worker.pieces.have_all_copies(members))
            });
            if random.bool() {
                sim.start(&format!("j{turn}"));
            }
            for _ in 0..random.usize(..400) {
                random.choice(sim.moves()).map(|next| sim.perform(next));
            }
            let live: Vec<_> = (0..sim.workers.len()).filter(|&worker| sim.workers[worker].alive).collect();
            let victim = live[random.usize(..live.len())];
            match random.u8(..3) {
                0 if turn == 0 => {
                    live.iter()
                        .filter(|&one| one % HOSTS == victim % HOSTS)
                        .for_each(|&one| sim.kill(one, random.bool()));
                }
                1 => sim.workers[victim].core.drain(),
                _ => sim.kill(victim, random.bool()),
            }
            if random.u8(..3) == 0 {
                sim.crash_leader();
            }
        }
        sim.run_until(|sim| sim.has_ended());
        assert_eq!(sim.record.fate, Fate::Complete, "seed {seed}");
    }
}

/// It has voted yes, and has not heard of the abort.
#[test]
fn a_joiner_alone_does_not_commit_an_attempt() {
    assert!(run_seed(742_297).leaders > 1);
}

/// A keeper is dropped for its links at a gate at which a joiner waits.
#[test]
fn a_join_does_not_hide_a_loss_of_pieces() {
    assert_eq!(run_seed(31_346).copies, 1);
}

/// In the first three, a worker loses its seat in a stuck call, and has another before its program has noticed. In the
/// fourth, a new leader is answered just after a long wait for a verdict. In the fifth, a member is slow to hear of an abort.
/// In the last, the survivors of lost pieces found a new run before one of them has heard of the loss.
#[test]
fn a_wait_that_is_over_makes_no_cycle() {
    for seed in [34_368, 156_735, 303_476, 377_837, 839_023, 39_806] {
        assert!(run_seed(seed).views > 1);
    }
}

/// Both members lose their links while one waits for a ruling on a call, and both come back.
#[test]
fn a_member_that_is_back_is_not_left_out_of_a_retry() {
    for seed in 0..3000 {
        let (mut sim, mut random) = (Sim::new(&["a", "b", "c"], 4), fastrand::Rng::with_seed(seed));
        sim.workers.iter_mut().for_each(|worker| worker.calls = true);
        sim.run_until(|sim| sim.workers[A].index == 1);
        for victim in [2, A, B] {
            for _ in 0..random.usize(..25) {
                random.choice(sim.moves()).map(|next| sim.perform(next));
            }
            if victim == 2 { sim.kill(victim, true) } else { sim.hang_up(victim) }
        }
        finish(&mut sim);
    }
}

/// A request for a plan arrives from a membership that has ended.
#[test]
fn an_entry_from_an_earlier_seat_does_not_open_the_gate() {
    let mut sim = Sim::new(&["a", "b"], 4);
    sim.run_until(|sim| sim.workers[B].index == 1);
    sim.workers[B].vetoes = true;
    sim.run_until(|sim| sim.workers[B].has_voted());
    let aborted = sim.workers[B].attempt;
    sim.workers[B].frozen = true;
    let entry = Entry { position: Position { loop_number: 0, index: 1 }, settings: Default::default() };
    let (since, trail) = (Some(ViewId(0)), Default::default());
    sim.forge(B, ToCoordinator::Enter { entry, since, saved: None, trail, first_state: None, prepares: false });
    sim.settle();
    assert_eq!(sim.workers[A].attempt, aborted);
    sim.workers[B].frozen = false;
    finish(&mut sim);
}

#[test]
fn a_seed_replays() {
    assert!((0..20).all(|seed| run_seed(seed) == run_seed(seed)));
}

fn finish(sim: &mut Sim) {
    sim.run_until(|sim| sim.has_ended() && sim.workers.iter().all(|worker| !worker.alive));
    assert_eq!(sim.record.fate, Fate::Complete);
}

/// Both vote yes on `step`, and only A hears that it has committed.
fn commit_heard_by_a_alone(sim: &mut Sim, step: u64) {
    sim.run_until(|sim| sim.workers[B].has_voted() && sim.workers[B].index == step);
    (sim.workers[B].deaf, sim.workers[B].frozen) = (true, true);
    sim.run_until(|sim| sim.workers[A].index == step + 1);
    assert_eq!(sim.workers[B].index, step);
}

fn fail_over(sim: &mut Sim) {
    sim.crash_leader();
    sim.hang_up(B);
    (sim.workers[B].deaf, sim.workers[B].frozen) = (false, false);
    sim.elect();
}

#[test]
fn a_commit_that_only_one_heard_outlives_a_later_abort_and_the_leader() {
    let mut sim = Sim::new(&["a", "b"], 3);
    commit_heard_by_a_alone(&mut sim, 0);
    sim.workers[A].vetoes = true;
    sim.settle();
    assert_eq!(sim.workers[A].attempt.map(|attempt| attempt.step.0), Some(1));
    assert!(sim.workers[A].core.is_aborted());

    fail_over(&mut sim);
    sim.run_until(|sim| sim.workers[B].index == 1);
    assert_eq!(sim.workers[B].state, sim.workers[A].state);
    assert_eq!((sim.ledger.history[&0].0.term, sim.members()), (Term(1), vec!["a", "b"]));
    finish(&mut sim);
}

#[test]
fn a_worker_on_an_old_plan_has_its_frames_and_its_vote_refused() {
    let mut sim = Sim::new(&["a", "b", "c"], 2);
    const C: usize = 2;
    sim.run_until(|sim| sim.workers[B].attempt.is_some());
    let old = sim.workers[B].attempt.unwrap();
    (sim.workers[B].frozen, sim.workers[B].cut) = (true, true);
    sim.crash_leader();
    sim.elect();
    sim.run_until(|sim| sim.workers[A].attempt.is_some_and(|attempt| attempt.term == Term(2)));
    assert_eq!((sim.members(), sim.workers[A].attempt.unwrap().step), (vec!["a", "c"], old.step));

    // B sends the frames of the old plan, and then a yes vote on it, while the new attempt waits for C.
    (sim.workers[C].frozen, sim.workers[B].frozen) = (true, false);
    sim.settle();
    sim.workers[B].cut = false;
    sim.settle();
    let ballot = Ballot::Yes { position: Position::default(), settings: 0, effort: Default::default() };
    sim.forge(B, ToCoordinator::Vote { attempt: old, ballot });
    sim.settle();
    assert!(sim.ledger.history.is_empty() && !sim.workers[A].has_voted());

    sim.workers[C].frozen = false;
    finish(&mut sim);
    assert_eq!(sim.ledger.history[&0].0.term, Term(2));
}

#[test]
fn a_stored_joiner_does_not_veto_a_commit_that_only_a_dead_worker_heard() {
    let mut sim = Sim::new(&["a", "b"], 4);
    commit_heard_by_a_alone(&mut sim, 1);
    let (heard, joiner) = (sim.workers[A].state, sim.start("j"));
    sim.settle();
    // The gate admits nobody while a member has not heard the last commit, so the joiner is stored by hand.
    assert_eq!(sim.members(), ["a", "b"]);
    sim.store_joiner(joiner);
    sim.kill(A, false);
    fail_over(&mut sim);

    sim.run_until(|sim| sim.workers[B].index == 2);
    assert_eq!((sim.workers[B].state, sim.ledger.history[&1].0.term), (heard, Term(1)));
    finish(&mut sim);
    assert_eq!(sim.workers[joiner].state, sim.workers[B].state);
}

/// A job whose only holder, A, has gone silent just as a joiner was stored and the leader died.
fn only_a_joiner_answers() -> (Sim, usize) {
    let mut sim = Sim::new(&["a"], 200);
    sim.run_until(|sim| sim.workers[A].index == 2);
    let joiner = sim.start("j");
    sim.run_until(|sim| sim.members() == ["a", "j"]);
    sim.workers[A].frozen = true;
    sim.crash_leader();
    sim.elect();
    let committed = sim.ledger.history.len();
    sim.pass(TIMEOUTS.step / 2);
    assert_eq!((sim.members(), sim.ledger.history.len()), (vec!["a", "j"], committed));
    assert_eq!(sim.workers[joiner].attempt, None);
    (sim, joiner)
}

#[test]
fn a_leader_that_hears_only_a_joiner_waits_for_a_holder() {
    let (mut sim, joiner) = only_a_joiner_answers();
    sim.workers[A].frozen = false;
    finish(&mut sim);
    assert_eq!((sim.workers[joiner].index, sim.workers[joiner].state), (200, sim.workers[A].state));
}

#[test]
fn a_leader_that_hears_only_a_joiner_fails_the_job_in_the_end() {
    let (mut sim, joiner) = only_a_joiner_answers();
    sim.run_until(|sim| !sim.workers[joiner].alive);
    assert!(matches!(sim.record.fate, Fate::Lost(_)));
    assert!(
        matches!(sim.workers[joiner].core.end(), Some(Err(Error::StateLost(text))) if text.contains("reknit forget"))
    );
    assert_eq!(sim.workers[joiner].attempt, None);
}

#[test]
fn a_worker_that_returns_at_the_same_step_number_takes_the_others_state() {
    let mut sim = Sim::new(&["a", "b"], 5);
    commit_heard_by_a_alone(&mut sim, 1);
    (sim.workers[A].frozen, sim.workers[A].cut) = (true, true);
    // Whatever A holds from here on must count for nothing.
    (sim.workers[A].state, sim.workers[A].vetoes) = (0, true);
    fail_over(&mut sim);
    sim.run_until(|sim| sim.workers[B].index == 2);
    sim.workers[B].frozen = true;
    assert_eq!((sim.members(), sim.workers[A].index), (vec!["b"], 2));

    (sim.workers[A].frozen, sim.workers[A].cut) = (false, false);
    sim.settle();
    sim.workers[B].frozen = false;
    sim.run_until(|sim| sim.workers[A].index == 3);
    assert_eq!((sim.members(), sim.workers[A].state), (vec!["b", "a"], sim.ledger.history[&2].1));
    finish(&mut sim);
}

#[test]
fn a_job_keeps_its_last_holder_through_a_long_partition() {
    let mut sim = Sim::new(&["a"], 50);
    sim.run_until(|sim| sim.workers[A].index == 3);
    sim.workers[A].cut = true;
    sim.pass(TIMEOUTS.silence * 4);
    assert_eq!(sim.members(), ["a"]);
    sim.workers[A].cut = false;
    finish(&mut sim);
}

#[test]
fn a_joiner_does_not_hold_up_a_job_whose_store_has_just_gone() {
    let mut sim = Sim::new(&["a", "b"], 400);
    sim.run_until(|sim| sim.workers[A].index == 2);
    sim.set_outage(true, false);
    let joiner = sim.start("j");
    sim.run_until(|sim| sim.workers[A].index == 100);
    assert_eq!(sim.workers[joiner].attempt, None);
    sim.set_outage(false, true);
    finish(&mut sim);
    assert_eq!((sim.workers[joiner].index, sim.workers[joiner].state), (400, sim.workers[A].state));
}

#[test]
fn a_holder_that_thaws_after_a_restore_takes_the_new_history() {
    let mut sim = Sim::with_checkpoints(&["a"], 400, true);
    sim.run_until(|sim| sim.workers[A].index == 7);
    (sim.workers[A].frozen, sim.workers[A].cut) = (true, true);
    let (lost, heir) = (sim.ledger.history[&6], sim.start("heir"));
    sim.run_until(|sim| sim.workers[heir].index == 8);
    assert!(sim.ledger.restores == 1 && sim.ledger.history[&6] != lost);
    (sim.workers[A].frozen, sim.workers[A].cut) = (false, false);
    sim.tick();
    finish(&mut sim);
    assert_eq!(sim.workers[A].state, sim.workers[heir].state);
}

fn at_work(size: usize, durable: bool) -> Sim {
    let mut sim = Sim::with_checkpoints(&["a", "b", "c", "d", "e", "f", "g", "h"][..size], 9, durable);
    sim.run_until(|sim| sim.workers.iter().all(|worker| worker.index == 3));
    sim
}

#[test]
fn a_rolling_shutdown_condemns_no_micro_batch() {
    for (size, batches) in (3..=8).flat_map(|size| [1, 2, 6, 12, 50].map(|batches| (size, batches))) {
        for (deaths, downwards) in (2..size).flat_map(|deaths| [(deaths, false), (deaths, true)]) {
            let mut sim = at_work(size, false);
            let victims: Vec<_> = (0..deaths).map(|turn| if downwards { size - 1 - turn } else { turn }).collect();
            sim.kill_in_turn(&victims, batches);
            sim.run_until(Sim::has_ended);
            assert_eq!(sim.record.fate, Fate::Complete, "{victims:?} of {size} died, with {batches} micro-batches");
        }
    }
}

#[test]
fn a_micro_batch_that_kills_whoever_takes_it_is_condemned_with_a_holder_left() {
    for size in 3..=8 {
        let mut sim = at_work(size, true);
        sim.workers.iter_mut().for_each(|worker| worker.lingers = Some(12));
        let mut deaths = 0;
        sim.settle();
        while let Some(victim) = sim.workers.iter().position(|worker| worker.alive && worker.batch == Some(0)) {
            sim.kill(victim, true);
            sim.settle();
            deaths += 1;
        }
        assert!(
            matches!(&sim.record.fate, Fate::Failed(why) if why.contains("micro-batch 0")),
            "{:?}",
            sim.record.fate
        );
        assert_eq!((deaths, sim.ledger.checkpoints.keys().next_back()), ((size - 1).min(3), Some(&3)));
    }
}

#[test]
fn a_member_that_has_diverged_never_becomes_the_truth() {
    for drains in [false, true] {
        let mut sim = at_work(3, true);
        sim.workers[2].flaw = 1;
        sim.run_until(|sim| sim.workers[2].is_condemned);
        for holder in 0..2 {
            if drains { sim.workers[holder].core.drain() } else { sim.kill(holder, true) }
        }
        sim.run_until(|sim| sim.record.fate == Fate::Complete);
        assert_eq!((sim.workers[2].flaw, sim.ledger.restores), (0, usize::from(!drains)));
    }
}

#[test]
fn a_last_holder_whose_disk_outlasts_the_step_timeout_is_waited_for() {
    let mut sim = at_work(2, true);
    for worker in &mut sim.workers {
        worker.disk_delay = 200;
        worker.core.drain();
    }
    sim.run_until(Sim::has_ended);
    assert!(sim.record.suspended && sim.ledger.checkpoints.contains_key(&sim.workers[0].index));
}

/// Three joiners cannot reach the two holders, so each holder has more broken links than any joiner.
#[test]
fn in_a_link_fault_the_joiners_go_and_the_holders_stay() {
    let mut sim = at_work(2, false);
    let joiners = ["x", "y", "z"].map(|name| sim.start(name));
    sim.workers[A].lingers = Some(2);
    sim.settle();
    sim.workers[A].lingers = None;
    sim.run_until(|sim| sim.members().len() == 5);
    joiners.into_iter().for_each(|joiner| [A, B].into_iter().for_each(|holder| sim.break_link(joiner, holder)));
    sim.run_until(|sim| sim.members().len() < 5);
    assert_eq!(sim.members(), ["a", "b"]);
}
