"""A trainer's datasets, through the one path: read, encode, cache, check against the model, and hold some out."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any, TypeAlias

import numpy as np
from datasets import Dataset, concatenate_datasets

from prefpad.collate.sampler import hold_out
from prefpad.data import Source, open_source
from prefpad.encode.encoder import Encoder
from prefpad.encode.prepared import is_prepared, open_prepared, prepare_cached
from prefpad.encode.settings import EncodeSettings
from prefpad.encode.stream import EncodedStream
from prefpad.encode.table import SCHEMA, check_vocabulary
from prefpad.errors import PrefPadError
from prefpad.notices import say

Encoded: TypeAlias = Dataset | EncodedStream


def has_images(data: Any) -> bool:
    if isinstance(data, Source):
        data = data.dataset
    if not hasattr(data, "column_names") or isinstance(data, Mapping):
        return False
    columns: Any = data.column_names or next(iter(data), {})
    return "image" in columns or "images" in columns


def encode_dataset(
    data: Any, role: str, tokenizer: Any, settings: EncodeSettings, vocab_size: int, *, strict: bool, keep_columns: bool
) -> Encoded:
    """`data` is anything that `load_pairs` reads, or a prepared folder."""
    if is_prepared(data):
        name, source, prepared = str(data), None, open_prepared(Path(data), tokenizer, settings, strict=strict)
    else:
        source = open_source(data)
        if source.streaming:
            return EncodedStream(source, Encoder(tokenizer, settings), strict=strict)
        name, prepared = source.name, prepare_cached(source, tokenizer, settings, strict=strict)
    say(prepared.account.describe(f"{role.capitalize()} data, {name}{' (cached)' if prepared.reused else ''}"))
    dataset = prepared.dataset
    check_vocabulary(dataset, vocab_size)
    if keep_columns and source is not None and source.dataset is not None:
        own = source.dataset.remove_columns([name for name in source.dataset.column_names if name in SCHEMA.names])
        if own.column_names:
            dataset = concatenate_datasets([dataset, _in_memory(own, column(dataset, "origin_number"))], axis=1)
    return dataset


def split_validation(data: Encoded, most: int, seed: int) -> tuple[Encoded, Encoded]:
    """The training part and the validation part."""
    if isinstance(data, EncodedStream):
        say(f"The first {most} pairs of the stream are held out for validation.")
        source, encoder, strict = data.source, data.encoder, data.strict
        return EncodedStream(source, encoder, strict=strict, start=most), EncodedStream(source, encoder, stop=most)
    if len(data) < 2:
        raise PrefPadError("One pair is too few to hold any out. Add pairs, or set `validation_pairs` to 0.")
    held = np.flatnonzero(hold_out(column(data, "prompt_key"), min(most, max(len(data) // 5, 1)), seed))
    say(f"{len(held)} pairs are held out for validation, and {len(data) - len(held)} are trained on.")
    # Ranges are views of the mapped file. Picking single rows would have `datasets` write a copy later.
    gaps = [range(after + 1, before) for after, before in zip([-1, *held], [*held, len(data)], strict=True)]
    kept = concatenate_datasets([data.select(gap) for gap in gaps if gap])
    return kept, _in_memory(data, held)


def column(dataset: Dataset, name: str) -> np.ndarray:
    """A column of numbers, with NaN for a missing value."""
    return dataset.with_format("arrow", columns=[name])[:][name].to_numpy()


def _in_memory(dataset: Dataset, rows: np.ndarray) -> Dataset:
    return Dataset(dataset.with_format("arrow")[rows.tolist()])
