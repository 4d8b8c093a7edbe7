"""`prefpad compare RUN RUN...`, on made-up summaries."""

import json

import numpy as np
import pytest

from prefpad.report.ranking import WORSE, RankedRun, RunRanking
from prefpad.report.summary import LIKELIHOOD, HeldOut, RunSummary


def summary(margins, chosen=-105.0, first_row=0, measure="ratios", status="finished", **settings):
    rows = [str(row) for row in range(first_row, first_row + len(margins))]
    held_out = HeldOut(measure, rows, rows, list(range(len(margins))), list(map(float, margins)))
    logps = {"before": {"chosen": -100.0}, "after": {"chosen": chosen}}
    return RunSummary(status, {"beta": 0.1, "seed": 1} | settings, [], held_out=held_out, **logps)


def right(count):
    return [1] * count + [-1] * (100 - count)


@pytest.fixture
def compare(prefpad, tmp_path):
    def run(*flags, **summaries):
        for name, found in summaries.items():
            found.write(tmp_path / name)
        status, output, errors = prefpad("compare", *summaries, *flags)
        assert status == 0, errors
        return json.loads(output) if "--json" in flags else output

    return run


def verdicts(found):
    return [(run["folder"], run["verdict"]) for run in found["runs"]]


def test_runs_are_ranked_by_accuracy_and_a_collapsed_one_never_wins(compare, tmp_path):
    runs = {
        "weak": summary(right(55), beta=0.5),
        "collapsed": summary(right(95), chosen=-202, beta="<script>\x1b[2J"),
        "near": summary(right(77), beta=0.2),
        "good": summary(right(80)),
        "cut": summary([], status="stopped"),
    }
    found = compare("--json", **runs)
    assert verdicts(found) == [
        ("good", "best"),
        ("near", "cannot be told from it"),
        ("weak", "worse"),
        ("collapsed", "collapsed"),
        ("cut", "not finished"),
    ]
    weak = found["runs"][2]
    assert (weak["settings"], weak["lead"]["value"], weak["drift"]) == ({"beta": 0.5}, -0.25, {"chosen": -5})
    text = compare("--html", "runs.html", **runs)
    page = (tmp_path / "runs.html").read_text()
    for shown in (" ".join(text.split()), page):
        assert "has not collapsed is good" in shown and "fell from -100 to -202" in shown and "\x1b" not in shown
    assert "<script" not in page and page.count("<svg") == 3


def test_blank_answers_and_scores_that_are_not_finite_are_a_collapse_too(compare):
    blank = summary(right(90))
    blank.samples = [{"Prompt": "Why?", "Before": "Because.", "After": ""}]
    found = compare("--json", blank=blank, broken=summary([np.nan] * 100, chosen=np.nan))
    assert (found["best"], {verdict for _, verdict in verdicts(found)}) == (None, {"collapsed"})


@pytest.mark.parametrize("other", [summary(right(99), first_row=50), summary(right(99), measure="log-probs")])
def test_other_rows_or_another_measure_get_no_verdict(compare, other):
    assert compare(a=summary(right(60)), b=other).startswith("No verdict")
    found = compare("--json", a=summary(right(60)), b=summary(right(61)), c=other)
    assert (found["best"], verdicts(found)[-1]) == ("b", ("c", "not comparable"))


def test_supervised_runs_are_ranked_by_their_likelihood(compare):
    logps = np.random.default_rng(0).normal(-2, 0.5, (2, 50))
    runs = {"a": logps[0], "b": logps[0] + 0.1 + logps[1] / 100}
    found = compare("--json", **{name: summary(values, measure=LIKELIHOOD) for name, values in runs.items()})
    assert verdicts(found) == [("b", "best"), ("a", "worse")]


def test_of_many_equal_runs_seldom_is_any_called_worse(tmp_path):
    draw, wrong = np.random.default_rng(0), 0
    for _ in range(100):
        runs = [RankedRun(str(n), tmp_path, summary(draw.choice([1, 1, -1], 100))) for n in range(12)]
        wrong += any(run.verdict == WORSE for run in RunRanking(runs).runs)
    assert wrong <= 8


def test_a_folder_with_no_run_is_refused(prefpad, tmp_path):
    summary(right(5)).write(tmp_path / "a")
    (tmp_path / "b").mkdir()
    for words, message in ((["b"], "b is not the folder of a recipe's run"), (["gone"], "gone is not the folder")):
        status, _, errors = prefpad("compare", "a", *words)
        assert (status, message in errors) == (1, True)
