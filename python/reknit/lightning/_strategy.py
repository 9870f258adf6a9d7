"""The strategy. It shows Lightning one process with one device, and puts Reknit's loops in place of the stock ones."""

import glob
import os
from contextlib import AbstractContextManager, nullcontext, suppress
from functools import partial
from typing import Any

import torch

from reknit import _device
from reknit._errors import UsageError, warn_caller
from reknit._frameworks.joining import Options
from reknit._frameworks.member import Member
from reknit._frameworks.parts import Settings
from reknit._frameworks.steps import Saved
from reknit._frameworks.succession import Succession
from reknit._job import Job
from reknit._shards import shard
from reknit._state.sharded import ShardedState
from reknit.lightning import _refusals
from reknit.lightning._batches import Batches
from reknit.lightning._evaluation import EvaluationLoop, PredictionLoop
from reknit.lightning._fit import FitLoop
from reknit.lightning._loggers import Loggers
from reknit.lightning._package import find, pl
from reknit.lightning._preparation import prepare_data

_SingleDevice: Any = find("strategies.SingleDeviceStrategy")
_rank_zero_only = find("utilities.rank_zero_only")
find("trainer.connectors.signal_connector._SignalConnector", register_signal_handlers="")
find("trainer.connectors.data_connector._DataConnector", prepare_data="")
find(
    "trainer.connectors.checkpoint_connector._CheckpointConnector",
    _select_ckpt_path="state_fn ckpt_path model_provided model_connected",
)
#: The key of a checkpoint under which it has what Reknit needs.
_KEY = "reknit"


class Strategy(_SingleDevice):
    """Has a `lightning.Trainer` go on while workers die, leave and join.

    `global_batch` is the number of samples in a step. By default it is the loader's `batch_size` times
    `accumulate_grad_batches` times the number of workers that the job has begun with.

    With `exact=True` the result is the same, bit for bit, with any workers. With `shard_optimizer=True` they share the
    optimizer's state out. With `checkpoint_dir` the job keeps checkpoints of its own there, and resumes by itself.
    """

    strategy_name = "reknit"
    optimizers: list[Any]

    def __init__(
        self,
        global_batch: int | None = None,
        exact: bool = False,
        *,
        shard_optimizer: bool = False,
        checkpoint_dir: str | os.PathLike[str] | None = None,
    ) -> None:
        self._options = Options(global_batch, bool(exact), bool(shard_optimizer), checkpoint_dir).checked()
        self._member: Member | None = None
        super().__init__()
        # Lightning sets these two.
        self.parallel_devices: list[torch.device] | None = None
        self._layer_sync: Any = None
        self._loggers: Loggers | None = None
        #: Whether the program is setting up, where it may split its data by `global_rank`.
        self._is_setting_up = False
        self._has_warned = False
        #: For the loops: the module whose optimizer this has, and Reknit's part of the checkpoint that a fit resumes.
        self.fitted: Any = None
        self.saved: Saved | None = None
        self.settings: Settings | None = None
        self.succession: Succession | None = None

    @property
    def job(self) -> Job:
        """The job, for `once` and `is_main`. It is joined as the first `fit` or evaluation begins."""
        return self.member.job

    @property
    def member(self) -> Member:
        if self._member is None:
            raise UsageError("the strategy joins its job only as fit, validate, test or predict begins")
        return self._member

    def computing(self) -> AbstractContextManager[None]:
        return nullcontext() if self.settings is None else self.settings.computing()

    # One process, with one device.

    @property
    def root_device(self) -> torch.device:
        if not isinstance(self.accelerator, pl.accelerators.CUDAAccelerator):
            return torch.device("cpu")
        if (given := _device.given()) == "cpu":
            raise UsageError('this worker was started with --device cpu; pass Trainer(accelerator="cpu")')
        return torch.device(given or (self.parallel_devices[0] if self.parallel_devices else "cuda:0"))

    @property
    def is_global_zero(self) -> bool:
        return self._member is None or self._member.is_main

    @property
    def global_rank(self) -> int:
        return int(not (self.is_global_zero or self._is_setting_up))

    @global_rank.setter
    def global_rank(self, _: int) -> None:
        pass

    @property
    def local_rank(self) -> int:
        return self.global_rank

    @local_rank.setter
    def local_rank(self, _: int) -> None:
        pass

    def _show_role(self, is_main: bool) -> None:
        _rank_zero_only.rank = int(not is_main)
        for follower in (self._loggers, self.succession):
            if follower is not None:
                follower.follow()

    def setup_environment(self) -> None:
        trainer = self.lightning_module.trainer
        _refusals.check_trainer(trainer)
        if trainer.state.fn == "fit":
            _refusals.check_fit(trainer)
        super().setup_environment()
        if self._member is None:
            self._join(trainer)
        if self.settings is not None:
            self.settings.is_over = True
        self.saved = self.succession = self.settings = None
        self.member.is_apart, self._is_setting_up = False, True
        self.member.show_role()
        self._loggers = self._loggers or Loggers(trainer, self.member)

    def _join(self, trainer: Any) -> None:
        saves = trainer.checkpoint_callback is not None and not trainer.fast_dev_run
        folder = trainer.default_root_dir if saves and "://" not in trainer.default_root_dir else None
        self._member = member = Member(self._options, folder, self._show_role)
        if member.membership.is_alone and (devices := len(self.parallel_devices or ())) > 1:
            warn_caller(f"this is one worker, on one of {devices} devices; start it with `reknit run -n {devices}`")
        trainer.fit_loop.__class__, trainer.predict_loop.__class__ = FitLoop, PredictionLoop
        for loop in (trainer.fit_loop.epoch_loop.val_loop, trainer.validate_loop, trainer.test_loop):
            loop.__class__ = EvaluationLoop
        trainer._data_connector.prepare_data = partial(prepare_data, trainer, member)
        # SIGTERM drains the worker.
        trainer._signal_connector.register_signal_handlers = lambda: None
        select = trainer._checkpoint_connector._select_ckpt_path

        def select_unless_late(stage: str, *arguments: Any, **keywords: Any) -> Any:
            """A worker that has missed the fit knows of no best checkpoint, and gets the weights from the job."""
            return (
                None
                if member.joined.has_missed_training and not member.is_member
                else select(stage, *arguments, **keywords)
            )

        trainer._checkpoint_connector._select_ckpt_path = select_unless_late

    def setup(self, trainer: Any) -> None:
        super().setup(trainer)
        self.batches, self._is_setting_up = Batches(self.lightning_module), False

    def setup_optimizers(self, trainer: Any) -> None:
        super().setup_optimizers(trainer)
        _refusals.check_optimizers(self.optimizers)
        self.fitted = self.lightning_module
        if self._options.shard_optimizer:
            self.optimizers = [one if isinstance(one, ShardedState) else shard(one) for one in self.optimizers]

    # What DDP's processes would do together. Every member has all results, so there is nothing to reduce or gather.

    def barrier(self, *arguments: Any, **keywords: Any) -> None:
        if self._member is not None:
            self._member.wait()

    def broadcast(self, obj: Any, src: int = 0) -> Any:
        return obj if self._member is None else self._member.ask(obj)[0]

    def reduce_boolean_decision(self, decision: bool, all: bool = True) -> bool:
        decisions = [decision] if self._member is None else self._member.ask(bool(decision))
        return False not in decisions if all else True in decisions

    def all_gather(self, tensor: torch.Tensor, group: Any = None, sync_grads: bool = False) -> torch.Tensor:
        if self.batches.is_in_batch and not self._has_warned:
            self._has_warned = True
            warn_caller(
                "all_gather in a step gives only that batch, as on one device. For a loss over the whole global "
                "batch, write a loop with job.steps(lockstep=True)"
            )
        return tensor

    # Checkpoints.

    def optimizer_state(self, optimizer: Any) -> dict[str, Any]:
        """That of a sharded one is put together by the member that saves."""
        return {} if isinstance(optimizer, ShardedState) else super().optimizer_state(optimizer)

    def save_checkpoint(self, checkpoint: dict[str, Any], filepath: Any, storage_options: Any = None) -> None:
        is_whole = "optimizer_states" in checkpoint

        def write(states: list[Any]) -> None:
            saved = self.lightning_module.trainer.fit_loop.saved() if is_whole else None
            own: dict[str, Any] = {"optimizer_states": states} if states else {}
            own |= {} if saved is None else {_KEY: torch.frombuffer(bytearray(saved), dtype=torch.uint8)}
            self._write(checkpoint | own, os.fspath(filepath), storage_options)

        self.member.save(write, [one for one in self.optimizers if is_whole and isinstance(one, ShardedState)])
        self.member.has_saved = True

    def _write(self, checkpoint: dict[str, Any], path: str, options: Any) -> None:
        """The file appears only when it is whole. Lightning's own may be copied into place from another disk."""
        if "://" in path or type(self.checkpoint_io) is not pl.plugins.TorchCheckpointIO:
            return self.checkpoint_io.save_checkpoint(checkpoint, path, storage_options=options)  # type: ignore[no-any-return]
        folder = os.path.dirname(path)
        for earlier in glob.glob(os.path.join(glob.escape(folder), ".partial-*")):
            with suppress(FileNotFoundError):
                os.remove(earlier)
        os.makedirs(folder or ".", exist_ok=True)
        with open(os.path.join(folder, f".partial-{os.urandom(4).hex()}"), "wb") as file:
            torch.save(checkpoint, file)
        os.replace(file.name, path)

    def remove_checkpoint(self, filepath: Any) -> None:
        self.member.save(lambda _: self.checkpoint_io.remove_checkpoint(filepath))

    def load_checkpoint(self, checkpoint_path: Any, *arguments: Any, **keywords: Any) -> dict[str, Any]:
        checkpoint: dict[str, Any] = super().load_checkpoint(checkpoint_path, *arguments, **keywords)
        if _KEY in checkpoint:
            self.saved = Saved.decode(checkpoint[_KEY].numpy().tobytes(), f"Reknit's part of {checkpoint_path}")
        return checkpoint
