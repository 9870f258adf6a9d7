//! Random runs: any order of events, with faults among them, and then calm in which the job must come to an end.

use fastrand::Rng;
use reknit_coordinator::Fate;
use reknit_protocol::Member;

use super::{Move, Sim, Worker};

const STEPS: u64 = 12;
const STORMY_EVENTS: usize = 1500;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Ending {
    pub complete: bool,
    /// A digest of the history, which the same seed must give again.
    pub last_state: Option<u64>,
    pub leaders: usize,
    pub views: u64,
    pub restores: usize,
}

/// Runs one seed, and panics if a promise is broken or the job never ends.
pub fn run_seed(seed: u64) -> Ending {
    let mut random = Rng::with_seed(seed);
    let founders = &["a", "b", "c", "d"][..random.usize(1..=4)];
    let mut sim = Sim::with_checkpoints(founders, STEPS, random.bool());
    // In half of the runs one founder is spared, and then the job has no excuse for losing its state.
    let (spared, calls, fault_odds) = (usize::from(random.bool()), random.bool(), [10, 30, 100][random.usize(..3)]);
    if spared == 1 {
        sim.run_until(|sim| !sim.members().is_empty());
    }

    for _ in 0..STORMY_EVENTS {
        sim.workers.iter_mut().for_each(|worker| worker.calls = calls);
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
    if !sim.leaders.last().is_some_and(|leader| leader.alive) {
        sim.elect();
    }
    (0..sim.leaders.len() - 1).for_each(|deposed| sim.stop_leader(deposed));
    founders.iter().for_each(|name| _ = sim.start(&format!("late-{name}")));
    for worker in &mut sim.workers {
        (worker.frozen, worker.cut, worker.deaf, worker.calls) = (false, false, false, calls);
    }
    sim.run_until(|sim| sim.has_ended() && sim.workers.iter().all(|worker| !worker.alive));

    assert!(!matches!(sim.record.fate, Fate::Failed(_)), "an innocent micro-batch was blamed: {:?}", sim.record.fate);
    if !sim.ledger.checkpoints.is_empty() && sim.record.fate != Fate::Complete {
        sim.start("last");
        sim.run_until(|sim| sim.record.fate == Fate::Complete);
    }
    let complete = sim.record.fate == Fate::Complete;
    assert!(complete || spared == 0, "the state was lost although a holder was never disturbed: {:?}", sim.record.fate);
    assert!(!complete || sim.ledger.history.keys().copied().eq(0..STEPS), "a complete job lacks steps");
    let last_state = sim.ledger.history.last_key_value().map(|(_, &(_, state))| state);
    Ending {
        complete,
        last_state,
        leaders: sim.leaders.len(),
        views: sim.record.view.id.0,
        restores: sim.ledger.restores,
    }
}

/// One fault, or the end of one. The first `spared` workers are left alone.
fn fault(sim: &mut Sim, random: &mut Rng, spared: usize) {
    let victim =
        random.choice((spared..sim.workers.len()).filter(|&worker| sim.workers[worker].alive).collect::<Vec<_>>());
    match (random.u32(..24), victim) {
        (0, _) => {
            sim.crash_leader();
            sim.elect();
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
        (4, Some(victim)) => {
            sim.hang_up(victim);
            sim.workers[victim].may_connect = true;
        }
        (5, Some(victim)) => sim.workers[victim].frozen ^= true,
        (6, Some(victim)) => sim.workers[victim].cut ^= true,
        (7, Some(victim)) => sim.workers[victim].deaf ^= true,
        (8, Some(victim)) => sim.workers[victim].vetoes = true,
        (9, Some(victim)) => {
            sim.workers[victim].core.drain();
            sim.flush_worker(victim);
        }
        (10, _) => sim.set_outage(!sim.outage && random.bool(), random.bool()),
        // A verdict that only some hear is the hardest case for the next leader.
        (11, Some(victim)) if !sim.workers[victim].frozen => {
            let reaches_victim =
                |sim: &Sim, next: &Move| matches!(*next, Move::Down(link) if sim.links[link].worker == victim);
            while let Some(next) = sim.moves().into_iter().find(|next| reaches_victim(sim, next)) {
                sim.perform(next);
            }
            sim.perform(Move::Run(victim));
            sim.crash_leader();
            (0..sim.workers.len()).for_each(|worker| sim.hang_up(worker));
            sim.workers.iter_mut().for_each(|worker| worker.may_connect = true);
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
            sim.hang_up(victim);
        }
        (15, _) => shut_down_in_turn(sim, random, spared),
        _ => {
            // Time passes, but not so fast that the spared worker's messages could be late.
            let concerns_spared = |sim: &Sim, next: &Move| match *next {
                Move::Connect { worker, .. } => worker < spared,
                Move::Up(link) | Move::Down(link) => sim.links[link].worker < spared,
                Move::Run(_) | Move::Store(_) => false,
            };
            while let Some(next) = sim.moves().into_iter().find(|next| concerns_spared(sim, next)) {
                sim.perform(next);
            }
            sim.tick();
        }
    }
}

/// A rolling shutdown from either end of the ranks, in a step that has had no death yet.
fn shut_down_in_turn(sim: &mut Sim, random: &mut Rng, spared: usize) {
    let steps = sim.ledger.history.len();
    while sim.ledger.history.len() == steps && sim.step() {}
    let is_sound =
        |worker: &Worker| worker.alive && !worker.frozen && !worker.cut && !worker.deaf && worker.link.is_some();
    let number = |member: &Member| member.incarnation().0 as usize - 1;
    let mut members: Vec<_> = sim.record.view.members.iter().map(number).collect();
    if sim.ledger.history.len() == steps || !members.iter().all(|&member| is_sound(&sim.workers[member])) {
        return;
    }
    if random.bool() {
        members.reverse();
    }
    let victims: Vec<_> = members.into_iter().take(random.usize(2..=4)).take_while(|&one| one >= spared).collect();
    sim.kill_in_turn(&victims, random.u64(1..=12));
}
