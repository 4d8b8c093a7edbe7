"""One pass over a source that makes its report: as text, or through the same encoder as training."""

from collections import Counter
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace

from prefpad.data import Source
from prefpad.data.counts import PLACES_KEPT, Notices, RowCounts
from prefpad.data.records import DataKind, Text, TextExample
from prefpad.data.repeats import Identity
from prefpad.data.votes import COMPARED_AGAIN, MERGED, TIE
from prefpad.encode.backend import Tokenizer
from prefpad.encode.chat.forms import message_text
from prefpad.encode.encoder import EncodedExample, Encoder
from prefpad.encode.settings import EncodeSettings
from prefpad.encode.source import encode_source
from prefpad.encode.tokens import TokenExample, has_ids
from prefpad.encode.truncate import truncate
from prefpad.errors import PrefPadError
from prefpad.objectives.kto_weights import suitable_weights
from prefpad.progress import tracked
from prefpad.report.example import text_example, token_example
from prefpad.report.measures import Measures, agreement, finding, part_lengths
from prefpad.report.records import DataReport, Finding, GroupCounts, Labels, ShownExample


class Survey:
    """The shown example is the first at line `example`. By default it is the first that is cut, or else the first."""

    def __init__(self, source: Source, *, strict: bool, example: int | None, all_lines: bool) -> None:
        self.source = source
        self.example = example
        self.places = None if all_lines else PLACES_KEPT
        self.counts = RowCounts(
            strict, skipped=Notices(self.places), cut=Notices(self.places), remarks=Notices(self.places)
        )
        self.labels: Counter[bool | None] = Counter()
        self.groups = GroupCounts(0, 0, 0, 0)

    def in_characters(self) -> DataReport:
        name = self.source.name
        first = next(self.source.rows(), None)
        if first and any(has_ids(first.values, side) and side not in first.values for side in ("chosen", "completion")):
            raise PrefPadError(f"{name} holds token ids and no text. Name the model that they are for with --model.")
        measures = Measures("characters", self.places)
        shown = None
        for read in tracked(self.source.examples(self.counts), f"Reading {name}"):
            self.counts.kept += 1
            self._keep(read)
            measures.add(read, [_characters(text) for text in (read.prompt, *read.replies)], Identity.of_text(read))
            if shown is None and self.example in (None, read.origin.number):
                shown = text_example(read)
        return self._report(measures, shown)

    def in_tokens(
        self,
        tokenizer: Tokenizer,
        settings: EncodeSettings,
        processor: object,
        task: str,
        batch_size: int,
        positions: int | None,
    ) -> DataReport:
        """`positions` is the longest sequence that the model was made for."""
        from prefpad.report.slots import SlotSample  # it imports torch, which a report in characters does without

        measures = Measures("tokens", self.places)
        encoder = _MeasuringEncoder(tokenizer, settings, processor, measures)
        sample = SlotSample(batch_size, settings.max_length, encoder.images)
        shown: EncodedExample | None = None
        for encoded in tracked(encoder.read(self.source, self.counts), f"Encoding {self.source.name}"):
            if task == "reward":
                self.counts.kind.require_pairs(self.source.name)
            self._keep(encoded.fitted)
            sample.add(encoded.fitted, encoded.prompt_key)
            if self.example is None:
                if shown is None or (shown.fitted is shown.whole and encoded.fitted is not encoded.whole):
                    shown = encoded
            elif shown is None and encoded.whole.origin.number == self.example:
                shown = encoded
        report = self._report(measures, token_example(shown, tokenizer, task, encoder.images) if shown else None)
        packs = not (settings.seq2seq or encoder.frame.encoder)
        return replace(
            report,
            task="kto" if report.labels else task,
            settings=settings,
            fit=measures.fit(settings.max_length, positions),
            slots=sample.slots(prompts_repeat=report.prompts < report.lengths.pairs) if packs else None,
        )

    def _keep(self, example: TextExample | TokenExample) -> None:
        self.labels[example.label] += 1
        self.groups = GroupCounts(
            replies=self.groups.replies + len(example.replies),
            most_replies=max(self.groups.most_replies, len(example.replies)),
            comparisons=self.groups.comparisons + len(example.comparisons),
            ties=self.groups.ties + sum(each.target == 0.5 for each in example.comparisons),
        )

    def _may_hold_votes(self, report: DataReport) -> bool:
        """Votes take another pass over the data, which most data can do without."""
        if not report.compares or report.layout == "token ids":
            return False
        repeats = report.duplicates.count or report.contradictions.count
        merged = {MERGED, COMPARED_AGAIN} & self.counts.remarks.counts.keys()
        return bool(repeats or merged or TIE in self.counts.skipped.counts or "votes" in report.layout.lower())

    def _report(self, measures: Measures, example: ShownExample | None) -> DataReport:
        if example is None:
            raise PrefPadError(
                f"{self.source.name} has no kept {self.counts.kind.noun} that starts at line or row {self.example}. "
                "Give --example another number, or leave it out to see which rows are skipped."
            )
        counts = self.counts
        sides = self.labels[True], self.labels[False]
        report = DataReport(
            source=self.source.name,
            layout=counts.layout,
            rows=counts.rows,
            kept=counts.kept,
            prompts=measures.prompts(),
            skipped=_findings(counts.skipped),
            cut=_findings(counts.cut),
            remarks=_findings(counts.remarks),
            duplicates=measures.duplicates(counts.kind),
            contradictions=measures.contradictions(counts.kind),
            scores=measures.scores(),
            lengths=measures.lengths(),
            example=example,
            images=measures.images(),
            labels=Labels(*sides, *(suitable_weights(*sides) or (None, None))) if any(sides) else None,
            kind=counts.kind,
            groups=self.groups if counts.kind is DataKind.GROUPS else None,
        )
        if self._may_hold_votes(report):
            with suppress(PrefPadError):  # a column that only looks like votes, and that this reading has no use for
                report = replace(report, votes=agreement(self.source))
        return report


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
            if counts.kept or not (images := self.measures.images()) or not images.no_room.count:
                raise
            enough = self.measures.fit(None, None).suggested_max_length
            raise PrefPadError(
                f"{error} An image takes up to {images.most_tokens:,} tokens, so try --max-length {enough}."
            ) from None

    def admit(self, tokens: TokenExample, counts: RowCounts, example: TextExample | None = None) -> TokenExample | None:
        self.measures.add(tokens, part_lengths(tokens), tokens.identity())
        if tokens.images and truncate(tokens, self.settings, self.frame).unscored:
            self.measures.add_full_prompt(tokens.origin)
        return super().admit(tokens, counts, example)


def _findings(found: Notices) -> list[Finding]:
    return [finding(found, reason) for reason, _ in found.counts.most_common()]


def _characters(text: Text) -> int:
    return len(text) if isinstance(text, str) else sum(len(message_text(message)) for message in text)
