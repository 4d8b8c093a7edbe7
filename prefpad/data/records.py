"""The records that reading produces: a row as found, and an example as understood."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import asdict, dataclass, field
from enum import Enum, StrEnum
from typing import Any, NamedTuple, TypeVar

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
# The columns that `prefpad sample` and `prefpad rank --scores` write.
OF_REPLIES = REPLIES, FINISH_REASONS, SCORES, REWARD_MODEL = "replies", "finish_reasons", "scores", "reward_model"
FINISH_REASON = "finish_reason"  # of a reply that has an object or a row of its own
CUT = "length"  # the finish reason of a reply that hit the token limit
KEEP_CUT = "keep_cut"  # the column by which `rank --keep-cut` tells every later reader to use such replies
VOTES = ("votes_chosen", "votes_rejected", "votes_tied")
TRIALS_OF = "trials_of"  # the column that names the task of two converted trials
_NORMAL_ENDS = ("stop", "eos", "eos_token", "end_turn", "stop_sequence", "tool_calls", "tool_use", "function_call")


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


class DataKind(StrEnum):
    """What each example of a source holds."""

    PAIRS = "pairs"  # a chosen and a rejected reply
    UNPAIRED = "unpaired"  # one reply and a label
    GROUPS = "groups"  # any number of replies, and comparisons among them
    SUPERVISED = "supervised"  # one reply to imitate

    def __init__(self, kind: str) -> None:
        self.noun = {"pairs": "pair", "groups": "group"}.get(kind, "example")
        # The names of the replies, as in TRL's columns. Those of a group have none.
        self.sides: tuple[str, ...] = {"pairs": ("chosen", "rejected"), "groups": ()}.get(kind, ("completion",))

    def require_pairs(self, where: object) -> None:
        if self is DataKind.UNPAIRED:
            raise PrefPadError(f"{where} is unpaired: each row has one reply and a label, as for KTO. {NEEDS_PAIRS}")


@dataclass(frozen=True)
class Reading:
    """How a source is read.

    With no `kind`, it gives pairs or labelled replies, whichever it holds. `UNPAIRED` takes labels where there is a
    choice, and still gives pairs where there is none. Each other kind is given or refused.
    """

    kind: DataKind | None = None
    soft_labels: bool = False
    weight_column: str | None = None
    margin_from_scores: bool = False  # for groups only, since a pair carries its scores

    @property
    def needs_pairs(self) -> bool:
        return self.kind in (DataKind.PAIRS, DataKind.GROUPS) or self.soft_labels or bool(self.weight_column)

    def stored(self) -> dict[str, Any]:
        """What changes the examples, as JSON. It is empty for plain pairs and for labelled replies."""
        settings = {name: value for name, value in asdict(self).items() if value}
        if self.kind is not DataKind.GROUPS:
            settings.pop("margin_from_scores", None)
        if self.kind in (DataKind.PAIRS, DataKind.UNPAIRED):
            del settings["kind"]
        return settings


class Comparison(NamedTuple):
    """Two of an example's replies, by index. `target` is the share of the votes for `better`; a tie is 0.5."""

    better: int
    worse: int
    target: float = 1.0
    weight: float = 1.0
    margin: float = 0.0


@dataclass(frozen=True, slots=True)
class TextExample:
    """A prompt with its replies: a pair, a group with `comparisons`, or one reply, which may have a `label`.

    The prompt and the replies are all text, or all lists of messages. `IMAGE` marks each image's place in the
    prompt. A plain prompt may have no mark, as it may hold a model's own image token.
    """

    prompt: Text
    replies: tuple[Text, ...]
    origin: Origin
    label: bool | None = None
    numbers: dict[str, float] = field(default_factory=dict)  # of a pair: its scores, votes, margin and the like
    tools: list[dict[str, Any]] | None = None
    chat_template_kwargs: dict[str, Any] | None = None
    row: Mapping[str, Any] = field(default_factory=dict, compare=False, repr=False)  # the source's own columns
    images: tuple[ImageFile, ...] = ()
    rejected_images: tuple[ImageFile, ...] | None = None  # what the rejected reply sees in place of `images`
    mends: tuple[str, ...] = field(default=(), compare=False)  # how reading changed the row, for the log
    comparisons: tuple[Comparison, ...] = ()
    scores: tuple[float | None, ...] = field(default=(), compare=False)  # the row's own, where all replies are wanted
    task: str | None = None  # set if the replies are an agent's trials, which need not share the user's first words

    @property
    def kind(self) -> DataKind:
        if self.comparisons:
            return DataKind.GROUPS
        if self.label is not None:
            return DataKind.UNPAIRED
        return DataKind.SUPERVISED if len(self.replies) == 1 else DataKind.PAIRS

    @property
    def shown(self) -> tuple[tuple[ImageFile, ...], ...]:
        """The images that each reply sees."""
        return (self.images, self.rejected_images) if self.rejected_images else (self.images,) * len(self.replies)

    @property
    def image_keys(self) -> list[list[str]]:
        return [[image.key for image in side] for side in self.shown]


def is_finished(reason: object, row: Mapping[str, Any] | None = None) -> bool:
    """Whether a reply with this finish reason came to its own end. With none given, it did.

    In a `row` that says so, one that hit the token limit counts too.
    """
    if reason == CUT and row and str(row.get(KEEP_CUT)).lower() == "true":
        return True
    return not reason or str(reason).lower() in _NORMAL_ENDS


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
