"""What a method takes from a prompt's replies: pairs, a labelled reply, a group, or the replies to imitate."""

import re
from collections.abc import Iterator
from dataclasses import replace
from statistics import fmean
from typing import Any

from prefpad.data.boundary import DIFFERENT_PROMPTS, EMPTY_REPLY, is_answered
from prefpad.data.contests import (
    MISSING_REPLY,
    Contest,
    Match,
    Reply,
    all_replies,
    contest_of,
    listed_replies,
    own_finish_reasons,
    own_scores,
    row_label,
    row_scores,
    row_weight,
)
from prefpad.data.layout import QUESTION_ROLES, DataLayout, Values
from prefpad.data.media import with_images
from prefpad.data.messages import STRUCTURE_KEYS, text_or_messages, turn, unpack
from prefpad.data.parts import Schema, tool_schemas
from prefpad.data.prompts import NO_PROMPT, row_example
from prefpad.data.records import (
    FINISH_REASONS,
    Comparison,
    DataKind,
    MalformedError,
    Message,
    Origin,
    Text,
    TextExample,
    UnusableError,
    Wanted,
)
from prefpad.data.values import MAX_ROW_CHARS, TOO_LONG, Cell, is_blank, is_unicode, leaves, number, structure
from prefpad.data.votes import IDENTICAL, TIE, Votes
from prefpad.errors import PrefPadError

_UNDESIRABLE = "undesirable reply"
_BEATEN = "reply that another beats"
_REPEATED = "repeated reply"
NOT_IMITATED = (_UNDESIRABLE, _BEATEN, _REPEATED)

_EMPTY_QUESTION = "empty user turn"
_BROKEN = "broken Unicode character"
_FENCE = re.compile(r"```\w*")  # around a list that was pasted from Markdown
_CONVERSATION_ROLES = ("input", "prompt", "messages", "chosen", "rejected", "response")
_WEIGHT_KEYS = ("weight", "loss_weight", "loss", "train", "training")  # by which a message opts out

Outcome = TextExample | str  # an example, or the reason why there is none


def outcomes(rows: list[Values], layout: DataLayout, origin: Origin) -> Iterator[Outcome]:
    """What one prompt's rows give. There is one row, except where each reply has its own."""
    values = rows[0]
    is_header = (isinstance(values.get(name), str) and values[name] == name for name in layout.used & values.keys())
    try:
        if next(is_header, False) and all(is_header):
            yield "repeated header"
        elif layout.wanted is not Wanted.EXAMPLES:
            yield _unjudged(rows, layout, origin)
        elif layout.kind is DataKind.SUPERVISED:
            yield from _supervised(rows, layout, origin)
        elif layout.kind is DataKind.UNPAIRED:
            yield _example(values, layout, all_replies(rows, layout), origin, label=row_label(values, layout))
        elif layout.kind is DataKind.GROUPS and layout.form != "pair" and not layout.has_votes:
            yield from _group(rows, layout, origin)
        else:
            contest = contest_of(rows, layout)
            for each in contest.outcomes:
                yield each if isinstance(each, str) else _pair(contest, each, rows, layout, origin)
    except UnusableError as reason:
        yield str(reason)
    except MalformedError as error:
        raise PrefPadError(f"{origin}: {error}") from None


def _unjudged(rows: list[Values], layout: DataLayout, origin: Origin) -> TextExample:
    """The replies are read for a prompt too, as they may hold part of it. But it can do without them."""
    try:
        if layout.wanted is Wanted.REPLIES:
            return _with_all_replies(rows, layout, origin)
        return _example(rows[0], layout, all_replies(rows, layout), origin)
    except (UnusableError, MalformedError):
        if layout.wanted is Wanted.REPLIES or not layout.has("history", "input", *QUESTION_ROLES):
            raise
        return _example(rows[0], layout, [], origin)


def _with_all_replies(rows: list[Values], layout: DataLayout, origin: Origin) -> TextExample:
    """In a list, a null or broken reply is an empty one. So the others are kept, beside their scores."""
    if layout.form == "list":
        listed = listed_replies(rows[0], layout)
        texts = [text if text is not None and is_unicode(_all_text([text])) else None for text in listed]
        if not (present := [text for text in texts if text is not None]):
            raise UnusableError(MISSING_REPLY)
        example = _example(rows[0], layout, present, origin)
        read = iter(example.replies)
        empty: Text = "" if isinstance(example.prompt, str) else [turn("assistant", "")]
        example = replace(example, replies=tuple(empty if text is None else next(read) for text in texts))
    else:
        example = _example(rows[0], layout, all_replies(rows, layout), origin)
    if any(reasons := own_finish_reasons(rows, layout)):
        example = replace(example, row={FINISH_REASONS: reasons, **example.row})
    scores = own_scores(rows, layout)
    return replace(example, scores=tuple(scores)) if len(scores) == len(example.replies) else example


def _pair(contest: Contest, match: Match, rows: list[Values], layout: DataLayout, origin: Origin) -> Outcome:
    better = contest.replies[match.better].text
    worse = contest.replies[match.worse].text
    if better is None or worse is None:
        return MISSING_REPLY
    numbers = _numbers(contest, match, rows, layout)
    try:
        return _example(rows[0], layout, [better, worse], origin, numbers=numbers)
    except UnusableError as reason:
        return str(reason)


def _numbers(contest: Contest, match: Match, rows: list[Values], layout: DataLayout) -> dict[str, float]:
    better = contest.replies[match.better].score
    worse = contest.replies[match.worse].score
    found = {"score_chosen": better, "score_rejected": worse}
    for role in ("margin", "ref_chosen_logps", "ref_rejected_logps"):
        if cell := layout.cell(rows[0], role):
            found[role] = number(cell)
    if layout.kind is DataKind.GROUPS and layout.reading.margin_from_scores:
        if better is None or worse is None:
            raise MalformedError("a reply has no score. Give each one a score, or turn `margin_from_scores` off.")
        found["margin"] = better - worse
    if layout.has("weight"):
        own = [rows[match.better], rows[match.worse]] if rows[1:] else rows
        found["weight"] = fmean(row_weight(values, layout) for values in own)
    if layout.has_votes or match.votes != Votes():
        found |= match.votes.as_numbers()
    return {name: value for name, value in found.items() if value is not None}


def _group(rows: list[Values], layout: DataLayout, origin: Origin) -> Iterator[Outcome]:
    """A reply that is of no use is counted once, and the others go on without it."""
    contest = contest_of(rows, layout)
    flaws = {index: flaw for index, reply in enumerate(contest.replies) if (flaw := _own_flaw(reply))}
    # Side by side, a row with fewer replies leaves the other columns empty.
    absent = [index for index, reply in enumerate(contest.replies) if layout.labels and reply[:3] == (None, None, None)]
    yield from (flaw for index, flaw in flaws.items() if index not in absent)
    usable = [index for index in range(len(contest.replies)) if index not in flaws]
    matches = [each for each in contest.outcomes if isinstance(each, Match)]
    matches = [each for each in matches if each.better not in flaws and each.worse not in flaws]
    if not matches:
        yield TIE if usable[1:] and TIE in contest.outcomes else "only one reply"
        return
    at = {old: new for new, old in enumerate(usable)}
    comparisons = []
    for match in matches:
        numbers = _numbers(contest, match, rows, layout)
        extra = {name: numbers[name] for name in ("weight", "margin") if name in numbers}
        comparisons.append(Comparison(at[match.better], at[match.worse], match.votes.share, **extra))
    replies = [contest.replies[index].text or "" for index in usable]
    yield _example(rows[0], layout, replies, origin, comparisons=tuple(comparisons), numbers=extra)


def _supervised(rows: list[Values], layout: DataLayout, origin: Origin) -> Iterator[Outcome]:
    """The only reply, a desirable one, or those that no other reply beats."""
    values = rows[0]
    if len(rows) == 1 and _is_undesirable(values, layout):
        yield _UNDESIRABLE
    elif layout.form in ("labelled", "supervised") or (layout.form == "row a reply" and len(rows) == 1):
        layout = _with_answered_messages(values, layout)
        yield _opted_out(_example(values, layout, all_replies(rows, layout), origin))
    else:
        contest = contest_of(rows, layout)
        best = _best_replies(contest, layout.top_score)
        for index, reply in enumerate(contest.replies):
            if index in best and any(other < index and contest.replies[other].text == reply.text for other in best):
                yield _REPEATED
            elif index in best:
                yield reply.flaw or _chosen(contest, best[index], values, layout, origin)
            elif layout.form != "pair":
                yield reply.flaw or _BEATEN


def _is_undesirable(values: Values, layout: DataLayout) -> bool:
    """By its label, or as a lone reply that scores 0 where the best score 1."""
    if layout.form != "labelled":
        return layout.top_score == 1 and row_scores(values, layout) == [0]
    try:
        return not row_label(values, layout)
    except MalformedError as error:
        raise MalformedError(f"{error} To train on every row, set `columns` to label= (with no column).") from None


def _best_replies(contest: Contest, top_score: float | None) -> dict[int, Match]:
    """Each with a match that it wins. Where none beats another, only their score can tell that they are good."""
    if len(contest.replies) == 1:
        return {0: Match(0, 0)}
    matches = [each for each in contest.outcomes if isinstance(each, Match)]
    beaten = {match.worse for match in matches}
    best = {match.better: match for match in matches if match.better not in beaten}
    if not best and top_score is not None and top_score > 0:
        scores = {index: reply.score or 0 for index, reply in enumerate(contest.replies) if not reply.flaw}
        best = {index: Match(index, index) for index, score in scores.items() if score >= top_score}
    if not best:
        raise UnusableError(next(each for each in contest.outcomes if isinstance(each, str)))
    return best


def _with_answered_messages(values: Values, layout: DataLayout) -> DataLayout:
    """Beside a conversation that has its answer, a column such as `answer` is not the reply."""
    cell = layout.cell(values, "messages") if layout.form != "labelled" and layout.read_roles == ["response"] else None
    messages = text_or_messages(cell) if cell else ""
    if isinstance(messages, list) and is_answered(messages):
        return replace(layout, roles={role: names for role, names in layout.roles.items() if role != "response"})
    return layout


def _chosen(contest: Contest, match: Match, values: Values, layout: DataLayout, origin: Origin) -> Outcome:
    """The other reply shows where a prompt ends that both hold. If it is of no use, the chosen one does without."""
    chosen = contest.replies[match.better].text
    other = contest.replies[match.worse].text
    if chosen is None:
        return MISSING_REPLY
    try:
        example = _example(values, layout, [chosen, other] if other and other != chosen else [chosen], origin)
    except UnusableError:
        example = _example(values, layout, [chosen], origin)
    return _opted_out(replace(example, replies=example.replies[:1], rejected_images=None))


def _opted_out(example: TextExample) -> Outcome:
    """With `"weight": 0` on each of the assistant's turns that opts out, however the data spells that."""
    (reply,) = example.replies
    if isinstance(reply, str):
        return example
    reply = [_with_weight(message) if message["role"] == "assistant" else message for message in reply]
    weights = [message.get("weight") for message in reply if message["role"] == "assistant"]
    if weights and all(weight == 0 for weight in weights):
        return "every assistant turn has a weight of 0"
    return replace(example, replies=(reply,))


def _with_weight(message: Message) -> Message:
    weights = {number(Cell(key, message.get(key))) for key in _WEIGHT_KEYS}
    if others := [weight for weight in weights if weight is not None and weight not in (0, 1)]:
        raise MalformedError(f"a message has the weight {min(others):g}. Write 0 to leave it out of the loss, or 1.")
    rest = {key: value for key, value in message.items() if key not in _WEIGHT_KEYS}
    return rest | {"weight": 0} if 0 in weights else rest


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


def flaw_of(example: TextExample, layout: DataLayout) -> str | None:
    """Why a well-formed example would teach nothing, or could not be tokenized."""
    prompt = example.prompt
    replies = () if layout.wanted is Wanted.PROMPTS else example.replies
    if layout.wanted is not Wanted.EXAMPLES:  # `rank` counts the flaws of single replies
        if is_blank(prompt) or _FENCE.fullmatch(prompt if isinstance(prompt, str) else prompt[-1]["content"]):
            return NO_PROMPT
    elif any(map(_is_empty, replies)):
        return EMPTY_REPLY
    elif len(replies) == 2 and replies[0] == replies[1] and not example.rejected_images:
        return IDENTICAL
    if _has_empty_question([prompt, *replies]):
        return _EMPTY_QUESTION
    if isinstance(prompt, list) and any(message["role"] == "assistant" and _is_empty([message]) for message in prompt):
        return "empty assistant turn in the prompt"
    text = _all_text([prompt, *replies, example.tools, example.chat_template_kwargs])
    if not is_unicode(text):
        return _BROKEN
    if len(text) > MAX_ROW_CHARS:
        raise PrefPadError(f"{example.origin}: {TOO_LONG}. Shorten or remove it.")
    return None


def _own_flaw(reply: Reply) -> str | None:
    """What would spoil a reply's whole group."""
    if reply.text is None:
        return MISSING_REPLY
    if _is_empty(reply.text):
        return EMPTY_REPLY
    if _has_empty_question([reply.text]):
        return _EMPTY_QUESTION
    return reply.flaw if is_unicode(_all_text([reply.text])) else _BROKEN


def _is_empty(reply: Text) -> bool:
    if isinstance(reply, str):
        return is_blank(reply)
    answers = (message for message in reply if message["role"] == "assistant")
    return all(is_blank(value) for message in answers for key, value in message.items() if key not in STRUCTURE_KEYS)


def _has_empty_question(texts: list[Text]) -> bool:
    turns = (message for text in texts if isinstance(text, list) for message in text)
    return any(message["role"] == "user" and is_blank(message["content"]) for message in turns)


def _all_text(values: list[object]) -> str:
    return "".join(part for part in leaves(values, keys=True) if isinstance(part, str))
