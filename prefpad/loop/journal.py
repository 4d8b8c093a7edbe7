"""Work that is done, kept on disk so that a run that is stopped at any moment goes on from it.

The replies drawn so far are in a file beside the output. Its first line holds the settings, and each further line a
prompt's key and replies, in the order in which they arrived. Grades are in the cache, as there may be millions.
"""

import json
import sqlite3
from collections.abc import Callable, Iterator
from contextlib import ExitStack, closing, contextmanager, suppress
from pathlib import Path
from typing import Any, BinaryIO

from filelock import FileLock, Timeout

from prefpad.atomic import writing_to
from prefpad.encode.saved import differences
from prefpad.encode.store import cache_home, digest
from prefpad.errors import PrefPadError
from prefpad.loop.records import Drawn

KIND = "prefpad replies in progress"
VERSION = 2
_GRADES_VERSION = 1

Settings = dict[str, object]


class Journal:
    """It knows a prompt by its key, and is asked by the prompt's number in `keys`. Memory holds no reply.

    Version 1 knew prompts by their numbers, which hold only while `numbering` gives the settings that it recorded.
    """

    def __init__(
        self, path: Path, file: BinaryIO, settings: Settings, keys: list[str], numbering: Callable[[], Settings]
    ) -> None:
        self.path = path
        self.unused = 0  # entries for other prompts or weights
        self._file = file
        self._keys = keys
        self._starts: dict[int, int] = {}
        file.seek(0)
        if first := file.readline():
            self._check(first, settings, numbering)
        else:
            self._write({"format": KIND, "version": VERSION, **settings})
        numbers: dict[str | int, int] = {name: at for at, key in enumerate(keys) for name in (key, at)}
        end = file.tell()
        with suppress(ValueError, TypeError):  # a line that a crash has torn is dropped, and drawn again
            for line in iter(file.readline, b""):
                key, _, _ = json.loads(line[:-1])
                if key in numbers:
                    self._starts[numbers[key]] = end
                else:
                    self.unused += 1
                end += len(line)
        file.truncate(end)

    def __len__(self) -> int:
        return len(self._starts)

    def __contains__(self, number: object) -> bool:
        return number in self._starts

    def __getitem__(self, number: int) -> Drawn:
        self._file.seek(self._starts[number])
        _, replies, reasons = json.loads(self._file.readline())
        return Drawn(number, replies, reasons)

    def add(self, drawn: Drawn) -> None:
        self._starts[drawn.number] = self._write([self._keys[drawn.number], drawn.replies, drawn.finish_reasons])

    def _write(self, value: object) -> int:
        with writing_to(self.path, "Free some space, and run the command again to go on."):
            start = self._file.seek(0, 2)
            self._file.write(json.dumps(value).encode() + b"\n")
            self._file.flush()
        return start

    def _check(self, line: bytes, settings: Settings, numbering: Callable[[], Settings]) -> None:
        stored = {}
        with suppress(ValueError, TypeError):
            stored = dict(json.loads(line))
        if stored.get("format") != KIND or stored.get("version") not in (1, VERSION):
            raise PrefPadError(f"{self.path} is not a file that this prefpad wrote. Move it, or name another output.")
        if changed := differences(stored, settings | numbering() if stored["version"] == 1 else settings):
            raise PrefPadError(
                f"{self.path} holds the replies of an unfinished run with other settings: {changed}. Use those to go "
                "on, or remove that file to start anew."
            )


@contextmanager
def journal_of(
    output: Path, settings: Settings, keys: list[str], numbering: Callable[[], Settings]
) -> Iterator[Journal]:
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
            journal = Journal(path, stack.enter_context(path.open("a+b")), settings, keys, numbering)
        ended = False
        try:
            yield journal
            ended = True
        finally:
            if ended or not (len(journal) or journal.unused):
                path.unlink(missing_ok=True)


class GradeStore:
    """JSON values by the digest of what was graded. `reused` counts those that an earlier run had stored."""

    def __init__(self, path: Path, database: sqlite3.Connection) -> None:
        self.path = path
        self.reused = 0
        self._database = database
        database.execute("PRAGMA synchronous = OFF")
        database.execute("CREATE TABLE IF NOT EXISTS grades (key TEXT PRIMARY KEY, value TEXT)")
        (self._earlier,) = database.execute("SELECT coalesce(max(rowid), 0) FROM grades").fetchone()

    def get(self, key: str) -> Any:
        found = self._database.execute("SELECT rowid, value FROM grades WHERE key = ?", [key]).fetchone()
        if found is None:
            return None
        self.reused += found[0] <= self._earlier
        return json.loads(found[1])

    def put(self, grades: dict[str, object]) -> None:
        with self._database:
            rows = [(key, json.dumps(value)) for key, value in grades.items()]
            self._database.executemany("INSERT OR IGNORE INTO grades VALUES (?, ?)", rows)


@contextmanager
def grade_store(owner: object, *, keep: bool) -> Iterator[GradeStore]:
    """The grades of one `owner`. Unless `keep`, they are removed once the block has succeeded."""
    path = cache_home() / "grades" / f"{digest(owner)}-v{_GRADES_VERSION}.sqlite"
    with writing_to(path):
        path.parent.mkdir(parents=True, exist_ok=True)
    try:
        with closing(sqlite3.connect(path, timeout=60)) as database:
            yield GradeStore(path, database)
    except sqlite3.Error as error:
        raise PrefPadError(f"Cannot keep grades in {path}: {error}. Free some space, or remove that file.") from error
    if not keep:
        path.unlink(missing_ok=True)
