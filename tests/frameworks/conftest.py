"""These tests have a process of their own, from which workers are forked with the frameworks imported."""

import os

os.environ |= {"OMP_NUM_THREADS": "1", "TOKENIZERS_PARALLELISM": "false", "HF_HUB_DISABLE_TELEMETRY": "1"}
for name in [name for name in os.environ if name.startswith("REKNIT_") or name == "WORLD_SIZE"]:
    del os.environ[name]

import pytest  # noqa: E402

pytest.register_assert_rewrite("harness", "churn", "closeness")

import torch._dynamo  # noqa: E402, F401
