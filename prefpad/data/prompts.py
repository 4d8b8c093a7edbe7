"""A row's prompt, put together from its columns and from what its replies share."""

import re
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace

from prefpad.data.boundary import is_answered, is_rendered, is_transcript, split_chat, split_conversations, split_text
from prefpad.data.layout import DataLayout, Values, lookup
from prefpad.data.messages import earlier_turns, text_or_messages, turn
from prefpad.data.records import (
    FINISH_REASONS,
    TRIALS_OF,
    MalformedError,
    Message,
    Origin,
    Text,
    TextExample,
    UnusableError,
)
from prefpad.data.values import Cell, is_blank, leaves, parse, squash
from prefpad.data.watch import has_content

NO_PROMPT = "missing prompt"

# A shorter prompt, such as a greeting, may open all replies by chance.
_REPEAT_BYTES = 20
_REPEAT_WORDS = 3
_SENTENCE_ENDS = tuple(".?!:。？！：")
_TURN_MARKER = re.compile(r"\s*(Human:|<[|｜]|<s>|<bos>|<start_of_turn>|\[INST\]|### \w+:)")
_ADDRESS = re.compile(r"(?i)\S+://\S+|.{1,100}\.(pdf|docx?|txt|md|html?)")
_PASSAGE_KEYS = ("title", "content", "text", "page_content", "contexts", "sentences")


def row_example(values: Values, layout: DataLayout, replies: Sequence[Text], origin: Origin) -> TextExample:
    """The prompt with these replies: all text if the row is in TRL's plain form or a transcript, else all messages."""
    task = layout.cell(values, TRIALS_OF) if layout.form in ("trials", "pair") else None
    if layout.takes_whole_conversations or (task and TRIALS_OF in values):
        return _of_conversations(values, layout, replies, origin, str(task.value) if task else None)
    mends: list[str] = []
    role, question = _question(values, layout, bool(replies), mends)
    context = _context(values, layout, question)
    texts = [reply for reply in replies if isinstance(reply, str)]
    is_plain = len(texts) == len(replies) and not context
    stays_plain = is_plain and role == "prompt" and not layout.has("system", "history")
    is_guess = "prompt" in layout.derived and not layout.name  # of which column holds the prompt
    asked = question.rstrip() if isinstance(question, str) else ""
    # In a chat, an answer may well open with the words of a topic, or of a text that it corrects.
    is_sampled = FINISH_REASONS in values  # then the model wrote all of it
    may_repeat = (stays_plain or asked.endswith(_SENTENCE_ENDS)) and not is_sampled
    if may_repeat and _all_repeat(asked, replies, is_guess):
        cut = [text.removeprefix(str(question) if text.startswith(str(question)) else asked) for text in texts]
        replies = cut if stays_plain else [text.lstrip() for text in cut]
        mends.append("without the copy of the prompt that their replies began with")
    prompt: Text
    if is_plain and texts and (not layout.prompt_columns or _hold_prompt(texts, question, is_guess)):
        prompt, replies = split_text(texts)
    elif stays_plain and isinstance(question, str):
        prompt = question
    else:
        prompt, replies = _chat(context, _as_turns("user", question or []), replies, mends)
    example = TextExample(prompt, tuple(replies), origin, row=values, mends=tuple(mends))
    return _with_other_columns(example, layout, question)


def _of_conversations(
    values: Values, layout: DataLayout, replies: Sequence[Text], origin: Origin, task: str | None
) -> TextExample:
    """The example of replies that are whole conversations, or of one whole text."""
    if layout.form == "supervised" and isinstance(replies[0], str):
        return TextExample("", tuple(replies), origin, row=values)
    if any(isinstance(reply, str) for reply in replies):
        raise MalformedError("a trial is plain text; expected a list of messages.")
    whole = [whole_conversation(values, layout, list(reply)) for reply in replies]  # type: ignore[arg-type]
    prompt, rests = split_conversations(whole)
    if len(rests) == 1 and not rests[0] and is_answered(prompt):
        raise UnusableError(NO_PROMPT)
    return TextExample(prompt, tuple(rests), origin, row=values, task=task if rests[1:] else None)


def whole_conversation(values: Values, layout: DataLayout, messages: list[Message]) -> list[Message]:
    """With what the row's other columns put before the messages, unless these have it already."""
    roles = [message["role"] for message in messages]
    if layout.form == "pair" or roles[:1] == ["assistant"]:
        messages = _as_turns("user", _question(values, layout, True, [])[1] or []) + messages
    context = _context(values, layout, None)
    if messages and messages[0]["role"] == "system":
        return messages[:1] + [message for message in context if message["role"] != "system"] + messages[1:]
    return context + messages


def _all_repeat(question: str, replies: Sequence[Text], is_guess: bool) -> bool:
    """Whether every reply is the question, to the end of a word, and then more."""
    rests = [reply[len(question) :] for reply in replies if isinstance(reply, str) and reply.startswith(question)]
    if not question or not replies or len(rests) < len(replies):
        return False
    if any(is_blank(rest) or (question[-1].isalpha() and rest[0].islower()) for rest in rests):
        return False
    return is_guess or len(question.encode(errors="replace")) >= _REPEAT_BYTES or len(question.split()) >= _REPEAT_WORDS


def _hold_prompt(texts: list[str], question: Text | None, is_guess: bool) -> bool:
    """Whether the replies are whole rendered conversations, of which the prompt's column is only a part."""
    if is_transcript(texts[0]) and (question is None or is_guess):
        return True
    asked = question.strip() if isinstance(question, str) and not _TURN_MARKER.match(question) else ""
    return bool(asked and texts[1:]) and all(_TURN_MARKER.match(text) and asked in text for text in texts)


def _as_turns(role: str, text: Text) -> list[Message]:
    if not isinstance(text, str):
        return text
    return [] if role == "user" and is_blank(text) else [turn(role, text)]


def _chat(
    context: list[Message], question: list[Message], replies: Sequence[Text], mends: list[str]
) -> tuple[list[Message], list[list[Message]]]:
    if question and question[0]["role"] == "system":  # its own comes first; the watch reports one that differs
        context = question[:1] + [message for message in context if message["role"] != "system"]
        question = question[1:]
    answers = [_as_turns("assistant", reply) for reply in replies]
    if is_answered(question) and not any(answer and answer[0]["role"] != "assistant" for answer in answers):
        own = [answer for answer in answers if answer and question[-len(answer) :] == answer]
        if answers and not own:
            raise UnusableError("prompt that ends with an answer of its own")
        question = question[: -len(own[0]) if own else -1]
        mends.append("without the answer that their conversation ended with")
    prompt, answers = split_chat(context + question, answers)
    if not prompt or (not question and prompt == context and prompt[-1]["role"] != "user"):
        raise UnusableError(NO_PROMPT)
    return prompt, answers


def _question(values: Values, layout: DataLayout, has_replies: bool, mends: list[str]) -> tuple[str, Text | None]:
    """The first role that the row fills, with its value."""
    blank: tuple[str, Text | None] = ("", None)
    for role in ("prompt", "messages", "question", "input"):
        cell = layout.cell(values, role)
        if cell is None or (role == layout.reply_role and has_replies):
            continue
        if squash(cell.column) == "turns" and (turns := _texts(cell.value)):  # MT-Bench's questions
            cell = Cell(cell.column, [turn("user", turns[0])])
            if turns[1:]:
                mends.append("without their later questions, which need the first answer")
        question = text_or_messages(cell)
        if is_blank(question):
            blank = blank if blank[0] else (role, question)
            continue
        extra = layout.cell(values, "input") if role == "question" else None
        if extra and isinstance(question, str) and not is_blank(extra.value):
            question += "\n\n" + _plain(extra)
        if isinstance(question, list) and is_answered(question) and (more := layout.cell(values, "question")):
            question += [turn("user", text) for text in _texts(more.value)[:1] if _words(text) not in _words(question)]
        return role, question
    return blank


def _context(values: Values, layout: DataLayout, question: Text | None) -> list[Message]:
    """The messages before the question."""
    system, history, context = (layout.cell(values, role) for role in ("system", "history", "context"))
    turns = [turn("system", _plain(system))] if system and not is_blank(system.value) else []
    if history:
        turns += earlier_turns(history)
    elif context and isinstance(question, str) and not _texts(context.value):
        with suppress(MalformedError):  # it is other data, which the watch names
            turns += earlier_turns(context)
    return turns[:-1] if turns[-1:] == [turn("user", question)] else turns


def _with_other_columns(example: TextExample, layout: DataLayout, question: Text | None) -> TextExample:
    """Add to the user's last words what the row's other columns for a prompt say, and the prompt does not."""
    for role in ("question", "input", "context"):
        for column in () if role in layout.derived else layout.roles.get(role, ()):
            prompt = example.prompt
            value = lookup(example.row, column)
            found = [str(value)] if role == "input" and type(value) is int else _texts(value)
            texts = [text for text in found if _adds(text, role, prompt, question)]
            if not texts:
                continue
            last = prompt if isinstance(prompt, str) else prompt[-1]["content"]
            is_first = role == "context" or squash(column) == "instruction"
            last = "\n\n".join(filter(None, [*texts, last] if is_first else [last, *texts]))
            prompt = last if isinstance(prompt, str) else [*prompt[:-1], prompt[-1] | {"content": last}]
            example = replace(example, prompt=prompt, mends=(*example.mends, f'with "{column}" added to their prompt'))
    return example


def _adds(text: str, role: str, prompt: Text, question: Text | None) -> bool:
    """Whether a text says more than the prompt, which has a place for it, and is not the question in another form."""
    if isinstance(question, str) and question.endswith(text):
        return False
    has_place = not is_rendered(prompt) if isinstance(prompt, str) else prompt[-1]["role"] == "user"
    if not has_place or (_words(text).strip() and _words(text) in _words(prompt)):
        return False
    if role == "context":
        return has_content(text) and not _ADDRESS.fullmatch(text)  # one word is a tag or an id
    last = prompt if isinstance(prompt, str) else prompt[-1]["content"]
    if _words(last) in _words(text):
        return False
    is_reworded = text.endswith("?") and last.endswith("?")
    return role == "input" or (isinstance(question, str) and _words(question) in _words(last) and not is_reworded)


def _words(value: object) -> str:
    """With a space at each end, so that `in` matches whole words."""
    text = " ".join(leaf for leaf in leaves([value]) if isinstance(leaf, str))
    return re.sub(r"\W+", " ", f" {text.casefold()} ")


def _texts(value: object) -> list[str]:
    """A text, or those in a list of texts or of objects that are not messages."""
    if isinstance(value, str) and value.startswith("[") and isinstance(parsed := parse(value), list):
        value = parsed
    texts: list[object] = []
    for item in value if isinstance(value, list) else [value]:
        if isinstance(item, dict) and not item.get("role"):
            texts += leaves([item.get(key) for key in _PASSAGE_KEYS])
        else:
            texts.append(item)
    return [text for text in texts if isinstance(text, str) and not is_blank(text)]


def _plain(cell: Cell) -> str:
    if not isinstance(cell.value, str) and type(cell.value) not in (int, float):
        raise cell.unexpected("text")
    return str(cell.value)
