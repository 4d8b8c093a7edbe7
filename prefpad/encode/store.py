"""A stored folder: one Arrow file, and a JSON manifest that holds its checksum.

The folder is written under a temporary name and renamed, and the checksum is verified on every opening. So a kill,
a full disk or later damage leaves either nothing or something that is refused.
"""

import json
import os
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import xxhash
from filelock import FileLock

from prefpad.encode.fingerprint import digest
from prefpad.errors import PrefPadError

MANIFEST = "prefpad.json"
DATA = "data.arrow"


class DamagedError(PrefPadError):
    """A stored folder that cannot be trusted."""


def cache_home() -> Path:
    """Where automatic caches go: `PREFPAD_CACHE`, or else `prefpad` in the user's cache folder."""
    default = Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache") / "prefpad"
    return Path(os.environ.get("PREFPAD_CACHE") or default).expanduser()


@contextmanager
def locked(folder: Path) -> Iterator[None]:
    """Let one process at a time check and build `folder`. The system frees the lock of a process that dies."""
    lock = FileLock(folder.parent / f".{folder.name}.lock")
    with _explained(folder):
        folder.parent.mkdir(parents=True, exist_ok=True)
        lock.acquire()
    try:
        yield
    finally:
        lock.release()


@contextmanager
def writing(folder: Path, kind: str, version: int) -> Iterator[tuple[Path, dict[str, Any]]]:
    """Yield the path for the Arrow file and a manifest to fill in; then publish both. The caller holds the lock."""
    partial, replaced = (folder.parent / f".{folder.name}.{suffix}" for suffix in ("partial", "replaced"))
    manifest: dict[str, Any] = {"format": kind, "version": version}
    try:
        with _explained(folder):
            for leftover in (partial, replaced):
                shutil.rmtree(leftover, ignore_errors=True)
            partial.mkdir()
            yield partial / DATA, manifest
            manifest["data_checksum"] = _checksum(partial / DATA)
            manifest["checksum"] = digest(manifest)
            (partial / MANIFEST).write_text(json.dumps(manifest, indent=2) + "\n", encoding="utf-8")
            for name in (DATA, MANIFEST):
                with (partial / name).open("rb") as file:
                    os.fsync(file.fileno())
            if folder.exists():
                folder.rename(replaced)
            partial.rename(folder)
            shutil.rmtree(replaced, ignore_errors=True)
    finally:
        shutil.rmtree(partial, ignore_errors=True)


def read_manifest(folder: Path, kind: str, version: int) -> dict[str, Any]:
    """The manifest of a folder whose contents have just been verified."""
    try:
        manifest = json.loads((folder / MANIFEST).read_text(encoding="utf-8"))
        if manifest["format"] == kind and manifest["version"] > version:
            raise PrefPadError(
                f"{folder} has format version {manifest['version']}, and this prefpad reads up to {version}. "
                "Upgrade prefpad."
            )
        if manifest["format"] != kind or manifest.pop("checksum") != digest(manifest):
            raise DamagedError(f"{folder} is damaged: {MANIFEST} has been changed.")
        if manifest["data_checksum"] != _checksum(folder / DATA):
            raise DamagedError(f"{folder} is damaged: {DATA} does not match its checksum.")
    except PrefPadError:
        raise
    except (OSError, ValueError, KeyError, TypeError) as error:
        raise DamagedError(f"{folder} is damaged or incomplete: {error}.") from None
    return manifest


def _checksum(path: Path) -> str:
    hasher = xxhash.xxh3_128()
    with path.open("rb") as file:
        while block := file.read(1 << 22):
            hasher.update(block)
    return hasher.hexdigest()


@contextmanager
def _explained(folder: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise PrefPadError(
            f"Cannot write {folder}: {error.strerror or error}. Free some space or choose another folder; "
            "PREFPAD_CACHE sets where automatic caches go."
        ) from None
