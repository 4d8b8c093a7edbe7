"""Whether plain text is a question with its answers, which a chat model must see in its template, or text to continue.

One row can mislead, as a question may end in a stray space. So a source's rows vote, and all get the same form.
"""

import re
from collections.abc import Iterable
from itertools import islice

from prefpad.data.boundary import is_transcript
from prefpad.data.records import TextExample

VOTERS = 2048
MIXTURE_ENTRY = "mixture_entry"  # a column that numbers the sources of a mixture, so that each decides for itself

_FINISHED = re.compile(r"(?:[?？]\s*|[.!。！][ \t\r]*\n\s*)\Z")
# White space, a mark that calls for more, or the token with which some chat template calls on the assistant.
_LEFT_OPEN = re.compile(r"(?:[\s,，、(\[{=]|\[/INST\]|[|｜]>)\Z")
_GOES_ON = re.compile(r"\s|[,;:.!?)](?:\s|\Z)|[，。]")
_ENDING_CHARS = 32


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
    if not prompt.strip() or is_transcript(prompt):
        return True
    if replies and all(map(_GOES_ON.match, replies)):
        return True
    if len(replies) == 2 and _stood_joined(example):
        return True
    ending = prompt[-_ENDING_CHARS:]
    return bool(_LEFT_OPEN.search(ending)) and not _FINISHED.search(ending)


def are_questions(examples: Iterable[TextExample]) -> bool:
    """True unless most of the plain ones among a source's first examples continue their prompts."""
    votes = [continues(example) for example in islice(examples, VOTERS) if is_plain(example)]
    return 2 * sum(votes) <= len(votes)


def _stood_joined(example: TextExample) -> bool:
    """Whether the row has no prompt of its own, so that the prompt is what its two texts start with."""
    texts = [value for value in example.row.values() if isinstance(value, str)]
    return example.prompt not in texts and all(f"{example.prompt}{reply}" in texts for reply in example.replies)
