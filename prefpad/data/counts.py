"""What became of a source's rows, and what the user is told about them."""

from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, field

from prefpad import notices
from prefpad.data.records import DataKind, Origin
from prefpad.errors import PrefPadError

PLACES_KEPT = 20  # for each reason, so that memory does not grow with the file


@dataclass
class Notices:
    """Things to tell the user. `add` counts a row under a reason for a later summary, and `once` speaks right away.

    Each reason keeps the first `most_places` places where it applied, or all of them if that is None.
    """

    most_places: int | None = PLACES_KEPT
    counts: Counter[str] = field(default_factory=Counter)
    places: dict[str, list[Origin]] = field(default_factory=dict)
    given: dict[str, str] = field(default_factory=dict)  # the messages of `once`, by topic

    def add(self, reason: str, origin: Origin) -> None:
        self.counts[reason] += 1
        places = self.places.setdefault(reason, [])
        if self.most_places is None or len(places) < self.most_places:
            places.append(origin)

    def once(self, topic: str, message: str, tell: Callable[[str], None] = notices.warn) -> None:
        """Give a topic's first message only, however many rows or passes bring it up."""
        if topic not in self.given:
            self.given[topic] = message
            tell(message)

    def describe(self) -> str:
        """For example `3 empty reply (first: a.jsonl, line 7); 1 identical replies (a.jsonl, line 9)`."""
        return "; ".join(
            f"{count} {reason} ({'first: ' if count > 1 else ''}{self.places[reason][0]})"
            for reason, count in self.counts.most_common()
        )


@dataclass
class RowCounts:
    """One pass over a source. Reading turns `rows` into `examples`, and `kept` of those are left after encoding.

    Whatever is left out on the way is in `skipped`. A row of K replies can give both examples and skips.
    """

    strict: bool = False
    layout: str = ""
    kind: DataKind = DataKind.PAIRS
    used: frozenset[str] = field(default=frozenset(), compare=False)  # the columns that the layout reads
    rows: int = 0
    examples: int = 0
    kept: int = 0
    skipped: Notices = field(default_factory=Notices)
    cut: Notices = field(default_factory=Notices)
    remarks: Notices = field(default_factory=Notices)
    asked_for: set[str] = field(default_factory=set)  # the skips that a setting asked for, which `strict` lets pass
    losses: set[str] = field(default_factory=set)  # the remarks about content that a chat template left out

    def skip(self, reason: str, origin: Origin) -> None:
        if self.strict:
            raise PrefPadError(f"{origin}: {reason}. Mend the row, or turn `strict` off to skip it.")
        self.skipped.add(reason, origin)

    def lose(self, reason: str, origin: Origin) -> None:
        if self.strict:
            raise PrefPadError(
                f"{origin}: such {self.kind.noun}s would be trained {reason}. Or turn `strict` off to accept that."
            )
        self.losses.add(reason)
        self.remarks.add(reason, origin)

    def empty_error(
        self, name: str, remedy: str = "name the right columns with `columns`", noun: str | None = None
    ) -> PrefPadError:
        """The error for a pass that gave no example."""
        if not self.rows:
            return PrefPadError(f"{name} has no rows. Check that this is the data you meant.")
        return PrefPadError(
            f"{name} has no usable {noun or self.kind.noun}. Read as {self.layout}, it has {self.skipped.describe()}. "
            f"Mend the rows, or {remedy}."
        )

    def describe_reading(self, name: str) -> str:
        """For example `a.jsonl: 9 pairs from 10 rows (prompt -> chosen / rejected); skipped none.`"""
        examples = counted(self.examples, self.kind.noun)
        rows = counted(self.rows, "row")
        layout = f" ({self.layout})" if self.layout else ""
        note = f" Note: {self.remarks.describe()}." if self.remarks.counts else ""
        return f"{name}: {examples} from {rows}{layout}; skipped {self.skipped.describe() or 'none'}.{note}"

    def describe(self, name: str, noun: str | None = None) -> str:
        """The same after encoding, with the cuts and the remarks."""
        parts = [f"{name}: {self.rows} rows ({self.layout}) gave {self.kept} {noun or self.kind.noun}s."]
        for title, found in (("Skipped", self.skipped), ("Cut", self.cut), ("Note", self.remarks)):
            if found.counts:
                parts.append(f"{title}: {found.describe()}.")
        return " ".join(parts)


def counted(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'' if number == 1 else 's'}"
