"""A comparison in words and tables, and as one HTML page with the rows that changed the most."""

from collections import defaultdict
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from prefpad.data import Source
from prefpad.data.counts import RowCounts, counted
from prefpad.data.records import Text, TextExample
from prefpad.data.repeats import Identity
from prefpad.encode.chat.forms import spelled
from prefpad.notices import printable, warn
from prefpad.report.comparison import SIMILAR, Contrast, ScoreComparison, scores_of
from prefpad.report.estimates import Estimate, short_name
from prefpad.report.example import shown_images
from prefpad.report.page import SHARES, Axis, evenly_spaced, render
from prefpad.report.sections import Section

_MOST_CHANGED = 10


def headline(comparison: ScoreComparison) -> str:
    found = comparison.overall()
    verdict = found.verdict[0].upper() + found.verdict[1:]
    rows = counted(found.count, comparison.noun)
    if not comparison.samples:
        change = f"from {found.a:.1%} in A to {found.b:.1%} in B, by {_figure(comparison, found)} points"
        return " ".join([f"{verdict}.", *comparison.objections, f"On {rows}, accuracy goes {change}."])
    change = comparison.reward_change().text("+.3g")
    wins = f"B's replies win {_figure(comparison, found)} of the time"
    figures = f"On {rows}, {wins}, and the mean reward changes by {change}."
    return " ".join([f"{verdict}.", *comparison.objections, figures])


def contrasts(comparison: ScoreComparison) -> list[Contrast]:
    similar = comparison.at_similar_length
    return [*comparison.by_subset[0], *([similar] if similar else []), comparison.overall()]


def table(comparison: ScoreComparison) -> Section:
    samples = comparison.samples
    subsets, others = comparison.by_subset
    form, measure = ("{:.3g}".format, "reward") if samples else ("{:.1%}".format, "accuracy")
    head = ["", f"{comparison.noun}s", f"A's {measure}", f"B's {measure}", "B wins" if samples else "B - A", "verdict"]
    rows = [
        [short_name(row.name), f"{row.count:,}", form(row.a), form(row.b), _figure(comparison, row), row.verdict]
        for row in contrasts(comparison)
    ]
    notes = ["Brackets hold 95% confidence intervals, and a tie counts as half."]
    if len(subsets) > 1:
        notes.append("Where the two are equally good, about 1 subset in 20 still shows a difference by chance.")
    if others:
        notes.append(f"These are the {len(subsets)} largest subsets. {others:,} others count only toward the last row.")
    notes += [_drift(name, means) for name, means in comparison.logps.items()]
    if samples:
        a, b = (np.mean([size for row in comparison.rows for size in row[side].lengths]) for side in (0, 1))
        notes.append(f"A's replies have {a:,.0f} characters on average, and B's have {b:,.0f}.")
        if len(rows) > len(subsets) + 1:
            rows[-2][2:4] = "", ""
            notes.append(f"Two replies are of similar length if the shorter has {SIMILAR:.0%} of the other's or more.")
        else:
            notes.append("No two replies to a prompt are of similar length, so length may explain the result.")
    return Section("Win rate" if samples else "Accuracy", head, rows, range(1, 5), notes)


def comparison_as_html(comparison: ScoreComparison, data: Source | None) -> str:
    """Files of scored pairs hold no text, so that is read from their `data`."""
    samples = comparison.samples
    scores = comparison.scores
    gains, losses = (comparison.most_changed(_MOST_CHANGED, sign) for sign in (1, -1))
    shown = dict(_changes(comparison, gains + losses, data))
    if missing := sum(not change["replies"] for change in shown.values()):
        warn(f"The page lacks the text of {counted(missing, 'pair')}. Name the data that was scored with --data.")
    rows = [(short_name(found.name), found.win_rate if samples else found.lead) for found in contrasts(comparison)]
    span = Axis.over(np.array([[value or 0 for value in found] for _, found in rows]), finest=0.01)
    both = Axis.over(scores)
    points = np.vstack([scores, comparison.leads < 0])[:, evenly_spaced(scores.shape[1])].T.tolist()
    a, b = (printable(file.source.name) for file in (comparison.a, comparison.b))
    return render(
        "comparison.html.jinja",
        source="B against A",
        files={"A": a, "B": b},
        comparison=comparison,
        headline=headline(comparison),
        remarks=[printable(remark) for remark in comparison.remarks()],
        table=table(comparison),
        intervals=(rows, SHARES, 0.5) if samples else (rows, span, 0),
        histogram=Axis.over(changes := comparison.changes()).histogram(changes),
        cloud_points=(points, both, both) if samples else (points, *map(Axis.over, scores)),
        changed={"gained": [shown[at] for at in gains], "lost": [shown[at] for at in losses]},
    )


def _drift(name: str, means: dict[str, float]) -> str:
    sides = []
    for side in ("chosen", "rejected"):
        if (logp := means.get(f"{side}_logp")) is not None:
            start = means.get(f"{side}_ref_logp")
            drift = "" if start is None else f" ({logp - start:+.3g} from the reference)"
            sides.append(f"{logp:.4g} for a {side} reply{drift}")
    return f"{name}'s mean log-prob is {', and '.join(sides)}."


def _figure(comparison: ScoreComparison, found: Contrast) -> str:
    if comparison.samples:
        return found.win_rate.text(".1%")
    return Estimate(*(100 * (value or 0) for value in found.lead)).text("+.1f")


def _changes(comparison: ScoreComparison, rows: list[int], data: Source | None) -> Iterator[tuple[int, dict[str, Any]]]:
    """Each row with the arguments of the page's `side_by_side`. Without the data, it has no replies."""
    wanted = {comparison.keys[at][0] for at in rows}
    pairs = ((Identity.of_text(pair).whole(), pair) for pair in (data.examples(RowCounts()) if data and rows else ()))
    readers = [comparison.a.prompts(), comparison.b.prompts()] if comparison.samples else [pairs]
    texts = [defaultdict[int, list[TextExample]](list) for _ in readers]
    for known, reader in zip(texts, readers, strict=True):
        for content, example in reader:
            if content in wanted:
                known[content].append(example)
    measure = "mean reward" if comparison.samples else "margin"
    for at in rows:
        found = [known[comparison.keys[at][0]] for known in texts if comparison.keys[at][0] in known]
        a, b = comparison.scores[:, at]
        entry = comparison.rows[at][1]
        place = f"{found[-1][0].origin if found else entry.origin}{f' ({entry.subset})' if entry.subset else ''}"
        heading = printable(f"{place}: {measure} {a:.3g} in A and {b:.3g} in B")
        if not found:
            yield at, {"heading": heading, "prompt": "", "replies": {}, "images": []}
            continue
        example = found[0][0]
        names = ("Chosen", "Rejected") if example.label is None else ("Desirable" if example.label else "Undesirable",)
        if comparison.samples:
            replies = _telling_replies(*found, gained=b > a)
        else:
            replies = dict(zip(names, map(spelled, example.replies), strict=True))
        prompt = spelled(example.prompt)
        yield at, {"heading": heading, "prompt": prompt, "replies": replies, "images": shown_images(example)}


def _telling_replies(a: list[TextExample], b: list[TextExample], *, gained: bool) -> dict[str, str]:
    """Each side's reply whose score lies nearest to its mean, among those that differ as the means do."""
    sides = [[reply for row in rows for reply in zip(scores_of(row), row.replies, strict=True)] for rows in (a, b)]
    worse, better = sides if gained else sides[::-1]
    best = max(score for score, _ in better)
    low = _typical(worse, lambda score: score < best)
    high = _typical(better, lambda score: score > low[0])
    shown = zip("AB", (low, high) if gained else (high, low), strict=True)
    return {f"{name}: {score:.3g}": spelled(reply) for name, (score, reply) in shown}


def _typical(replies: list[tuple[float, Text]], allowed: Callable[[float], bool]) -> tuple[float, Text]:
    mean = sum(score for score, _ in replies) / len(replies)
    return min(replies, key=lambda reply: (not allowed(reply[0]), abs(reply[0] - mean)))
