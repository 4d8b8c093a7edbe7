"""A reply that cannot be trained on leaves its group, is counted, and takes its comparisons along."""

from collections.abc import Mapping, Sequence
from dataclasses import replace

from prefpad.data.counts import RowCounts
from prefpad.data.records import Comparison, T, TextExample
from prefpad.encode.tokens import TokenExample

LEFT_GROUP = "left out of a group: "  # opens the reason under which such a reply is counted


def remaining(
    example: TextExample | TokenExample, leaving: Mapping[int, str]
) -> tuple[list[int], tuple[Comparison, ...], list[str]]:
    """The replies that stay, their comparisons, and a reason for each reply that goes, if any stay.

    >>> group = TextExample("Q", ("a", "b", "c"), None, comparisons=(Comparison(0, 1), Comparison(1, 2)))
    >>> kept, comparisons, reasons = remaining(group, {0: "too long"})
    >>> kept, comparisons[0][:2], reasons
    ([1, 2], (0, 1), ['left out of a group: too long'])
    """
    left = [each for each in example.comparisons if each.better not in leaving and each.worse not in leaving]
    kept = sorted({index for each in left for index in (each.better, each.worse)})
    comparisons = tuple(each._replace(better=kept.index(each.better), worse=kept.index(each.worse)) for each in left)
    gone = (index for index in range(len(example.replies)) if index not in kept)
    return kept, comparisons, [LEFT_GROUP + leaving.get(index, "no reply is left to compare it with") for index in gone]


def without_replies(
    tokens: TokenExample, leaving: Sequence[int], reason: str, counts: RowCounts, *, asked_for: bool = False
) -> TokenExample | None:
    """The example less these replies, or None if it cannot do without them. One that is no group needs them all."""
    if not leaving:
        return tokens
    kept, comparisons, reasons = remaining(tokens, dict.fromkeys(leaving, reason))
    for each in reasons if kept else [reason]:
        if asked_for:
            counts.asked_for.add(each)
            counts.skipped.add(each, tokens.origin)
        else:
            counts.skip(each, tokens.origin)
    return select_replies(tokens, kept, comparisons) if kept else None


def text_like(example: TextExample, tokens: TokenExample) -> TextExample:
    """The example as it was read, with only the replies that `tokens` still holds."""
    if not tokens.places:
        return example
    return replace(example, replies=_at(example.replies, tokens.places), comparisons=tokens.comparisons)


def tokens_like(whole: TokenExample, fitted: TokenExample) -> TokenExample:
    """The same for an example as it was before it was cut."""
    if whole.places == fitted.places:
        return whole
    return select_replies(whole, [_places(whole).index(place) for place in fitted.places], fitted.comparisons)


def select_replies(tokens: TokenExample, kept: Sequence[int], comparisons: tuple[Comparison, ...]) -> TokenExample:
    return replace(
        tokens,
        replies=_at(tokens.replies, kept),
        masks=_at(tokens.masks, kept),
        rewinds=_at(tokens.rewinds, kept),
        images=tokens.images and _at(tokens.images, kept),
        comparisons=comparisons,
        places=_at(_places(tokens), kept),
    )


def _places(tokens: TokenExample) -> Sequence[int]:
    return tokens.places or range(len(tokens.replies))


def _at(values: Sequence[T], indices: Sequence[int]) -> tuple[T, ...]:
    return tuple(values[index] for index in indices)
