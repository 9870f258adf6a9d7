//! What the demo does to the job and when, and what each event cost.

use std::collections::VecDeque;
use std::time::Duration;

use reknit_jobs::train::Committed;

#[derive(Clone, Copy)]
pub enum Act {
    Kill,
    Join,
    Drain,
}

const ACTS: [Act; 3] = [Act::Kill, Act::Join, Act::Drain];
/// How many of the latest steps say what a step usually takes.
const WINDOW: usize = 50;

pub struct Script {
    steps: u64,
    /// How many acts have been begun, and how many have shown their effect.
    begun: usize,
    seen: usize,
    last: Option<(u64, usize, f64)>,
    step_times: VecDeque<f64>,
}

impl Script {
    pub fn new(steps: u64) -> Script {
        Script { steps, begun: 0, seen: 0, last: None, step_times: VecDeque::new() }
    }

    /// Takes in a step. If it is the first after an act, this gives the act and its stall: how much longer than usual
    /// the step took, the lost attempt included.
    pub fn observe(&mut self, commit: &Committed) -> Option<(Act, Duration)> {
        let (_, members, time) = self.last.replace((commit.step, commit.members, commit.time))?;
        if commit.members == members || self.seen == self.begun {
            self.step_times.push_front(commit.time - time);
            self.step_times.truncate(WINDOW);
            return None;
        }
        let mut times: Vec<f64> = self.step_times.iter().copied().collect();
        times.sort_by(f64::total_cmp);
        let usual = times.get(times.len() / 2).copied().unwrap_or(0.0);
        self.seen += 1;
        Some((ACTS[self.seen - 1], Duration::from_secs_f64((commit.time - time - usual).max(0.0))))
    }

    /// The act to do now: one at each of the first three fifths of the run, once the one before has taken effect.
    pub fn due(&mut self) -> Option<Act> {
        let (step, ..) = self.last?;
        let act = ACTS
            .get(self.begun)
            .filter(|_| self.seen == self.begun && (step + 1) * 5 >= self.steps * (self.begun as u64 + 1))?;
        self.begun += 1;
        Some(*act)
    }

    pub fn is_over(&self) -> bool {
        self.seen == ACTS.len()
    }
}
