"""A small byte-level transformer language model, with tied weights, padding and token weights.

reknit run -n 4 --restarts 3 -- python examples/transformer.py README.md --exact
"""

import argparse
import os
from functools import partial
from pathlib import Path

import torch
from torch import Tensor, nn

import reknit

CONTEXT = 64
#: The target at a padded position, which the loss leaves out.
PADDING = -100


class Transformer(nn.Module):
    def __init__(self, width: int = 64, layers: int = 2, dropout: float = 0.1) -> None:
        super().__init__()
        self.bytes, self.positions = nn.Embedding(256, width), nn.Embedding(CONTEXT, width)
        layer = partial(nn.TransformerEncoderLayer, width, 4, 4 * width, dropout, "gelu", norm_first=True)
        self.layers = nn.ModuleList(layer(batch_first=True) for _ in range(layers))
        self.norm, self.head = nn.LayerNorm(width), nn.Linear(width, 256, bias=False)
        self.head.weight = self.bytes.weight
        for table in (self.bytes, self.positions):
            nn.init.normal_(table.weight, std=0.02)
        self.register_buffer("mask", nn.Transformer.generate_square_subsequent_mask(CONTEXT), persistent=False)

    def forward(self, x: Tensor, targets: Tensor) -> Tensor:
        """The mean loss of the bytes that are not padding."""
        length = x.shape[1]
        hidden = self.bytes(x) + self.positions.weight[:length]
        for layer in self.layers:
            hidden = layer(hidden, self.mask[:length, :length], is_causal=True)
        return nn.functional.cross_entropy(self.head(self.norm(hidden)).flatten(0, 1), targets.flatten())


def pieces(text: bytes) -> list[Tensor]:
    """The text's lines, cut to fit the context."""
    cut = [line[at : at + CONTEXT + 1] for line in text.splitlines(True) for at in range(0, len(line) - 1, CONTEXT)]
    return [torch.tensor(list(piece)) for piece in cut]


def pad(samples: list[Tensor]) -> tuple[Tensor, Tensor]:
    padded = nn.utils.rnn.pad_sequence(samples, batch_first=True, padding_value=PADDING)
    return padded[:, :-1].clamp(min=0), padded[:, 1:]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("text", type=Path, help="the file to learn")
    parser.add_argument("--steps", type=int, default=300)
    parser.add_argument("--exact", action="store_true", help="the same bits with any workers")
    parser.add_argument("--save", metavar="FILE", help="write the model and the optimizer here")
    arguments = parser.parse_args()

    if arguments.exact:
        # On a GPU, some kernels would otherwise add in another order each time.
        os.environ.setdefault("CUBLAS_WORKSPACE_CONFIG", ":4096:8")
        torch.use_deterministic_algorithms(True)
    torch.manual_seed(0)
    model = Transformer()
    optimizer = torch.optim.AdamW(model.parameters(), lr=3e-3, eps=1e-6)
    scheduler = torch.optim.lr_scheduler.OneCycleLR(optimizer, max_lr=3e-3, total_steps=arguments.steps)
    dataset = pieces(arguments.text.read_bytes())

    job = reknit.join(state={"model": model, "optimizer": optimizer, "scheduler": scheduler})
    model.to(job.device)
    for step in job.steps(dataset, 32, 4, steps=arguments.steps, exact=arguments.exact, collate_fn=pad):
        for x, targets in step:
            # Every byte counts the same, however many of them this micro-batch has.
            step.weight((targets != PADDING).sum())
            loss = model(x.to(job.device), targets.to(job.device))
            loss.backward()
            step.record(loss=loss)
        if step.commit():
            nn.utils.clip_grad_norm_(model.parameters(), 1.0)
            optimizer.step()
            scheduler.step()
            if step.index % 20 == 0 and job.world.rank == 0:
                print(f"step {step.index}: loss {step.metrics['loss']:.4f} with {job.world.size} workers")
        optimizer.zero_grad()

    if arguments.save:
        state = {"model": model.state_dict(), "optimizer": optimizer.state_dict()}
        job.once(lambda: torch.save(state, arguments.save))


if __name__ == "__main__":
    main()
