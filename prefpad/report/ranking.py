"""Runs, ranked by their accuracy on the held-out rows that they share. Losses at different betas say nothing."""

import math
import os
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from prefpad.errors import PrefPadError
from prefpad.report import estimates
from prefpad.report.estimates import Estimate
from prefpad.report.summary import LIKELIHOOD, SUMMARY, HeldOut, RunSummary, as_json

_LEAST_SHARED = 0.9  # of two runs' held-out rows
_BOOKKEEPING = {"output_dir", "run_name", "logging_dir", "resume_from_checkpoint", "cache_reference", "local_rank"}
# Runs that differ in one of these give the same row other token ids.
_ENCODING = {"model_name_or_path", "max_length", "max_prompt_length", "prompt_truncation", "overlong"}
_ENCODING |= {"chat_template", "system_prompt", "as_chat", "framing"}

BEST = "best"
ALIKE = "cannot be told from it"
WORSE = "worse"
COLLAPSED = "collapsed"
APART = "not comparable"


@dataclass
class RankedRun:
    """`lead` is over the best run, on the same rows. `reason` says why a run is not among the ranked."""

    name: str
    folder: Path
    summary: RunSummary
    verdict: str = APART
    reason: str | None = None
    score: Estimate | None = None
    lead: Estimate | None = None


class RunRanking:
    """`runs` has the best first. `differing` names the settings in which they differ."""

    def __init__(self, runs: list[RankedRun]) -> None:
        settings = [run.summary.settings for run in runs]
        shared = [key for key in settings[0] if key not in _BOOKKEEPING and all(key in each for each in settings)]
        self.differing = [key for key in shared if any(each[key] != settings[0][key] for each in settings)]
        self.varying = {*self.differing, *(settings[0].keys() - shared)}
        self.best: RankedRun | None = None
        self.held_out: HeldOut | None = None  # that of one of the ranked runs
        self.rows = self.tried = 0
        scored = {}
        for run in runs:
            if run.summary.status != "finished":
                run.verdict = "not finished"
                run.reason = f"it reached step {run.summary.step} of {run.summary.steps}"
            elif run.summary.held_out is None:
                run.reason = "it has no held-out scores"
            else:
                scored[run.name] = run.summary.held_out
        if scored:
            self._rank({run.name: run for run in runs}, scored)
        order = [BEST, ALIKE, WORSE, COLLAPSED, APART, "not finished"]
        self.runs = sorted(runs, key=lambda run: (order.index(run.verdict), -_value(run.score)))

    @classmethod
    def read(cls, folders: Sequence[Path]) -> "RunRanking":
        """A sweep's folder stands for its runs."""
        found: dict[Path, Path] = {}
        for folder in folders:
            inside = sorted(path.parent for path in folder.glob(f"[!_]*/{SUMMARY}"))
            if not (own := [folder] if (folder / SUMMARY).exists() else inside):
                raise PrefPadError(
                    f"{folder} is not the folder of a recipe's run or of a sweep: it has no {SUMMARY}. For any other "
                    "model, compare two files from `prefpad score`."
                )
            found |= {path.resolve(): path for path in own}
        root = os.path.commonpath([path.parent for path in found])
        return cls([RankedRun(os.path.relpath(at, root), path, RunSummary.read(path)) for at, path in found.items()])

    def as_json(self) -> str:
        runs = [
            {
                "folder": str(run.folder),
                "verdict": run.verdict,
                "reason": run.reason,
                "settings": {key: run.summary.settings[key] for key in self.differing},
                "score": run.score and run.score._asdict(),
                "lead": run.lead and run.lead._asdict(),
                "drift": run.summary.drift,
            }
            for run in self.runs
        ]
        best = self.best and str(self.best.folder)
        return as_json(
            {"best": best, "measure": self.held_out and self.held_out.measure, "rows": self.rows, "runs": runs}
        )

    def _rank(self, runs: dict[str, RankedRun], scored: dict[str, HeldOut]) -> None:
        by_place = bool(set(self.differing) & _ENCODING)
        rows = {name: _numbered(held.places if by_place else held.contents) for name, held in scored.items()}

        def obstacle(name: str, other: str) -> str | None:
            if scored[name].measure != scored[other].measure:
                return f"it is scored by {scored[name].measure}, and {other} by {scored[other].measure}"
            common = len(rows[name].keys() & rows[other].keys())
            if common < _LEAST_SHARED * max(len(rows[name]), len(rows[other])):
                return f"it held out other rows than {other}"
            return None

        anchor = max(scored, key=lambda name: sum(not obstacle(other, name) for other in scored))
        peers = [name for name in scored if not obstacle(name, anchor)]
        common = [key for key in rows[anchor] if all(key in rows[name] for name in peers)]
        at = {name: [rows[name][key] for key in common] for name in peers}
        for name, held in scored.items():
            run = runs[name]
            run.score = held.estimate(at.get(name, slice(None)))
            run.reason = run.summary.collapse or obstacle(name, anchor)
            if run.summary.collapse:
                run.verdict = COLLAPSED
        self.held_out = scored[anchor]
        self.rows = len(common)
        self.tried = len(peers)
        healthy = [runs[name] for name in peers if runs[name].verdict != COLLAPSED]
        if not healthy:
            return
        # Of runs with one accuracy, the one that has lost the least of its chosen replies.
        self.best = max(healthy, key=lambda run: (_value(run.score), run.summary.drift.get("chosen", 0)))
        self.best.verdict = BEST
        best = scored[self.best.name].credits[at[self.best.name]]
        prompts = np.array(self.held_out.prompts)[at[anchor]]
        paired = estimates.mean if self.held_out.measure == LIKELIHOOD else estimates.difference
        for run in healthy:
            if run is not self.best:
                # Any of the runs could have come out best, so each pair of them counts as a comparison.
                run.lead = paired(scored[run.name].credits[at[run.name]] - best, prompts, math.comb(len(peers), 2))
                run.verdict = WORSE if run.lead.high is not None and run.lead.high < 0 else ALIKE


def _numbered(keys: list[str]) -> dict[tuple[str, int], int]:
    """Each row's index, by its key and how many rows with that key came before it."""
    seen = Counter[str]()
    found = {}
    for index, key in enumerate(keys):
        found[key, seen[key]] = index
        seen[key] += 1
    return found


def _value(score: Estimate | None) -> float:
    return -math.inf if score is None or math.isnan(score.value) else score.value
