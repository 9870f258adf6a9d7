"""What a joiner or a resumed job gets of a Lightning trainer."""

from typing import Any

from reknit._frameworks import parts
from reknit._frameworks.parts import Attributes, Part
from reknit._frameworks.succession import by_name
from reknit.lightning._batches import Batches, stock_attributes
from reknit.lightning._package import pl

_LOGGING = ("_progress_bar_metrics", "_logged_metrics", "_callback_metrics", "_current_fx", "_first_loop_iter")
#: The arguments of `log` that a result keeps.
_META = ("prog_bar", "logger", "on_step", "on_epoch", "add_dataloader_idx", "metric_attribute")
#: Their attributes are about this process's screen or clock.
_LOCAL = (
    pl.callbacks.ProgressBar,
    pl.callbacks.Timer,
    pl.callbacks.LearningRateMonitor,
    pl.callbacks.ThroughputMonitor,
)


def _counts(loop: Any) -> Part:
    """How many epochs, batches and steps the fit has had."""
    epoch = loop.epoch_loop
    optimizer = epoch.automatic_optimization.optim_progress.optimizer
    each = loop.epoch_progress, epoch.batch_progress, epoch.scheduler_progress, optimizer.step, optimizer.zero_grad
    tables = [vars(tracker) for progress in each for tracker in (progress.total, progress.current)]
    slots = [(table, key) for table in tables for key in table]
    slots += [(vars(epoch.batch_progress), "is_last_batch"), (vars(epoch), "_batches_that_stepped")]
    slots += [(vars(epoch.val_loop), "_has_run")]

    def write(values: dict[str, Any]) -> None:
        for (table, key), value in zip(slots, values["counts"], strict=True):
            table[key] = value

    return Part(lambda: {"counts": tuple(table[key] for table, key in slots)}, write)


def _results(trainer: Any, batches: Batches) -> Part:
    """What has been logged in this epoch so far."""
    results = trainer.fit_loop.epoch_loop._results

    def read() -> dict[str, Any]:
        values: dict[str, Any] = {}
        for key, result in results.items():
            meta = result.meta
            options = {name: getattr(meta, name) for name in _META}
            options |= {"reduce_fx": meta.reduce_fx.__name__, "rank_zero_only": meta.sync.rank_zero_only}
            sums = (result.value, getattr(result, "cumulated_batch_size", None)) if result.is_tensor else None
            values[f"call/{key}"] = meta.fx, meta.name, options
            values[f"sums/{key}"] = sums, result._forward_cache, result.has_reset
        return values

    def write(values: dict[str, Any]) -> None:
        for key in (path.removeprefix("call/") for path in values if path.startswith("call/")):
            (hook, name, options), (sums, cached, has_reset) = values[f"call/{key}"], values[f"sums/{key}"]
            value = batches.metrics.named(options["metric_attribute"]) if sums is None else sums[0]
            results.pop(key, None)
            results.log(hook, name, value, sync_dist_fn=trainer.strategy.reduce, batch_size=1, **options)
            result = results[key]
            result._forward_cache, result.has_reset = cached, has_reset
            if sums is not None:
                result.value, result.cumulated_batch_size = sums

    return Part(read, write)


def hold(trainer: Any) -> None:
    """Makes the trainer's module and optimizer the job's state. A fit's optimizer stays in it afterwards."""
    strategy = trainer.strategy
    entries = {"model": trainer.lightning_module, "scaler": getattr(trainer.precision_plugin, "scaler", None)}
    if strategy.fitted is trainer.lightning_module:
        entries |= {"optimizer": next(iter(strategy.optimizers), None)}
        entries |= {f"scheduler {at}": one.scheduler for at, one in enumerate(strategy.lr_scheduler_configs)}
    strategy.member.hold(entries)


def add_parts(trainer: Any, batches: Batches) -> None:
    add, module = trainer.strategy.member.handover.add, trainer.lightning_module
    add("module", Attributes(module, stock_attributes()))
    batches.metrics.find()
    add("metrics", batches.metrics.part())
    add("counts", _counts(trainer.fit_loop), is_saved=False)
    add("results", _results(trainer, batches))
    add("logging", parts.named(trainer._logger_connector, _LOGGING))
    if trainer.datamodule is not None:
        add("data module", parts.state_dict_of(trainer.datamodule), is_saved=False)
    for name, callback in by_name(trainer.callbacks).items():
        if isinstance(callback, pl.callbacks.ModelCheckpoint):
            # Its own `load_state_dict` ignores a state from another folder, and a joiner has not found the job's.
            add(f"folder of {name}", parts.named(callback, ["dirpath"]), is_saved=False)
            add(name, Attributes(callback, ["_last_time_checked"]), is_saved=False)
            continue
        add(f"state of {name}", parts.state_dict_of(callback), is_saved=False)
        if not isinstance(callback, _LOCAL):
            add(name, Attributes(callback, (), module), is_saved=not isinstance(callback, pl.callbacks.EarlyStopping))
