"""From rows to examples.

A row that holds no preference is skipped and counted; one that cannot be read is an error.
"""

import re
from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace
from functools import lru_cache, partial
from itertools import chain, groupby, islice
from typing import Any

from prefpad.data.boundary import DIFFERENT_PROMPTS, EMPTY_REPLY
from prefpad.data.contests import MISSING_REPLY, Reply, all_replies, contest_of, row_label
from prefpad.data.counts import Notices, RowCounts
from prefpad.data.json_columns import keep_text, text_columns
from prefpad.data.layout import PROMPT_ROLES, QUESTION_ROLES, ColumnMapping, DataLayout, Values, lookup, parse_columns
from prefpad.data.media import SUCH_AS, with_images
from prefpad.data.messages import STRUCTURE_KEYS, unpack
from prefpad.data.parts import Schema, tool_schemas
from prefpad.data.prompts import NO_PROMPT, row_example
from prefpad.data.recognition import by_label, recognise
from prefpad.data.records import DataKind, MalformedError, Origin, Row, Text, TextExample, UnusableError, Wanted
from prefpad.data.values import (
    MAX_COLUMNS,
    MAX_REPLIES,
    MAX_ROW_CHARS,
    TOO_LONG,
    TOO_WIDE,
    Cell,
    is_blank,
    leaves,
    number,
    structure,
)
from prefpad.data.watch import PromptWatch
from prefpad.errors import PrefPadError

HEAD_ROWS = 100  # looked at before the first pair, so that a key missing from the first rows does not decide the layout

_FENCE = re.compile(r"```\w*")  # around a list that was pasted from Markdown
_CONVERSATION_ROLES = ("input", "prompt", "messages", "chosen", "rejected", "response")


def examples_from_rows(
    rows: Iterable[Row],
    counts: RowCounts,
    *,
    columns: ColumnMapping = None,
    notices: Notices | None = None,
    needs_pairs: bool = False,
    wanted: Wanted = Wanted.EXAMPLES,
) -> Iterator[TextExample]:
    """Yield the usable examples of any rows, and enter all rows in `counts`. The examples are all of one kind."""
    notices = notices or Notices()
    mapping = parse_columns(columns)
    current = None
    reasons: dict[str, str] = {}  # images with the same fault are counted together, and the first is named
    find = partial(recognise, columns=mapping, needs_pairs=needs_pairs, wanted=wanted)
    for group, layout in _by_prompt(_with_layouts(iter(rows), find, notices)):
        if layout is not current:
            if current and current.kind is not layout.kind:
                raise PrefPadError(
                    f"{group[0].origin}: this row's columns make pairs ({layout.describe()}), but the rows before it "
                    "are unpaired. Put each kind in its own file."
                )
            current = layout
            watch = PromptWatch(layout, notices)
            counts.layout = layout.describe()
            counts.kind = layout.kind
            counts.used = layout.used
            if wanted is Wanted.EXAMPLES and layout.ignores_label and mapping.keys().isdisjoint(("scores", "ranks")):
                label = layout.roles["winner"][0]
                notices.once(
                    "unused label",
                    f'{group[0].origin}: "{label}" is not used, as neighbouring rows are paired by their scores. To '
                    f"read the data as unpaired, set `columns` to label={label}.",
                )
        counts.rows += len(group)
        for example in outcomes([row.values for row in group], layout, group[0].origin):
            reason = example if isinstance(example, str) else _flaw(example, layout)
            if reason:
                counts.skip(reasons.setdefault(reason.partition(SUCH_AS)[0], reason), group[0].origin)
            elif not isinstance(example, str):
                watch.check(example)
                for mend in example.mends:
                    counts.remarks.add(mend, example.origin)
                counts.examples += 1
                yield example


def example_from_row(values: Values, origin: Origin, *, needs_pairs: bool = False) -> TextExample:
    """The example of a row that cannot be dropped, as in a collator. Empty and identical replies are let through."""
    try:
        layout, watch = _layout_of(tuple(values), needs_pairs)
    except MalformedError as error:
        raise PrefPadError(f"{origin}: {error}") from None
    row = Row(dict(values), origin)
    values = keep_text(row, text_columns([row], layout), watch.notices).values
    example, *more = outcomes([values], layout, origin)
    if more or isinstance(example, str):
        cause = "the row holds more than two replies" if more else example
        cleaner = "`load_pairs`" if layout.gives_pairs else "`prefpad convert`"
        raise PrefPadError(
            f"{origin}: {cause}. Pass the data through {cleaner}, which gives one usable {layout.kind.noun} a row."
        )
    watch.check(example)
    return example


@lru_cache(maxsize=64)
def _layout_of(names: tuple[str, ...], needs_pairs: bool) -> tuple[DataLayout, PromptWatch]:
    layout = recognise(dict.fromkeys(names), {} if needs_pairs else by_label(names, {}), needs_pairs=needs_pairs)
    return layout, PromptWatch(layout, Notices())


def _with_layouts(
    rows: Iterator[Row], find: Callable[[Values], DataLayout], notices: Notices
) -> Iterator[tuple[Row, DataLayout]]:
    """Each row with the layout of all columns seen so far, so that a missing key reads as a null does in a table."""
    head = list(islice(rows, HEAD_ROWS))
    names = dict.fromkeys(name for row in head for name in row.values)
    layout = None
    for row in chain(head, rows):
        if layout is None or not row.values.keys() <= names.keys():
            names.update(dict.fromkeys(row.values))
            try:
                if len(names) > MAX_COLUMNS:
                    raise MalformedError(TOO_WIDE)
                layout = find(names | head[0].values)
                textual = text_columns([*head, row], layout)
            except MalformedError as error:
                raise PrefPadError(f"{row.origin}: {error}") from None
        yield keep_text(row, textual, notices), layout


def _by_prompt(rows: Iterator[tuple[Row, DataLayout]]) -> Iterator[tuple[list[Row], DataLayout]]:
    """Each row alone, or, where each reply has its own row, the neighbours that share a prompt."""

    def prompt(found: tuple[Row, DataLayout]) -> list[object] | None:
        row, layout = found
        if layout.form != "row a reply" or layout.wanted is Wanted.PROMPTS:
            return None
        roles = (*PROMPT_ROLES, "context", "images")
        return [lookup(row.values, name) for role in roles for name in layout.roles.get(role, ())]

    for shared, run in groupby(rows, prompt):
        while group := list(islice(run, 1 if shared is None else MAX_REPLIES + 1)):
            yield [row for row, _ in group], group[-1][1]


def outcomes(rows: list[Values], layout: DataLayout, origin: Origin) -> Iterator[TextExample | str]:
    """An example, or the reason why there is none, for each comparison that the rows hold."""
    values = rows[0]
    is_header = (isinstance(values.get(name), str) and values[name] == name for name in layout.used & values.keys())
    try:
        if next(is_header, False) and all(is_header):
            yield "repeated header"
        elif layout.wanted is not Wanted.EXAMPLES:
            yield _unjudged(rows, layout, origin)
        elif layout.kind is DataKind.UNPAIRED:
            yield _example(values, layout, all_replies(rows, layout), origin, label=row_label(values, layout))
        else:
            replies, found = contest_of(rows, layout)
            for each in found:
                yield (
                    each
                    if isinstance(each, str)
                    else _pair(replies[each.better], replies[each.worse], values, layout, origin)
                )
    except UnusableError as reason:
        yield str(reason)
    except MalformedError as error:
        raise PrefPadError(f"{origin}: {error}") from None


def _unjudged(rows: list[Values], layout: DataLayout, origin: Origin) -> TextExample:
    """The replies are read for a prompt too, as they may hold part of it. But it can do without them."""
    try:
        return _example(rows[0], layout, all_replies(rows, layout), origin)
    except (UnusableError, MalformedError):
        if layout.wanted is Wanted.REPLIES or not layout.has("history", "input", *QUESTION_ROLES):
            raise
        return _example(rows[0], layout, [], origin)


def _pair(better: Reply, worse: Reply, values: Values, layout: DataLayout, origin: Origin) -> TextExample | str:
    if better.text is None or worse.text is None:
        return MISSING_REPLY
    found = {"score_chosen": better.score, "score_rejected": worse.score}
    for role in ("margin", "ref_chosen_logps", "ref_rejected_logps"):
        if cell := layout.cell(values, role):
            found[role] = number(cell)
    numbers = {name: value for name, value in found.items() if value is not None}
    try:
        return _example(values, layout, [better.text, worse.text], origin, numbers=numbers)
    except UnusableError as reason:
        return str(reason)


def _example(values: Values, layout: DataLayout, replies: list[Text], origin: Origin, **judgment: Any) -> TextExample:
    """These replies with the row's prompt, tools, options for the template, and images."""
    example = row_example(values, layout, replies, origin)
    tools = _tools(values, layout)
    cell = layout.cell(values, "chat_template_kwargs")
    example = replace(example, tools=tools, chat_template_kwargs=cell and structure(cell, dict), **judgment)
    return with_images(example, layout)


def _tools(values: Values, layout: DataLayout) -> list[Schema] | None:
    """The row's `tools`, or else those that stand beside the `messages` of its prompt or its replies."""
    if (cell := layout.cell(values, "tools")) and (tools := tool_schemas(cell)):
        return tools
    found = []
    for role in layout.roles:
        cell = layout.cell(values, role) if role.partition("_")[0] in _CONVERSATION_ROLES else None
        if cell and isinstance(request := unpack(cell), dict):
            found.append(tool_schemas(Cell(f"{cell.column}.tools", request.get("tools"))))
    first = next(filter(None, found), None)
    if any(tools not in (None, first) for tools in found):
        raise UnusableError(DIFFERENT_PROMPTS)
    return first


def _flaw(example: TextExample, layout: DataLayout) -> str | None:
    """Why a well-formed example would teach nothing, or could not be tokenized."""
    prompt = example.prompt
    replies = () if layout.wanted is Wanted.PROMPTS else example.replies
    if layout.wanted is not Wanted.EXAMPLES:  # `rank` counts the flaws of single replies
        if is_blank(prompt) or _FENCE.fullmatch(prompt if isinstance(prompt, str) else prompt[-1]["content"]):
            return NO_PROMPT
    elif any(map(_is_empty, replies)):
        return EMPTY_REPLY
    elif len(replies) == 2 and replies[0] == replies[1] and not example.rejected_images:
        return "identical replies"
    turns = [message for text in (prompt, *replies) if isinstance(text, list) for message in text]
    if any(message["role"] == "user" and is_blank(message["content"]) for message in turns):
        return "empty user turn"
    if isinstance(prompt, list) and any(message["role"] == "assistant" and _is_empty([message]) for message in prompt):
        return "empty assistant turn in the prompt"
    parts = leaves([prompt, *replies, example.tools, example.chat_template_kwargs], keys=True)
    text = "".join(part for part in parts if isinstance(part, str))
    try:
        text.isascii() or text.encode()
    except UnicodeEncodeError:
        return "broken Unicode character"
    if len(text) > MAX_ROW_CHARS:
        raise PrefPadError(f"{example.origin}: {TOO_LONG}. Shorten or remove it.")
    return None


def _is_empty(reply: Text) -> bool:
    if isinstance(reply, str):
        return is_blank(reply)
    answers = (message for message in reply if message["role"] == "assistant")
    return all(is_blank(value) for message in answers for key, value in message.items() if key not in STRUCTURE_KEYS)
