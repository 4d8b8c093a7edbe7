"""A few numbers for each pair, and the statistics that follow from them. No text or token is kept."""

import re
from array import array
from collections import Counter
from collections.abc import Sequence

import numpy as np

from prefpad.collate.pad import round_up
from prefpad.data import Source
from prefpad.data.counts import Notices, RowCounts
from prefpad.data.records import DataKind, Origin, Reading, TextExample
from prefpad.data.repeats import Identity, Repeats
from prefpad.data.votes import MERGED, Votes
from prefpad.encode.tokens import TokenExample
from prefpad.report.example import comparisons_of, shown_images
from prefpad.report.records import (
    Agreement,
    Finding,
    Fit,
    ImageCounts,
    Lengths,
    ScoreFindings,
    ShownImage,
    Spread,
    Unit,
)

WHOLE_PERCENT = 95  # of the pairs, at the suggested `max_length`
LENGTH_STEP = 64

_OF_VOTES = re.compile(r"(?i)annotator|labell?er|rater|worker|judge|vote")  # in the name of a column
_MOST_BINS = 50
_TIE = "the two scores are equal"
_REVERSED = "the rejected reply has the higher score"
MOST_SHOWN = 8
_NO_ROOM = "the prompt with its images fills max_length"


class Measures:
    """A finding lists its first `most_places` places, or all of them if that is None."""

    def __init__(self, unit: Unit, most_places: int | None) -> None:
        self.unit = unit
        self.most_places = most_places
        self._found = Notices(most_places)
        self._repeats = Repeats()
        self._prompt_keys = array("Q")
        self._lengths = {part: array("I") for part in ("prompt", "longest", "chosen", "rejected")}
        self._longer: Counter[str] = Counter()
        self._with_scores = 0
        self._with_images = 0
        self._image_keys = array("Q")
        self._image_tokens = array("I")
        self._first_images: dict[str, ShownImage] = {}

    def add(self, example: TextExample | TokenExample, sizes: Sequence[int], identity: Identity) -> None:
        """`sizes` are those of the prompt and the replies."""
        prompt, *replies = sizes
        self._lengths["prompt"].append(prompt)
        self._lengths["longest"].append(max(replies))
        if len(replies) == 1:
            self._lengths["rejected" if example.label is False else "chosen"].append(replies[0])
        for each in comparisons_of(example):
            chosen = replies[each.better]
            rejected = replies[each.worse]
            self._lengths["chosen"].append(chosen)
            self._lengths["rejected"].append(rejected)
            if chosen != rejected and each.target != 0.5:
                self._longer["chosen" if (chosen > rejected) == (each.target > 0.5) else "rejected"] += 1
        self._prompt_keys.append(identity.prompt)
        self._repeats.add(identity, example.origin)
        better = example.numbers.get("score_chosen")
        worse = example.numbers.get("score_rejected")
        if better is not None and worse is not None:
            self._with_scores += 1
            if better <= worse:
                self._found.add(_TIE if better == worse else _REVERSED, example.origin)
        self._with_images += bool(example.images)
        for image in shown_images(example):
            self._image_keys.append(int(image.file.key[:16], 16))
            self._image_tokens.append(image.tokens or 0)
            if len(self._first_images) < MOST_SHOWN:
                self._first_images.setdefault(image.file.key, image)

    def add_full_prompt(self, origin: Origin) -> None:
        self._found.add(_NO_ROOM, origin)

    def prompts(self) -> int:
        return len(np.unique(self._prompt_keys))

    def duplicates(self, kind: DataKind) -> Finding:
        return self._echoes(f"the same as an earlier {kind.noun}", *self._repeats.duplicates())

    def contradictions(self, kind: DataKind) -> Finding:
        opposite = "the opposite label" if kind is DataKind.UNPAIRED else "chosen and rejected swapped"
        return self._echoes(f"an earlier {kind.noun} with {opposite}", *self._repeats.contradictions())

    def scores(self) -> ScoreFindings | None:
        if not self._with_scores:
            return None
        return ScoreFindings(self._with_scores, finding(self._found, _TIE), finding(self._found, _REVERSED))

    def images(self) -> ImageCounts | None:
        if not self._with_images:
            return None
        return ImageCounts(
            pairs=self._with_images,
            count=len(self._image_keys),
            distinct=len(np.unique(self._image_keys)),
            tokens=sum(self._image_tokens) or None,
            most_tokens=max(self._image_tokens) or None,
            no_room=finding(self._found, _NO_ROOM),
            first=list(self._first_images.values()),
        )

    def lengths(self) -> Lengths:
        prompt, longest, chosen, rejected = map(np.asarray, self._lengths.values())
        return Lengths(
            self.unit,
            len(prompt),
            prompt=spread(prompt, prompt),
            chosen=spread(chosen, longest),
            rejected=spread(rejected, longest),
            pair=spread(prompt + longest, prompt + longest),
            chosen_longer=self._longer["chosen"],
            rejected_longer=self._longer["rejected"],
        )

    def fit(self, max_length: int | None, positions: int | None) -> Fit:
        # An empty prompt becomes a start token.
        needed = np.maximum(self._lengths["prompt"], 1) + self._lengths["longest"]
        suggested = round_up(_percentile(needed, WHOLE_PERCENT), LENGTH_STEP)
        suggested = min(suggested, positions or suggested)
        whole = len(needed) if max_length is None else int((needed <= max_length).sum())
        return Fit(whole, suggested, int((needed <= suggested).sum()), positions)

    def _echoes(self, reason: str, found: np.ndarray, earlier: np.ndarray) -> Finding:
        return Finding(reason, len(found), *(self._repeats.origins(at[: self.most_places]) for at in (found, earlier)))


def agreement(source: Source) -> Agreement | None:
    """How far the votes on each pair agree. None for data that only repeats or contradicts itself here and there."""
    counts = RowCounts()
    tallies = array("d")
    is_voted = False
    for pair in source.read_as(Reading(DataKind.PAIRS, soft_labels=True)).examples(counts):
        votes = Votes.of(pair)
        if sum(votes) >= 2:
            tallies.extend(votes)
            is_disputed = sum(votes) > 2 and max(votes) < sum(votes)
            is_voted = is_voted or is_disputed or any(_OF_VOTES.search(name) for name in pair.row)
    if not is_voted:
        return None
    tally = np.asarray(tallies).reshape(-1, 3)
    totals = tally.sum(axis=1)
    return Agreement(
        pairs=len(tally),
        votes=round(totals.sum()),
        unanimous=int((tally.max(axis=1) == totals).sum()),
        even=int((tally[:, 0] == tally[:, 1]).sum()),
        agreement=float(np.mean((tally * (tally - 1)).sum(axis=1) / (totals * (totals - 1)))),
        merged=not counts.remarks.counts[MERGED],
    )


def finding(found: Notices, reason: str) -> Finding:
    return Finding(reason, found.counts[reason], found.places.get(reason, []))


def spread(values: np.ndarray, scale: np.ndarray) -> Spread:
    """The bins have a round width and reach a little past the 99th percentile of `scale`.

    >>> spread(np.array([1, 2, 2, 4]), scale=np.array([4]))
    Spread(p50=2, p90=4, p95=4, p99=4, max=4, bin_width=1, bins=[0, 1, 2, 0, 1, 0])
    """
    reach = _percentile(scale, 99)
    width = round_step(reach / _MOST_BINS)
    last = reach // width + 1
    bins = np.bincount(np.minimum(values // width, last), minlength=last + 1)
    p50, p90, p95, p99, most = (_percentile(values, percent) for percent in (50, 90, 95, 99, 100))
    return Spread(p50, p90, p95, p99, most, width, bins.tolist())


def round_step(least: float) -> int:
    """The first of 1, 2, 5, 10, 20, 50, ... that is at least `least`.

    >>> round_step(0.3), round_step(21), round_step(500)
    (1, 50, 500)
    """
    power = 10 ** (len(str(int(least))) - 1)
    return next(digit * power for digit in (1, 2, 5, 10) if digit * power >= least)


def _percentile(values: np.ndarray, percent: int) -> int:
    """The least of the values that `percent` of them do not exceed, or 0 if there are none."""
    return int(np.percentile(values, percent, method="inverted_cdf")) if len(values) else 0


def part_lengths(example: TokenExample) -> list[int]:
    """Of the prompt and each reply. With images of two sizes, the replies' ids open with the rest of the prompt."""
    parted = len({tuple(image.file.size for image in side) for side in example.images}) > 1
    starts = [int(mask.argmax()) if parted and mask is not None else 0 for mask in example.masks]
    replies = [length - len(example.prompt) - start for length, start in zip(example.lengths, starts, strict=True)]
    return [example.length - max(replies), *replies]
