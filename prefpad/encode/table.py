"""Encoded pairs as Arrow rows: the schema of a prepared dataset, written in batches and read back memory-mapped."""

from collections.abc import Iterable
from itertools import islice
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import xxhash
from datasets import Dataset

from prefpad.data.records import Origin
from prefpad.encode.encoder import Encoded
from prefpad.encode.fingerprint import digest
from prefpad.encode.tokens import NUMBER_COLUMNS, check_ids
from prefpad.notices import printable

ID_COLUMNS = ("prompt_ids", "chosen_ids", "rejected_ids")
MASK_COLUMNS = ("chosen_scored", "rejected_scored")

SCHEMA = pa.schema(
    [
        *((name, pa.list_(pa.int32())) for name in ID_COLUMNS),
        *((name, pa.list_(pa.bool_())) for name in MASK_COLUMNS),
        *((name, pa.float64()) for name in NUMBER_COLUMNS),
        ("length", pa.int32()),  # of the longer sequence
        ("tokens", pa.int32()),  # prompt + chosen + rejected: the cost of the pair when packed alone
        ("prompt_key", pa.int64()),  # equal for pairs that had the same prompt before any cut
        ("origin_source", pa.string()),
        ("origin_number", pa.int64()),
        ("origin_unit", pa.string()),
    ]
)


def to_row(encoded: Encoded) -> dict[str, Any]:
    pair, whole = encoded.fitted, encoded.whole
    key = whole.prompt if len(whole.prompt) else whole.chosen
    return {
        "prompt_ids": pair.prompt,
        "chosen_ids": pair.chosen,
        "rejected_ids": pair.rejected,
        "chosen_scored": pair.chosen_scored,
        "rejected_scored": pair.rejected_scored,
        # Reference log-probs that came with a pair describe it uncut.
        **{name: value for name, value in pair.numbers.items() if pair is whole or not name.startswith("ref_")},
        "length": pair.length,
        "tokens": len(pair.prompt) + len(pair.chosen) + len(pair.rejected),
        "prompt_key": xxhash.xxh3_64_intdigest(key.tobytes()) >> 1,
        "origin_source": printable(pair.origin.source),
        "origin_number": pair.origin.number,
        "origin_unit": pair.origin.unit,
    }


def origin_of(row: Any, default: Origin) -> Origin:
    if row.get("origin_number") is None or "origin_source" not in row or "origin_unit" not in row:
        return default
    return Origin(row["origin_source"], int(row["origin_number"]), row["origin_unit"])


def write_rows(path: Path, rows: Iterable[dict[str, Any]]) -> None:
    remaining = iter(rows)
    with pa.OSFile(str(path), "wb") as sink, pa.ipc.new_stream(sink, SCHEMA) as writer:
        while batch := list(islice(remaining, 1000)):
            writer.write_batch(pa.RecordBatch.from_pylist(batch, schema=SCHEMA))


def open_rows(path: Path) -> Dataset:
    """The stored rows, less the optional columns that no row uses."""
    dataset = Dataset.from_file(str(path))
    return dataset.remove_columns([n for n in SCHEMA.names if dataset.data.column(n).null_count == len(dataset)])


def with_sources_renamed(dataset: Dataset, names: dict[str, str]) -> Dataset:
    """The same rows, with their origins in the files as these are called now."""
    old, new = (pa.array(map(printable, side), pa.string()) for side in (names, names.values()))
    column = new.take(pc.index_in(dataset.data.column("origin_source"), old).combine_chunks())
    fingerprint = digest([dataset._fingerprint, names])
    return dataset.remove_columns("origin_source").add_column("origin_source", column, new_fingerprint=fingerprint)


def check_vocabulary(dataset: Dataset, vocab_size: int) -> None:
    """Refuse the first row with an id that the model has no embedding for."""
    for number, batch in enumerate(dataset.with_format("arrow").iter(batch_size=10_000)):
        if any((pc.max(pc.list_flatten(batch[name])).as_py() or 0) >= vocab_size for name in ID_COLUMNS):
            for index, row in enumerate(batch.to_pylist(), number * 10_000):
                ids = np.array([token for name in ID_COLUMNS for token in row[name]])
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
    """A hash of the final ids, in order, and of which of them are scored."""
    hasher = xxhash.xxh3_128()
    for batch in dataset.with_format("arrow").iter(batch_size=10_000):
        for name in (*ID_COLUMNS, *MASK_COLUMNS):
            if name in batch.column_names and batch[name].null_count < len(batch):
                hasher.update(name.encode())
                hasher.update(pc.list_value_length(batch[name]).fill_null(-1).to_numpy().tobytes())
                hasher.update(pc.list_flatten(batch[name]).to_numpy().tobytes())
    return hasher.hexdigest()
