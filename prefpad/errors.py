"""The error that users can cause, and how a command ends on one."""

import sys
from collections.abc import Iterator
from contextlib import contextmanager

from prefpad.notices import printable


class PrefPadError(ValueError):
    """Bad input or settings. The message says what is wrong, where, and how to mend it."""


class PrefPadWarning(UserWarning):
    """The run goes on, but not quite as it was asked to."""


@contextmanager
def exit_on_error() -> Iterator[None]:
    """Print a `PrefPadError` without a traceback, and exit with status 1."""
    try:
        yield
    except PrefPadError as error:
        print(f"prefpad: error: {printable(str(error))}", file=sys.stderr)
        raise SystemExit(1) from None
