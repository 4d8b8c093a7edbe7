"""Which files a folder or glob means, which split each belongs to, and which reader it needs."""

import glob
import os
import re
from collections.abc import Iterator
from contextlib import closing
from itertools import chain
from pathlib import Path

from prefpad.data.arrow_rows import arrow_file_rows
from prefpad.data.csv_rows import csv_rows
from prefpad.data.decoding import BLOCK_BYTES, read_text, unreadable
from prefpad.data.json_rows import json_rows
from prefpad.data.records import HeaderTest, Remarks, Row

_FORMATS = {
    ".jsonl": "json",
    ".ndjson": "json",
    ".json": "json",
    ".csv": "csv",
    ".tsv": "csv",
    ".parquet": "parquet",
    ".arrow": "arrow",
}
_COMPRESSED = (".gz", ".bz2", ".xz")
_METADATA = {"dataset_info.json", "dataset_infos.json", "dataset_dict.json", "state.json"}
_SHARD = re.compile(r"((?:train|test|val|dev|eval)\w*)-\d{5}-of-\d{5}")
_SPLIT_WORDS = {
    "train": "train",
    "training": "train",
    "test": "test",
    "testing": "test",
    "validation": "validation",
    "valid": "validation",
    "val": "validation",
    "dev": "validation",
    "eval": "validation",
}


def format_of(path: Path) -> str | None:
    """The format that the file's name promises."""
    name = Path(path.name.lower())
    return _FORMATS.get(Path(name.stem).suffix if name.suffix in _COMPRESSED else name.suffix)


def files_in(folder: Path) -> list[Path]:
    """The data files under a folder, at any depth, but for hidden ones."""
    return [path for path in files_matching(f"{glob.escape(str(folder))}/**") if format_of(path)]


def files_matching(pattern: str) -> list[Path]:
    """A glob's files, `part2` before `part10`. Of a mix of data files and others, the data files."""
    paths = [Path(match) for match in glob.glob(pattern, recursive=True)]
    paths = [path for path in paths if path.is_file() and path.name not in _METADATA]
    paths.sort(key=lambda path: (re.sub(r"\d+", lambda digits: digits[0].zfill(20), str(path)), path))
    return [path for path in paths if format_of(path)] or paths


def by_split(paths: list[Path]) -> dict[str, list[Path]]:
    """Group files by the split that their name or subfolder gives; those with none come under "".

    >>> list(by_split([Path("test/hh_train.jsonl"), Path("test/dev/0.jsonl"), Path("test/more.jsonl")]))
    ['train', 'validation', '']
    """
    root = os.path.commonpath([path.parent for path in paths]) or "."
    groups: dict[str, list[Path]] = {}
    for path in paths:
        words = reversed(re.findall("[a-z]+", os.path.relpath(path, root).lower()))
        named = next((_SPLIT_WORDS[word] for word in words if word in _SPLIT_WORDS), "")
        shard = _SHARD.match(path.name)
        groups.setdefault(shard[1] if shard else named, []).append(path)
    return groups


def file_rows(path: Path, is_header: HeaderTest, remarks: Remarks) -> Iterator[Row]:
    kind = format_of(path)
    if kind in ("parquet", "arrow") or (kind is None and next(file_bytes(path), b"").startswith(b"PAR1")):
        yield from arrow_file_rows(path, parquet=kind != "arrow")
        return
    with closing(read_text(path, remarks)) as pieces:
        first = next(pieces, "")
        text = chain([first], pieces)
        if kind == "json" or re.match(r'\s*(\[\s*)?\{\s*"', first):
            yield from json_rows(text, str(path), is_header)
        else:
            yield from csv_rows(text, str(path), is_header, remarks)


def file_bytes(path: Path) -> Iterator[bytes]:
    try:
        with path.open("rb") as file:
            while block := file.read(BLOCK_BYTES):
                yield block
    except OSError as error:
        raise unreadable(path, error) from error
