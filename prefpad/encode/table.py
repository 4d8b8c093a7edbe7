"""Encoded examples as Arrow rows: the schemas of a prepared dataset, written in batches and read back memory-mapped."""

from collections.abc import Collection, Container, Iterable, Iterator, Mapping, Sequence
from dataclasses import asdict
from itertools import chain
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import xxhash
from datasets import Dataset

from prefpad.data.records import Comparison, DataKind, Origin
from prefpad.encode.encoder import EncodedExample
from prefpad.encode.store import digest, write_arrow
from prefpad.encode.tokens import (
    ASKED_COLUMNS,
    IMAGE_COLUMNS,
    NUMBER_COLUMNS,
    SIDES,
    PromptImage,
    TokenExample,
    check_ids,
    origin_of,
    stored_image,
)
from prefpad.notices import printable

ID_COLUMNS = ("prompt_ids", "chosen_ids", "rejected_ids")
MASK_COLUMNS = ("chosen_scored", "rejected_scored")

_IDS = pa.list_(pa.int32())
_MASK = pa.list_(pa.bool_())
_FILE = {"key": pa.string(), "size": pa.list_(pa.int32()), "path": pa.string(), "data": pa.large_binary()}
_IMAGES = pa.list_(pa.struct({**_FILE, "tokens": pa.int32()}))
_COMMON = [
    ("length", pa.int32()),  # of the longest sequence
    ("tokens", pa.int32()),  # the prompt and every reply: the cost of the example when packed alone
    ("prompt_key", pa.int64()),  # equal for examples that had the same prompt before any cut
    ("origin_source", pa.string()),
    ("origin_number", pa.int64()),
    ("origin_unit", pa.string()),
    *((name, _IMAGES) for name in IMAGE_COLUMNS),
]
_PARTS = {"ids": _IDS, "scored": _MASK, "rewinds": _IDS}  # of a reply, with an entry for each of its tokens
_COMPARISON = pa.struct(
    {name: pa.int32() if name in ("better", "worse") else pa.float64() for name in Comparison._fields}
)


def _schema(kind: DataKind, *own: tuple[str, pa.DataType]) -> pa.Schema:
    replies = [(f"{side}_{part}", form) for part, form in _PARTS.items() for side in SIDES[kind]]
    return pa.schema([("prompt_ids", _IDS), *replies, *own, *_COMMON])


SCHEMA = _schema(DataKind.PAIRS, *((name, pa.float64()) for name in (*NUMBER_COLUMNS, *ASKED_COLUMNS.values())))
UNPAIRED_SCHEMA = _schema(DataKind.UNPAIRED, ("label", pa.bool_()))
_SCHEMAS = {
    DataKind.PAIRS: SCHEMA,
    DataKind.UNPAIRED: UNPAIRED_SCHEMA,
    DataKind.GROUPS: _schema(DataKind.GROUPS, ("reply_lengths", _IDS), ("comparisons", pa.list_(_COMPARISON))),
    DataKind.SUPERVISED: _schema(DataKind.SUPERVISED),
}
KL_COLUMNS = {f"KL_completion_{part}": f"completion_{part}" for part in _PARTS}  # a trainer adds them
# What prefpad's collator may need of a row, beyond the columns that TRL's trainers keep for theirs.
_KEPT_BY_TRL = {"label", "completion_ids", "KL_completion_ids"}
COLLATED_COLUMNS = frozenset(chain(KL_COLUMNS, *(schema.names for schema in _SCHEMAS.values()))) - _KEPT_BY_TRL


def stored_kind(columns: Container[str]) -> DataKind:
    """The kind of encoded rows with these columns."""
    if "reply_lengths" in columns and "reply_ids" in columns:  # it may also have the ids of the pair that it was
        return DataKind.GROUPS
    if "chosen_ids" in columns:
        return DataKind.PAIRS
    return DataKind.SUPERVISED if "response_ids" in columns and "completion_ids" not in columns else DataKind.UNPAIRED


def schema_of(columns: Container[str]) -> pa.Schema:
    return _SCHEMAS[stored_kind(columns)]


def id_columns(columns: Collection[str]) -> list[str]:
    """Those of an encoded row's columns that hold ids, with the prompt's first."""
    names = (f"{side}_ids" for side in ("prompt", *SIDES[stored_kind(columns)], "KL_completion"))
    return [name for name in names if name in columns]


def to_row(encoded: EncodedExample) -> dict[str, Any]:
    example = encoded.fitted
    uncut = example is encoded.whole
    row: dict[str, object] = {"prompt_ids": example.prompt}
    if example.kind is DataKind.GROUPS:
        row |= _group_columns(example)
    else:
        for index, side in enumerate(SIDES[example.kind]):
            row[f"{side}_ids"] = example.replies[index]
            row[f"{side}_scored"] = example.masks[index]
            row[f"{side}_rewinds"] = example.rewinds[index]
    if example.label is not None:
        row["label"] = example.label
    for name, images in zip(IMAGE_COLUMNS, dict.fromkeys(example.images), strict=False):
        row[name] = [{**asdict(image.file), "tokens": image.tokens} for image in images]
    for name, value in example.numbers.items():
        if uncut or not name.startswith("ref_"):  # reference log-probs that came with a pair describe it uncut
            row[ASKED_COLUMNS.get(name, name)] = value
    return row | {
        "length": example.length,
        "tokens": example.size,
        "prompt_key": encoded.prompt_key,
        "origin_source": printable(example.origin.source),
        "origin_number": example.origin.number,
        "origin_unit": example.origin.unit,
    }


def _group_columns(group: TokenExample) -> dict[str, object]:
    lengths = list(map(len, group.replies))

    def joined(arrays: Sequence[np.ndarray | None], default: int) -> np.ndarray | None:
        if all(array is None for array in arrays):
            return None
        each = zip(arrays, lengths, strict=True)
        return np.concatenate([np.full(length, default) if array is None else array for array, length in each])

    return {
        "reply_ids": np.concatenate(group.replies),
        "reply_scored": joined(group.masks, True),
        "reply_rewinds": joined(group.rewinds, 0),
        "reply_lengths": lengths,
        "comparisons": [comparison._asdict() for comparison in group.comparisons],
    }


def sample_count(row: Mapping[str, Any]) -> int:
    """How many of a batch's rows an encoded example to imitate takes."""
    rewinds = row.get("response_rewinds")
    return 1 if rewinds is None else 1 + int(np.count_nonzero(rewinds))


def with_reply_values(groups: Dataset, name: str, values: np.ndarray) -> Dataset:
    """The groups with a column that lists a number for each reply. `values` has those of all groups, in order."""
    counts = pc.list_value_length(groups.with_format("arrow", columns=["reply_lengths"])[:]["reply_lengths"])
    starts = np.cumsum([0, *counts.to_numpy()], dtype=np.int32)
    fingerprint = digest([groups._fingerprint, name, xxhash.xxh3_128_hexdigest(values.tobytes())])
    return groups.add_column(name, pa.ListArray.from_arrays(starts, values), new_fingerprint=fingerprint)


def own_columns(row: Mapping[str, Any], schema: pa.Schema) -> dict[str, Any]:
    """The columns of a source's row that an encoded row has no place for."""
    return {name: value for name, value in row.items() if schema.get_field_index(str(name)) < 0}


def write_rows(path: Path, rows: Iterable[dict[str, Any]]) -> None:
    """There is at least one row, and all are of its kind."""
    rest = iter(rows)
    first = next(rest)
    write_arrow(path, schema_of(first), chain([first], rest), 100 if IMAGE_COLUMNS[0] in first else 1000)


def open_rows(path: Path) -> Dataset:
    """The stored rows, less the optional columns that no row uses."""
    dataset = Dataset.from_file(str(path))
    unused = [name for name in dataset.column_names if dataset.data.column(name).null_count == len(dataset)]
    return dataset.remove_columns(unused)


def with_sources_renamed(dataset: Dataset, names: dict[str, str]) -> Dataset:
    """The same rows, with their origins in the files as these are called now."""
    old, new = (pa.array(map(printable, side), pa.string()) for side in (names, names.values()))
    column = new.take(pc.index_in(dataset.data.column("origin_source"), old).combine_chunks())
    fingerprint = digest([dataset._fingerprint, names])
    return dataset.remove_columns("origin_source").add_column("origin_source", column, new_fingerprint=fingerprint)


def holds_images(dataset: object) -> bool:
    """Whether any of these encoded rows has an image."""
    return isinstance(dataset, Dataset) and IMAGE_COLUMNS[0] in dataset.column_names


def holds_turns(dataset: Dataset) -> bool:
    """Whether any reply has tokens that are not scored, as those of the user's turns."""
    return any(name.endswith("_scored") for name in dataset.column_names)


def linked_images(dataset: Dataset) -> Iterator[PromptImage]:
    """The images that are not in the rows, but in files of their own."""
    for name in set(IMAGE_COLUMNS) & set(dataset.column_names):
        for batch in dataset.with_format("arrow", columns=[name]).iter(batch_size=1000):
            images = pc.list_flatten(batch[name])
            yield from map(stored_image, images.filter(pc.is_valid(pc.struct_field(images, "path"))).to_pylist())


def check_vocabulary(dataset: Dataset, vocab_size: int) -> None:
    """Refuse the first row with an id that the model has no embedding for."""
    names = id_columns(dataset.column_names)
    for number, batch in enumerate(dataset.with_format("arrow").iter(batch_size=10_000)):
        if any((pc.max(pc.list_flatten(batch[name])).as_py() or 0) >= vocab_size for name in names):
            for index, row in enumerate(batch.to_pylist(), number * 10_000):
                ids = np.array([token for name in names for token in row[name]])
                check_ids(ids, vocab_size, origin_of(row, Origin("dataset", index, "row")))


def any_ends_with(dataset: Dataset, token: int) -> bool:
    """Whether any sequence's last id is `token`."""
    for batch in dataset.with_format("arrow").iter(batch_size=10_000):
        for name in id_columns(batch.column_names)[1:]:
            grouped = name == "reply_ids"
            lengths = pc.list_flatten(batch["reply_lengths"]) if grouped else pc.list_value_length(batch[name])
            ends = lengths.to_numpy().cumsum() - 1
            if (pc.list_flatten(batch[name]).to_numpy()[ends] == token).any():
                return True
    return False


def ids_fingerprint(dataset: Dataset) -> str:
    """A hash of the final ids, in order, of which of them are scored, and of their labels, comparisons and images."""
    hasher = xxhash.xxh3_128()
    names = id_columns(dataset.column_names)
    lists = [*names, *(name.replace("_ids", part) for part in ("_scored", "_rewinds") for name in names[1:])]
    lists += ["reply_lengths"] if "reply_ids" in names else []
    for batch in dataset.with_format("arrow").iter(batch_size=10_000):
        if "completion_ids" in names and "label" in batch.column_names:
            hasher.update(batch["label"].to_numpy().tobytes())
        for name in (*ASKED_COLUMNS.values(), *(["comparisons"] if "reply_ids" in names else [])):
            if name in batch.column_names:
                hasher.update(repr(batch[name].to_pylist()).encode())
        for name in lists:
            if name in batch.column_names and batch[name].null_count < len(batch):
                hasher.update(name.encode())
                hasher.update(pc.list_value_length(batch[name]).fill_null(-1).to_numpy().tobytes())
                hasher.update(pc.list_flatten(batch[name]).to_numpy().tobytes())
        for name in (name for name in IMAGE_COLUMNS if name in batch.column_names):
            hasher.update(pc.list_value_length(batch[name]).fill_null(0).to_numpy().tobytes())
            hasher.update("".join(pc.struct_field(pc.list_flatten(batch[name]), "key").to_pylist()).encode())
    return hasher.hexdigest()
