"""Model-written pairs with tools, reasoning and several turns, and a tokenizer for each of TRL's templates."""

import re

from prefpad.data import examples_from_rows
from prefpad.data.counts import RowCounts
from prefpad.data.records import Origin, Row
from prefpad.encode.encoder import Encoder
from prefpad.encode.settings import EncodeSettings
from tests.encode.samples import TOOLS, ids_of, trl_template
from tests.tiny import tiny_tokenizer

_CONTROL_TOKEN = re.compile(r"<[|｜][\w▁]+[|｜]?>|<\w+\|>|</?think>|</?tool_call>|<\w+_of_\w+>|\[/?[A-Z_]{4,}\]")


def tokenizer_for(name):
    """The tiny tokenizer, with the template's markers and tags as special tokens."""
    template = trl_template(name)
    tokenizer = tiny_tokenizer(chat_template=template)
    tokenizer.add_tokens(sorted(set(_CONTROL_TOKEN.findall(template))), special_tokens=True)
    return tokenizer


def user(content):
    return {"role": "user", "content": content}


def answer(content="", reasoning=None, *cities):
    calls = [{"type": "function", "function": {"name": "weather", "arguments": {"city": city}}} for city in cities]
    return {"role": "assistant", "content": content, "reasoning_content": reasoning, "tool_calls": calls or None}


def result(content):
    return {"role": "tool", "content": content}


def row(prompt, chosen, rejected, tools=False, **more):
    return {"prompt": prompt, "chosen": chosen, "rejected": rejected, "tools": TOOLS if tools else None, **more}


def encode_rows(rows, encoder, *, strict=False):
    """The pairs that are kept, and the counts. A tokenizer stands for an encoder that renders each reply once."""
    encoder = encoder if isinstance(encoder, Encoder) else Encoder(encoder, EncodeSettings(None, by_turn=False))
    counts = RowCounts(strict=strict)
    numbered = (Row(values, Origin("f", line)) for line, values in enumerate(rows, 1))
    return [each.fitted for each in encoder.encode(examples_from_rows(numbered, counts), counts)], counts


def scored(pair, side, tokenizer):
    ids, mask = ids_of(pair, side), pair.masks[pair.kind.sides.index(side)]
    return tokenizer.decode((ids if mask is None else ids[mask]).tolist())


def whole(pair, side, tokenizer):
    return tokenizer.decode([*pair.prompt.tolist(), *ids_of(pair, side).tolist()])
