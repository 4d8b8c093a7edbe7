"""How records of examples become JSON and Arrow columns, for `load_pairs` and for the files that commands write."""

import json
import re
from array import array
from base64 import b64decode, b64encode
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import fields, is_dataclass
from decimal import Decimal
from itertools import chain, compress, product
from pathlib import Path
from tempfile import TemporaryFile, gettempdir
from typing import IO, Any

import pyarrow as pa
import pyarrow.parquet as pq

from prefpad.atomic import writing_to
from prefpad.errors import PrefPadError
from prefpad.notices import warn

Record = dict[str, Any]  # an example as a row of TRL's
Selection = Callable[[], Iterable[bool]]  # a flag for each record, which is known only once all have been read

JSON_COLUMNS = ("tools", "chat_template_kwargs")
IMAGE_COLUMNS = ("images", "rejected_images")  # a record holds each image as a path or a data URL

_MESSAGES = pa.list_(pa.struct({"role": pa.string(), "content": pa.string()}))
_JSON_MESSAGES = pa.list_(pa.json_())  # Arrow would give each tool call the arguments of all the others
_IMAGES = pa.list_(pa.struct({"bytes": pa.binary(), "path": pa.string()}))
_TEXT_OR_FLOAT = re.compile(r'"(?:[^"\\]|\\.)*+"|(\d++[.e][-+\de]++)')
# JSON allows these unescaped, but terminals act on them, and some readers take them for line ends.
# Half a surrogate pair, which a kept column may hold, has no UTF-8.
_UNSAFE = re.compile("[\x7f-\x9f\u2028-\u202e\u2066-\u2069\ud800-\udfff]")
_BATCH_BYTES = 1 << 22


class Spool:
    """Items that wait in a temporary file as JSON. The file has no name, and ends with the process.

    A list there is a value's type, by its place in `_kept`, and then its parts. What cannot be taken apart, such as a
    date, stays in `_kept` itself.
    """

    def __init__(self, file: IO[bytes], items: Iterable[object]) -> None:
        self._file = file
        self._edges = array("Q", [0])
        self._kept: list[Any] = []
        self._types: dict[type, int] = {}
        with writing_to(Path(gettempdir()), "Free some space there, or name another folder in TMPDIR."):
            for item in items:
                text = json.dumps(self._taken_apart(item), ensure_ascii=False)
                self._edges.append(self._edges[-1] + file.write(text.encode(errors="surrogatepass") + b"\n"))
            file.flush()

    def __getitem__(self, index: int) -> Any:
        self._file.seek(self._edges[index])
        return self._put_together(json.loads(self._file.readline()))

    def batches(self, select: Selection | None) -> Iterator[list[Any]]:
        """The selected items, a few megabytes at a time."""
        indices = range(len(self._edges) - 1)
        batch = []
        size = 0
        for index in compress(indices, select()) if select else indices:
            batch.append(self[index])
            size += self._edges[index + 1] - self._edges[index]
            if size >= _BATCH_BYTES:
                yield batch
                batch = []
                size = 0
        if batch:
            yield batch

    def _taken_apart(self, value: Any) -> object:
        kind = type(value)
        parts: Iterable[object]
        if value is None or kind in (str, int, float, bool):
            return value
        if kind is dict:
            parts = chain.from_iterable(value.items())
        elif kind is bytes:
            parts = [b64encode(value).decode()]
        elif kind in (list, tuple) or hasattr(kind, "_fields"):
            parts = value
        elif is_dataclass(kind):
            parts = (getattr(value, each.name) for each in fields(kind))
        else:
            self._kept.append(value)
            return [len(self._kept) - 1]
        if kind not in self._types:
            self._types[kind] = len(self._kept)
            self._kept.append(kind)
        return [self._types[kind], *map(self._taken_apart, parts)]

    def _put_together(self, stored: Any) -> Any:
        if not isinstance(stored, list):
            return stored
        kind = self._kept[stored[0]]
        parts = list(map(self._put_together, stored[1:]))
        if not isinstance(kind, type):
            return kind
        if kind is dict:
            return dict(zip(parts[::2], parts[1::2], strict=True))
        if kind is bytes:
            return b64decode(parts[0])
        return kind(parts) if kind in (list, tuple) else kind(*parts)


@contextmanager
def spooled(items: Iterable[object]) -> Iterator[Spool]:
    with TemporaryFile() as file:
        yield Spool(file, items)


def to_json(value: object) -> str:
    """Readable JSON. Dates and the like, which Arrow sources may hold, become text."""
    return _UNSAFE.sub(lambda match: f"\\u{ord(match[0]):04x}", json.dumps(value, ensure_ascii=False, default=str))


def write_arrow(records: Iterable[Record], file: IO[bytes], *, parquet: bool, select: Selection | None = None) -> None:
    """As Parquet, or as the Arrow stream of a `Dataset` for TRL, which wants its tools as plain text."""
    with spooled(records) as spool:
        types = _column_types(spool.batches(select))
        as_text = [name for name in types if types[name] == pa.json_() and name != "chat_template_kwargs"]
        # By this description, `datasets` knows that a column holds images.
        images = {name: {"_type": "List", "feature": {"_type": "Image"}} for name in types if name in IMAGE_COLUMNS}
        schema = pa.schema(
            types if parquet else types | dict.fromkeys(as_text, pa.string()),
            {"huggingface": json.dumps({"info": {"features": images}})} if images else None,
        )
        with pq.ParquetWriter(file, schema) if parquet else pa.ipc.new_stream(file, schema) as writer:
            for batch in spool.batches(select):
                writer.write_table(
                    pa.table([_column(batch, field, types[field.name]) for field in schema], schema=schema)
                )


def _column_types(batches: Iterable[list[Record]]) -> dict[str, pa.DataType]:
    """A file's types come before its rows, so all rows are looked at first."""
    types: dict[str, pa.DataType] = {}
    for batch in batches:
        # Beside `chosen` and `rejected`, a `completion` is one of the other columns.
        texts = ("prompt", "chosen", "rejected") if "chosen" in batch[0] else ("prompt", "completion")
        for name in dict.fromkeys(name for record in batch for name in record):
            values = [record.get(name) for record in batch]
            if name in texts and name in batch[0]:
                types[name] = _text_type(values, types.get(name))
            elif name in JSON_COLUMNS:
                types[name] = pa.json_()
            elif name in IMAGE_COLUMNS:
                types[name] = _IMAGES
            elif types.get(name) != pa.json_():
                types[name] = _common_type(name, values, types.get(name, pa.null()))
    return types


def _text_type(values: list[Any], earlier: pa.DataType | None) -> pa.DataType:
    plain = {isinstance(value, str) for value in values} | ({earlier == pa.string()} if earlier else set())
    if len(plain) > 1:
        raise PrefPadError("The data mixes plain text and conversations, which no Parquet column holds. Write .jsonl.")
    if plain == {True}:
        return pa.string()
    has_more = any(len(said) > 2 or not isinstance(said["content"], str) for messages in values for said in messages)
    return _JSON_MESSAGES if has_more or earlier == _JSON_MESSAGES else _MESSAGES


def _common_type(name: str, values: list[Any], earlier: pa.DataType) -> pa.DataType:
    try:
        schemas = [pa.schema({name: kind}) for kind in (earlier, pa.array(values).type)]
        common = pa.unify_schemas(schemas, promote_options="permissive")
        pq.ParquetWriter(pa.BufferOutputStream(), common).close()  # it refuses some types, such as an empty object's
        return common.field(name).type
    except (pa.ArrowException, OverflowError, UnicodeError):
        warn(f'"{name}" is kept as JSON text, as no one type fits its values.')
        return pa.json_()


def _column(records: list[Record], field: pa.Field, holds: pa.DataType) -> pa.Array:
    absent: Record | None = {} if field.name == "chat_template_kwargs" else None  # TRL unpacks it in every row
    values: list[Any] = [record.get(field.name, absent) for record in records]
    if holds == _JSON_MESSAGES:
        texts = [[_exact(to_json(said)) for said in value] for value in values]
        return pa.array(texts, pa.list_(pa.string())).cast(holds)
    if field.name in IMAGE_COLUMNS:
        values = [list(map(_stored_image, value or ())) for value in values]
    if holds == pa.json_():
        values = [None if value is None else to_json(value) for value in values]
    if field.type == pa.json_():
        values = [text and _exact(text) for text in values]
    return pa.array(values, field.type)


def _exact(text: str) -> str:
    """JSON whose numbers `datasets` reads back unchanged. Its parser misreads 0.3, but not 0.30."""
    return _TEXT_OR_FLOAT.sub(lambda match: _spelled(match[1]) if match[1] else match[0], text)


def _spelled(number: str) -> str:
    from datasets.utils.json import ujson_loads

    for shift, zeros in product(sorted(range(-18, 19), key=abs), range(15)):
        whole, _, decimals = f"{Decimal(number).scaleb(-shift):f}".partition(".")
        spelling = f"{whole}.{decimals or 0}{'0' * zeros}" + (f"e{shift}" if shift else "")
        if len(whole) < 19 and ujson_loads(spelling) == float(number):
            return spelling
    return number


def _stored_image(address: str) -> dict[str, bytes | str]:
    return {"bytes": b64decode(address.partition(",")[2])} if address.startswith("data:") else {"path": address}
