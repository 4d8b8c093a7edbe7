"""What a sampler is asked for and gives back, and the rows that `sample` and `rank --scores` write."""

from dataclasses import dataclass, replace
from functools import lru_cache
from pathlib import Path
from typing import NamedTuple

from xxhash import xxh3_64_intdigest

from prefpad.data.boundary import as_turns
from prefpad.data.counts import Notices, RowCounts
from prefpad.data.images import IMAGE
from prefpad.data.json_columns import WHOLE_TEXTS
from prefpad.data.layout import NUMBERS, assign
from prefpad.data.media import as_parts
from prefpad.data.messages import spells_messages, turn
from prefpad.data.records import FINISH_REASON, KEEP_CUT, OF_REPLIES, REWARD_MODEL, Text, TextExample
from prefpad.data.repeats import Identity
from prefpad.data.storage import JSON_COLUMNS, Record
from prefpad.data.values import is_missing, quoted, squash
from prefpad.encode.encoder import SYSTEM_ROLES, Encoder
from prefpad.encode.plain import after_system_prompt, continues
from prefpad.encode.tokens import kind_of_ids
from prefpad.notices import say

PROMPT_HASH = "prompt_hash"  # the column that identifies a prompt as it was read, where the model saw it otherwise
_ABOUT_SAMPLES = (*OF_REPLIES, KEEP_CUT)


@dataclass(frozen=True)
class Sampling:
    n: int
    max_new_tokens: int
    temperature: float
    top_p: float
    seed: int

    def seed_for(self, *place: int) -> int:
        """A seed that depends on nothing that came before, so that a resumed run draws what the unbroken one would."""
        return xxh3_64_intdigest(repr((self.seed, *place)).encode()) >> 34


class Drawn(NamedTuple):
    """The replies to the prompt with this `number` in its source, counted from 0."""

    number: int
    replies: list[Text]
    finish_reasons: list[str]


@dataclass(frozen=True)
class Prompting:
    """Turns a prompt as it was read into the one that the model sees, so that no later command needs these settings."""

    as_chat: bool
    system_prompt: str | None
    encoder: Encoder | None  # a server has its own

    def apply(self, example: TextExample, remarks: Notices) -> TextExample:
        prompt = self._prompt(example, remarks)
        row = dict(example.row)
        if prompt != example.prompt:
            row[PROMPT_HASH] = f"{prompt_key(example):016x}"
        return replace(example, prompt=prompt, replies=(), rejected_images=None, row=row)

    def _prompt(self, example: TextExample, remarks: Notices) -> Text:
        prompt = example.prompt
        system = self.system_prompt
        if isinstance(prompt, str):
            if self._is_written_out(prompt, example):
                if system or self.as_chat:
                    remarks.add("already rendered by a template, so left as it is", example.origin)
                return prompt
            if not (self.as_chat or (example.images and (not self.encoder or self.encoder.renderer.templated))):
                return after_system_prompt(prompt, system)
            prompt = as_turns(prompt if IMAGE in prompt else IMAGE * len(example.images) + prompt)
        if system and prompt[0]["role"] in SYSTEM_ROLES:
            remarks.add("kept their own system message in place of `system_prompt`", example.origin)
        elif system:
            return [turn("system", system), *prompt]
        return prompt

    def _is_written_out(self, prompt: str, example: TextExample) -> bool:
        """Whether a plain prompt has the model's own markers, or its image token, already."""
        if self.encoder is None:
            return False
        images = self.encoder.images
        has_token = bool(example.images and images and images.placeholder in prompt)
        return self.encoder.renderer.is_rendered(prompt) or (has_token and not self.as_chat)


def prompt_key(example: TextExample) -> int:
    """Equal for the rows that were sampled for one prompt, whatever the system prompt and the chat setting."""
    try:
        return int(example.row[PROMPT_HASH], 16)
    except (KeyError, TypeError, ValueError):
        return Identity.of_text(replace(example, replies=("", ""))).prompt


def candidates_record(example: TextExample, others: Record, folder: Path | None, **own: object) -> Record:
    """A row with the prompt as TRL writes it, the `own` columns, and the `others` of its source."""
    record: Record = {"prompt": as_parts(example.prompt) if example.images else example.prompt, **own}
    record |= {name: value for name in JSON_COLUMNS if (value := getattr(example, name))}
    if example.images:
        record["images"] = [image.address(folder) for image in example.images]
    return record | {name: value for name, value in others.items() if name not in record}


def other_columns(example: TextExample, counts: RowCounts, notices: Notices | None, *, single: bool = False) -> Record:
    """The columns to pass on: not the prompt's, nor any that a reader would take for new replies or their scores.

    `single` is for a row that will hold one reply.
    """
    stale = _about_replies(tuple(example.row), single)
    if not isinstance(example.row.get(REWARD_MODEL, ""), str):  # in verl's data sets, it holds the ground truth
        stale = [name for name in stale if name != REWARD_MODEL]
    if notices and (named := [name for name in stale if name not in _ABOUT_SAMPLES]):
        notices.once("stale", f"The output leaves out {quoted(named)}, which would be read as about its replies.", say)
    kept = (name for name in example.row if name not in counts.used and name not in stale)
    return {name: None if is_missing(example.row[name]) else example.row[name] for name in kept}


def continued_mark(example: TextExample) -> Record:
    """Keeps a plain prompt that was continued from passing for a question, which would get the chat template."""
    return {WHOLE_TEXTS: True} if isinstance(example.prompt, str) and not continues(example) else {}


@lru_cache(maxsize=64)
def _about_replies(names: tuple[str, ...], single: bool) -> list[str]:
    roles = assign(list(names), {}).roles
    kept = ("response",) if single else ("response", "winner")  # either may hold the answer that a grader needs
    judging = ("chosen", "rejected", "response", "score", "rank", "winner", "votes", "probability", *NUMBERS)
    stale = {name for role in roles if role.startswith(judging) and role not in kept for name in roles[role]}
    stale |= {*_ABOUT_SAMPLES, FINISH_REASON, "input_ids"}
    stale |= {name for name in names if kind_of_ids({"prompt_ids": (), name: ()})}  # training prefers ids to text
    if single:  # it prefers a `response` to the `completion` too
        stale |= {name for name in names if squash(name) in ("response", "completion")}
    return [name for name in names if name in stale]


def as_written(reply: Text) -> Text:
    """An answer that is only words is written as text, unless that would be read as messages.

    >>> as_written([{"role": "assistant", "content": "Yes."}])
    'Yes.'
    """
    if isinstance(reply, str) or len(reply) != 1 or len(reply[0]) != 2 or spells_messages(reply[0]["content"]):
        return reply
    return reply[0]["content"]
