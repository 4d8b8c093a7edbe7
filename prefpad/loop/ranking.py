"""From a prompt's replies to their scores, and from those to what is trained on. Memory holds one batch of prompts."""

import json
import math
from collections import Counter
from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass, field, replace
from itertools import combinations, islice
from pathlib import Path
from typing import NamedTuple

from prefpad.data.counts import Notices, counted
from prefpad.data.records import (
    CUT,
    FINISH_REASONS,
    KEEP_CUT,
    REPLIES,
    REWARD_MODEL,
    SCORES,
    MalformedError,
    Text,
    TextExample,
    is_finished,
)
from prefpad.data.storage import Record
from prefpad.data.values import Cell, is_blank, structure
from prefpad.encode.chat.forms import spelled
from prefpad.errors import PrefPadError
from prefpad.loop.graders import Grade, Grader, OwnScores
from prefpad.loop.records import as_written, candidates_record
from prefpad.notices import say, warn

EMPTY = "empty reply"
IDENTICAL = "identical reply"
_BIASED = 0.6
_Z = 1.959964


class ScoredReply(NamedTuple):
    """`flaw` says why the reply is not trained on. A reply with no flaw has a score."""

    text: Text
    score: float | None
    length: int
    flaw: str | None


class Ranked(NamedTuple):
    example: TextExample
    replies: list[ScoredReply]

    def record(self, others: Record, folder: Path | None, grader: Grader, *, keep_cut: bool) -> Record:
        """A row of `rank --scores`."""
        own: Record = {REPLIES: [as_written(reply.text) for reply in self.replies]}
        if any(reasons := _finish_reasons(self.example)):
            own[FINISH_REASONS] = reasons
        own |= {SCORES: [reply.score for reply in self.replies], REWARD_MODEL: grader.described}
        if keep_cut or is_finished(CUT, self.example.row):
            own[KEEP_CUT] = True
        return candidates_record(self.example, others, folder, **own)


def flaws(example: TextExample, *, keep_cut: bool) -> list[str | None]:
    """For each reply, why it is left out, whatever the grader."""
    seen = set()
    found: list[str | None] = []
    for reply, reason in zip(example.replies, _finish_reasons(example), strict=True):
        words = as_written(reply)
        key = words if isinstance(words, str) else json.dumps(words, sort_keys=True, default=str)
        if not (is_finished(reason, example.row) or (keep_cut and reason == CUT)):
            found.append("reply cut by the token limit" if reason == CUT else f'unfinished reply ("{reason!s:.30}")')
        elif is_blank(words):
            found.append(EMPTY)
        else:
            found.append(IDENTICAL if key in seen else None)
            seen.add(key)
    return found


def comparable(example: TextExample, left_out: Notices, *, keep_cut: bool) -> TextExample | None:
    """With only its finished replies that have scores. An empty or repeated one says something of its model too."""
    scores = OwnScores.of(example)
    kept = []
    for at, flaw in enumerate(flaws(example, keep_cut=keep_cut)):
        if flaw not in (None, EMPTY, IDENTICAL) or scores[at] is None:
            left_out.add(flaw if flaw and scores[at] is not None else "reply without a score", example.origin)
        else:
            kept.append(at)
    replies = tuple(example.replies[at] for at in kept)
    return replace(example, replies=replies, scores=tuple(scores[at] for at in kept)) if kept else None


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


def rank_replies(
    examples: Iterable[TextExample], grader: Grader, batch_size: int, *, keep_cut: bool
) -> Iterator[Ranked]:
    examples = iter(examples)
    while batch := list(islice(examples, batch_size)):
        for example, grades in zip(batch, grader.grade(batch), strict=True):
            parts = zip(example.replies, grades, flaws(example, keep_cut=keep_cut), strict=True)
            yield Ranked(example, [_scored(reply, grade, flaw, keep_cut) for reply, grade, flaw in parts])


def _scored(reply: Text, grade: Grade, flaw: str | None, keep_cut: bool) -> ScoredReply:
    if grade.score is None or (flaw is None and not keep_cut):
        flaw = grade.remark
    return ScoredReply(reply, grade.score, grade.tokens or len(spelled(reply)), flaw)


@dataclass
class PassRates:
    """For rewards of 0 and 1. Only an answer that was finished solves its prompt."""

    outcomes: Counter[tuple[int, int]] = field(default_factory=Counter)  # prompts, by their right and graded replies
    is_binary: bool = True
    unfinished: int = 0  # replies that were graded right
    ungraded: Notices = field(default_factory=Notices)

    def add(self, ranked: Ranked) -> None:
        graded = [reply for reply in ranked.replies if reply.score is not None]
        for reply in ranked.replies:
            if reply.score is None:
                self.ungraded.add(str(reply.flaw), ranked.example.origin)
        self.is_binary = self.is_binary and all(reply.score in (0, 1) for reply in graded)
        if graded:
            right = [reply for reply in graded if reply.score == 1]
            solving = sum(reply.flaw in (None, IDENTICAL) for reply in right)
            self.unfinished += len(right) - solving
            self.outcomes[solving, len(graded)] += 1

    def describe(self) -> str:
        if not self.is_binary or not self.outcomes:
            return ""
        prompts = self.outcomes.total()
        first = sum(count * right / graded for (right, graded), count in self.outcomes.items()) / prompts
        by_all = sum(count for (right, graded), count in self.outcomes.items() if right == graded)
        by_none = sum(count for (right, _), count in self.outcomes.items() if not right)
        sizes = {graded for _, graded in self.outcomes}
        k = f"{max(sizes)}" if len(sizes) == 1 else f"K, with K from {min(sizes)} to {max(sizes)},"
        text = f"pass@1 is {first:.1%}" + ("" if sizes == {1} else f" and pass@{k} is {1 - by_none / prompts:.1%}")
        text += f". Of {counted(prompts, 'prompt')}, all replies solve {by_all:,}, and none solves {by_none:,}."
        return text + (f" {self.unfinished:,} unfinished or empty replies count as wrong." if self.unfinished else "")


@dataclass
class Pairing:
    """Chooses what each prompt gives to training, and counts what it leaves out and how often the longer reply wins.

    Pairs are written as they are or as `labelled` replies, unless only the `best` reply is.
    """

    all_pairs: bool = False
    most: int | None = None  # of a prompt's pairs; it implies `all_pairs`
    min_margin: float = 0.0
    min_score: float | None = None
    labelled: bool = False
    best: bool = False
    written: int = 0
    left_out: Notices = field(default_factory=Notices)
    lengths: Counter[tuple[int, int]] = field(default_factory=Counter)  # prompts, by pairs won by the longer, of all

    @property
    def noun(self) -> str:
        return "best replies" if self.best else "labelled replies" if self.labelled else "pairs"

    def examples(self, ranked: Ranked) -> list[TextExample]:
        example = ranked.example
        usable = []
        for reply in ranked.replies:
            if reply.flaw:
                self.left_out.add(reply.flaw, example.origin)
            else:
                usable.append(reply)
        usable.sort(key=lambda reply: -_score(reply))
        if self.best:
            found = self._best(usable, ranked)
        else:
            found = [each for pair in self._pairs(usable, example) for each in self._of_pair(example, *pair)]
        self.written += len(found)
        return found

    def tell_length_bias(self) -> None:
        """A prompt's pairs may stand or fall together, so chance is judged by the number of prompts."""
        if not (prompts := self.lengths.total()):
            return
        pairs = sum(count * unequal for (_, unequal), count in self.lengths.items())
        share = sum(count * won for (won, _), count in self.lengths.items()) / pairs
        by_prompt = sum(count * won / unequal for (won, unequal), count in self.lengths.items()) / prompts
        say(f"The longer reply won {share:.0%} of the {pairs:,} pairs whose replies differ in length.")
        if max(share, 1 - share) >= _BIASED and abs(by_prompt - 0.5) > _Z * 0.5 / math.sqrt(prompts):
            longer = "longer" if share > 0.5 else "shorter"
            warn(f"That suggests a length bias in the grader. Training on these pairs will make replies {longer}.")

    def _of_pair(self, example: TextExample, better: ScoredReply, worse: ScoredReply) -> list[TextExample]:
        if self.labelled:
            return [replace(example, replies=(reply.text,), label=reply is better) for reply in (better, worse)]
        scores = {"score_chosen": _score(better), "score_rejected": _score(worse)}
        return [replace(example, replies=(better.text, worse.text), numbers=scores)]

    def _best(self, usable: list[ScoredReply], ranked: Ranked) -> list[TextExample]:
        """Where rewards are 0 or 1, a reply with 0 is wrong, even if no other is right."""
        if not usable:
            reason = "prompt with no reply left"
        elif self.min_score is not None and _score(usable[0]) < self.min_score:
            reason = f"prompt whose best score is below {self.min_score:g}"
        elif self.min_score is None and not usable[0].score and all(r.score in (0, 1, None) for r in ranked.replies):
            reason = "prompt that no reply solves"
        else:
            return [replace(ranked.example, replies=(usable[0].text,))]
        self.left_out.add(reason, ranked.example.origin)
        return []

    def _pairs(self, usable: list[ScoredReply], example: TextExample) -> list[tuple[ScoredReply, ScoredReply]]:
        if len(usable) < 2:
            self.left_out.add("prompt with fewer than two replies left", example.origin)
        # From both ends inward, which uses each reply once, and gives it at most one label. Any others come after.
        last = len(usable) - 1
        places = [(at, last - at) for at in range(len(usable) // 2)]
        if not (self.all_pairs or self.most):
            places = places[:1]
        elif not self.labelled:
            others = (pair for pair in combinations(range(len(usable)), 2) if sum(pair) != last)
            places += sorted(others, key=lambda pair: _score(usable[pair[1]]) - _score(usable[pair[0]]))
        pairs: list[tuple[ScoredReply, ScoredReply]] = []
        for better, worse in ((usable[first], usable[second]) for first, second in places):
            if better.score == worse.score:
                self.left_out.add("tie", example.origin)
            elif _score(better) - _score(worse) < self.min_margin:
                self.left_out.add(f"pair with a margin below {self.min_margin:g}", example.origin)
            elif self.min_score is not None and _score(better) < self.min_score:
                self.left_out.add(f"pair whose better score is below {self.min_score:g}", example.origin)
            elif len(pairs) == self.most:
                self.left_out.add(f"pair beyond --max-pairs {self.most}", example.origin)
            else:
                pairs.append((better, worse))
        if longer := [better.length > worse.length for better, worse in pairs if better.length != worse.length]:
            self.lengths[sum(longer), len(longer)] += 1
        return pairs


def _score(reply: ScoredReply) -> float:
    assert reply.score is not None
    return reply.score
