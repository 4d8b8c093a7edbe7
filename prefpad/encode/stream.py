"""Encoding on the fly, for data that is too large to prepare or that never ends."""

from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from itertools import islice
from typing import Any

from torch.utils.data import IterableDataset, get_worker_info

from prefpad.data import Source
from prefpad.data.counts import RowCounts
from prefpad.encode.encoder import Encoder
from prefpad.encode.source import encode_source
from prefpad.encode.table import own_columns, schema_of, to_row
from prefpad.notices import say


@dataclass(eq=False)
class EncodedStream(IterableDataset[dict[str, Any]]):
    """Examples `start` to `stop` of a source, each with the columns of the row that it came from.

    Every rank reads the whole stream and accelerate keeps its share. Giving each rank its own files would be cheaper,
    but skipped rows would leave ranks with different numbers of batches, and they would wait for each other for ever.
    For the same reason, each DataLoader worker reads the whole stream and yields every n-th example.
    """

    source: Source
    encoder: Encoder
    strict: bool = False
    start: int = 0
    stop: int | None = None
    _said: int = field(default=0, init=False)  # the most rows that a report has covered

    def part(self, start: int = 0, stop: int | None = None) -> "EncodedStream":
        return replace(self, start=start, stop=stop)

    def set_epoch(self, epoch: int) -> None:
        # The examples before `start` are held out, so they must be the same ones in every epoch.
        if not self.start and self.stop is None and hasattr(self.source.dataset, "set_epoch"):
            self.source.dataset.set_epoch(epoch)  # type: ignore[union-attr]

    def __iter__(self) -> Iterator[dict[str, Any]]:
        counts = RowCounts(strict=self.strict)
        worker = get_worker_info()
        offset, step = (0, 1) if worker is None else (worker.id, worker.num_workers)
        examples = encode_source(self.source, self.encoder, counts)
        try:
            for encoded in islice(examples, self.start + offset, self.stop, step):
                row = to_row(encoded)
                yield row | own_columns(encoded.row, schema_of(row))
        finally:  # also where training stops before the stream does
            if not offset and counts.rows > self._said:
                self._said = counts.rows
                say(counts.describe(f"{self.source.name}, as far as it was read"))
