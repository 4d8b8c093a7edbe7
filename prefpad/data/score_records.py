"""The records that `prefpad score` writes, read back."""

from collections.abc import Iterator
from contextlib import suppress
from typing import Any, NamedTuple

from prefpad.data.records import MalformedError, Origin, Row
from prefpad.data.source import Source
from prefpad.data.values import Cell, number
from prefpad.errors import PrefPadError

AGAIN = "Give a file from `prefpad score` for this data."


class ScoreRecord(NamedTuple):
    origin: Origin
    values: dict[str, Any]
    margin: float

    def content(self, *names: str) -> int:
        """The first of these hashes that it has."""
        with suppress(StopIteration, ValueError):
            found = int(str(next(self.values[name] for name in names if self.values.get(name))), 16)
            if 0 <= found < 1 << 64:
                return found
        raise self._unplaced()

    def place(self) -> Origin:
        """Where in the data its example stands."""
        unit = "line" if "line" in self.values else "row"
        with suppress(KeyError, ValueError, TypeError):
            return Origin(str(self.values["source"]), int(self.values[unit]), unit)
        raise self._unplaced()

    def _unplaced(self) -> PrefPadError:
        return PrefPadError(f"{self.origin}: this record does not say which pair it is for. {AGAIN}")


def read_score_records(source: Source) -> Iterator[ScoreRecord]:
    return (ScoreRecord(row.origin, row.values, _margin(row)) for row in source.rows(any))


def _margin(row: Row) -> float:
    try:
        margin = number(Cell("margin", row.values.get("margin")))
    except MalformedError as error:
        raise PrefPadError(f"{row.origin}: {error}") from None
    if margin is None:
        hint = "Unpaired data gets one only with a reference or an adapter." if "label" in row.values else AGAIN
        raise PrefPadError(f'{row.origin}: there is no "margin". {hint}')
    return margin
