"""The GPU check's own logic, which can run without a GPU."""

import sys

import pytest
import torch
from harness import Command, alone

import reknit


def test_every_check_passes_on_the_cpu():
    output = Command(sys.executable, "-m", "reknit.gpu_check", "--cpu").wait(patience=600)
    rows = {line[:26].strip(): line[27:].split()[0] for line in output.splitlines() if line[27:29] in ("ok", "mi")}
    results = ["collectives", "kill in an all-reduce", "kill in a subgroup gather", "join", "exact training"]
    assert list(rows) == [*results, "all-reduce", "training step", "recovery"]
    assert {rows[name] for name in results} == {"ok"}


def test_a_gpu_that_cannot_be_had_is_an_error_and_never_the_cpu(monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    assert "sees no GPU" in Command(sys.executable, "-m", "reknit.gpu_check").wait(1)
    monkeypatch.setenv("REKNIT_DEVICE", "cuda:0")
    assert "cannot use cuda:0" in Command(sys.executable, "-c", "import reknit; reknit.join()").wait(1)

    def program():
        with pytest.raises(reknit.UsageError, match="was given cuda:0, and torch sees no GPU"):
            reknit.join(state={"weight": torch.ones(1)})

    alone(program)
