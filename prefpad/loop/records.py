"""What a sampler is asked for and gives back, and the rows that `sample` and `rank --scores` write."""

from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from xxhash import xxh3_64_intdigest

from prefpad.data.counts import RowCounts
from prefpad.data.media import as_parts
from prefpad.data.records import Text, TextExample
from prefpad.data.storage import JSON_COLUMNS, Record
from prefpad.data.values import is_missing


@dataclass(frozen=True)
class Sampling:
    n: int
    max_new_tokens: int
    temperature: float
    top_p: float
    seed: int

    def seed_for(self, *place: int) -> int:
        """A seed that depends on nothing that came before, so that a resumed run draws what the unbroken one would."""
        return xxh3_64_intdigest(repr((self.seed, *place)).encode()) >> 34


class Drawn(NamedTuple):
    """The replies to the prompt with this `number` in its source, counted from 0."""

    number: int
    replies: list[str]
    finish_reasons: list[str]


def candidates_record(example: TextExample, counts: RowCounts, folder: Path | None, **own: object) -> Record:
    """A row with the prompt as TRL writes it, the `own` columns, and the others that the source had."""
    record: Record = {"prompt": as_parts(example.prompt) if example.images else example.prompt, **own}
    record |= {name: value for name in JSON_COLUMNS if (value := getattr(example, name))}
    if example.images:
        record["images"] = [image.address(folder) for image in example.images]
    others = (name for name in example.row if name not in counts.used and name not in record)
    return record | {name: None if is_missing(example.row[name]) else example.row[name] for name in others}


def as_written(reply: Text) -> Text:
    """An answer that is only words is written as text.

    >>> as_written([{"role": "assistant", "content": "Yes."}])
    'Yes.'
    """
    return reply[0]["content"] if isinstance(reply, list) and len(reply) == 1 and len(reply[0]) == 2 else reply
