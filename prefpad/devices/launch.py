"""Run a command in a device environment, and keep `accelerate launch` from undoing it."""

import os
import signal
import sys
from collections.abc import Mapping
from pathlib import Path
from typing import NoReturn

from prefpad.devices.visible import CUDA
from prefpad.errors import PrefPadError
from prefpad.notices import printable

_LAUNCHERS = ("accelerate", "accelerate.commands.accelerate_cli")
_DIRECT_LAUNCHERS = ("accelerate-launch", "accelerate.commands.launch")
_BEFORE_SCRIPT = ("-m", "--module", "--no_python")


def run(command: list[str], variables: Mapping[str, str]) -> NoReturn:
    """Become `command`. With no process in between, signals and the exit status need no passing on."""
    command = keeping_devices(command, variables)
    # Python ignores these two, and an ignored signal stays ignored across exec.
    for number in (signal.SIGPIPE, signal.SIGXFSZ):
        signal.signal(number, signal.SIG_DFL)
    sys.stdout.flush()
    sys.stderr.flush()
    try:
        os.execvpe(command[0], command, {**os.environ, **variables})
    except (FileNotFoundError, ValueError):  # The latter is for an empty name.
        status = 127
        problem = "no such command. Check its spelling and PATH"
    except OSError as error:
        status = 126
        problem = f"{error.strerror}. Check that it is an executable file"
    print(printable(f"prefpad: error: Cannot run {command[0]!r}: {problem}."), file=sys.stderr)
    raise SystemExit(status)  # The statuses that shells use.


def keeping_devices(command: list[str], variables: Mapping[str, str]) -> list[str]:
    """accelerate overwrites the visible devices with `gpu_ids`. A config's is overruled, and an option is refused.

    >>> " ".join(keeping_devices("uv run accelerate launch train.py".split(), {CUDA: "6,4"}))
    'uv run accelerate launch --gpu_ids all train.py'
    """
    if (start := _after_launcher(command)) is None:
        return command
    gpu_ids = _launcher_options(command[start:]).get("--gpu_ids", "all")
    if gpu_ids not in ("all", variables[CUDA]):
        raise PrefPadError(
            f"--gpu_ids {gpu_ids} conflicts with --devices, which chose {CUDA}={variables[CUDA]!r}. Its numbers are "
            "physical GPUs, which may lie outside your allocation. Leave it out, and choose with --devices alone."
        )
    return [*command[:start], "--gpu_ids", "all", *command[start:]]


def _after_launcher(command: list[str]) -> int | None:
    """Where the arguments of `accelerate launch` begin, if the command runs that."""
    for position, word in enumerate(command):
        follows_accelerate = position and Path(command[position - 1]).name in _LAUNCHERS
        if Path(word).name in _DIRECT_LAUNCHERS or (word == "launch" and follows_accelerate):
            return position + 1
    return None


def _launcher_options(words: list[str]) -> dict[str, str]:
    """Its parser would import torch, so the script is found by its looks; the options after it are the script's.

    >>> _launcher_options("--multi_gpu --gpu-ids=0,1 train.py --lr 1".split())
    {'--multi_gpu': '', '--gpu_ids': '0,1'}
    """
    options: dict[str, str] = {}
    awaiting = None
    for word in words:
        if word.startswith("-"):
            name, equals, value = word.partition("=")
            name = name[:2] + name[2:].replace("-", "_")
            options[name] = value
            awaiting = None if equals or name in _BEFORE_SCRIPT else name
        elif awaiting and not word.endswith(".py"):
            options[awaiting] = word
            awaiting = None
        else:
            break
    return options
