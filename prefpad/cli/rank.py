"""`prefpad rank`: a reward model scores each prompt's replies, and the best and the worst become a pair."""

import math
from collections.abc import Iterator
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from prefpad.cli.flags import Flags, refuse_given, with_groups
from prefpad.cli.options import (
    EncodeOptions,
    ModelOptions,
    SourceArgument,
    SourceOptions,
    panel,
)
from prefpad.errors import PrefPadError
from prefpad.notices import say, warn

if TYPE_CHECKING:
    from prefpad.data.records import TextExample
    from prefpad.loop.ranking import Pairing

_pairs = panel("Pairs")
_CUTTING = ("max_prompt_length", "prompt_truncation", "overlong")
_BIASED = 0.6


@with_groups
def rank(
    context: typer.Context,
    source: SourceArgument,
    weights: ModelOptions,
    reading: SourceOptions,
    encoding: Annotated[EncodeOptions, Flags(without=("task", *_CUTTING), max_length=4096)],
    output: Annotated[
        Path | None, typer.Option("--output", "-o", help="The pairs, in place of standard output.")
    ] = None,
    scores: Annotated[
        Path | None,
        typer.Option(metavar="FILE", help="Write every reply's score, for `prefpad compare`. Without -o, only those."),
    ] = None,
    label: Annotated[str | None, typer.Option(help="The label to reward, if the model has several.")] = None,
    all_pairs: Annotated[bool, _pairs("Every pair of a prompt's replies.", "--all-pairs")] = False,
    min_margin: Annotated[float, _pairs("Leave out pairs whose scores are closer.", min=0)] = 0.0,
    kto: Annotated[bool, _pairs("Write labelled replies in place of pairs.", "--kto")] = False,
    keep_cut: Annotated[bool, _pairs("Also pair the replies that were cut.", "--keep-cut")] = False,
    batch_size: Annotated[int, typer.Option(help="Prompts that are planned together.", min=1)] = 64,
    max_batch_tokens: Annotated[int, typer.Option(help="The most token slots in one pass.", min=1)] = 8192,
) -> None:
    """Score each prompt's replies with a reward model, and write the best and the worst as a pair."""
    from prefpad.clean.output import check_format, image_folder, json_line, write
    from prefpad.data.counts import RowCounts
    from prefpad.data.dataset import records
    from prefpad.data.records import REPLIES, REWARD_MODEL, SCORES
    from prefpad.data.source import read_candidates
    from prefpad.encode.encoder import Encoder
    from prefpad.engine.memory.plan import Limits
    from prefpad.guard import check_file, new_file
    from prefpad.loop.ranking import Pairing, reward_head, score_replies
    from prefpad.loop.records import as_written, candidates_record
    from prefpad.models.loading import load_config, run_settings
    from prefpad.progress import tracked
    from prefpad.training.saved import SavedModelScorer

    only_scores = scores is not None and output is None
    if only_scores:
        refuse_given(context, ("all_pairs", "min_margin", "kto", "keep_cut"), "in the scores. For pairs, add -o.")
    if math.isnan(min_margin):
        raise PrefPadError("--min-margin is not a number. Give one such as 0.5.")
    name = weights.name
    data = reading.open_unprepared(source)
    if output is not None:
        check_format(output)
    if scores is not None and scores.suffix.lower() in (".gz", ".parquet", ".csv"):
        raise PrefPadError(f"The scores are JSON Lines, which {scores} does not suggest. End it in .jsonl.")
    check_file(output, scores, reads=[source, *data.files])
    # The wrong file shows before the model loads.
    next(read_candidates(data, RowCounts(strict=reading.strict), replies=True))
    if weights.head().generates:
        raise PrefPadError(f"{name} is a language model. Name a reward model, which is a sequence classifier.")
    head = reward_head(name, load_config(weights.names[0], trust_remote_code=weights.trust_remote_code), label)
    encoding = encoding.as_trained(context, run_settings(name).encoding)
    tokenizer, settings, images = encoding.for_model(*weights.names, task="reward")
    limits = Limits(max_batch_tokens, max_length=settings.max_length)
    judge = SavedModelScorer(*weights.names, tokenizer, head, weights.placement(), limits, images=images)
    judge.prepare()
    counts = RowCounts(strict=reading.strict)
    pairing = Pairing(all_pairs, min_margin, kto, keep_cut)
    examples = read_candidates(data, counts, replies=True)
    encoder = Encoder(tokenizer, settings, images)
    judged_by = name if label is None else f"{name} (label {head.label})"

    def paired() -> Iterator["TextExample"]:
        with ExitStack() as stack:
            file = scores and stack.enter_context(stack.enter_context(new_file(scores)).open("wb"))
            for ranked in tracked(score_replies(examples, judge, encoder, counts, batch_size), "Ranking"):
                if file:
                    own = {
                        REPLIES: [as_written(each.text) for each in ranked.candidates],
                        SCORES: [each.score for each in ranked.candidates],
                        REWARD_MODEL: judged_by,
                    }
                    file.write(json_line(candidates_record(ranked.example, counts, image_folder(scores), **own)))
                for example in pairing.examples(ranked):
                    yield replace(example, row=pairing.other_columns(example, data.notices))
            if not counts.kept:
                raise counts.empty_error(data.name, "change --max-length or the chat template", "prompt")
        say(counts.describe(data.name, "prompt"))
        if not pairing.pairs and not only_scores:
            cut = any("cut" in reason for reason in pairing.left_out.counts)
            remedy = "Allow longer replies, or add --keep-cut" if cut else "Sample more replies, or lower --min-margin"
            raise PrefPadError(f"{data.name} gives no pair. Left out: {pairing.left_out.describe()}. {remedy}.")

    if only_scores:
        for _ in paired():
            pass
    else:
        write(records(paired(), ["all"], counts, lambda image: image.address(image_folder(output))), output)
        made = f"{2 * pairing.pairs:,} labelled replies" if kto else f"{pairing.pairs:,} pairs"
        say(f"Wrote {made}. Left out: {pairing.left_out.describe() or 'none'}.")
    _tell_length_bias(pairing)


def _tell_length_bias(pairing: "Pairing") -> None:
    import numpy as np

    from prefpad.report.estimates import accuracy

    won = np.asarray(pairing.longer_won)
    unequal = np.asarray(pairing.unequal)
    if not len(won):
        return
    share = won.sum() / unequal.sum()
    found = accuracy(won / unequal, np.arange(len(won)))
    say(f"The longer reply won {share:.0%} of the {unequal.sum():,} pairs whose replies differ in length.")
    if max(share, 1 - share) >= _BIASED and not (found.low or 0) <= 0.5 <= (found.high or 1):
        longer = "longer" if share > 0.5 else "shorter"
        warn(f"That suggests a length bias in the reward model. Training on these pairs will make replies {longer}.")
