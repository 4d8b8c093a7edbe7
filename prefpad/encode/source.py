"""One pass over a source, text or token ids, that yields its encoded pairs and accounts for every row."""

from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

from prefpad.data import Source
from prefpad.data.records import Origin
from prefpad.encode.encoder import Account, Encoded, Encoder
from prefpad.encode.tokens import TokenPair, check_ids, from_token_row, has_ids
from prefpad.errors import PrefPadError

_ROWS_COMPARED = 50


def encode_source(source: Source, encoder: Encoder, account: Account) -> Iterator[Encoded]:
    first = next(iter(source.rows()), None)
    if first is not None and has_ids(first.values):
        yield from _tokenized(source, encoder, account)
    else:
        yield from encoder.encode(source.pairs(account.tally), account)
    if not account.kept:
        raise PrefPadError(
            f"{source.name} has no pair left to train on. Skipped: {account.tally.skipped.describe()}. "
            "Mend the rows, or change `max_length` or the chat template."
        )


def _tokenized(source: Source, encoder: Encoder, account: Account) -> Iterator[Encoded]:
    tally, tokenizer = account.tally, encoder.renderer.tokenizer
    tally.layout, vocab_size = "token ids", len(tokenizer)
    for row in source.rows():
        tally.rows += 1
        pair = from_token_row(row.values, row.origin)
        check_ids(np.concatenate([pair.prompt, pair.chosen, pair.rejected]), vocab_size, row.origin)
        if tally.rows <= _ROWS_COMPARED:
            _compare_with_text(pair, row.values, tokenizer, row.origin)
        if encoder.settings.system_prompt or encoder.settings.as_chat:
            account.remarks.add("already tokenized, so without `system_prompt` or `as_chat`", row.origin)
        if pair.sides_equal:
            tally.skip("identical replies", row.origin)
            continue
        tally.pairs += 1
        if fitted := encoder.admit(pair, account):
            yield Encoded(pair, fitted)
        if "chosen" not in row.values:
            account.remarks.add("with ids but no text, so their tokenizer could not be checked", row.origin)


def _compare_with_text(pair: TokenPair, values: Mapping[str, Any], tokenizer: Any, origin: Origin) -> None:
    """Ids from another tokenizer can all be in range, and then only the text beside them gives it away."""
    text = values.get("chosen")
    if isinstance(text, list) and text and isinstance(text[-1], Mapping):
        text = text[-1].get("content")
    if not isinstance(text, str) or len(text.split()) < 2:
        return
    expected = set(tokenizer(text, add_special_tokens=False, verbose=False)["input_ids"])
    found = set(pair.prompt.tolist()) | set(pair.chosen.tolist())
    # The reply may have been cut, so a close match either way round will do.
    reply = set(pair.chosen.tolist()) - set(tokenizer.all_special_ids)
    if len(expected & found) < len(expected) / 2 and len(expected & reply) < len(reply) / 2:
        raise PrefPadError(
            f"{origin}: the token ids do not spell the row's text with this tokenizer (vocabulary of "
            f"{len(tokenizer)}): {pair.chosen[:6].tolist()} reads {tokenizer.decode(pair.chosen[:6])!r}. They come "
            "from another tokenizer: remove the id columns, and prefpad will tokenize the text."
        )
