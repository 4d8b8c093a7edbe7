"""A stored folder: one Arrow file, and a JSON manifest that holds its checksum.

Both are written under temporary names and renamed, and the checksum is verified on every opening. So a kill, a full
disk or later damage leaves what was there before, or something that is refused. The folder itself is never moved: it
may be a mount point, or the working directory.
"""

import errno
import hashlib
import json
import os
from collections.abc import Iterable, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager
from itertools import islice
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import xxhash
from filelock import FileLock, Timeout

from prefpad.atomic import staged, writing_to
from prefpad.errors import PrefPadError
from prefpad.notices import say, warn

MANIFEST = "prefpad.json"
DATA = "prefpad.arrow"
_LOCK = ".prefpad.lock"
_STAGE = ".prefpad.partial"
_DERIVED = "cache-*.arrow"  # `datasets` keeps the results of `map` and `shuffle` beside the file
_REFERENCE = "prefpad reference log-probs"
_REFERENCE_VERSION = 2  # which may have other columns than those of pairs
COLUMNS = ("ref_chosen_logps", "ref_rejected_logps")


def digest(value: object) -> str:
    """A hash of anything that JSON can hold."""
    return xxhash.xxh3_128_hexdigest(json.dumps(value, sort_keys=True, default=str).encode())


def cache_home() -> Path:
    """Where automatic caches go: `PREFPAD_CACHE`, or else `prefpad` in the user's cache folder."""
    default = Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache") / "prefpad"
    return Path(os.environ.get("PREFPAD_CACHE") or default).expanduser()


def holds_data(folder: str | os.PathLike[str]) -> bool:
    """Whether something was stored in `folder`, be it whole or damaged."""
    return any(os.path.isfile(os.path.join(folder, name)) for name in (MANIFEST, DATA))


def holds_other_files(folder: Path) -> bool:
    """Hidden files, which file managers and version control leave, do not count."""
    with _explained(folder):
        if not folder.exists():  # asked first, because another process may make the folder at any moment
            return False
        if not folder.is_dir():
            return True
        visible = (path for path in folder.iterdir() if not path.name.startswith("."))
        return any(path.name not in (MANIFEST, DATA) and not path.match(_DERIVED) for path in visible)


def identity(folder: Path) -> tuple[int, int] | None:
    """Changes when the folder's data is replaced."""
    try:
        status = (folder / DATA).stat()
    except OSError:
        return None
    return status.st_ino, status.st_mtime_ns


@contextmanager
def locked(folder: Path) -> Iterator[None]:
    """Let one process at a time check and build `folder`. The system frees the lock of a process that dies.

    Data in a read-only folder is opened without the lock, since its checksum guards it.
    """
    lock = FileLock(folder / _LOCK)
    with _explained(folder):
        folder.mkdir(parents=True, exist_ok=True)
        try:
            lock.acquire(timeout=2)
        except Timeout:
            say(f"Waiting for another process, which is working on {folder}.")
            lock.acquire()
        except OSError as error:
            if error.errno not in (errno.EACCES, errno.EPERM, errno.EROFS) or not holds_data(folder):
                raise
    try:
        yield
    finally:
        lock.release()


@contextmanager
def writing(folder: Path, kind: str, version: int) -> Iterator[tuple[Path, dict[str, Any]]]:
    """Yield the path for the Arrow file and a manifest to fill in; then publish both. The caller holds the lock."""
    manifest: dict[str, Any] = {"format": kind, "version": version}
    with _explained(folder), staged(folder, _STAGE, last=MANIFEST) as stage:
        yield stage / DATA, manifest
        manifest["data_checksum"] = _checksum(stage / DATA)
        manifest["checksum"] = digest(manifest)
        (stage / MANIFEST).write_text(json.dumps(manifest, indent=2) + "\n", encoding="utf-8")
        for path in list(folder.glob(_DERIVED)):
            path.unlink()


def write_arrow(path: Path, schema: pa.Schema, rows: Iterable[Mapping[str, Any]], batch_size: int = 1000) -> None:
    """Write the kind of file that `Dataset.from_file` maps into memory."""
    remaining = iter(rows)
    with pa.OSFile(str(path), "wb") as sink, pa.ipc.new_stream(sink, schema) as writer:
        while batch := list(islice(remaining, batch_size)):
            writer.write_batch(pa.RecordBatch.from_pylist(batch, schema=schema))


def read_manifest(folder: Path, kind: str, version: int, remedy: str = "") -> dict[str, Any]:
    """The manifest of a folder whose contents have just been verified. `remedy` is what to do about damage."""
    try:
        manifest = json.loads((folder / MANIFEST).read_text(encoding="utf-8"))
        if manifest["format"] == kind and manifest["version"] > version:
            raise PrefPadError(
                f"{folder} has format version {manifest['version']}, and this prefpad reads up to {version}. "
                "Upgrade prefpad."
            )
        if manifest["format"] != kind or manifest.pop("checksum") != digest(manifest):
            raise PrefPadError(f"{folder} is damaged: {MANIFEST} has been changed. {remedy}")
        if manifest["data_checksum"] != _checksum(folder / DATA):
            raise PrefPadError(f"{folder} is damaged: {DATA} does not match its checksum. {remedy}")
    except PrefPadError:
        raise
    except (OSError, ValueError, KeyError, TypeError, RecursionError) as error:
        raise PrefPadError(f"{folder} is damaged or incomplete: {error}. {remedy}") from None
    return manifest


def cached_manifest(folder: Path, kind: str, version: int, remedy: str) -> dict[str, Any] | None:
    """The same for an automatic cache. None if there is nothing in it to be trusted."""
    try:
        return read_manifest(folder, kind, version, remedy) if holds_data(folder) else None
    except PrefPadError as error:
        warn(str(error))
        return None


def _checksum(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, xxhash.xxh3_128).hexdigest()


def _explained(folder: Path) -> AbstractContextManager[None]:
    return writing_to(folder, "Free some space or choose another folder; PREFPAD_CACHE sets where automatic caches go.")


def load_reference(key: str) -> np.ndarray | None:
    """The `[columns, examples]` log-probs stored under `key`, or None where there are none to be trusted."""
    folder = cache_home() / "reference" / key
    if not holds_data(folder):
        return None
    with locked(folder):
        if cached_manifest(folder, _REFERENCE, _REFERENCE_VERSION, "Computing it again.") is None:
            return None
        table = pa.ipc.open_stream((folder / DATA).read_bytes()).read_all()
    return np.stack([column.to_numpy() for column in table.columns])


def save_reference(key: str, logps: np.ndarray, columns: tuple[str, ...] = COLUMNS) -> None:
    folder = cache_home() / "reference" / key
    table = pa.table(dict(zip(columns, logps, strict=True)))
    version = 1 if columns == COLUMNS else _REFERENCE_VERSION
    with locked(folder), writing(folder, _REFERENCE, version) as (data, manifest):
        write_arrow(data, table.schema, table.to_pylist())
        manifest["pairs"] = len(table)
