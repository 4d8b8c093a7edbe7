"""Single values as people store them: absent, a number or a label written as text, or JSON inside a cell."""

import ast
import json
import math
import re
import unicodedata
import warnings
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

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
# Bounds on one row, far above real data, so that a damaged file is refused before it fills the memory.
MAX_ROW_CHARS = 32_000_000
MAX_DEPTH = 64
MAX_COLUMNS = 1000
MAX_REPLIES = 256  # K replies make up to K * (K - 1) / 2 pairs
TOO_LONG = f"the row is longer than the limit of {MAX_ROW_CHARS:,} characters"
TOO_WIDE = f"there are more than the limit of {MAX_COLUMNS} columns. Remove unused ones."
TOO_DEEP = f"lists and objects are nested deeper than the limit of {MAX_DEPTH} levels. Flatten or remove the value."
# The last words are what spreadsheets in other languages write for a truth value.
_GOOD = "true t yes y good desirable chosen positive pos up thumbsup like liked wahr vrai verdadero vero verdadeiro"
_BAD = "false f no n bad undesirable rejected negative neg down thumbsdown dislike disliked falsch faux falso"
_WORDS = {**dict.fromkeys(_GOOD.split(), True), **dict.fromkeys(_BAD.split(), False)}
_THUMBS = {"\N{THUMBS UP SIGN}": True, "\N{THUMBS DOWN SIGN}": False}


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


def is_unicode(text: str) -> bool:
    """False for text with half of a surrogate pair, which no tokenizer takes."""
    return text.isascii() or not re.search("[\ud800-\udfff]", text)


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


def too_deep(value: object) -> bool:
    """Whether lists and dicts nest more than `MAX_DEPTH` levels. Does not recurse."""
    level = [value]
    for _ in range(MAX_DEPTH + 1):
        containers = [item for item in level if isinstance(item, dict | list)]
        if not containers:
            return False
        level = [child for item in containers for child in (item.values() if isinstance(item, dict) else item)]
    return True


def squash(name: str) -> str:
    """
    >>> squash(" Score-Chosen "), squash("scoreChosen")
    ('scorechosen', 'scorechosen')
    """
    return re.sub(r"[\W_]+", "", name.casefold())


def verdict(cell: Cell) -> bool | None:
    """Whether a word or an emoji calls a reply good. None for any other value."""
    text = unicodedata.normalize("NFKC", cell.meaning).strip() if isinstance(cell.meaning, str) else ""
    return _WORDS.get(squash(text), _THUMBS.get(text[:1]))


def label_of(cell: Cell) -> bool | None:
    """Whether the reply is desirable, or None for a blank.

    >>> [label_of(Cell("label", value)) for value in (True, 0, "1.0", " FALSE", "thumbs_up", "")]
    [True, False, True, False, True, None]
    """
    if (label := verdict(cell)) is not None:
        return label
    try:
        value = number(cell)
        if value in (None, 0, 1):
            return None if value is None else bool(value)
    except MalformedError:
        pass
    raise MalformedError(
        f'"{cell.column}" is {cell.meaning!r:.40}, which does not say whether the reply is desirable. Write true or 1 '
        "for a desirable reply, and false or 0 for an undesirable one."
    )
