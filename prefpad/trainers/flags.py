"""A recipe's flags and YAML file, read ahead of the full parse. That needs TRL, and this needs no slow import."""

import argparse
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import yaml

from prefpad.errors import PrefPadError


def names_given(argv: Sequence[str], *names: str) -> dict[str, Any]:
    """The YAML file's settings, and what the flags give for the model, the data and `names`."""
    peek = argparse.ArgumentParser(add_help=False)
    for name in ("config", "model_name_or_path", "dataset_name", *names):
        peek.add_argument(*dict.fromkeys([f"--{name}", f"--{name.replace('_', '-')}"]), nargs="?", const="true")
    flags = {name: value for name, value in vars(peek.parse_known_args(argv)[0]).items() if value}
    return {**read_yaml(flags["config"]), **flags} if "config" in flags else flags


def read_yaml(path: str) -> dict[str, Any]:
    with refusing(), open(path, encoding="utf-8-sig") as file:
        stored = yaml.safe_load(file)
    return stored if isinstance(stored, dict) else {}


def is_on(value: object) -> bool:
    """As transformers reads a switch."""
    return str(value).lower() in ("true", "t", "yes", "y", "1")


@contextmanager
def refusing() -> Iterator[None]:
    try:
        yield
    except PrefPadError:
        raise
    except (OSError, ValueError, TypeError, yaml.YAMLError) as error:
        raise PrefPadError(f"The settings cannot be used: {str(error).rstrip('.')}. See --help.") from error
