"""The package's logger. `_native` uses it before torch is imported, so it must not import torch."""

import logging
import os
import sys
from typing import TextIO

_VARIABLE = "MINDIE_LOG_LEVEL"
_LEVELS = {
    "debug": logging.DEBUG,
    "info": logging.INFO,
    "warn": logging.WARNING,
    "warning": logging.WARNING,
    "error": logging.ERROR,
    "critical": logging.CRITICAL,
    "null": logging.CRITICAL + 1,
}


def current_rank() -> int:
    distributed = sys.modules.get("torch.distributed")
    if distributed is not None and hasattr(distributed, "is_initialized") and distributed.is_initialized():
        return distributed.get_rank()
    rank = os.environ.get("RANK", "").strip()
    return int(rank) if rank.isdecimal() else 0


def printable(text: str) -> str:
    """Spells out whatever could break a line or steer a terminal."""
    return text if text.isprintable() else "".join(char if char.isprintable() else repr(char)[1:-1] for char in text)


class _Formatter(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        header = f"{self.formatTime(record)} [{record.process}] [rank {current_rank()}] mindiesd {record.levelname}"
        lines = [f"{header}: {record.getMessage()}"]
        for trace in (record.exc_info and self.formatException(record.exc_info), record.stack_info):
            # Behind the bar, no line of an exception's text can pass for a record.
            lines += [f"    | {line}" for line in trace.split("\n")] if trace else []
        return "\n".join(map(printable, lines))


class _CurrentStderr(logging.StreamHandler):  # type: ignore[type-arg]  # not subscriptable in Python 3.10
    """Progress bars, notebooks and test runners replace sys.stderr after the import."""

    def __init__(self) -> None:
        logging.Handler.__init__(self)

    @property
    def stream(self) -> TextIO:
        return sys.stderr


def apply_level(setting: str) -> None:
    """Other MindIE products share the variable, as in `sd:debug;llm:info`. Of the entries for us, the last wins."""
    entries = [entry.rpartition(":") for entry in setting.lower().split(";") if entry.strip()]
    names = [name.strip() for scope, _, name in entries if scope.strip() in ("", "*", "sd")]
    is_garbled = any(":" in scope or scope.strip() in _LEVELS for scope, _, _ in entries)
    name = setting if is_garbled else names[-1] if names else "info"
    logger.setLevel(_LEVELS.get(name, logging.INFO))
    if name not in _LEVELS:
        logger.warning("%s must be one of %s, got %.80r. Using info.", _VARIABLE, ", ".join(_LEVELS), name)


logger = logging.getLogger("mindie-sd")
logger.propagate = False
_handler = _CurrentStderr()
_handler.setFormatter(_Formatter())
logger.addHandler(_handler)
apply_level(os.environ.get(_VARIABLE, ""))

rank0_logger = logger.getChild("rank0")
rank0_logger.addFilter(lambda _: current_rank() == 0)
