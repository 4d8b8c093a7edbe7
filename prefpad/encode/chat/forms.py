"""The forms in which templates want messages and tools, and the plain form for a tokenizer that has no template.

Reading leaves reasoning and tool calls between their tags in an assistant's text, because many templates keep text and
drop a field. They are moved to their fields here, for a template that writes these its own way.
"""

import json
import re
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import partial
from itertools import pairwise
from typing import Any

from prefpad.data.parts import END_THINK, REASONING, THINK, Schema, ToolCall, split_reasoning, tool_calls
from prefpad.data.records import MalformedError, Message, Text

INLINE = "inline"
TYPED_PART = "typed part"
IMAGE_MARK = "\U000f0002"  # a private-use character that stands for an image in a message's text
CALL = "<tool_call>"
END_CALL = "</tool_call>"


@dataclass(frozen=True, slots=True)
class Chat:
    """A pair of conversations on its way to a template. `escaped` says that some text is marked to stay text."""

    prompt: list[Message]
    replies: tuple[list[Message], ...] = ()
    tools: list[Schema] | None = None
    options: dict[str, Any] = field(default_factory=dict)
    escaped: bool = False


@dataclass(frozen=True, slots=True)
class MessageForm:
    """What one template reads. The defaults are the form that transformers documents, and that reading gives."""

    typed_text: bool = False  # content is a list of parts, even where it is only text
    typed_images: bool = False  # an image is a part of the content; or else its mark passes through as text
    reasoning: str = REASONING  # the name of a field, INLINE or TYPED_PART
    text_arguments: bool = False
    linked: bool = False  # calls need ids, and their results need the id and the name
    tool_role: str = "tool"
    developer_role: str = "developer"
    wrapped_tools: bool = True
    own_reasoning_tags: bool = False  # it writes reasoning its own way, and would leave `<think>` tags as text
    own_call_tags: bool = False  # likewise for `<tool_call>` tags
    knows_think_tags: bool = False
    opened_thought: str = ""  # the `<think>` tag, with its white space, if the generation prompt ends in one

    def with_whole_thoughts(self, chat: Chat) -> Chat:
        """A model whose prompt opens `<think>` writes only the closing tag, and its replies are often stored so."""
        if not (self.knows_think_tags or self.own_reasoning_tags):
            return chat
        whole = partial(
            with_opening_tag, opening=self.opened_thought or f"{THINK}\n", anywhere=bool(self.opened_thought)
        )
        replies = tuple(list(map(whole, reply)) for reply in chat.replies)
        return replace(chat, prompt=list(map(whole, chat.prompt)), replies=replies)

    def moved(self, chat: Chat) -> Chat:
        """Move reasoning and calls between the assistant's text and their fields, as the template needs them."""
        if self.reasoning != INLINE and not self.own_reasoning_tags and not self.own_call_tags:
            return chat
        names = [_bare(tool).get("name") for tool in chat.tools or ()]
        asked = max((index for index, message in enumerate(chat.prompt) if message["role"] == "user"), default=0)
        prompt = [self._moved(message, names, past=index < asked) for index, message in enumerate(chat.prompt)]
        replies = tuple([self._moved(message, names, past=False) for message in reply] for reply in chat.replies)
        return replace(chat, prompt=prompt, replies=replies)

    def messages(self, messages: list[Message]) -> list[Message]:
        """
        >>> MessageForm(typed_text=True, tool_role="ipython").messages([{"role": "tool", "content": "4"}])
        [{'role': 'ipython', 'content': [{'type': 'text', 'text': '4'}]}]
        """
        return [self._message(message) for message in (_linked(messages) if self.linked else messages)]

    def tools(self, tools: list[Schema] | None) -> list[Schema] | None:
        return [_wrapped(tool) if self.wrapped_tools else _bare(tool) for tool in tools or ()] or None

    def _moved(self, message: Message, tool_names: list[str | None], *, past: bool) -> Message:
        if message["role"] != "assistant":
            return message
        if self.own_call_tags and tool_names and "tool_calls" not in message:
            words, calls = split_calls(message["content"])
            if calls and all(call["function"]["name"] in tool_names for call in calls):
                message = {**message, "content": words, "tool_calls": calls}
        if self.own_reasoning_tags and REASONING not in message:
            reasoning, answer = split_reasoning(message["content"])
            if reasoning is not None:
                message = {**message, "content": answer, **({REASONING: reasoning} if reasoning else {})}
        return with_inline_reasoning(message) if self.reasoning == INLINE and not past else message

    def _message(self, message: Message) -> Message:
        role = {"tool": self.tool_role, "developer": self.developer_role}.get(message["role"], message["role"])
        message = {**message, "role": role}
        thought = message.get(REASONING)
        if self.typed_images and IMAGE_MARK in message["content"]:
            parts = filter(None, re.split(f"({IMAGE_MARK})", message["content"]))
            message["content"] = [{"type": "image"} if p == IMAGE_MARK else {"type": "text", "text": p} for p in parts]
        elif self.typed_text or (thought and self.reasoning == TYPED_PART):
            message["content"] = [{"type": "text", "text": message["content"]}]
        if thought and self.reasoning == TYPED_PART:
            message["content"].insert(0, {"type": "thinking", "thinking": thought})
        elif thought and self.reasoning != INLINE:
            message[self.reasoning] = thought
        if self.text_arguments and role == "assistant" and "tool_calls" in message:
            message["tool_calls"] = [
                {**call, "function": {**call["function"], "arguments": _as_text(call["function"]["arguments"])}}
                for call in message["tool_calls"]
            ]
        return message


def plain_form(messages: list[Message], tools: list[Schema] | None = None, *, closed: bool) -> str:
    r"""A conversation for a tokenizer with no chat template.

    >>> plain_form([{"role": "system", "content": "Be brief."}, {"role": "user", "content": "Hi"}], closed=False)
    'System: Be brief.\n\nUser: Hi\n\nAssistant:'
    """
    turns = [f"Tools: {_as_text(tools)}"] if tools else []
    turns += [f"{message['role'].capitalize()}: {message_text(message)}" for message in messages]
    return "\n\n".join(turns if closed else [*turns, "Assistant:"])


def message_text(message: Message) -> str:
    """A message's reasoning between `<think>` tags, its words, and its tool calls as JSON."""
    words = (with_inline_reasoning(message) if message["role"] == "assistant" else message)["content"]
    calls = message.get("tool_calls")
    return f"{words} {_as_text(calls)}".lstrip() if calls else words


def assistant_turns(messages: list[Message]) -> list[tuple[int, int]]:
    """Where each run of the assistant's messages starts and ends.

    >>> assistant_turns([{"role": role} for role in ("assistant", "tool", "assistant", "assistant", "user")])
    [(0, 1), (2, 4)]
    """
    speaks = [False, *(message["role"] == "assistant" for message in messages), False]
    edges = [index for index, (before, after) in enumerate(pairwise(speaks)) if before != after]
    return list(zip(edges[::2], edges[1::2], strict=True))


def with_strings(change: Callable[[str], str], value: Any) -> Any:
    """The value with each of its strings changed, at any depth."""
    if isinstance(value, dict):
        return {key: with_strings(change, item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [with_strings(change, item) for item in value]
    return change(value) if isinstance(value, str) else value


def _linked(messages: list[Message]) -> list[Message]:
    """Give ids to the calls that lack one. A result that names no call answers the oldest one that is open."""
    linked = []
    unanswered = []
    count = 0
    for message in messages:
        if message["role"] == "assistant" and "tool_calls" in message:
            # Nine letters and digits, which is the strictest shape that a template asks for.
            calls = [{"id": f"call{number:05}", **call} for number, call in enumerate(message["tool_calls"], count)]
            message = {**message, "tool_calls": calls}
            unanswered = list(calls)
            count += len(calls)
        elif message["role"] == "tool" and unanswered:
            call = next((call for call in unanswered if call["id"] == message.get("tool_call_id")), unanswered[0])
            unanswered.remove(call)
            message = {"tool_call_id": call["id"], "name": call["function"]["name"], **message}
        linked.append(message)
    return linked


def _bare(tool: Schema) -> Schema:
    return tool["function"] if isinstance(tool.get("function"), dict) else tool


def _wrapped(tool: Schema) -> Schema:
    if "function" in tool or tool.get("type", "function") != "function":
        return tool
    return {"type": "function", "function": {key: value for key, value in tool.items() if key != "type"}}


def _as_text(value: object) -> str:
    return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False, default=str)


def spelled(text: Text) -> str:
    """For people to read. Where there are several messages, each has its role."""
    if isinstance(text, str):
        return text
    return "\n".join(f"{turn['role']}: " * (len(text) > 1) + message_text(turn) for turn in text)


def split_calls(text: str) -> tuple[str, list[ToolCall]]:
    """A text without the calls that it ends with, and those calls."""
    words, opened, rest = text.partition(CALL)
    if not opened or not rest.rstrip().endswith(END_CALL):
        return text, []
    try:
        return words.rstrip(), tool_calls(opened + rest, "")
    except MalformedError:
        return text, []


def with_opening_tag(message: Message, opening: str, *, anywhere: bool) -> Message:
    r"""Reasoning that has only its closing tag gets the `opening`. Unless `anywhere`, that tag must have its own line.

    >>> with_opening_tag({"role": "assistant", "content": "Hm.\n</think>\nYes."}, "<think>", anywhere=False)["content"]
    '<think>Hm.\n</think>\nYes.'
    """
    thought, closed, answer = message["content"].partition(END_THINK)
    if message["role"] != "assistant" or REASONING in message or not closed or THINK in thought:
        return message
    has_own_line = thought[-1:] in ("", "\n") and answer[:1] in ("", "\r", "\n")
    return {**message, "content": opening + message["content"]} if anywhere or has_own_line else message


def with_inline_reasoning(message: Message) -> Message:
    r"""
    >>> with_inline_reasoning({"role": "assistant", "content": "Yes.", "reasoning_content": "Hm."})["content"]
    '<think>\nHm.\n</think>\n\nYes.'
    """
    if REASONING not in message:
        return message
    rest = {key: value for key, value in message.items() if key != REASONING}
    return {**rest, "content": f"{THINK}\n{message[REASONING].strip()}\n{END_THINK}\n\n{message['content']}"}


def without_reasoning(message: Message) -> Message:
    if message["role"] != "assistant":
        return message
    rest = {key: value for key, value in message.items() if key != REASONING}
    reasoning, answer = split_reasoning(message["content"])
    return rest if reasoning is None else {**rest, "content": answer}
