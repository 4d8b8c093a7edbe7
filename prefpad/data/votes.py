"""Bringing together what belongs together: the votes on one pair, and the replies to one prompt.

Rows may stand anywhere in their source, so they wait in a temporary file while memory holds a hash for each. A stream
may never end, so there only neighbours come together.
"""

import json
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Iterator
from dataclasses import replace
from itertools import groupby
from statistics import fmean
from typing import NamedTuple, TypeVar

from prefpad.data.boundary import CHANCE_CHARS, is_transcript
from prefpad.data.counts import RowCounts
from prefpad.data.json_columns import stood_joined
from prefpad.data.records import VOTES, Comparison, Reading, Text, TextExample
from prefpad.data.repeats import Identity
from prefpad.data.storage import spooled
from prefpad.data.values import MAX_REPLIES, is_blank
from prefpad.errors import PrefPadError

Item = TypeVar("Item")

TIE = "tie"
IDENTICAL = "identical replies"
MERGED = "with the votes of several rows"
COMPARED_AGAIN = "with two replies that are compared more than once, which counts as one comparison"


class Votes(NamedTuple):
    """For the first of two replies, for the second, and for neither. A probability is one vote that is shared."""

    first: float = 1
    second: float = 0
    tied: float = 0

    @classmethod
    def of(cls, pair: TextExample) -> "Votes":
        return cls(*(pair.numbers[name] for name in VOTES)) if VOTES[0] in pair.numbers else cls()

    @classmethod
    def total(cls, votes: Iterable["Votes"]) -> "Votes":
        return cls(*map(sum, zip(*votes, strict=True)))

    @property
    def share(self) -> float:
        """Of the first reply, with a tie counted as half.

        >>> Votes(2, 1, 1).share
        0.625
        """
        return (self.first + self.tied / 2) / sum(self)

    def swapped(self) -> "Votes":
        return Votes(self.second, self.first, self.tied)

    def as_numbers(self) -> dict[str, float]:
        return {name: int(count) if count == int(count) else count for name, count in zip(VOTES, self, strict=True)}


class _Ballot(NamedTuple):
    """What one row says of two replies."""

    votes: Votes
    weight: float
    margin: float

    def swapped(self) -> "_Ballot":
        return _Ballot(self.votes.swapped(), self.weight, -self.margin)


def gathered(items: Iterable[Item], key: Callable[[Item], Hashable], *, stream: bool) -> Iterator[Iterator[Item]]:
    """The items of each key, in the order in which the keys first appear. An item whose key is None stays alone."""

    def key_of(item: Item) -> Hashable:
        return object() if (found := key(item)) is None else found

    def noted() -> Iterator[Item]:
        for index, item in enumerate(items):
            places[key_of(item)].append(index)
            yield item

    if stream:
        yield from (run for _, run in groupby(items, key_of))
        return
    places: dict[Hashable, list[int]] = defaultdict(list)
    with spooled(noted()) as spool:
        for indices in places.values():
            yield (spool[index] for index in indices)


def with_votes_merged(pairs: Iterable[TextExample], counts: RowCounts, *, stream: bool) -> Iterator[TextExample]:
    """One pair for all the rows that compare the same two replies, with its votes and their `target`."""
    for run in gathered(pairs, _either_way, stream=stream):
        first = next(run)
        opposed = None
        ballots = [_ballot(first)]
        for pair in run:
            agrees = (pair.replies, pair.image_keys) == (first.replies, first.image_keys)
            ballots.append(_ballot(pair) if agrees else _ballot(pair).swapped())
            opposed = opposed or (None if agrees else pair)
        merged = _merged(ballots)
        if opposed and merged.votes.share < 0.5:  # its row has the scores and images that go with this order
            first = opposed
            merged = merged.swapped()
        if ballots[1:]:
            counts.remarks.add(MERGED, first.origin)
        means = {name: getattr(merged, name) for name in ("weight", "margin") if name in first.numbers}
        yield replace(first, numbers=first.numbers | means | merged.votes.as_numbers() | {"target": merged.votes.share})


def _either_way(pair: TextExample) -> int:
    identity = Identity.of_text(pair)
    return min(identity.whole(), identity.swapped().whole())


def _ballot(pair: TextExample) -> _Ballot:
    return _Ballot(Votes.of(pair), pair.numbers.get("weight", 1.0), pair.numbers.get("margin", 0.0))


def _merged(ballots: list[_Ballot]) -> _Ballot:
    votes, weights, margins = zip(*ballots, strict=True)
    return _Ballot(Votes.total(votes), fmean(weights), fmean(margins))


def group_key(example: TextExample) -> Hashable:
    """What the examples of one group have in common. None for one that is a group by itself."""
    prompt = example.prompt
    # Two whole texts may start alike by chance, and so may those of the next row.
    by_chance = isinstance(prompt, str) and len(prompt) < CHANCE_CHARS and not is_transcript(prompt)
    if (by_chance and (is_blank(prompt) or stood_joined(example))) or example.rejected_images:
        return None
    return Identity.of_text(replace(example, replies=("", ""))).prompt, example.task


def as_groups(
    examples: Iterable[TextExample], reading: Reading, counts: RowCounts, *, stream: bool
) -> Iterator[TextExample]:
    """One group for each prompt, from pairs and from the groups that single rows hold."""
    for run in gathered(_with_margins(examples, reading), group_key, stream=stream):
        group = None
        for example in run:
            if group and len(group.replies) + len(example.replies) > MAX_REPLIES:
                counts.remarks.add(f"that go on in another group, past {MAX_REPLIES} replies", group.first.origin)
                yield from group.finished(reading, counts)
                group = None
            group = group or _OpenGroup(example)
            group.add(example)
        if group:
            yield from group.finished(reading, counts)


def _with_margins(examples: Iterable[TextExample], reading: Reading) -> Iterator[TextExample]:
    """A margin of 0 would stand in silently for one that is missing."""
    first = None
    for example in examples:
        first = first or example
        if not reading.margin_from_scores and ("margin" in example.numbers) != ("margin" in first.numbers):
            lacking = first if "margin" in example.numbers else example
            raise PrefPadError(
                f'{lacking.origin}: "margin" is missing, and other rows have one. Give every row one, which may be '
                "0, or set `columns` to margin= (with no column) to use none."
            )
        yield example


class _OpenGroup:
    """A prompt's distinct replies, and the ballots on each two of them."""

    def __init__(self, first: TextExample) -> None:
        self.first = first
        self.replies: list[Text] = []
        self._indices: dict[Hashable, int] = {}
        self._ballots: dict[tuple[int, int], list[_Ballot]] = {}

    def add(self, example: TextExample) -> None:
        at = []
        for reply, images in zip(example.replies, example.image_keys, strict=True):
            key = json.dumps([reply, images], sort_keys=True, default=str)
            at.append(self._indices.setdefault(key, len(self.replies)))
            if at[-1] == len(self.replies):
                self.replies.append(reply)
        ballots = [
            (at[each.better], at[each.worse], _Ballot(Votes(each.target, 1 - each.target), each.weight, each.margin))
            for each in example.comparisons
        ]
        for better, worse, ballot in ballots or [(at[0], at[1], _ballot(example))]:
            if (worse, better) in self._ballots:
                self._ballots[worse, better].append(ballot.swapped())
            elif better != worse:
                self._ballots.setdefault((better, worse), []).append(ballot)

    def finished(self, reading: Reading, counts: RowCounts) -> Iterator[TextExample]:
        """The group, if anything is left of it. Without soft labels, the majority decides each comparison."""
        origin = self.first.origin
        found = []
        for pair, ballots in self._ballots.items():
            merged = _merged(ballots)
            if merged.votes.share < 0.5:
                pair = pair[1], pair[0]
                merged = merged.swapped()
            target = merged.votes.share
            if reading.soft_labels or target > 0.5:
                found.append(Comparison(*pair, target if reading.soft_labels else 1.0, merged.weight, merged.margin))
        if not found:
            counts.skip(TIE if self._ballots else IDENTICAL, origin)
            return
        if any(ballots[1:] for ballots in self._ballots.values()):
            counts.remarks.add(COMPARED_AGAIN, origin)
        if len(found) < len(self._ballots):
            counts.remarks.add("without a comparison whose votes are even", origin)
        compared = sorted({index for each in found for index in (each.better, each.worse)})
        at = {old: new for new, old in enumerate(compared)}
        comparisons = tuple(each._replace(better=at[each.better], worse=at[each.worse]) for each in found)
        replies = tuple(self.replies[index] for index in compared)
        yield replace(self.first, replies=replies, comparisons=comparisons, numbers={})
