"""Pairs in TRL's own form: as plain records, and as a `datasets` object.

`load_pairs` reads its source on every call and writes the result to a memory-mapped file that is named after
its own content. Nothing is looked up by the source's path or time, so nothing can be stale.
"""

from __future__ import annotations

import uuid
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path
from typing import TYPE_CHECKING

from prefpad import notices
from prefpad.atomic import atomic_path
from prefpad.data.boundary import is_rendered
from prefpad.data.counts import RowCounts
from prefpad.data.files import file_bytes
from prefpad.data.images import ImageFile
from prefpad.data.json_columns import PLAIN_TEXT, WHOLE_TEXTS, stood_joined
from prefpad.data.layout import NUMBERS, ColumnMapping, lookup
from prefpad.data.media import as_parts
from prefpad.data.messages import spells_messages
from prefpad.data.pairs import HEAD_ROWS
from prefpad.data.records import TRIALS_OF, VOTES, DataKind, TextExample
from prefpad.data.source import Source, digest, open_source
from prefpad.data.storage import IMAGE_COLUMNS, JSON_COLUMNS, Record, write_arrow
from prefpad.data.values import is_blank, is_missing, quoted
from prefpad.errors import PrefPadError

if TYPE_CHECKING:
    from datasets import Dataset, IterableDataset

    from prefpad.data.source import SourceLike

_TEXTS = ("prompt", "chosen", "rejected")
_OPTIONAL = (*IMAGE_COLUMNS, *JSON_COLUMNS, *NUMBERS)
_ALL_OR_NONE = ("ref_chosen_logps", "ref_rejected_logps")  # a trainer computes these where it is given none
_OWN = frozenset([*_TEXTS, *_OPTIONAL, "completion", "label"])
_ALL = "all"

ImageForm = Callable[[ImageFile], object]  # what a record holds for an image


def load_pairs(
    source: SourceLike,
    *,
    split: str | None = None,
    config: str | None = None,
    columns: ColumnMapping = None,
    streaming: bool = False,
    strict: bool = False,
    data_dir: str | None = None,
    revision: str | None = None,
    keep_columns: str | Sequence[str] | None = None,
    encoding: str | None = None,
) -> Dataset | IterableDataset:
    """Read preference data in any common layout as `prompt`, `chosen` and `rejected`, and log what was skipped.

    Args:
        source: A file, folder, glob, saved dataset or Hub name, or a `datasets` object.
        split: The split to read. By default, the training split.
        config: A Hub dataset's config, or a folder's subfolder.
        columns: Roles for columns with unknown names: `{"prompt": "q", "chosen": "good"}` or `"prompt=q,chosen=good"`.
        streaming: Return an `IterableDataset` that reads as it goes. An `IterableDataset` always gives one.
        strict: Raise `PrefPadError` at the first row that would be skipped.
        data_dir: A folder inside a Hub dataset, or a subfolder.
        revision: A Hub dataset's branch, tag or commit.
        keep_columns: Other columns that a pair takes from its row: `["subset", "id"]`, `"subset,id"` or `"all"`.
        encoding: The encoding of text files, such as `"cp1252"` or `"utf-16"`. By default, UTF-8.

    Returns:
        The pairs, with `images`, `rejected_images`, `tools`, `chat_template_kwargs`, `score_chosen`, `score_rejected`,
        `margin` and the two `ref_*_logps` columns where the source has them.
    """
    from datasets import IterableDataset

    keep = kept_names(keep_columns)
    part = {"split": split, "config": config, "data_dir": data_dir, "revision": revision}
    opened = open_source(source, columns=columns, streaming=streaming, encoding=encoding, **part).pairs_only()
    if opened.streaming:
        return IterableDataset.from_generator(_stream, gen_kwargs={"source": opened, "strict": strict, "keep": keep})
    return _stored(opened, strict, keep)


def kept_names(keep_columns: str | Sequence[str] | None) -> tuple[str, ...]:
    """
    >>> kept_names("subset, meta.id")
    ('subset', 'meta.id')
    """
    names = keep_columns.split(",") if isinstance(keep_columns, str) else keep_columns or ()
    if not isinstance(names, Iterable):
        raise PrefPadError('`keep_columns` takes names, as in ["subset", "id"] or "subset,id".')
    kept = tuple(dict.fromkeys(filter(None, (str(name).strip() for name in names))))
    if taken := [name for name in kept if name in (*_TEXTS, *_OPTIONAL)]:
        raise PrefPadError(f"Pairs have {quoted(taken)} of their own. Leave that out of `keep_columns`.")
    return kept


def records(
    examples: Iterable[TextExample], keep: Sequence[str], counts: RowCounts, image_form: ImageForm = ImageFile.address
) -> Iterator[Record]:
    """Each example as a row of TRL's, with the columns in `keep`. It is an error, at the end, if no row had one.

    The name `all` stands for every column that the layout in `counts` does not read.
    """
    everything = _ALL in keep
    keep = [name for name in keep if name != _ALL]
    unseen = set(keep)
    textual: set[str] = set()
    last = None
    for number, last in enumerate(examples):
        others = [name for name in last.row if name not in counts.used and name not in _OWN] if everything else []
        kept = {name: None if is_missing(value := lookup(last.row, name)) else value for name in (*keep, *others)}
        unseen -= {name for name in unseen if name in last.row or kept[name] is not None}
        record = as_record(last, image_form)
        if taken := [name for name in keep if name in record and name not in (*VOTES, TRIALS_OF)]:
            raise PrefPadError(f"Unpaired data has {quoted(taken)} of its own. Leave that out of `keep_columns`.")
        texts = {name: text for name, text in record.items() if isinstance(text, str) and not is_blank(text)}
        spelled = {name for name, text in texts.items() if spells_messages(text)}
        if number < HEAD_ROWS:
            textual |= texts.keys() - spelled
        marks = {PLAIN_TEXT: bool(spelled - textual), WHOLE_TEXTS: _looks_asked(last) and stood_joined(last)}
        yield (
            record
            | {name: value for name, value in kept.items() if name not in record}
            | {name: True for name, is_set in marks.items() if is_set}
        )
    if last and unseen:
        raise PrefPadError(
            f"`keep_columns` names {quoted(sorted(unseen))}, but the columns of {last.origin.source} are "
            f"{quoted(last.row)}. Use one of those."
        )


def _looks_asked(example: TextExample) -> bool:
    """Whether a plain prompt might pass for a question, once it stands apart from its replies."""
    prompt = example.prompt
    if not isinstance(prompt, str) or is_blank(prompt) or is_rendered(prompt):
        return False
    return prompt.endswith(("?", "？")) or not all(str(reply).startswith(" ") for reply in example.replies)


def as_record(example: TextExample, image_form: ImageForm = ImageFile.address) -> Record:
    """An example as a row of TRL's, with only the optional columns that it fills."""
    record: Record = {"prompt": as_parts(example.prompt) if example.images else example.prompt}
    record.update(zip(example.kind.sides, example.replies, strict=True))
    if example.images and example.kind is DataKind.SUPERVISED:  # its later questions may show images too
        record["completion"] = as_parts(record["completion"])
    for name in ("label", *JSON_COLUMNS):
        if (value := getattr(example, name)) is not None:
            record[name] = value
    for name in IMAGE_COLUMNS:
        if images := getattr(example, name):
            record[name] = list(map(image_form, images))
    if example.task is not None:
        record[TRIALS_OF] = example.task
    return record | {name: value for name, value in example.numbers.items() if name != "target"}


def _stream(source: Source, strict: bool, keep: Sequence[str]) -> Iterator[Record]:
    counts = RowCounts(strict=strict)
    yield from records(_of_one_kind(source.examples(counts)), keep, counts, ImageFile.open)
    source.notices.once("counts", counts.describe_reading(source.name), notices.say)


def _of_one_kind(pairs: Iterable[TextExample]) -> Iterator[TextExample]:
    first = None
    for pair in pairs:
        first = first or pair
        if type(pair.prompt) is not type(first.prompt):
            kinds = ["plain text" if isinstance(each.prompt, str) else "a conversation" for each in (pair, first)]
            raise PrefPadError(
                f"{pair.origin}: this row is {kinds[0]}, but {first.origin} is {kinds[1]}, and TRL's form is one or "
                "the other. Put each kind in its own file, or give the file to a prefpad recipe, which reads both."
            )
        yield pair


def _stored(source: Source, strict: bool, keep: Sequence[str]) -> Dataset:
    import datasets

    draft = Path(datasets.config.HF_DATASETS_CACHE) / "prefpad" / f"draft-{uuid.uuid4().hex}.arrow"
    counts = RowCounts(strict=strict)
    with atomic_path(draft) as temporary, temporary.open("wb") as file:
        write_arrow(records(_of_one_kind(source.examples(counts)), keep, counts), file, parquet=False)
    content = digest(file_bytes(draft))
    path = draft.with_name(f"pairs-{content}.arrow")
    if path.exists() and digest(file_bytes(path)) == content:
        draft.unlink()  # another process may have that file mapped
    else:
        draft.replace(path)
    notices.say(counts.describe_reading(source.name))

    table = datasets.table.MemoryMappedTable.from_file(str(path))
    missing = {name: table[name].null_count for name in table.column_names}
    if missing.get("margin"):
        raise PrefPadError(
            f'{source.name}: "margin" is missing from {missing["margin"]} of {len(table)} pairs. '
            "Give every pair one, which may be 0, or set `columns` to margin= (with no column) to use none."
        )
    partial = [name for name in _ALL_OR_NONE if missing.get(name)]
    for name in partial:
        filled = len(table) - missing[name]
        notices.warn(f'{source.name}: "{name}" is left out, as only {filled} of {len(table)} pairs have it.')
    # `datasets` keys the results of `map` by this fingerprint, so it must follow the content and nothing else.
    return datasets.Dataset(table, fingerprint=content).remove_columns(partial)
