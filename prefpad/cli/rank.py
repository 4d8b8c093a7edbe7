"""`prefpad rank`: a grader scores each prompt's replies, and the best and the worst become a pair."""

import math
import os
from collections.abc import Iterator
from contextlib import nullcontext
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from prefpad.cli.flags import refuse_given, with_groups
from prefpad.cli.grading import GraderOptions, RewardEncoding
from prefpad.cli.options import SourceArgument, SourceOptions, panel
from prefpad.errors import PrefPadError
from prefpad.notices import say

if TYPE_CHECKING:
    from prefpad.data.records import TextExample
    from prefpad.loop.ranking import Pairing

_pairs = panel("Pairs")
_OF_PAIRS = ("all_pairs", "max_pairs", "min_margin", "kto")


@with_groups
def rank(
    context: typer.Context,
    source: SourceArgument,
    grading: GraderOptions,
    reading: SourceOptions,
    encoding: RewardEncoding,
    output: Annotated[
        Path | None, typer.Option("--output", "-o", help="The pairs, in place of standard output.")
    ] = None,
    scores: Annotated[
        Path | None,
        typer.Option(metavar="FILE", help="Write every reply's score, to compare or train on. Without -o, only those."),
    ] = None,
    all_pairs: Annotated[bool, _pairs("Every pair of a prompt's replies.", "--all-pairs")] = False,
    max_pairs: Annotated[int | None, _pairs("Up to this many pairs of a prompt's replies.", min=1)] = None,
    min_margin: Annotated[float, _pairs("Leave out pairs whose scores are closer.", min=0)] = 0.0,
    min_score: Annotated[float | None, _pairs("The least score of a chosen or best reply.")] = None,
    kto: Annotated[bool, _pairs("Write labelled replies in place of pairs.", "--kto")] = False,
    best: Annotated[bool, _pairs("Write each prompt's best reply, for SFT, in place of pairs.", "--best")] = False,
) -> None:
    """Grade each prompt's replies, and write the best and the worst as a pair.

    The grader is a function, a judge, a reward model, or their weighted sum. With none, it is the file's own scores.
    """
    from prefpad.clean.output import check_format, image_folder, json_line, write
    from prefpad.data.counts import RowCounts
    from prefpad.data.dataset import records
    from prefpad.data.source import read_candidates
    from prefpad.guard import check_file, new_file
    from prefpad.loop.ranking import Pairing, PassRates, rank_replies
    from prefpad.loop.records import other_columns
    from prefpad.progress import tracked

    only_scores = scores is not None and output is None
    if only_scores:
        refuse_given(context, (*_OF_PAIRS, "min_score", "best"), "in the scores. For pairs, add -o.")
    if best:
        refuse_given(context, _OF_PAIRS, "with --best, which writes no pairs.")
    if math.isnan(min_margin + (min_score or 0)):
        raise PrefPadError("--min-margin or --min-score is not a number. Give one such as 0.5.")
    grading.check(context)
    data = reading.open_unprepared(source)
    if output is not None:
        check_format(output)
    if scores is not None and scores.suffix.lower() in (".gz", ".parquet", ".csv"):
        raise PrefPadError(f"The scores are JSON Lines, which {scores} does not suggest. End it in .jsonl.")
    check_file(output, scores, reads=[source, *data.files, grading.rubric])
    # The wrong file shows before a model loads.
    next(read_candidates(data, RowCounts(strict=reading.strict), replies=True))
    counts = RowCounts(strict=reading.strict)
    pairing = Pairing(all_pairs, max_pairs, min_margin, min_score, labelled=kto, best=best)
    rates = PassRates()
    job = [str(Path(name).absolute()) for name in (source, output, scores) if name]

    def chosen() -> Iterator["TextExample"]:
        with new_file(scores) if scores else nullcontext() as temporary:
            # A function's grades are forgotten when this block ends, even if they then give no pair.
            with grading.open(context, encoding, data, job) as grader, open(temporary or os.devnull, "wb") as file:
                examples = read_candidates(data, counts, replies=True)
                found = rank_replies(examples, grader, grading.batch_size, keep_cut=grading.keep_cut)
                for ranked in tracked(found, "Ranking"):
                    counts.kept += 1
                    rates.add(ranked)
                    if scores:
                        others = other_columns(ranked.example, counts, data.notices)
                        record = ranked.record(others, image_folder(scores), grader, keep_cut=grading.keep_cut)
                        file.write(json_line(record))
                    if examples_of_it := pairing.examples(ranked):
                        others = other_columns(ranked.example, counts, data.notices, single=kto or best)
                        yield from (replace(example, row=others) for example in examples_of_it)
            for text in (counts.describe(data.name, "prompt"), grader.summary(), rates.describe()):
                if text:
                    say(text)
            if not rates.outcomes:
                reasons = rates.ungraded.describe()
                raise PrefPadError(f"No reply of {data.name} has a score: {reasons}. Check the grader.")
        if only_scores and rates.ungraded.counts:
            say(f"Without a score: {rates.ungraded.describe()}.")
        if not pairing.written and not only_scores:
            raise _nothing_error(data.name, pairing)

    if only_scores:
        for _ in chosen():
            pass
    else:
        write(records(chosen(), ["all"], counts, lambda image: image.address(image_folder(output))), output)
        say(f"Wrote {pairing.written:,} {pairing.noun}. Left out: {pairing.left_out.describe() or 'none'}.")
    pairing.tell_length_bias()


def _nothing_error(name: str, pairing: "Pairing") -> PrefPadError:
    is_cut = any("cut" in reason for reason in pairing.left_out.counts)
    remedy = "Allow longer replies, or add --keep-cut" if is_cut else "Sample more replies, or check the grader"
    what = "reply" if pairing.best else "pair"
    return PrefPadError(f"{name} gives no {what}. Left out: {pairing.left_out.describe()}. {remedy}.")
