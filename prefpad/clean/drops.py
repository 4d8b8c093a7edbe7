"""Dropping examples in one reading of the data: by their scores, prompts, margins, lengths and repeats.

An example is counted under the first reason that applies to it.
"""

import os
import unicodedata
from array import array
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import nullcontext, suppress
from dataclasses import dataclass, replace
from functools import cache, cached_property, partial
from pathlib import Path

import numpy as np
from xxhash import xxh3_64_intdigest

from prefpad.data import Source, open_source, transcript_turns
from prefpad.data.counts import Notices, RowCounts
from prefpad.data.images import IMAGE, ImageFile
from prefpad.data.layout import DataLayout
from prefpad.data.media import with_images
from prefpad.data.prompts import row_example
from prefpad.data.recognition import header_fit, layout_of
from prefpad.data.records import VOTES, MalformedError, Origin, Row, Text, TextExample, UnusableError
from prefpad.data.repeats import Identity, Repeats
from prefpad.data.score_records import AGAIN, read_score_records
from prefpad.data.splits import HELD_OUT, is_held_out
from prefpad.data.storage import Selection
from prefpad.data.values import quoted
from prefpad.data.views import outcomes
from prefpad.data.votes import Votes
from prefpad.encode.backend import Tokenizer
from prefpad.encode.chat.forms import message_text
from prefpad.encode.encoder import Encoder
from prefpad.encode.settings import EncodeSettings
from prefpad.encode.truncate import fits
from prefpad.errors import PrefPadError
from prefpad.notices import warn

KINDS = DUPLICATES, CONTRADICTIONS, TIES, REVERSED, OVERLONG = (
    "duplicates",
    "contradictions",
    "ties",
    "reversed",
    "overlong",
)


@dataclass(frozen=True)
class Candidate:
    """An example that may be dropped. The other fields need a model: `overlong` is the reason to drop it, if it is."""

    example: TextExample
    token_identity: Identity | None = None
    overlong: str | None = None

    @cached_property
    def text_identity(self) -> Identity:
        return Identity.of_text(self.example)


Test = Callable[[Candidate], str | None]  # the reason to drop an example, if there is one


def parse_kinds(lists: Iterable[str]) -> frozenset[str]:
    """
    >>> sorted(parse_kinds(["Ties, duplicates", "reversed"]))
    ['duplicates', 'reversed', 'ties']
    """
    kinds = frozenset(word for text in lists for word in text.lower().replace(",", " ").split())
    if unknown := sorted(kinds - set(KINDS)):
        raise PrefPadError(f'--drop does not know "{unknown[0]}". Choose among {",".join(KINDS)}.')
    return kinds


class Cleaner:
    def __init__(self, kinds: Collection[str], tests: Sequence[Test] = ()) -> None:
        self.kinds = kinds
        self.tests = tests
        self.dropped = Notices()
        self._repeats = Repeats() if DUPLICATES in kinds or CONTRADICTIONS in kinds else None
        self.seen = self._with_scores = 0
        self._selected = np.ones(0, dtype=bool)

    def sift(self, candidates: Iterable[Candidate]) -> Iterator[TextExample]:
        """Drop what can be judged from an example alone."""
        for candidate in candidates:
            example = candidate.example
            self.seen += 1
            reasons = [self._by_scores(example), *(test(candidate) for test in self.tests), candidate.overlong]
            if reason := next(filter(None, reasons), None):
                self.dropped.add(reason, example.origin)
                continue
            if self._repeats is not None:
                self._repeats.add(candidate.token_identity or candidate.text_identity, example.origin)
            yield example

    def conclude(self) -> None:
        """Drop the repeats among what `sift` let through, which only all examples together can show."""
        if self._repeats is not None:
            self._selected = self._unrepeated(self._repeats)
        if not self._with_scores and (idle := [kind for kind in (TIES, REVERSED) if kind in self.kinds]):
            warn(f"--drop {','.join(idle)} changes nothing, because no pair has both of its scores.")
        if not self.kept:
            raise PrefPadError(f"Nothing is left after dropping {self.dropped.describe()}. Drop less.")

    @property
    def selection(self) -> Selection | None:
        """Which of the examples from `sift` are left after `conclude`. It is None if all of them will be."""
        return None if self._repeats is None else lambda: self._selected

    @property
    def kept(self) -> int:
        return self.seen - self.dropped.counts.total()

    def _by_scores(self, example: TextExample) -> str | None:
        if VOTES[0] in example.numbers:
            self._with_scores += 1
            if TIES in self.kinds and Votes.of(example).share == 0.5:
                return "with even votes"
        better = example.numbers.get("score_chosen")
        worse = example.numbers.get("score_rejected")
        if better is None or worse is None:
            return None
        self._with_scores += 1
        if TIES in self.kinds and better == worse:
            return "with equal scores"
        return "with reversed scores" if REVERSED in self.kinds and better < worse else None

    def _unrepeated(self, repeats: Repeats) -> np.ndarray:
        """Both sides of a contradiction go, because the order of a file does not say which label is right."""
        keep = np.ones(len(repeats), dtype=bool)
        found = {}
        if DUPLICATES in self.kinds:
            found["duplicating an earlier one"] = repeats.duplicates()[0]
        if CONTRADICTIONS in self.kinds:
            found["contradicting an earlier one"] = repeats.contradictions()[0]
            found["contradicted by a later one"] = repeats.disputed()
        for reason, examples in found.items():
            if len(examples := examples[keep[examples]]):
                keep[examples] = False
                self.dropped.counts[reason] = len(examples)
                self.dropped.places[reason] = repeats.origins(examples[:1])
        return keep


class HeldOutPrompts:
    """The prompts of evaluation data. Those of the training data's `columns` that it has apply to it too."""

    def __init__(self, name: str, columns: Mapping[str, str], encoding: str | None) -> None:
        self.name = name
        self._hashes = set[int]()
        layout_for = cache(partial(_layout, columns))

        def is_header(cells: list[str]) -> int:
            return header_fit(cells, columns) or bool(layout_for(tuple(cells)).prompt_columns)

        lacking = Notices()
        names = dict[str, None]()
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


class LowMargins:
    """The margins from `prefpad score`, matched by `hash`, which survives converting, or else by file and line."""

    def __init__(self, path: Path, least: float) -> None:
        self.path = path
        self.least = least
        self._found = self._missing = 0
        self._places = _Places()
        self._by_hash: bool | None = None
        keys = array("Q")
        margins = array("d")
        for record in read_score_records(open_source(path)):
            self._by_hash = "hash" in record.values if self._by_hash is None else self._by_hash
            keys.append(record.content("hash") if self._by_hash else self._places.key(record.place()))
            margins.append(record.margin)
        if not keys:
            raise PrefPadError(f"{path} holds no scores. {AGAIN}")
        self._keys, first = np.unique(keys, return_index=True)
        self._margins = np.asarray(margins)[first]
        self._places = _Places()

    def __call__(self, candidate: Candidate) -> str | None:
        origin = candidate.example.origin
        key = np.uint64(candidate.text_identity.whole() if self._by_hash else self._places.key(origin))
        at = self._keys.searchsorted(key)
        if at == len(self._keys) or self._keys[at] != key:
            self._missing += 1
            return None
        self._found += 1
        return f"with a margin below {self.least:g}" if self._margins[at] < self.least else None

    def conclude(self) -> None:
        if not self._found:
            raise PrefPadError(f"{self.path} has a score for none of this data. {AGAIN}")
        if self._missing:
            total = self._missing + self._found
            warn(f"{self.path} has no score for {self._missing:,} of the {total:,}, so no margin drops those.")


class _Places:
    """A row of K replies has several pairs, which are told apart by their order."""

    def __init__(self) -> None:
        self._last: Origin | None = None
        self._earlier = 0

    def key(self, origin: Origin) -> int:
        self._earlier = self._earlier + 1 if origin == self._last else 0
        self._last = origin
        place = os.path.abspath(origin.source), origin.unit, origin.number, self._earlier
        return xxh3_64_intdigest(ascii(place).encode())


def tokenized(
    examples: Iterable[TextExample],
    tokenizer: Tokenizer,
    settings: EncodeSettings,
    counts: RowCounts,
    *,
    drop_overlong: bool,
    processor: object = None,
) -> Iterator[Candidate]:
    """Examples as a model would see them, so that cleaning finds what `prefpad inspect --model` reports.

    What training would skip at any length is skipped here too, and entered in `counts`. Nothing is cut.
    """
    encoder = Encoder(tokenizer, replace(settings, max_length=None, max_prompt_length=None), processor)
    for item in encoder.encode(examples, counts):
        assert item.example is not None
        overlong = drop_overlong and not fits(item.whole, settings)
        reason = f"longer than {settings.max_length} tokens" if overlong else None
        yield Candidate(item.example, item.whole.identity(), reason)
