"""Two files of scores, matched by content, and how far B lies from A. Memory holds numbers and no text."""

import json
from bisect import bisect_left, bisect_right, insort
from collections import Counter, deque
from collections.abc import Iterator
from dataclasses import dataclass, field
from functools import cached_property
from typing import NamedTuple

import numpy as np

from prefpad.data import Source
from prefpad.data.counts import Notices, RowCounts, counted
from prefpad.data.layout import lookup
from prefpad.data.records import REPLIES, REWARD_MODEL, Origin, TextExample
from prefpad.data.score_records import read_score_records
from prefpad.data.source import read_candidates
from prefpad.encode.chat.forms import spelled
from prefpad.errors import PrefPadError
from prefpad.loop.ranking import comparable
from prefpad.loop.records import prompt_key
from prefpad.report import estimates
from prefpad.report.estimates import NO_SUBSET, Estimate, largest_subsets, subset_name

SIMILAR = 0.8  # the least ratio of two lengths that count as similar
_LOGPS = ("chosen_logp", "rejected_logp", "chosen_ref_logp", "rejected_ref_logp")

Key = tuple[int, int]  # a hash of the content, and how many equal rows came before


class ScoredRow(NamedTuple):
    """A pair with its margin as the one score, or a prompt with each reply's score and characters."""

    origin: Origin
    prompt: object  # what rows that are not independent have in common. None if the file does not say
    subset: str | None
    scores: list[float]
    lengths: list[int]
    logps: tuple[float, ...] = ()  # those of `_LOGPS`, with NaN for any that the record lacks


@dataclass
class ScoreFile:
    source: Source
    samples: bool
    entries: dict[Key, ScoredRow] = field(default_factory=dict)
    judges: set[str] = field(default_factory=set)  # the reward models, or for pairs what the margins are made of
    data: set[str] = field(default_factory=set)  # where `prefpad score` read the pairs
    keep_cut: bool = False
    left_out: Notices = field(default_factory=Notices)

    @classmethod
    def read(cls, source: Source, by: str, *, keep_cut: bool = False) -> "ScoreFile":
        first = next(source.rows(any), None)
        if first is None:
            raise RowCounts().empty_error(source.name)
        file = cls(source, samples=REPLIES in first.values, keep_cut=keep_cut)
        if file.samples:
            file._read_samples(by)
            if not file.entries:
                raise PrefPadError(
                    f"{source.name} has no reply to compare. Left out: {file.left_out.describe()}. For replies that "
                    "were cut, add --keep-cut."
                )
        else:
            file._read_pairs(by)
        return file

    def prompts(self) -> Iterator[tuple[int, TextExample]]:
        """Each row of a file of samples, with the hash of its prompt, less its unfinished and ungraded replies."""
        self.left_out = Notices()
        for example in read_candidates(self.source, RowCounts(strict=True), replies=True):
            if found := comparable(example, self.left_out, keep_cut=self.keep_cut):
                yield prompt_key(example), found

    def _read_samples(self, by: str) -> None:
        """Rows that have the same prompt are pooled."""
        for content, example in self.prompts():
            subset = subset_name(lookup(example.row, by))
            entry = self.entries.setdefault((content, 0), ScoredRow(example.origin, content, subset, [], []))
            entry.scores.extend(scores_of(example))
            entry.lengths.extend(len(spelled(reply)) for reply in example.replies)
            self.judges.add(str(example.row.get(REWARD_MODEL, "an unnamed model")))

    def _read_pairs(self, by: str) -> None:
        seen = Counter[int]()
        for record in read_score_records(self.source):
            values = record.values
            content = record.content("token_hash", "hash")
            subset = subset_name(lookup(values, by))
            entry = ScoredRow(record.origin, values.get("prompt_hash"), subset, [record.margin], [], _logps(values))
            self.entries[content, seen[content]] = entry
            seen[content] += 1
            self.judges.add("rewards" if "chosen_reward" in values or "reward" in values else "summed log-probs")
            self.data.add(str(values.get("source")))


@dataclass(frozen=True)
class Contrast:
    """Of some rows: the accuracies or mean rewards `a` and `b`, and B's `lead` in credit, from -1 to 1.

    For samples, the lead is the share of wins less that of losses, so the win rate is (1 + lead) / 2.
    """

    name: str
    count: int
    a: float
    b: float
    lead: Estimate
    is_fair: bool  # whether a lead would show the better model

    @property
    def verdict(self) -> str:
        if not self.is_fair:
            return "no verdict"
        assert self.lead.low is not None and self.lead.high is not None
        return "B is better" if self.lead.low > 0 else "A is better" if self.lead.high < 0 else "no clear difference"

    @property
    def win_rate(self) -> Estimate:
        return Estimate(*((1 + (value or 0)) / 2 for value in self.lead))


class ScoreComparison:
    """`scores` has a row for A and one for B, of each pair's margin or each prompt's mean reward."""

    def __init__(self, a: ScoreFile, b: ScoreFile) -> None:
        self.a = a
        self.b = b
        self.samples = a.samples
        self.noun = "prompt" if a.samples else "pair"
        both = f"{a.source.name} and {b.source.name}"
        if a.samples != b.samples:
            raise PrefPadError(f"Of {both}, one holds scored pairs and one scored samples. Give two of one kind.")
        self.keys = sorted(a.entries.keys() & b.entries.keys())
        if not self.keys:
            raise PrefPadError(f"{both} have no {self.noun} in common. Make both from the same data.")
        self.rows = rows = [(a.entries[key], b.entries[key]) for key in self.keys]
        shared = [x.prompt or y.prompt or key[0] for key, (x, y) in zip(self.keys, rows, strict=True)]
        self.prompts = np.unique(np.array(shared, dtype=str), return_inverse=True)[1]
        self.subsets = np.array([y.subset or x.subset or NO_SUBSET for x, y in rows], dtype=object)
        self.scores = np.array([[sum(side.scores) / len(side.scores) for side in row] for row in rows]).T
        self._shown = self.scores if self.samples else (np.sign(self.scores) + 1) / 2
        self.leads = np.array([_lead(*row) for row in rows]) if self.samples else self._shown[1] - self._shown[0]

    def overall(self) -> Contrast:
        return self._contrast("all", np.ones(len(self.keys), bool))

    @cached_property
    def by_subset(self) -> tuple[list[Contrast], int]:
        """The largest subsets, and how many others there are."""
        sizes = Counter(self.subsets)
        names = [] if set(sizes) == {NO_SUBSET} else largest_subsets(sizes)
        return [self._contrast(name, self.subsets == name) for name in names], len(sizes) - len(names) if names else 0

    @cached_property
    def at_similar_length(self) -> Contrast | None:
        """Of the prompts where a reply of each side has a similar length, and of those replies alone."""
        leads = np.array([_lead(*row, SIMILAR) for row in self.rows] if self.samples else [])
        return self._contrast("similar length", met, leads) if (met := ~np.isnan(leads)).any() else None

    def reward_change(self) -> Estimate:
        return estimates.mean(self.scores[1] - self.scores[0], self.prompts)

    def changes(self) -> np.ndarray:
        """Two models' margins have their own scales, so each is taken in units of its root mean square."""
        scales = 1 if self.samples else np.sqrt((self.scores**2).mean(1, keepdims=True)).clip(min=1e-30)
        return np.diff(self.scores / scales, axis=0)[0]

    def most_changed(self, most: int, sign: int) -> list[int]:
        """The rows where B gained the most, or with a negative `sign` lost the most."""
        gains = sign * self.changes()
        order = np.argsort(-gains, kind="stable")
        return [int(at) for at in order[(sign * self.leads[order] > 0) & (gains[order] > 0)][:most]]

    @cached_property
    def logps(self) -> dict[str, dict[str, float]]:
        """The means over the common rows of those log-probs that A and B have."""
        found = {}
        for side, name in enumerate(() if self.samples else "AB"):
            table = np.array([row[side].logps for row in self.rows])
            columns = zip(_LOGPS, table.T, strict=True)
            found[name] = {key: float(np.nanmean(values)) for key, values in columns if not np.isnan(values).all()}
        return {name: means for name, means in found.items() if means}

    @cached_property
    def objections(self) -> list[str]:
        """Why a lead would not show the better model."""
        found = []
        if self.a.judges != self.b.judges:
            a, b = (" and ".join(sorted(file.judges)) for file in (self.a, self.b))
            effect = "the scores may not be comparable" if self.samples else "the accuracies measure different things"
            found.append(f"A was scored by {a} and B by {b}, so {effect}.")
        for name, other in ("AB", "BA"):
            own = self.logps.get(name, {})
            starts = {"its reference": own.get("chosen_ref_logp"), other: self.logps.get(other, {}).get("chosen_logp")}
            for whose, start in starts.items():
                if start is not None and "chosen_logp" in own and estimates.has_collapsed(start, own["chosen_logp"]):
                    found.append(
                        f"{name} may have collapsed: its chosen replies have a log-prob of {own['chosen_logp']:.4g}, "
                        f"against {start:.4g} under {whose}. Read some of its samples."
                    )
                    break
        return found

    def remarks(self) -> Iterator[str]:
        for name, file, other in (("A", self.a, self.b), ("B", self.b, self.a)):
            if alone := [entry for key, entry in file.entries.items() if key not in other.entries]:
                yield f"Left out: {counted(len(alone), self.noun)} that only {name} has, first at {alone[0].origin}."
            if file.left_out.counts:
                yield f"Left out of {name}: {file.left_out.describe()}."
        if any(not (x.prompt or y.prompt) for x, y in self.rows):
            yield "The files do not say which pairs share a prompt, so an interval may be too narrow. Score one again."

    def as_json(self) -> str:
        def figures(found: Contrast) -> dict[str, object]:
            name, value = ("win_rate", found.win_rate) if self.samples else ("difference", found.lead)
            return {"count": found.count, "a": found.a, "b": found.b, name: value._asdict(), "verdict": found.verdict}

        result = {"kind": "samples" if self.samples else "pairs", **figures(self.overall())}
        result["unmatched"] = {"a": len(self.a.entries) - len(self.keys), "b": len(self.b.entries) - len(self.keys)}
        result["objections"] = self.objections
        result["logps"] = {name.lower(): means for name, means in self.logps.items()}
        result["subsets"] = {found.name: figures(found) for found in self.by_subset[0]}
        if self.samples:
            similar = self.at_similar_length
            result |= {"similar_length": similar and figures(similar), "reward_change": self.reward_change()._asdict()}
        return json.dumps(result, indent=2)

    def _contrast(self, name: str, at: np.ndarray, leads: np.ndarray | None = None) -> Contrast:
        lead = estimates.difference((self.leads if leads is None else leads)[at], self.prompts[at])
        a, b = self._shown[:, at].mean(1).tolist()
        return Contrast(name, int(at.sum()), a, b, lead, is_fair=not self.objections)


def scores_of(example: TextExample) -> list[float]:
    return [score for score in example.scores if score is not None]


def _logps(values: dict[str, object]) -> tuple[float, ...]:
    """A labelled reply is a chosen or a rejected one."""
    if "label" in values:
        side = "chosen" if values["label"] else "rejected"
        values = {f"{side}_{name}": values.get(name) for name in ("logp", "ref_logp")}
    return tuple(value if isinstance(value := values.get(name), int | float) else np.nan for name in _LOGPS)


def _lead(a: ScoredRow, b: ScoredRow, least_ratio: float = 0) -> float:
    """Each of B's replies meets each of A's whose length is near enough. NaN if none does.

    One prompt may have thousands of replies, so a window slides over A's by length, and keeps their scores sorted.
    """
    waiting = deque(sorted(zip(a.lengths, a.scores, strict=True)))
    window = deque[tuple[int, float]]()
    rivals: list[float] = []
    lead = meetings = 0
    for length, score in sorted(zip(b.lengths, b.scores, strict=True)):
        while waiting and least_ratio * waiting[0][0] <= length:
            window.append(waiting.popleft())
            insort(rivals, window[-1][1])
        while window and window[0][0] < least_ratio * length:
            del rivals[bisect_left(rivals, window.popleft()[1])]
        lead += bisect_left(rivals, score) - (len(rivals) - bisect_right(rivals, score))
        meetings += len(rivals)
    return lead / meetings if meetings else np.nan
