"""A spreadsheet's cells as the text that it shows. A cell whose text is not known carries its fault."""

import io
import re
import warnings
import zipfile
from collections.abc import Iterable, Iterator
from datetime import datetime, time, timedelta
from decimal import ROUND_HALF_UP, Decimal, localcontext
from pathlib import Path
from typing import Any
from xml.dom import expatbuilder

from prefpad.data.values import MAX_COLUMNS, SheetCell, is_filled
from prefpad.errors import PrefPadError

Sheet = dict[int, list[str]]  # the filled rows, by their numbers

_NOT_CALCULATED = "formula that was never calculated"
_LITERAL = r'(?:"[^"%]*"|\\[^%]|[ $€£¥()+-])*'
_NUMBER_FORMAT = re.compile(rf"({_LITERAL})([#,]*)(0+)(?:\.(0+))?({_LITERAL}%?{_LITERAL})")
_DATE_PARTS = {"yyyy": "%Y", ":mm": ":%M", "mm": "%m", "dd": "%d", "hh": "%H", "ss": "%S", "h": "{hour}", "\\": ""}
_DATE_FORMAT = re.compile(r"(?!mm:)((yyyy|mm|dd|hh?|ss)(\\?[-/.: ]|$))+")


def sheets_of(path: Path, name: str) -> dict[str, Sheet]:
    try:
        with warnings.catch_warnings(action="ignore"):
            parts = zipfile.ZipFile(path).namelist() if zipfile.is_zipfile(path) else []
            reader = _ods if "content.xml" in parts else _xlsx if parts else _xls
            return {title: sheet for title, rows in reader(path) if (sheet := _filled(rows))}
    except Exception as error:  # a damaged file fails anywhere in a parser
        raise PrefPadError(
            f"Cannot read {name} as an .xlsx, .xls or .ods file: {error}. Save the sheet as CSV or .xlsx; if this is a "
            "zip archive, unpack it."
        ) from error


def _filled(rows: Iterable[list[str]]) -> Sheet:
    return {number: cells for number, cells in enumerate(rows, 1) if any(map(is_filled, cells))}


def _xlsx(path: Path) -> Iterator[tuple[str, Iterable[list[str]]]]:
    from openpyxl import load_workbook
    from openpyxl.utils.escape import unescape

    def text(cell: Any, written: Any) -> str:
        if written.data_type == "f" and cell.data_type == "n" and cell.value in placeholders:
            return SheetCell.of("", fault=_NOT_CALCULATED)
        if cell.data_type == "e":
            return SheetCell.of("", fault=cell.value)
        return (
            unescape(cell.value or "") if isinstance(cell.value, str | None) else _shown(cell.value, cell.number_format)
        )

    # A library that writes a formula stores no result, or stores 0 and asks for a calculation.
    placeholders = [None, 0] if b'fullCalcOnLoad="1"' in zipfile.ZipFile(path).read("xl/workbook.xml") else [None]
    books = (load_workbook(io.BytesIO(path.read_bytes()), read_only=True, data_only=each) for each in (True, False))
    for results, formulas in zip(*(book.worksheets for book in books), strict=True):
        results.reset_dimensions()
        formulas.reset_dimensions()
        yield results.title, (list(map(text, *rows)) for rows in zip(results.rows, formulas.rows, strict=True))


def _xls(path: Path) -> Iterator[tuple[str, Iterable[list[str]]]]:
    import xlrd

    def text(cell: Any) -> str:
        if cell.ctype == xlrd.XL_CELL_ERROR:
            return SheetCell.of("", fault=xlrd.error_text_from_code[cell.value])
        if isinstance(cell.value, str):
            return cell.value
        value = bool(cell.value) if cell.ctype == xlrd.XL_CELL_BOOLEAN else cell.value
        if cell.ctype == xlrd.XL_CELL_DATE:
            value = xlrd.xldate_as_datetime(value, book.datemode)
        return _shown(value, book.format_map[book.xf_list[cell.xf_index].format_key].format_str or "?")

    book = xlrd.open_workbook(path, formatting_info=True, ragged_rows=True, logfile=io.StringIO())
    for sheet in book.sheets():
        yield sheet.name, (list(map(text, row)) for row in sheet.get_rows())


def _shown(value: float | datetime | time | timedelta, code: str) -> str:
    """Excel stores a value and a format code. A code that is rare, or depends on the country, is a fault."""
    if isinstance(value, bool):
        return str(value).upper()
    fault = f"value in the cell format {code}"
    # Colours and padding show no text, and [$€-407] is a currency with its country.
    sections = re.sub(r"\[\$([^]-]*)[^]]*\]", r'"\1"', re.sub(r"[_*].|\[[A-Za-z]{3,}\]", "", code)).split(";")
    if not isinstance(value, int | float):
        if isinstance(value, timedelta) or not _DATE_FORMAT.fullmatch(sections[0].lower()):
            return SheetCell.of(str(value), fault=fault)
        pattern = re.sub("|".join(map(re.escape, _DATE_PARTS)), lambda part: _DATE_PARTS[part[0]], sections[0].lower())
        return value.strftime(pattern.format(hour=getattr(value, "hour", 0)))
    plain = f"{value:.15g}"
    if code.lower() in ("general", "@"):
        return SheetCell.of(plain, value)
    own = sections[1:2] if value < 0 else sections[2:3] if value == 0 else []
    if not (parts := _NUMBER_FORMAT.fullmatch((own or sections)[0])):
        return SheetCell.of(plain, value, fault)
    before, grouping, zeros, decimals, after = parts.groups("")
    width = len(zeros) + (len(decimals) + 1 if decimals else 0)
    with localcontext(rounding=ROUND_HALF_UP):
        digits = (
            f"{abs(Decimal(plain)) * (100 if '%' in after else 1):0{width}{',' * (',' in grouping)}.{len(decimals)}f}"
        )
    sign = "-" if value < 0 and not own else ""
    return SheetCell.of(sign + re.sub(r'["\\]', "", before + digits + after).strip(), value)


def _ods(path: Path) -> Iterator[tuple[str, Iterable[list[str]]]]:
    """OpenDocument stores the text that each cell shows, and stores equal neighbours once."""

    def rows(table: Any) -> Iterator[list[str]]:
        for row in table.getElementsByTagName("table:table-row"):
            cells: list[str] = []
            for cell in (node for node in row.childNodes if node.nodeName.endswith("table-cell")):
                cells += [_ods_cell(cell)] * min(
                    int(cell.getAttribute("table:number-columns-repeated") or 1), MAX_COLUMNS
                )
            while cells and not is_filled(cells[-1]):
                cells.pop()
            yield from [cells] * min(int(row.getAttribute("table:number-rows-repeated") or 1), 1 << 20)

    document = expatbuilder.parseString(zipfile.ZipFile(path).read("content.xml"), namespaces=False)
    for table in document.getElementsByTagName("table:table"):
        yield table.getAttribute("table:name"), rows(table)


def _ods_cell(cell: Any) -> str:
    text = "\n".join(_ods_text(node) for node in cell.childNodes if node.nodeName == "text:p")
    if cell.hasAttribute("table:formula") and re.match(r"#[A-Z/0]+[!?]?$|Err:\d+$", text):
        return SheetCell.of("", fault=text)
    if cell.hasAttribute("table:formula") and not text and not cell.hasChildNodes():
        return SheetCell.of("", fault=_NOT_CALCULATED)
    number = cell.getAttribute("office:value")
    return SheetCell.of(text or number, float(number)) if number else text


def _ods_text(node: Any) -> str:
    if node.nodeName == "text:s":
        return " " * min(int(node.getAttribute("text:c") or 1), 1 << 15)
    known = {"text:tab": "\t", "text:line-break": "\n"}.get(node.nodeName, node.nodeValue)
    return known or "".join(map(_ods_text, node.childNodes))
