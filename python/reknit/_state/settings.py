"""The settings that a program has given its optimizers and schedulers. Loading a state replaces them."""

import sys
import warnings
from collections import Counter
from collections.abc import Callable, Iterable
from typing import Any

#: What a scheduler changes as it goes.
_PROGRESS = {"last_epoch", "best", "num_bad_epochs", "cooldown_counter", "T_cur", "T_i", "last_lr"}

Parts = Iterable[tuple[str, Any]]


def _is_setting(value: object) -> bool:
    items = value if isinstance(value, list | tuple) else [value]
    return all(isinstance(item, bool | int | float) for item in items)


def _read(parts: Parts) -> dict[str, str]:
    if (torch := sys.modules.get("torch")) is None:
        return {}
    found: dict[str, Any] = {}
    for path, part in parts:
        if isinstance(part, torch.optim.Optimizer):
            for number, group in enumerate(part.param_groups):
                own = {key: value for key, value in group.items() if key not in ("params", "initial_lr")}
                # A scheduler changes the rate, and keeps the one that it was given.
                own["lr"] = group.get("initial_lr", group.get("lr"))
                found |= {f"{path}.param_groups[{number}][{key!r}]": value for key, value in own.items()}
        elif isinstance(part, torch.optim.lr_scheduler.LRScheduler):
            for key, value in vars(part).items():
                if key not in _PROGRESS and (not key.startswith("_") or key == "_milestones"):
                    found[f"{path}.{key}"] = sorted(value.elements()) if isinstance(value, Counter) else value
            inner = enumerate(getattr(part, "_schedulers", []))
            found |= _read((f"{path}._schedulers[{number}]", one) for number, one in inner)
    return {key: value if isinstance(value, str) else repr(value) for key, value in found.items() if _is_given(value)}


def _is_given(value: object) -> bool:
    return isinstance(value, str) or _is_setting(value)


class Settings:
    def __init__(self, parts: Parts) -> None:
        self._own = _read(parts)
        #: The settings that the job's state was first made with. They are saved and sent with it.
        self.of_job = dict(self._own)

    def adopt(self, of_job: dict[str, str] | None, parts: Parts) -> None:
        """Takes the settings of a state that has been loaded. The first release saved none, so `of_job` may be None."""
        self.of_job = _read(parts) if of_job is None else of_job

    def restore(self, parts: Callable[[], Parts], on_restore: Callable[[], object] | None) -> None:
        """Runs the program's `on_restore`, and warns of the new settings that it has not put into effect."""
        before = _read(parts())
        if on_restore is not None:
            on_restore()
        after, ignored = _read(parts()), []
        for key, own in self._own.items():
            if self.of_job.get(key, own) != own and own != after.get(key) == before.get(key):
                ignored.append(f"{key} is {self.of_job[key]} in the checkpoint and {own} in this program")
            else:
                self.of_job[key] = own
        if ignored:
            warnings.warn(
                f"the job resumes with the checkpoint's settings: {'; '.join(ignored)}. To change them, set them in "
                "reknit.join(on_restore=fn)",
                stacklevel=1,
            )
