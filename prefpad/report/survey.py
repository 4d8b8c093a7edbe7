"""One pass over a source that makes its report: as text, or through the same encoder as training."""

from collections import Counter
from collections.abc import Iterator
from dataclasses import replace
from typing import TypeVar

from prefpad.data import Source
from prefpad.data.counts import PLACES_KEPT, Notices, RowCounts
from prefpad.data.records import DataKind, Text, TextExample
from prefpad.data.repeats import Identity
from prefpad.encode.backend import Tokenizer
from prefpad.encode.chat.forms import message_text
from prefpad.encode.encoder import EncodedExample, Encoder
from prefpad.encode.settings import EncodeSettings
from prefpad.encode.source import encode_source
from prefpad.encode.tokens import TokenExample, has_ids
from prefpad.encode.truncate import truncate
from prefpad.errors import PrefPadError
from prefpad.methods.kto_weights import suitable_weights
from prefpad.progress import tracked
from prefpad.report.example import text_example, token_example
from prefpad.report.measures import Measures, part_lengths
from prefpad.report.records import DataReport, Finding, Labels, ShownExample

T = TypeVar("T")


def survey_text(
    source: Source, *, strict: bool = False, example: int | None = None, all_lines: bool = False
) -> DataReport:
    """Measure in characters. The example is the first pair at line `example`, or the first of all."""
    first = next(iter(source.rows()), None)
    values = {} if first is None else first.values
    if any(has_ids(values, side) and side not in values for side in ("chosen", "completion")):
        raise PrefPadError(f"{source.name} holds token ids and no text. Name the model that they are for with --model.")
    places = None if all_lines else PLACES_KEPT
    counts, measures, shown = _new_counts(strict, places), Measures("characters", places), None
    labels: Counter[bool | None] = Counter()
    for read in tracked(source.examples(counts), f"Reading {source.name}"):
        counts.kept += 1
        sizes = [_characters(text) for text in (read.prompt, *read.replies)]
        labels[read.label] += 1
        measures.add(read, sizes, Identity.of_text(read))
        measures.images.add(read)
        if shown is None and example in (None, read.origin.number):
            shown = read
    return _report(source, counts, measures, labels, text_example(_found(shown, source, example)))


def survey_tokens(
    source: Source,
    tokenizer: Tokenizer,
    settings: EncodeSettings,
    *,
    model: str,
    task: str = "dpo",
    positions: int | None = None,
    batch_size: int = 8,
    strict: bool = False,
    example: int | None = None,
    all_lines: bool = False,
    processor: object = None,
) -> DataReport:
    """Measure in tokens. The example is the first pair at line `example`; by default the first that is cut, if any."""
    from prefpad.report.slots import SlotSample  # it imports torch, which a report in characters does without

    places = None if all_lines else PLACES_KEPT
    encoder = _MeasuringEncoder(tokenizer, settings, processor, Measures("tokens", places))
    counts, sample = _new_counts(strict, places), SlotSample(batch_size, settings.max_length, encoder.images)
    shown: EncodedExample | None = None
    labels: Counter[bool | None] = Counter()
    for encoded in tracked(encoder.read(source, counts), f"Encoding {source.name}"):
        if task == "reward":
            counts.kind.require_pairs(source.name)
        labels[encoded.fitted.label] += 1
        sample.add(encoded.fitted, encoded.prompt_key)
        if example is None:
            if shown is None or (shown.fitted is shown.whole and encoded.fitted is not encoded.whole):
                shown = encoded
        elif shown is None and encoded.whole.origin.number == example:
            shown = encoded
    spelled = token_example(_found(shown, source, example), tokenizer, task, encoder.images)
    report = _report(source, counts, encoder.measures, labels, spelled)
    packs = not (settings.seq2seq or encoder.frame.encoder)
    return replace(
        report,
        model=model,
        task="kto" if report.labels else task,
        settings=settings,
        fit=encoder.measures.fit(settings.max_length, positions),
        slots=sample.slots(prompts_repeat=report.prompts < report.lengths.pairs) if packs else None,
    )


class _MeasuringEncoder(Encoder):
    """Measures pairs before `max_length` drops any. Otherwise a low limit would hide the case for a higher one."""

    def __init__(self, tokenizer: Tokenizer, settings: EncodeSettings, processor: object, measures: Measures) -> None:
        super().__init__(tokenizer, settings, processor)
        self.measures = measures

    def read(self, source: Source, counts: RowCounts) -> Iterator[EncodedExample]:
        """Images can fill `max_length` in every row. There is no report then, so the error has the suggestion."""
        try:
            yield from encode_source(source, self, counts)
        except PrefPadError as error:
            if counts.kept or not (images := self.measures.images.counts()) or not images.no_room.count:
                raise
            enough = self.measures.fit(None, None).suggested_max_length
            raise PrefPadError(
                f"{error} An image takes up to {images.most_tokens:,} tokens, so try --max-length {enough}."
            ) from None

    def admit(self, tokens: TokenExample, counts: RowCounts, example: TextExample | None = None) -> TokenExample | None:
        self.measures.add(tokens, part_lengths(tokens), tokens.identity())
        if tokens.images:
            self.measures.images.add(tokens, has_room=truncate(tokens, self.settings, self.frame).all_scored)
        return super().admit(tokens, counts, example)


def _new_counts(strict: bool, places: int | None) -> RowCounts:
    return RowCounts(strict, skipped=Notices(places), cut=Notices(places), remarks=Notices(places))


def _report(
    source: Source, counts: RowCounts, measures: Measures, labels: Counter[bool | None], example: ShownExample
) -> DataReport:
    weights = suitable_weights(labels[True], labels[False]) or (None, None)
    return DataReport(
        source=source.name,
        layout=counts.layout,
        rows=counts.rows,
        kept=counts.kept,
        prompts=measures.prompts(),
        skipped=_findings(counts.skipped),
        cut=_findings(counts.cut),
        remarks=_findings(counts.remarks),
        duplicates=measures.duplicates(),
        contradictions=measures.contradictions(),
        scores=measures.scores(),
        lengths=measures.lengths(),
        example=example,
        images=measures.images.counts(),
        labels=Labels(labels[True], labels[False], *weights) if counts.kind is DataKind.UNPAIRED else None,
    )


def _findings(found: Notices) -> list[Finding]:
    return [Finding(reason, count, found.places[reason]) for reason, count in found.counts.most_common()]


def _characters(text: Text) -> int:
    return len(text) if isinstance(text, str) else sum(len(message_text(message)) for message in text)


def _found(pair: T | None, source: Source, number: int | None) -> T:
    if pair is None:
        raise PrefPadError(
            f"{source.name} has no kept pair that starts at line or row {number}. Give --example another number, "
            "or leave it out to see which rows are skipped."
        )
    return pair
