"""What a message holds besides text: images, reasoning, tool calls and their results, and the tools' schemas."""

import json
import re
from typing import Any

from prefpad.data.images import IMAGE
from prefpad.data.records import MalformedError, Message
from prefpad.data.values import TOO_DEEP, Cell, is_blank, is_missing, kind_of, parse, structure, too_deep

REASONING = "reasoning_content"
THINK = "<think>"
END_THINK = "</think>"
IMAGES = "images"  # a message holds its image parts under this key until its example takes them
NO_MEDIA = "prefpad reads only text, and images in the prompt. Remove it."

# Each of these is the `type` of a part, the key that holds a part with no type, or a role of its own.
REASONING_KINDS = ("reasoning", "thinking", "thought", "think", "redacted_thinking")
CALL_KINDS = ("tool_call", "function_call", "tool_use", "functionCall")
RESULT_KINDS = ("tool_result", "tool_response", "function_response", "function_call_output", "functionResponse")

_TEXT_KINDS = (None, "text", "input_text", "output_text", "summary_text", "reasoning_text", "refusal")
_IMAGE_KINDS = ("image", "image_url", "input_image")
_IMAGE_KEYS = ("image", "image_url", "url", "path", "base64", "source")
_MEDIA_KINDS = (*_IMAGE_KINDS, "audio", "input_audio", "audio_url", "video", "video_url")
_REASONING_KEYS = ("text", "value", *REASONING_KINDS, "content", "summary")
_RESULT_KEYS = ("content", "value", "output", "response", "result", "text")
_RESULT_ID_KEYS = ("tool_call_id", "tool_use_id", "call_id", "id")
ToolCall = dict[str, Any]  # {"type": "function", "function": {"name": ..., "arguments": {...}}}, and perhaps an "id"
Schema = dict[str, Any]
_ARGUMENT_KEYS = ("arguments", "parameters", "args", "input")
_ID_KEYS = ("call_id", "id")
_CALL_TAGS = re.compile(r"</?tool_call>")
_DECLARATION_KEYS = ("function_declarations", "functionDeclarations")


def fragments(role: str, content: object, place: str) -> list[Message]:
    """A message for each part of `content`, with only what that part holds."""
    if isinstance(content, str) or is_missing(content):
        return [{"role": role, "content": content if isinstance(content, str) else ""}]
    if role == "tool" and not _holds_parts(content):  # a function's own value
        return [{"role": role, "content": json.dumps(content, ensure_ascii=False, default=str)}]
    if not isinstance(content, list) or not all(isinstance(part, dict | str) for part in content):
        raise MalformedError(f"the content of {place} is {kind_of(content)}; expected text.")
    return [_fragment(role, part, place) for part in content or [""]]


def split_reasoning(text: str) -> tuple[str | None, str]:
    r"""The reasoning that a text opens with, if any, and the rest.

    >>> split_reasoning("<think>\nHm.\n</think>\n\nYes."), split_reasoning("Use a <think> tag.")
    (('Hm.', 'Yes.'), (None, 'Use a <think> tag.'))
    """
    reasoning, closed, answer = text.lstrip().partition(END_THINK)
    if not closed or not reasoning.startswith(THINK):
        return None, text
    return reasoning.removeprefix(THINK).strip(), answer.lstrip()


def call_message(value: object, place: str) -> Message:
    """The assistant's message for calls that stand alone. As text, they may follow their reasoning."""
    reasoning, value = split_reasoning(value) if isinstance(value, str) else (None, value)
    message = {"role": "assistant", "content": "", "tool_calls": tool_calls(value, place)}
    return {**message, REASONING: reasoning} if reasoning else message


def reasoning_message(value: object, place: str) -> Message:
    text = _text("assistant", value, place)
    return {"role": "assistant", "content": "", **({} if is_blank(text) else {REASONING: text})}


def _fragment(role: str, part: dict[str, Any] | str, place: str) -> Message:
    if isinstance(part, str):
        return {"role": role, "content": part}
    part = {key: value for key, value in part.items() if value is not None}
    kind = part.get("type") or next((key for key in (*CALL_KINDS, *RESULT_KINDS, *_MEDIA_KINDS) if key in part), None)
    if kind in _IMAGE_KINDS and role != "tool":
        return {"role": role, "content": IMAGE, IMAGES: [_first(part, _IMAGE_KEYS)]}
    if kind in CALL_KINDS:
        return call_message(_first(part, (kind, "value", "text")) or part, place)
    if kind in RESULT_KINDS:
        return _result_message(part[kind] if isinstance(part.get(kind), dict) else part, place)
    if kind in REASONING_KINDS or part.get("thought") is True:
        return reasoning_message(_first(part, _REASONING_KEYS), place)
    text = _first(part, ("text", "value", "refusal") if kind in _TEXT_KINDS else ("text",))
    if kind in _MEDIA_KINDS or not isinstance(text, str):
        raise MalformedError(f"{place} has a part that is not text ({kind or 'no type'!s:.40}). {NO_MEDIA}")
    return {"role": role, "content": text}


def _result_message(part: dict[str, Any], place: str) -> Message:
    links = {"name": part.get("name"), "tool_call_id": _first(part, _RESULT_ID_KEYS)}
    content = _text("tool", _first(part, _RESULT_KEYS), place)
    return {"role": "tool", "content": content, **{key: value for key, value in links.items() if value is not None}}


def _holds_parts(content: object) -> bool:
    """Whether a tool's result is typed parts, and not a list that the tool returned."""

    def is_part(item: Any) -> bool:
        keys = {key for key, value in item.items() if value is not None} if isinstance(item, dict) else set()
        if "type" not in keys:
            return keys == {"text"} or not keys.isdisjoint(RESULT_KINDS)
        return item["type"] in (*_TEXT_KINDS, *_MEDIA_KINDS, *RESULT_KINDS)

    return isinstance(content, list) and bool(content) and all(map(is_part, content))


def _text(role: str, content: object, place: str) -> str:
    found = fragments(role, content, place)
    if any(IMAGES in fragment for fragment in found):
        raise MalformedError(f"{place} has an image in its reasoning. {NO_MEDIA}")
    return "".join(fragment["content"] for fragment in found)


def _first(part: dict[str, Any], keys: tuple[str, ...]) -> Any:
    return next((part[key] for key in keys if part.get(key) is not None), None)


def tool_calls(value: object, place: str) -> list[ToolCall]:
    """One call or several, as objects or as JSON text.

    >>> tool_calls('{"name": "add", "args": {"to": 2}}', "")
    [{'type': 'function', 'function': {'name': 'add', 'arguments': {'to': 2}}}]
    """
    if isinstance(value, str):
        blocks = _CALL_TAGS.split(value) if _CALL_TAGS.match(value.lstrip()) else [value]
        value = [parse(block) for block in blocks if not is_blank(block)]
        value = value[0] if len(value) == 1 and value[0] is not None else value
    return [_call(item, place) for item in (value if isinstance(value, list) else [value])]


def _call(item: object, place: str) -> ToolCall:
    item = parse(item) if isinstance(item, str) else item
    call = {key: value for key, value in item.items() if value is not None} if isinstance(item, dict) else {}
    function = call.get("function", call)
    if not isinstance(function, dict) or not isinstance(function.get("name"), str):
        raise MalformedError(f'{place} has a tool call that cannot be read; expected JSON with "name" and "arguments".')
    arguments = _arguments(next((function[key] for key in _ARGUMENT_KEYS if not is_missing(function.get(key))), {}))
    if function is not call:
        rest = {key: value for key, value in function.items() if key not in _ARGUMENT_KEYS[1:]}
        return {**call, "type": "function", "function": {**rest, "arguments": arguments}}
    ids = [call[key] for key in _ID_KEYS if key in call]
    flat = {"type": "function", "function": {"name": call["name"], "arguments": arguments}}
    return {"id": ids[0], **flat} if ids else flat


def _arguments(value: object) -> object:
    """The object that JSON text spells. Other text stays as it is: a broken call may be why a reply was rejected."""
    if not isinstance(value, str):
        return value
    try:
        parsed = json.loads(value.strip() or "{}")
    except RecursionError:
        raise MalformedError(TOO_DEEP) from None
    except ValueError:
        return value
    if too_deep(parsed):
        raise MalformedError(TOO_DEEP)
    return parsed if isinstance(parsed, dict) else value


def tool_schemas(cell: Cell) -> list[Schema] | None:
    """A row's tools. A schema keeps or lacks its `function` wrapper, since that is each template's choice.

    >>> tool_schemas(Cell("tools", ['{"name": "add", "input_schema": {}}']))
    [{'name': 'add', 'parameters': {}}]
    """
    schemas: list[Schema] = []
    for item in structure(cell, list) or []:
        tool = parse(item) if isinstance(item, str) else item
        group = [tool]
        if isinstance(tool, dict):
            group = next((tool[key] for key in _DECLARATION_KEYS if isinstance(tool.get(key), list)), group)
        for schema in group:
            if not isinstance(schema, dict):
                raise Cell(f"{cell.column}[{len(schemas)}]", item).unexpected("a tool's JSON schema")
            schemas.append({"parameters" if key == "input_schema" else key: value for key, value in schema.items()})
    return schemas or None
