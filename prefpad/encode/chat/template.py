"""A chat template, and the form of messages that it reads. That is found by rendering small probes, once."""

import json
import re
from collections.abc import Callable
from dataclasses import replace
from functools import cache, cached_property
from importlib.metadata import distribution
from pathlib import Path
from typing import Any

from jinja2 import TemplateSyntaxError

from prefpad.data.parts import END_THINK, REASONING, THINK
from prefpad.data.records import Message
from prefpad.encode.backend import Tokenizer, text_ids
from prefpad.encode.chat.forms import (
    CALL,
    END_CALL,
    IMAGE_MARK,
    INLINE,
    TYPED_PART,
    Chat,
    MessageForm,
    plain_form,
    with_inline_reasoning,
)
from prefpad.encode.settings import EncodeSettings, Frame
from prefpad.errors import PrefPadError
from prefpad.notices import say

Switches = tuple[tuple[str, bool | str], ...]

_SWITCH_CHARS = 12  # "high" or "chat" may change what a template reads; a date or a passage does not
_FORMS_KEPT = 256
_MARKER = re.compile(r"<[^<>\s]+>|\[[^\[\]\s]+\]")

_ASK = {"role": "user", "content": "probeQuestion"}
_ANSWER = {"role": "assistant", "content": "probeAnswer"}
_THINKING = {**_ANSWER, REASONING: "probeThought"}
_FUNCTION = {"name": "probeName", "arguments": {"probeKey": "probeValue"}}
_CALL = {"type": "function", "function": _FUNCTION}
_CALLING: Message = {"role": "assistant", "content": "", "tool_calls": [_CALL]}
_RESULT = {"role": "tool", "content": "probeResult"}
_SYSTEM = {"role": "system", "content": "probeRule"}
_TOOL = {
    "name": "probeName",
    "description": "probeUse",
    "parameters": {"type": "object", "properties": {"probeKey": {"type": "string", "description": "A key."}}},
}
PLAIN_FORM = "in the plain `User: … Assistant: …` form"

# The twin of `plain_form`. It follows a line that sets `marks`.
_BODY = r"""
{{- marks.opening }}
{%- if tools %}{{ "Tools: " ~ (tools | tojson) ~ "\n\n" }}{% endif %}
{%- for message in messages %}
    {%- set text %}
        {%- if message.role == "assistant" and message.reasoning_content is string %}
            {{- "<think>\n" ~ (message.reasoning_content | trim) ~ "\n</think>\n\n" }}
        {%- endif %}
        {%- if message.content is string %}
            {{- message.content }}
        {%- else %}
            {%- for part in message.content or [] %}
                {{- part.text if part.type == "text" else marks.image }}
            {%- endfor %}
        {%- endif %}
    {%- endset %}
    {%- if message.tool_calls %}
        {%- set text = (text ~ " " ~ (message.tool_calls | tojson)).lstrip() %}
    {%- endif %}
    {{- ("" if loop.first else "\n\n") ~ (message.role | capitalize) ~ ": " ~ text }}
{%- endfor %}
{{- "\n\nAssistant:" ~ marks.after_prompt if add_generation_prompt else marks.closing }}"""


class TemplateRefusedError(PrefPadError):
    """One pair cannot be rendered, for example because the chat template wants its roles to alternate."""


class Template:
    """`source` is Jinja text, or several by name. With none, conversations take the plain form."""

    def __init__(self, tokenizer: Tokenizer, source: str | dict[str, str] | None) -> None:
        self.tokenizer = tokenizer
        self.source = source
        self._forms: dict[Switches, MessageForm] = {}

    def form(self, chat: Chat) -> MessageForm:
        """A row's `chat_template_kwargs` can change it: some templates read reasoning only with thinking turned on."""
        if not self.source:
            return MessageForm()
        key = switches(chat)
        if key not in self._forms:
            if len(self._forms) == _FORMS_KEPT:
                self._forms.clear()
            self._forms[key] = self._with_reasoning(self._form_of_turns, Chat([], options=dict(key)))
        return self._forms[key]

    def write(self, messages: list[Message], chat: Chat, *, closed: bool) -> str:
        """Render `messages` with the chat's tools and options. An open text waits for the assistant."""
        if not self.source:
            return plain_form(messages, chat.tools, closed=closed)
        return self._render(self.form(chat), messages, chat, closed=closed)

    def turn_frames(self) -> str:
        """What the template writes around the turns of each role, with no reasoning and no calls."""
        if not self.source:
            return ""
        chat = Chat([])
        talks = ([_ASK, _ANSWER, _ASK, _ANSWER], [_SYSTEM, _ASK, _ANSWER], [_ASK, _ANSWER, _RESULT, _ANSWER])
        return "".join(self._probe(self.form(chat), talk, chat) for talk in talks)

    def writes_a_reply(self) -> bool:
        """False for one that refuses a bare question and answer, whose `reply_ending` is then not known."""
        return "probeAnswer" in self._probe(self.form(Chat([])), [_ASK, _ANSWER], Chat([]))

    def reply_ending(self) -> str:
        """What the template writes after the last reply."""
        return self._probe(self.form(Chat([])), [_ASK, _ANSWER], Chat([])).partition("probeAnswer")[2]

    @cached_property
    def _form_of_turns(self) -> MessageForm:
        """The form of everything but reasoning."""
        first = self._first_that_works
        bare = Chat([])
        with_tools = Chat([], tools=[_TOOL])
        form = first(MessageForm(), [_ASK, _ANSWER], bare, _has("probeAnswer"), {"typed_text": True})
        if "image" in str(self.source):
            shown = [{**_ASK, "content": f"{IMAGE_MARK}probeQuestion"}, _ANSWER]
            text = self._probe(replace(form, typed_images=True), shown, bare)
            form = replace(form, typed_images="probeQuestion" in text and "'type'" not in text)
        rules = [{**_SYSTEM, "role": "developer"}, _ASK, _ANSWER]
        form = first(form, rules, bare, _has("probeRule"), {"developer_role": "system"})
        form = first(form, [_ASK, _ANSWER], with_tools, _has("probeUse"), {"wrapped_tools": False})

        calls = ({"text_arguments": True}, {"linked": True}, {"text_arguments": True, "linked": True})
        form = first(form, [_ASK, _CALLING], with_tools, _has_call, *calls)
        tagged = {"role": "assistant", "content": f"{CALL}\n{json.dumps(_FUNCTION)}\n{END_CALL}"}
        as_field, as_tags = (self._probe(form, [_ASK, reply], with_tools) for reply in (_CALLING, tagged))
        form = replace(form, own_call_tags=_has_call(as_field) and _differ(as_field, as_tags))

        used = [_ASK, {**_CALLING, "tool_calls": [{"id": "probeId00", **_CALL}]}, _RESULT, _ANSWER]
        roles = ({"tool_role": role} for role in ("ipython", "environment", "observation"))
        form = first(form, used, with_tools, _has("probeResult"), {"linked": True}, *roles)
        names = self._probe(replace(form, linked=True), used, with_tools).count("probeName")
        return first(form, used, with_tools, lambda text: text.count("probeName") >= names, {"linked": True})

    def _with_reasoning(self, form: MessageForm, chat: Chat) -> MessageForm:
        _, tag, rest = self._probe(form, [_ASK], chat, closed=False).rpartition(THINK)
        opened = tag + rest if tag and not rest.strip() else ""
        form = replace(form, knows_think_tags=bool(opened) or END_THINK in str(self.source), opened_thought=opened)
        others = ({"reasoning": name} for name in ("reasoning", TYPED_PART, "thinking"))
        form = self._first_that_works(form, [_ASK, _THINKING], chat, _has_thought, *others)
        replies = (_THINKING, with_inline_reasoning(_THINKING))
        as_field, as_tags = (self._probe(form, [_ASK, reply], chat) for reply in replies)
        if "probeThought" in as_field:
            return replace(form, own_reasoning_tags=_differ(as_field, as_tags))
        # Any template may pass the tags through. Only one that knows them is for a model that reasons that way.
        if THINK in str(self.source) and "probeThought" in as_tags and _reply_of(as_tags).count(END_THINK) == 1:
            return replace(form, reasoning=INLINE)
        return form

    def _first_that_works(
        self, form: MessageForm, talk: list[Message], chat: Chat, works: Callable[[str], bool], *changes: dict[str, Any]
    ) -> MessageForm:
        """The form as it is if that works, or else with the first change that does."""
        tries = (replace(form, **change) for change in ({}, *changes))
        return next((each for each in tries if works(self._probe(each, talk, chat))), form)

    def _probe(self, form: MessageForm, messages: list[Message], chat: Chat, *, closed: bool = True) -> str:
        try:
            return self._render(form, messages, chat, closed=closed)
        except TemplateRefusedError:
            return ""

    def _render(self, form: MessageForm, messages: list[Message], chat: Chat, *, closed: bool) -> str:
        # Of a tokenizer's several templates, transformers picks one by whether there are tools.
        settings = {"chat_template": self.source if isinstance(self.source, str) else None}
        try:
            return self.tokenizer.apply_chat_template(
                form.messages(messages),
                tokenize=False,
                add_generation_prompt=not closed,
                **{**settings, "tools": form.tools(chat.tools), **chat.options},
            )
        except TemplateSyntaxError as error:
            raise PrefPadError(
                f"The chat template is not valid Jinja, at line {error.lineno}: {str(error).rstrip('.')}. Mend it, "
                "or give another as `chat_template`."
            ) from None
        except Exception as error:  # a template is a program, and fails with whatever its operations raise
            raise TemplateRefusedError(f"the chat template refuses it: {str(error)[:120].rstrip('.')}") from None


def switches(chat: Chat) -> Switches:
    """The chat's options that may change how a template behaves."""
    return tuple(
        (name, value)
        for name, value in chat.options.items()
        if isinstance(value, bool) or (isinstance(value, str) and len(value) <= _SWITCH_CHARS)
    )


def _has(word: str) -> Callable[[str], bool]:
    return lambda text: word in text


def _has_call(text: str) -> bool:
    """Whether the arguments are there, and are neither JSON within JSON nor a Python dict that was printed."""
    return "probeValue" in text and r"\"probeValue" not in text and str(_FUNCTION["arguments"]) not in text


def _has_thought(text: str) -> bool:
    """Whether the reasoning is there, and not as a list of parts that was printed."""
    return "probeThought" in text and "type" not in _reply_of(text)


def _reply_of(text: str) -> str:
    return text.rpartition("probeQuestion")[2]


def _differ(first: str, second: str) -> bool:
    return "".join(first.split()) != "".join(second.split())


def own_template(tokenizer: Tokenizer) -> str | dict[str, str] | None:
    """The tokenizer's template, unless that only spells out the plain form. So saving one changes no ids."""
    template = tokenizer.chat_template
    return None if isinstance(template, str) and template.endswith(_BODY) else template


def provide_template(tokenizer: Tokenizer, settings: EncodeSettings, image: str) -> None:
    """Give the tokenizer a template that yields the ids of training. `image` is what marks an image's place."""
    frame = Frame.of(tokenizer, seq2seq=settings.seq2seq, framing=settings.framing)
    opening = "".join(tokenizer.convert_ids_to_tokens(list(frame.prefix)))
    suffix = "".join(tokenizer.convert_ids_to_tokens(list(frame.suffix)))
    alone, spaced, joined = text_ids(tokenizer, ["User:", f"{opening} User:", f"{opening}User:"])
    wanted = [*frame.prefix, *alone.tolist()]
    if joined.tolist() != wanted and spaced.tolist() == wanted:  # SentencePiece starts a text as if after a space
        opening += " "
    marks = {
        "opening": opening,
        "closing": suffix if frame.encoder or settings.seq2seq else tokenizer.eos_token or suffix,
        "after_prompt": suffix if settings.seq2seq else "",
        "image": image,
    }
    tokenizer.chat_template = f"{{%- set marks = {json.dumps(marks, ensure_ascii=False)} %}}{_BODY}"


def end_replies_with(tokenizer: Tokenizer, token: str) -> None:
    """Change the tokenizer's template so that `token` ends a reply, in place of its marker if it spells one out."""
    marker = _MARKER.search(Template(tokenizer, tokenizer.chat_template).reply_ending())
    last_reply = "not add_generation_prompt and messages[-1].role == 'assistant'"

    def changed(source: str) -> str:
        if marker and marker[0] in source:
            return source.replace(marker[0], token)
        return f"{source}{{%- if {last_reply} %}}{token}{{% endif %}}"

    source = tokenizer.chat_template
    several = isinstance(source, dict)
    tokenizer.chat_template = {name: changed(text) for name, text in source.items()} if several else changed(source)
    say(f"The chat template is changed to end each reply with {token}, at which this model stops.")


@cache
def shipped_templates() -> dict[str, Path]:
    """The templates that come with TRL, by their text. Importing TRL would take seconds."""
    return {path.read_text(encoding="utf-8").strip(): path for path in template_files()}


def template_files() -> list[Path]:
    return sorted(Path(str(distribution("trl").locate_file("trl/chat_templates"))).glob("*.jinja"))
