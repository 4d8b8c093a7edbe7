"""One handle for every place that rows come from. `datasets` is imported only when the source needs it."""

from __future__ import annotations

import difflib
import json
import os
import re
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeAlias

import xxhash

from prefpad import notices
from prefpad.data.arrow_rows import dataset_bytes, dataset_rows, stream_rows
from prefpad.data.files import by_split, file_bytes, file_rows, files_in, files_matching, format_of
from prefpad.data.layout import Columns, names_replies, parse_columns
from prefpad.data.pairs import pairs_from_rows
from prefpad.data.records import Pair, Remarks, Row, Tally
from prefpad.data.values import quoted
from prefpad.errors import PrefPadError

if TYPE_CHECKING:
    from datasets import Dataset, DatasetDict, IterableDataset

    SourceLike: TypeAlias = "str | os.PathLike[str] | Dataset | DatasetDict | IterableDataset | Source"

_HUB_PREFIX = "hf://datasets/"
_HUB_NAME = re.compile(r"\w[\w.-]*/\w[\w.-]*")
_FILE_ENDING = re.compile(r"\.([A-Za-z]{2,8}|bz2)$")


@dataclass(frozen=True)
class Source:
    """One split of some preference data. It can be pickled, and read any number of times."""

    name: str
    files: tuple[Path, ...] = ()
    dataset: Dataset | IterableDataset | None = None
    splits: list[str] = field(default_factory=list)
    columns: dict[str, str] = field(default_factory=dict)
    streaming: bool = False
    remarks: Remarks = field(default_factory=Remarks, compare=False, repr=False)

    def rows(self) -> Iterator[Row]:
        """The rows as stored, before any layout is applied."""
        if self.dataset is None:
            for path in self.files:
                yield from file_rows(path, lambda cells: names_replies(cells, self.columns), self.remarks)
        elif hasattr(self.dataset, "__len__"):
            yield from dataset_rows(self.dataset, self.name)
        else:
            yield from stream_rows(self.dataset, self.name)

    def pairs(self, tally: Tally) -> Iterator[Pair]:
        """The usable pairs, counted in `tally`. It is an error, at the end, if there was none."""
        found = False
        for pair in pairs_from_rows(self.rows(), tally, columns=self.columns, remarks=self.remarks):
            found = True
            yield pair
        if not found and not tally.rows:
            raise PrefPadError(f"{self.name} has no rows. Check that this is the data you meant.")
        if not found:
            raise PrefPadError(
                f"{self.name} has no usable pair. Read as {tally.layout}, it has {tally.skipped.describe()}. "
                "Mend the rows, or name the right columns with `columns`."
            )

    def fingerprint(self) -> str:
        """A hash of the content and the column mapping. Paths and times play no part."""
        parts = [file_bytes(path) for path in self.files] if self.dataset is None else [dataset_bytes(self.dataset)]
        return digest([json.dumps([self.columns, [digest(part) for part in parts]], sort_keys=True).encode()])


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
    columns: Columns = None,
    streaming: bool = False,
) -> Source:
    """Find the data that `source` names, without reading its rows. The arguments are those of `load_pairs`."""
    if isinstance(source, Source):
        return source
    mapping = parse_columns(columns)
    if not isinstance(source, str | os.PathLike):
        _refuse_config("A loaded dataset", config)
        found = _from_dataset(source, "dataset", split)
    elif isinstance(source, str) and _is_hub_name(source):
        found = _from_hub(source.removeprefix(_HUB_PREFIX), split, config, streaming)
    else:
        try:
            found = _from_path(os.fspath(source), split, config)
        except OSError as error:
            raise PrefPadError(f"Cannot read {source}: {error.strerror or error}. Check the path.") from error
    return replace(found, columns=mapping, streaming=streaming or found.streaming)


def _is_hub_name(name: str) -> bool:
    """`owner/name`, unless it ends like a file or `owner` is a folder here: a mistyped path stays on this machine."""
    if name.startswith(_HUB_PREFIX):
        return True
    return bool(_HUB_NAME.fullmatch(name)) and not _FILE_ENDING.search(name) and not os.path.exists(name.split("/")[0])


def _from_hub(name: str, split: str | None, config: str | None, streaming: bool) -> Source:
    import datasets

    try:
        splits = datasets.load_dataset(name, config, streaming=streaming)
        if split and re.search(r"[\[+]", split):  # an expression such as train[:1000]
            splits = {**splits, split: datasets.load_dataset(name, config, split=split, streaming=streaming)}
    except Exception as error:  # the Hub client, the network and each builder raise their own types
        raise PrefPadError(
            f"{name} is not a path here, and loading it from the Hugging Face Hub failed: {str(error).rstrip('.')}. "
            "Check the name, `config` and the connection; for a private or gated dataset, run `hf auth login`."
        ) from error
    return _from_dataset(splits, name, split)


def _from_dataset(data: Any, name: str, split: str | None) -> Source:
    import datasets

    splits: list[str] = []
    kinds = datasets.Dataset | datasets.IterableDataset
    if isinstance(data, Mapping) and data and all(isinstance(part, kinds) for part in data.values()):
        splits = [str(key) for key in data]
        split = _pick_split(name, splits, split)
        name, data = f"{name} ({split})", data[split]
    elif isinstance(data, kinds):
        _pick_split(name, [], split)
    else:
        raise PrefPadError(
            f"Cannot read pairs from {type(data).__name__!r}. Give a path, a Hub name or a `datasets` object; "
            "`Dataset.from_list` and `Dataset.from_pandas` make one."
        )
    return Source(name, dataset=data, splits=splits, streaming=isinstance(data, datasets.IterableDataset))


def _from_path(name: str, split: str | None, config: str | None) -> Source:
    if not name:
        raise PrefPadError("The data's path is empty. Give a file, a folder or a Hub name.")
    path = Path(os.path.expanduser(name))
    if config and (path / config).is_dir():
        return _from_path(str(path / config), split, None)
    if not path.exists() and not re.search(r"[*?\[]", name):
        raise _not_found(name, path)
    _refuse_config(name, config)
    if path.is_file():
        _pick_split(name, [], split)
        return Source(name, files=(path,))
    if path.exists() and not path.is_dir():
        raise PrefPadError(f"{name} is a pipe or a device, which can be read only once. Save the data to a file.")
    if (path / "dataset_dict.json").is_file() or (path / "state.json").is_file():
        return _from_dataset(_load_saved(path), name, split)
    paths = files_in(path) if path.is_dir() else files_matching(str(path))
    if not paths:
        raise PrefPadError(f"Found no JSON Lines, JSON, CSV, TSV, Parquet or Arrow file at {name}. Check the path.")
    return _from_files(name, paths, split)


def _from_files(name: str, paths: list[Path], split: str | None) -> Source:
    groups = by_split(paths)
    others = groups.pop("", [])
    if not groups:
        _pick_split(name, [], split)
        return Source(name, files=tuple(others))
    if others and not any(key.startswith("train") for key in groups):
        groups, others = {"train": others, **groups}, []
    split = _pick_split(name, list(groups), split)
    if others:
        notices.warn(f"{name}: left out, as their names give no split: {quoted(map(str, others))}.")
    return Source(f"{name} ({split})", files=tuple(groups[split]), splits=list(groups))


def _load_saved(folder: Path) -> Dataset | DatasetDict:
    import datasets

    try:
        return datasets.load_from_disk(str(folder))
    except (OSError, ValueError, KeyError, IndexError) as error:
        raise PrefPadError(f"Cannot load the saved dataset {folder}: {error}. Save it again.") from error


def _pick_split(name: str, splits: list[str], wanted: str | None) -> str:
    if not splits and wanted not in (None, "train"):
        raise PrefPadError(f'{name} is not divided into splits, so it has no "{wanted}". Leave `split` out.')
    if wanted is not None and splits and wanted not in splits:
        raise PrefPadError(f'{name} has no split "{wanted}". Set `split` to one of {quoted(splits)}.')
    if wanted is not None or not splits:
        return wanted or "train"
    candidates = ["train"] if "train" in splits else [split for split in splits if split.startswith("train")] or splits
    if len(candidates) > 1:
        raise PrefPadError(f"{name} has several splits. Set `split` to one of {quoted(splits)}.")
    if len(splits) > 1:
        notices.say(f'{name} has the splits {quoted(splits)}; reading "{candidates[0]}".')
    return candidates[0]


def _refuse_config(name: str, config: str | None) -> None:
    if config:
        raise PrefPadError(f'{name} has no config "{config}". `config` picks a part of a Hub dataset, or a subfolder.')


def _not_found(name: str, path: Path) -> PrefPadError:
    if "://" in name:
        return PrefPadError(f"{name} is a URL. Download the file, or give a Hub dataset as owner/name.")
    neighbours = [other.name for other in path.parent.glob("*") if other.is_dir() or format_of(other)]
    if close := difflib.get_close_matches(path.name, neighbours, n=1, cutoff=0.75):
        hint = f"Did you mean {path.with_name(close[0])}?"
    elif _HUB_NAME.fullmatch(name) and not format_of(path):
        hint = f"For the Hub dataset of that name, write {_HUB_PREFIX}{name}."
    else:
        hint = "Check the path; a Hub dataset is written owner/name."
    return PrefPadError(f"There is no file or folder {name}. {hint}")
