"""`prefpad convert`: any layout in, TRL's form out, less whatever is to be dropped."""

import math
from collections.abc import Iterator
from pathlib import Path
from typing import Annotated

import typer

from prefpad import notices
from prefpad.cli.flags import Flags, refuse_given, with_groups
from prefpad.cli.options import EncodeOptions, LossOptions, SourceArgument, SourceOptions, panel
from prefpad.errors import PrefPadError

_cleaning = panel("Cleaning")


@with_groups
def convert(
    context: typer.Context,
    source: SourceArgument,
    reading: SourceOptions,
    encoding: Annotated[
        EncodeOptions, Flags(without=("max_prompt_length", "prompt_truncation", "overlong", "framing"))
    ],
    output: Annotated[
        Path | None,
        typer.Option("--output", "-o", help="Write this .jsonl, .jsonl.gz or .parquet file instead of printing."),
    ] = None,
    keep_columns: Annotated[
        str | None, typer.Option(metavar="COLUMN,...", help="Other columns to copy, as in subset,id; or all.")
    ] = None,
    drop: Annotated[
        list[str] | None,
        _cleaning("Any of duplicates, contradictions, ties, reversed and overlong.", metavar="KIND,..."),
    ] = None,
    merge_votes: Annotated[
        bool, _cleaning("Write one row for each pair, with the votes of all its rows.", "--merge-votes")
    ] = False,
    scores: Annotated[
        Path | None, _cleaning("Drop pairs by their margins in a `prefpad score` file.", metavar="FILE")
    ] = None,
    min_margin: Annotated[float, _cleaning("The least margin in --scores that is kept.", metavar="NUMBER")] = 0.0,
    exclude_prompts: Annotated[
        list[str] | None, _cleaning("Drop prompts that this evaluation data has. It can be repeated.", metavar="SOURCE")
    ] = None,
    model: Annotated[str | None, _cleaning("Compare and measure pairs in this model's tokens.", metavar="NAME")] = None,
) -> None:
    """Write preference data in TRL's form, and drop duplicates, contradictions and other unwanted pairs on request."""
    from prefpad.clean import drops
    from prefpad.clean.output import check_format, image_folder, write
    from prefpad.data.counts import RowCounts
    from prefpad.data.dataset import kept_names, records
    from prefpad.data.source import called
    from prefpad.data.storage import Record
    from prefpad.guard import check_file
    from prefpad.progress import tracked

    kinds = drops.parse_kinds(drop or ())
    if drops.OVERLONG not in kinds:
        refuse_given(context, ["max_length"], "without --drop overlong. Add that, with --model.")
    elif model is None:
        raise PrefPadError("--drop overlong counts tokens. Add --model, and --max-length unless that is 1024.")
    if model is None:
        refuse_given(context, encoding.needing_a_model(), "without a tokenizer. Add --model.")
    if encoding.task == "sft":
        refuse_given(context, ["merge_votes"], "with --task sft, which compares no replies.")
    if scores is None:
        refuse_given(context, ["min_margin"], "without margins. Add --scores, with a file from `prefpad score`.")
    elif math.isnan(min_margin):
        raise PrefPadError("--min-margin is not a number. Give one such as 0 or -0.5.")

    opened = reading.open(source)
    opened = opened.read_as(LossOptions(soft_labels=merge_votes).reading(encoding.task))
    counts = RowCounts(strict=reading.strict)
    if output is not None:
        check_format(output)
        check_file(output, reads=[source, *opened.files, *(exclude_prompts or ()), scores])
    margins = None if scores is None else drops.LowMargins(scores, min_margin)
    tests: list[drops.Test] = [
        drops.HeldOutPrompts(name, opened.columns, reading.encoding) for name in exclude_prompts or ()
    ]
    tests += [margins] if margins else []
    examples = opened.examples(counts)
    examples = examples if output is None else tracked(examples, f"Reading {opened.name}")
    candidates: Iterator[drops.Candidate] = map(drops.Candidate, examples)
    if model is not None:
        tokenizer, settings, images = encoding.for_model(model)
        candidates = drops.tokenized(
            examples, tokenizer, settings, counts, drop_overlong=drops.OVERLONG in kinds, processor=images
        )
    cleaner = drops.Cleaner(kinds, tests)
    folder = image_folder(output)

    def cleaned() -> Iterator[Record]:
        yield from records(
            cleaner.sift(candidates), kept_names(keep_columns), counts, lambda image: image.address(folder)
        )
        cleaner.conclude()
        if margins is not None:
            margins.conclude()

    with called(keep_columns="--keep-columns", columns="--columns", strict="--strict"):
        write(cleaned(), output, cleaner.selection)
    notices.say(counts.describe_reading(opened.name) if model is None else counts.describe(opened.name))
    if kinds or tests:
        notices.say(
            f"Dropped {cleaner.dropped.describe() or 'none'}. That leaves {cleaner.kept:,} of {cleaner.seen:,}."
        )
