"""`prefpad prepare`: tokenize once, into a folder that the trainers and recipes take as their data."""

import glob
import os
from pathlib import Path
from typing import Annotated

import typer

from prefpad import notices
from prefpad.cli.flags import Flags, with_groups
from prefpad.cli.options import EncodeOptions, LossOptions, SourceArgument, SourceOptions
from prefpad.errors import PrefPadError


@with_groups
def prepare(
    source: SourceArgument,
    reading: SourceOptions,
    loss: LossOptions,
    encoding: Annotated[EncodeOptions, Flags(without=("framing",))],
    model: Annotated[str, typer.Option("--model", help="A Hub name or a folder. Its weights are not loaded.")],
    output: Annotated[Path, typer.Option("--output", "-o", help="A new or empty folder.")],
    overwrite: Annotated[bool, typer.Option("--overwrite", help="Replace what was prepared there before.")] = False,
) -> None:
    """Tokenize training data into a folder, with fingerprints of the tokenizer, the source and the settings."""
    from prefpad.encode.prepared import prepare_into
    from prefpad.guard import check_folder

    opened = reading.open_unprepared(source).read_as(loss.reading(encoding.task))
    check_folder(output.expanduser(), models=[model])
    path = os.path.expanduser(source)
    if os.path.isdir(path) and output.expanduser().resolve().is_relative_to(Path(path).resolve()):
        raise PrefPadError(f"{output} is inside {source}, and would be read as part of it. Choose a folder outside.")
    tokenizer, settings, images = encoding.for_model(model)
    reopen = None
    if opened.files or os.path.isdir(path):  # a pipe cannot be read again
        here = os.getcwd() if os.path.exists(path) else glob.escape(os.getcwd())
        absolute = os.path.normpath(os.path.join(here, path))
        reopen = {"source": absolute, "split": reading.split, "config": reading.config, "columns": opened.columns}
        if reading.encoding:
            reopen["encoding"] = reading.encoding
    prepared = prepare_into(
        output, opened, tokenizer, settings, reopen=reopen, strict=reading.strict, overwrite=overwrite, processor=images
    )
    notices.say(prepared.counts.describe(opened.name))
    notices.say(f"{output} is up to date." if prepared.reused else f"Wrote {output}.")
