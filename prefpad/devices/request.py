"""The ways to name logical devices, reduced to a list of indices."""

import operator
import re
from collections.abc import Iterable, Mapping, Set
from contextlib import suppress
from typing import Any

from prefpad.errors import PrefPadError

_CPU = -1
_FORMS = 'an index such as 0, "cuda:0", a torch.device, or "cpu"'


def parse_request(devices: object) -> list[int]:
    """The GPUs asked for, in order; none for the CPU.

    >>> parse_request("0, cuda:2,1"), parse_request([1, "cuda:0"]), parse_request("cpu")
    ([0, 2, 1], [1, 0], [])
    """
    indices = [_index(device) for device in _split(devices)]
    if not indices:
        raise PrefPadError('No device was asked for. Name at least one, or "cpu" to hide every GPU.')
    if set(indices) == {_CPU}:
        return []
    if _CPU in indices:
        raise PrefPadError(f'The devices {devices!r} mix the CPU with GPUs. Ask for GPUs only, or for "cpu" alone.')
    for position, index in enumerate(indices):
        if index in indices[:position]:
            raise PrefPadError(f"Device {index} is repeated in {devices!r}. Name each device once.")
    return indices


def _split(devices: Any) -> list[object]:
    if isinstance(devices, str):
        return list(devices.split(",")) if devices.strip() else []
    if isinstance(devices, Set | Mapping | bytes):
        raise PrefPadError(f"The devices {devices!r} are a {type(devices).__name__}; pass a list, as order matters.")
    if isinstance(devices, Iterable) and getattr(devices, "ndim", 1) != 0:
        return list(devices)
    return [devices]


def _index(device: Any) -> int:
    text = str(device).strip()  # A torch.device prints as "cuda:1" or "cpu".
    if not isinstance(device, bool):
        with suppress(TypeError):
            text = str(operator.index(device))
    if re.fullmatch("-1|cpu(:0)?", text):
        return _CPU
    if match := re.fullmatch("(?:cuda:)?([0-9]{1,9})", text):
        return int(match[1])
    raise PrefPadError(f"{device!r} does not name a device; expected {_FORMS}.")
