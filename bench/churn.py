"""Kills, joins and drains of the built-in Rust job. `src/bin/churn.rs` does the work."""

import subprocess

from figures import Section


def measure() -> Section:
    return Section({"churn": subprocess.check_output("churn", text=True).strip()}, [])
