"""Spreadsheets. The expected texts follow the format codes of ECMA-376 and the elements of OpenDocument."""

import re
import tracemalloc
import zipfile
from datetime import date, time

import openpyxl
import pytest

from prefpad import PrefPadError
from prefpad.data import open_source
from prefpad.data.counts import RowCounts
from tests.data.samples import INPUTS, ROW, read, user


def workbook(**sheets):
    book = openpyxl.Workbook()
    for title, rows in sheets.items():
        sheet = book.create_sheet(title)
        for row in rows:
            sheet.append(row)
    book.save("a.xlsx")
    return "a.xlsx"


def test_a_spreadsheet_reads_as_its_cells_show(caplog):
    pairs = [[], [None, "Export"], [None, *ROW], [None, "Two and two?", 4, "007"], [], [None, "Half?", 0.5, "1.0"]]
    source = open_source(workbook(Notes=[["Written by", "a model"]], Pairs=pairs))
    assert read(source) == [
        {"prompt": "Two and two?", "chosen": "4", "rejected": "007"},
        {"prompt": "Half?", "chosen": "0.5", "rejected": "1.0"},
    ]
    assert [str(row.origin) for row in source.rows()] == ["a.xlsx, row 4", "a.xlsx, row 6"]
    assert caplog.messages == [
        'a.xlsx: reading the sheet "Pairs", and leaving out "Notes".',
        "a.xlsx: the header is on row 3; the text above it is left out.",
    ]


def test_a_row_whose_text_is_a_spreadsheet_error_is_skipped_by_its_cell():
    counts = RowCounts()
    rows = [["question", "input", "chosen", "rejected", "score_chosen"], ["Q", "#NAME?", "a", "b"]]
    rows += [["Q", None, "a", "b", "#DIV/0!"], [None, None, "#REF!"]]
    (pair,) = open_source(workbook(Pairs=rows)).examples(counts)
    assert (pair.prompt, pair.origin.number) == ([user("Q")], 3)
    assert counts.skipped.describe() == '1 #NAME? in "input" (a.xlsx, row 2); 1 #REF! in "chosen" (a.xlsx, row 4)'


def test_a_stray_cell_does_not_fill_the_sheet_above_it():
    book = openpyxl.load_workbook(workbook(Pairs=[list(ROW), list(ROW.values())]))
    book["Pairs"]["CZ50000"] = "x"
    book.save("a.xlsx")
    tracemalloc.start()
    places = [row.origin.number for row in open_source("a.xlsx").rows()]
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert places == [2, 50_000]
    assert peak < 10_000_000


def test_sheets_of_pairs_are_not_merged_or_picked_from():
    rows = [list(ROW), list(ROW.values())]
    with pytest.raises(PrefPadError, match='several sheets: "test", "train"'):
        read(workbook(test=rows, train=rows))


def formatted(value, code):
    """The value as a chosen reply and as its score, above a plain row."""
    rows = [[*ROW, "score_chosen"], ["Q", value, "no", value], ["R", "yes", "no"]]
    book = openpyxl.load_workbook(workbook(Pairs=rows))
    for cell in ("B2", "D2"):
        book["Pairs"][cell].number_format = code
    if not isinstance(value, int | float):
        book["Pairs"]["D2"] = None
    book.save("a.xlsx")
    counts = RowCounts()
    return list(open_source("a.xlsx").examples(counts)), counts


@pytest.mark.parametrize(
    ("value", "code", "shown"),
    [
        (0.5, "0%", "50%"),
        (0.12345, "0.0%", "12.3%"),
        (2134, "00000", "02134"),
        (2.5, "0", "3"),
        (12.5, '"$"0.00', "$12.50"),
        (-1234.5, "#,##0.00", "-1,234.50"),
        (-1234, '"$"#,##0_);[Red]\\("$"#,##0\\)', "($1,234)"),
        (3, "0.00\\ [$€-407]", "3.00 €"),
        (7, '0 "kg"', "7 kg"),
        (0.1 + 0.2, "General", "0.3"),
        (date(2020, 3, 14), "dd/mm/yyyy", "14/03/2020"),
        (time(9, 5), "h:mm", "9:05"),
    ],
)
def test_a_reply_is_the_text_that_is_shown_and_a_score_the_number_behind_it(value, code, shown):
    (pair, _), _ = formatted(value, code)
    assert pair.replies[0] == shown
    assert pair.numbers.get("score_chosen") == (pytest.approx(value) if isinstance(value, int | float) else None)


@pytest.mark.parametrize(("value", "code"), [(0.5, "# ?/?"), (5e6, '0,,"M"'), (date(2020, 1, 2), "mm-dd-yy")])
def test_a_reply_whose_shown_text_is_not_known_is_skipped(value, code):
    pairs, counts = formatted(value, code)
    assert [pair.prompt for pair in pairs] == ["R"]
    assert counts.skipped.describe() == f'1 value in the cell format {code} in "chosen" (a.xlsx, row 2)'


@pytest.mark.parametrize("name", ["error_cell.xls", "error_cell.ods"])
def test_an_error_is_skipped_in_the_other_formats_too(name):
    counts = RowCounts()
    assert len(list(open_source(INPUTS / name).examples(counts))) == 1
    assert counts.skipped.counts == {'#NAME? in "input"': 1}


def test_the_old_format_has_its_formats_too():
    assert read(INPUTS / "formatted_numbers.xls") == [{"prompt": "Half?", "chosen": "50%", "rejected": "02134"}]


def test_a_formula_gives_its_result_and_is_skipped_where_it_has_none():
    with (
        zipfile.ZipFile(workbook(Pairs=[list(ROW), ["Q", "=1+1", "3"]])) as book,
        zipfile.ZipFile("b.xlsx", "w") as copy,
    ):
        for name in book.namelist():
            copy.writestr(name, re.sub(rb"<v ?/>|<v></v>", b"<v>2</v>", book.read(name)))
    assert read("b.xlsx") == [{"prompt": "Q", "chosen": "2", "rejected": "3"}]
    with pytest.raises(PrefPadError, match='1 formula that was never calculated in "chosen"'):
        read("a.xlsx")


def test_an_opendocument_sheet_is_read_with_its_spaces_lines_and_repeats():
    def cell(text, attributes=""):
        return f"<table:table-cell {attributes}><text:p>{text}</text:p></table:table-cell>"

    def row(cells, repeats=1):
        return f'<table:table-row table:number-rows-repeated="{repeats}">{cells}</table:table-row>'

    blank = '<table:table-cell table:number-columns-repeated="16384"/>'
    prompt = cell('a<text:s text:c="2"/><text:span>b</text:span></text:p><text:p>c<text:tab/>d')
    rows = row("".join(map(cell, ROW)) + blank) + row(blank, 1000)
    rows += row(prompt + cell("50%", 'office:value="0.5"') + cell("x") + blank, 2)
    with zipfile.ZipFile("a.ods", "w") as book:
        book.writestr("content.xml", f'<office:body><table:table table:name="Pairs">{rows}</table:table></office:body>')
    assert read("a.ods") == [{"prompt": "a  b\nc\td", "chosen": "50%", "rejected": "x"}] * 2
    assert [row.origin.number for row in open_source("a.ods").rows()] == [1002, 1003]
