//! The jobs that a chaos run can take, and what differs between them.

use std::time::Duration;

use crate::TEXT;

/// The steps in each loop of the PyTorch job.
pub const ROUND_STEPS: u64 = 24;
const TORCH_JOB: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/src/chaos/torch_job.py");

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Job {
    pub program: Program,
    /// Whether its optimizer is sharded, in two copies. The undisturbed run's never is.
    pub is_sharded: bool,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Program {
    /// `reknit train`.
    BuiltIn { steps: u64 },
    /// `torch_job.py`, with evaluation. It runs until it is told its last round.
    Torch,
}

impl Program {
    /// The job must outlast the faults. It makes up to 100 steps a second while they last.
    pub fn built_in(faults: usize) -> Program {
        Program::BuiltIn { steps: 8000 + 110 * faults as u64 }
    }
}

impl Job {
    fn sharding(self) -> &'static str {
        if self.is_sharded { "--copies=2" } else { "" }
    }

    /// What `reknit worker` runs.
    pub(super) fn command(self, folder: &str) -> String {
        match self.program {
            Program::BuiltIn { steps } => {
                format!(
                    "reknit {} --checkpoint-dir {folder}/saved --checkpoint-every 20 --pace 10ms {}",
                    train(steps),
                    self.sharding()
                )
            }
            Program::Torch => format!("{} {TORCH_JOB} {folder} {}", python(), self.sharding()),
        }
    }

    /// The program and the arguments of the undisturbed run.
    pub(super) fn undisturbed(self, reknit: &str, folder: &str) -> (String, String) {
        match self.program {
            Program::BuiltIn { steps } => (reknit.into(), train(steps)),
            Program::Torch => (python(), format!("{TORCH_JOB} {folder} --alone {}", self.sharding())),
        }
    }

    /// The longest pause before a fault. It lets faults fall anywhere in a step, or in an evaluation.
    pub(super) fn longest_pause(self) -> Duration {
        Duration::from_millis(if self.program == Program::Torch { 500 } else { 12 })
    }

    /// The PyTorch job has more places to resume at.
    pub(super) fn total_losses(self, faults: usize) -> usize {
        faults.div_ceil(if self.program == Program::Torch { 15 } else { 100 })
    }

    pub(super) fn pace(self) -> &'static str {
        match self.program {
            Program::BuiltIn { .. } => "A step takes about 10 ms",
            Program::Torch => "A step takes about 20 ms and an evaluation up to 300 ms",
        }
    }
}

fn train(steps: u64) -> String {
    format!("train --data {TEXT} --steps {steps} --hidden 8 --global-batch 16 --micro-batch 2 --exact --json")
}

/// It must be able to import torch, and the `reknit` package of this tree.
fn python() -> String {
    std::env::var("PYO3_PYTHON").unwrap_or("python3".into())
}
