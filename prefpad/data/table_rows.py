"""Rows of a CSV file or a spreadsheet. Every cell is text, so that replies such as `007` and `NA` arrive as written."""

import csv
import re
from collections.abc import Iterable, Iterator
from itertools import chain, islice
from pathlib import Path

from prefpad.data.counts import Notices
from prefpad.data.records import HeaderTest, Origin, Row
from prefpad.data.sheets import sheets_of
from prefpad.data.values import MAX_COLUMNS, MAX_ROW_CHARS, TOO_LONG, TOO_WIDE, is_filled, quoted
from prefpad.errors import PrefPadError

HEADER_LINES = 50
_SNIFF_CHARS = 100_000
_DELIMITERS = ",\t;|"

Cells = list[str]


def csv_rows(text: Iterator[str], name: str, is_header: HeaderTest, notices: Notices, *, txt: bool) -> Iterator[Row]:
    """The delimiter is the one under which a line is a header. `csv.Sniffer` is misled by prose and by title rows.

    A `txt` file that is no table has a prompt on each line.
    """
    csv.field_size_limit(max(csv.field_size_limit(), MAX_ROW_CHARS))  # the module has no setting for one reader
    lines = _lines(text, name)
    head = list(islice(lines, HEADER_LINES))
    splits = {at: _best_split(line, is_header) for at, line in enumerate(head) if line.strip(f'{_DELIMITERS}" \n')}
    if not splits:
        return
    start = _find_header({at: cells for at, (cells, _) in splits.items()}, is_header)
    header, delimiter = splits[start]
    is_sentence = head[start].rstrip().endswith((".", "?", "!"))
    if txt and is_header(header) < (1 if start == min(splits) and not is_sentence else 2):
        numbered = enumerate(chain(head, lines), 1)
        yield from (Row({"prompt": line.strip()}, Origin(name, at)) for at, line in numbered if line.strip())
        return
    if any(at < start and not head[at].startswith("sep=") for at in splits):
        _note_title(Origin(name, start + 1), notices)
    if len(header) == 1:
        delimiter = "\x1f"  # one column needs none, so a comma is text
    if spaced := _is_spaced(head[start:], delimiter):
        notices.once(
            f"spaces of {name}",
            f"{name}: spaces after each {delimiter!r} are left out. Put text in double quotes to keep a leading space.",
        )
    yield from _rows(_records(chain(head[start:], lines), Origin(name, start + 1), delimiter, spaced), delimiter)


def _best_split(line: str, is_header: HeaderTest) -> tuple[Cells, str]:
    """The line's cells, with the delimiter under which they fit best as a header, or else with its commonest."""
    splits = [
        (next(csv.reader([line[:_SNIFF_CHARS]], delimiter=delimiter, skipinitialspace=True)), delimiter)
        for delimiter in sorted(_DELIMITERS, key=line.count, reverse=True)
    ]
    return max(splits, key=lambda split: is_header(split[0]))


def sheet_rows(path: Path, name: str, is_header: HeaderTest, notices: Notices) -> Iterator[Row]:
    """The rows of the one sheet that has a header, or else of the first, numbered as a spreadsheet shows them."""
    sheets = sheets_of(path, name)
    if not sheets:
        return
    fits = {title: max(map(is_header, islice(rows.values(), HEADER_LINES))) for title, rows in sheets.items()}
    title, *others = [title for title in fits if fits[title] == max(fits.values())]
    if others and fits[title]:
        raise PrefPadError(
            f"{name} has data on several sheets: {quoted([title, *others])}. Save each as a file of its own."
        )
    rows = sheets.pop(title)
    if sheets:
        notices.once(f"sheets of {name}", f'{name}: reading the sheet "{title}", and leaving out {quoted(sheets)}.')
    start = _find_header(dict(islice(rows.items(), HEADER_LINES)), is_header)
    if start > min(rows):
        _note_title(Origin(name, start, "row"), notices)
    width = max(map(len, rows.values()))
    yield from _rows((rows[at] + [""] * (width - len(rows[at])), Origin(name, at, "row")) for at in rows if at >= start)


def _find_header(rows: dict[int, Cells], is_header: HeaderTest) -> int:
    """The number of the first row that fits best. If none does, of the first with several cells, if most have."""
    fits = {at: is_header(cells) for at, cells in rows.items()}
    wide = [at for at, cells in rows.items() if sum(map(is_filled, cells)) > 1]
    best = max(fits, key=fits.__getitem__)
    if not fits[best]:
        return wide[0] if len(wide) >= len(rows) / 2 else best
    below = min((at for at in rows if at > best), default=best)
    return below if best not in wide and below in wide and fits[below] else best  # "Prompts" may be a title


def _note_title(header: Origin, notices: Notices) -> None:
    message = f"{header.source}: the header is on {header.unit} {header.number}; the text above it is left out."
    notices.once(f"title of {header.source}", message)


def _rows(records: Iterable[tuple[Cells, Origin]], delimiter: str = ",") -> Iterator[Row]:
    header: Cells = []
    for cells, origin in records:
        if not any(map(is_filled, cells)):
            continue
        if not header:
            header = _column_names(cells, origin)
        elif any(map(str.strip, cells[len(header) :])):
            raise PrefPadError(
                f"{origin}: the row has {len(cells)} cells, and the header has {len(header)}. "
                f"Put double quotes around text that contains {delimiter!r}."
            )
        else:
            values = [cell if cell or is_filled(cell) else None for cell in cells]  # an empty cell is a missing value
            yield Row(dict(zip(header, values, strict=False)), origin)


def _column_names(cells: Cells, origin: Origin) -> Cells:
    if sum(map(is_filled, cells)) > MAX_COLUMNS:
        raise PrefPadError(f"{origin}: {TOO_WIDE}")
    names: dict[str, None] = {}
    for number, cell in enumerate(cells, 1):
        name = cell.strip() or f"column {number}"
        if name in names:
            raise PrefPadError(f'{origin}: two columns are named "{name}". Rename or remove one.')
        names[name] = None
    return list(names)


def _lines(text: Iterator[str], name: str) -> Iterator[str]:
    rest = ""
    number = 1
    for piece in text:
        *lines, rest = (rest + piece).split("\n")
        yield from (line + "\n" for line in lines)
        number += len(lines)
        if len(rest) > MAX_ROW_CHARS:
            raise PrefPadError(f"{Origin(name, number)}: {TOO_LONG}. Check that the file is CSV.")
    if rest:
        yield rest


def _is_spaced(head: list[str], delimiter: str) -> bool:
    """Whether a space follows every delimiter, as in a typed file. Elsewhere that space is text.

    The header must have such spaces too, or else a quoted cell, since no CSV writer puts a space before one.
    """
    header, _, rows = re.sub(r'(?:"[^"]*(?:"|$))+', '"', "".join(head)).partition("\n")
    is_typed = f"{delimiter} " in header or f'{delimiter} "' in rows
    return is_typed and not re.search(rf'[{delimiter}][^\s"{delimiter}]', rows)


def _records(lines: Iterable[str], first: Origin, delimiter: str, spaced: bool) -> Iterator[tuple[Cells, Origin]]:
    reader = csv.reader(lines, delimiter=delimiter, skipinitialspace=spaced, strict=True)
    origin = first
    try:
        for cells in reader:
            yield cells, origin
            origin = Origin(first.source, first.number + reader.line_num)
    except csv.Error as error:
        cause = TOO_LONG if "field limit" in str(error) else "a quoted cell is not closed properly"
        raise PrefPadError(
            f'{origin}: {cause}. A cell that starts with " must end with one, and each " inside it is written "".'
        ) from None
