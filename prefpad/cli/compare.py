"""`prefpad compare`: whether one run's scores are better than another's."""

import json
import sys
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import TYPE_CHECKING, Annotated

import typer

from prefpad.cli.flags import Flags, given, refuse_given, with_groups
from prefpad.cli.grading import GraderOptions, RewardEncoding
from prefpad.cli.options import EncodeOptions, SourceOptions
from prefpad.cli.train import compare_runs
from prefpad.errors import PrefPadError
from prefpad.notices import say, warn

if TYPE_CHECKING:
    from prefpad.data import Source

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
    grading: GraderOptions,
    encoding: RewardEncoding,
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

    With a grader, A and B are files from `prefpad sample`. A judge chooses between their replies, in both orders.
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
    grading.check(context)
    if html is None and not grading.names_any:
        refuse_given(context, _DATA, "without --html.")
    check_file(html, reads=[a, b, grading.rubric])
    sources = [(reading if grading.names_any else SourceOptions()).open(name) for name in (a, b)]
    figures: dict[str, object] = {}
    if grading.names_any:
        sources, figures = _graded(context, grading, encoding, sources)
    comparison = ScoreComparison(*(ScoreFile.read(source, by, keep_cut=grading.keep_cut) for source in sources))
    if given(context, ["by"]) and not comparison.by_subset[0]:
        remedy = "Name one of their columns" if comparison.samples else "Give --by to `prefpad score`, and none here"
        raise PrefPadError(f'No row of {a} and {b} has a "{by}". {remedy}.')
    if comparison.samples:
        refuse_given(context, ["data"] if grading.names_any else _DATA, "for samples, which hold their own text.")
    scored = [name for file in (comparison.a, comparison.b) if len(file.data) == 1 for name in file.data]
    data = data or next((name for name in scored if Path(name).is_file()), None)
    check_file(html, reads=[a, b, data])
    for remark in comparison.remarks():
        warn(remark)
    if as_json:
        print(json.dumps(json.loads(comparison.as_json()) | figures, indent=2))
    else:
        print(words.headline(comparison))
        print_sections([words.table(comparison)], sys.stdout)
    if html is not None:
        pairs = reading.open_unprepared(data) if data else None
        with new_file(html) as temporary:
            temporary.write_text(words.comparison_as_html(comparison, pairs), encoding="utf-8")
        say(f"Wrote {html}.")


def _graded(
    context: typer.Context, grading: GraderOptions, encoding: EncodeOptions, sources: "list[Source]"
) -> "tuple[list[Source], dict[str, object]]":
    """The samples with their scores, in files that last as long as the command, and the judge's further figures."""
    from prefpad.data import Source
    from prefpad.loop.duels import Duels, write_scores
    from prefpad.loop.judge import Judge

    folder = Path(context.with_resource(TemporaryDirectory()))
    paths = [folder / "a.jsonl", folder / "b.jsonl"]
    figures: dict[str, object] = {}
    with grading.open(context, encoding, sources[0], [source.name for source in sources]) as grader:
        if isinstance(grader, Judge):
            duels = Duels(grader, grading.batch_size, keep_cut=grading.keep_cut)
            duels.write(sources, paths)
            say(duels.describe())
            figures["judge"] = duels.figures()
        else:
            for source, path in zip(sources, paths, strict=True):
                write_scores(source, path, grader, grading.batch_size)
        if summary := grader.summary():
            say(summary)
    return [Source(source.name, piped=path) for source, path in zip(sources, paths, strict=True)], figures
