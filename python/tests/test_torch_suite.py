"""PyTorch's own tests of a backend. The numbers are those of the torch that `scripts/find-python` installs."""

import json
import re
import sys
from pathlib import Path

from harness import Command

LEFT_OUT = {
    "they build no model unless the backend is named gloo, mpi or nccl": [
        "accumulate_gradients_no_sync",
        "accumulate_gradients_no_sync_allreduce_hook",
        "accumulate_gradients_no_sync_allreduce_with_then_hook",
        "accumulate_gradients_no_sync_grad_is_view",
    ],
    "torch offers monitored_barrier with Gloo alone": [
        "monitored_barrier_failure_order",
        "monitored_barrier_wait_all_ranks",
        "monitored_barrier_gloo",
        "monitored_barrier_gloo_rank_0_timeout",
        "monitored_barrier_gloo_subgroup",
    ],
    "they need NCCL or a GPU, without saying so": ["batch_isend_irecv_mixed_backend_err", "batch_isend_irecv_op_err"],
    "it needs torchvision, and makes no collective": ["SyncBatchNorm_process_group"],
    "torch has switched them off for every backend": [
        "DistributedDataParallel",
        "DistributedDataParallel_non_default_stream",
        "barrier_timeout_arg",
        "broadcast_object_list",
        "compute_bucket_assignment_by_size_sparse_error_with_logger",
        "ddp_model_diff_shape_across_ranks",
        "ddp_profiling_autograd_profiler",
        "ddp_profiling_execution_trace",
        "new_subgroups",
        "new_subgroups_by_enumeration",
    ],
}
NEEDS_A_GPU = re.compile("cuda|nccl|accelerator", re.IGNORECASE)


def test_every_cpu_test_that_applies_passes(tmp_path):
    left_out = [f"test_{name}" for names in LEFT_OUT.values() for name in names]
    program = Path(__file__).with_name("torch_suite.py")
    Command(sys.executable, program, tmp_path / "outcomes", *left_out).wait(patience=1200)
    outcomes = json.loads((tmp_path / "outcomes").read_text())
    rest = {name: outcome for name, outcome in outcomes.items() if outcome != "passed"}
    for_gpus = {name for name, why in rest.items() if why.startswith("skipped") and NEEDS_A_GPU.search(name + why)}
    assert {name: rest[name] for name in rest.keys() - for_gpus} == {}
    assert len(outcomes) - len(rest) == 120
