"""A step's micro-batches, which the Trainer's own `training_step` computes as if they were those of DDP's processes."""

import math
from typing import Any

import torch

from reknit._frameworks.steps import FrameworkStep


class MicroBatches:
    def __init__(self, trainer: Any, model: Any) -> None:
        self._trainer, self._model = trainer, model
        #: A step, and the labels in each micro-batch that this worker has had of it, in any attempt.
        self._labels: tuple[int, dict[int, float | None]] = -1, {}

    def _count_labels(self, inputs: Any) -> float | None:
        _, count = self._trainer.get_batch_samples(iter([inputs]), 1, torch.device("cpu"))
        return None if count is None else float(count)

    def _labels_in(self, step: FrameworkStep) -> dict[int, float | None] | None:
        """Those of each micro-batch. A loss needs their sum, so members exchange them first. None after an abort."""
        if self._labels[0] != step.index or step.is_warm_up:
            self._labels = -1 if step.is_warm_up else step.index, {}
        known = self._labels[1]
        known |= {number: self._count_labels(step.load(number)) for number in step.own}
        return known if step.is_warm_up else step.share(known)

    def run(self, step: FrameworkStep) -> list[Any] | None:
        """The reports on all of them, or None if the step has not committed."""
        trainer, state = self._trainer, self._trainer.state
        if (labels := self._labels_in(step)) is None:
            step.abandon()
            return None
        # A batch's gradient is the mean of its micro-batches', so each divides by its part of the labels.
        counts = [labels[number] for number in sorted(labels)]
        total = None if None in counts else sum(filter(None, counts)) * step.batches / len(counts)
        items = None if total is None else torch.tensor(total, device=trainer.args.device)
        trainer.current_gradient_accumulation_steps = step.batches
        for number in step.own:
            is_there, inputs = step.take()
            if not is_there:
                break
            with trainer._reknit_batches.one() as done:
                loss = trainer.training_step(self._model, inputs, items)
            seen = state.num_input_tokens_seen
            trainer._track_num_input_tokens(inputs)
            tokens, state.num_input_tokens_seen = state.num_input_tokens_seen - seen, seen
            loss = float(loss)
            step.report(
                number, (loss, float(trainer.floating_point_ops(inputs)), tokens, done), loss=loss * step.batches
            )
        return step.commit()

    def count(self, step: FrameworkStep, reports: list[Any]) -> None:
        """The step has committed."""
        trainer, state = self._trainer, self._trainer.state
        part = step.batches / step.count
        for loss, operations, tokens, done in reports:
            trainer._reknit_batches.apply(done)
            if trainer.args.logging_nan_inf_filter and not math.isfinite(loss):
                trainer._tr_loss += trainer._tr_loss / (1 + state.global_step - trainer._globalstep_last_logged) * part
            else:
                trainer._tr_loss += loss * part
            trainer.current_flos += operations
            state.num_input_tokens_seen += tokens
