"""The plain form of a conversation as a chat template, so that a base model which was trained on that form can chat."""

import json

from prefpad.encode.backend import Tokenizer, text_ids
from prefpad.encode.settings import EncodeSettings, Frame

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
