"""From a prompt's replies to their rewards, and from those to pairs. Memory holds one batch of prompts."""

from array import array
from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import lru_cache
from itertools import combinations, islice
from typing import NamedTuple

import numpy as np
from transformers import PretrainedConfig

from prefpad.core.groups import groups_of
from prefpad.data.counts import Notices, RowCounts
from prefpad.data.layout import NUMBERS, assign
from prefpad.data.records import CUT, FINISH_REASONS, REPLIES, SCORES, MalformedError, Text, TextExample
from prefpad.data.values import Cell, is_blank, quoted, structure
from prefpad.encode.encoder import EncodedExample, Encoder
from prefpad.engine.heads import RewardHead
from prefpad.errors import PrefPadError
from prefpad.loop.records import as_written
from prefpad.models.loading import is_classifier
from prefpad.notices import say
from prefpad.training.saved import SavedModelScorer


class ScoredReply(NamedTuple):
    """`flaw` says why the reply should be in no pair. `cut` ones may be allowed."""

    text: Text
    score: float
    tokens: int
    flaw: str | None = None
    cut: bool = False


class Ranked(NamedTuple):
    example: TextExample
    candidates: list[ScoredReply]


def reward_head(name: str, config: PretrainedConfig, label: str | None) -> RewardHead:
    """Where the labels exclude each other, a logit means something only beside the others, so we take the log-odds."""
    names = [str(config.id2label[index]) for index in range(config.num_labels)] if is_classifier(config) else []
    if len(names) < 2:
        if label is not None:
            raise PrefPadError(f"{name} gives one score, so there is no label to choose. Leave --label out.")
        return RewardHead()
    for spellings in (names, [*map(str.casefold, names)], [*map(str, range(len(names)))]):
        if label in spellings:
            exclusive = config.problem_type in (None, "single_label_classification")
            return RewardHead(spellings.index(label), exclusive)
    wrong = "" if label is None else f", and {label!r} is none of them"
    raise PrefPadError(f"{name} has the labels {quoted(names)}{wrong}. Name the one to reward with --label.")


def score_replies(
    examples: Iterable[TextExample], judge: SavedModelScorer, encoder: Encoder, counts: RowCounts, batch_size: int
) -> Iterator[Ranked]:
    """The `judge` has been prepared."""
    encoded = encoder.encode(examples, counts, keep_equal=True)
    while batch := list(islice(encoded, batch_size)):
        groups = groups_of([item.fitted for item in batch], None, judge.images)
        scores = iter(judge.score(groups).tolist())
        for item, group in zip(batch, groups, strict=True):
            assert item.example is not None
            yield Ranked(item.example, list(_candidates(item, list(islice(scores, group.replies)))))


def _candidates(item: EncodedExample, scores: list[float]) -> Iterator[ScoredReply]:
    example = item.example
    first = dict[bytes, int]()
    assert example is not None
    if not np.isfinite(scores).all():
        raise PrefPadError(f"{example.origin}: a score is not finite. Use --dtype bfloat16 or float32.")
    for at, reason in enumerate(_finish_reasons(example)):
        text = example.replies[at]
        whole = item.whole.replies[at]
        original = first.setdefault(item.fitted.replies[at].tobytes(), at)
        found = ScoredReply(text, scores[original], len(whole))  # equal replies get equal scores, whatever their batch
        if original < at or is_blank(as_written(text)):
            yield found._replace(flaw="identical reply" if original < at else "empty reply")
        elif reason == CUT or len(item.fitted.replies[at]) < len(whole):
            yield found._replace(
                flaw=f"reply cut by {'the token limit' if reason == CUT else '--max-length'}", cut=True
            )
        else:
            yield found


def _finish_reasons(example: TextExample) -> list[object]:
    reasons = example.row.get(FINISH_REASONS)
    if is_blank(reasons):
        return [None] * len(example.replies)
    with suppress(MalformedError):
        if len(found := structure(Cell(FINISH_REASONS, reasons), list) or []) == len(example.replies):
            return found
    raise PrefPadError(
        f'{example.origin}: "{FINISH_REASONS}" does not have one value for each reply. Mend or remove it.'
    )


@lru_cache(maxsize=64)
def _about_replies(names: tuple[str, ...], labelled: bool) -> list[str]:
    roles = assign(list(names), {}).roles
    kept = ("response",) if labelled else ("response", "winner", "ranks")
    judging = ("chosen", "rejected", "response", "score", "rank", "winner", *NUMBERS)
    stale = [name for role in roles if role.startswith(judging) and role not in kept for name in roles[role]]
    return [name for name in names if name in stale or (labelled and name == "completion")]


@dataclass
class Pairing:
    """Chooses each prompt's pairs, and counts what it leaves out and how often the longer reply wins."""

    all_pairs: bool = False
    min_margin: float = 0.0
    labelled: bool = False
    keep_cut: bool = False
    pairs: int = 0
    left_out: Notices = field(default_factory=Notices)
    longer_won: "array[int]" = field(default_factory=lambda: array("I"))  # for each prompt, of its `unequal` pairs
    unequal: "array[int]" = field(default_factory=lambda: array("I"))

    def examples(self, ranked: Ranked) -> Iterator[TextExample]:
        pairs = list(self._pairs(ranked))
        self.pairs += len(pairs)
        if longer := [better.tokens > worse.tokens for better, worse in pairs if better.tokens != worse.tokens]:
            self.longer_won.append(sum(longer))
            self.unequal.append(len(longer))
        for better, worse in pairs:
            if self.labelled:
                yield replace(ranked.example, replies=(better.text,), label=True)
                yield replace(ranked.example, replies=(worse.text,), label=False)
            else:
                scores = {"score_chosen": better.score, "score_rejected": worse.score}
                yield replace(ranked.example, replies=(better.text, worse.text), numbers=scores)

    def other_columns(self, example: TextExample, notices: Notices) -> dict[str, object]:
        """The columns of its row, less those that a reader would take for the new replies or for their scores."""
        stale = _about_replies(tuple(example.row), self.labelled)
        if named := [name for name in stale if name not in (REPLIES, SCORES)]:
            notices.once("stale", f"The pairs leave out {quoted(named)}, which would be read as part of them.", say)
        return {name: value for name, value in example.row.items() if name not in (*stale, FINISH_REASONS)}

    def _pairs(self, ranked: Ranked) -> Iterator[tuple[ScoredReply, ScoredReply]]:
        usable = []
        origin = ranked.example.origin
        for found in sorted(ranked.candidates, key=lambda found: -found.score):
            if found.flaw and not (found.cut and self.keep_cut):
                self.left_out.add(found.flaw, origin)
            else:
                usable.append(found)
        if len(usable) < 2:
            self.left_out.add("prompt with fewer than two replies left", origin)
        # From both ends inward, which gives each reply at most one label.
        pairs: Iterable[tuple[ScoredReply, ScoredReply]] = zip(usable[: len(usable) // 2], usable[::-1], strict=False)
        if not self.all_pairs:
            pairs = islice(pairs, 1)
        elif not self.labelled:
            pairs = combinations(usable, 2)
        for better, worse in pairs:
            if better.score == worse.score:
                self.left_out.add("tie", origin)
            elif better.score - worse.score < self.min_margin:
                self.left_out.add(f"pair with a margin below {self.min_margin:g}", origin)
            else:
                yield better, worse
