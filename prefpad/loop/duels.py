"""Two files of samples, graded for `prefpad compare`. Each becomes a file like those of `prefpad rank --scores`."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from prefpad.clean.output import write
from prefpad.data import Source
from prefpad.data.counts import Notices, RowCounts, counted
from prefpad.data.records import FINISH_REASONS, TextExample
from prefpad.data.source import read_candidates
from prefpad.data.storage import Record
from prefpad.encode.encoder import SYSTEM_ROLES
from prefpad.errors import PrefPadError
from prefpad.loop.graders import Grader
from prefpad.loop.judge import Judge
from prefpad.loop.ranking import EMPTY, Ranked, ScoredReply, flaws, rank_replies
from prefpad.loop.records import PROMPT_HASH, as_written, other_columns, prompt_key
from prefpad.notices import say
from prefpad.progress import tracked


def write_scores(source: Source, path: Path, grader: Grader, batch_size: int) -> None:
    counts = RowCounts()
    found = rank_replies(read_candidates(source, counts, replies=True), grader, batch_size, keep_cut=False)
    write((_record(ranked, counts, grader) for ranked in tracked(found, "Grading")), path)
    _tell_skips(source, counts)


class Duels:
    """For each prompt that both files have, the judge compares the first finished reply of each, in both orders.

    A reply's score is its share of the two verdicts, so a choice that turns with the order is a tie.
    """

    def __init__(self, judge: Judge, batch_size: int, *, keep_cut: bool) -> None:
        self.judge = judge
        self.batch_size = batch_size
        self.keep_cut = keep_cut
        self.left_out = Notices()
        self.tally = Counter[str]()

    def write(self, sources: Sequence[Source], paths: Sequence[Path]) -> None:
        counts = (RowCounts(), RowCounts())
        a, b = map(self._first_replies, sources, counts)
        for name, own, other in (("A", a, b), ("B", b, a)):
            for example in (example for key, example in own.items() if key not in other):
                self.left_out.add(f"prompt that only {name} has a reply to", example.origin)
        duels = [(a[key], b[key]) for key in a if key in b]
        records: tuple[list[Record], list[Record]] = ([], [])
        for start in tracked(range(0, len(duels), self.batch_size), "Judging"):
            batch = duels[start : start + self.batch_size]
            for (first, second), credit in zip(batch, self._credits(batch), strict=True):
                if credit is not None:
                    records[0].append(self._record(first, 1 - credit, counts[0]))
                    records[1].append(self._record(second, credit, counts[1]))
        if not records[0]:
            both = " and ".join(source.name for source in sources)
            raise PrefPadError(
                f"{both} have no prompt with a verdict. Left out: {self.left_out.describe()}. Sample both from the "
                "same prompts, and for replies that were cut, add --keep-cut."
            )
        for own_records, path in zip(records, paths, strict=True):
            write(own_records, path)

    def figures(self) -> dict[str, int]:
        names = ("judged", "decided_by_order", "first_shown_won", "identical", "no_verdict")
        return {name: self.tally[name] for name in names}

    def describe(self) -> str:
        judged = self.tally["judged"]
        turned = self.tally["decided_by_order"]
        text = f"The judge compared one reply of each file on {counted(judged, 'prompt')}, in both orders."
        if judged:
            text += f" The order decided {turned:,} ({turned / judged:.1%})"
            text += f", {self.tally['first_shown_won']:,} of them for the reply shown first." if turned else "."
        if self.tally["identical"]:
            text += f" On {self.tally['identical']:,} more, the replies are identical, which is a tie."
        return f"{text} Left out: {self.left_out.describe() or 'none'}."

    def _first_replies(self, source: Source, counts: RowCounts) -> dict[int, TextExample]:
        found: dict[int, TextExample] = {}
        for example in read_candidates(source, counts, replies=True):
            if (key := prompt_key(example)) in found:
                self.left_out.add("row whose prompt came before", example.origin)
                continue
            for reply, flaw in zip(example.replies, flaws(example, keep_cut=self.keep_cut), strict=True):
                if flaw in (None, EMPTY):  # a model that writes nothing must lose for it
                    row = {name: value for name, value in example.row.items() if name != FINISH_REASONS}
                    found[key] = replace(example, replies=(reply,), row=row)
                    break
                self.left_out.add(str(flaw), example.origin)
        _tell_skips(source, counts)
        return found

    def _credits(self, duels: list[tuple[TextExample, TextExample]]) -> list[float | None]:
        """B's, from 0 to 1."""
        pairs = [_as_pair(first, second) for first, second in duels]
        alike = [as_written(pair.replies[0]) == as_written(pair.replies[1]) for pair in pairs]
        verdicts = iter(self.judge.choose([pair for pair, same in zip(pairs, alike, strict=True) if not same]))
        credits: list[float | None] = []
        for pair, same in zip(pairs, alike, strict=True):
            if same:
                self.tally["identical"] += 1
                credits.append(0.5)
                continue
            b_second, b_first = next(verdicts)
            if b_second.score is None or b_first.score is None:
                self.tally["no_verdict"] += 1
                self.left_out.add(str(b_second.remark or b_first.remark), pair.origin)
                credits.append(None)
                continue
            self.tally["judged"] += 1
            self.tally["decided_by_order"] += b_first.score != b_second.score
            self.tally["first_shown_won"] += b_first.score > b_second.score
            credits.append((b_first.score + b_second.score) / 2)
        return credits

    def _record(self, example: TextExample, score: float, counts: RowCounts) -> Record:
        return _record(Ranked(example, [ScoredReply(example.replies[0], score, 0, None)]), counts, self.judge)


def _as_pair(first: TextExample, second: TextExample) -> TextExample:
    """Without a system message that only one of them was given, by which the judge would measure the other too."""
    prompt = first.prompt
    if isinstance(prompt, list) and prompt[0]["role"] in SYSTEM_ROLES and [prompt[0]] != second.prompt[:1]:
        prompt = prompt[1:]
    return replace(first, prompt=prompt, replies=(*first.replies, *second.replies))


def _record(ranked: Ranked, counts: RowCounts, grader: Grader) -> Record:
    others = other_columns(ranked.example, counts, None) | {PROMPT_HASH: f"{prompt_key(ranked.example):016x}"}
    return ranked.record(others, None, grader, keep_cut=False)


def _tell_skips(source: Source, counts: RowCounts) -> None:
    if counts.skipped.counts:
        say(f"{source.name}: skipped {counts.skipped.describe()}.")
