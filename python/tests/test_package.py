"""The package as users install it."""

import os
import shutil
import sys

from harness import ROOT, Command


def test_a_wheel_built_from_a_git_url_works_outside_the_checkout_without_torch(tmp_path):
    source, environment = tmp_path / "source", tmp_path / "environment"
    shutil.copytree(ROOT, source, ignore=shutil.ignore_patterns(".git", ".tools", "target", ".venv", ".*_cache"))
    git = ["git", "-C", source, "-c", "user.name=test", "-c", "user.email=test@localhost", "-c", "commit.gpgsign=false"]
    for arguments in (["init"], ["add", "."], ["commit", "-m", "The tree under test"]):
        Command(*git, *arguments).wait()
    # The checkout's build folder has the dependencies built already, and our own crates need not be optimised.
    target = os.environ.get("CARGO_TARGET_DIR", str(ROOT / "target"))
    build = [sys.executable, "-m", "pip", "wheel", "--no-deps", "-w", tmp_path, f"git+file://{source}"]
    quick = {"CARGO_PROFILE_DEV_OPT_LEVEL": "0", "PROTOC": str(ROOT / ".cargo/protoc")}
    Command(*build, CARGO_TARGET_DIR=target, **quick).wait(patience=1200)
    (wheel,) = tmp_path.glob("reknit-*-cp310-abi3-*.whl")
    shutil.rmtree(source)

    Command(sys.executable, "-m", "venv", environment).wait()
    Command(environment / "bin/pip", "install", wheel).wait()
    assert {"py.typed", "_native.pyi"} <= {path.name for path in environment.glob("lib/*/site-packages/reknit/*")}
    (tmp_path / "fit.py").write_text(
        "import importlib.util, numpy as np, reknit\n"
        "assert importlib.util.find_spec('torch') is None\n"
        "total = np.zeros(1)\n"
        "job = reknit.join(state={'total': total})\n"
        "for step in job.steps(np.arange(10.0), global_batch=4, micro_batch=1, epochs=1):\n"
        "    part = job.world.all_reduce(float(sum(batch.sum() for batch in step)))\n"
        "    total += part * step.commit()\n"
        "job.once(lambda: print('total', total[0], 'on', job.device))\n"
    )
    output = Command(environment / "bin/reknit", "run", "-n3", "--", "fit.py", cwd=tmp_path).wait()
    assert output.count("total 45.0 on cpu") == 1
    assert "bit-identical" in Command(environment / "bin/reknit", "demo", "--steps=60", cwd=tmp_path).wait()
