"""Every common spelling of a conversation, as a list of `role` and `content` messages.

The content is always text. An assistant's message may also have `reasoning_content` and `tool_calls`.
"""

import re
from collections.abc import Iterable
from typing import Any

from prefpad.data import parts
from prefpad.data.parts import CALL_KINDS, IMAGES, NO_MEDIA, REASONING, REASONING_KINDS, RESULT_KINDS
from prefpad.data.records import MalformedError, Message, Text
from prefpad.data.values import Cell, is_blank, kind_of, parse, squash, structure

STRUCTURE_KEYS = ("role", "name", "id", "type", "weight", "loss", "loss_weight")  # these say nothing themselves

_ROLES = {
    **{role: role for role in ("system", "developer", "document", "documents", "available_tools", "control")},
    **dict.fromkeys(("user", "human", "prompter"), "user"),
    **dict.fromkeys(("assistant", "gpt", "chatgpt", "bot", "chatbot", "ai", "model"), "assistant"),
    **dict.fromkeys((*CALL_KINDS, *REASONING_KINDS), "assistant"),
    **dict.fromkeys(("tool", "observation", "function", "ipython", "environment", *RESULT_KINDS), "tool"),
}
_SPELLINGS = {squash(name): name for name in _ROLES}
_MEDIA_KEYS = ("image", "image_url", "video", "videos", "video_url", "audio", "audios", "audio_url")
_CONTENT_KEYS = ("content", "value", "text", "parts", "refusal")
_REASONING_FIELDS = (REASONING, *REASONING_KINDS)
_CALL_FIELDS = ("tool_calls", "function_call")
_SPOKEN_KEYS = {"content", "value", "parts", *_CALL_FIELDS}
_OPENS_AS_JSON = re.compile(r"""\s*(\[\s*)?\{\s*["']""")
_NAMES_A_SPEAKER = re.compile(rf"""["'](role|from)["']\s*:\s*["']({"|".join(_ROLES)})["']""", re.IGNORECASE)


class Verbatim(str):
    """Text that is not to be read as messages, whatever it spells."""


def turn(role: str, content: Any) -> Message:
    return {"role": role, "content": content}


def spells_messages(text: str) -> bool:
    """Whether a text looks like a conversation that was stored as JSON."""
    return bool(_OPENS_AS_JSON.match(text) and _NAMES_A_SPEAKER.search(text))


def unpack(cell: Cell) -> Any:
    """The cell's value, parsed if it is a conversation stored as text. Other text stays text, JSON included."""
    text = cell.value
    if isinstance(text, Verbatim):
        return str(text)
    if not isinstance(text, str) or not spells_messages(text):
        return text
    value = parse(text)
    if value is None and text.lstrip().startswith("["):
        raise MalformedError(f'"{cell.column}" looks like a list of messages, but is not valid JSON. Mend the cell.')
    if isinstance(value, dict) and "messages" in value:
        return value
    items = value if isinstance(value, list) else [value]
    spoken = all(isinstance(item, dict) and (item.keys() & _SPOKEN_KEYS or _is_bare_part(item)) for item in items)
    return value if spoken else text


def text_or_messages(cell: Cell) -> Text:
    """
    >>> text_or_messages(Cell("chosen", {"from": "gpt", "value": "Hi"}))
    [{'role': 'assistant', 'content': 'Hi'}]
    """
    value = unpack(cell)
    if isinstance(value, str):
        return value
    if isinstance(value, dict) and isinstance(value.get("messages"), list):
        _refuse_media(value, (IMAGES, *_MEDIA_KEYS), f'"{cell.column}"')
        system = value.get("system") or value.get("system_prompt")
        has_system = any(isinstance(item, dict) and item.get("role") == "system" for item in value["messages"])
        value = value["messages"] if has_system or is_blank(system) else [turn("system", system), *value["messages"]]
    elif isinstance(value, dict):
        value = value.get("messages", [value])
    if not isinstance(value, list):
        raise cell.unexpected("text or a list of messages")
    return _conversation((item, f'message {index} of "{cell.column}"') for index, item in enumerate(value, 1))


def earlier_turns(cell: Cell) -> list[Message]:
    """A `history` column: messages, or `[question, answer]` lists."""
    items = []
    for index, item in enumerate(structure(cell, list) or [], 1):
        exchange = isinstance(item, list) and len(item) == 2 and all(isinstance(text, str) for text in item)
        found = [turn("user", item[0]), turn("assistant", item[1])] if exchange else [item]
        items += [(each, f'item {index} of "{cell.column}"') for each in found]
    return _conversation(items)


def _conversation(items: Iterable[tuple[Any, str]]) -> list[Message]:
    """Items with their places. Reasoning and calls that have a role of their own join the assistant's message."""
    messages: list[Message] = []
    after_reasoning = False
    for item, place in items:
        if (
            isinstance(item, dict)
            and {key for key in item if item[key] is not None} == {"role"}
            and item["role"] == "system"
        ):
            continue
        kind, (first, *more) = _read(item, place)
        follows = messages and messages[-1]["role"] == first["role"] == "assistant"
        if follows and (after_reasoning or kind in CALL_KINDS):
            first = _joined(messages.pop(), first)
        messages += [first, *more]
        after_reasoning = kind in REASONING_KINDS
    return messages


def _read(item: object, place: str) -> tuple[str, list[Message]]:
    """The name that an item gives its speaker, and its messages: several where its parts include tool results."""
    if not isinstance(item, dict):
        raise MalformedError(f'{place} is {kind_of(item)}; expected an object with "role" and "content".')
    if len(item) == 2 and isinstance(item.get("content"), str) and item.get("role") in ("user", "assistant"):
        return item["role"], [turn(item["role"], item["content"])]
    rest = {key: value for key, value in item.items() if value is not None}
    speaker = rest.pop("role" if "role" in rest else "from", None)
    if speaker is None and _is_bare_part(rest):
        return rest["type"], parts.fragments("assistant", [rest], place)
    if not isinstance(speaker, str):
        raise MalformedError(f'{place} has no "role". Give each message a "role" and a "content".')
    kind = _SPELLINGS.get(squash(speaker))
    if kind is None:
        raise MalformedError(f'{place} is from {speaker[:40]!r}; expected "user", "assistant", "system" or "tool".')
    _refuse_media(rest, _MEDIA_KEYS, place)
    role = _ROLES[kind]
    content = rest.pop(next((key for key in _CONTENT_KEYS if key in rest), "content"), None)
    if kind in CALL_KINDS:
        found = [parts.call_message(content, place)]
    elif kind in REASONING_KINDS:
        found = [parts.reasoning_message(content, place)]
    else:
        found = parts.fragments(role, content, place)
    if rest.get("tool_calls") == []:  # templates test for the key
        del rest["tool_calls"]
    if role == "assistant":
        found = _with_fields(found, rest, place)
    messages = found[:1]
    for fragment in found[1:]:
        # Only the text parts of a tool's own message run together. Any other result is a message by itself.
        is_result = fragment["role"] == "tool" and (role != "tool" or len(fragment) > 2)
        continues = fragment["role"] == messages[-1]["role"] and not is_result
        messages.append(_joined(messages.pop(), fragment) if continues else fragment)
    return kind, [{**message, **rest} for message in messages]


def _refuse_media(holder: dict[str, Any], keys: tuple[str, ...], place: str) -> None:
    if held := [key for key in keys if holder.get(key)]:
        raise MalformedError(f'{place} has "{held[0]}". {NO_MEDIA} Images go in the row\'s "images" column.')


def _is_bare_part(item: dict[str, Any]) -> bool:
    """OpenAI's Responses API lists reasoning, calls and results among the messages, with a type and no role."""
    return item.get("type") in (*REASONING_KINDS, *CALL_KINDS, *RESULT_KINDS)


def _with_fields(found: list[Message], rest: dict[str, Any], place: str) -> list[Message]:
    """Take the reasoning and the calls out of `rest`, and put them around the assistant's content."""
    thoughts = [rest.pop(key) for key in _REASONING_FIELDS if isinstance(rest.get(key), str | list)]
    if REASONING in rest:  # under its other names, a value that is not text may be a setting
        thoughts.append(rest.pop(REASONING))
    calls = [rest.pop(key) for key in _CALL_FIELDS if key in rest]
    # Servers repeat the same reasoning, and the same call, under an old and a new name.
    distinct = (value for index, value in enumerate(thoughts) if value not in thoughts[:index])
    before = [parts.reasoning_message(value, place) for value in distinct if not is_blank(value)]
    after = [parts.call_message(value, place) for value in calls if not is_blank(value) and value not in ("[]", "null")]
    return before + found + after[:1]


def _joined(first: Message, second: Message) -> Message:
    joined = {**first, **second}
    for key, between in (("content", ""), (REASONING, "\n\n"), ("tool_calls", []), (IMAGES, [])):
        if key in first and key in second:
            joined[key] = first[key] + between + second[key]
    return joined
