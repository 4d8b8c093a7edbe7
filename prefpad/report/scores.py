"""The records of `prefpad score`."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from itertools import islice
from typing import Any, NamedTuple

import numpy as np

from prefpad.core.groups import Group, groups_of
from prefpad.data import Source
from prefpad.data.layout import lookup
from prefpad.data.records import DataKind
from prefpad.data.repeats import Identity
from prefpad.data.values import is_blank, quoted
from prefpad.encode.encoder import EncodedExample
from prefpad.encode.groups import select_replies
from prefpad.encode.saved import RunMethod
from prefpad.encode.settings import Frame
from prefpad.errors import PrefPadError
from prefpad.objectives.pairs import top_credit
from prefpad.report.estimates import subset_name
from prefpad.report.measures import part_lengths
from prefpad.training.saved import SavedModelScorer


class ScoredExample(NamedTuple):
    """`record` is the line of JSON."""

    record: dict[str, Any]
    item: EncodedExample
    identity: Identity
    best_first: float | None = None  # the credit of a whole group, on its first pair


def check_column(source: Source, column: str) -> None:
    """Reads only as far as the first row that fills the column."""
    names: dict[str, None] = {}
    for row in source.rows():
        if not is_blank(lookup(row.values, column)):
            return
        names = names or dict.fromkeys(row.values)
    raise PrefPadError(f'No row of {source.name} has a "{column}". Give --by one of {quoted(names) or "its columns"}.')


def score_pairs(
    encoded: Iterable[EncodedExample],
    judges: Sequence[SavedModelScorer],
    frame: Frame,
    method: RunMethod | None,
    batch_size: int,
    by: str | None,
) -> Iterator[ScoredExample]:
    """Each example, in order. `judges` holds the model, and then its reference if that is separate.

    `method` says how log-probs become rewards, and is None for a reward model.
    """
    judge = judges[0]
    generates = judges[0].head.generates
    remaining = iter(encoded)
    while batch := list(islice(remaining, batch_size)):
        starts = generates and batch[0].fitted.kind is not DataKind.SUPERVISED  # as in training
        groups = groups_of([item.fitted for item in batch], frame.start if starts else None, judge.images)
        lengths = [_scored_tokens(group) for group in groups]
        weights = _token_weights(lengths, method)
        found = {"logp" if generates else "reward": judge.score(groups, weights=weights)}
        if method and method.reference is None:
            counts = np.concatenate(lengths).clip(min=1)
            found["reward"] = method.beta * found["logp"] / (counts if method.per_token else 1)
        elif method and (len(judges) > 1 or judge.adapted):
            found["ref_logp"] = judges[-1].score(groups, without_adapter=len(judges) == 1, weights=weights)
            found["reward"] = method.beta * (found["logp"] - found["ref_logp"])
        ends = np.cumsum([group.replies for group in groups])
        for item, group, end in zip(batch, groups, ends, strict=True):
            scores = {name: values[end - group.replies : end] for name, values in found.items()}
            yield from _of_group(item, scores, by) if item.fitted.comparisons else [_scored(item, scores, by)]


def _of_group(item: EncodedExample, scores: dict[str, np.ndarray], by: str | None) -> Iterator[ScoredExample]:
    """Each comparison as a pair. The best replies are those that none beats, and a tie for the top is shared."""
    comparisons = item.fitted.comparisons
    rewards = scores["reward" if "reward" in scores else "logp"]
    credit = top_credit(rewards, np.isin(np.arange(len(rewards)), [each.worse for each in comparisons]))
    for number, each in enumerate(comparisons):
        sides = [each.better, each.worse]
        whole = select_replies(item.whole, sides, ())
        fitted = whole if item.fitted is item.whole else select_replies(item.fitted, sides, ())
        text = item.example and replace(
            item.example, replies=tuple(item.example.replies[at] for at in sides), comparisons=()
        )
        pair = replace(item, whole=whole, fitted=fitted, example=text)
        scored = _scored(pair, {name: values[sides] for name, values in scores.items()}, by)
        yield scored if number else scored._replace(best_first=credit)


def _scored_tokens(group: Group) -> np.ndarray:
    """Their number in each reply."""
    return np.bincount([each.reply for each in group.samples], [len(each.targets) for each in group.samples]).astype(
        int
    )


def _token_weights(lengths: list[np.ndarray], method: RunMethod | None) -> np.ndarray | None:
    """With `ld_alpha`, the tokens by which a reply is longer than its group's shortest count only that much."""
    if method is None or method.reference is None or (alpha := method.settings.get("ld_alpha")) is None:
        return None
    return np.concatenate([np.where(np.arange(length) < own.min(), 1.0, alpha) for own in lengths for length in own])


def _scored(item: EncodedExample, found: dict[str, np.ndarray], by: str | None) -> ScoredExample:
    scores = {name: values.tolist() for name, values in found.items()}
    tokens = item.fitted
    origin = item.fitted.origin
    if not np.isfinite(list(scores.values())).all():
        raise PrefPadError(f"{origin}: the score is not finite. Use --dtype bfloat16 or float32.")
    record: dict[str, Any] = {"source": origin.source, origin.unit: origin.number}
    prompt, *lengths = part_lengths(tokens)
    if tokens.kind is DataKind.SUPERVISED:
        (logp,) = scores["logp"]
        count = sum(len(targets) for _, targets in tokens.samples(0))
        record |= {"logp": logp, "scored_tokens": count, "loss": -logp / max(count, 1), "length": lengths[0]}
    elif tokens.label is None:
        record |= _of_pair(scores) | {"chosen_length": lengths[0], "rejected_length": lengths[1]}
    else:
        record |= _of_reply(scores, tokens.label) | {"length": lengths[0]}
    record |= {"prompt_length": prompt, "cut": tokens is not item.whole}
    for name, side in zip(("images", "rejected_images"), dict.fromkeys(tokens.images), strict=False):
        record[name] = [image.file.address() for image in side]
    if by is not None:
        record["subset"] = subset_name(lookup(item.row, by))
    identity = item.whole.identity() if item.example is None else Identity.of_text(item.example)
    # `convert --scores` takes a `hash` for that of the text, and finds a record without one by its place.
    hashes = {
        "token_hash" if item.example is None else "hash": f"{identity.whole():016x}",
        "prompt_hash": f"{identity.prompt:016x}",
    }
    return ScoredExample(record | hashes, item, identity)


def _of_pair(scores: dict[str, list[float]]) -> dict[str, float]:
    chosen, rejected = scores.get("reward") or scores["logp"]
    sides = {
        f"{side}_{name}": both[at] for name, both in scores.items() for at, side in enumerate(("chosen", "rejected"))
    }
    return {**sides, "margin": chosen - rejected, "correct": chosen > rejected}


def _of_reply(scores: dict[str, list[float]], label: bool) -> dict[str, float]:
    """Only an implicit reward has a zero that divides the desirable from the undesirable."""
    fields = {"label": label, **{name: value for name, (value,) in scores.items()}}
    if "ref_logp" not in fields:
        return fields
    margin = fields["reward"] if label else -fields["reward"]
    return {**fields, "margin": margin, "correct": margin > 0}
