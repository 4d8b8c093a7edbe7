"""One pass over a source that makes its report: as text, or through the same encoder as training."""

import json
from dataclasses import replace
from typing import Any, TypeVar

from prefpad.data import Source
from prefpad.data.records import Ledger, Pair, Tally, Text
from prefpad.encode.encoder import Account, Encoded, Encoder
from prefpad.encode.render import message_text
from prefpad.encode.settings import EncodeSettings
from prefpad.encode.source import encode_source
from prefpad.encode.tokens import TokenPair, has_ids
from prefpad.errors import PrefPadError
from prefpad.progress import tracked
from prefpad.report.example import text_example, token_example
from prefpad.report.measures import Measures
from prefpad.report.records import Example, Finding, Report
from prefpad.report.slots import SlotSample

T = TypeVar("T")


def survey_text(source: Source, *, strict: bool = False, example: int | None = None) -> Report:
    """Measure in characters. The example is the first pair at line `example`, or the first of all."""
    first = next(iter(source.rows()), None)
    if first is not None and has_ids(first.values) and "chosen" not in first.values:
        raise PrefPadError(f"{source.name} holds token ids and no text. Name the model that they are for with --model.")
    account, measures, shown = Account(Tally(strict=strict)), Measures("characters"), None
    for pair in tracked(source.pairs(account.tally), f"Reading {source.name}"):
        account.kept += 1
        sizes = [_characters(text) for text in (pair.prompt, pair.chosen, pair.rejected)]
        parts = ([pair.prompt, pair.tools, pair.chat_template_kwargs], pair.chosen, pair.rejected)
        contents = [json.dumps(part, sort_keys=True, default=str).encode() for part in parts]
        measures.add(pair.origin, sizes, contents, (pair.score_chosen, pair.score_rejected))
        if shown is None and example in (None, pair.origin.number):
            shown = pair
    return _report(source, account, measures, text_example(_found(shown, source, example)))


def survey_tokens(
    source: Source,
    tokenizer: Any,
    settings: EncodeSettings,
    *,
    model: str,
    task: str = "dpo",
    positions: int | None = None,
    batch_size: int = 8,
    strict: bool = False,
    example: int | None = None,
) -> Report:
    """Measure in tokens. The example is the first pair at line `example`; by default the first that is cut, if any."""
    from prefpad.encode.table import to_row  # imports `datasets`, which a survey of text can do without

    account, sample = Account(Tally(strict=strict)), SlotSample(batch_size)
    encoder = _MeasuringEncoder(tokenizer, settings)
    shown: Encoded | None = None
    for encoded in tracked(encode_source(source, encoder, account), f"Encoding {source.name}"):
        sample.add(encoded.fitted, to_row(encoded)["prompt_key"])
        if example is None:
            if shown is None or (shown.fitted is shown.whole and encoded.fitted is not encoded.whole):
                shown = encoded
        elif shown is None and encoded.whole.origin.number == example:
            shown = encoded
    report = _report(source, account, encoder.measures, token_example(_found(shown, source, example), tokenizer, task))
    packs = not (settings.seq2seq or encoder.frame.encoder)
    return replace(
        report,
        model=model,
        task=task,
        settings=settings,
        fit=encoder.measures.fit(settings.max_length, positions),
        slots=sample.slots(prompts_repeat=report.prompts < report.lengths.pairs) if packs else None,
    )


class _MeasuringEncoder(Encoder):
    """Measures pairs before `max_length` drops any. Otherwise a low limit would hide the case for a higher one."""

    def __init__(self, tokenizer: Any, settings: EncodeSettings) -> None:
        super().__init__(tokenizer, settings)
        self.measures = Measures("tokens")

    def admit(self, tokens: TokenPair, account: Account, pair: Pair | None = None) -> TokenPair | None:
        parts = (tokens.prompt, tokens.chosen, tokens.rejected)
        scores = (tokens.numbers.get("score_chosen"), tokens.numbers.get("score_rejected"))
        self.measures.add(tokens.origin, [len(part) for part in parts], [part.tobytes() for part in parts], scores)
        return super().admit(tokens, account, pair)


def _report(source: Source, account: Account, measures: Measures, example: Example) -> Report:
    return Report(
        source=source.name,
        layout=account.tally.layout,
        rows=account.tally.rows,
        kept=account.kept,
        prompts=measures.prompts(),
        skipped=_findings(account.tally.skipped),
        cut=_findings(account.cut),
        remarks=_findings(account.remarks),
        duplicates=measures.duplicates(),
        contradictions=measures.contradictions(),
        scores=measures.scores(),
        lengths=measures.lengths(),
        example=example,
    )


def _findings(ledger: Ledger) -> list[Finding]:
    return [Finding(reason, count, ledger.places[reason]) for reason, count in ledger.counts.most_common()]


def _characters(text: Text) -> int:
    return len(text) if isinstance(text, str) else sum(len(message_text(message)) for message in text)


def _found(pair: T | None, source: Source, number: int | None) -> T:
    if pair is None:
        raise PrefPadError(
            f"{source.name} has no kept pair that starts at line or row {number}. Give --example another number, "
            "or leave it out to see which rows are skipped."
        )
    return pair
