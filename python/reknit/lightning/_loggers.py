"""Loggers and the progress bar, which follow the main member."""

import csv
from pathlib import Path
from typing import Any

from reknit._frameworks.member import Member
from reknit._frameworks.parts import Part
from reknit.lightning._package import find, is_lightnings, pl

_log_hyperparams = find("loggers.utilities._log_hyperparams")


def _reopen(logger: Any) -> None:
    """Has a CSVLogger append to its file, which it would remove."""
    path = Path(logger.log_dir, "metrics.csv")
    if path.is_file():
        kept = path.replace(path.with_suffix(".kept"))
        with kept.open(encoding="utf-8") as file:
            logger.experiment.metrics_keys = next(csv.reader(file), [])
        kept.replace(path)


class Loggers:
    """Those that number their runs all write into the main member's folder."""

    def __init__(self, trainer: Any, member: Member) -> None:
        self._trainer, self._member, self._has_opened = trainer, member, member.is_main
        self._numbered = [
            one for one in trainer.loggers if isinstance(one, pl.loggers.CSVLogger | pl.loggers.TensorBoardLogger)
        ]
        self._take(member.ask(self._versions())[0])
        member.handover.add("loggers", Part(self._versions, self._take), is_saved=False)

    def _versions(self) -> dict[str, Any]:
        return {str(number): logger.version for number, logger in enumerate(self._numbered)}

    def _take(self, versions: dict[str, Any]) -> None:
        for number, logger in enumerate(self._numbered):
            if (version := versions.get(str(number), logger.version)) != logger.version:
                logger._version, logger._experiment, self._has_opened = version, None, False

    def follow(self) -> None:
        """Call it whenever this worker may have become the main member."""
        if self._has_opened or not self._member.membership.is_main:
            return
        self._has_opened = True
        for logger in self._numbered:
            if isinstance(logger, pl.loggers.CSVLogger) and logger._experiment is None:
                _reopen(logger)
        if self._trainer.enable_autolog_hparams:
            _log_hyperparams(self._trainer)


def needs_own_bar(trainer: Any, member: Member) -> bool:
    """Whether Reknit's bar takes the place of Lightning's, which writes to stdout and stays with the first worker."""
    bar = trainer.progress_bar_callback
    if bar is None or member.membership.is_alone or not is_lightnings(type(bar)):
        return False
    bar.disable()
    return bool(getattr(bar, "refresh_rate", 1))
