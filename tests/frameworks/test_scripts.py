"""The examples and whole scripts, as users run them."""

import os
import re
import runpy
import sys
from pathlib import Path

import pytest
import torch
from harness import REKNIT, ROOT, Command, assert_same

HERE = Path(__file__).parent


def run(folder, options, victims, steps, *script, status=0):
    dying = [HERE / "dying_script.py", victims, steps]
    return Command(*REKNIT, "run", *options.split(), "--", *dying, *script, cwd=folder).wait(status)


@pytest.mark.parametrize("example", ["trainer.py", "lightning_module.py"])
def test_the_examples_tune_distilgpt2_through_the_death_of_the_main_worker(example, tmp_path):
    output = run(tmp_path, "-n 2", "w0", 1, ROOT / "examples" / example, ROOT / "LICENSE", "--steps=4", "--tokens=16")
    ((before, after),) = re.findall(r"perplexity (\S+) before, (\S+) after", output)
    assert "w0 died" in output and float(after) < 0.8 * float(before)
    assert "4/4" in output and {"model.safetensors", "tuned.ckpt"} & set(os.listdir(tmp_path / "tuned"))


def test_the_examples_read_a_file_as_it_is_saved_or_say_why_not(tmp_path):
    read, text = runpy.run_path(ROOT / "examples/passages.py")["read_passages"], "é" + (ROOT / "LICENSE").read_text()

    def passages(data):
        (tmp_path / "text").write_bytes(data)
        return read(tmp_path / "text", lambda one, **_: {"input_ids": list(one.encode())}, 64)

    assert passages(text.replace("\n", " \r\n").encode("utf-8-sig")) == passages(text.encode())
    for data in [text.encode(encoding) for encoding in ("utf-16", "utf-16-le", "cp1252")]:
        with pytest.raises(SystemExit, match="UTF-8"):
            passages(data)
    with pytest.raises(SystemExit, match="0 paragraphs"):
        passages(b"")


def test_restarted_workers_resume_from_the_trainers_last_save_and_leave_nothing_behind(tmp_path):
    (tmp_path / "train.py").write_text(
        f"""if True:
        import sys
        sys.path += {[str(HERE), str(ROOT / "python/tests")]}
        import torch, trainer_job
        result = trainer_job.trained(sys.argv[1], dropout=0.1, exact=True, global_batch=12)
        torch.save((result["weights"], result["events"]), f"{{sys.argv[1]}}.{{__import__('os').getpid()}}")
        """
    )
    alone = Command(sys.executable, "train.py", "alone", cwd=tmp_path)
    output = run(tmp_path, "-n 2 --restarts 1 --timeout 2s", "w0,w1", 6, "train.py", "lost")
    alone.wait()
    assert_same(*(torch.load(next(tmp_path.glob(f"{name}.*"))) for name in ("lost", "alone")))
    assert output.count("starting it again") == 2, output
    assert sorted(os.listdir(tmp_path / "lost")) == sorted(os.listdir(tmp_path / "alone"))


def test_the_accelerate_recipe_has_one_workers_bits_through_a_kill_and_a_join(tmp_path):
    script = ROOT / "examples/accelerate_loop.py", "--exact", "--precision=bf16"
    alone = Command(sys.executable, *script, "--save=alone.pt", cwd=tmp_path, ACCELERATE_USE_CPU="1")
    output = run(tmp_path, "-n 2 --min-workers 2 --restarts 1", "w0", 9, *script)
    assert float(re.findall(r"44/44.*loss=([\d.]+)", alone.wait())[-1]) < 0.3 and "Accelerate" not in output
    assert_same(torch.load(tmp_path / "classifier.pt"), torch.load(tmp_path / "alone.pt"))


def test_a_script_in_which_accelerate_or_the_trainers_arguments_start_a_process_group_is_told_so(tmp_path):
    (tmp_path / "train.py").write_text(
        """if True:
        import accelerate, torch, transformers, reknit

        arguments = transformers.TrainingArguments("out", use_cpu=True)
        accelerator, model = accelerate.Accelerator(cpu=True), torch.nn.Linear(2, 2)
        job = reknit.join({"model": model})
        for step in job.steps(steps=1):
            step.commit()
        wrapped = accelerator.prepare(model)
        import reknit.transformers
        for misuse in lambda: reknit.transformers.Trainer(model, arguments), lambda: list(job.steps(steps=1)):
            try:
                misuse()
            except reknit.UsageError as error:
                print(error)
        """
    )
    output = Command(*REKNIT, "run", "-n2", "--", "train.py", cwd=tmp_path, GLOO_SOCKET_IFNAME="lo").wait()
    texts = [
        "would wrap a model",
        "has wrapped the model in DistributedDataParallel",
        "Import reknit.transformers before",
    ]
    assert [output.count(text) for text in texts] == [2, 2, 2], output
