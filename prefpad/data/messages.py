"""Every common spelling of a conversation, as a list of `role` and `content` messages."""

import re
from typing import Any

from prefpad.data.records import MalformedError, Message, Text
from prefpad.data.values import Cell, is_missing, kind_of, parse, structure

NO_IMAGES = "prefpad reads text only. Give a dataset with images straight to the trainer."

_ROLES = {
    "system": "system",
    "user": "user",
    "human": "user",
    "prompter": "user",
    "assistant": "assistant",
    "gpt": "assistant",
    "chatgpt": "assistant",
    "bot": "assistant",
    "model": "assistant",
    "function_call": "assistant",
    "tool": "tool",
    "observation": "tool",
}
_OPENS_AS_JSON = re.compile(r"""\s*(\[\s*)?\{\s*["']""")
_NAMES_A_SPEAKER = re.compile(rf"""["'](role|from)["']\s*:\s*["']({"|".join(_ROLES)})["']""", re.IGNORECASE)


def turn(role: str, content: str) -> Message:
    return {"role": role, "content": content}


def unpack(cell: Cell) -> Any:
    """The cell's value, parsed if it is a conversation stored as text. Other text stays text, JSON included."""
    text = cell.value
    if not isinstance(text, str) or not (opening := _OPENS_AS_JSON.match(text)) or not _NAMES_A_SPEAKER.search(text):
        return text
    value = parse(text)
    if value is None and opening[1]:
        raise MalformedError(f'"{cell.column}" looks like a list of messages, but is not valid JSON. Mend the cell.')
    if isinstance(value, dict) and "messages" in value:
        return value
    items = value if isinstance(value, list) else [value]
    spoken = all(isinstance(item, dict) and item.keys() & {"content", "value", "tool_calls"} for item in items)
    return value if spoken else text


def text_or_messages(cell: Cell) -> Text:
    """
    >>> text_or_messages(Cell("chosen", {"from": "gpt", "value": "Hi"}))
    [{'role': 'assistant', 'content': 'Hi'}]
    """
    value = unpack(cell)
    if isinstance(value, str):
        return value
    if isinstance(value, dict):
        value = value.get("messages", [value])
    if not isinstance(value, list):
        raise cell.unexpected("text or a list of messages")
    return [_message(item, f'message {index} of "{cell.column}"') for index, item in enumerate(value, 1)]


def earlier_turns(cell: Cell) -> list[Message]:
    """A `history` column: messages, or `[question, answer]` lists."""
    turns = []
    for index, item in enumerate(structure(cell, list) or [], 1):
        if isinstance(item, list) and len(item) == 2 and all(isinstance(text, str) for text in item):
            turns += [turn("user", item[0]), turn("assistant", item[1])]
        else:
            turns.append(_message(item, f'item {index} of "{cell.column}"'))
    return turns


def _message(item: Any, place: str) -> Message:
    if not isinstance(item, dict):
        raise MalformedError(f'{place} is {kind_of(item)}; expected an object with "role" and "content".')
    rest = {key: value for key, value in item.items() if value is not None}
    sharegpt = "role" not in rest
    speaker = rest.pop("from" if sharegpt else "role", None)
    if not isinstance(speaker, str):
        raise MalformedError(f'{place} has no "role". Give each message a "role" and a "content".')
    role = _ROLES.get(speaker.strip().lower())
    if role is None and sharegpt:
        raise MalformedError(f'{place} is from {speaker[:40]!r}; expected "human", "gpt", "system" or "observation".')
    key = next((key for key in ("content", "value", "text") if key in rest), "content")
    content = _content(rest.pop(key, None), place)
    if speaker == "function_call":
        content, rest["tool_calls"] = "", _tool_calls(content, place)
    if rest.get("tool_calls") == []:  # templates test for the key
        del rest["tool_calls"]
    return {"role": role or speaker, "content": content, **rest}


def _content(content: Any, place: str) -> str:
    if isinstance(content, str):
        return content
    if is_missing(content):
        return ""
    if not isinstance(content, list) or not all(isinstance(part, dict) for part in content):
        raise MalformedError(f"the content of {place} is {kind_of(content)}; expected text.")
    if not all(isinstance(part.get("text"), str) for part in content):
        raise MalformedError(f"{place} has a part that is not text. {NO_IMAGES}")
    return "".join(part["text"] for part in content)


def _tool_calls(text: str, place: str) -> list[dict[str, Any]]:
    parsed = parse(text)
    calls = parsed if isinstance(parsed, list) else [parsed]
    if not all(isinstance(call, dict) and "name" in call for call in calls):
        raise MalformedError(f'{place} is a function call; expected JSON with "name" and "arguments" as its value.')
    return [{"type": "function", "function": call} for call in calls]
