"""A trainer's datasets, through the one path: read, encode, cache, check against the model, and hold some out."""

import json
import os
import uuid
from collections.abc import Callable, Container, Iterator, Mapping
from contextlib import suppress
from dataclasses import KW_ONLY, dataclass, field, replace
from itertools import islice
from pathlib import Path
from typing import Any, TypeAlias

import numpy as np
import pyarrow as pa
import torch
from datasets import Dataset, IterableDataset, concatenate_datasets
from datasets.fingerprint import get_temporary_cache_files_directory
from peft import PeftConfig
from transformers import PreTrainedModel, PreTrainedTokenizerBase, TrainingArguments
from trl import RewardConfig

from prefpad import ranks
from prefpad.atomic import writing_to
from prefpad.collate.sampler import hold_out
from prefpad.data import Source, open_source
from prefpad.data.counts import RowCounts
from prefpad.data.records import Reading
from prefpad.data.splits import HELD_OUT
from prefpad.encode.chat.template import PLAIN_FORM, end_replies_with, own_template, provide_template
from prefpad.encode.encoder import Encoder
from prefpad.encode.images import ImageEncoder
from prefpad.encode.prepared import is_prepared, open_prepared, prepare_cached
from prefpad.encode.settings import TURNS_REVISION, EncodeSettings, vocabulary_size
from prefpad.encode.source import encode_source
from prefpad.encode.store import write_arrow
from prefpad.encode.stream import EncodedStream
from prefpad.encode.table import check_vocabulary, holds_images, holds_turns, own_columns, schema_of, stored_kind
from prefpad.errors import PrefPadError
from prefpad.models.tokenizers import missing_stop
from prefpad.notices import printable, say
from prefpad.trainers.batches import FILE_ROW, Columns
from prefpad.trainers.config import Options
from prefpad.trainers.run_folder import Checkpoint

Encoded: TypeAlias = Dataset | torch.utils.data.IterableDataset[Columns]
DataLike: TypeAlias = str | os.PathLike[str] | Source | Dataset | IterableDataset
HELD_OUT_SEED = 42


class Unread(IterableDataset):
    """Data that TRL's constructor would refuse by its type: a path, a Hub name or a source that is open. Or
    data with images, which it would keep for a collator of its own.

    It is read when TRL has settled the tokenizer and calls back. Until then it shows TRL no column.
    """

    def __init__(self, data: DataLike) -> None:
        self.data = data

    def __repr__(self) -> str:
        return f"Unread({self.data!r})"

    def __iter__(self) -> Iterator[Columns]:
        yield {}

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_") and not name.startswith("__"):  # a method of the base class looks for its rows
            raise PrefPadError(f"{self.data} has not been read yet. To change it first, pass `load_pairs(...)` of it.")
        raise AttributeError(name)


class MappedStream(torch.utils.data.IterableDataset[Columns]):
    """A stream whose rows pass through `change` each time that it is read."""

    def __init__(self, stream: EncodedStream, change: Callable[[Iterator[Columns]], Iterator[Columns]]) -> None:
        self.stream = stream
        self.change = change

    def set_epoch(self, epoch: int) -> None:
        self.stream.set_epoch(epoch)

    def __iter__(self) -> Iterator[Columns]:
        return self.change(iter(self.stream))


@dataclass
class TrainerData:
    """`finish` checks the columns that a method needs, and gives the rows the form that TRL's trainer has for them.

    While it `holds_out`, which is during TRL's constructor, the training data is also the evaluation data, and each
    role gets its part. So whatever a subclass does to a dataset, it does to both.
    """

    tokenizer: PreTrainedTokenizerBase
    settings: EncodeSettings
    options: Options
    args: TrainingArguments
    models: list[PreTrainedModel]
    finish: Callable[[Dataset | EncodedStream, str], Encoded]
    warn_once: Callable[[str], None]
    _: KW_ONLY
    reading: Reading
    keeps_file_rows: bool  # whether anything may ask for a file's own columns, which takes a second reading of it
    holds_out: bool = False
    unread: bool = False  # whether TRL's collator gets the data as it was given
    adapt: Callable[[Source], Source] = lambda source: source
    why_one_rendering: str | None = None  # if replies cannot be scored turn by turn
    images: ImageEncoder | None = None  # if the model has a processor that takes them
    has_images: bool = False  # whether any of the data that was read so far does
    _given_template: str | None = None  # if it was changed for an adapter
    _split_seed: int = HELD_OUT_SEED
    _split: tuple[DataLike, Dataset | EncodedStream, Dataset | EncodedStream] | None = None
    _prepared: list[Encoded] = field(default_factory=list)
    _decisions: list[set[bool]] = field(default_factory=list)  # what each source has taken for `as_chat`

    @property
    def recorded(self) -> EncodeSettings:
        """The settings to save with the model. They hold what the data decided for `as_chat`, if all of it agrees."""
        decisions = set().union(*self._decisions)
        return replace(self.settings, as_chat=decisions.pop()) if len(decisions) == 1 else self.settings

    def follow(self, recorded: EncodeSettings, split_seed: int) -> bool:
        """Encode and hold out from now on as the run did that `recorded` this. Returns whether that is a change."""
        as_chat = recorded.as_chat if self.options.as_chat is None else self.options.as_chat
        framing = getattr(self.args, "framing", None) or recorded.framing
        now = self.recorded
        encodes_alike = as_chat == now.as_chat and framing == now.framing and recorded.revision == now.revision
        if encodes_alike and split_seed == self._split_seed:
            return False
        self._split_seed = split_seed
        self.settings = replace(self.settings, as_chat=as_chat, framing=framing, revision=recorded.revision)
        self._decisions.clear()
        self._split = None
        if self.images is not None:
            self.images.revision = recorded.revision
        if self._given_template is not None and recorded.revision < TURNS_REVISION:
            self._share_template(self._given_template)
        return True

    def make_adapter_stop(self, adapter: PeftConfig | None, datasets: list[DataLike]) -> None:
        """An adapter cannot learn to stop at the end token of the user's own template, unless it trains that row."""
        trains_tokens = any(getattr(adapter, name, None) for name in ("modules_to_save", "trainable_token_indices"))
        if adapter is None or trains_tokens or self.options.chat_template is None or self.settings.seq2seq:
            return
        revision = (self.args.model_init_kwargs or {}).get("revision")
        if (token := missing_stop(self.tokenizer, self.models[0].config.name_or_path, revision)) is None:
            return
        if any(map(is_prepared, datasets)):
            self.warn_once(
                f"The adapter will not stop: the prepared replies do not end with {token}, at which this model does. "
                "Give the data itself, or end the template's replies with that token and prepare it again."
            )
            return
        self._given_template = self.tokenizer.chat_template
        end_replies_with(self.tokenizer, token)
        self._share_template(self.tokenizer.chat_template)

    def _share_template(self, template: str) -> None:
        self.tokenizer.chat_template = template
        if self.images is not None:
            self.images.processor.chat_template = template

    def vocab_size(self) -> int:
        return min(map(vocabulary_size, self.models))

    def prepare(self, data: DataLike, role: str) -> Encoded:
        if any(data is known for known in self._prepared):
            return data
        given = data.data if isinstance(data, Unread) else data
        with ranks.failing_together():
            if not self.holds_out:
                return self.mark_prepared(self.finish(self._encode(given, role), role))
            if self._split is None or self._split[0] is not given:
                most = self.options.validation_pairs
                self._split = given, *_split_validation(self._encode(given, role), most, self._split_seed)
            _, kept, held = self._split
            return self.mark_prepared(self.finish(kept if role == "train" else held, role))

    def mark_prepared(self, dataset: Encoded) -> Encoded:
        """Note a dataset that needs no more preparing, should TRL ask again."""
        self._prepared.append(dataset)
        return dataset

    def _encode(self, data: DataLike, role: str) -> Dataset | EncodedStream:
        tokenizer = self.tokenizer
        settings = self.settings
        strict = self.options.strict
        if is_prepared(data):
            name = str(data)
            source = None
            prepared = open_prepared(
                Path(name),
                tokenizer,
                settings,
                strict=strict,
                reading=self.reading,
                processor=self.images,
            )
        else:
            source = open_source(data, split=None if role == "train" or self.holds_out else HELD_OUT)
            source = self.adapt(source).read_as(self.reading)
            if role == "train" and not self.keeps_file_rows:
                source.name_unused_columns(uses_margin=isinstance(self.args, RewardConfig))
            if source.streaming:
                self.has_images |= self.images is not None and _opens_with_images(source)
                encoder = Encoder(tokenizer, settings, self.images)
                self._decisions.append(encoder.decisions)  # filled once the stream is read
                if role == "train" and not own_template(tokenizer):
                    counts = RowCounts()
                    next(encode_source(source, encoder, counts), None)
                    self._keep_plain_form(counts)
                return EncodedStream(source, encoder, strict=strict)
            name = source.name
            prepared = prepare_cached(source, tokenizer, settings, strict=strict, processor=self.images)
        if prepared.settings.as_chat is not None:
            self._decisions.append({prepared.settings.as_chat})
        if role == "train" and not own_template(tokenizer):
            self._keep_plain_form(prepared.counts)
        self.has_images |= holds_images(prepared.dataset)
        if self.why_one_rendering and holds_turns(prepared.dataset):
            self.warn_once(
                f"A reply of several turns is scored in one rendering, not turn by turn, as {self.why_one_rendering}."
            )
        say(prepared.counts.describe(f"{role.capitalize()} data, {name}{' (cached)' if prepared.reused else ''}"))
        check_vocabulary(prepared.dataset, self.vocab_size())
        if source is not None and source.dataset is not None:
            return _with_own_columns(prepared.dataset, source.dataset)
        return _with_file_rows(prepared.dataset, source) if source and self.keeps_file_rows else prepared.dataset

    def _keep_plain_form(self, counts: RowCounts) -> None:
        """A base model that learns conversations in the plain form is saved with that form as its chat template."""
        if any(remark.startswith(PLAIN_FORM) for remark in counts.remarks.counts):
            provide_template(self.tokenizer, self.settings, self.images.placeholder if self.images else "")


def has_images(data: DataLike) -> bool:
    """Whether it has the column by which TRL knows one with images, or a stream that would fetch some."""
    found = data.dataset if isinstance(data, Source) else data
    if not hasattr(found, "column_names") or isinstance(found, Mapping):
        return False
    rows: IterableDataset = found
    if isinstance(rows, IterableDataset) and "Image(" in repr(rows.features):
        return True
    columns: Container[str] = rows.column_names or next(iter(rows), {})
    return "image" in columns or "images" in columns


def _opens_with_images(stream: Source) -> bool:
    """Images may also stand inside messages, or in a column of another name."""
    if has_images(stream):
        return True
    with suppress(PrefPadError):  # rows of token ids are no examples, and a real fault is raised when training reads
        return bool(next(stream.examples(RowCounts())).images)
    return False


def held_out_seed(args: TrainingArguments, resumed: Checkpoint | None) -> int:
    """The same for all runs, so that they can be compared. Earlier releases drew those rows by the run's seed."""
    if resumed is None:
        return HELD_OUT_SEED
    own = resumed.record.get("order", {}).get("the seed", data_seed(args))
    return resumed.record.get("held_out_seed", own)


def data_seed(args: TrainingArguments) -> int:
    return args.seed if args.data_seed is None else args.data_seed


def column(dataset: Dataset, name: str) -> np.ndarray:
    """A column of numbers, with NaN for a missing value."""
    return dataset.with_format("arrow", columns=[name])[:][name].to_numpy()


def scratch_file() -> str:
    """A place for derived rows that ends with the process, so that neither memory nor a prepared folder holds them."""
    return os.path.join(get_temporary_cache_files_directory(), f"prefpad-{uuid.uuid4().hex}.arrow")


def mapped(dataset: Dataset, change: Callable[[pa.Table], pa.Table], title: str, batch_size: int = 1000) -> Dataset:
    """Change the rows a table at a time, into a scratch file."""
    path = scratch_file()
    options = {"cache_file_name": path, "new_fingerprint": path[-38:-6], "desc": title, "batch_size": batch_size}
    return dataset.with_format("arrow").map(change, batched=True, **options).with_format(None)


def _with_own_columns(encoded: Dataset, source: Dataset) -> Dataset:
    """As in TRL, each pair keeps the columns of the row that it came from."""
    ours = schema_of(encoded.column_names).names
    own = source.with_format(None).remove_columns([name for name in source.column_names if name in ours])
    if not own.column_names:
        return encoded
    return _beside(encoded, own, column(encoded, "origin_number"))


def _with_file_rows(encoded: Dataset, source: Source) -> Dataset:
    """The same for files. Their columns need not have one type each, so a row's are kept together as JSON."""
    ours = schema_of(encoded.column_names)
    indices: dict[tuple[str, int, str], int] = {}

    def own_rows() -> Iterator[Columns]:
        for index, row in enumerate(source.rows()):
            indices.setdefault((printable(row.origin.source), row.origin.number, row.origin.unit), index)
            yield {FILE_ROW: json.dumps(own_columns(row.values, ours), default=str)}

    with writing_to(path := Path(scratch_file())):
        write_arrow(path, pa.schema([(FILE_ROW, pa.large_string())]), own_rows())
    origins = zip(*(column(encoded, f"origin_{part}") for part in ("source", "number", "unit")), strict=True)
    try:
        rows = np.array([indices[origin] for origin in origins])
    except KeyError:
        raise PrefPadError(f"{source.name} changed while it was being read. Start again once it is written.") from None
    return _beside(encoded, Dataset.from_file(str(path)), rows)


def _beside(encoded: Dataset, own: Dataset, rows: np.ndarray) -> Dataset:
    """Each encoded row with the one of `own` that `rows` names."""
    if not np.array_equal(rows, np.arange(len(own))) or own._indices is not None:
        own = own.select(rows, keep_in_memory=True).flatten_indices(cache_file_name=scratch_file())
    return concatenate_datasets([encoded, own], axis=1)


def _split_validation(
    data: Dataset | EncodedStream, most: int, seed: int
) -> tuple[Dataset | EncodedStream, Dataset | EncodedStream]:
    """The training part and the validation part, which takes a fifth at most."""
    if not isinstance(data, Dataset):
        nouns = [stored_kind(row).noun for row in islice(data, 5 * most)]
        count = _to_hold_out(len(nouns), most, nouns[0])
        say(f"The first {count} {nouns[0]}s of the stream are held out for validation.")
        return data.part(start=count), data.part(stop=count)
    noun = stored_kind(data.column_names).noun
    held = np.flatnonzero(hold_out(column(data, "prompt_key"), _to_hold_out(len(data), most, noun), seed))
    say(f"{len(held)} {noun}s are held out for validation, and {len(data) - len(held)} are trained on.")
    # Ranges are views of the mapped file. Picking single rows would have `datasets` write a copy later.
    gaps = [range(after + 1, before) for after, before in zip([-1, *held], [*held, len(data)], strict=True)]
    kept = concatenate_datasets([data.select(gap) for gap in gaps if gap])
    return kept, Dataset(data.with_format("arrow")[held.tolist()], info=data.info.copy())


def _to_hold_out(pairs: int, most: int, noun: str) -> int:
    if pairs < 2:
        raise PrefPadError(f"One {noun} is too few to hold any out. Add {noun}s, or set `validation_pairs` to 0.")
    return min(most, max(pairs // 5, 1))
