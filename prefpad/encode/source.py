"""One pass over a source, text or token ids, that yields its encoded examples and accounts for every row."""

from collections.abc import Iterator, Mapping
from dataclasses import replace
from itertools import chain

import numpy as np

from prefpad.data import Source
from prefpad.data.counts import RowCounts
from prefpad.data.records import Comparison, DataKind, Origin, Reading, Row, TextExample
from prefpad.data.values import is_unicode
from prefpad.encode.backend import Tokenizer, id_limit, text_ids
from prefpad.encode.chat.writer import LEAVES_OUT
from prefpad.encode.encoder import EncodedExample, Encoder
from prefpad.encode.groups import LEFT_GROUP, tokens_like
from prefpad.encode.settings import EARLIER_REVISION
from prefpad.encode.tokens import ASKED_COLUMNS, TokenExample, check_ids, from_token_row, kind_of_ids, numbers_of
from prefpad.errors import PrefPadError

_ROWS_COMPARED = 50
_LETTERS_NEEDED = 4
_SKIPS_IN_A_STREAM = 128  # fewer may be chance


def encode_source(source: Source, encoder: Encoder, counts: RowCounts) -> Iterator[EncodedExample]:
    rest = source.rows()
    first = next(rest, None)
    if first is None:
        raise counts.empty_error(source.name)
    rows = chain([first], rest)  # a stream may not be able to start again
    kind = kind_of_ids(first.values)
    if not kind and source.reading.kind is DataKind.SUPERVISED and first.values.get("input_ids") is not None:
        kind = DataKind.SUPERVISED
    if kind and not source.columns:
        counts.kind = _kind_read(kind, source)
        yield from _tokenized(rows, kind, source.reading, encoder, counts)
    elif source.streaming and encoder.settings.revision != EARLIER_REVISION:
        yield from encoder.encode(_while_most_are_kept(source.examples(counts, rows), counts, source.name), counts)
        require_most_kept(counts, source.name)
    else:
        yield from encoder.encode(source.examples(counts, rows), counts)
    if not counts.examples:
        raise counts.empty_error(source.name)
    if not counts.kept:
        raise counts.empty_error(source.name, "change `max_length` or the chat template")


def require_most_kept(counts: RowCounts, name: str, *, at_least: int = 1) -> None:
    """Stop if the chat template cannot hold most of the data. The few rows that are left would not stand for it."""
    examples = {reason: count for reason, count in counts.skipped.counts.most_common() if LEFT_GROUP not in reason}
    lost = {reason: count for reason, count in examples.items() if LEAVES_OUT in reason}
    skipped = sum(lost.values())
    seen = counts.kept + sum(examples.values())
    if skipped >= at_least and 2 * skipped > seen:
        reason = next(iter(lost))
        raise PrefPadError(
            f"The chat template cannot hold {skipped} of the {seen} {counts.kind.noun}s read from {name}. "
            f"{counts.skipped.places[reason][0]}: {reason}. To train on the others alone, pass the data through "
            "`prefpad convert --model`, which drops these."
        )


def _while_most_are_kept(examples: Iterator[TextExample], counts: RowCounts, name: str) -> Iterator[TextExample]:
    """A stream may never end, so it is judged as it is read."""
    for example in examples:
        require_most_kept(counts, name, at_least=_SKIPS_IN_A_STREAM)
        yield example


def _kind_read(held: DataKind, source: Source) -> DataKind:
    """The kind of example that rows of ids give. Each pair is a group too, and KTO takes pairs apart itself."""
    wanted = source.reading.kind
    if wanted in (None, held) or (wanted, held) == (DataKind.UNPAIRED, DataKind.PAIRS):
        return held
    if (wanted, held) == (DataKind.GROUPS, DataKind.PAIRS):
        return DataKind.GROUPS
    if source.reading.needs_pairs:
        held.require_pairs(source.name)
    raise PrefPadError(
        f'{source.name} holds token ids of the kind "{held}", and this run reads "{wanted}". Remove the id columns, '
        "and prefpad will read the text."
    )


def _as_asked(pair: TokenExample, row: Row, reading: Reading) -> TokenExample:
    """A pair of ids with its weight, or as a group of two. Votes are read only beside text."""
    numbers = pair.numbers
    needed = [reading.weight_column] if reading.weight_column else []
    needed += [ASKED_COLUMNS["target"]] if reading.soft_labels else []
    needed += (
        ["score_chosen", "score_rejected"] if reading.kind is DataKind.GROUPS and reading.margin_from_scores else []
    )
    found = numbers_of(row.values, needed, row.origin)
    if missing := [name for name in needed if name not in found]:
        raise PrefPadError(
            f'{row.origin}: "{missing[0]}" is missing. Give it to every row, or remove the id columns, and prefpad '
            "will read the text."
        )
    if reading.weight_column:
        numbers["weight"] = found[reading.weight_column]
    if numbers.get("weight", 1) < 0 or not 0 <= numbers.get("target", 1) <= 1:
        raise PrefPadError(f"{row.origin}: a weight must not be negative, and a target is from 0 to 1. Mend the row.")
    if reading.kind is not DataKind.GROUPS:
        return pair
    if reading.margin_from_scores:
        numbers["margin"] = found["score_chosen"] - found["score_rejected"]
    values = {name: numbers[name] for name in ("target", "weight", "margin") if name in numbers}
    return replace(pair, numbers={}, comparisons=(Comparison(0, 1, **values),))


def _tokenized(
    rows: Iterator[Row], kind: DataKind, reading: Reading, encoder: Encoder, counts: RowCounts
) -> Iterator[EncodedExample]:
    tokenizer = encoder.renderer.tokenizer
    counts.layout = "token ids"
    vocab_size = id_limit(tokenizer)
    text = {DataKind.PAIRS: "chosen", DataKind.SUPERVISED: "text"}.get(kind, "completion")
    for row in rows:
        counts.rows += 1
        example = from_token_row(row.values, row.origin, kind)
        if kind is DataKind.PAIRS:
            example = _as_asked(example, row, reading)
        check_ids(np.concatenate([example.prompt, *example.replies]), vocab_size, row.origin)
        if counts.rows <= _ROWS_COMPARED:
            _compare_with_text(example, row.values.get(text), tokenizer, row.origin)
        if encoder.settings.system_prompt or encoder.settings.as_chat:
            counts.remarks.add("already tokenized, so without `system_prompt` or `as_chat`", row.origin)
        if not example.images and any(row.values.get(name) not in (None, []) for name in ("image", "images")):
            if encoder.settings.revision != EARLIER_REVISION:
                raise PrefPadError(
                    f"{row.origin}: the row has token ids and an image, which the model would not see. Remove the id "
                    "columns, and prefpad will encode the text with its images. Or remove the images."
                )
            counts.remarks.add("already tokenized, so without their images", row.origin)
        if example.sides_equal:
            counts.skip("identical replies", row.origin)
            continue
        counts.examples += 1
        if row.values.get(text) is None:
            counts.remarks.add("with ids but no text, so their tokenizer could not be checked", row.origin)
        if fitted := encoder.admit(example, counts):
            yield EncodedExample(tokens_like(example, fitted), fitted, row=row.values)


def _compare_with_text(example: TokenExample, text: object, tokenizer: Tokenizer, origin: Origin) -> None:
    """Ids from another tokenizer can all be in range, and then only the text beside them gives it away."""
    ids = example.replies[0]
    if isinstance(text, list) and text and isinstance(text[-1], Mapping):
        text = text[-1].get("content")
    if not isinstance(text, str) or not is_unicode(text) or len(letters := _letters(text)) < _LETTERS_NEEDED:
        return
    if letters in _letters(tokenizer.decode([*example.prompt.tolist(), *ids.tolist()])):
        return
    expected = set(text_ids(tokenizer, [text])[0].tolist())
    found = set(example.prompt.tolist()) | set(ids.tolist())
    # The reply may have been cut, so a close match either way round will do.
    reply = set(ids.tolist()) - set(tokenizer.all_special_ids)
    if len(expected & found) < len(expected) / 2 and len(expected & reply) < len(reply) / 2:
        raise PrefPadError(
            f"{origin}: the token ids do not spell the row's text with this tokenizer (vocabulary of "
            f"{len(tokenizer)}): {ids[:6].tolist()} reads {tokenizer.decode(ids[:6])!r}. They come "
            "from another tokenizer: remove the id columns, and prefpad will tokenize the text."
        )


def _letters(text: str) -> str:
    return "".join(filter(str.isalnum, text.casefold()))
