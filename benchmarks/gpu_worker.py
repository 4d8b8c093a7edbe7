"""A child process that answers requests under a deadline, and the records that pass between it and `gpu_check.py`.

Only children import PyTorch. So the parent holds no GPU memory, and no driver or kernel can hang it.
"""

import os
import subprocess
import sys
import time
from contextlib import suppress
from dataclasses import dataclass, field
from enum import StrEnum
from multiprocessing.connection import Connection, Pipe
from pathlib import Path
from typing import Any

import psutil

ROOT = Path(__file__).resolve().parents[1]


class Status(StrEnum):
    PASSED = "passed"
    FAILED = "FAILED"
    SKIPPED = "skipped"
    OUT_OF_MEMORY = "out of memory"
    NOT_RUN = "not run"


@dataclass(frozen=True)
class Result:
    """What became of a side or a test. The `figures` are those of `steady.measure`."""

    status: Status
    note: str = ""
    figures: dict[str, float] = field(default_factory=dict)
    needs_restart: bool = False


@dataclass(frozen=True)
class Card:
    name: str
    capability: str
    total_bytes: int
    free_bytes: int
    bf16: bool
    simulated: bool
    versions: dict[str, str]


@dataclass(frozen=True)
class GpuTest:
    name: str
    parity: bool
    slow: bool


class WorkerEnded(RuntimeError):
    """The child crashed."""


class Worker:
    """The script gets a connection from `connect`, sends a greeting, and then answers each request once.

    A child that misses a deadline or crashes is killed, and the next request starts another. Deadlines are times of
    `time.monotonic`.
    """

    def __init__(self, script: str, arguments: list[str], environment: dict[str, str], log: Path) -> None:
        self.command = [sys.executable, str(Path(__file__).parent / script), *arguments]
        self.environment = environment
        self.log = log
        self.process: subprocess.Popen[bytes] | None = None

    def start(self, deadline: float) -> Any:
        """Returns the child's greeting."""
        self.connection, theirs = Pipe()
        with theirs, self.log.open("a") as log:
            self.process = subprocess.Popen(
                [*self.command, str(theirs.fileno())],
                cwd=ROOT,
                env=self.environment,
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                pass_fds=[theirs.fileno()],
            )
        return self._receive(deadline)

    def ask(self, request: object, seconds: float, deadline: float) -> Result:
        """A request that takes over `seconds` has failed. One that `deadline` cuts off sooner has not run."""
        if time.monotonic() >= deadline:
            return Result(Status.NOT_RUN, "no time was left")
        try:
            if self.process is None:
                self.start(deadline)
            with suppress(ConnectionError):  # receiving reports that the child has gone
                self.connection.send(request)
            result: Result = self._receive(min(time.monotonic() + seconds, deadline))
        except WorkerEnded as error:
            return Result(Status.FAILED, str(error))
        except TimeoutError:
            if time.monotonic() >= deadline:
                return Result(Status.NOT_RUN, "cut off at the deadline")
            return Result(Status.FAILED, f"it did not end within {seconds:g} seconds")
        if result.needs_restart:
            self.stop()
        return result

    def stop(self) -> None:
        """Kill the child and all that it has started, which may be in other process groups."""
        process = self.process
        self.process = None
        if process is None:
            return
        family = []
        if process.poll() is None:
            with suppress(psutil.NoSuchProcess):
                family = psutil.Process(process.pid).children(recursive=True)
        process.kill()
        for member in family:
            with suppress(psutil.NoSuchProcess):
                member.kill()
        self.connection.close()
        with suppress(subprocess.TimeoutExpired):
            process.wait(5)

    def _receive(self, deadline: float) -> Any:
        try:
            if self.connection.poll(max(deadline - time.monotonic(), 0)):
                return self.connection.recv()
        except (EOFError, ConnectionError):
            status = ""
            with suppress(subprocess.TimeoutExpired):
                status = f" with status {self.process and self.process.wait(2)}"
            self.stop()
            raise WorkerEnded(f"its process ended{status}") from None
        self.stop()
        raise TimeoutError("its process did not answer in time")


def connect() -> Connection:
    """The child's end of the connection."""
    descriptor = int(sys.argv[-1])
    os.set_inheritable(descriptor, False)
    return Connection(descriptor)
