"""Evaluation. The members share the batches out, and each then gives all results to the stock loop, in their order."""

from collections.abc import Callable, Iterator
from contextlib import nullcontext
from typing import Any

import torch
from accelerate.data_loader import DataLoaderStateMixin
from transformers.trainer_pt_utils import find_batch_size
from transformers.trainer_utils import EvalLoopOutput

from reknit._frameworks.evaluation_data import EvaluationData, UnknownMetrics
from reknit._frameworks.replacing import replaced
from reknit.transformers import _state


class _Replay(DataLoaderStateMixin):
    """Stands for the loader, and for `prediction_step`."""

    def __init__(self, trainer: Any, loader: Any, results: Iterator[Any], count: int) -> None:
        self._trainer, self._results, self._count = trainer, results, count
        self.dataset, self.gradient_state = getattr(loader, "dataset", None), trainer.accelerator.gradient_state
        self._outputs: Any = None

    def __len__(self) -> int:
        return self._count

    def __iter__(self) -> Iterator[Any]:
        self.begin()
        try:
            for number, (size, inputs, self._outputs, done) in enumerate(self._results, 1):  # noqa: B020
                self._trainer._reknit_batches.apply(done)
                # The stock loop repeats a batch's loss for a full batch, and cuts the last one to this.
                self.end_of_dataloader = number == self._count
                self.remainder = size if size and size < self._trainer.args.eval_batch_size else 0
                yield inputs or ({"samples": torch.empty(size, 0)} if size else {})
        finally:
            self.end()

    def prediction_step(self, *arguments: Any, **keywords: Any) -> Any:
        return self._outputs


def _prepared_model(trainer: Any) -> Any:
    args, model = trainer.args, trainer.model
    if not trainer.accelerator._models:
        model = trainer.model_wrapped = trainer.accelerator.prepare_model(model, evaluation_mode=True)
    if not trainer.is_in_train and (args.fp16_full_eval or args.bf16_full_eval):
        model = model.to(dtype=torch.float16 if args.fp16_full_eval else torch.bfloat16, device=args.device)
    model.eval()
    if callable(getattr(trainer.optimizer, "eval", None)):
        trainer.optimizer.eval()
    return model


def evaluate(
    trainer: Any, loader: Any, stock: Callable[[Any], Any], loss_only: bool | None, ignore_keys: list[str] | None
) -> Any:
    member, args, model = trainer._reknit, trainer.args, _prepared_model(trainer)
    loss_only = args.prediction_loss_only if loss_only is None else loss_only

    def compute(_: int, inputs: Any) -> tuple[int | None, Any, tuple[Any, Any, Any], list[Any]]:
        size, inputs = find_batch_size(inputs), trainer._prepare_input(inputs)
        with trainer._reknit_batches.one() as done:
            loss, logits, labels = trainer.prediction_step(model, inputs, loss_only, ignore_keys=ignore_keys)
            if logits is not None and trainer.preprocess_logits_for_metrics is not None:
                logits = trainer.preprocess_logits_for_metrics(logits, labels)
        return size, inputs if "inputs" in args.include_for_metrics else None, (loss, logits, labels), done

    if not trainer.is_in_train:
        _state.hold(trainer)
    data, loop = EvaluationData([loader], [None]), trainer._reknit_loop
    with nullcontext() if loop is None else loop.computing():
        results = member.map(data, compute, "evaluation in training" if trainer.is_in_train else "evaluation", None)
        if results is None:
            return EvalLoopOutput(None, None, UnknownMetrics(), 0)
        # They may be computed only now, so the trainer keeps its own methods until they are there.
        replay = _Replay(trainer, loader, iter(list(results)), len(data))
    with replaced(trainer, prediction_step=replay.prediction_step, preprocess_logits_for_metrics=None):
        return stock(replay)
