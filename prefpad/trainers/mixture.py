"""A recipe's `datasets`: several sources as one."""

import math
from collections.abc import Iterator
from copy import copy
from dataclasses import replace
from itertools import chain, compress, islice
from pathlib import Path
from typing import Any

import numpy as np
from trl import DatasetMixtureConfig, get_dataset

from prefpad.atomic import writing_to
from prefpad.data.counts import RowCounts
from prefpad.data.dataset import records
from prefpad.data.files import format_of
from prefpad.data.hub import HUB_PREFIX
from prefpad.data.layout import ColumnMapping
from prefpad.data.records import DataKind, Reading, Row
from prefpad.data.source import Source, called, open_source
from prefpad.data.storage import Record, to_json
from prefpad.data.votes import gathered, group_key
from prefpad.encode.plain import MIXTURE_ENTRY
from prefpad.errors import PrefPadError
from prefpad.notices import say, warn
from prefpad.trainers.data import scratch_file


def has_files(mixture: DatasetMixtureConfig) -> bool:
    return any(_needs_our_reader(entry.path) for entry in mixture.datasets)


def loaded(mixture: DatasetMixtureConfig, seed: int) -> Any:
    """TRL's mixture. Its own test split has no seed, and so would differ between ranks and after resuming."""
    try:
        splits = get_dataset(replace(mixture, test_split_size=None))
        if mixture.test_split_size is None:
            return splits
        if mixture.streaming:
            raise ValueError("a stream has no `test_split_size`. Leave that out")
        return splits["train"].train_test_split(mixture.test_split_size, seed=seed)
    except (OSError, ValueError) as error:
        raise PrefPadError(f"Cannot load `datasets`: {error}") from error


def converted(
    mixture: DatasetMixtureConfig,
    columns: ColumnMapping,
    seed: int,
    *,
    reading: Reading,
    strict: bool,
    encoding: str | None = None,
) -> tuple[Source, Source | None]:
    """The training and the test part. Each entry is read by its own layout, so the layouts may differ."""
    if mixture.streaming:
        warn("`streaming` is ignored, because a mixture with files is read whole.")
    files = []
    sizes = []
    kinds = set[DataKind]()
    for number, entry in enumerate(mixture.datasets):
        source = _opened(entry, columns, encoding)
        counts = RowCounts(strict=strict)
        files.append(Path(scratch_file()))
        with called(columns="--columns"), writing_to(files[-1]), files[-1].open("wb") as file:
            sizes.append(0)
            for rows in _entry_rows(source, entry.columns, reading, counts):
                file.write(b" ".join(to_json(row | {MIXTURE_ENTRY: number}).encode() for row in rows) + b"\n")
                sizes[-1] += 1
        say(counts.describe_reading(source.name))
        kinds.add(DataKind.GROUPS if reading.kind is DataKind.GROUPS else counts.kind)
    if len(kinds) > 1:
        raise PrefPadError("`datasets` mixes pairs with unpaired data. Keep one kind.")
    sizes = _shares(sizes, [getattr(entry, "fraction", None) for entry in mixture.datasets])
    say(f"The mixture takes {' + '.join(map(str, sizes))} {kinds.pop().noun}s.")
    held = np.random.default_rng(seed).permutation(sum(sizes)) < _test_size(mixture.test_split_size, sum(sizes))

    def part(name: str, wanted: np.ndarray) -> Source:
        lines = chain.from_iterable(map(_lines, files, sizes))
        with writing_to(path := Path(scratch_file()).with_suffix(".jsonl")), path.open("wb") as file:
            file.writelines(compress(lines, wanted))
        # Plain text is a `completion` by now, whatever `dataset_text_field` called it.
        spent = {"text": ""} if reading.kind is DataKind.SUPERVISED else {}
        return Source(f"the mixture ({name})", piped=path, columns=spent)

    return part("train", ~held), part("test", held) if held.any() else None


def _needs_our_reader(path: str) -> bool:
    """Whether `datasets.load_dataset` would not take this for a folder, a Hub name or one of its builders."""
    local = Path(path).expanduser()
    saved = (local / "state.json").is_file() or (local / "dataset_dict.json").is_file()
    return saved or local.is_file() or bool(format_of(local)) or "*" in path or path.startswith(HUB_PREFIX)


def _opened(entry: Any, columns: ColumnMapping, encoding: str | None) -> Source:
    if not _needs_our_reader(entry.path):
        alone = copy(entry)
        alone.fraction = None
        splits = loaded(DatasetMixtureConfig([alone]), 0)
        return replace(open_source(splits, columns=columns), name=entry.path)
    if entry.data_files:
        raise PrefPadError(f"In `datasets`, {entry.path} takes no `data_files`. Name the file or a glob in `path`.")
    split = None if entry.split == "train" else entry.split
    with called(config="`name`"):
        return open_source(
            entry.path, split=split, config=entry.name, data_dir=entry.data_dir, columns=columns, encoding=encoding
        )


def _entry_rows(
    source: Source, selected: list[str] | None, reading: Reading, counts: RowCounts
) -> Iterator[list[Record]]:
    """Each example as the rows that give it back. A group's pairs stay together, so that no share divides them."""
    in_groups = reading.kind is DataKind.GROUPS
    source = source.read_as(replace(reading, kind=DataKind.PAIRS) if in_groups else reading)
    source.name_unused_columns(uses_margin=True)  # a margin is passed on, and the trainer judges it
    rows = source.rows()
    if selected:
        rows = (Row({name: row.values.get(name) for name in selected}, row.origin) for row in rows)
    for run in gathered(
        source.examples(counts, rows), group_key if in_groups else lambda _: None, stream=not in_groups
    ):
        found = list(records(run, (), counts))
        for record in found if reading.weight_column else ():
            record[str(reading.weight_column)] = record.pop("weight")
        yield found


def _lines(path: Path, count: int) -> Iterator[bytes]:
    with path.open("rb") as file:
        yield from islice(file, count)


def _shares(sizes: list[int], fractions: list[Any]) -> list[int]:
    """The most examples of each entry that are in proportion to the fractions, with none taken twice.

    >>> _shares([10, 100], [0.25, 0.75]), _shares([10, 100], [None, None])
    ([10, 30], [10, 100])
    """
    if all(fraction is None for fraction in fractions):
        return sizes
    if not all(isinstance(fraction, int | float) and fraction >= 0 for fraction in fractions) or not any(fractions):
        raise PrefPadError("In `datasets`, give every entry a positive `fraction`, or give none.")
    scale = min(size / fraction for size, fraction in zip(sizes, fractions, strict=True) if fraction)
    return [round(scale * fraction) for fraction in fractions]


def _test_size(size: float | None, total: int) -> int:
    count = 0 if size is None else math.ceil(size * total if size < 1 else size)
    if not 0 <= count < total:
        raise PrefPadError(f"`test_split_size` is {size}, with {total} examples in all. Give a share such as 0.05.")
    return count
