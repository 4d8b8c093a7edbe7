"""`prefpad verify`: the trainers' self-check, with its figures shown."""

from itertools import islice
from typing import Annotated

import typer

from prefpad.cli import encode_options as encoding
from prefpad.cli import model_options as weights
from prefpad.cli import source_options as reading
from prefpad.errors import PrefPadError
from prefpad.notices import printable


def verify(
    models: weights.ModelOption,
    source: Annotated[
        str | None, typer.Argument(metavar="[SOURCE]", help="Data to check with. By default, random tokens.")
    ] = None,
    adapters: weights.AdapterOption = None,
    task: Annotated[encoding.Task | None, typer.Option(help="By default, what the checkpoint was saved as.")] = None,
    pairs: Annotated[int, typer.Option(help="How many of the data's first pairs make the batch.", min=1)] = 4,
    device: weights.DeviceOption = None,
    dtype: weights.DtypeOption = None,
    load_in_4bit: weights.FourBitOption = None,
    trust_remote_code: encoding.TrustRemoteCodeOption = False,
    split: reading.SplitOption = None,
    config: reading.ConfigOption = None,
    columns: reading.ColumnsOption = None,
    text_encoding: reading.EncodingOption = None,
    max_length: encoding.MaxLengthOption = 1024,
    processor_kwargs: encoding.ProcessorOption = None,
) -> None:
    """Compare right padding, left padding and packing with each sequence scored alone, on your model and device."""
    from prefpad.data.counts import RowCounts
    from prefpad.encode.encoder import Encoder
    from prefpad.encode.source import encode_source
    from prefpad.engine.check.layout import in_training
    from prefpad.engine.heads import RewardHead, TokenHead
    from prefpad.engine.inference import SavedModelScorer, head_of
    from prefpad.engine.memory.plan import Limits
    from prefpad.engine.scorer import Layout
    from prefpad.methods.pairs import pair_sequences
    from prefpad.models.placement import Placement

    model, adapter = weights.only_one("--model", models) or "", weights.only_one("--adapter", adapters)
    data = None if source is None else reading.open_unprepared(source, split, config, columns, text_encoding)
    asked = RewardHead() if task is encoding.Task.REWARD else TokenHead()
    head = asked if task else head_of(model, adapter, trust_remote_code=trust_remote_code)
    tokenizer, settings, images = encoding.for_model(
        model,
        adapter,
        task=encoding.Task.DPO if head.generates else encoding.Task.REWARD,
        max_length=max_length,
        processor_kwargs=processor_kwargs,
        trust_remote_code=trust_remote_code,
    )
    placement = Placement(device, dtype and dtype.value, load_in_4bit, trust_remote_code, allow_mismatch=True)
    judge = SavedModelScorer(model, adapter, tokenizer, head, placement, Limits(), images=images)
    sequences = None
    if data is not None:
        encoder = Encoder(tokenizer, settings, images)
        first = [item.fitted for item in islice(encode_source(data, encoder, RowCounts()), pairs)]
        sequences = judge.readable(pair_sequences(first, encoder.frame.start if head.generates else None, images))
        if any(pair.images for pair in first) and (reason := judge.take_images()):
            print(printable(f"Training on images will take TRL's own path, padded, because {reason}."))
            print("What follows is for text alone, and is checked on random tokens.")
            sequences = None
    judge.runner.scorer.model.train()  # for the kernels that training uses; the check itself turns dropout off
    check = judge.runner.self_check()
    verdict = check.choose()  # on the probe, as a trainer would choose
    if sequences is not None:
        check = judge.runner.self_check(sequences)
    shares, kernels = verdict.layout in (Layout.PACKED, Layout.UNFOLDED), judge.runner.scorer.kernels
    used = check.measure(verdict.layout, kernels)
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
