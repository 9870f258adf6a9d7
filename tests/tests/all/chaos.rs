//! Short chaos runs, with each kind of fault.

use std::process::Command;

fn survives(job: &[&str], faults: &str) {
    let output = Command::new(env!("CARGO_BIN_EXE_chaos")).args(job).args([faults, "1", "2000"]).output().unwrap();
    let (report, log) = (String::from_utf8_lossy(&output.stdout), String::from_utf8_lossy(&output.stderr));
    assert!(output.status.success() && report.contains(&format!("After {faults} faults")), "{report}\n{log}");
}

#[test]
fn every_kind_of_fault_leaves_no_trace() {
    survives(&[], "24");
}

#[test]
#[ignore = "needs the Python package; scripts/test runs it once that is installed"]
fn every_kind_of_fault_leaves_no_trace_in_a_pytorch_job() {
    survives(&["--torch"], "19");
}

#[test]
fn every_kind_of_fault_leaves_no_trace_in_a_sharded_job() {
    survives(&["--sharded"], "24");
}

#[test]
#[ignore = "needs the Python package; scripts/test runs it once that is installed"]
fn every_kind_of_fault_leaves_no_trace_in_a_sharded_pytorch_job() {
    survives(&["--torch", "--sharded"], "19");
}
