"""Single values as people store them: absent, a number written as text, or JSON inside a cell."""

import ast
import json
import math
import re
import unicodedata
import warnings
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

from prefpad.data.limits import MAX_ROW_CHARS, TOO_DEEP, TOO_LONG, too_deep
from prefpad.data.records import MalformedError

_NO_VALUE = {"", "-", "na", "n/a", "#n/a", "nan", "none", "null"}
_TRUTH = {"true": "1", "false": "0"}
_DECIMAL_COMMA = re.compile(r"[-+]?(0,\d+|\d+,(\d{1,2}|\d{4,}))")  # 1,234 could be either kind of comma
_MAX_LITERAL_CHARS = 1_000_000  # Python's parser needs far more memory than its input
_NAMES_SHOWN = 20
# NumPy prints an array with no commas, and an inner one as `array([...], dtype=object)`. Strings match to be spared.
_NUMPY = re.compile(
    r"""(?P<text>'(?:[^'\\]|\\.)*+'|"(?:[^"\\]|\\.)*+")|(?P<nan>\bnan\b)|\barray(?=\()|,\s*+dtype=[^)]++"""
    r"""|(?P<gap>(?<=[\w.'"\]})])\s++(?=[-\w'"\[{]))"""
)


class ClassNumber(int):
    """A `ClassLabel`'s value. It means its `name`, and stays a number in a column that is only passed on."""

    name: str | None


class SheetCell(str):
    """The text that a spreadsheet shows, with the `number` behind it, or the `fault` for which that is not known."""

    number: float | None
    fault: str | None

    @classmethod
    def of(cls, text: str, number: float | None = None, fault: str | None = None) -> "SheetCell":
        cell = cls(text)
        cell.number = number
        cell.fault = fault
        return cell


class Cell(NamedTuple):
    """A value, with the column that messages about it should name."""

    column: str
    value: Any

    @property
    def meaning(self) -> Any:
        if isinstance(self.value, SheetCell) and self.value.number is not None:
            return self.value.number
        return self.value.name if isinstance(self.value, ClassNumber) else self.value

    def unexpected(self, expected: str) -> MalformedError:
        return MalformedError(f'"{self.column}" is {kind_of(self.meaning)}; expected {expected}.')


def is_missing(value: object) -> bool:
    """None, or the NaN that pandas writes in its place."""
    return value is None or (isinstance(value, float) and math.isnan(value))


def is_blank(value: object) -> bool:
    if isinstance(value, str):
        return not value or value.isspace()
    return is_missing(value) or (isinstance(value, list | dict) and not value)


def is_filled(cell: str) -> bool:
    return bool(cell.strip()) or isinstance(cell, SheetCell)


def leaves(values: list[object], *, keys: bool = False) -> Iterator[object]:
    """What the lists and objects in `values` hold, at any depth and in order. The list is used up."""
    values.reverse()
    while values:
        if isinstance(value := values.pop(), dict):
            values += reversed([*value, *value.values()] if keys else value.values())
        elif isinstance(value, list):
            values += reversed(value)
        else:
            yield value


def kind_of(value: object) -> str:
    kinds = {bool: "true or false", int: "a number", float: "a number", list: "a list", dict: "an object"}
    if isinstance(value, str):
        return f"the text {value[:40]!r}"
    return "null" if value is None else kinds.get(type(value), f"of type {type(value).__name__}")


def quoted(names: Iterable[str], width: int | None = 80) -> str:
    """
    >>> quoted(["a", "b"])
    '"a", "b"'
    """
    names = list(names)
    more = f" and {len(names) - _NAMES_SHOWN} more" if len(names) > _NAMES_SHOWN else ""
    return ", ".join(f'"{name[:width]}"' for name in names[:_NAMES_SHOWN]) + more


def number(cell: Cell) -> float | None:
    """
    >>> [number(Cell("score", value)) for value in (8, "8.5", "8,5", "N/A")]
    [8.0, 8.5, 8.5, None]
    """
    value = cell.meaning
    if isinstance(value, str):
        value = unicodedata.normalize("NFKC", value).strip().replace("\N{MINUS SIGN}", "-")
        if value.lower() in _NO_VALUE:
            return None
        value = _TRUTH.get(value.lower(), value)
        if _DECIMAL_COMMA.fullmatch(value):
            value = value.replace(",", ".")
    if is_missing(value):
        return None
    try:
        result = float(value)
    except (TypeError, ValueError, OverflowError):
        raise cell.unexpected("a number such as 1234.5") from None
    if not math.isfinite(result):
        raise MalformedError(f'"{cell.column}" is {result}; expected a finite number.')
    return result


def structure(cell: Cell, kind: type[list[Any]] | type[dict[str, Any]]) -> Any:
    """A list or dict that may be stored as text, or None for a blank."""
    value = cell.value
    if isinstance(value, str):
        if value.strip().lower() in _NO_VALUE:
            return None
        value = parse(value)
    elif is_missing(value):
        return None
    if not isinstance(value, kind):
        raise cell.unexpected("a JSON list" if kind is list else "a JSON object")
    return value or None


def parse(text: str) -> Any:
    """Text as JSON, or as the Python literal that pandas or `datasets` writes to CSV. None if it is neither."""
    if len(text) > MAX_ROW_CHARS:
        raise MalformedError(f"{TOO_LONG}. Shorten or remove it.")
    try:
        value = json.loads(text)
    except RecursionError:
        raise MalformedError(TOO_DEEP) from None
    except ValueError:
        value = _literal(text) if len(text) <= _MAX_LITERAL_CHARS else None
    if too_deep(value):
        raise MalformedError(TOO_DEEP)
    return value


def _literal(text: str) -> Any:
    text = _NUMPY.sub(lambda part: part["text"] or ("None" if part["nan"] else "," if part["gap"] else ""), text)
    try:
        with warnings.catch_warnings(action="ignore"):
            return json.loads(json.dumps(ast.literal_eval(text.strip())))
    except (ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
        return None
