"""From the tokens that a chat model wrote to the message that training encodes as those tokens.

No model's format is known here. The chat template writes a few probe messages, and what it puts around their pieces
shows how to find those pieces in a reply. Each reading is encoded again, and the one that gives the reply back is kept.
"""

import ast
import json
import re
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace
from itertools import islice, product
from typing import Any, NamedTuple

from prefpad.data.boundary import common_length
from prefpad.data.counts import Notices
from prefpad.data.messages import turn
from prefpad.data.parts import REASONING, ToolCall
from prefpad.data.records import Message, TextExample
from prefpad.encode.encoder import Encoder
from prefpad.encode.store import digest
from prefpad.errors import PrefPadError

_THOUGHT = "probeThought"
_WORDS = "probeAnswer"
_NAME = "probeName"
_ID = "probeId00"
_KEYS = ("probeKeyA", "probeKeyB")
_TEXTS = ("probeValueA", "probeValueB")
_NUMBERS = (71717, 72727)
_WILDCARDS = {
    _THOUGHT: r"(?P<thought>.*?)",
    _WORDS: r"(?P<words>.*?)",
    _NAME: r"(?P<name>[\w.\-]+)",
    _ID: r"(?P<id>\w+)",
}
_KEY = r"[\w.\-]+"
_FORMATS_KEPT = 64


class _ValueFrame(NamedTuple):
    """The template's text before an argument's value, from there to the next key, and after the last value."""

    assign: str
    between: str
    close: str


class _CallFormat(NamedTuple):
    head: re.Pattern[str]  # from the name to the first key or, for JSON, to the opening brace
    names: int  # how often that has the name
    is_json: bool
    text: _ValueFrame
    other: _ValueFrame  # for a value that is not text
    before_words: str | None  # the end of the last call, where the words come after it


class _ReplyFormat(NamedTuple):
    """Each of `shapes` matches a whole reply, or all that comes before the name of its first call."""

    shapes: list[tuple[re.Pattern[str], bool]]  # with whether calls follow
    thought_opening: str | None  # it is blank where the prompt opens the reasoning
    thought_closing: str
    calls: _CallFormat | None
    frames_words: bool  # whether even a plain answer has tags around it


class ReplyReader:
    def __init__(self, encoder: Encoder, ends: list[int]) -> None:
        """`ends` are the tokens at which generation stops."""
        self.encoder = encoder
        self.ends = ends
        self.tokenizer: Any = encoder.renderer.tokenizer
        self._formats: dict[str, _ReplyFormat] = {}

    def read(self, example: TextExample, prompt: list[int], ids: list[int]) -> tuple[Message, bool]:
        """The message for `ids`, which lack their end token, and whether training will see exactly those.

        Where no reading gives the text back, the first that fits the template's frames is the nearest.
        """
        text = self.decode(prompt, ids)
        readings = []
        for message in self._readings(example, prompt, ids, text):
            if (encoded := self._encoded(example, message, prompt)) == ids:
                return message, True
            if encoded is not None and self.decode(prompt, encoded) == text:
                return message, False
            readings.append(message)
        return readings[0], False

    def decode(self, context: list[int], ids: list[int]) -> str:
        """The prompt's last tokens decide whether a reply opens with a space."""
        before, whole = (
            self.tokenizer.decode(each, clean_up_tokenization_spaces=False)
            for each in (context[-8:], context[-8:] + ids)
        )
        return whole[common_length(before, whole) :]

    def _encoded(self, example: TextExample, message: Message, prompt: list[int]) -> list[int] | None:
        """What follows the `prompt` in training, up to the end token. None if the template writes no such thing."""
        try:
            tokens = self.encoder.encode_one(replace(example, replies=([message],), label=True)).whole
        except PrefPadError:
            return None
        whole = [*tokens.prompt.tolist(), *tokens.replies[0].tolist()]
        # Some templates leave the end of their generation prompt out of a reply that has no reasoning.
        if (shared := common_length(prompt, whole)) < len(prompt) and REASONING in message:
            return None
        ids = whole[shared:]
        return ids[: next((at for at, token in enumerate(ids) if token in self.ends), None)]

    def _readings(self, example: TextExample, prompt: list[int], ids: list[int], text: str) -> Iterator[Message]:
        """Those with the most structure come first."""
        if getattr(self.tokenizer, "response_template", None):  # the model's own parser
            with suppress(ValueError, TypeError, KeyError):
                parsed = self.tokenizer.parse_response(ids, prefix=prompt)
                thought = parsed.get(REASONING) or parsed.get("thinking")
                yield _message(parsed.get("content"), thought, parsed.get("tool_calls"))
        found = self._format(example)
        is_read = False
        for shape, has_calls in found.shapes:
            if not (match := shape.match(text)):
                continue
            words = match.groupdict().get("words")
            calls = []
            if has_calls and found.calls:
                calls = _calls(text[match.end() :], found.calls, example)
                if found.calls.before_words:
                    words = text.rpartition(found.calls.before_words)[2]
            if calls or not has_calls:
                is_read = True
                yield _message(words, match.groupdict().get("thought"), calls)
        if not is_read:
            thought, rest = _leading_thought(text, found)
            calls = _loose_calls(rest, example) if found.frames_words else []
            if thought is not None or calls:
                yield _message("" if calls else rest, thought, calls)
            if thought is not None and not (found.thought_opening or "").strip():
                return  # the prompt opened the reasoning, so the text cannot be the answer
        yield _message(text, None, [])

    def _format(self, example: TextExample) -> _ReplyFormat:
        """A row's tools and options can change how the template writes a reply."""
        key = digest([bool(example.tools), example.chat_template_kwargs])
        if key not in self._formats:
            if len(self._formats) == _FORMATS_KEPT:
                self._formats.clear()
            asked = replace(example, prompt=[turn("user", "probeQuestion")], images=())
            self._formats[key] = self._learn(asked)
        return self._formats[key]

    def _learn(self, asked: TextExample) -> _ReplyFormat:
        prompt = self.encoder.encode_prompt(asked, Notices()).prompt.tolist()

        def written(words: str, thought: str, values: tuple[object, ...]) -> str:
            function = {"name": _NAME, "arguments": dict(zip(_KEYS, values, strict=False))}
            calls = [{"id": _ID, "type": "function", "function": function}] if values else []
            return self.decode(prompt, self._encoded(asked, _message(words, thought, calls), prompt) or [])

        shapes = []
        for values, thought, words in product((_TEXTS, ()), (_THOUGHT, ""), (_WORDS, "")):
            text = written(words, thought, values) if (values and asked.tools) or (words and not values) else ""
            if values and _NAME in text:
                shapes.append((re.compile(_pattern(text.partition(_NAME)[0]) + r"(?=\w)", re.DOTALL), True))
            elif _WORDS in text and text != _WORDS:
                shapes.append((re.compile(_pattern(text) + r"\Z", re.DOTALL), False))
        opening, thinks, rest = written(_WORDS, _THOUGHT, ()).partition(_THOUGHT)
        calls = None
        for thought in ("", _THOUGHT) if asked.tools else ():
            probes = (written("", thought, _TEXTS), written("", thought, _NUMBERS), written(_WORDS, thought, _TEXTS))
            calls = calls or _call_format(*probes)
        frames_words = written(_WORDS, "", ()).strip() != _WORDS
        return _ReplyFormat(shapes, opening if thinks else None, _first_tag(rest).strip(), calls, frames_words)


def _message(words: str | None, thought: str | None, calls: list[ToolCall] | None) -> Message:
    fields = {REASONING: thought if thought and thought.strip() else None, "tool_calls": calls}
    return turn("assistant", words or "") | {name: value for name, value in fields.items() if value}


def _pattern(written: str) -> str:
    """For text like this, with other pieces in place of the probes', and with any white space in its frames."""
    parts = []
    seen = set()
    for part in re.split(rf"({'|'.join(_WILDCARDS)}|\s+)", written):
        if part in _WILDCARDS:
            parts.append(_KEY if part in seen else _WILDCARDS[part])
            seen.add(part)
        else:
            parts.append(r"\s*" if part.isspace() else re.escape(part))
    return "".join(parts)


def _first_tag(text: str) -> str:
    """Or the first character, with the white space before it."""
    return "".join(re.findall(r"\s*(?:<[^<>]*>|\[/\w+\]|\S)", text)[:1])


def _leading_thought(text: str, form: _ReplyFormat) -> tuple[str | None, str]:
    """The reasoning that a reply of no known shape opens with, which may never end, and what follows it."""
    if form.thought_opening is None or not text.lstrip().startswith(opening := form.thought_opening.strip()):
        return None, text
    text = text.lstrip().removeprefix(opening) if opening else text
    thought, _, rest = text.partition(form.thought_closing) if form.thought_closing else (text, "", "")
    return thought, rest


def _loose_calls(text: str, example: TextExample) -> list[ToolCall]:
    """A tool's name and then JSON. gpt-oss orders the tags around those otherwise than its own template does."""
    for name in _tools(example):
        if match := re.search(rf"\b{re.escape(name)}\b[^{{}}\n]{{0,60}}(?=\{{)", text):
            with suppress(ValueError, RecursionError):
                arguments, end = json.JSONDecoder().raw_decode(text, match.end())
                if not text[end:].strip():
                    return [{"type": "function", "function": {"name": name, "arguments": arguments}}]
    return []


def _tools(example: TextExample) -> dict[str, dict[str, Any]]:
    functions = (tool.get("function", tool) for tool in example.tools or ())
    return {str(function.get("name")): function for function in functions}


def _call_format(with_texts: str, with_numbers: str, with_words: str) -> _CallFormat | None:
    """From a call with two texts as its arguments, one with two numbers, and the first with words beside it."""
    found = [
        re.search(f"({_NAME}.*?){_KEYS[0]}(.*){values[0]}(.*){_KEYS[1]}.*{values[1]}(.*)", written, re.DOTALL)
        for written, values in ((with_texts, _TEXTS), (with_numbers, _NUMBERS))
    ]
    if not (found[0] and found[1]):
        return None
    head, assign, between, rest = found[0].groups()
    _, other_assign, other_between, other_rest = found[1].groups()
    # What follows the last value's own tag or bracket depends on whether another call does.
    close = _first_tag(other_rest)
    quote = rest.removesuffix(other_rest) if rest.endswith(other_rest) else ""
    frames = (_ValueFrame(assign, between, quote + close), _ValueFrame(other_assign, other_between, close))
    is_json = head.endswith('{"')
    pattern = _pattern(head[:-2]) + r"\s*(?=\{)" if is_json else _pattern(head)
    ending, has_words, _ = with_words.partition(_TEXTS[1] + quote)[2].partition(_WORDS)
    before_words = ending.removeprefix(close) if has_words else None
    return _CallFormat(re.compile(pattern, re.DOTALL), head.count(_NAME), is_json, *frames, before_words)


def _calls(text: str, form: _CallFormat, example: TextExample) -> list[ToolCall]:
    """`text` starts with the name of the first call. Empty if any of them cannot be read."""
    tools = _tools(example)
    any_name = re.compile(rf"(?<![\w\-])({'|'.join(map(re.escape, tools))})(?![\w\-])")
    calls = []
    at = 0
    while True:
        head = form.head.match(text, at)
        if not (name := head or (None if form.is_json else any_name.match(text, at))):
            return []
        arguments: Any = {}
        end = name.end()
        if head and form.is_json:
            try:
                arguments, end = json.JSONDecoder().raw_decode(text, end)
            except (ValueError, RecursionError):
                return []
        elif head:
            arguments, end = _arguments(text, end, form, tools.get(name[1], {}))
        else:  # a call with no arguments ends before the first key's tag
            end = max(match.end() for match in islice(any_name.finditer(text, at), form.names))
        call = {"type": "function", "function": {"name": name[1], "arguments": arguments}}
        calls.append({"id": head["id"], **call} if head and "id" in head.groupdict() else call)
        last = text.rfind(form.before_words) if form.before_words else len(text)
        if not (following := any_name.search(text, end, last)):
            return calls
        at = following.start()


def _arguments(text: str, at: int, form: _CallFormat, tool: dict[str, Any]) -> tuple[dict[str, Any], int]:
    """Those that start at `at`, as keys and values in the template's own notation, and where they end."""
    frames = (form.text, form.other)
    any_key = rf"(?={_KEY}(?:{'|'.join(_pattern(frame.assign) for frame in frames)}))"
    properties = (tool.get("parameters") or {}).get("properties") or {}
    arguments: dict[str, Any] = {}
    while True:
        for frame in frames:
            value = rf"(?P<value>.*?)(?:(?P<more>{re.escape(frame.between)}{any_key})|{re.escape(frame.close)})"
            if match := re.compile(rf"(?P<key>{_KEY}){re.escape(frame.assign)}{value}", re.DOTALL).match(text, at):
                break
        else:
            return arguments, at
        marked = form.text.assign != form.other.assign
        schema = properties.get(match["key"]) or {}
        is_text = frame is form.text if marked else schema.get("type", "string") == "string"
        arguments[match["key"]] = match["value"] if is_text else _literal(match["value"], form.text, form.other)
        at = match.end()
        if match["more"] is None:
            return arguments, at


def _literal(written: str, text: _ValueFrame, other: _ValueFrame) -> object:
    """A value that is not text, as JSON, as Python, or with bare keys and the template's own quotes."""
    quote = text.assign.removeprefix(other.assign)
    pieces = written.split(quote) if quote and quote != text.assign else [written]
    requoted = "".join(
        json.dumps(piece) if at % 2 else re.sub(r"([{,])(\w+):", r'\1"\2":', piece) for at, piece in enumerate(pieces)
    )
    for parse, source in ((json.loads, written), (ast.literal_eval, written), (json.loads, requoted)):
        with suppress(ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
            return json.loads(json.dumps(parse(source)))
    return written
