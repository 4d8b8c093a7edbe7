"""Whether plain text is a question with its answers, which a chat model must see in its template, or text to continue.

One row can mislead, as a question may end in a stray space. So a source's rows vote, and all get the same form.
"""

import re
from collections.abc import Iterable
from itertools import islice

from prefpad.data.boundary import ENDING_CHARS, is_rendered
from prefpad.data.json_columns import stood_joined
from prefpad.data.records import TextExample

VOTERS = 2048
MIXTURE_ENTRY = "mixture_entry"  # a column that numbers the sources of a mixture, so that each decides for itself

_FINISHED = re.compile(r"(?:[?？]\s*|(?:[.!。！]|```)\s+)\Z")
_LEFT_OPEN = re.compile(r"[\s,，、(\[{=]\Z")  # white space, or a mark that calls for more
_GOES_ON = re.compile(r"\s|[,;:.!?)](?:\s|\Z)|[，。]")


def is_plain(example: TextExample) -> bool:
    """A question about an image is always a chat, and so does not count."""
    return isinstance(example.prompt, str) and not example.images


def continues(example: TextExample) -> bool:
    """Whether a plain prompt and its replies, if it has any yet, read as one text when they are joined.

    >>> from prefpad.data.records import Origin
    >>> rows = [("The sky is", " blue."), ("Sum: ", "4"), ("Why?", "Air."), ("Why? ", "Air."), ("Name one:", "Red")]
    >>> [continues(TextExample(prompt, (reply,), Origin("", 0))) for prompt, reply in rows]
    [True, True, False, False, False]
    """
    prompt = str(example.prompt)
    replies = [str(reply) for reply in example.replies if reply]
    if not prompt.strip() or is_rendered(prompt) or stood_joined(example):
        return True
    ending = prompt[-ENDING_CHARS:]
    if ending.rstrip().endswith(("?", "？")) and not any(reply.lstrip()[:1].islower() for reply in replies):
        return False  # many models open an answer with white space
    if replies and all(map(_GOES_ON.match, replies)):
        return True
    return bool(_LEFT_OPEN.search(ending)) and not _FINISHED.search(ending)


def are_questions(examples: Iterable[TextExample]) -> bool:
    """True unless most of the plain ones among a source's first examples continue their prompts."""
    votes = [continues(example) for example in islice(examples, VOTERS) if is_plain(example)]
    return 2 * sum(votes) <= len(votes)


def after_system_prompt(prompt: str, system: str | None) -> str:
    """A prompt that `prefpad sample` wrote has it already."""
    opening = f"{system}\n\n" if system else ""
    return opening + prompt.removeprefix(opening)
