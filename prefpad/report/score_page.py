"""A scoreboard in words and tables, and as one HTML page. Every text that leaves here is printable."""

from collections.abc import Callable, Sequence

import numpy as np

from prefpad.data.counts import counted
from prefpad.encode.chat.forms import spelled
from prefpad.encode.settings import EncodeSettings
from prefpad.notices import printable
from prefpad.report.estimates import Estimate, accuracy, correlation, short_name, ties_score
from prefpad.report.example import shown_images
from prefpad.report.page import SHARES, Axis, evenly_spaced, render
from prefpad.report.scoreboard import TIES, Result, Scoreboard
from prefpad.report.scores import ScoredExample
from prefpad.report.sections import Section


def headline(board: Scoreboard) -> str:
    found = board.overall()
    if found.loss is not None:
        tokens = counted(int(board.rows["length"].sum()), "scored token")
        loss = f"loss {found.loss:.4f} and perplexity {np.exp(found.loss):.4g}"
        return f"{counted(found.count, board.noun)}: {loss}, over {tokens}."
    figures = []
    if found.ties == found.count:
        figures.append("every one is a tie, as for a model that has not been trained")
    elif found.accuracy and found.margin:
        figures += [f"accuracy {_share(found.accuracy)}", f"mean margin {found.margin.value:.4g}"]
        figures += [f"{counted(found.ties, 'tie')} counted as half"] if found.ties else []
    for label in (True, False) if board.unpaired else ():
        if len(scores := board.rows["score"][board.rows["label"] == label]):
            figures.append(f"mean {scores.mean():.4g} for {len(scores)} {'' if label else 'un'}desirable")
    if found.auc is not None:
        figures.append(f"AUC {found.auc:.3f}")
    basis = "rewards" if board.rewarded else "summed log-probs, which favour short replies"
    line = f"{found.count} {board.noun}s: {', '.join(figures)}, by {basis}."
    if board.best_first and found.ties < found.count:
        first = accuracy(np.asarray(board.best_first), np.arange(len(board.best_first)))
        line += f"\nA best reply comes first in {_share(first)} of {counted(len(board.best_first), 'group')}."
    elif found.best_of_k and found.ties < found.count:
        prompts = counted(found.contests, "prompt")
        line += f"\nBest-of-K accuracy is {_share(found.best_of_k)}, on {prompts} with several rejected replies."
    if (ties := ties_score(board.ties_rows)) is not None:
        line += f"\nBy RewardBench 2's rule, its {TIES} subset scores {ties:.1%}."
    return line


def against_rewardbench(settings: EncodeSettings, decisions: set[bool]) -> str:
    """`decisions` holds what the data decided for `as_chat`."""
    templated = settings.as_chat or decisions == {True}
    flags = " ".join(["--as-chat"] * (not templated) + ["--max-length 2048"] * (settings.max_length != 2048))
    return (
        "This is not the score of RewardBench's leaderboard, which counts a tie as wrong and weighs the subsets by "
        f"section.{f' It also encodes pairs as {flags} would.' if flags else ''}"
    )


def subsets(board: Scoreboard, column: str) -> Section:
    found, left_out = board.by_subset()
    notes = ["Brackets hold 95% confidence intervals."] * board.has_margins
    measures = {"accuracy": [r.accuracy for r in found], "best-of-K accuracy": [r.best_of_k for r in found]}
    if (ties := ties_score(board.ties_rows)) is not None:
        contests = measures.pop("best-of-K accuracy")
        own = [Estimate(ties) if r.name == TIES else share for r, share in zip(found, contests, strict=True)]
        measures["RewardBench 2's score" if any(r.name == TIES for r in found) else "best-of-K accuracy"] = own
    for name, shares in measures.items():
        if len(found) > 1 and all(shares) and not left_out and any(r.ties < r.count for r in found):
            average = sum(share.value for share in shares if share) / len(shares)
            notes.append(f"With each subset weighing the same, {name} is {average:.1%}.")
    if left_out:
        notes.append(f"These are the {len(found)} largest subsets. {left_out:,} others count only toward the last row.")
    return _table(f"By {printable(column)}", [*found, board.overall()], board.noun, notes)


def length_bias(board: Scoreboard) -> Section:
    if board.supervised:
        return Section("Lengths")
    found = correlation(board.rows["length"], board.rows["score"])
    between = "score and the reply's length" if board.unpaired else "margin and the chosen reply's extra length"
    notes = [] if found is None else [f"The correlation between the {between} is {found:+.2f}."]
    if board.unpaired:
        return Section("Length bias", notes=notes)
    notes.append("If one group's accuracy lies far above the other's, the model may be going by length.")
    return _table("Length bias", board.by_length(), board.noun, notes)


def _table(title: str, results: Sequence[Result], noun: str, notes: list[str]) -> Section:
    """Columns that no row fills are left out."""
    cells: dict[str, Callable[[Result], str]] = {
        "": lambda found: short_name(found.name),
        f"{noun}s": lambda found: f"{found.count:,}",
        "accuracy": lambda found: "all tied" if found.ties == found.count else _share(found.accuracy),
        "ties": lambda found: f"{found.ties:,}" if found.ties else "",
        "mean margin": lambda found: found.margin.text(".3g") if found.margin else "",
        "best of K": lambda found: "" if found.ties == found.count else _share(found.best_of_k),
        "AUC": lambda found: "" if found.auc is None else f"{found.auc:.3f}",
        "loss": lambda found: "" if found.loss is None else f"{found.loss:.4f}",
    }
    columns = {name: filled for name, cell in cells.items() if any(filled := [cell(found) for found in results])}
    rows = [list(row) for row in zip(*columns.values(), strict=True)]
    return Section(title, list(columns), rows, range(1, len(columns)), notes)


def _share(found: Estimate | None) -> str:
    return found.text(".1%", ".0%") if found else ""


def scores_as_html(
    board: Scoreboard, source: str, model: str, by: str | None, decode: Callable[[Sequence[int]], str]
) -> str:
    """`decode` spells out data that was given as token ids."""
    rows = board.rows
    values = rows["margin" if board.has_margins else "score"]
    return render(
        "scores.html.jinja",
        board=board,
        source=printable(source),
        model=printable(model),
        headline=headline(board),
        subsets=by and subsets(board, by),
        length_bias=length_bias(board),
        accuracies=lambda results: [(short_name(found.name), found.accuracy) for found in results],
        shares=SHARES,
        histogram=Axis.over(values).histogram(values),
        scatter=(Axis.over(rows["length"], finest=1), Axis.over(rows["score"])),
        points=[(rows["length"][at], rows["score"][at], values[at] < 0) for at in evenly_spaced(len(rows))],
        suspects=[_suspect(scored, decode) for scored in board.suspects()],
    )


def _suspect(scored: ScoredExample, decode: Callable[[Sequence[int]], str]) -> dict[str, object]:
    """The arguments of the page's `side_by_side`."""
    record = scored.record
    tokens = scored.item.whole
    names = ["Desirable" if record["label"] else "Undesirable"] if "label" in record else ["Chosen", "Rejected"]
    if (example := scored.item.example) is None:
        prompt, *texts = (decode(part.tolist()) for part in (tokens.prompt, *tokens.replies))
    else:
        prompt, *texts = map(spelled, (example.prompt, *example.replies))
    subset = f" ({record['subset']})" if record.get("subset") else ""
    heading = printable(f"{tokens.origin}{subset}: margin {record['margin']:.3g}")
    replies = dict(zip(names, texts, strict=True))
    return {"heading": heading, "prompt": prompt, "replies": replies, "images": shown_images(tokens)}
