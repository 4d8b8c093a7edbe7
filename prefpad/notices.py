"""What prefpad tells the user while it works: counts, cuts, fallbacks and ignored settings.

Notices go to the `prefpad` logger. They reach standard error unless the program has set up logging of its own.
"""

import logging
import os
import re
import sys
from collections import deque
from collections.abc import Iterator
from contextlib import contextmanager

logger = logging.getLogger("prefpad")
given = deque[str](maxlen=200)  # the latest notices, for a run's report

_CONTROL = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff]")


def printable(text: str) -> str:
    r"""Spell out control characters, so that a user's text cannot drive the terminal. Newlines and tabs stay.

    >>> print(printable("red\x1b[31m"))
    red\x1b[31m
    """
    return _CONTROL.sub(lambda match: ascii(match[0])[1:-1], text)


def say(message: str) -> None:
    """Report a fact, from the first process of a distributed run only."""
    _log(logging.INFO, message)


def warn(message: str) -> None:
    """Report something that the user may want to change, from the first process only."""
    _log(logging.WARNING, message)


@contextmanager
def repeating() -> Iterator[None]:
    """For work that is done a second time, and whose notices have all been given."""
    before = logger.disabled
    logger.disabled = True
    try:
        yield
    finally:
        logger.disabled = before


def _log(level: int, message: str) -> None:
    if os.environ.get("RANK", "0") in ("0", "-1"):
        logger.log(level, "%s", printable(message))
        if not logger.disabled:
            given.append(message)


class _StderrUnlessConfigured(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        if not logging.getLogger().handlers:
            print(f"prefpad: {record.getMessage()}", file=sys.stderr)


def _is_about_training(record: logging.LogRecord) -> bool:
    """peft imports bitsandbytes, which then looks for a CPU kernel for inference that prefpad never uses."""
    return "gemm_4bit_forward" not in str(record.msg)


def quiet_libraries() -> None:
    """For the commands and recipes, whose log is ours. Call it before the libraries are imported."""
    logging.getLogger("bitsandbytes.backends.cpu.ops").addFilter(_is_about_training)


logger.addHandler(_StderrUnlessConfigured())
if logger.level == logging.NOTSET:
    logger.setLevel(logging.INFO)
