"""The options of the commands that load weights."""

from enum import StrEnum
from typing import Annotated

import typer

from prefpad.errors import PrefPadError

_PANEL = "Model"


class Dtype(StrEnum):
    FLOAT32 = "float32"
    BFLOAT16 = "bfloat16"
    FLOAT16 = "float16"


class Framing(StrEnum):
    TRL = "trl"
    BARE = "bare"
    SEGMENTS = "segments"


def only_one(flag: str, names: list[str] | None) -> str | None:
    """A model's option is a list only so that a second use of it is noticed."""
    if names and len(set(names)) > 1:
        raise PrefPadError(f"{flag} is given {len(names)} times, and takes one name. Run the command once for each.")
    return names[0] if names else None


ModelOption = Annotated[
    list[str], typer.Option("--model", help="A model or an adapter, by Hub name or path.", rich_help_panel=_PANEL)
]
AdapterOption = Annotated[
    list[str] | None, typer.Option("--adapter", help="A PEFT adapter to put on the model.", rich_help_panel=_PANEL)
]
MismatchOption = Annotated[
    bool,
    typer.Option("--allow-mismatch", help="Go on with a model that is not the trained one.", rich_help_panel=_PANEL),
]
DeviceOption = Annotated[
    str | None, typer.Option("--device", help="By default the GPU, if there is one.", rich_help_panel=_PANEL)
]
DtypeOption = Annotated[
    Dtype | None,
    typer.Option("--dtype", help="By default the checkpoint's on a GPU, and float32 on a CPU.", rich_help_panel=_PANEL),
]
FourBitOption = Annotated[
    bool | None,
    typer.Option(
        "--load-in-4bit/--no-load-in-4bit",
        help="Quantize the base model, as for QLoRA. By default, as its run did.",
        rich_help_panel=_PANEL,
    ),
]
FramingOption = Annotated[
    Framing | None,
    typer.Option(
        "--framing",
        help="The special tokens around a reward model's plain text. By default, those that it was trained with.",
        rich_help_panel=_PANEL,
    ),
]
