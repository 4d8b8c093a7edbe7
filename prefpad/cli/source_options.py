"""The argument and options of every command that reads preference data."""

from typing import TYPE_CHECKING, Annotated

import typer

from prefpad.errors import PrefPadError

if TYPE_CHECKING:
    from prefpad.data import Source

_PANEL = "Reading"

SourceArgument = Annotated[
    str,
    typer.Argument(
        metavar="SOURCE",
        help="A file, folder, quoted glob or saved dataset; - for standard input; or a Hub dataset, as owner/name or "
        "hf://datasets/owner/name@revision/path.",
        show_default=False,
    ),
]
SplitOption = Annotated[
    str | None,
    typer.Option("--split", help="The split to read. By default, the training split.", rich_help_panel=_PANEL),
]
ConfigOption = Annotated[
    str | None,
    typer.Option("--config", help="A Hub dataset's config, or a folder's subfolder.", rich_help_panel=_PANEL),
]
ColumnsOption = Annotated[
    str | None,
    typer.Option(
        "--columns",
        metavar="ROLE=COLUMN,...",
        help="Roles for columns with unknown names, as in prompt=question,chosen=good,rejected=bad.",
        rich_help_panel=_PANEL,
    ),
]
EncodingOption = Annotated[
    str | None,
    typer.Option(
        "--encoding", help="The encoding of text files, such as cp1252. By default, UTF-8.", rich_help_panel=_PANEL
    ),
]
StrictOption = Annotated[
    bool,
    typer.Option("--strict", help="Stop at the first row that would be skipped.", rich_help_panel=_PANEL),
]


def open_data(
    source: str, split: str | None, config: str | None, columns: str | None, encoding: str | None = None
) -> "Source":
    """Open a command's data, with errors that name its flags."""
    from prefpad.data.source import called, open_source

    with called(split="--split", config="--config", columns="--columns", encoding="--encoding"):
        return open_source(source, split=split, config=config, columns=columns, encoding=encoding)


def open_unprepared(
    source: str, split: str | None, config: str | None, columns: str | None, encoding: str | None = None
) -> "Source":
    """Open the data of a command that encodes it by its own options."""
    from prefpad.encode.prepared import is_prepared

    if is_prepared(source):
        raise PrefPadError(f"{source} is prepared already, for training. Give the data that it was prepared from.")
    return open_data(source, split, config, columns, encoding)
