//! Random runs: any order of events, with faults among them, and then calm in which the job must come to an end.

use std::time::Duration;

use fastrand::Rng;
use reknit_coordinator::Fate;

use super::worker::Worker;
use super::world::{Move, Sim};

const STEPS: u64 = 12;
const STORMY_EVENTS: usize = 1500;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Ending {
    pub complete: bool,
    /// 0 without sharded state.
    pub copies: usize,
    /// A digest of the history, which the same seed must give again.
    pub last_state: Option<u64>,
    pub leaders: usize,
    pub views: u64,
    pub restores: usize,
    pub probes: usize,
    pub divergences: usize,
}

/// Runs one seed, and panics if a promise is broken or the job never ends.
pub fn run_seed(seed: u64) -> Ending {
    let mut random = Rng::with_seed(seed);
    let founders = &["a", "b", "c", "d"][..random.usize(1..=4)];
    // A quarter of the runs have sharded state.
    let copies = if seed % 4 == 2 { 1 + seed as usize / 4 % 3 } else { 0 };
    let interruptions = random.bool().then(|| random.fork());
    let mut sim = Sim::with_interruptions(founders, STEPS, random.bool(), copies, interruptions);
    // In half of the runs one founder is spared, and then the job has no excuse for losing its state.
    let (spared, calls, fault_odds) = (usize::from(random.bool()), random.bool(), [10, 30, 100][random.usize(..3)]);
    let audit_cost = Duration::from_millis([0, 10][random.usize(..2)]);
    if spared == 1 {
        sim.run_until(|sim| !sim.members().is_empty());
    }

    for _ in 0..STORMY_EVENTS {
        sim.workers.iter_mut().for_each(|worker| (worker.calls, worker.audit_cost) = (calls, audit_cost));
        if sim.has_ended() && sim.workers.iter().all(|worker| !worker.alive) {
            break;
        }
        if random.u32(..fault_odds) == 0 {
            fault(&mut sim, &mut random, spared);
        } else if let Some(next) = random.choice(sim.moves()) {
            sim.perform(next);
        }
    }

    sim.set_outage(false, true);
    sim.depose_earlier_leaders();
    sim.mend_links();
    founders.iter().for_each(|name| _ = sim.start(&format!("late-{name}")));
    for worker in &mut sim.workers {
        (worker.frozen, worker.cut, worker.deaf, worker.calls) = (false, false, false, calls);
    }
    sim.run_until(|sim| sim.has_ended() && sim.workers.iter().all(|worker| !worker.alive));

    if let Fate::Failed(reason) = &sim.record.fate {
        assert!(reason.contains("pieces of sharded state"), "an innocent micro-batch was blamed: {reason}");
    } else if !sim.ledger.checkpoints.is_empty() && sim.record.fate != Fate::Complete {
        sim.start("last");
        sim.run_until(|sim| sim.record.fate == Fate::Complete);
    }
    let complete = sim.record.fate == Fate::Complete;
    let had_to_complete = spared == 1 && copies == 0;
    assert!(
        complete || !had_to_complete,
        "the state was lost although a holder was never disturbed: {:?}",
        sim.record.fate
    );
    assert!(!complete || sim.ledger.history.keys().copied().eq(0..STEPS), "a complete job lacks steps");
    let last_state = sim.ledger.history.last_key_value().map(|(_, &(_, state))| state);
    Ending {
        complete,
        copies,
        last_state,
        leaders: sim.leader_count(),
        views: sim.record.view.id.0,
        restores: sim.ledger.restores,
        probes: sim.ledger.probes,
        divergences: sim.ledger.divergences,
    }
}

/// One fault, or the end of one. The first `spared` workers are left alone.
fn fault(sim: &mut Sim, random: &mut Rng, spared: usize) {
    let victims: Vec<_> = (spared..sim.workers.len()).filter(|&worker| sim.workers[worker].alive).collect();
    let victim = random.choice(&victims).copied();
    match (random.u32(..27), victim) {
        (0, _) => {
            sim.crash_leader();
            if random.bool() {
                sim.elect();
            }
        }
        // The old leader does not know yet. A spared worker could be left waiting on it, so it is not spared this.
        (1, _) if spared == 0 => sim.elect(),
        (2, _) => _ = sim.start(&format!("j{}", sim.workers.len())),
        (3, Some(victim)) => {
            sim.kill(victim, random.bool());
            if random.bool() {
                sim.start(&sim.workers[victim].profile.id.name.clone());
            }
        }
        (4, Some(victim)) => sim.hang_up(victim),
        (5, Some(victim)) => sim.workers[victim].frozen ^= true,
        (6, Some(victim)) => sim.workers[victim].cut ^= true,
        (7, Some(victim)) => sim.workers[victim].deaf ^= true,
        (8, Some(victim)) => sim.workers[victim].vetoes = true,
        (9, Some(victim)) => sim.workers[victim].core.drain(),
        (10, _) => sim.set_outage(!sim.has_outage() && random.bool(), random.bool()),
        // A verdict that only some hear is the hardest case for the next leader.
        (11, Some(victim)) if !sim.workers[victim].frozen => {
            perform_all(sim, |next| matches!(next, Move::Down(worker) if worker == victim));
            sim.perform(Move::Run(victim));
            sim.crash_leader();
            (0..sim.workers.len()).for_each(|worker| sim.hang_up(worker));
            sim.elect();
            if random.bool() && sim.workers[victim].alive {
                sim.kill(victim, false);
            }
        }
        // On a tie the lower rank prevails, so a spared worker could be taken for the one that has diverged.
        (12, Some(victim)) if spared == 0 || sim.members().first() == Some(&"a") => {
            sim.workers[victim].flaw = random.u64(..)
        }
        (13, Some(victim)) => sim.workers[victim].disk_delay = random.u32(..100),
        (14, Some(victim)) => {
            sim.workers[victim].core.lose_job(reknit_worker::Error::Unreachable("no coordinator".into()));
            if random.bool() {
                sim.hang_up(victim);
            }
        }
        (15, _) => shut_down_in_turn(sim, random, spared),
        (16, Some(victim)) => {
            if let Some(&other) = random.choice(&victims).filter(|&&other| other != victim) {
                sim.break_link(victim, other);
            }
        }
        (17, _) if random.bool() => sim.mend_links(),
        _ => {
            // Time passes, but not so fast that the spared worker's messages could be late.
            perform_all(sim, |next| match next {
                Move::Answer { worker, .. } | Move::Up { worker, .. } | Move::Down(worker) => worker < spared,
                Move::Run(_) | Move::Probe(_) | Move::Store(_) => false,
            });
            sim.tick();
        }
    }
}

fn perform_all(sim: &mut Sim, is_chosen: impl Fn(Move) -> bool) {
    while let Some(next) = sim.moves().into_iter().find(|&next| is_chosen(next)) {
        sim.perform(next);
    }
}

/// A rolling shutdown from either end of the ranks, in a step that has had no death yet.
fn shut_down_in_turn(sim: &mut Sim, random: &mut Rng, spared: usize) {
    let steps = sim.ledger.history.len();
    sim.settle_unless(|sim| sim.ledger.history.len() != steps);
    let is_sound = |&number: &usize| {
        let worker = &sim.workers[number];
        !worker.frozen && !worker.cut && !worker.deaf && sim.is_connected(number)
    };
    let mut members: Vec<_> = sim.record.view.members.iter().map(|one| Worker::number_of(one.incarnation())).collect();
    if sim.ledger.history.len() == steps || !members.iter().all(is_sound) {
        return;
    }
    if random.bool() {
        members.reverse();
    }
    let victims: Vec<_> = members.into_iter().take(random.usize(2..=4)).take_while(|&one| one >= spared).collect();
    sim.kill_in_turn(&victims, random.u64(1..=12));
}
