"""The replies drawn so far, in a file beside the output. A run that is stopped at any moment goes on from it.

Its first line holds the settings, and each further line one prompt's replies, in the order in which they arrived.
"""

import json
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import BinaryIO

from filelock import FileLock, Timeout

from prefpad.atomic import writing_to
from prefpad.encode.saved import differences
from prefpad.encode.store import cache_home, digest
from prefpad.errors import PrefPadError
from prefpad.loop.records import Drawn

KIND = "prefpad replies in progress"
VERSION = 1


class Journal:
    """Memory holds only where each prompt's line starts."""

    def __init__(self, path: Path, file: BinaryIO, settings: dict[str, object]) -> None:
        self.path = path
        self._file = file
        self._starts = dict[int, int]()
        file.seek(0)
        if first := file.readline():
            self._check(first, settings)
        else:
            self._write({"format": KIND, "version": VERSION, **settings})
        end = file.tell()
        with suppress(ValueError, TypeError):  # a line that a crash has torn is dropped, and drawn again
            for line in iter(file.readline, b""):
                self._starts[Drawn(*json.loads(line[:-1])).number] = end
                end = end + len(line)
        file.truncate(end)

    def __len__(self) -> int:
        return len(self._starts)

    def __contains__(self, number: object) -> bool:
        return number in self._starts

    def __getitem__(self, number: int) -> Drawn:
        self._file.seek(self._starts[number])
        return Drawn(*json.loads(self._file.readline()))

    def add(self, drawn: Drawn) -> None:
        self._starts[drawn.number] = self._write(drawn)

    def _write(self, value: object) -> int:
        with writing_to(self.path, "Free some space, and run the command again to go on."):
            start = self._file.seek(0, 2)
            self._file.write(json.dumps(value).encode() + b"\n")
            self._file.flush()
        return start

    def _check(self, line: bytes, settings: dict[str, object]) -> None:
        stored = {}
        with suppress(ValueError, TypeError):
            stored = dict(json.loads(line))
        if (stored.get("format"), stored.get("version")) != (KIND, VERSION):
            raise PrefPadError(f"{self.path} is not a file that this prefpad wrote. Move it, or name another output.")
        if changed := differences(stored, settings):
            raise PrefPadError(
                f"{self.path} holds the replies of an unfinished run with other settings: {changed}. Use those to go "
                "on, or remove that file to start anew."
            )


@contextmanager
def journal_of(output: Path, settings: dict[str, object]) -> Iterator[Journal]:
    """The file is removed once the block has succeeded, or if it holds no reply."""
    path = output.with_name(f"{output.name}.partial")
    lock = cache_home() / "locks" / digest(str(output.resolve()))
    with ExitStack() as stack:
        with writing_to(path):
            for folder in (path.parent, lock.parent):
                folder.mkdir(parents=True, exist_ok=True)
            try:
                stack.enter_context(FileLock(lock, timeout=0))
            except Timeout:
                raise PrefPadError(f"Another run is writing {output}. Wait for it, or name another output.") from None
            journal = Journal(path, stack.enter_context(path.open("a+b")), settings)
        ended = False
        try:
            yield journal
            ended = True
        finally:
            if ended or not len(journal):
                path.unlink(missing_ok=True)
