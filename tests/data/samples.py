"""Short spellings of the rows and messages that the tests of reading share."""

import json
from pathlib import Path

import typer
from typer.testing import CliRunner

from prefpad.cli.convert import convert
from prefpad.data import examples_from_rows, open_source
from prefpad.data.counts import RowCounts
from prefpad.data.records import DataKind, Origin, Reading, Row

INPUTS = Path(__file__).with_name("inputs")  # model-written
ROW = {"prompt": "The sky is", "chosen": " blue.", "rejected": " green."}


def system(content):
    return {"role": "system", "content": content}


def user(content):
    return {"role": "user", "content": content}


def assistant(content):
    return {"role": "assistant", "content": content}


CHAT = {"prompt": [user("Q")], "chosen": [assistant("good")], "rejected": [assistant("bad")]}


def write(name, content):
    """Write bytes, text, or rows as JSON Lines."""
    if isinstance(content, list):
        content = "".join(json.dumps(row) + "\n" for row in content)
    path = Path(name)
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(content.encode() if isinstance(content, str) else content)
    return name


def draw(name, colour="red", size=(6, 4), **options):
    from PIL import Image

    Path(name).parent.mkdir(parents=True, exist_ok=True)
    Image.new("RGB", size, colour).save(name, **options)
    return name


def texts(pairs):
    return [{"prompt": pair.prompt, "chosen": pair.replies[0], "rejected": pair.replies[1]} for pair in pairs]


def read(source, **options):
    return texts(open_source(source, **options).pairs_only().examples(RowCounts()))


def run(*arguments):
    """What `prefpad convert` prints."""
    app = typer.Typer()
    app.command()(convert)
    return CliRunner().invoke(app, list(map(str, arguments)), catch_exceptions=False).stdout


def converted(*arguments):
    return [json.loads(line) for line in run(*arguments).splitlines()]


def understand(*rows, columns=None):
    """The pairs and the counts of rows that stand on lines 1, 2, ... of `f`."""
    counts = RowCounts()
    numbered = (Row(values, Origin("f", line)) for line, values in enumerate(rows, 1))
    return list(examples_from_rows(numbered, counts, columns=columns, reading=Reading(DataKind.PAIRS))), counts


def examples(source, kind, *, columns=None, strict=False, **settings):
    """The examples and the counts of a source, or of rows that are written to `a.jsonl`."""
    opened = open_source(write("a.jsonl", source) if isinstance(source, list) else source, columns=columns)
    counts = RowCounts(strict=strict)
    return list(opened.read_as(Reading(kind, **settings)).examples(counts)), counts
