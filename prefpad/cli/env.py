"""`prefpad env`: print a device environment, run a command in it, or show the machine."""

import json
import os
import shlex
from typing import Annotated, Literal

import typer

from prefpad.errors import PrefPadError

# Options end at the command's first word, so the command's own are left to it.
ENV_CONTEXT = {"allow_interspersed_args": False}


def env(
    command: Annotated[
        list[str] | None, typer.Argument(metavar="COMMAND", help="A command to run in the environment.")
    ] = None,
    devices: Annotated[
        str | None, typer.Option(help='Positions among the visible GPUs, such as 0,2,1; or "cpu" to hide them all.')
    ] = None,
    p2p: Annotated[
        Literal["auto", "keep", "nvlink", "off"],
        typer.Option(help="Peer-to-peer traffic: limit it on evidence, leave it, keep it to NVLink, or disable it."),
    ] = "auto",
    as_json: Annotated[bool, typer.Option("--json", help="Print a JSON object instead of export lines.")] = False,
) -> None:
    """Choose GPUs among the visible ones: print the variables, or run a command with them.

    With no arguments, show the devices, their links, and hints for a hang.
    """
    from prefpad.devices import device_env
    from prefpad.devices.launch import run
    from prefpad.devices.overview import overview

    if devices is None:
        if command or as_json or p2p != "auto":
            raise PrefPadError("--json, --p2p and a command all need --devices, such as --devices 0,1.")
        print(overview(os.environ))
        return
    if command and as_json:
        raise PrefPadError("--json prints the variables, and a command runs with them. Give one or the other.")

    variables = device_env(devices, p2p=p2p)
    if command:
        run(command, variables)
    elif as_json:
        print(json.dumps(variables))
    else:
        print("\n".join(_export_line(name, value) for name, value in variables.items()))


def _export_line(name: str, value: str) -> str:
    # Quotes protect a shell but not a terminal, and escapes would change the value.
    if not value.isprintable():
        raise PrefPadError(f"{name} would be {value!r}, which holds unprintable characters. Mend the inherited list.")
    return f"export {name}={shlex.quote(value)}"
