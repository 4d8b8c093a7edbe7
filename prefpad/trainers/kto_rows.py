"""Encoded data in the form and the order that TRL's KTO trainer has for it: one reply a row, and a KL reply."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from itertools import islice

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from datasets import Dataset
from trl import KTOConfig

from prefpad.collate.pad import REFERENCE_COLUMNS, has_kl_term, rotated
from prefpad.data.records import Origin
from prefpad.encode.store import COLUMNS
from prefpad.encode.stream import EncodedStream
from prefpad.encode.table import KL_COLUMNS, UNPAIRED_SCHEMA, schema_of
from prefpad.encode.tokens import IMAGE_COLUMNS, TokenExample
from prefpad.errors import PrefPadError
from prefpad.notices import say, warn
from prefpad.objectives.kto_weights import MOST_RATIO, Weights, suitable_weights, weight_ratio
from prefpad.trainers.batches import Columns
from prefpad.trainers.data import Encoded, MappedStream, column, mapped

_BLOCK = 1000  # TRL unpairs this many pairs at a time. The same blocks and seed give the same order
_SUFFIXES = ("", "_ids", "_scored", "_rewinds")  # of a reply's text, and of its parts as tokens


def as_kto_rows(
    encoded: Dataset | EncodedStream, role: str, args: KTOConfig, limit: int | None, warn_once: Callable[[str], None]
) -> Encoded:
    """Training data is shuffled here, once. Each KL reply is a neighbour's, so the order then has to stay."""
    size = args.per_device_train_batch_size
    matcher = _KLMatcher(size, limit, role, has_kl_term(args.loss_type))
    if not isinstance(encoded, Dataset):
        return MappedStream(encoded, matcher.streamed)
    if given := [name for name in (*COLUMNS, *REFERENCE_COLUMNS) if name in encoded.column_names]:
        warn_once("The data's reference log-probs are ignored: KTO computes its own, together with the KL rows'.")
    rows = encoded.remove_columns([*given, *(name for name in KL_COLUMNS if name in encoded.column_names)])
    if schema_of(rows.column_names) is not UNPAIRED_SCHEMA:
        rows = mapped(rows, _unpaired, "Unpairing", _BLOCK)
        say(f"Each pair of the {role} data becomes a desirable and an undesirable example: {len(rows)} in all.")
    if role == "train":
        _report_balance(column(rows, "label"), Weights(args.desirable_weight, args.undesirable_weight))
        rows = rows.shuffle(seed=args.seed, keep_in_memory=True)
    elif len(labels := np.unique(column(rows, "label"))) == 1:
        kind = "desirable" if labels[0] else "undesirable"
        warn(f"The {role} data has only {kind} examples, so its loss says little, and it has no reward margin.")
    rows = mapped(rows, matcher, "Arranging examples", size * max(_BLOCK // size, 1))
    matcher.report()
    return rows


def _unpaired(pairs: pa.Table) -> pa.Table:
    """All the chosen replies, and then the rejected ones. The data's own text columns follow where they are alike."""
    if IMAGE_COLUMNS[1] in pairs.column_names and pairs[IMAGE_COLUMNS[1]].null_count < len(pairs):
        raise PrefPadError(
            "KTO cannot take `rejected_images`, since its KL term swaps replies between prompts. Train with DPO, or "
            "give each reply a row of its own, with its images and a `label`."
        )
    columns = dict(zip(pairs.column_names, pairs.columns, strict=True))
    for part in ("scored", "rewinds"):  # a column that no row uses is not there
        if f"chosen_{part}" in columns or f"rejected_{part}" in columns:
            unused = pa.chunked_array([pa.nulls(len(pairs), UNPAIRED_SCHEMA.field(f"completion_{part}").type)])
            columns = {f"chosen_{part}": unused, f"rejected_{part}": unused, **columns}
    replies = {"label": pa.chunked_array([np.repeat([True, False], len(pairs))])}
    for suffix in _SUFFIXES:
        sides = [columns.get(f"{side}{suffix}") for side in ("chosen", "rejected")]
        if sides[0] is not None and sides[1] is not None and sides[0].type == sides[1].type:
            replies[f"completion{suffix}"] = pa.chunked_array([*sides[0].chunks, *sides[1].chunks])
            del columns[f"chosen{suffix}"], columns[f"rejected{suffix}"]
    shared = {name: pa.chunked_array(values.chunks * 2) for name, values in columns.items()}
    return pa.table(shared | replies)


@dataclass
class _KLMatcher:
    """Within each batch of `size`, a row takes the reply of the row before it, as far as that fits `limit`."""

    size: int
    limit: int | None
    role: str
    with_kl: bool
    cut: int = 0
    alone: int = 0

    def __call__(self, rows: pa.Table) -> pa.Table:
        if not self.with_kl:
            return _with_lengths(rows)
        indices = range(len(rows))
        donors = [index for start in indices[:: self.size] for index in rotated(indices[start : start + self.size])]
        self.alone += len(rows) % self.size == 1 or self.size == 1
        lengths = _lengths(rows, "completion_ids")[donors]
        prompts = np.maximum(_lengths(rows, "prompt_ids"), 1)  # an empty prompt becomes a start token
        rooms = lengths if self.limit is None else self.limit - prompts
        kept = np.minimum(lengths, rooms)
        trees = _trees(rows, "completion")
        for index, donor in enumerate(donors):
            if donor in trees:
                kept[index] = len(trees[donor].cut(rooms[index], intact=prompts[index]).replies[0])
        self.cut += int((kept < lengths).sum())
        for name, source in KL_COLUMNS.items():
            if source in rows.column_names:
                taken = zip(rows[source].to_numpy()[donors], kept, strict=True)
                values = [None if reply is None else reply[:length] for reply, length in taken]
                rows = rows.append_column(name, pa.array(values, rows[source].type))
        return _with_lengths(rows)

    def streamed(self, examples: Iterator[Columns]) -> Iterator[Columns]:
        """A stream is not shuffled, so pairs are unpaired one batch at a time, for the labels to take turns."""
        try:
            while batch := list(islice(examples, self.size)):
                rows = pa.Table.from_pylist(batch, schema_of(batch[0]))
                yield from self(rows if rows.schema == UNPAIRED_SCHEMA else _unpaired(rows)).to_pylist()
        finally:  # also where training stops before the stream does
            self.report()

    def report(self) -> None:
        if self.cut:
            say(f"{self.cut} KL replies of the {self.role} data are cut, to fit {self.limit} tokens.")
        if self.alone:
            warn(f"An example of the {self.role} data is alone in its batch, so its own reply stands in its KL term.")
        self.cut = self.alone = 0


def _with_lengths(rows: pa.Table) -> pa.Table:
    prompts = _lengths(rows, "prompt_ids")
    sides = [side for side in ("completion", "KL_completion") if f"{side}_ids" in rows.column_names]
    sizes = np.array([_lengths(rows, f"{side}_ids") for side in sides])
    longest = sizes.copy()
    for number, side in enumerate(sides):
        for index, tree in _trees(rows, side).items():
            longest[number, index] = tree.length
    for name, values in (("length", prompts + longest.max(axis=0)), ("tokens", prompts + sizes.sum(axis=0))):
        rows = rows.set_column(rows.column_names.index(name), name, pa.array(values, pa.int32()))
    return rows


def _trees(rows: pa.Table, side: str) -> dict[int, TokenExample]:
    """The replies of several samples, by row and with no prompt."""
    if f"{side}_rewinds" not in rows.column_names:
        return {}
    parts = zip(*(rows[f"{side}_{part}"].to_numpy() for part in ("ids", "scored", "rewinds")), strict=True)
    return {
        index: TokenExample(ids[:0], (ids,), Origin("the data", index, "row"), masks=(mask,), rewinds=(rewinds,))
        for index, (ids, mask, rewinds) in enumerate(parts)
        if rewinds is not None and rewinds.any()
    }


def _lengths(rows: pa.Table, name: str) -> np.ndarray:
    return pc.list_value_length(rows[name]).to_numpy()


def _report_balance(labels: np.ndarray, weights: Weights) -> None:
    counts = int(labels.sum()), int((~labels).sum())
    found = f"The train data has {counts[0]} desirable and {counts[1]} undesirable examples"
    if (suitable := suitable_weights(*counts)) is None:
        warn(f"{found}. KTO learns best from both kinds: check the label's column.")
    elif not all(weights) or not 1 <= round(weight_ratio(*counts, weights), 2) <= MOST_RATIO:
        warn(
            f"{found}. KTO works best where the desirable ones weigh 1 to {MOST_RATIO:.2f} times as much in all: set "
            f"`desirable_weight` to {suitable.desirable:g} and `undesirable_weight` to {suitable.undesirable:g}."
        )
    else:
        say(f"{found}.")
