"""`prefpad verify`: the trainers' self-check, with its figures shown."""

from dataclasses import replace
from itertools import islice
from typing import Annotated

import typer

from prefpad.cli.flags import Flags, with_groups
from prefpad.cli.options import (
    EncodeOptions,
    ModelOptions,
    SourceOptions,
    Task,
)
from prefpad.errors import PrefPadError
from prefpad.notices import printable


@with_groups
def verify(
    weights: Annotated[ModelOptions, Flags(without=("allow_mismatch",))],
    reading: Annotated[SourceOptions, Flags(without=("strict",))],
    encoding: Annotated[EncodeOptions, Flags(only=("max_length", "processor_kwargs", "trust_remote_code"))],
    source: Annotated[
        str | None, typer.Argument(metavar="[SOURCE]", help="Data to check with. By default, random tokens.")
    ] = None,
    task: Annotated[Task | None, typer.Option(help="By default, what the checkpoint was saved as.")] = None,
    pairs: Annotated[int, typer.Option(help="How many of the data's first pairs make the batch.", min=1)] = 4,
) -> None:
    """Compare right padding, left padding and packing with each sequence scored alone, on your model and device."""
    from prefpad.core.groups import groups_of, samples_of
    from prefpad.data.counts import RowCounts
    from prefpad.encode.encoder import Encoder
    from prefpad.encode.source import encode_source
    from prefpad.engine.check.layout import in_training
    from prefpad.engine.heads import RewardHead, TokenHead
    from prefpad.engine.memory.plan import Limits
    from prefpad.engine.scorer import Layout
    from prefpad.training.saved import SavedModelScorer

    data = None if source is None else reading.open_unprepared(source)
    asked = RewardHead() if task == "reward" else TokenHead()
    head = asked if task else weights.head()
    tokenizer, settings, images = encoding.for_model(*weights.names, task="dpo" if head.generates else "reward")
    placement = replace(weights.placement(), allow_mismatch=True)
    judge = SavedModelScorer(*weights.names, tokenizer, head, placement, Limits(), images=images)
    sequences = None
    if data is not None:
        encoder = Encoder(tokenizer, settings, images)
        first = [item.fitted for item in islice(encode_source(data, encoder, RowCounts()), pairs)]
        sequences = samples_of(
            judge.readable(groups_of(first, encoder.frame.start if head.generates else None, images))
        )
        if any(pair.images for pair in first) and (reason := judge.take_images()):
            print(printable(f"Training on images will take TRL's own path, padded, because {reason}."))
            print("What follows is for text alone, and is checked on random tokens.")
            sequences = None
    judge.runner.scorer.model.train()  # for the kernels that training uses; the check itself turns dropout off
    check = judge.runner.self_check()
    verdict = check.choose()  # on the probe, as a trainer would choose
    if sequences is not None:
        check = judge.runner.self_check(sequences)
    shares = verdict.layout in (Layout.PACKED, Layout.UNFOLDED)
    used = check.measure(verdict.layout, judge.runner.scorer.kernels)
    found = {
        "right": check.measure(Layout.PADDED) if shares else used,
        "left": check.measure_left(),
        str(verdict.layout if shares else Layout.PACKED): used if shares else None,
    }
    print(printable(f"{judge.name} on {judge.device} in {check.dtype}: {head.what}, against each sequence alone"))
    print(f"{'layout':9}{'largest':>10}{'mean':>10}{'mean allowed':>14}")
    absent = "  not for this model" if judge.runner.scorer.tower is None else "  not with these images"
    for name, gap in found.items():
        figures = gap and f"{gap.largest:10.2g}{gap.mean:10.2g}{gap.allowed:14.2g}  {'ok' if gap.ok else 'WRONG'}"
        print(f"{name:9}{figures or absent}")
    notes = [*verdict.notes, *([f"In that layout, {used.gradient_fault}."] if used.gradient_fault else [])]
    print(printable("\n".join([in_training(verdict.layout, verdict.reason, verdict.detail), *notes])))
    if not used.ok:
        raise PrefPadError(
            "In that layout a sequence's score depends on its batch. Try --dtype float32 to rule out rounding; "
            "if the difference stays, train with `packing=False`, or, if padding is wrong too, with another model."
        )
