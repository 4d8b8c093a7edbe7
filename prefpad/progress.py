"""Signs of life during long work, on standard error: a bar where that is a terminal, and otherwise a line."""

import os
import sys
import threading
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from typing import TypeVar

from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeElapsedColumn

from prefpad.notices import printable

T = TypeVar("T")

LIBRARIES = "Loading PyTorch and transformers"
_PATIENCE = 3.0  # seconds


def tracked(items: Iterable[T], description: str, total: int | None = None) -> Iterator[T]:
    if not sys.stderr.isatty() or not _is_first_here():
        with waiting(description):
            yield from items
        return
    columns = (TextColumn("{task.description}", markup=False), BarColumn(), MofNCompleteColumn(), TimeElapsedColumn())
    with Progress(*columns, console=Console(stderr=True), transient=True, redirect_stdout=False) as progress:
        yield from progress.track(items, total=total, description=printable(description))


@contextmanager
def waiting(description: str, unless: Callable[[], object] = bool) -> Iterator[None]:
    """Say what the block is doing, if it is still at it after a few seconds."""

    def announce() -> None:
        if not unless():
            print(f"prefpad: {printable(description)}...", file=sys.stderr)

    timer = threading.Timer(_PATIENCE, announce)
    timer.daemon = True
    if _is_first_here():
        timer.start()
    try:
        yield
    finally:
        timer.cancel()


def _is_first_here() -> bool:
    return os.environ.get("LOCAL_RANK", "0") in ("0", "-1")
