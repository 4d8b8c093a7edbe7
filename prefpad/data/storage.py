"""How records of examples become Arrow columns, for `load_pairs` and for the Parquet files of `prefpad convert`."""

import json
import re
from base64 import b64decode
from collections.abc import Callable, Iterable, Sequence
from decimal import Decimal
from itertools import product
from typing import Any

import pyarrow as pa

from prefpad.data.records import Message

Record = dict[str, Any]  # an example as a row of TRL's

MESSAGES = pa.list_(pa.struct({"role": pa.string(), "content": pa.string()}))
JSON_MESSAGES = pa.list_(pa.json_())  # Arrow would give each tool call the arguments of all the others
JSON_COLUMNS = ("tools", "chat_template_kwargs")
IMAGE_COLUMNS = ("images", "rejected_images")  # a record holds each image as a path or a data URL
_TEXT_OR_FLOAT = re.compile(r'"(?:[^"\\]|\\.)*+"|(\d++[.e][-+\de]++)')
IMAGE_LIST = pa.list_(pa.struct({"bytes": pa.binary(), "path": pa.string()}))


def needs_json(conversations: Iterable[list[Message]]) -> bool:
    """Whether any message has more than the role and the text that `MESSAGES` has room for."""
    return any(len(said) > 2 or not isinstance(said["content"], str) for messages in conversations for said in messages)


def schema_of(types: dict[str, pa.DataType]) -> pa.Schema:
    """With the description by which `datasets` knows that a column holds images."""
    images = {name: {"_type": "List", "feature": {"_type": "Image"}} for name in types if types[name] == IMAGE_LIST}
    return pa.schema(types, {"huggingface": json.dumps({"info": {"features": images}})} if images else None)


def to_json(value: object) -> str:
    """Compact and readable JSON. Dates and the like, which Arrow sources may hold, become text."""
    return json.dumps(value, ensure_ascii=False, default=str)


def to_table(records: Sequence[Record], schema: pa.Schema, spell: Callable[[object], str] = to_json) -> pa.Table:
    """`spell` writes the values of the columns that hold JSON text."""
    return pa.table([_column(records, field, spell) for field in schema], schema=schema)


def _column(records: Sequence[Record], field: pa.Field, spell: Callable[[object], str]) -> pa.Array:
    name = field.name
    absent: Record | None = {} if name == "chat_template_kwargs" else None  # TRL unpacks it in every row
    values: list[Any] = [record.get(name, absent) for record in records]
    if field.type == JSON_MESSAGES:
        return pa.array([[_exact(to_json(said)) for said in value] for value in values], pa.list_(pa.string())).cast(
            field.type
        )
    if field.type == IMAGE_LIST:
        return pa.array([list(map(_stored_image, value or ())) for value in values], IMAGE_LIST)
    if field.type == pa.json_() or name in JSON_COLUMNS:
        values = [None if value is None else spell(value) for value in values]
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
