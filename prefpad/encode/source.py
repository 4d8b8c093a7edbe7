"""One pass over a source, text or token ids, that yields its encoded examples and accounts for every row."""

from collections.abc import Iterator, Mapping
from itertools import chain

import numpy as np

from prefpad.data import Source
from prefpad.data.counts import RowCounts
from prefpad.data.records import Origin, Row, TextExample
from prefpad.encode.backend import Tokenizer, id_limit, text_ids
from prefpad.encode.chat.writer import LEAVES_OUT
from prefpad.encode.encoder import EncodedExample, Encoder
from prefpad.encode.settings import EARLIER_REVISION, is_unicode
from prefpad.encode.tokens import TokenExample, check_ids, from_token_row, kind_of_ids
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
    if (kind := kind_of_ids(first.values)) and not source.columns:
        counts.kind = kind
        if source.needs_pairs:
            kind.require_pairs(source.name)
        yield from _tokenized(rows, encoder, counts)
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
    lost = {reason: count for reason, count in counts.skipped.counts.most_common() if LEAVES_OUT in reason}
    skipped = sum(lost.values())
    seen = counts.kept + counts.skipped.counts.total()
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


def _tokenized(rows: Iterator[Row], encoder: Encoder, counts: RowCounts) -> Iterator[EncodedExample]:
    tokenizer = encoder.renderer.tokenizer
    counts.layout = "token ids"
    vocab_size = id_limit(tokenizer)
    text = counts.kind.sides[0]
    for row in rows:
        counts.rows += 1
        example = from_token_row(row.values, row.origin, counts.kind)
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
            yield EncodedExample(example, fitted, row=row.values)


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
