"""Importing this registers the `torch.distributed` backend `"reknit"`.

    import reknit.torch
    torch.distributed.init_process_group("reknit")

Its members are fixed, as those of any process group are, and it needs no coordinator. A dead peer or a mismatch raises
on every rank instead of hanging. To survive a death, use `reknit.join` instead.
"""

import torch.distributed as dist

from reknit.torch._process_group import create

__all__: list[str] = []

dist.Backend.register_backend("reknit", create, extended_api=True, devices=["cpu", "cuda"])
# Torch 2.16 attaches its flight recorder to any backend that is not named here, which fails on a group in Python.
getattr(dist.distributed_c10d, "_FR_SELF_RECORDING_BACKENDS", set[str]()).add("reknit")
