"""The examples, as users run them."""

import runpy
import signal
import sys
from itertools import islice, product
from pathlib import Path

import pytest
import torch
from harness import REKNIT, ROOT, Cluster, Command, alone, assert_same
from safetensors.torch import load_file

EXAMPLES = {
    "digits": [ROOT / "examples/digits.py", "--epochs=4"],
    "transformer": [ROOT / "examples/transformer.py", ROOT / "LICENSE", "--steps=41"],
    "pretrain": [ROOT / "examples/pretrain.py", ROOT / "examples", "--pattern=*.py", "--steps=41", "--loaders=1"],
    "contrastive": [ROOT / "examples/contrastive.py", "--epochs=8"],
}


@pytest.mark.parametrize(
    ("name", "exact"), [*product(["digits", "transformer"], [True, False]), ("pretrain", True), ("contrastive", False)]
)
def test_kills_and_joins_leave_no_trace(name, exact, tmp_path):
    def command(file):
        return [*EXAMPLES[name], f"--save={tmp_path / file}", *(["--exact"] if exact else [])]

    with Cluster() as cluster:

        def start(number, *death):
            dying = [Path(__file__).with_name("dying.py"), *death] if death else []
            return cluster.supervise(number, "--start-workers 3 --min-workers 2", *dying, *command("churn"))

        # The job goes on with two workers, and pauses with one. In the end no founder is left.
        founders = [start(0, 5, "backward"), start(1, 14, "forward"), start(2, 27, "commit")]
        founders[1].wait(128 + signal.SIGKILL)
        first = start(3)
        founders[2].wait(128 + signal.SIGKILL)
        output = start(4).wait() + first.wait()
        assert cluster.aborts() >= 2
    reference = Command(sys.executable, *command("alone")).wait()
    assert_same(torch.load(tmp_path / "churn"), torch.load(tmp_path / "alone"), 0 if exact else 2e-3)
    losses = [float(line.split()[3]) for line in reference.splitlines() if " loss " in line]
    assert losses[-1] < 0.7 * losses[0]
    assert name != "digits" or output.count("accuracy") == 1


def test_the_packer_gives_each_token_once_seeks_exactly_and_names_a_file_that_is_no_utf_8(tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(ROOT / "examples")
    packed, text = runpy.run_path(ROOT / "examples/pretrain.py")["Packed"], "é" + (ROOT / "LICENSE").read_text()

    def lane(data):
        (tmp_path / "a.txt").write_bytes(data)
        return packed([tmp_path / "a.txt"], 0, 1, 0)

    clean = [one.tolist() for one in lane(text.encode())]
    assert sorted(token for one in clean for token in one[1:]) == sorted(text.encode()[1:] + b"\0")
    first, second = (lane(text.replace("\n", "\r\n").encode("utf-8-sig")) for _ in range(2))
    start = [one.tolist() for one in islice(first, 100)]
    second.load_state_dict(first.state_dict())
    assert start + [one.tolist() for one in second] == clean
    for encoding in "utf-16", "utf-16-le", "cp1252":
        with pytest.raises(ValueError, match=r"a\.txt .* UTF-8"):
            list(lane(text.encode(encoding)))


def save_a_small_model(folder):
    from tokenizers import ByteLevelBPETokenizer
    from transformers import GPT2Config, GPT2LMHeadModel, PreTrainedTokenizerFast

    tokenizer = ByteLevelBPETokenizer()
    tokenizer.train([str(ROOT / "LICENSE")], vocab_size=300, show_progress=False)
    PreTrainedTokenizerFast(tokenizer_object=tokenizer._tokenizer).save_pretrained(folder)
    config = GPT2Config(vocab_size=300, n_positions=32, n_embd=48, n_layer=2, n_head=2, bos_token_id=0, eos_token_id=0)
    GPT2LMHeadModel(config).save_pretrained(folder)


def test_fine_tuning_through_a_kill_and_a_join_and_its_export(cluster, tmp_path):
    alone(lambda: save_a_small_model(tmp_path / "model"))
    script = [ROOT / "examples/finetune.py", ROOT / "LICENSE", f"--model={tmp_path / 'model'}", "--bf16", "--exact"]
    options, own = "--start-workers 3 --min-workers 3", [*script, f"--checkpoints={tmp_path / 'saved'}"]
    dying = cluster.supervise(0, options, Path(__file__).with_name("dying.py"), 7, "commit", *own)
    workers = [cluster.supervise(number, options, *own) for number in (1, 2)]
    dying.wait(128 + signal.SIGKILL)
    for worker in [*workers, cluster.supervise(3, options, *own)]:
        worker.wait()
    Command(sys.executable, *script, f"--save={tmp_path / 'alone'}").wait()
    Command(*REKNIT, "checkpoints", "export", tmp_path / "saved", tmp_path / "exported").wait()
    got, expected, first = (
        load_file(tmp_path / x) for x in ("exported", "alone/model.safetensors", "model/model.safetensors")
    )
    assert_same({name: got[name] for name in expected}, expected)
    assert not got["lm_head.weight"].equal(first["transformer.wte.weight"].bfloat16())


def test_llama_with_fsdp_and_tensor_parallelism_through_a_kill(tmp_path):
    script = [ROOT / "examples/llama.py", ROOT / "LICENSE", "--steps=11", "--exact"]
    # Only the worker w5 dies, so its replica's other ranks are left in torch's collectives.
    dying = (
        f'[ $REKNIT_NAME = w5 ] && set -- "$1" {Path(__file__).with_name("dying.py")} 5 forward "${{@:2}}"; exec "$@"'
    )
    run = [*REKNIT, "run", "-n8", "--replica-size=4", "--", "bash", "-c", dying, "-", sys.executable]
    output = Command(
        *run, *script, "--tensor-parallel=2", f"--save={tmp_path / 'sharded'}", GLOO_SOCKET_IFNAME="lo"
    ).wait()
    assert "view 2 has 4 members: w4 left with w5, w5 " in output and "with 1 replicas" in output
    reference = Command(sys.executable, *script, f"--save={tmp_path / 'alone'}").wait()
    assert_same(dict(torch.load(tmp_path / "sharded")), dict(torch.load(tmp_path / "alone")), 2e-3)
    first, last = (float(line.split()[3]) for line in reference.splitlines() if " loss " in line)
    assert last < 0.8 * first


def test_the_ragged_gather():
    output = Command(*REKNIT, "run", "-n4", "--", ROOT / "examples/ragged_gather.py").wait()
    for line in ["w0 is not an evaluator", "boxes of w3: (3, 4)", "scores of dog: [0.2, 0.2, 0.3, 0.3]"]:
        assert line in output


def test_the_detector_scores_the_same_through_a_kill():
    script = [sys.executable, ROOT / "examples/detector.py", "--steps=120"]
    expected = Command(*script).line("mAP")
    output = Command(*REKNIT, "run", "-n3", "--", *script, "--kill=w0").wait()
    assert output.count(expected) == 1 and "view 2 has 2 members: w0" in output
    assert float(expected.split()[-1]) > 0.02
