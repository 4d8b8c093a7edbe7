"""`prefpad prepare`: tokenize once, into a folder that the trainers and recipes take as their data."""

import glob
import os
from pathlib import Path
from typing import Annotated

import typer

from prefpad import notices
from prefpad.cli.encode_options import (
    AsChatOption,
    ChatTemplateOption,
    MaxLengthOption,
    MaxPromptLengthOption,
    Overlong,
    OverlongOption,
    ProcessorOption,
    PromptTruncation,
    PromptTruncationOption,
    SystemPromptOption,
    Task,
    TaskOption,
    TrustRemoteCodeOption,
    for_model,
)
from prefpad.cli.source_options import (
    ColumnsOption,
    ConfigOption,
    EncodingOption,
    SourceArgument,
    SplitOption,
    StrictOption,
    open_unprepared,
)
from prefpad.errors import PrefPadError


def prepare(
    source: SourceArgument,
    model: Annotated[str, typer.Option("--model", help="A Hub name or a folder. Its weights are not loaded.")],
    output: Annotated[Path, typer.Option("--output", "-o", help="A new or empty folder.")],
    overwrite: Annotated[bool, typer.Option("--overwrite", help="Replace what was prepared there before.")] = False,
    split: SplitOption = None,
    config: ConfigOption = None,
    columns: ColumnsOption = None,
    text_encoding: EncodingOption = None,
    strict: StrictOption = False,
    max_length: MaxLengthOption = 1024,
    max_prompt_length: MaxPromptLengthOption = None,
    prompt_truncation: PromptTruncationOption = PromptTruncation.START,
    overlong: OverlongOption = Overlong.TRUNCATE,
    chat_template: ChatTemplateOption = None,
    system_prompt: SystemPromptOption = None,
    as_chat: AsChatOption = None,
    processor_kwargs: ProcessorOption = None,
    task: TaskOption = Task.DPO,
    trust_remote_code: TrustRemoteCodeOption = False,
) -> None:
    """Tokenize preference data into a folder, with fingerprints of the tokenizer, the source and the settings."""
    from prefpad.encode.prepared import prepare_into
    from prefpad.guard import check_folder

    opened = open_unprepared(source, split, config, columns, text_encoding)
    check_folder(output.expanduser(), models=[model])
    path = os.path.expanduser(source)
    if os.path.isdir(path) and output.expanduser().resolve().is_relative_to(Path(path).resolve()):
        raise PrefPadError(f"{output} is inside {source}, and would be read as part of it. Choose a folder outside.")
    tokenizer, settings, images = for_model(
        model,
        task=task,
        max_length=max_length,
        max_prompt_length=max_prompt_length,
        prompt_truncation=prompt_truncation,
        overlong=overlong,
        chat_template=chat_template,
        system_prompt=system_prompt,
        as_chat=as_chat,
        processor_kwargs=processor_kwargs,
        trust_remote_code=trust_remote_code,
    )
    reopen = None
    if opened.files or os.path.isdir(path):  # a pipe cannot be read again
        here = os.getcwd() if os.path.exists(path) else glob.escape(os.getcwd())
        absolute = os.path.normpath(os.path.join(here, path))
        reopen = {"source": absolute, "split": split, "config": config, "columns": opened.columns}
        if text_encoding:
            reopen["encoding"] = text_encoding
    prepared = prepare_into(
        output, opened, tokenizer, settings, reopen=reopen, strict=strict, overwrite=overwrite, processor=images
    )
    notices.say(prepared.counts.describe(opened.name))
    notices.say(f"{output} is up to date." if prepared.reused else f"Wrote {output}.")
