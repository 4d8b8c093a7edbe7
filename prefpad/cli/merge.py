"""`prefpad merge`: an adapter and its base model as one folder that plain transformers loads."""

from dataclasses import replace
from os.path import expanduser
from pathlib import Path
from typing import Annotated

import typer

from prefpad.cli.flags import Flags, with_groups
from prefpad.cli.options import (
    Dtype,
    PlacementOptions,
)
from prefpad.errors import PrefPadError
from prefpad.notices import printable, say


@with_groups
def merge(
    adapter: Annotated[str, typer.Argument(metavar="ADAPTER", help="A run's folder, a checkpoint or a Hub name.")],
    output: Annotated[Path, typer.Option("--output", "-o", help="A new or empty folder.")],
    weights: Annotated[PlacementOptions, Flags(without=("dtype", "load_in_4bit"))],
    overwrite: Annotated[bool, typer.Option("--overwrite", help="Replace the model that is in that folder.")] = False,
    model: Annotated[
        str | None, typer.Option(help="The base model. By default, the one that the adapter names.")
    ] = None,
    dtype: Annotated[
        Dtype | None,
        typer.Option(help="Of the saved weights. By default the base's, or float32 if that would lose training."),
    ] = None,
    load_in_4bit: Annotated[
        bool | None,
        typer.Option(help="Merge into the quantized weights' values, as QLoRA saw them. By default, as the run did."),
    ] = None,
) -> None:
    """Write a full model with its tokenizer, and check that it scores as the adapter does."""
    from prefpad.guard import check_folder, only_writer

    output = output.expanduser()
    check_folder(output, models=[model])
    with only_writer(output):
        _check_output(output, overwrite)
        weights = replace(weights, dtype=dtype, load_in_4bit=load_in_4bit)
        _merge(expanduser(adapter), model and expanduser(model), output, weights)


def _merge(adapter: str, base: str | None, output: Path, weights: PlacementOptions) -> None:
    from prefpad.guard import check_folder
    from prefpad.models.merging import Merger

    merger = Merger(adapter, base, weights.placement())
    settings = merger.settings
    check_folder(output, models=[merger.base_name, merger.recorded_base])
    if settings.quantization is not None and not merger.placement.quantizes(settings):
        say("The adapter was trained on quantized weights. It is merged into, and compared on, the original ones.")
    found = merger.write(output)
    kind = "reward" if merger.reward else "language"
    print(printable(f"Wrote {output}: a {kind} model in {merger.dtype}, from {adapter} and {merger.base_name}."))
    scale = "Those rewards differ from their mean" if merger.reward else "Training changed them"
    print(
        f"On {found.count} {found.what}, it differs from the adapter by {found.mean:.2g} on average and "
        f"{found.largest:.2g} at most. {scale} by {found.effect:.2g} on average."
    )
    if settings.encoding and settings.encoding.system_prompt:
        say(f"It was trained with the system prompt {settings.encoding.system_prompt!r}, so give it that one.")


def _check_output(output: Path, overwrite: bool) -> None:
    from prefpad.guard import LOCK

    if (output / "adapter_config.json").exists():
        raise PrefPadError(f"{output} holds an adapter, which transformers would load instead. Choose another folder.")
    if not overwrite and any(path.name not in (".partial", LOCK) for path in output.glob("*")):
        raise PrefPadError(f"{output} is not empty. Choose another folder, or pass --overwrite to replace its model.")
