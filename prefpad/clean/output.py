"""Records as JSON Lines or Parquet. A file appears whole or not at all, and memory holds one batch."""

import gzip
import sys
from collections.abc import Iterable, Iterator
from itertools import chain
from pathlib import Path

from prefpad.data.storage import Record, Selection, spooled, to_json, write_arrow
from prefpad.errors import PrefPadError
from prefpad.guard import new_file


def check_format(output: Path) -> None:
    name = output.name.lower()
    if not name.removesuffix(".gz").endswith((".jsonl", ".ndjson", ".json")) and not name.endswith(".parquet"):
        raise PrefPadError(
            f"The output is JSON Lines or Parquet, which {output} does not suggest. End it in .jsonl, .jsonl.gz or "
            ".parquet."
        )


def image_folder(output: Path | None) -> Path | None:
    """What images' paths are relative to. `datasets` would look for a Parquet file's in the working folder."""
    return output.absolute().parent if output and output.suffix.lower() != ".parquet" else None


def write(records: Iterable[Record], output: Path | None, select: Selection | None = None) -> None:
    """To standard output, or in the format that the file's name gives. With `select`, only the selected records."""
    if output is None:
        _print(_lines(records, select))
        return
    with new_file(output) as temporary, temporary.open("wb") as file:
        if output.suffix.lower() == ".parquet":
            write_arrow(records, file, parquet=True, select=select)
        elif output.suffix.lower() == ".gz":
            with gzip.GzipFile("", "wb", 6, file, mtime=0) as packed:
                packed.writelines(_lines(records, select))
        else:
            file.writelines(_lines(records, select))


def _lines(records: Iterable[Record], select: Selection | None) -> Iterator[bytes]:
    if select is None:
        yield from map(json_line, records)
    else:
        with spooled(map(json_line, records)) as lines:
            yield from chain.from_iterable(lines.batches(select))


def json_line(record: Record) -> bytes:
    return to_json(record).encode() + b"\n"


def _print(lines: Iterable[bytes]) -> None:
    try:
        sys.stdout.buffer.writelines(lines)
        sys.stdout.buffer.flush()
    except BrokenPipeError:
        raise  # as after `| head`; typer ends quietly
    except OSError as error:
        raise PrefPadError(f"Cannot write to standard output: {error.strerror}. Free some space.") from error
