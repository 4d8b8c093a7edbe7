"""Telling an option that the user typed from one that has its default."""

from collections.abc import Iterable

import typer

from prefpad.errors import PrefPadError


def given(context: typer.Context, names: Iterable[str]) -> list[str]:
    return [name for name in names if (origin := context.get_parameter_source(name)) and origin.name != "DEFAULT"]


def flag(name: str) -> str:
    return f"--{name.replace('text_encoding', 'encoding').replace('_', '-')}"


def refuse_given(context: typer.Context, names: Iterable[str], why: str) -> None:
    if typed := given(context, names):
        raise PrefPadError(f"{', '.join(map(flag, typed))} would change nothing {why}")
