"""The prompts of evaluation data, which training data should not hold."""

import unicodedata
from collections.abc import Iterator, Mapping, Sequence
from contextlib import nullcontext, suppress
from functools import cache, partial

from xxhash import xxh3_64_intdigest

from prefpad.clean.drops import Candidate
from prefpad.data import Source, open_source, transcript_turns
from prefpad.data.counts import Notices
from prefpad.data.images import IMAGE, ImageFile
from prefpad.data.layout import DataLayout
from prefpad.data.media import with_images
from prefpad.data.pairs import outcomes
from prefpad.data.prompts import row_example
from prefpad.data.recognition import header_fit, layout_of
from prefpad.data.records import MalformedError, Row, Text, TextExample, UnusableError
from prefpad.data.source import HELD_OUT, is_held_out
from prefpad.data.values import quoted
from prefpad.encode.chat.forms import message_text
from prefpad.errors import PrefPadError
from prefpad.notices import warn


class HeldOutPrompts:
    """`columns` is the training data's mapping. Those of its columns that the evaluation data has apply to it too."""

    def __init__(self, name: str, columns: Mapping[str, str], encoding: str | None) -> None:
        self.name, self._hashes = name, set[int]()
        layout_for = cache(partial(_layout, columns))

        def is_header(cells: list[str]) -> int:
            return header_fit(cells, columns) or bool(layout_for(tuple(cells)).prompt_columns)

        lacking, names = Notices(), dict[str, None]()
        for row in (row for source in _splits(name, encoding) for row in source.rows(is_header)):
            found = _prompts(row, layout_for(tuple(row.values)))
            hashes = {question_hash(each.prompt, each.images) for each in found} - {0}
            self._hashes |= hashes
            if not hashes:
                names = names or dict.fromkeys(row.values)
                lacking.add("with no prompt", row.origin)
        if not self._hashes:
            raise PrefPadError(
                f"Found no prompt in {name}, whose columns are {quoted(names) or 'none'}. Call the prompts' column "
                '"prompt", "question" or "messages".'
            )
        if lacking.counts:
            warn(f"Some rows of {name} exclude nothing: {lacking.describe()}.")

    def __call__(self, candidate: Candidate) -> str | None:
        example = candidate.example
        held_out = any(question_hash(example.prompt, images) in self._hashes for images in {(), example.images})
        return f"with a prompt from {self.name}" if held_out else None


def question_hash(prompt: Text, images: Sequence[ImageFile] = ()) -> int:
    """A hash of what the user says and shows, whatever its layout, case and spacing. It is 0 if there is nothing.

    >>> chat = [{"role": "system", "content": "Be brief."}, {"role": "user", "content": "why  so?"}]
    >>> transcript = "\\n\\nHuman: Why so?\\n\\nAssistant:"
    >>> question_hash("Why so? ") == question_hash(chat) == question_hash(transcript) != 0
    True
    """
    turns = prompt if isinstance(prompt, list) else transcript_turns(prompt) or [{"role": "user", "content": prompt}]
    said = " ".join(message_text(turn) for turn in turns if turn["role"] == "user")
    words = unicodedata.normalize("NFKC", said).replace(IMAGE, " ").casefold().split()
    words += [image.key for image in images]
    return xxh3_64_intdigest(" ".join(words).encode(errors="replace")) if words else 0


def _prompts(row: Row, layout: DataLayout) -> Iterator[TextExample]:
    """A row's prompt with its images, in each way that it can be read, whether or not the row's replies make a pair."""
    with suppress(UnusableError, MalformedError):
        found = row_example(row.values, layout, [], row.origin)
        with suppress(UnusableError, MalformedError):  # where the images cannot be had, the text stands alone
            found = with_images(found, layout)
        yield found
    if layout.form:
        with suppress(PrefPadError) if layout.has("images", "videos", "audios") else nullcontext():
            yield from (found for found in outcomes([row.values], layout, row.origin) if not isinstance(found, str))


def _layout(columns: Mapping[str, str], names: tuple[str, ...]) -> DataLayout:
    try:
        return layout_of(list(names), columns)
    except MalformedError:
        return layout_of(list(names), {role: name for role, name in columns.items() if name.split(".")[0] in names})


def _splits(name: str, encoding: str | None) -> Iterator[Source]:
    """Of data with splits, those for testing and validation."""
    whole = open_source(name, split=HELD_OUT, encoding=encoding)
    yield whole
    for split in whole.splits:
        if is_held_out(split) and split != whole.split:
            yield open_source(name, split=split, encoding=encoding)
