"""Rows of a JSON Lines or JSON file, one at a time, each with the line on which it starts.

The standard decoder reads each value from a sliding window, so one reader serves objects on their own lines, objects
that span lines, and an array of any length, whatever the file is named.
"""

import json
import re
from collections.abc import Iterator
from typing import Any

from prefpad.data.records import HeaderTest, MalformedError, Origin, Row
from prefpad.data.values import MAX_DEPTH, MAX_ROW_CHARS, TOO_DEEP, TOO_LONG, kind_of, quoted, too_deep
from prefpad.errors import PrefPadError

_BLANK = re.compile(r"[\s\ufeff]*")  # joined files keep their byte-order marks
_WRAPPERS = ("data", "rows", "records", "instances", "examples", "items", "pairs", "train", "prompts", "questions")


def json_rows(text: Iterator[str], name: str, is_header: HeaderTest) -> Iterator[Row]:
    window = _Window(text, name)
    last_line = 0
    for index, (value, line) in enumerate(_values(window)):
        if index == 0:
            bare = not isinstance(value, dict)
        origin = Origin(name, line) if line != last_line else Origin(name, index, "row")
        if index == 0 and not window.peek() and (inner := _rows_inside(value, name, is_header)) is not None:
            bare = not isinstance(inner[0], dict)
            yield from (_row(item, Origin(name, number, "row"), bare) for number, item in enumerate(inner))
        else:
            yield _row(value, origin, bare)
        last_line = line


def _values(window: "_Window") -> Iterator[tuple[Any, int]]:
    """Each top-level value with its line; of an array, each item."""
    while window.peek():
        if not window.take("["):
            yield window.value()
            window.take(",")
            continue
        while not window.take("]"):
            if not window.peek():
                raise window.error("the file ends before the list's closing ]. It may be cut short: copy it again.")
            yield window.value()
            if not window.take(",") and window.peek() not in ("]", ""):
                raise window.error("not valid JSON: a comma is missing before this row. Add it.")


def _row(value: object, origin: Origin, bare: bool) -> Row:
    """In a file of `bare` values, each is a prompt."""
    if bare and isinstance(value, str | list | None):
        value = {"prompt": value}
    if not isinstance(value, dict):
        raise PrefPadError(f'{origin}: the row is {kind_of(value)}; expected an object such as {{"prompt": ...}}.')
    return Row(value, origin)


def _rows_inside(document: object, name: str, is_header: HeaderTest) -> list[Any] | None:
    """The rows of a file that is one object: `{"data": [row, ...]}`, or whole columns as pandas writes them."""
    if not isinstance(document, dict) or not document:
        return None
    columns = list(document.values())
    if all(isinstance(column, dict) and column and all(map(str.isdigit, column)) for column in columns):
        return [{key: column.get(index) for key, column in document.items()} for index in columns[0]]
    tables = [key for key, value in document.items() if isinstance(value, list) and value]
    even = len(tables) == len(columns) > 1 and len({len(column) for column in columns}) == 1
    kinds = {type(column[0]) for column in columns} if even else set()
    if dict not in kinds and kinds & {str, list}:  # objects are one row's messages, and numbers alone its token ids
        return [dict(zip(document, cells, strict=True)) for cells in zip(*columns, strict=True)]
    wrappers = [key for key in tables if key in _WRAPPERS]
    if not wrappers or is_header([key for key in document if key not in wrappers]):
        return None
    tables = [key for key in tables if isinstance(document[key][0], dict)] or wrappers
    if len(tables) > 1:
        raise PrefPadError(f"{name} holds several lists of rows: {quoted(tables)}. Save each as a file of its own.")
    return document[tables[0]]


def _object(items: list[tuple[str, Any]]) -> dict[str, Any]:
    result = dict(items)
    if len(result) < len(items):
        for key, value in items:
            if result[key] != value:
                raise MalformedError(f'the key "{key}" appears twice, with different values. Keep one.')
    return result


class _Window:
    """The part of the text that is not yet read, and the line on which it starts."""

    def __init__(self, pieces: Iterator[str], name: str) -> None:
        self.pieces = pieces
        self.name = name
        self.text = ""
        self.start = 0
        self.line = 1
        self.decoder = json.JSONDecoder(object_pairs_hook=_object)

    def peek(self) -> str:
        """The next character that is not white space, or "" at the end."""
        while True:
            self._advance(_BLANK.match(self.text, self.start).end())  # type: ignore[union-attr]
            if self.start < len(self.text) or not self._extend():
                return self.text[self.start : self.start + 1]

    def take(self, character: str) -> bool:
        found = self.peek() == character
        self.start += found
        return found

    def value(self) -> tuple[Any, int]:
        value, end = self._decode()
        if end - self.start > MAX_ROW_CHARS:
            raise self._too_long()
        brackets = self.text.count("[", self.start, end) + self.text.count("{", self.start, end)
        if brackets > MAX_DEPTH and too_deep(value):
            raise self.error(TOO_DEEP)
        line = self.line
        self._advance(end)
        return value, line

    def error(self, complaint: str) -> PrefPadError:
        return PrefPadError(f"{Origin(self.name, self.line)}: {complaint}")

    def _decode(self) -> tuple[Any, int]:
        while True:
            try:
                return self.decoder.raw_decode(self.text, self.start)
            except json.JSONDecodeError as error:
                # No JSON token spans lines, so a fault before a line end is not for want of more text.
                may_be_cut = self.text.find("\n", error.pos) < 0
                if may_be_cut and len(self.text) - self.start > MAX_ROW_CHARS:
                    if error.msg.startswith("Unterminated") or error.pos - self.start > MAX_ROW_CHARS // 2:
                        raise self._too_long() from None
                elif may_be_cut and self._extend():
                    continue
                raise self._invalid(error) from None
            except RecursionError:
                raise self.error(TOO_DEEP) from None
            except MalformedError as error:
                raise self.error(str(error)) from None
            except ValueError:
                raise self.error("a number has too many digits. Put it in quotes.") from None

    def _invalid(self, error: json.JSONDecodeError) -> PrefPadError:
        line = self.line + self.text.count("\n", self.start, error.pos)
        fault = error.msg.removesuffix(" at").removesuffix(" starting")
        if self.text[error.pos : error.pos + 1] == "\n":
            fault = "The line ends inside a string"
        near = self.text[max(self.start, error.pos - 20) : error.pos + 20]
        place = "" if line == self.line else f" on line {line}"
        return self.error(f"not valid JSON. {fault}{place}, near {near!r}. Mend or remove the row.")

    def _too_long(self) -> PrefPadError:
        return self.error(f"{TOO_LONG}. If this object holds many rows, save them as JSON Lines or as a bare list.")

    def _advance(self, end: int) -> None:
        self.line += self.text.count("\n", self.start, end)
        self.start = end

    def _extend(self) -> bool:
        """At least double the window, so that a long row is parsed only a few times. False at the end of the file."""
        more = []
        wanted = len(self.text) - self.start
        for piece in self.pieces:
            more.append(piece)
            wanted -= len(piece)
            if wanted < 0:
                break
        if more:
            self.text = "".join([self.text[self.start :], *more])
            self.start = 0
        return bool(more)
