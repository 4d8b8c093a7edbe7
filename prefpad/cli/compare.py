"""`prefpad compare`: whether one run's scores are better than another's."""

import sys
from pathlib import Path
from typing import Annotated

import typer

from prefpad.cli.flags import Flags, given, refuse_given, with_groups
from prefpad.cli.options import (
    SourceOptions,
)
from prefpad.cli.train import compare_runs
from prefpad.errors import PrefPadError
from prefpad.notices import say, warn

_DATA = ("data", "split", "config", "columns", "encoding")


@with_groups
def compare(
    context: typer.Context,
    names: Annotated[
        list[str],
        typer.Argument(
            metavar="A B...",
            help="Two files from `prefpad score` or `prefpad rank --scores`. Or the folders of runs, or of a sweep.",
        ),
    ],
    reading: Annotated[SourceOptions, Flags(without=("strict",))],
    by: Annotated[str, typer.Option(metavar="COLUMN", help="Also compare each value of this column.")] = "subset",
    html: Annotated[
        Path | None,
        typer.Option(metavar="FILE", dir_okay=False, help="Also write a page with plots and the largest changes."),
    ] = None,
    as_json: Annotated[bool, typer.Option("--json", help="Print the figures as JSON.")] = False,
    data: Annotated[
        str | None,
        typer.Option(metavar="SOURCE", help="The pairs, for the page's text. By default, the file that was scored."),
    ] = None,
) -> None:
    """Say whether B is better than A: in accuracy on the same pairs, or in win rate on the same prompts.

    Given the folders of runs, rank them by their held-out accuracy.
    """
    from prefpad.guard import check_file, new_file
    from prefpad.report import comparison_page as words
    from prefpad.report.comparison import ScoreComparison, ScoreFile
    from prefpad.report.terminal import print_sections

    if Path(names[0]).is_dir():
        refuse_given(context, context.params.keys() - {"names", "html", "as_json"}, "for the folders of runs.")
        compare_runs(list(map(Path, names)), html, as_json=as_json)
        return
    if len(names) != 2:
        raise PrefPadError(f"{names[0]} is not the folder of a run. Give such folders, or exactly two files of scores.")
    a, b = names
    if html is None:
        refuse_given(context, _DATA, "without --html.")
    comparison = ScoreComparison(*(ScoreFile.read(SourceOptions().open(name), by) for name in (a, b)))
    if given(context, ["by"]) and not comparison.by_subset[0]:
        remedy = "Name one of their columns" if comparison.samples else "Give --by to `prefpad score`, and none here"
        raise PrefPadError(f'No row of {a} and {b} has a "{by}". {remedy}.')
    if comparison.samples:
        refuse_given(context, _DATA, "for samples, which hold their own text.")
    scored = [name for file in (comparison.a, comparison.b) if len(file.data) == 1 for name in file.data]
    data = data or next((name for name in scored if Path(name).is_file()), None)
    check_file(html, reads=[a, b, data])
    for remark in comparison.remarks():
        warn(remark)
    if as_json:
        print(comparison.as_json())
    else:
        print(words.headline(comparison))
        print_sections([words.table(comparison)], sys.stdout)
    if html is not None:
        pairs = reading.open_unprepared(data) if data else None
        with new_file(html) as temporary:
            temporary.write_text(words.comparison_as_html(comparison, pairs), encoding="utf-8")
        say(f"Wrote {html}.")
