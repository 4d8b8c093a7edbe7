"""A report as terminal tables. Colour only repeats what a label says."""

import io
import sys
from collections.abc import Iterable
from typing import TextIO

from rich import box
from rich.cells import cell_len
from rich.console import Console
from rich.padding import Padding
from rich.table import Table
from rich.text import Text

from prefpad.notices import printable
from prefpad.report import sections
from prefpad.report.records import DataReport

_PLACES = 4
_SPAN_ENDS = 160
_WIDEST = 120
_STYLES = {"scored": "green", "cut": "red"}


def print_report(report: DataReport) -> None:
    console = _console(sys.stdout)
    console.print(printable(report.source), style="bold")
    facts = Table.grid(padding=(0, 2))
    facts.add_column(style="dim")
    facts.add_column(overflow="fold")
    for name, value in sections.facts(report):
        facts.add_row(Text(name), Text(value))
    _indented(console, facts)
    others = [sections.labels(report.labels)] if report.labels else []
    others += [sections.votes(report.votes)] if report.votes else []
    others += [sections.images(report, report.images, _PLACES)] if report.images else []
    for section in sections.pairs(report, _PLACES), *others, sections.lengths(report), sections.max_length(report):
        _print_section(console, section, _table(section))
    if report.model:
        section = sections.slots(report)
        _print_section(console, section, _table(section))
    _print_section(console, sections.example(report), _example(report))
    if (section := sections.cleaning(report)).notes:
        _print_section(console, section, _table(section))
    if report.clean_command:
        console.print(f"  {printable(report.clean_command)}", soft_wrap=True)  # on one line, to be copied


def print_sections(found: Iterable[sections.Section], file: TextIO) -> None:
    console = _console(file)
    for section in found:
        columns = zip(section.head, *section.rows, strict=True)
        console.width = max(console.width, sum(max(map(cell_len, cells)) + 3 for cells in columns))  # cut no figure
        _print_section(console, section, _table(section))


def _console(file: TextIO) -> Console:
    if isinstance(file, io.TextIOWrapper):
        file.reconfigure(errors="backslashreplace")  # for a terminal whose encoding lacks the data's characters
    console = Console(file=file, markup=False, emoji=False, highlight=False)
    console.width = min(console.width, _WIDEST)
    return console


def _print_section(console: Console, section: sections.Section, table: Table) -> None:
    console.print(f"\n{section.title}", style="bold")
    if table.rows:
        _indented(console, table)
    for note in section.notes:
        _indented(console, Text(note))


def _indented(console: Console, content: Table | Text) -> None:
    """Without the spaces that fill each line, which would only litter a log."""
    for segments in console.render_lines(Padding(content, (0, 0, 0, 2), expand=False), pad=False):
        line = Text.assemble(*((segment.text, segment.style or "") for segment in segments))
        line.rstrip()
        console.print(line, soft_wrap=True)


def _table(section: sections.Section) -> Table:
    table = Table(box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False, header_style="dim", border_style="dim")
    for index, name in enumerate(section.head):
        number = index in section.numbers
        table.add_column(name, justify="right" if number else "left", overflow="fold", no_wrap=number or not index)
    for row in section.rows:
        table.add_row(*map(Text, row))
    return table


def _example(report: DataReport) -> Table:
    """The marks stand in a margin of their own, where the data's text cannot imitate them."""
    table = Table(box=box.MINIMAL, show_header=False, show_edge=False, pad_edge=False, border_style="dim")
    table.add_column(no_wrap=True)
    table.add_column(overflow="fold")
    parts = sections.example_parts(report)
    width = max(map(len, parts)) + 1
    for image in report.example.images:
        table.add_row(Text("Image", "bold"), Text(sections.about_image(image)))
    for part, spans in parts.items():
        for index, span in enumerate(spans):
            style = _STYLES.get(span.mark, "")
            start, gap, end = sections.abridged(span.text, _SPAN_ENDS)
            label = Text.assemble(
                (f"{'' if index else part:{width}}", "bold"), (f"{span.mark:8} {span.length:>5,}", style)
            )
            table.add_row(label, Text.assemble((start, style), (gap, "dim"), (end, style)))
        table.add_section()
    return table
