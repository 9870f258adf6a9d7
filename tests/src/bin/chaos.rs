//! The chaos run: `chaos FAULTS [SEED] [TIMEOUT_MS]`. It needs etcd, `unshare`, `ip`, and user namespaces.

use std::time::Duration;

fn main() -> std::process::ExitCode {
    // Its hosts run this very program as `reknit`.
    let own = std::env::current_exe().expect("this program's path");
    let numbers: Option<Vec<u64>> = std::env::args().skip(1).map(|number| number.parse().ok()).collect();
    let Some(numbers) = numbers else { return reknit_cli::main(std::env::args_os(), &[own.into()]).into() };
    let number = |at: usize, default| numbers.get(at).copied().unwrap_or(default);
    let timeout = Duration::from_millis(number(2, 1000));
    reknit_tests::chaos::run(own.display().to_string(), number(0, 1000).max(1) as usize, number(1, 0), timeout);
    std::process::ExitCode::SUCCESS
}
