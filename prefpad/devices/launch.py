"""Run a command in a device environment, and notice when `accelerate launch` would undo it."""

import os
import signal
import sys
from collections.abc import Mapping
from pathlib import Path
from typing import NoReturn

from prefpad.devices.visible import CUDA, HIP
from prefpad.notices import printable, warn

_LAUNCHERS = ("accelerate", "accelerate.commands.accelerate_cli")
_DIRECT_LAUNCHERS = ("accelerate-launch", "accelerate.commands.launch")
_BEFORE_SCRIPT = ("-m", "--module", "--no_python")


def run(command: list[str], variables: Mapping[str, str]) -> NoReturn:
    """Become `command`. With no process in between, signals and the exit status need no passing on."""
    warn_of_gpu_ids(command, variables)
    # Python ignores these two, and an ignored signal stays ignored across exec.
    for number in (signal.SIGPIPE, signal.SIGXFSZ):
        signal.signal(number, signal.SIG_DFL)
    sys.stdout.flush()
    sys.stderr.flush()
    try:
        os.execvpe(command[0], command, {**os.environ, **variables})
    except (FileNotFoundError, ValueError):  # The latter is for an empty name.
        status, problem = 127, "no such command. Check its spelling and PATH"
    except OSError as error:
        status, problem = 126, f"{error.strerror}. Check that it is an executable file"
    print(printable(f"prefpad: error: Cannot run {command[0]!r}: {problem}."), file=sys.stderr)
    raise SystemExit(status)  # The statuses that shells use.


def warn_of_gpu_ids(command: list[str], variables: Mapping[str, str]) -> None:
    """Warn if `command` is an `accelerate launch` with `gpu_ids`, from its options or from its config."""
    options = _accelerate_options(command)
    if options is None:
        return
    gpu_ids, origin = options.get("--gpu_ids"), "--gpu_ids"
    if gpu_ids is None and (config := _config_file(options)):
        gpu_ids, origin = _configured_gpu_ids(config), f"gpu_ids in {config}"
    if gpu_ids in (None, "all", variables[CUDA]):
        return
    if HIP in variables:
        effect = f"will have no effect, as {HIP}={variables[HIP]!r} wins over it"
    else:
        effect = (
            f"will overwrite {CUDA}={variables[CUDA]!r} in accelerate's workers. Its numbers are physical GPUs, "
            "which may lie outside your allocation"
        )
    warn(f"{origin} is {gpu_ids!r} and {effect}. Pass `--gpu_ids all` to keep the chosen devices.")


def _accelerate_options(command: list[str]) -> dict[str, str] | None:
    """The launcher's own options, if the command runs `accelerate launch`.

    Its parser would import torch, so the script is found by its looks; the options after it are the script's.

    >>> _accelerate_options("uv run accelerate launch --multi_gpu --gpu-ids=0,1 train.py --lr 1".split())
    {'--multi_gpu': '', '--gpu_ids': '0,1'}
    """
    for position, word in enumerate(command):
        if Path(word).name in _DIRECT_LAUNCHERS or (
            word == "launch" and position and Path(command[position - 1]).name in _LAUNCHERS
        ):
            break
    else:
        return None
    options: dict[str, str] = {}
    awaiting = None
    for word in command[position + 1 :]:
        if word.startswith("-"):
            name, equals, value = word.partition("=")
            name = name[:2] + name[2:].replace("-", "_")
            options[name] = value
            awaiting = None if equals or name in _BEFORE_SCRIPT else name
        elif awaiting and not word.endswith(".py"):
            options[awaiting], awaiting = word, None
        else:
            break
    return options


def _config_file(options: Mapping[str, str]) -> str | None:
    if "--config_file" in options:
        return options["--config_file"]
    home = os.getenv("HF_HOME", os.path.join(os.getenv("XDG_CACHE_HOME", "~/.cache"), "huggingface"))
    default = os.path.expanduser(os.path.join(home, "accelerate", "default_config.yaml"))
    return default if os.path.isfile(default) and "--cpu" not in options else None


def _configured_gpu_ids(path: str) -> str | None:
    import yaml

    if not os.path.isfile(path):  # accelerate reports this itself.
        return None
    try:
        config = yaml.safe_load(Path(path).read_bytes())
    except (OSError, yaml.YAMLError):
        config = None
    if not isinstance(config, dict):
        warn(f"{path} could not be read as an accelerate config, so it is not checked for gpu_ids.")
        return None
    return None if config.get("gpu_ids") is None else str(config["gpu_ids"])
