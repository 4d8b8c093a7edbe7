"""A run's page, and a ranking of runs in words and as a page. Every text that leaves here is printable."""

import re
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from prefpad.data.counts import counted
from prefpad.notices import printable
from prefpad.report.estimates import MOST_FALL, Estimate, short_name
from prefpad.report.page import SHARES, Axis, render
from prefpad.report.ranking import ALIKE, APART, BEST, COLLAPSED, RankedRun, RunRanking
from prefpad.report.sections import Section
from prefpad.report.summary import LIKELIHOOD, RunSummary, is_tied

_MOST_POINTS = 200
_ABOUT_DATA = re.compile(r"^\w+ data, |held out for validation|Skipped: |Cut: |[Tt]he mixture")
_CURVES = {
    "Loss": ("loss",),
    "Accuracy": ("rewards/accuracies", "accuracy", "mean_token_accuracy"),
    "Best reply first": ("rewards/best_first", "best_first"),
    "Margin": ("rewards/margins", "margin"),
    "Gradient norm": ("grad_norm",),
    "Learning rate": ("learning_rate",),
}


class Curves(NamedTuple):
    """`series` holds each line's steps and values."""

    title: str
    series: dict[str, list[list[float]]]
    steps: Axis
    values: Axis


def run_as_html(name: str, summary: RunSummary, history: Sequence[Mapping[str, Any]]) -> str:
    figures = {summary.status: f"step {summary.step:,} of {summary.steps:,}"}
    if held := summary.held_out:
        measure = LIKELIHOOD if held.measure == LIKELIHOOD else "accuracy"
        figures[f"held-out {measure}, of {len(held.margins):,}"] = held.text(held.estimate())
    figures |= {f"drift of a {side} reply": f"{drift:+.3g}" for side, drift in summary.drift.items()}
    logps = [
        [side, *(_shown(means.get(side), ".4g") for means in (summary.before, summary.after)), _drift(summary, side)]
        for side in summary.after
    ]
    about_drift = f"Some fall is usual. A run whose chosen replies lose over {MOST_FALL:.0%} counts as collapsed."
    settings = {key: printable(str(value)) for key, value in summary.settings.items()}
    notices = list(map(printable, summary.notices))
    curves = [_curves(title, history, _both_parts(history, keys)) for title, keys in _CURVES.items()]
    return render(
        "run.html.jinja",
        source=printable(name),
        summary=summary,
        figures=figures,
        curves=list(filter(None, curves)),
        drift=Section("Drift", ["held-out log-prob", "before", "after", "drift"], logps, range(1, 4), [about_drift]),
        drift_curves=_drift_curves(summary, history),
        about_data=list(filter(_ABOUT_DATA.search, notices)),
        notices=[notice for notice in notices if not _ABOUT_DATA.search(notice)],
        changed={key: settings[key] for key in summary.changed},
        unchanged={key: value for key, value in settings.items() if key not in summary.changed},
    )


def ranking_headline(ranking: RunRanking) -> str:
    if ranking.best is None or ranking.held_out is None or ranking.best.score is None:
        return "No run can be preferred: each has collapsed, is not finished, or has no held-out scores."
    measure = "log-prob a token" if ranking.held_out.measure == LIKELIHOOD else "accuracy"
    figure = f"held-out {measure} {ranking.held_out.text(ranking.best.score)}"
    others = [run.verdict for run in ranking.runs if run.verdict != BEST]
    if ranking.tried == 1:
        start = "No verdict, as the runs cannot be compared. " if others else ""
        return printable(f"{start}{ranking.best.name} has {figure}.")
    alike = [run.name for run in ranking.runs if run.verdict == ALIKE]
    if alike:
        rest = f"{counted(len(alike), 'other run')} cannot be told from it on these {ranking.rows:,} rows."
    else:
        rest = "Each run that can be compared with it is clearly worse, or has collapsed."
    healthy = " that has not collapsed" if COLLAPSED in others else ""
    return printable(f"The best run{healthy} is {ranking.best.folder}, with {figure}. {rest}")


def ranking_table(ranking: RunRanking) -> Section:
    """A sweep's folders are named for their settings, so there the names are left out."""
    is_likelihood = ranking.held_out is not None and ranking.held_out.measure == LIKELIHOOD
    columns: dict[str, list[str]] = {"run": [printable(run.name) for run in ranking.runs]}
    if ranking.differing and all(f"{key}=" in name for key in ranking.differing for name in columns["run"]):
        columns = {}
    for key in ranking.differing:
        columns[key] = [_setting(run.summary.settings[key]) for run in ranking.runs]
    named = len(columns)
    columns[LIKELIHOOD if is_likelihood else "accuracy"] = [_score(run) for run in ranking.runs]
    columns["less the best"] = [_lead(run.lead, is_likelihood) for run in ranking.runs]
    for side in ("chosen", "rejected"):
        columns[f"{side} drift"] = [_drift(run.summary, side) for run in ranking.runs]
    columns["verdict"] = [_verdict(ranking, run) for run in ranking.runs]
    columns = {name: cells for name, cells in columns.items() if any(cells) or name in ranking.differing}
    notes = [printable(f"{run.name}: {run.verdict}, as {run.reason}.") for run in ranking.runs if run.reason]
    notes.append("Brackets hold 95% confidence intervals. Drift is the change in a held-out reply's mean log-prob.")
    if any(run.lead for run in ranking.runs):
        notes.append(
            f"The differences are paired on the same rows, and their intervals allow for the {ranking.tried} runs that "
            "were tried. The best run's own figure is a little high, because it was picked by it."
        )
    rows = [list(row) for row in zip(*columns.values(), strict=True)]
    return Section("Runs", list(columns), rows, range(named, len(columns) - 1), notes)


def ranking_as_html(ranking: RunRanking) -> str:
    table = ranking_table(ranking)
    numbered = [[str(number), *row] for number, row in enumerate(table.rows, 1)]
    numbers = range(table.numbers.start + 1, table.numbers.stop + 1)
    labelled = {f"run {number}": run for number, run in enumerate(ranking.runs, 1)}
    ranked = {name: run for name, run in labelled.items() if run.score and run.verdict != APART}
    if ranking.held_out is None or ranking.held_out.measure == LIKELIHOOD:
        ranked = {}
    leads = [(name, run.lead) for name, run in ranked.items() if run.lead]
    points = [
        (run.summary.drift["chosen"], run.score.value, run.verdict == COLLAPSED)
        for run in ranked.values()
        if run.score and np.isfinite(run.summary.drift.get("chosen", np.nan))
    ]
    first = ranking.runs[0].summary
    return render(
        "runs.html.jinja",
        source=counted(len(ranking.runs), "run"),
        headline=ranking_headline(ranking),
        table=Section(table.title, ["", *table.head], numbered, numbers, table.notes),
        accuracies=([(name, run.score) for name, run in ranked.items()], SHARES, 0.5),
        leads=leads and (leads, Axis.over(np.array([lead for _, lead in leads]), finest=0.01), 0),
        cloud_points=points and (points, Axis.over(np.array(points)[:, 0]), SHARES),
        shared={key: printable(str(first.settings[key])) for key in first.changed if key not in ranking.varying},
    )


def _verdict(ranking: RunRanking, run: RankedRun) -> str:
    return "" if run.verdict == BEST and ranking.tried == 1 else run.verdict


def _score(run: RankedRun) -> str:
    return run.summary.held_out.text(run.score) if run.summary.held_out and run.score else ""


def _lead(lead: Estimate | None, is_likelihood: bool) -> str:
    if lead is None:
        return ""
    return (
        lead.text("+.3f") if is_likelihood else Estimate(*(100 * (value or 0) for value in lead)).text("+.1f", "+.0f")
    )


def _drift(summary: RunSummary, side: str) -> str:
    return _shown(summary.drift.get(side), "+.3g")


def _shown(value: float | None, form: str) -> str:
    return "" if value is None else format(value, form)


def _setting(value: object) -> str:
    """A path is told by its end."""
    text = " ".join(map(str, value)) if isinstance(value, list) else str(value)
    return short_name(text[::-1])[::-1] if "/" in text and text.isprintable() else short_name(text)


def _both_parts(history: Sequence[Mapping[str, Any]], keys: Sequence[str]) -> dict[str, str]:
    """The training and the held-out form of the first key that the log has."""
    key = next((key for key in keys if any(key in entry or f"eval_{key}" in entry for entry in history)), keys[0])
    return {"training": key, "held out": f"eval_{key}"}


def _drift_curves(summary: RunSummary, history: Sequence[Mapping[str, Any]]) -> Curves | None:
    """A reward that has a reference leaves out how likely each batch was to begin with."""
    beta = summary.settings.get("beta") if summary.has_reference else None
    name = "rewards" if beta else "logps"
    keys = {side: f"{name}/{side}" for side in ("chosen", "rejected")}
    keys |= {f"{side}, held out": f"eval_{key}" for side, key in keys.items()}
    return _curves("Log-prob less the reference's" if beta else "Log-prob", history, keys, 1 / (beta or 1))


def _curves(title: str, history: Sequence[Mapping[str, Any]], keys: dict[str, str], scale: float = 1) -> Curves | None:
    """A long log is shown as the means of neighbouring entries."""
    series = {}
    for name, key in keys.items():
        entries = [entry for entry in history if key in entry and not is_tied(entry, key)]
        points = np.array([(entry["step"], entry[key]) for entry in entries], dtype=float).reshape(-1, 2) * (1, scale)
        if len(points := points[np.isfinite(points[:, 1])]):
            series[name] = [part.mean(0).tolist() for part in np.array_split(points, min(len(points), _MOST_POINTS))]
    if not series:
        return None
    steps, values = np.concatenate(list(series.values())).T
    shares = title in ("Accuracy", "Best reply first")
    return Curves(title, series, Axis.over(steps * (1 - 1e-9), finest=1), SHARES if shares else Axis.over(values))
