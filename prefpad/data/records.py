"""The records that reading produces: a row as found, and an example as understood."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from enum import Enum
from typing import Any, TypeVar

from prefpad.data.images import ImageFile
from prefpad.errors import PrefPadError

T = TypeVar("T")
Message = dict[str, Any]
Text = str | list[Message]
HeaderTest = Callable[[list[str]], int]  # how well these fit as column names, from 0 for not at all

NEEDS_PAIRS = (
    "DPO and reward models need a chosen and a rejected reply to each prompt. To train on this data as it is, give it "
    "to PrefPadKTOTrainer or recipes/kto.py."
)


@dataclass(frozen=True, slots=True)
class Origin:
    """Where a row stands: a file's line (from 1), or a table's row (from 0, as `dataset[i]` counts).

    >>> str(Origin("pairs.jsonl", 212))
    'pairs.jsonl, line 212'
    """

    source: str
    number: int
    unit: str = "line"

    def __str__(self) -> str:
        return f"{self.source}, {self.unit} {self.number}"


@dataclass(frozen=True, slots=True)
class Row:
    """One record of a source, before its layout is known."""

    values: dict[str, Any]
    origin: Origin


class Wanted(Enum):
    """What a command takes from a row."""

    EXAMPLES = "pairs, or replies with labels"
    REPLIES = "a prompt with all its replies, however they were judged"
    PROMPTS = "the prompt"


class DataKind(Enum):
    """What each example of a source holds. `sides` names its replies as TRL's columns do."""

    PAIRS = "pair", ("chosen", "rejected")
    UNPAIRED = "example", ("completion",)

    def __init__(self, noun: str, sides: tuple[str, ...]) -> None:
        self.noun, self.sides = noun, sides

    def require_pairs(self, where: object) -> None:
        if self is not DataKind.PAIRS:
            raise PrefPadError(f"{where} is unpaired: each row has one reply and a label, as for KTO. {NEEDS_PAIRS}")


@dataclass(frozen=True, slots=True)
class TextExample:
    """A prompt with a chosen and a rejected reply, or with one reply and a `label` that says if it is desirable.

    The prompt and the replies are all text, or all lists of messages. `IMAGE` marks each image's place in the
    prompt. A plain prompt may have no mark, as it may hold a model's own image token.
    """

    prompt: Text
    replies: tuple[Text, ...]
    origin: Origin
    label: bool | None = None
    numbers: dict[str, float] = field(default_factory=dict)  # a pair's scores, margin and reference log-probs
    tools: list[dict[str, Any]] | None = None
    chat_template_kwargs: dict[str, Any] | None = None
    row: Mapping[str, Any] = field(default_factory=dict, compare=False, repr=False)  # the source's own columns
    images: tuple[ImageFile, ...] = ()
    rejected_images: tuple[ImageFile, ...] | None = None  # what the rejected reply sees in place of `images`
    mends: tuple[str, ...] = field(default=(), compare=False)  # how reading changed the row, for the log

    @property
    def kind(self) -> DataKind:
        return DataKind.PAIRS if self.label is None else DataKind.UNPAIRED

    @property
    def shown(self) -> tuple[tuple[ImageFile, ...], ...]:
        """The images that each reply sees."""
        return (self.images, self.rejected_images) if self.rejected_images else (self.images,) * len(self.replies)

    @property
    def image_keys(self) -> list[list[str]]:
        return [[image.key for image in side] for side in self.shown]


def two_sides(replies: Sequence[T], label: bool | None, empty: T) -> Sequence[T]:
    """The chosen and the rejected side. A labelled reply counts as a pair whose other side is `empty`.

    >>> two_sides(["a", "b"], None, ""), two_sides(["a"], True, ""), two_sides(["a"], False, "")
    (['a', 'b'], ['a', ''], ['', 'a'])
    """
    return replies if label is None else [*replies, empty] if label else [empty, *replies]


class UnusableError(Exception):
    """A well-formed row that holds no preference. The message is the reason under which it is counted."""


class MalformedError(Exception):
    """A value that cannot be read. Whoever knows the row's origin turns this into a `PrefPadError`."""


def unreadable(name: object, error: Exception) -> PrefPadError:
    cause = str(getattr(error, "strerror", None) or error).rstrip(".")
    return PrefPadError(f"Cannot read {name}: {cause}. Check that the file is whole and that you may read it.")
