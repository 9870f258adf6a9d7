"""`validate`, `test` and `predict`, and validation in a fit.

The members share the batches out. Each then runs the stock loop over all results in their order, so its hooks, logs and
metrics see every batch once.
"""

import inspect
import math
from collections.abc import Iterator
from contextlib import ExitStack
from functools import partial
from typing import Any

from reknit._data.seeds import kept_streams
from reknit._frameworks.evaluation_data import EvaluationData, UnknownMetrics
from reknit._frameworks.replacing import replaced
from reknit.lightning import _state
from reknit.lightning._package import call_strategy, find, on_device, pl, uses_hook

_METHODS = {
    "setup_data": "",
    "on_run_start": "",
    "_build_kwargs": "batch batch_idx dataloader_idx",
    "_build_step_args_from_hook_kwargs": "hook_kwargs step_hook_name",
}
_StockEvaluation: Any = find("loops.evaluation_loop._EvaluationLoop", **_METHODS)
_StockPrediction: Any = find("loops.prediction_loop._PredictionLoop", **_METHODS)


class _TooLate(BaseException):
    """The job has made this evaluation before this worker came."""


class _Replay:
    """Stands for the loop's fetcher, and for the strategy's step."""

    def __init__(self, loop: Any, data: EvaluationData, results: Iterator[Any], needs_batches: bool) -> None:
        self._loop, self._data, self._results, self._needs_batches = loop, data, enumerate(results), needs_batches
        self._result: Any = None
        self.done = False

    def __next__(self) -> tuple[Any, int, int]:
        number, self._result = next(self._results)
        self.done, (loader, own) = number + 1 == len(self._data), self._data.place(number)
        with kept_streams():
            return self._data[number][1] if self._needs_batches else None, own, loader

    def step(self, hook: str, *_: Any) -> Any:
        output, done = self._result
        self._loop.trainer.strategy.batches.apply(hook, [done])
        return output

    def teardown(self) -> None:
        pass


class _Shared:
    """What both loops have beside the stock ones."""

    trainer: Any
    inference_mode: bool
    max_batches: Any
    _combined_loader: Any
    _data_fetcher: Any
    _module_mode: Any
    _replacements: ExitStack

    def _hook_stage(self) -> str:
        return "predict" if self.trainer.predicting else "test" if self.trainer.testing else "validation"

    def _run(self, stock: Any, too_late: Any) -> Any:
        # Tensors that are made in inference mode could not be trained or checked later.
        self.inference_mode = False
        with ExitStack() as self._replacements:
            try:
                return stock()
            except _TooLate:
                self._module_mode.restore(self.trainer.lightning_module)
                return too_late

    def _can_share(self) -> bool:
        """Otherwise every member computes all batches."""
        trainer, stage = self.trainer, self._hook_stage()
        step = getattr(trainer.lightning_module, f"{stage}_step")
        is_plain = (
            self._combined_loader._mode == "sequential" and "dataloader_iter" not in inspect.signature(step).parameters
        )
        return is_plain and not uses_hook(trainer, f"on_{stage}_batch_start")

    def _compute(self, data: EvaluationData, needs_output: bool, number: int, batch: Any) -> tuple[Any, list[Any]]:
        loop: Any = self
        trainer, hook, (loader, own) = self.trainer, f"{self._hook_stage()}_step", data.place(number)
        batch = on_device(trainer, batch, loader)
        keywords = loop._build_kwargs(batch, own, loader if loop.num_dataloaders > 1 else None)
        with trainer.strategy.batches.one(batch) as done:
            output = call_strategy(trainer, hook, *loop._build_step_args_from_hook_kwargs(keywords, hook))
        return output if needs_output else None, done

    def _share(self) -> None:
        """The start hooks have run. This computes the batches, and has the stock loop go through their results."""
        trainer, strategy, stage = self.trainer, self.trainer.strategy, self._hook_stage()
        member, is_fit = strategy.member, trainer.state.fn == "fit"
        if trainer.sanity_checking:
            return
        if not is_fit:
            _state.add_parts(trainer, strategy.batches)
            _state.hold(trainer)
        name = "evaluation in training" if is_fit else "evaluation"
        if not self._can_share():
            # A worker that joins here needs the job's state all the same.
            if member.map(EvaluationData([[0]], [None]), lambda *_: None, name, None) is None:
                raise _TooLate
            return
        self._data_fetcher.teardown()
        self._data_fetcher = None
        strategy.batches.metrics.find()
        limits = [None if math.isinf(limit) else int(limit) for limit in self.max_batches]
        data, needs_batches = (
            EvaluationData(self._combined_loader.flattened, limits),
            uses_hook(trainer, f"on_{stage}_batch_end"),
        )
        with strategy.computing():
            compute = partial(self._compute, data, needs_batches or trainer.predicting)
            if (results := member.map(data, compute, name, member.gpu)) is None:
                raise _TooLate
            self._data_fetcher = replay = _Replay(self, data, iter(list(results)), needs_batches)
        enter = self._replacements.enter_context
        enter(replaced(strategy, **{f"{stage}_step": partial(replay.step, f"{stage}_step")}))
        if not needs_batches:
            enter(replaced(strategy, batch_to_device=_unchanged))
            enter(replaced(trainer.lightning_module, _on_before_batch_transfer=_unchanged))


def _unchanged(batch: Any, **_: Any) -> Any:
    return batch


class EvaluationLoop(_Shared, _StockEvaluation):
    def setup_data(self) -> None:
        with self.trainer.strategy.member.as_main():
            super().setup_data()

    def run(self) -> Any:
        return self._run(super().run, [UnknownMetrics()])

    def on_run_start(self) -> None:
        super().on_run_start()
        self._share()


class PredictionLoop(_Shared, _StockPrediction):
    def setup_data(self) -> None:
        with self.trainer.strategy.member.as_main():
            super().setup_data()

    def run(self) -> Any:
        return self._run(super().run, None)

    def on_run_start(self) -> None:
        super().on_run_start()
        self._share()
        save = self.trainer.strategy.member.save

        def by_one(write: Any) -> Any:
            return lambda *arguments: save(lambda _: write(*arguments))

        for writer in self.trainer.callbacks:
            if isinstance(writer, pl.callbacks.BasePredictionWriter):
                hooks = {name: by_one(getattr(writer, name)) for name in ("write_on_batch_end", "write_on_epoch_end")}
                self._replacements.enter_context(replaced(writer, **hooks))
