"""Rows of a CSV or TSV file. Every cell stays text, so that replies such as `007` and `NA` arrive as written."""

import csv
from collections.abc import Iterator
from itertools import chain, islice
from typing import Any

from prefpad.data.limits import MAX_ROW_CHARS, TOO_LONG
from prefpad.data.records import HeaderTest, Origin, Remarks, Row
from prefpad.errors import PrefPadError

HEADER_LINES = 50
_SNIFF_CHARS = 100_000
_DELIMITERS = ",\t;|"


def csv_rows(text: Iterator[str], name: str, is_header: HeaderTest, remarks: Remarks) -> Iterator[Row]:
    """The header is the first line that `is_header` accepts under some delimiter, or else the first with two cells."""
    csv.field_size_limit(max(csv.field_size_limit(), MAX_ROW_CHARS))  # the module has no setting for one reader
    lines = _lines(text, name)
    head = list(islice(lines, HEADER_LINES))
    start, delimiter = _find_header(head, is_header)
    if any(line.strip(f'{_DELIMITERS}" \n') and not line.startswith("sep=") for line in head[:start]):
        remarks.warn(f"title of {name}", f"{name}: the header is on line {start + 1}; the text above it is left out.")

    if spaced := _is_spaced(head[start:], delimiter):
        remarks.warn(
            f"spaces of {name}",
            f"{name}: spaces after each {delimiter!r} are left out. Put text in double quotes to keep a leading space.",
        )
    reader = csv.reader(chain(head[start:], lines), delimiter=delimiter, skipinitialspace=spaced, strict=True)
    header: list[str] = []
    for cells, origin in _records(reader, name, start):
        if not header:
            header = _column_names(cells, origin)
        elif any(cell.strip() for cell in cells[len(header) :]):
            raise PrefPadError(
                f"{origin}: the row has {len(cells)} cells, and the header has {len(header)}. "
                f"Put double quotes around text that contains {delimiter!r}."
            )
        else:
            yield Row(dict(zip(header, cells, strict=False)), origin)


def _lines(text: Iterator[str], name: str) -> Iterator[str]:
    rest, number = "", 1
    for piece in text:
        *lines, rest = (rest + piece).split("\n")
        yield from (line + "\n" for line in lines)
        number += len(lines)
        if len(rest) > MAX_ROW_CHARS:
            raise PrefPadError(f"{Origin(name, number)}: {TOO_LONG}. Check that the file is CSV.")
    if rest:
        yield rest


def _find_header(head: list[str], is_header: HeaderTest) -> tuple[int, str]:
    splits = [
        (number, delimiter, next(csv.reader([line[:_SNIFF_CHARS]], delimiter=delimiter, skipinitialspace=True), []))
        for number, line in enumerate(head)
        for delimiter in sorted(_DELIMITERS, key=line.count, reverse=True)
    ]
    splits = [split for split in splits if sum(bool(cell.strip()) for cell in split[2]) > 1]
    best = next((split for split in splits if is_header(split[2])), splits[0] if splits else (0, ","))
    return best[0], best[1]


def _is_spaced(head: list[str], delimiter: str) -> bool:
    """Whether a space follows every delimiter, in the header too, as in a typed file. Elsewhere that space is text."""
    header, *rows = list(csv.reader((line[:_SNIFF_CHARS] for line in head), delimiter=delimiter)) or [[]]
    cells = [cell for row in (header, *rows) if len(row) == len(header) for cell in row[1:] if cell]
    return bool(cells) and all(cell.startswith(" ") for cell in cells)


def _records(reader: Any, name: str, lines_before: int) -> Iterator[tuple[list[str], Origin]]:
    while True:
        origin = Origin(name, lines_before + reader.line_num + 1)
        try:
            cells = next(reader)
        except StopIteration:
            return
        except csv.Error as error:
            cause = TOO_LONG if "field limit" in str(error) else "a quoted cell is not closed properly"
            raise PrefPadError(
                f'{origin}: {cause}. A cell that starts with " must end with one, and each " inside it is written "".'
            ) from None
        if any(cell.strip() for cell in cells):
            yield cells, origin


def _column_names(cells: list[str], origin: Origin) -> list[str]:
    names: dict[str, None] = {}
    for number, cell in enumerate(cells, 1):
        name = cell.strip() or f"column {number}"
        if name in names:
            raise PrefPadError(f'{origin}: two columns are named "{name}". Rename or remove one.')
        names[name] = None
    return list(names)
