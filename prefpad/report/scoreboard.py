"""What the records of `prefpad score` add up to. It keeps a few numbers for each, and the text of the worst."""

import heapq
import re
from array import array
from dataclasses import dataclass
from typing import Any

import numpy as np

from prefpad.report import estimates
from prefpad.report.estimates import NO_SUBSET, Estimate, largest_subsets
from prefpad.report.scores import ScoredExample

SUSPECTS = 20
TIES = "Ties"  # the subset of RewardBench 2 that has a rule of its own
# A pair's score is its margin, and its length is the tokens by which the chosen reply is the longer.
_ROW = np.dtype([("score", "f8"), ("margin", "f8"), ("length", "i8"), ("label", "?"), ("subset", "u4"), ("ids", "3u8")])


@dataclass(frozen=True)
class Result:
    """Of some examples. A tie counts as half in `accuracy`. `contests` counts the prompts behind `best_of_k`."""

    name: str
    count: int
    ties: int
    accuracy: Estimate | None
    margin: Estimate | None
    contests: int
    best_of_k: Estimate | None
    auc: float | None
    loss: float | None  # of supervised data, for each scored token


class Scoreboard:
    def __init__(self) -> None:
        self.unpaired = self.supervised = self.has_margins = self.rewarded = False
        self.first_columns: set[str] = set()
        self.ties_rows: dict[str, tuple[float, float, float]] = {}  # for `estimates.ties_score`
        self.best_first = array("d")  # for each group
        self._rows = bytearray()
        self._names: dict[str, int] = {}
        self._worst: list[tuple[float, int, ScoredExample]] = []

    def add(self, scored: ScoredExample) -> None:
        record = scored.record
        self.first_columns = self.first_columns or set(scored.item.row)
        self.supervised = "loss" in record
        self.unpaired = "label" in record or self.supervised
        self.has_margins = "margin" in record
        self.rewarded = "chosen_reward" in record or "reward" in record
        margin = record.get("margin", 0.0)
        score = record["reward" if self.rewarded else "logp"] if self.unpaired else margin
        length = record["length"] if self.unpaired else record["chosen_length"] - record["rejected_length"]
        length = record.get("scored_tokens", length)
        subset = self._names.setdefault(record.get("subset") or NO_SUBSET, len(self._names))
        row = score, margin, length, record.get("label", True), subset, tuple(scored.identity)
        self._rows += np.array(row, _ROW).tobytes()
        if scored.item.row.get("subset") == TIES and not self.unpaired:
            self._add_to_ties(str(scored.item.row.get("id")), record)
        if scored.best_first is not None:
            self.best_first.append(scored.best_first)
        if margin < 0:
            push = heapq.heappush if len(self._worst) < SUSPECTS else heapq.heappushpop
            push(self._worst, (-margin, -len(self._rows), scored))

    @property
    def noun(self) -> str:
        return "example" if self.unpaired else "pair"

    @property
    def rows(self) -> np.ndarray:
        return np.frombuffer(self._rows, _ROW)

    def overall(self) -> Result:
        return self._result("all", self.rows)

    def by_subset(self) -> tuple[list[Result], int]:
        """The largest subsets in the order of their names, and how many others there are."""
        subsets = self.rows["subset"]
        names = largest_subsets(dict(zip(self._names, np.bincount(subsets).tolist(), strict=True)))
        found = [self._result(name, self.rows[subsets == self._names[name]]) for name in names]
        return found, len(self._names) - len(names)

    def by_length(self) -> list[Result]:
        extra = self.rows["length"]
        groups = {"chosen is shorter": extra < 0, "equally long": extra == 0, "chosen is longer": extra > 0}
        return [self._result(name, self.rows[mask], contests=False) for name, mask in groups.items() if mask.any()]

    def suspects(self) -> list[ScoredExample]:
        """Those with the lowest margins below 0, the lowest first."""
        return [scored for *_, scored in sorted(self._worst, reverse=True)]

    def _add_to_ties(self, name: str, record: dict[str, Any]) -> None:
        if re.fullmatch(r"(ref|tied):\d+", name):
            score = "reward" if self.rewarded else "logp"
            right, wrong = (record[f"{side}_{score}"] for side in ("chosen", "rejected"))
            lowest, highest, highest_wrong = self.ties_rows.get(name, (right, right, wrong))
            self.ties_rows[name] = min(lowest, right), max(highest, right), max(highest_wrong, wrong)

    def _result(self, name: str, rows: np.ndarray, *, contests: bool = True) -> Result:
        margins, scores, labels = (rows[column] for column in ("margin", "score", "label"))
        prompts, chosen, rejected = rows["ids"].T
        credits = estimates.best_of_k(margins, prompts, chosen, rejected) if contests and not self.unpaired else ()
        return Result(
            name,
            len(rows),
            ties=int((margins == 0).sum()) if self.has_margins else 0,
            accuracy=estimates.accuracy((np.sign(margins) + 1) / 2, prompts) if self.has_margins else None,
            margin=estimates.mean(margins, prompts) if self.has_margins else None,
            contests=len(credits),
            best_of_k=estimates.accuracy(np.asarray(credits), np.arange(len(credits))) if len(credits) else None,
            auc=estimates.auc(scores[labels], scores[~labels]) if labels.any() and not labels.all() else None,
            loss=-scores.sum() / max(rows["length"].sum(), 1) if self.supervised else None,
        )
