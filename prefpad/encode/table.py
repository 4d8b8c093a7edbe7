"""Encoded examples as Arrow rows: the schemas of a prepared dataset, written in batches and read back memory-mapped."""

from collections.abc import Collection, Container, Iterable, Iterator, Mapping
from dataclasses import asdict
from itertools import chain
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import xxhash
from datasets import Dataset

from prefpad.data.records import DataKind, Origin
from prefpad.encode.encoder import EncodedExample
from prefpad.encode.store import digest, write_arrow
from prefpad.encode.tokens import IMAGE_COLUMNS, NUMBER_COLUMNS, PromptImage, check_ids, origin_of, stored_image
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
SCHEMA = pa.schema(
    [
        *((name, _IDS) for name in ID_COLUMNS),
        *((name, _MASK) for name in MASK_COLUMNS),
        *((name, pa.float64()) for name in NUMBER_COLUMNS),
        *_COMMON,
    ]
)
UNPAIRED_SCHEMA = pa.schema(
    [("prompt_ids", _IDS), ("completion_ids", _IDS), ("completion_scored", _MASK), ("label", pa.bool_()), *_COMMON]
)
KL_COLUMNS = {"KL_completion_ids": "completion_ids", "KL_completion_scored": "completion_scored"}  # a trainer adds them
# What prefpad's collator may need of a row, beyond the columns that TRL's trainers keep for theirs.
COLLATED_COLUMNS = frozenset([*SCHEMA.names, "completion_scored", "KL_completion_scored"])


def stored_kind(columns: Container[str]) -> DataKind:
    """The kind of encoded rows with these columns."""
    return DataKind.PAIRS if "chosen_ids" in columns else DataKind.UNPAIRED


def schema_of(columns: Container[str]) -> pa.Schema:
    return SCHEMA if stored_kind(columns) is DataKind.PAIRS else UNPAIRED_SCHEMA


def id_columns(columns: Collection[str]) -> list[str]:
    """Those of an encoded row's columns that hold ids, with the prompt's first."""
    names = ID_COLUMNS if schema_of(columns) is SCHEMA else ("prompt_ids", "completion_ids", "KL_completion_ids")
    return [name for name in names if name in columns]


def to_row(encoded: EncodedExample) -> dict[str, Any]:
    example = encoded.fitted
    uncut = example is encoded.whole
    row: dict[str, object] = {"prompt_ids": example.prompt}
    for side, reply, mask in zip(example.kind.sides, example.replies, example.masks, strict=True):
        row |= {f"{side}_ids": reply, f"{side}_scored": mask}
    if example.label is not None:
        row["label"] = example.label
    for name, images in zip(IMAGE_COLUMNS, dict.fromkeys(example.images), strict=False):
        row[name] = [{**asdict(image.file), "tokens": image.tokens} for image in images]
    return row | {
        # Reference log-probs that came with a pair describe it uncut.
        **{name: value for name, value in example.numbers.items() if uncut or not name.startswith("ref_")},
        "length": example.length,
        "tokens": example.size,
        "prompt_key": encoded.prompt_key,
        "origin_source": printable(example.origin.source),
        "origin_number": example.origin.number,
        "origin_unit": example.origin.unit,
    }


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
        for name in ID_COLUMNS[1:]:
            ends = pc.list_value_length(batch[name]).to_numpy().cumsum() - 1
            if (pc.list_flatten(batch[name]).to_numpy()[ends] == token).any():
                return True
    return False


def ids_fingerprint(dataset: Dataset) -> str:
    """A hash of the final ids, in order, of which of them are scored, and of their labels and images."""
    hasher = xxhash.xxh3_128()
    names = id_columns(dataset.column_names)
    for batch in dataset.with_format("arrow").iter(batch_size=10_000):
        if "completion_ids" in names and "label" in batch.column_names:
            hasher.update(batch["label"].to_numpy().tobytes())
        for name in (*names, *(name.replace("_ids", "_scored") for name in names[1:])):
            if name in batch.column_names and batch[name].null_count < len(batch):
                hasher.update(name.encode())
                hasher.update(pc.list_value_length(batch[name]).fill_null(-1).to_numpy().tobytes())
                hasher.update(pc.list_flatten(batch[name]).to_numpy().tobytes())
        for name in (name for name in IMAGE_COLUMNS if name in batch.column_names):
            hasher.update(pc.list_value_length(batch[name]).fill_null(0).to_numpy().tobytes())
            hasher.update("".join(pc.struct_field(pc.list_flatten(batch[name]), "key").to_pylist()).encode())
    return hasher.hexdigest()
