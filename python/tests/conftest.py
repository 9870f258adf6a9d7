import os

# Workers are forks of this process, and OpenMP's threads do not survive a fork.
os.environ["OMP_NUM_THREADS"] = "1"
for name in [name for name in os.environ if name.startswith("REKNIT_") or name == "WORLD_SIZE"]:
    del os.environ[name]

import pytest  # noqa: E402

pytest.register_assert_rewrite("harness", "fake_gpu")

# Optimizers import this at their first use, which would cost every fork a second or two.
import torch._dynamo  # noqa: E402, F401
from fake_gpu import Double  # noqa: E402
from harness import Cluster  # noqa: E402


@pytest.fixture
def cluster():
    with Cluster() as cluster:
        yield cluster


@pytest.fixture(scope="session")
def double(tmp_path_factory):
    return Double(tmp_path_factory.mktemp("double"))
