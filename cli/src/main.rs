use std::process::ExitCode;

fn main() -> ExitCode {
    let own_command = std::env::current_exe().map_or_else(|_| "reknit".into(), Into::into);
    ExitCode::from(reknit_cli::main(std::env::args_os(), &[own_command]))
}
