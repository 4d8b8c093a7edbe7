r"""Reasoning and tool calls that are written into an assistant's text, between tags.

Reading leaves them there, because many chat templates keep text and drop a field. Encoding moves them to their fields
for a template that writes these its own way.
"""

from prefpad.data.parts import END_THINK, REASONING, THINK, ToolCall, tool_calls
from prefpad.data.records import MalformedError, Message

CALL, END_CALL = "<tool_call>", "</tool_call>"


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
