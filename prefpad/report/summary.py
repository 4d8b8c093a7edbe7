"""What a recipe leaves of its run beside the model: the log, and a summary that the run's page and `compare` read."""

import json
import math
from collections.abc import Mapping
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

import numpy as np

from prefpad.atomic import atomic_path
from prefpad.errors import PrefPadError
from prefpad.report import estimates
from prefpad.report.estimates import Estimate

METRICS = "metrics.jsonl"
PAGE = "report.html"
SUMMARY = "prefpad_summary.json"
LIKELIHOOD = "log-prob a token"  # the measure of supervised runs, which have no accuracy
_KIND = "prefpad summary"
_VERSION = 1


@dataclass
class HeldOut:
    """The saved model on the held-out data. Each list has an entry for each pair, or for each single reply.

    `measure` says what a margin is made of. `contents` are hashes of the token ids, and `places` are files and lines.
    """

    measure: str
    contents: list[str]
    places: list[str]
    prompts: list[int]
    margins: list[float]

    @property
    def credits(self) -> np.ndarray:
        margins = np.array(self.margins, dtype=float)
        return margins if self.measure == LIKELIHOOD else (np.sign(np.nan_to_num(margins, nan=-1)) + 1) / 2

    def estimate(self, at: Any = slice(None)) -> Estimate:
        """The accuracy, or the mean log-prob of a token."""
        estimate = estimates.mean if self.measure == LIKELIHOOD else estimates.accuracy
        return estimate(self.credits[at], np.array(self.prompts)[at])

    def text(self, found: Estimate) -> str:
        return found.text(".3f") if self.measure == LIKELIHOOD else found.text(".1%", ".0%")


@dataclass
class RunSummary:
    """`before` and `after` hold the held-out replies' mean log-prob, for those that are "chosen" and "rejected"."""

    status: str  # running, stopped, failed or finished
    settings: dict[str, Any]
    changed: list[str]  # the settings that are not at their defaults
    has_reference: bool = False
    step: int = 0
    steps: int = 0
    error: str | None = None
    figures: dict[str, str] = field(default_factory=dict)
    notices: list[str] = field(default_factory=list)
    samples: list[dict[str, str]] = field(default_factory=list)
    before: dict[str, float] = field(default_factory=dict)
    after: dict[str, float] = field(default_factory=dict)
    held_out: HeldOut | None = None

    @property
    def drift(self) -> dict[str, float]:
        return {
            side: _number(self.after[side]) - _number(self.before[side]) for side in self.after if side in self.before
        }

    @property
    def collapse(self) -> str | None:
        """The sign that the model has got worse at the replies that it should prefer, whatever its accuracy."""
        if self.held_out and not np.isfinite(np.array(self.held_out.margins, dtype=float)).all():
            return "its scores are not finite"
        if "chosen" in self.drift:
            before, after = (_number(means["chosen"]) for means in (self.before, self.after))
            if estimates.has_collapsed(before, after):
                return f"the chosen replies' log-prob fell from {before:.4g} to {after:.4g}"
        answered = [sample for sample in self.samples if sample["Before"].strip("… ") and "After" in sample]
        blank = sum(not sample["After"].strip("… ") for sample in answered)
        return "most of its answers have become blank" if 2 * blank > len(answered) else None

    def write(self, folder: Path) -> None:
        with atomic_path(folder / SUMMARY) as path:
            path.write_text(as_json({"format": _KIND, "version": _VERSION, **asdict(self)}) + "\n")

    @classmethod
    def read(cls, folder: Path) -> "RunSummary":
        path = folder / SUMMARY
        try:
            stored = json.loads(path.read_bytes())
            if (version := stored.pop("version")) > _VERSION:
                raise ValueError(f"it has version {version}, from a newer prefpad")
            del stored["format"]
            return cls(**stored | {"held_out": stored["held_out"] and HeldOut(**stored["held_out"])})
        except (OSError, ValueError, KeyError, TypeError, AttributeError) as error:
            raise PrefPadError(f"Cannot use {path}: {error}. Remove the file, or upgrade prefpad.") from error


def is_tied(entry: Mapping[str, Any], key: str) -> bool:
    """Until the first update, policy and reference tie on every pair. TRL logs that as an accuracy of 0."""
    return key.endswith("accuracies") and entry[key] == 0 == entry.get(key.replace("accuracies", "margins"))


def as_json(value: object) -> str:
    """JSON has no NaN or infinity, so those become null.

    >>> as_json({"loss": [float("nan"), 0.5]})
    '{"loss": [null, 0.5]}'
    """
    return json.dumps(json.loads(json.dumps(value, default=str), parse_constant=lambda name: None))


def _number(value: float | None) -> float:
    return math.nan if value is None else value
