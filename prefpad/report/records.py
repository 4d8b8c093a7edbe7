"""A report as plain data. The field names are the keys of `--json`: add to them, but rename or remove none."""

import json
from dataclasses import asdict, dataclass, field
from typing import Literal

from prefpad.data.images import ImageFile
from prefpad.data.records import DataKind, Origin
from prefpad.encode.settings import EncodeSettings

JSON_VERSION = 1

Mark = Literal["prompt", "reply", "scored", "unscored", "cut", "shared"]
Unit = Literal["tokens", "characters"]

_SIDES = {
    DataKind.PAIRS: ("chosen", "rejected"),
    DataKind.UNPAIRED: ("desirable", "undesirable"),
    DataKind.GROUPS: ("better reply", "worse reply"),
    DataKind.SUPERVISED: ("reply",),
}


@dataclass(frozen=True)
class Finding:
    """How many pairs something holds for, and the first of them. `earlier[i]` is the pair that `first[i]` echoes."""

    reason: str
    count: int
    first: list[Origin]
    earlier: list[Origin] = field(default_factory=list)


@dataclass(frozen=True)
class ScoreFindings:
    pairs: int
    ties: Finding
    reversed: Finding


@dataclass(frozen=True)
class Labels:
    """Of the kept examples of unpaired data, with the KTO weights that suit them. Those need both labels to occur."""

    desirable: int
    undesirable: int
    desirable_weight: float | None
    undesirable_weight: float | None


@dataclass(frozen=True)
class GroupCounts:
    """Over all the kept groups."""

    replies: int
    most_replies: int
    comparisons: int
    ties: int


@dataclass(frozen=True)
class Agreement:
    """Of the `pairs` with several votes. `agreement` is the chance that two votes on one pair are the same."""

    pairs: int
    votes: int
    unanimous: int
    even: int
    agreement: float
    merged: bool  # whether each pair stands in one row already


@dataclass(frozen=True)
class Spread:
    """Percentiles, and a histogram from 0 whose last bin also takes everything beyond it."""

    p50: int
    p90: int
    p95: int
    p99: int
    max: int
    bin_width: int
    bins: list[int]


@dataclass(frozen=True)
class Lengths:
    """Of `pairs` pairs, before any cut. `pair` is the prompt with the longer reply, which `max_length` limits.

    In unpaired data, `chosen` is of the desirable replies, and `rejected` of the undesirable ones. In groups, they are
    of the two sides of each comparison. Supervised data has only `chosen`.
    """

    unit: Unit
    pairs: int
    prompt: Spread
    chosen: Spread
    rejected: Spread
    pair: Spread
    chosen_longer: int
    rejected_longer: int


@dataclass(frozen=True)
class Fit:
    """The pairs that are whole at the present `max_length`, and at the suggested one."""

    whole: int
    suggested_max_length: int
    whole_at_suggested: int
    model_positions: int | None


@dataclass(frozen=True)
class SlotCounts:
    """Token slots in one epoch. `grouped` is packed with `group_by_prompt`, and None where no prompt repeats.

    `as_groups` is what pairs would take with `group_loss`, and `as_pairs` what groups would take as padded pairs.
    """

    batch_size: int
    sampled_pairs: int
    tokens: int
    padded: int
    packed: int
    grouped: int | None
    as_groups: int | None
    as_pairs: int | None


@dataclass(frozen=True)
class Span:
    mark: Mark
    length: int
    text: str


@dataclass(frozen=True)
class ShownImage:
    """`path` is None for an image that is stored in the data. A `rejected` one is seen by the rejected reply alone."""

    origin: Origin
    path: str | None
    width: int
    height: int
    tokens: int | None
    rejected: bool
    file: ImageFile  # for the page's thumbnail. The JSON leaves it out


@dataclass(frozen=True)
class ImageCounts:
    """Of the `pairs` that have an image. `tokens` is the sum over all `count` images, and needs a model."""

    pairs: int
    count: int
    distinct: int
    tokens: int | None
    most_tokens: int | None
    no_room: Finding
    first: list[ShownImage]


@dataclass(frozen=True)
class ShownPart:
    """A reply, or one of the sequences of a reply that is scored turn by turn."""

    name: str
    spans: list[Span]


@dataclass(frozen=True)
class ShownExample:
    """`parts` is all that follows the prompt. `chosen` is the best or a desirable reply, and `rejected` the worst."""

    origin: Origin
    prompt: list[Span]
    chosen: list[Span]
    rejected: list[Span]
    parts: list[ShownPart]
    images: list[ShownImage] = field(default_factory=list)


@dataclass(frozen=True)
class DataReport:
    source: str
    layout: str
    rows: int
    kept: int
    prompts: int
    skipped: list[Finding]
    cut: list[Finding]
    remarks: list[Finding]
    duplicates: Finding
    contradictions: Finding
    scores: ScoreFindings | None
    lengths: Lengths
    example: ShownExample
    model: str | None = None
    task: str | None = None
    settings: EncodeSettings | None = None
    fit: Fit | None = None
    slots: SlotCounts | None = None
    labels: Labels | None = None
    training: str | None = None  # the layout that the model will get, in words
    clean_command: str | None = None
    images: ImageCounts | None = None
    kind: DataKind = DataKind.PAIRS
    groups: GroupCounts | None = None
    votes: Agreement | None = None

    @property
    def noun(self) -> str:
        return self.kind.noun

    @property
    def sides(self) -> tuple[str, ...]:
        """What `lengths.chosen` and `lengths.rejected` are of."""
        return _SIDES[self.kind]

    @property
    def compares(self) -> bool:
        return self.kind in (DataKind.PAIRS, DataKind.GROUPS)


def as_json_text(report: DataReport) -> str:
    """One line of ASCII, so that no terminal or encoding can change it."""
    fields = asdict(report, dict_factory=lambda items: {name: value for name, value in items if name != "file"})
    return json.dumps({"version": JSON_VERSION, **fields})
