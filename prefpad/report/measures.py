"""A few numbers for each pair, and the statistics that follow from them. No text or token is kept."""

from array import array
from collections.abc import Sequence

import numpy as np

from prefpad.collate.pad import round_up
from prefpad.data.counts import Notices
from prefpad.data.records import TextExample, two_sides
from prefpad.data.repeats import Identity, Repeats
from prefpad.encode.tokens import TokenExample
from prefpad.report.example import shown_images
from prefpad.report.records import Finding, Fit, ImageCounts, Lengths, ScoreFindings, ShownImage, Spread, Unit

WHOLE_PERCENT = 95  # of the pairs, at the suggested `max_length`
LENGTH_STEP = 64

_MOST_BINS = 50
_TIE, _REVERSED = "the two scores are equal", "the rejected reply has the higher score"
MOST_SHOWN = 8
_NO_ROOM = "the prompt with its images fills max_length"


class Measures:
    """A finding lists its first `most_places` places, or all of them if that is None."""

    def __init__(self, unit: Unit, most_places: int | None) -> None:
        self.unit, self.most_places = unit, most_places
        self._sizes = array("I")  # prompt, chosen and rejected, pair after pair
        self._prompts, self._repeats = array("Q"), Repeats()
        self._scored, self._odd_scores = 0, Notices(most_places=most_places)
        self._labels, self.images = array("B"), ImageTally(most_places)

    def add(self, example: TextExample | TokenExample, sizes: Sequence[int], identity: Identity) -> None:
        """`sizes` are those of the prompt and the replies."""
        self._sizes.extend((sizes[0], *two_sides(sizes[1:], example.label, 0)))
        self._prompts.append(identity.prompt)
        self._repeats.add(identity, example.origin)
        if example.label is not None:
            self._labels.append(example.label)
        better, worse = example.numbers.get("score_chosen"), example.numbers.get("score_rejected")
        if better is not None and worse is not None:
            self._scored += 1
            if better <= worse:
                self._odd_scores.add(_TIE if better == worse else _REVERSED, example.origin)

    def prompts(self) -> int:
        return len(np.unique(self._prompts))

    def duplicates(self) -> Finding:
        reason = f"the same as an earlier {'example' if self._labels else 'pair'}"
        return self._echoes(reason, *self._repeats.duplicates())

    def contradictions(self) -> Finding:
        swapped = "example with the opposite label" if self._labels else "pair with chosen and rejected swapped"
        return self._echoes(f"an earlier {swapped}", *self._repeats.contradictions())

    def scores(self) -> ScoreFindings | None:
        counts, places = self._odd_scores.counts, self._odd_scores.places
        findings = (Finding(reason, counts[reason], places.get(reason, [])) for reason in (_TIE, _REVERSED))
        return ScoreFindings(self._scored, *findings) if self._scored else None

    def lengths(self) -> Lengths:
        prompt, chosen, rejected = self._columns()
        longer = np.maximum(chosen, rejected)
        if self._labels:
            desirable = np.asarray(self._labels, dtype=bool)
            chosen, rejected = chosen[desirable], rejected[~desirable]
        return Lengths(
            self.unit,
            len(prompt),
            prompt=spread(prompt, prompt),
            chosen=spread(chosen, longer),
            rejected=spread(rejected, longer),
            pair=spread(prompt + longer, prompt + longer),
            chosen_longer=0 if self._labels else int((chosen > rejected).sum()),
            rejected_longer=0 if self._labels else int((rejected > chosen).sum()),
        )

    def fit(self, max_length: int | None, positions: int | None) -> Fit:
        prompt, chosen, rejected = self._columns()
        needed = np.maximum(prompt, 1) + np.maximum(chosen, rejected)  # an empty prompt becomes a start token
        suggested = round_up(_percentile(needed, WHOLE_PERCENT), LENGTH_STEP)
        suggested = min(suggested, positions or suggested)
        whole = len(needed) if max_length is None else int((needed <= max_length).sum())
        return Fit(whole, suggested, int((needed <= suggested).sum()), positions)

    def _columns(self) -> np.ndarray:
        return np.asarray(self._sizes).reshape(-1, 3).T

    def _echoes(self, reason: str, found: np.ndarray, earlier: np.ndarray) -> Finding:
        return Finding(reason, len(found), *(self._repeats.origins(at[: self.most_places]) for at in (found, earlier)))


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


class ImageTally:
    """Keeps a hash and a number for each image, and only the first few images themselves."""

    def __init__(self, most_places: int | None) -> None:
        self._keys, self._tokens, self._examples = array("Q"), array("I"), 0
        self._first: dict[str, ShownImage] = {}
        self._no_room = Notices(most_places=most_places)

    def add(self, example: TextExample | TokenExample, *, has_room: bool = True) -> None:
        self._examples += bool(example.images)
        for image in shown_images(example):
            self._keys.append(int(image.file.key[:16], 16))
            self._tokens.append(image.tokens or 0)
            if len(self._first) < MOST_SHOWN:
                self._first.setdefault(image.file.key, image)
        if not has_room:
            self._no_room.add(_NO_ROOM, example.origin)

    def counts(self) -> ImageCounts | None:
        if not self._examples:
            return None
        return ImageCounts(
            self._examples,
            len(self._keys),
            len(np.unique(self._keys)),
            sum(self._tokens) or None,
            max(self._tokens) or None,
            Finding(_NO_ROOM, self._no_room.counts[_NO_ROOM], self._no_room.places.get(_NO_ROOM, [])),
            list(self._first.values()),
        )


def part_lengths(example: TokenExample) -> list[int]:
    """Of the prompt and each reply. With images of two sizes, the replies' ids open with the rest of the prompt."""
    parted = len({tuple(image.file.size for image in side) for side in example.images}) > 1
    starts = [int(mask.argmax()) if parted and mask is not None else 0 for mask in example.masks]
    replies = [len(reply) - start for reply, start in zip(example.replies, starts, strict=True)]
    return [example.length - max(replies), *replies]
