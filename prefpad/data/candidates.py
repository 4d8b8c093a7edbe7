"""Rows as `prefpad sample` and `prefpad rank` read them: a prompt with any number of replies, none of them judged."""

import re
from collections.abc import Callable, Iterator, Mapping
from dataclasses import replace
from functools import partial
from pathlib import Path

from prefpad.data.contests import MISSING_REPLY, unjudged
from prefpad.data.counts import RowCounts
from prefpad.data.files import _text, unpacked
from prefpad.data.layout import PROMPT_ROLES, DataLayout, Values, assign
from prefpad.data.media import as_parts
from prefpad.data.messages import turn
from prefpad.data.pairs import outcomes, with_layouts, with_row_settings
from prefpad.data.prompts import NO_PROMPT, three_parts
from prefpad.data.recognition import layout_of
from prefpad.data.records import MalformedError, Origin, Row, Text, TextExample, UnusableError
from prefpad.data.source import Source
from prefpad.data.storage import JSON_COLUMNS, Record
from prefpad.data.table_rows import lines_of
from prefpad.data.values import is_blank, is_missing, quoted
from prefpad.errors import PrefPadError

OF_REPLIES = REPLIES, FINISH_REASONS, SCORES, REWARD_MODEL = "replies", "finish_reasons", "scores", "reward_model"
CUT = "length"  # the finish reason of a reply that hit the token limit

_ASKING = (*PROMPT_ROLES, *JSON_COLUMNS, "images", "videos", "audios")
_FENCE = re.compile(r"```\w*")  # around a list that was pasted from Markdown


def read_candidates(source: Source, counts: RowCounts, *, replies: bool) -> Iterator[TextExample]:
    """One example for each usable row. `counts.used` names the columns that went into it."""
    find = partial(_layout, columns=source.columns, replies=replies)
    for row, layout in with_layouts(_rows(source, find), find, source.notices):
        counts.rows, counts.layout = counts.rows + 1, " + ".join(layout.prompt_columns) or "implicit prompt"
        roles = (*_ASKING, "responses") if replies else _ASKING
        counts.used = frozenset(name for role in roles for name in layout.roles.get(role, ()))
        try:
            example = _example(row, layout, counts, replies)
        except UnusableError as reason:
            counts.skip(str(reason), row.origin)
        except MalformedError as error:
            raise PrefPadError(f"{row.origin}: {error}") from None
        else:
            counts.examples += 1
            yield example
    if not counts.examples:
        raise counts.empty_error(source.name, noun="prompt")


def candidates_record(example: TextExample, counts: RowCounts, folder: Path | None, **own: object) -> Record:
    """A row with the prompt as TRL writes it, the `own` columns, and the others that the source had."""
    record: Record = {"prompt": as_parts(example.prompt) if example.images else example.prompt, **own}
    record |= {name: value for name in JSON_COLUMNS if (value := getattr(example, name))}
    if example.images:
        record["images"] = [image.address(folder) for image in example.images]
    others = (name for name in example.row if name not in counts.used and name not in record)
    return record | {name: None if is_missing(example.row[name]) else example.row[name] for name in others}


def as_written(reply: Text) -> Text:
    """An answer that is only words is written as text.

    >>> as_written([{"role": "assistant", "content": "Yes."}])
    'Yes.'
    """
    return reply[0]["content"] if isinstance(reply, list) and len(reply) == 1 and len(reply[0]) == 2 else reply


def _rows(source: Source, find: Callable[[list[str]], DataLayout]) -> Iterator[Row]:
    """A .txt file that opens with neither a header nor JSON has a prompt on each line."""

    def is_header(cells: list[str]) -> bool:
        try:
            return bool(find(cells))
        except MalformedError:
            return False

    for part in [replace(source, files=(path,)) for path in source.files] or [source]:
        if part.files and unpacked(part.files[0]).suffix.lower() == ".txt":
            first = next((row.values["prompt"] for row in _lines(part)), "")
            if not first.startswith(('{"', "[{")) and not is_header(first.split("\t")):
                yield from _lines(part)
                continue
        yield from part.rows(is_header)


def _lines(source: Source) -> Iterator[Row]:
    name = str(source.files[0])
    for number, line in enumerate(lines_of(_text(source.files[0], name, source.encoding or "utf-8-sig"), name), 1):
        if line.strip():
            yield Row({"prompt": line.strip()}, Origin(name, number))


def _layout(names: list[str], columns: Mapping[str, str], replies: bool) -> DataLayout:
    sampled = {"prompt", REPLIES} <= set(names)  # whatever else such a row has kept from its source
    layout = assign(names, {"responses": REPLIES, **columns}) if sampled else layout_of(names, columns)
    if not layout.prompt_columns and not layout.gives_pairs:
        raise MalformedError(f"found no prompt among {quoted(names) or 'no columns'}. Add --columns prompt=COLUMN.")
    if replies and not (layout.has("responses") or layout.labels[1:] or layout.form == "pair"):
        raise MalformedError(
            f"found no list of replies among {quoted(names)}. Make one with `prefpad sample`, or add --columns "
            "responses=COLUMN."
        )
    return layout


def _example(row: Row, layout: DataLayout, counts: RowCounts, replies: bool) -> TextExample:
    values, listed = row.values, layout.has("responses") and layout.prompt_columns
    if not listed and (layout.form == "pair" or not layout.prompt_columns):  # its replies may hold the prompt
        pair = next(outcomes([values], layout, row.origin))
        if not isinstance(pair, str):
            return replace(pair, replies=pair.replies if replies else (), numbers={}, rejected_images=None)
        if replies or not layout.prompt_columns:
            raise UnusableError(pair)
    texts = unjudged(values, layout) if replies else []
    asking = replace(layout, roles={role: layout.roles[role] for role in _ASKING if layout.has(role)}, labels=[])
    prompt = _prompt(values, asking, chat=any(isinstance(text, list) for text in texts))
    if isinstance(prompt, list) and prompt[-1]["role"] == "assistant" and not replies:
        counts.remarks.add("without the answer that their conversation ended with", row.origin)
        prompt = prompt[: max((at + 1 for at, said in enumerate(prompt) if said["role"] != "assistant"), default=0)]
    if None in texts or (replies and not texts):
        raise UnusableError(MISSING_REPLY)
    if is_blank(prompt) or _FENCE.fullmatch(prompt if isinstance(prompt, str) else prompt[-1]["content"]):
        raise UnusableError(NO_PROMPT)
    found = tuple(_reply(text, prompt) for text in texts if text is not None)
    return with_row_settings(TextExample(prompt, found, row.origin, row=values), asking)


def _prompt(values: Values, layout: DataLayout, *, chat: bool) -> Text:
    first, second = ([turn("assistant", text)] if chat else text for text in "ab")
    return three_parts(values, layout, first, second)[0]


def _reply(text: Text, prompt: Text) -> Text:
    if isinstance(text, str):
        return text if isinstance(prompt, str) else [turn("assistant", text)]
    return text[len(prompt) :] if text[: len(prompt)] == prompt else text
