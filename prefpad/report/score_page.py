"""A scoreboard as one HTML page, with the numbers that its plots need."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

from prefpad.encode.chat.forms import spelled
from prefpad.notices import printable
from prefpad.report import score_sections
from prefpad.report.example import shown_images
from prefpad.report.page import SHARES, Axis, evenly_spaced, render
from prefpad.report.records import ShownImage
from prefpad.report.scoreboard import Scoreboard
from prefpad.report.scores import ScoredExample
from prefpad.report.subsets import MOST_SUBSETS


class Suspect(NamedTuple):
    place: str
    margin: float
    prompt: str
    replies: dict[str, str]
    images: list[ShownImage]


def scores_as_html(
    board: Scoreboard, source: str, model: str, by: str | None, decode: Callable[[Sequence[int]], str]
) -> str:
    """`decode` spells out data that was given as token ids."""
    values = board.margins if board.has_margins else board.scores
    shown = evenly_spaced(len(values))
    return render(
        "scores.html.jinja",
        words=score_sections,
        board=board,
        source=printable(source),
        model=printable(model),
        by=by,
        subsets=board.by_subset(MOST_SUBSETS)[0] if by else [],
        shares=SHARES,
        histogram=Axis.over(values).histogram(values),
        scatter=(Axis.over(board.lengths, finest=1), Axis.over(board.scores)),
        points=list(
            zip(*(column[shown].tolist() for column in (board.lengths, board.scores, values < 0)), strict=True)
        ),
        suspects=[_suspect(scored, decode) for scored in board.suspects()],
    )


def _suspect(scored: ScoredExample, decode: Callable[[Sequence[int]], str]) -> Suspect:
    record, example, tokens = scored.record, scored.item.example, scored.item.whole
    names = ["Desirable" if record["label"] else "Undesirable"] if "label" in record else ["Chosen", "Rejected"]
    if example is None:
        texts = [decode(part.tolist()) for part in (tokens.prompt, *tokens.replies)]
    else:
        texts = [spelled(part) for part in (example.prompt, *example.replies)]
    subset = f" ({record['subset']})" if record.get("subset") else ""
    replies = dict(zip(names, texts[1:], strict=True))
    return Suspect(printable(f"{tokens.origin}{subset}"), record["margin"], texts[0], replies, shown_images(tokens))
