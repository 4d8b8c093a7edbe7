"""Rows as `prefpad sample` and `prefpad rank` take them: a prompt with any number of replies, none of them judged."""

from collections.abc import Iterator
from dataclasses import replace

from prefpad.data.counts import RowCounts
from prefpad.data.records import TextExample, Wanted
from prefpad.data.source import Source

OF_REPLIES = REPLIES, FINISH_REASONS, SCORES, REWARD_MODEL = "replies", "finish_reasons", "scores", "reward_model"
CUT = "length"  # the finish reason of a reply that hit the token limit


def read_candidates(source: Source, counts: RowCounts, *, replies: bool) -> Iterator[TextExample]:
    """One example for each usable prompt. `counts.used` names the columns that went into it."""
    for example in source.examples(counts, wanted=Wanted.REPLIES if replies else Wanted.PROMPTS):
        yield replace(example, replies=example.replies if replies else (), rejected_images=None)
