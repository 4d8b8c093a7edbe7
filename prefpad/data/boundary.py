"""Where the prompt ends and the replies begin, when the replies hold the prompt too."""

import re
from bisect import bisect_left
from collections.abc import Sequence
from typing import Any

from prefpad.data.messages import turn
from prefpad.data.records import Message, UnusableError

DIFFERENT_PROMPTS = "replies to different prompts"
EMPTY_REPLY = "empty reply"

_ASSISTANT = "\n\nAssistant:"
_OPENING = re.compile(r"\s*Human:")
_SPEAKER = re.compile(r"\n\n(Human|Assistant):")
# The words with which some template calls on the assistant.
_CALL = re.compile(r"(?i)(\[/INST\]|[|｜]>\w*|<fim_middle>|<start_of_turn>model|###\s*\w+:|\bassistant:)\s*\Z")
ENDING_CHARS = 32
CHANCE_CHARS = 100  # replies may share a shorter start by chance


def is_transcript(text: str) -> bool:
    return bool(_OPENING.match(text)) and _ASSISTANT in text


def is_rendered(prompt: str) -> bool:
    """Whether a plain prompt is in some template already."""
    return is_transcript(prompt) or bool(_CALL.search(prompt[-ENDING_CHARS:]))


def transcript_turns(prompt: str) -> list[Message] | None:
    r"""An HH prompt as messages, without its open last turn. None for any other text.

    >>> transcript_turns("\n\nHuman: Hi\n\nAssistant:")
    [{'role': 'user', 'content': 'Hi'}]
    """
    if not is_transcript(prompt) or not prompt.rstrip().endswith(_ASSISTANT):
        return None
    parts = _SPEAKER.split("\n\n" + prompt.strip())[1:-2]
    turns: list[Message] = []
    for speaker, text in zip(parts[::2], parts[1::2], strict=True):
        role = "user" if speaker == "Human" else "assistant"
        if turns and turns[-1]["role"] == role:  # many templates refuse two turns in a row from one side
            turns[-1]["content"] += "\n\n" + text.strip()
        else:
            turns.append(turn(role, text.strip()))
    return turns


def as_turns(prompt: str) -> list[Message]:
    """A plain prompt as a conversation."""
    return transcript_turns(prompt) or [turn("user", prompt.strip())]


def split_text(replies: Sequence[str]) -> tuple[str, list[str]]:
    r"""Cut transcripts after their last shared `Assistant:`, and other text where TRL does: where it diverges.

    >>> split_text(["The sky is blue.", "The sky is green."]), split_text(["Paris ", "London"])
    (('The sky is', [' blue.', ' green.']), ('', ['Paris ', 'London']))
    """
    first = replies[0]
    end = min(common_length(first, reply) for reply in replies)
    if all(map(is_transcript, replies)):
        marker = first.rfind(_ASSISTANT, 0, end)
        if marker < 0:
            raise UnusableError(DIFFERENT_PROMPTS)
        end = marker + len(_ASSISTANT)
    elif len(replies) == 1:
        end = 0
    elif end and (end == min(map(len, replies)) or first[end - 1] == " "):
        end -= 1  # a space goes with the next word, and no reply is left with nothing
    return first[:end], [reply[end:] for reply in replies]


def split_chat(prompt: list[Message], replies: list[list[Message]]) -> tuple[list[Message], list[list[Message]]]:
    """Move the turns that all replies open with into the prompt, which may be empty or hold some of them already."""
    asks = any(message["role"] == "user" for message in prompt)
    if not any(map(_opens_with_prompt, replies)) and (asks or len(replies) < 2):
        return prompt, replies

    first = replies[0]
    end = min(common_length(first, reply) for reply in replies)
    if len(replies) == 1:  # the reply is what follows the last question
        end = through_last_question(first) or 1
    elif end and end == min(map(len, replies)):  # keep the shortest side's last answer as its reply
        end -= first[end - 1]["role"] == "assistant"
    prompt = _merge(prompt, first[:end])
    replies = [reply[end:] for reply in replies]
    if any(map(_opens_with_prompt, replies)) and not is_answered(prompt):
        raise UnusableError(DIFFERENT_PROMPTS if all(replies) else EMPTY_REPLY)
    return prompt, replies


def split_conversations(conversations: list[list[Message]]) -> tuple[list[Message], list[list[Message]]]:
    """Cut whole conversations before their first answer, or earlier if they differ there.

    A greeting with which the assistant opens has nothing to answer, and stays in the prompt.
    """
    first = conversations[0]
    answers = (index for index, message in enumerate(first) if index and message["role"] == "assistant")
    end = min(next(answers, len(first)), *(common_length(first, each) for each in conversations))
    return first[:end], [each[end:] for each in conversations]


def through_last_question(messages: list[Message]) -> int:
    """How many messages there are up to the user's last one."""
    return max((index + 1 for index, message in enumerate(messages) if message["role"] == "user"), default=0)


def _opens_with_prompt(reply: list[Message]) -> bool:
    return bool(reply) and reply[0]["role"] in ("system", "user")


def is_answered(prompt: list[Message]) -> bool:
    return bool(prompt) and prompt[-1]["role"] == "assistant"


def _merge(prompt: list[Message], shared: list[Message]) -> list[Message]:
    """The prompt columns' turns and the replies' shared turns, each once."""
    if not prompt or not shared:
        return prompt or shared
    for start, message in enumerate(prompt):
        if message == shared[0] and prompt[start:] == shared[: len(prompt) - start]:
            return prompt[:start] + shared
    if is_answered(prompt):
        return prompt + shared
    # The replies word the question their own way, or give more of the conversation: they are what was judged.
    system = [] if shared[0]["role"] == "system" else [message for message in prompt if message["role"] == "system"]
    return system + shared if any(message["role"] == "user" for message in shared) else shared + prompt


def common_length(first: Sequence[Any], second: Sequence[Any]) -> int:
    """The length of the common prefix, by bisection: comparing slices is far faster than a loop over characters."""
    sizes = range(1, min(len(first), len(second)) + 1)
    return bisect_left(sizes, True, key=lambda size: first[:size] != second[:size])
