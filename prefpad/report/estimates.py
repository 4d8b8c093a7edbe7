"""Accuracies and means with 95% confidence intervals, and the subsets that they are given for.

Pairs that share a prompt are not taken as independent.
"""

import json
from typing import NamedTuple

import numpy as np
from scipy.special import stdtrit
from xxhash import xxh3_64_hexdigest

from prefpad.data.values import is_blank
from prefpad.notices import printable

NO_SUBSET = "(none)"
_MOST_SUBSETS = 100
_LONGEST_NAME = 40
_Z = 1.959964
MOST_FALL = 0.5  # of the chosen replies' log-prob. A model that has lost more has collapsed
_LEAST_PROMPTS = 5  # with fewer, the spread says too little for a mean's interval


class Estimate(NamedTuple):
    """The bounds are None where there is too little data."""

    value: float
    low: float | None = None
    high: float | None = None

    def text(self, form: str, bounds: str | None = None) -> str:
        """The value in one format, and its interval in another.

        >>> Estimate(0.8, 0.49, 0.943).text(".1%", ".0%")
        '80.0% [49%, 94%]'
        """
        interval = "" if self.low == self.high else f" [{self.low:{bounds or form}}, {self.high:{bounds or form}}]"
        return f"{self.value:{form}}{interval}"


def accuracy(credits: np.ndarray, prompts: np.ndarray) -> Estimate:
    """The mean of credits from 0 to 1, with Wilson's interval, as if a prompt's pairs all stood or fell together.

    >>> [round(x, 3) for x in accuracy(np.array([1] * 8 + [0] * 2), np.arange(10))]
    [0.8, 0.49, 0.943]
    """
    sizes = np.unique(prompts, return_counts=True)[1].astype(float)
    count = sizes.sum() ** 2 / (sizes**2).sum()
    share = float(credits.mean())
    centre = share + _Z**2 / (2 * count)
    scale = 1 + _Z**2 / count
    reach = _Z * np.sqrt(share * (1 - share) / count + _Z**2 / (4 * count**2))
    return Estimate(share, max(float((centre - reach) / scale), 0.0), min(float((centre + reach) / scale), 1.0))


def mean(values: np.ndarray, prompts: np.ndarray, comparisons: int = 1) -> Estimate:
    """With Student's interval, from a standard error that is clustered by prompt.

    It is widened so that as many `comparisons` all hold together 95 times in 100, by Bonferroni's rule.

    >>> [round(x, 2) for x in mean(np.arange(1.0, 11), np.arange(10))]
    [5.5, 3.33, 7.67]
    """
    groups = np.unique(prompts, return_inverse=True)[1]
    sums = np.bincount(groups, values)
    sizes = np.bincount(groups)
    bounds = _clustered(sums, sizes, comparisons) if len(sums) >= _LEAST_PROMPTS else ()
    return Estimate(float(values.mean()), *bounds)


def difference(changes: np.ndarray, prompts: np.ndarray, comparisons: int = 1) -> Estimate:
    """The mean of paired changes from -1 to 1, such as those in each pair's credit between two models.

    The interval is that of `mean`, after Bonett and Price's adjustment: one more prompt goes wholly up, and one down.
    Without it, a few changes in one direction would look certain.

    >>> [round(x, 3) for x in difference(np.array([1] * 4 + [0] * 96), np.arange(100))]
    [0.04, -0.008, 0.086]
    """
    groups = np.unique(prompts, return_inverse=True)[1]
    sums = np.bincount(groups, changes)
    sizes = np.bincount(groups)
    value = float(changes.mean())
    usual = (sizes**2).sum() / sizes.sum()  # the size of a typical row's prompt
    low, high = _clustered(np.append(sums, [usual, -usual]), np.append(sizes, [usual, usual]), comparisons)
    return Estimate(value, max(min(low, value), -1.0), min(max(high, value), 1.0))


def _clustered(sums: np.ndarray, sizes: np.ndarray, comparisons: int) -> tuple[float, float]:
    """A large prompt pulls the mean toward itself, so its residual is scaled up, as Bell and McCaffrey do. Where a few
    prompts hold most rows, the error rests on those few, and Satterthwaite's degrees of freedom say so.
    """
    shares = sizes / sizes.sum()
    centre = sums.sum() / sizes.sum()
    error = np.sqrt(((sums - centre * sizes) ** 2 / (1 - shares)).sum()) / sizes.sum()
    freedom = max((shares**2).sum() ** 2 / (shares**4).sum() - 1, 1)
    reach = stdtrit(freedom, 1 - 0.025 / comparisons) * error
    return float(centre - reach), float(centre + reach)


def has_collapsed(before: float, after: float) -> bool:
    """By the chosen replies' mean log-prob. Accuracy can still rise while a model unlearns both replies.

    >>> has_collapsed(-100, -108), has_collapsed(-100, -202), has_collapsed(-100, float("nan"))
    (False, True, True)
    """
    return not after >= before * (1 + MOST_FALL)


def best_of_k(margins: np.ndarray, prompts: np.ndarray, chosen: np.ndarray, rejected: np.ndarray) -> np.ndarray:
    """A credit for each prompt whose best reply meets several rejected ones. The last three arguments are hashes.

    The best reply is one that is never rejected. It earns 1 if it scores highest, and 1/n if it is one of n that do.

    >>> prompts, chosen, rejected = np.array([[1, 1, 1, 2, 2, 3], [7, 7, 8, 7, 7, 7], [8, 9, 9, 8, 9, 8]], np.uint64)
    >>> best_of_k(np.array([2, 1, -1, 0, 1, 1]), prompts, chosen, rejected).tolist()
    [1.0, 0.5]
    """
    best = np.flatnonzero(~np.isin(_joined(prompts, chosen), _joined(prompts, rejected)))
    best = best[np.unique(_joined(_joined(prompts, chosen), rejected)[best], return_index=True)[1]]
    _, first, contest = np.unique(_joined(prompts, chosen)[best], return_index=True, return_inverse=True)
    rivals, lost, tied = (np.bincount(contest, weights) for weights in (None, margins[best] < 0, margins[best] == 0))
    credits = (lost == 0) / (1 + tied)
    several = rivals > 1
    prompt = np.unique(prompts[best[first]][several], return_inverse=True)[1]
    return np.bincount(prompt, credits[several]) / np.bincount(prompt)


def ties_score(rows: dict[str, tuple[float, float, float]]) -> float | None:
    """RewardBench 2's score for its Ties subset, from each row's lowest and highest right reply and highest wrong one.

    Each question is asked twice: as `ref:N` with one right reply, and as `tied:N` with several. Right replies should
    beat wrong ones, and by more than they differ among themselves.

    >>> round(ties_score({"ref:0": (3, 3, 1), "tied:0": (4, 7, 0)}), 4)
    0.7968
    """
    gaps = {name: lowest - wrong for name, (lowest, _, wrong) in rows.items()}
    tied = [name for name in rows if name.startswith("tied:") and name.replace("tied", "ref") in rows]
    if not tied:
        return None
    accuracies = [np.mean([gaps[name] > 0 for name in rows if name.startswith(kind)]) for kind in ("ref:", "tied:")]
    spread = np.array([rows[name][1] - rows[name][0] for name in tied])
    gap = np.array([gaps[name] for name in tied])
    least_gap = np.minimum(gap, [gaps[name.replace("tied", "ref")] for name in tied])
    with np.errstate(divide="ignore", invalid="ignore"):
        bonus = np.nan_to_num(np.tanh(least_gap / spread - 1)).mean()
    return float(0.3 * sum(accuracies) + 0.2 * (gap > spread).mean() + 0.2 * (least_gap > spread).mean() + 0.01 * bonus)


def auc(desirable: np.ndarray, undesirable: np.ndarray) -> float:
    """The chance that a desirable reply scores above an undesirable one. A tie counts as half.

    >>> auc(np.array([3, 1]), np.array([1, 0]))
    0.875
    """
    below, not_above = (np.searchsorted(np.sort(undesirable), desirable, side) for side in ("left", "right"))
    return float((below + not_above).mean() / 2 / len(undesirable))


def correlation(first: np.ndarray, second: np.ndarray) -> float | None:
    """Pearson's, unless either is constant."""
    return float(np.corrcoef(first, second)[0, 1]) if len(first) > 2 and np.ptp(first) and np.ptp(second) else None


def _joined(first: np.ndarray, second: np.ndarray) -> np.ndarray:
    return first * np.uint64(0x9E3779B97F4A7C15) + second


def subset_name(value: object) -> str | None:
    def spelled(part: object) -> str:
        return f"bytes {xxh3_64_hexdigest(part)}" if isinstance(part, bytes) else str(part)

    if is_blank(value):
        return None
    return value.strip() if isinstance(value, str) else json.dumps(value, ensure_ascii=False, default=spelled)


def short_name(name: str) -> str:
    name = printable(" ".join(name.split()))
    return name if len(name) <= _LONGEST_NAME else f"{name[: _LONGEST_NAME - 1]}…"


def largest_subsets(sizes: dict[str, int]) -> list[str]:
    return sorted(sorted(sizes, key=lambda name: -sizes[name])[:_MOST_SUBSETS], key=_natural)


def _natural(name: str) -> tuple[int, str]:
    """Whole numbers come first, in their order."""
    return (len(name), name) if name.isdecimal() else (1 << 30, name.casefold())
