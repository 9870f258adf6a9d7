//! A short chaos run, with each kind of fault.

use std::process::Command;

#[test]
fn every_kind_of_fault_leaves_no_trace() {
    let output = Command::new(env!("CARGO_BIN_EXE_chaos")).args(["24", "1", "2000"]).output().unwrap();
    let (report, log) = (String::from_utf8_lossy(&output.stdout), String::from_utf8_lossy(&output.stderr));
    assert!(output.status.success() && report.contains("After 24 faults"), "{report}\n{log}");
}
