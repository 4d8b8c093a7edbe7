"""A file's bytes and text, and which reader it needs."""

import atexit
import codecs
import io
import os
import re
import shutil
import sys
import tempfile
from collections.abc import Generator, Iterator
from contextlib import closing, nullcontext
from itertools import chain
from pathlib import Path

from xopen import xopen

from prefpad.data.arrow_rows import arrow_file_rows
from prefpad.data.counts import Notices
from prefpad.data.json_rows import json_rows
from prefpad.data.records import HeaderTest, Origin, Row, unreadable
from prefpad.data.table_rows import csv_rows, sheet_rows
from prefpad.errors import PrefPadError

# Where a folder has the same data in several formats, the earliest here is read.
FORMATS = {
    **dict.fromkeys([".jsonl", ".ndjson", ".json"], "json"),
    ".parquet": "parquet",
    **dict.fromkeys([".arrow", ".feather"], "arrow"),
    **dict.fromkeys([".csv", ".tsv"], "csv"),
    **dict.fromkeys([".xlsx", ".xlsm", ".xlsb", ".xls", ".ods"], "sheet"),
}
STANDARD_INPUT = "-"
BLOCK_BYTES = 1 << 20

_COMPRESSED = (".gz", ".bz2", ".xz", ".zst", ".zstd")
_OPENINGS = {
    b"PAR1": "parquet",
    b"ARROW1": "arrow",
    b"\xff\xff\xff\xff": "arrow",
    b"PK\x03\x04": "sheet",
    b"\xd0\xcf\x11\xe0": "sheet",
    b"version https://git-lfs": "pointer",
}


def unpacked(path: Path) -> Path:
    """The path without the ending that compression added."""
    return path.with_suffix("") if path.suffix.lower() in _COMPRESSED else path


def format_of(path: Path) -> str | None:
    """The format that the file's name promises."""
    return FORMATS.get(unpacked(path).suffix.lower())


def file_rows(path: Path, name: str, is_header: HeaderTest, notices: Notices, encoding: str | None) -> Iterator[Row]:
    """`name` is what messages call the file."""
    opening = next(file_bytes(path, 32), b"")
    kind = next((kind for mark, kind in _OPENINGS.items() if opening.startswith(mark)), format_of(path))
    if kind == "pointer":
        raise PrefPadError(f"{name} is a Git LFS pointer, not the data. Run `git lfs pull`.")
    if kind in ("parquet", "arrow"):
        yield from arrow_file_rows(path, name, parquet=kind == "parquet")
    elif kind == "sheet" and opening.startswith(tuple(_OPENINGS)):  # web apps export CSV under the name `.xls`
        yield from sheet_rows(path, name, is_header, notices)
    else:
        with closing(_text(path, name, encoding or "utf-8-sig")) as pieces:
            first = next(pieces, "").removeprefix("\ufeff")
            text = chain([first], pieces)
            if kind == "json" or re.match(r'\s*((\[\s*)?\{|\[)\s*"', first):
                yield from json_rows(text, name, is_header)
            else:
                yield from csv_rows(text, name, is_header, notices, txt=unpacked(path).suffix.lower() == ".txt")


def _text(path: Path, name: str, encoding: str) -> Generator[str, None, None]:
    r"""The file's text in pieces, unpacked, and with every line end as `\n`."""
    decoder = io.IncrementalNewlineDecoder(codecs.getincrementaldecoder(encoding)(), translate=True)
    line = 1
    try:
        # Given a file with no name, xopen goes by the content. A browser may have unpacked a `.gz` and kept the name.
        with path.open("rb") as named, open(named.fileno(), "rb", closefd=False) as nameless:
            stream = xopen(nameless, "rb", threads=0)
            while block := stream.read(BLOCK_BYTES):
                text = decoder.decode(block)
                if line == 1 and "\0" in text[:2]:  # UTF-16 with no byte-order mark can be valid UTF-8
                    raise UnicodeError
                line += text.count("\n")
                yield text
            yield decoder.decode(b"", final=True)
    except UnicodeError as error:
        if isinstance(error, UnicodeDecodeError):
            line += len(re.findall(r"\r\n?|\n", error.object[: error.start].decode(encoding, "replace")))
        raise PrefPadError(
            f"{Origin(name, line)}: this is not {encoding.removesuffix('-sig').upper()} text. If the file is not "
            "damaged, name its encoding, such as cp1252, utf-16 or gbk, with --encoding (--dataset_encoding in a "
            "recipe, encoding= in Python), or save it as UTF-8."
        ) from None
    except Exception as error:  # each compression library has its own type
        raise unreadable(name, error) from error


def file_bytes(path: Path, size: int = BLOCK_BYTES) -> Iterator[bytes]:
    try:
        with path.open("rb") as file:
            while block := file.read(size):
                yield block
    except OSError as error:
        raise unreadable(path, error) from error


def spool(pipe: str) -> Path:
    """Copy a pipe, which can be read only once, to a file that lasts as long as this process."""
    if os.environ.get("WORLD_SIZE", "1") != "1":
        raise PrefPadError("Several processes cannot share a pipe. Save the data to a file.")
    if pipe == STANDARD_INPUT and (sys.stdin is None or sys.stdin.isatty()):
        raise PrefPadError('"-" means standard input, and nothing is piped to it. Pipe the data in, or name a file.')
    with (
        nullcontext(sys.stdin.buffer) if pipe == STANDARD_INPUT else open(pipe, "rb") as stream,
        tempfile.NamedTemporaryFile(prefix="prefpad-", delete=False) as copy,
    ):
        atexit.register(Path(copy.name).unlink, missing_ok=True)
        shutil.copyfileobj(stream, copy)
    return Path(copy.name)
