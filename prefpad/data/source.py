"""One handle for every place that rows come from. `datasets` is imported only when the source needs it."""

from __future__ import annotations

import difflib
import json
import os
import re
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from functools import partial
from itertools import islice
from pathlib import Path
from typing import TYPE_CHECKING, TypeAlias

import xxhash

from prefpad import notices
from prefpad.data.arrow_rows import dataset_bytes, dataset_rows, stream_rows
from prefpad.data.counts import Notices, RowCounts
from prefpad.data.files import STANDARD_INPUT, file_bytes, file_rows, format_of, spool
from prefpad.data.hub import HUB_NAME, HUB_PREFIX, hub_splits, is_hub_name
from prefpad.data.layout import ColumnMapping, parse_columns
from prefpad.data.pairs import HEAD_ROWS, examples_from_rows
from prefpad.data.recognition import by_label, header_fit
from prefpad.data.records import DataKind, HeaderTest, Reading, Row, TextExample, Wanted
from prefpad.data.splits import (
    HELD_OUT,
    has_split_column,
    is_held_out,
    parts_of,
    pick_split,
    split_columns,
    split_files,
    split_of,
)
from prefpad.data.values import quoted, squash
from prefpad.errors import PrefPadError

if TYPE_CHECKING:
    from datasets import Dataset, DatasetDict, IterableDataset

    SourceLike: TypeAlias = "str | os.PathLike[str] | Dataset | DatasetDict | IterableDataset | Source"


@dataclass(frozen=True)
class Source:
    """One split of some preference data. It can be pickled, and read any number of times."""

    name: str
    files: tuple[Path, ...] = ()
    dataset: Dataset | IterableDataset | None = None
    splits: list[str] = field(default_factory=list)
    columns: dict[str, str] = field(default_factory=dict)
    streaming: bool = False
    notices: Notices = field(default_factory=Notices, compare=False, repr=False)
    split: str | None = None  # which of `splits` this is
    piped: Path | None = None  # a temporary copy of a pipe, in place of `files`
    reading: Reading = field(default_factory=Reading)
    encoding: str | None = None  # of text files
    part: str | None = None  # the only split of a `split` column that is read

    def rows(self, is_header: HeaderTest | None = None) -> Iterator[Row]:
        """The rows as stored, before any layout is applied. By default, a table's header names replies or a prompt."""
        for row in self._all_rows(is_header or partial(header_fit, columns=self.columns)):
            if self.part is None or (split := split_of(row, self.columns.get("split"))) == self.part:
                yield row
            elif split not in self.splits:
                self.notices.once(split, f'{self.name}: the rows of the split "{split}" are left out.', notices.say)

    def _all_rows(self, is_header: HeaderTest) -> Iterator[Row]:
        if self.dataset is None:
            for path in self._paths:
                name = self.name if self.piped else str(path)
                yield from file_rows(path, name, is_header, self.notices, self.encoding)
        elif hasattr(self.dataset, "__len__"):
            yield from dataset_rows(self.dataset, self.name)
        else:
            yield from stream_rows(self.dataset, self.name)

    def examples(
        self, counts: RowCounts, rows: Iterator[Row] | None = None, wanted: Wanted = Wanted.EXAMPLES
    ) -> Iterator[TextExample]:
        """The usable examples, entered in `counts`. It is an error, at the end, if there was none.

        A caller that has begun to read the rows passes them as `rows`.
        """
        yield from examples_from_rows(
            rows or self.rows(),
            counts,
            columns=self.columns,
            notices=self.notices,
            reading=self.reading,
            wanted=wanted,
            stream=self.streaming,
        )
        if not counts.examples:
            raise counts.empty_error(self.name, noun=None if wanted is Wanted.EXAMPLES else "prompt")

    def read_as(self, reading: Reading) -> Source:
        """The same data for a method that wants this of it. Whatever reads, encodes or caches the result obeys."""
        first = next(self.rows(), None) if reading.kind in (DataKind.UNPAIRED, DataKind.SUPERVISED) else None
        columns = by_label(first.values, self.columns) if first else self.columns
        return replace(self, reading=reading, columns=columns)

    def pairs_only(self) -> Source:
        return self.read_as(Reading(DataKind.PAIRS))

    def name_unused_columns(self, *, uses_margin: bool) -> None:
        """Warn, once, of a `weight` or `margin` column that the loss does not use. A stream is not read for this."""
        if self.dataset is not None and self.streaming:
            names = list(self.dataset.column_names or ())
        else:
            names = [name for row in islice(self.rows(), HEAD_ROWS) for name in row.values]
        for name in dict.fromkeys(names):
            advice = None
            if squash(name) in ("weight", "weights", "sampleweight") and not self.reading.weight_column:
                advice = f'To weight each pair of DPO or a reward model by it, set `weight_column` to "{name}".'
            elif self.columns.get("margin", "margin") in (name, squash(name)) and not uses_margin:
                advice = "Only the loss of a reward model, or a `loss_fn` of your own, takes a margin."
            if advice:
                self.notices.once(f"idle {name}", f'{self.name}: the loss does not use the column "{name}". {advice}')

    def fingerprint(self) -> str:
        """A hash of the content and of how it is read. Paths and times play no part."""
        parts = [file_bytes(path) for path in self._paths] if self.dataset is None else [dataset_bytes(self.dataset)]
        held_out = self.part if self.part != "train" else None
        options = filter(None, [self.encoding, held_out, self.reading.stored()])
        described = [self.columns, [digest(part) for part in parts], *options]
        return digest([json.dumps(described, sort_keys=True).encode()])

    @property
    def _paths(self) -> tuple[Path, ...]:
        return (self.piped,) if self.piped else self.files


def digest(blocks: Iterable[bytes]) -> str:
    hasher = xxhash.xxh3_128()
    for block in blocks:
        hasher.update(block)
    return hasher.hexdigest()


def open_source(
    source: SourceLike,
    *,
    split: str | None = None,
    config: str | None = None,
    columns: ColumnMapping = None,
    streaming: bool = False,
    data_dir: str | None = None,
    revision: str | None = None,
    encoding: str | None = None,
) -> Source:
    """Find the data that `source` names, and its splits. The arguments are those of `load_pairs`."""
    if isinstance(source, Source):
        return source
    mapping = parse_columns(columns)
    try:
        "".encode(encoding or "utf-8")
    except (LookupError, TypeError, ValueError):
        raise PrefPadError(f'`encoding` is "{encoding}", which Python does not know. Name one like cp1252.') from None
    if not isinstance(source, str | os.PathLike):
        _refuse_hub_options("A loaded dataset", config=config, data_dir=data_dir, revision=revision)
        found = _from_dataset(source, "dataset", split)
    elif isinstance(source, str) and is_hub_name(source):
        name = source.removeprefix(HUB_PREFIX)
        found = _from_dataset(hub_splits(name, split, config, streaming, data_dir, revision), name, split)
    else:
        name = os.fspath(source)
        _refuse_hub_options(name, revision=revision)
        try:
            found = _from_path(os.path.join(name, data_dir) if data_dir else name, split, config)
        except OSError as error:
            raise PrefPadError(f"Cannot read {source}: {error.strerror or error}. Check the path.") from error
    found = replace(found, columns=mapping, streaming=streaming or found.streaming, encoding=encoding)
    if not is_held_out(found.split or ""):
        found = _by_split_column(found, split)
    if split not in (None, HELD_OUT, found.split or "train"):
        advice = f"Set `split` to one of {quoted(found.splits)}" if found.splits else "Leave `split` out"
        raise PrefPadError(f'{found.name} has no split "{split}". {advice}.')
    return found


def _by_split_column(whole: Source, wanted: str | None) -> Source:
    """A column that names test or validation rows divides the data."""
    given = whole.columns.get("split")
    if whole.dataset is not None and not hasattr(whole.dataset, "__len__"):  # a stream is not read ahead
        may_have = split_columns(tuple(whole.dataset.column_names or ["split"]), given)
        part = wanted if may_have and wanted != HELD_OUT and is_held_out(wanted or "") else None
        return replace(whole, part=part or "train", split=part or whole.split)
    has_column = has_split_column(list(islice(whole.rows(), HEAD_ROWS)), given)
    splits = list(dict.fromkeys(split_of(row, given) for row in whole.rows())) if has_column else []
    if not any(map(is_held_out, splits)) or ("train" not in splits and whole.splits[1:]):
        return replace(whole, part=None if splits else "train")
    part = pick_split(whole.name, splits, wanted)
    split = whole.split if whole.split and part == "train" else part
    splits = list(dict.fromkeys([*whole.splits, *splits]))
    return replace(whole, name=f"{whole.name} ({part})", splits=splits, split=split, part=part)


@contextmanager
def called(**flags: str) -> Iterator[None]:
    """Have errors name a command's own flags in place of the arguments of `open_source`."""
    try:
        yield
    except PrefPadError as error:
        error.args = (re.sub(r"`(\w+)`", lambda name: flags.get(name[1], name[0]), str(error)),)
        raise


def _from_dataset(data: object, name: str, split: str | None) -> Source:
    import datasets

    splits: list[str] = []
    kinds = datasets.Dataset | datasets.IterableDataset
    if isinstance(data, Mapping) and data and all(isinstance(part, kinds) for part in data.values()):
        splits = [str(key) for key in data]
        split = pick_split(name, splits, split)
        name = f"{name} ({split})"
        data = data[split]
    elif not isinstance(data, kinds):
        raise PrefPadError(
            f"Cannot read pairs from {type(data).__name__!r}. Give a path, a Hub name or a `datasets` object; "
            "`Dataset.from_list` and `Dataset.from_pandas` make one."
        )
    streaming = isinstance(data, datasets.IterableDataset)
    return Source(name, dataset=data, splits=splits, streaming=streaming, split=split if splits else None)


def _from_path(name: str, split: str | None, config: str | None) -> Source:
    if not name:
        raise PrefPadError("The data's path is empty. Give a file, a folder or a Hub name.")
    path = Path(os.path.expanduser(name))
    if config and (path / config).is_dir():
        return _from_path(str(path / config), split, None)
    is_pipe = name == STANDARD_INPUT or path.is_fifo() or path.is_socket()
    if not is_pipe and not path.exists() and not re.search(r"[*?\[]", name):
        raise _not_found(name, path)
    _refuse_hub_options(name, config=config)
    if path.is_file():
        return Source(name, files=(path,))
    if is_pipe:
        label = "standard input" if name == STANDARD_INPUT else name
        return Source(label, piped=spool(str(path)))
    if path.exists() and not path.is_dir():
        raise PrefPadError(f"{name} is a device. Give a file or a folder, or pipe the data in and write - for it.")
    if (path / "dataset_dict.json").is_file() or (path / "state.json").is_file():
        return _from_dataset(_load_saved(path), name, split)
    files, splits, split = split_files(name, parts_of(path), split)
    return Source(f"{name} ({split})" if split else name, files=files, splits=splits, split=split)


def _load_saved(folder: Path) -> Dataset | DatasetDict:
    import datasets

    try:
        return datasets.load_from_disk(str(folder))
    except (OSError, ValueError, KeyError, IndexError) as error:
        raise PrefPadError(f"Cannot load the saved dataset {folder}: {error}. Save it again.") from error


def _refuse_hub_options(name: str, **options: str | None) -> None:
    for option, value in options.items():
        if value:
            meaning = "a version of a Hub dataset" if option == "revision" else "part of a Hub dataset, or a subfolder"
            raise PrefPadError(f'{name} has no {option} "{value}". Leave out `{option}`, which picks {meaning}.')


def _not_found(name: str, path: Path) -> PrefPadError:
    if "://" in name:
        return PrefPadError(f"{name} is a URL. Download the file, or give a Hub dataset as {HUB_PREFIX}owner/name.")
    neighbours = [other.name for other in path.parent.glob("*") if other.is_dir() or format_of(other)]
    if close := difflib.get_close_matches(path.name, neighbours, n=1, cutoff=0.75):
        hint = f"Did you mean {path.with_name(close[0])}?"
    elif HUB_NAME.fullmatch(name) and not format_of(path):
        hint = f"For the Hub dataset of that name, write {HUB_PREFIX}{name}."
    else:
        hint = "Check the path; a Hub dataset is written owner/name."
    return PrefPadError(f"There is no file or folder {name}. {hint}")


def read_candidates(source: Source, counts: RowCounts, *, replies: bool) -> Iterator[TextExample]:
    """One example for each usable prompt. `counts.used` names the columns that went into it."""
    for example in source.examples(counts, wanted=Wanted.REPLIES if replies else Wanted.PROMPTS):
        yield replace(example, replies=example.replies if replies else (), rejected_images=None)
