import json
from pathlib import Path

import pytest
import typer
from typer.testing import CliRunner

from prefpad.cli.inspect import inspect


@pytest.fixture(autouse=True)
def own_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("COLUMNS", "120")


@pytest.fixture(scope="session")
def model(tmp_path_factory):
    """A tokenizer and a config, with no weights beside them."""
    from transformers import LlamaConfig

    from tests.tiny import tiny_tokenizer

    folder = tmp_path_factory.mktemp("model")
    tiny_tokenizer().save_pretrained(folder)
    LlamaConfig(max_position_embeddings=256).save_pretrained(folder)
    return str(folder)


@pytest.fixture
def run():
    """Call it with rows or a source, and options, for what the command prints."""

    def run(data, *options):
        if isinstance(data, list):
            Path("a.jsonl").write_text("".join(json.dumps(row) + "\n" for row in data))
            data = "a.jsonl"
        app = typer.Typer()
        app.command()(inspect)
        result = CliRunner().invoke(app, [str(word) for word in (data, *options)], catch_exceptions=False)
        assert result.exit_code == 0, result.stderr
        return result.stdout

    return run


@pytest.fixture
def report(run):
    return lambda data, *options: json.loads(run(data, "--json", *options))
