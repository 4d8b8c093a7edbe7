"""The error that users can cause, and how a command ends on one."""

import errno
import signal
import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from typing import cast

from prefpad.notices import printable

_ENDING = [getattr(signal, name) for name in ("SIGTERM", "SIGHUP") if hasattr(signal, name)]


class PrefPadError(ValueError):
    """Bad input or settings. The message says what is wrong, where, and how to mend it."""


class PrefPadWarning(UserWarning):
    """The run goes on, but not quite as it was asked to."""


def hub_advice(error: BaseException) -> str:
    """What to do about a failure to load from the Hub, going by its cause. Empty if the cause says it all."""
    causes = set[str]()
    cause = cast(BaseException | None, error)
    while cause is not None:
        causes.update(kind.__name__ for kind in type(cause).__mro__)
        cause = cause.__cause__
    if "GatedRepoError" in causes:
        return "It is gated: accept its terms on its page, and run `hf auth login`."
    if causes & {"RepositoryNotFoundError", "DatasetNotFoundError"}:
        return "Check the name or path. If it is private or gated, run `hf auth login`."
    if causes & {"LocalEntryNotFoundError", "ConnectionError", "TransportError"}:
        return "Check the name or path, and the connection."
    return "Check the name or path." if "HFValidationError" in causes else ""


@contextmanager
def exit_on_error() -> Iterator[None]:
    """Print a `PrefPadError` or a full disk without a traceback, and exit with status 1."""
    try:
        yield
    except (PrefPadError, OSError) as error:
        message = str(error)
        if isinstance(error, OSError):
            if error.errno not in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG):
                raise
            message = f"Cannot write {error.filename or 'the output'}: {error.strerror}. Free some space."
        try:
            sys.stdout.flush()
        except OSError:  # Python would try again as it exits, and complain
            with suppress(OSError):
                sys.stdout.close()
        print(f"prefpad: error: {printable(message)}", file=sys.stderr)
        raise SystemExit(1) from None


class _Signalled(BaseException):
    """It is no `Exception`, so that no library takes it for a failure of its own and goes on."""


@contextmanager
def ending_on_signals() -> Iterator[None]:
    """A signal that would end the process at once unwinds the block instead, so that temporary files are removed."""

    def unwind(number: int, frame: object) -> None:
        raise _Signalled(signal.Signals(number).name)

    unhandled = [number for number in _ENDING if signal.getsignal(number) == signal.SIG_DFL]
    try:
        with _handling(unhandled, unwind):
            yield
    except _Signalled as stop:
        if not unhandled:  # an outer block is waiting for it
            raise
        raise PrefPadError(f"Stopped by {stop}. No output is left half written. Run it again to finish.") from None


@contextmanager
def postponing_signals() -> Iterator[None]:
    """For a few quick steps that must all be taken. A signal that arrives among them acts afterwards."""
    arrived: list[int] = []
    try:
        with _handling([*_ENDING, signal.SIGINT], lambda number, frame: arrived.append(number)):
            yield
    finally:
        if arrived:
            signal.raise_signal(arrived[0])


@contextmanager
def _handling(numbers: list[signal.Signals], handler: Callable[[int, object], None]) -> Iterator[None]:
    """Only the main thread may set a handler, and one that was set outside Python could not be put back."""
    numbers = numbers if threading.current_thread() is threading.main_thread() else []
    before = {number: signal.signal(number, handler) for number in numbers if signal.getsignal(number) is not None}
    try:
        yield
    finally:
        for number, earlier in before.items():
            signal.signal(number, earlier)
