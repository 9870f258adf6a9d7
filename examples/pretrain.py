"""Pre-trains a small language model on a folder of text files, read as a stream of packed, shuffled sequences.

reknit run -n 4 --restarts 3 -- python examples/pretrain.py docs --pattern '*.md' --checkpoints saved
"""

import argparse
import os
import random
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from transformer import CONTEXT, PADDING, Transformer, pad

import reknit

#: The token after each file.
END = b"\0"
#: How many sequences a lane shuffles among.
BUFFER = 64


def find(folder: Path, pattern: str) -> list[Path]:
    """Names match in any case. Empty files, and hidden files and folders, are left out."""
    named = (path for path in folder.rglob("*") if Path(str(path).lower()).match(pattern.lower()))
    shown = (path for path in named if not any(part.startswith(".") for part in path.relative_to(folder).parts))
    return sorted(path for path in shown if path.is_file() and path.stat().st_size)


class Packed:
    """One lane. Its state has all that it has read and not yet given, so another worker can go on from there."""

    def __init__(self, files: list[Path], lane: int, lanes: int, epoch: int) -> None:
        self.files = random.Random(epoch).sample(files, len(files))[lane::lanes]
        self.random = random.Random(f"{epoch} {lane}")
        #: The file that it is in and the place there, the tokens that are not packed yet, and the buffer.
        self.state: dict[str, Any] = {"file": 0, "offset": 0, "tokens": b"", "buffer": []}

    def state_dict(self) -> dict[str, Any]:
        return self.state | {"random": self.random.getstate()}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.random.setstate(state.pop("random"))
        self.state = state

    def _read(self) -> None:
        """Adds some more of the current file to the tokens."""
        state, path = self.state, self.files[self.state["file"]]
        try:
            with path.open(encoding="utf-8-sig") as file:
                file.seek(state["offset"])
                text, offset = file.read(1 << 13), file.tell()
        except UnicodeError as error:
            raise ValueError(f"{path} is not UTF-8 ({error}); save it again as that") from None
        if "\0" in text:
            raise ValueError(f"{path} has NUL bytes, so it is no text in UTF-8; save it again as that")
        state["tokens"] += text.encode() or END * (offset > 0)
        state.update({"offset": offset} if text else {"file": state["file"] + 1, "offset": 0})

    def __iter__(self) -> Iterator[Tensor]:
        state, buffer = self.state, self.state["buffer"]
        while True:
            while len(state["tokens"]) <= CONTEXT and state["file"] < len(self.files):
                self._read()
            # A sequence's last token is only a target, and begins the next one. The lane's last may be short.
            if len(buffer) < BUFFER and len(state["tokens"]) > 1:
                buffer.append(state["tokens"][: CONTEXT + 1])
                state["tokens"] = state["tokens"][CONTEXT:]
            elif buffer:
                yield torch.tensor(list(buffer.pop(self.random.randrange(len(buffer)))))
            else:
                return


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("folder", type=Path, help="the folder with the text files")
    parser.add_argument("--pattern", default="*.txt", help="the names of the files to read, in any folder below")
    parser.add_argument("--steps", type=int, default=300)
    parser.add_argument("--loaders", type=int, default=0, help="loader processes for each worker")
    parser.add_argument("--exact", action="store_true", help="the same bits with any workers")
    parser.add_argument("--checkpoints", metavar="FOLDER")
    parser.add_argument("--save", metavar="FILE", help="write the model here")
    arguments = parser.parse_args()
    if not (files := find(arguments.folder, arguments.pattern)):
        parser.error(f"there is no file {arguments.pattern} with any text in {arguments.folder}")

    if arguments.exact:
        os.environ.setdefault("CUBLAS_WORKSPACE_CONFIG", ":4096:8")
        torch.use_deterministic_algorithms(True)
    torch.manual_seed(0)
    model = Transformer()
    optimizer = torch.optim.AdamW(model.parameters(), lr=3e-3, eps=1e-6)
    job = reknit.join(state={"model": model, "optimizer": optimizer}, checkpoint_dir=arguments.checkpoints)
    model.to(job.device)

    for step in job.steps(
        reknit.Stream(partial(Packed, files), lanes=8),
        global_batch=lambda step: min(16 + step // 10 * 8, 32),
        micro_batch=4,
        steps=arguments.steps,
        exact=arguments.exact,
        collate_fn=pad,
        num_workers=arguments.loaders,
    ):
        for x, targets in step:
            step.weight((targets != PADDING).sum())
            loss = model(x.to(job.device), targets.to(job.device))
            if not loss.isfinite():
                step.skip()
            loss.backward()
            step.record(loss=loss)
        if step.commit():
            nn.utils.clip_grad_norm_(model.parameters(), 1.0)
            optimizer.step()
            if step.index % 20 == 0 and job.world.rank == 0:
                print(f"step {step.index}: loss {step.metrics['loss']:.4f} in epoch {step.epoch}")
        optimizer.zero_grad()

    if arguments.save:
        job.once(lambda: torch.save(model.state_dict(), arguments.save))


if __name__ == "__main__":
    main()
