"""The Trainer. It replaces the loop, shares evaluation out and has one member save; all else is the stock one's."""

import functools
import os
from typing import Any, TypeVar

import transformers

from reknit._errors import UsageError
from reknit._frameworks.joining import Options
from reknit._frameworks.member import Member
from reknit._job import Job
from reknit.transformers import _evaluation, _refusals, _saving
from reknit.transformers._batches import Batches
from reknit.transformers._loop import Loop
from reknit.transformers._process import show_role

T = TypeVar("T", bound=type)


class Trainer(transformers.Trainer):
    """`transformers.Trainer`, which goes on while workers die, leave and join. It takes four more arguments.

    `global_batch` is the number of samples in a step. By default it is `per_device_train_batch_size` times
    `gradient_accumulation_steps` times the number of workers that the job has begun with.

    With `exact=True` the result is the same, bit for bit, with any workers. With `shard_optimizer=True` they share the
    optimizer's state out. With `checkpoint_dir` the job keeps checkpoints of its own there, and resumes by itself.
    """

    _reknit_options: Options | None = None
    #: The training that is under way, or else the last.
    _reknit_loop: Loop | None = None

    def __init__(
        self,
        model: Any = None,
        args: Any = None,
        *arguments: Any,
        global_batch: int | None = None,
        exact: bool = False,
        shard_optimizer: bool = False,
        checkpoint_dir: str | os.PathLike[str] | None = None,
        **keywords: Any,
    ) -> None:
        _refusals.check_version()
        options = self._reknit_options or Options(global_batch, bool(exact), bool(shard_optimizer), checkpoint_dir)
        args = transformers.TrainingArguments(output_dir="tmp_trainer") if args is None else args
        _refusals.check_arguments(args)
        args._n_gpu = min(args.n_gpu, 1)
        folder = None if args.save_strategy == "no" else args.output_dir
        self._reknit = member = Member(options.checked(), folder, self._show_role)
        member.show_role()
        own = {name for name in vars(self) if not name.startswith("_reknit")}
        super().__init__(model, args, *arguments, **keywords)
        self.accelerator.wait_for_everyone = member.wait
        self._reknit_batches = Batches(self, {*vars(self), "_reknit_batches", "_reknit_loop"} - own)

    @property
    def job(self) -> Job:
        """The job that this trainer has joined, for `once` and `is_main`."""
        return self._reknit.job

    def _show_role(self, is_main: bool) -> None:
        show_role(is_main)
        if (state := vars(self).get("state")) is not None:
            state.is_world_process_zero = state.is_local_process_zero = is_main
        if self._reknit_loop is not None:
            self._reknit_loop.follow_role()

    def get_total_train_batch_size(self, args: Any) -> int:
        width = 1 if self._reknit_loop is None else self._reknit_loop.width
        return int(super().get_total_train_batch_size(args) * width)

    def _inner_training_loop(
        self,
        batch_size: int | None = None,
        args: Any = None,
        resume_from_checkpoint: str | None = None,
        trial: Any = None,
        ignore_keys_for_eval: list[str] | None = None,
    ) -> Any:
        self._reknit_loop = Loop(self, resume_from_checkpoint, ignore_keys_for_eval)
        return self._reknit_loop.run()

    def train(self, resume_from_checkpoint: Any = None, trial: Any = None, *arguments: Any, **keywords: Any) -> Any:
        _refusals.check_trainer(self, Trainer, trial)
        self._reknit.show_role()
        is_path = isinstance(resume_from_checkpoint, str | os.PathLike)
        if is_path and not self._reknit.is_member and not os.path.exists(resume_from_checkpoint):
            # The running job has replaced it since the script looked. This worker's state comes from the job anyway.
            resume_from_checkpoint = True
        return super().train(resume_from_checkpoint, trial, *arguments, **keywords)

    def log(self, logs: dict[str, float], *arguments: Any, **keywords: Any) -> None:
        if not self._reknit_batches.defers(logs):
            super().log(logs, *arguments, **keywords)

    def get_eval_dataloader(self, *arguments: Any, **keywords: Any) -> Any:
        with self._reknit.as_main():
            return super().get_eval_dataloader(*arguments, **keywords)

    def evaluation_loop(
        self,
        dataloader: Any,
        description: str,
        prediction_loss_only: bool | None = None,
        ignore_keys: list[str] | None = None,
        metric_key_prefix: str = "eval",
    ) -> Any:
        stock = functools.partial(
            super().evaluation_loop,
            description=description,
            prediction_loss_only=prediction_loss_only,
            ignore_keys=ignore_keys,
            metric_key_prefix=metric_key_prefix,
        )
        return _evaluation.evaluate(self, dataloader, stock, prediction_loss_only, ignore_keys)

    def save_model(self, output_dir: str | None = None, _internal_call: bool = False) -> None:
        stock = super().save_model
        self._reknit.save(lambda _: stock(output_dir, _internal_call))

    def save_state(self) -> None:
        stock = super().save_state
        self._reknit.save(lambda _: stock())

    def save_metrics(self, *arguments: Any, **keywords: Any) -> None:
        stock = super().save_metrics
        self._reknit.save(lambda _: stock(*arguments, **keywords))

    def _save_checkpoint(self, model: Any, trial: Any) -> None:
        _saving.save_checkpoint(self)


@functools.cache
def elastic(cls: T) -> T:
    """`Trainer` for a subclass of `transformers.Trainer` such as `Seq2SeqTrainer` or TRL's `SFTTrainer`."""
    if not isinstance(cls, type) or not issubclass(cls, transformers.Trainer):
        raise UsageError(f"elastic() takes a subclass of transformers.Trainer, not {cls!r:.80}")
    if issubclass(cls, Trainer):
        return cls
    if cls is transformers.Trainer:
        return Trainer  # type: ignore[return-value]

    def start(
        self: Any,
        *arguments: Any,
        global_batch: int | None = None,
        exact: bool = False,
        shard_optimizer: bool = False,
        checkpoint_dir: str | os.PathLike[str] | None = None,
        **keywords: Any,
    ) -> None:
        self._reknit_options = Options(global_batch, bool(exact), bool(shard_optimizer), checkpoint_dir)
        super(made, self).__init__(*arguments, **keywords)
        if not hasattr(self, "_reknit"):
            raise UsageError(f"{cls.__name__}.__init__ must call super().__init__, and not that of a class by its name")

    # Reknit's class comes between the subclass and the stock one, so what the subclass overrides runs around it.
    members = {"__init__": start, "__module__": __package__, "__doc__": cls.__doc__}
    made: Any = type(cls.__name__, (cls, Trainer), members)
    return made  # type: ignore[no-any-return]
