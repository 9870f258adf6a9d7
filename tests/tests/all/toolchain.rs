//! The oldest Rust that the README promises. Clippy's `incompatible_msrv` holds our own use of `std` to it.

use std::process::Command;

use serde_json::Value;

const PROMISED: &str = env!("CARGO_PKG_RUST_VERSION");

fn numbers(version: &str) -> [u32; 3] {
    let mut parts = version.split('.').map(|part| part.parse().unwrap());
    [(); 3].map(|()| parts.next().unwrap_or(0))
}

#[test]
fn the_readme_names_the_version_of_the_manifest() {
    assert!(include_str!("../../../README.md").contains(&format!("Rust {PROMISED} or later")));
}

#[test]
fn no_locked_package_needs_a_newer_rust() {
    let mut cargo = Command::new(env!("CARGO"));
    cargo.args(["metadata", "--format-version=1", "--locked", "--filter-platform"]);
    let output = cargo.arg(format!("{}-unknown-linux-gnu", std::env::consts::ARCH)).output().unwrap();
    assert!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr));
    let metadata: Value = serde_json::from_slice(&output.stdout).unwrap();
    let mut too_new = Vec::new();
    for package in metadata["packages"].as_array().unwrap() {
        let [name, version, needs] =
            ["name", "version", "rust_version"].map(|key| package[key].as_str().unwrap_or("0"));
        assert!(!package["source"].is_null() || needs == PROMISED, "{name} must take the workspace's rust-version");
        if numbers(needs) > numbers(PROMISED) {
            too_new.push(format!("{name} {version} needs Rust {needs}"));
        }
    }
    assert!(
        too_new.is_empty(),
        "the README promises Rust {PROMISED}, but {}. Lock older versions with `cargo update --precise`, or raise both \
         the README's version and rust-version",
        too_new.join(", ")
    );
}
