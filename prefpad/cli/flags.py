"""How a command takes a group of options as one value, and tells an option that was typed from one that was not."""

import inspect
from collections.abc import Callable, Iterable
from dataclasses import is_dataclass
from functools import wraps
from typing import Annotated, Any, get_args, get_origin

import typer

from prefpad.errors import PrefPadError


class Flags:
    """Annotates a group of which a command takes only a part, or for which it has `defaults` of its own."""

    def __init__(self, *, only: tuple[str, ...] = (), without: tuple[str, ...] = (), **defaults: object) -> None:
        self.only = only
        self.without = without
        self.defaults = defaults

    def parameters(self, group: type) -> list[inspect.Parameter]:
        return [
            field.replace(default=self.defaults.get(name, field.default))
            for name, field in inspect.signature(group).parameters.items()
            if name not in self.without and (name in self.only or not self.only)
        ]


def with_groups(command: Callable[..., None]) -> Callable[..., None]:
    """Typer sees each field of a dataclass parameter as an option, and the command gets the dataclass.

    A field that two groups have is one option.
    """
    shown: dict[str, inspect.Parameter] = {}
    groups: dict[str, tuple[Any, list[str]]] = {}
    own = inspect.signature(command).parameters
    for name, parameter in own.items():
        hint = parameter.annotation
        kind, flags = get_args(hint) if get_origin(hint) is Annotated else (hint, Flags())
        if isinstance(kind, type) and is_dataclass(kind):
            fields = {field.name: field for field in flags.parameters(kind)}
            groups[name] = (kind, list(fields))
            shown |= fields
        else:
            shown[name] = parameter

    @wraps(command)
    def run(**values: Any) -> None:
        built = {name: kind(**{field: values[field] for field in fields}) for name, (kind, fields) in groups.items()}
        command(**{name: built[name] if name in built else values[name] for name in own})

    parameters = [parameter.replace(kind=inspect.Parameter.KEYWORD_ONLY) for parameter in shown.values()]
    vars(run)["__signature__"] = inspect.Signature(parameters)
    run.__annotations__ = {name: parameter.annotation for name, parameter in shown.items()}
    return run


def given(context: typer.Context, names: Iterable[str]) -> list[str]:
    return [name for name in names if (origin := context.get_parameter_source(name)) and origin.name != "DEFAULT"]


def flag(context: typer.Context, name: str) -> str:
    return next(max(option.opts, key=len) for option in context.command.params if option.name == name)


def refuse_given(context: typer.Context, names: Iterable[str], why: str) -> None:
    if typed := given(context, names):
        raise PrefPadError(f"{', '.join(flag(context, name) for name in typed)} would change nothing {why}")
