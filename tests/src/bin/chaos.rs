//! The chaos run: `chaos [--torch] [--sharded] FAULTS [SEED] [TIMEOUT_MS]`. It needs etcd, `unshare`, `ip`, and user namespaces.
//!
//! `--torch` takes a PyTorch job with evaluation. `$PYO3_PYTHON` must then have torch and this tree's `reknit` package.

use std::time::Duration;

use reknit_tests::chaos::{Job, Program, run};

fn main() -> std::process::ExitCode {
    // Its hosts run this very program as `reknit`.
    let own = std::env::current_exe().expect("this program's path");
    let mut arguments = std::env::args().skip(1).peekable();
    let torch = arguments.next_if_eq("--torch").is_some();
    let is_sharded = arguments.next_if_eq("--sharded").is_some();
    let numbers: Option<Vec<u64>> = arguments.map(|number| number.parse().ok()).collect();
    let Some(numbers) = numbers else { return reknit_cli::main(std::env::args_os(), &[own.into()]).into() };
    let number = |at: usize, default| numbers.get(at).copied().unwrap_or(default);
    let timeout = Duration::from_millis(number(2, 1000));
    let faults = number(0, 1000).max(1) as usize;
    let job = Job { program: if torch { Program::Torch } else { Program::built_in(faults) }, is_sharded };
    run(own.display().to_string(), job, faults, number(1, 0), timeout);
    std::process::ExitCode::SUCCESS
}
