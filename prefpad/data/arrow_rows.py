"""Rows of Arrow data: Parquet and Arrow files, and `datasets` objects.

Arrow gives every object in a column the keys of all the others, as nulls. Those are taken out again here, where the
types tell filler from a null that the user wrote.
"""

from __future__ import annotations

import json
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Any

import pyarrow as pa
import pyarrow.parquet as pq

from prefpad.data.records import Origin, Row, unreadable
from prefpad.data.values import ClassNumber
from prefpad.errors import PrefPadError

if TYPE_CHECKING:
    from datasets import Dataset, IterableDataset

BATCH_ROWS = 256


def arrow_file_rows(path: Path, name: str, *, parquet: bool) -> Iterator[Row]:
    try:
        with path.open("rb") as file:
            if parquet:
                table = pq.ParquetFile(file, buffer_size=1 << 20, pre_buffer=False)
                batches = table.iter_batches(BATCH_ROWS, use_threads=False)
                schema = table.schema_arrow
            elif file.peek(6).startswith(b"ARROW1"):
                reader = pa.ipc.open_file(file)
                batches = map(reader.get_batch, range(reader.num_record_batches))
                schema = reader.schema
            else:
                batches = pa.ipc.open_stream(file)
                schema = batches.schema
            yield from _numbered(_batch_values(batches), name, schema)
    except (OSError, pa.ArrowException) as error:
        raise unreadable(name, error) from error


def dataset_rows(dataset: Dataset, name: str) -> Iterator[Row]:
    if dataset.format["type"] == "custom":  # the rows are whatever the user's transform makes of them
        return _numbered(dataset, name, pa.schema([]))
    return _numbered(_batch_values(dataset.with_format("arrow").iter(BATCH_ROWS)), name, dataset.features.arrow_schema)


def stream_rows(dataset: IterableDataset, name: str) -> Iterator[Row]:
    """All the rows, also inside a DataLoader worker, where plain iteration would give that worker's shards only."""
    schema = dataset.features.arrow_schema if dataset.features else pa.schema([])
    types = {field.name: field.type for field in schema}
    plain = dataset.with_format(None)
    if "decode=True" in repr(dataset.features):  # `datasets` would fetch any URL that a row names
        plain = plain.decode(False)
    plain.set_epoch(dataset.epoch)  # a copy starts at epoch 0, and would repeat a shuffled stream's order
    values = (
        {key: _restore(cells[0], types.get(key), decoded=True) for key, cells in batch.items()}
        for batch in plain.iter(1)
    )
    try:
        yield from _numbered(values, name, schema)
    except Exception as error:  # a stream fails late, with whatever its network client, parser or generator raises
        raise PrefPadError(f"Cannot read on in {name}: {error!r}. Check the connection and the data.") from error


def dataset_bytes(dataset: Dataset) -> Iterator[bytes | pa.Buffer]:
    """The dataset's content, in a form that does not depend on its files, chunks or index mapping."""
    if dataset.format["type"] == "custom":
        yield from (repr(values).encode() for values in dataset)
        return
    yield dataset.data.schema.to_string(show_schema_metadata=False).encode()
    for table in dataset.with_format("arrow").iter(4 * BATCH_ROWS):
        # A slice shares buffers with its neighbours; `take` copies out the rows' own bytes.
        for batch in table.combine_chunks().take(pa.arange(0, len(table))).to_batches():
            yield batch.serialize()


def _numbered(rows: Iterable[dict[str, Any]], name: str, schema: pa.Schema) -> Iterator[Row]:
    features = json.loads((schema.metadata or {}).get(b"huggingface", "{}")).get("info", {}).get("features") or {}
    classes = {column: feature for column, feature in features.items() if "'ClassLabel'" in repr(feature)}
    for number, values in enumerate(rows):
        yield Row(_with_names(values, classes) if classes else values, Origin(name, number, "row"))


def _with_names(value: Any, feature: Any) -> Any:
    """The value, with its classes named by the description that `datasets` stores in a schema."""
    if not isinstance(feature, dict):
        return value
    if isinstance(value, dict):
        return {key: _with_names(item, feature.get(key)) for key, item in value.items()}
    if isinstance(value, list):
        return [_with_names(item, feature.get("feature")) for item in value]
    if isinstance(value, int) and feature.get("_type") == "ClassLabel" and value < len(feature.get("names") or ()):
        value = ClassNumber(value)
        value.name = feature["names"][value] if value >= 0 else None
    return value


def _batch_values(batches: Iterable[pa.Table | pa.RecordBatch]) -> Iterator[dict[str, Any]]:
    for batch in batches:
        nested = [(field.name, field.type) for field in batch.schema if _holds_objects(field.type)]
        for start in range(0, len(batch), BATCH_ROWS):
            for values in batch.slice(start, BATCH_ROWS).to_pylist():
                for name, kind in nested:
                    values[name] = _restore(values[name], kind, decoded=False)
                yield values


def _holds_objects(kind: pa.DataType) -> bool:
    if isinstance(kind, pa.StructType | pa.JsonType):
        return True
    return hasattr(kind, "value_field") and _holds_objects(kind.value_type)


def _restore(value: Any, kind: pa.DataType | None, *, decoded: bool) -> Any:
    if isinstance(kind, pa.JsonType):
        return value if decoded or value is None else json.loads(value)
    if isinstance(kind, pa.StructType) and isinstance(value, dict):
        present = (field for field in kind if value.get(field.name) is not None)
        return {field.name: _restore(value[field.name], field.type, decoded=decoded) for field in present}
    if kind is not None and isinstance(value, list) and _holds_objects(kind):
        return [_restore(item, kind.value_type, decoded=decoded) for item in value]
    return value
