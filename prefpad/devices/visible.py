"""Which GPUs an environment leaves visible, and which of those a request names.

`CUDA_DEVICE_ORDER` is read but never set: setting it would change what the inherited indices mean.
"""

import operator
import re
from collections.abc import Iterable, Mapping, Set
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from prefpad.devices.topology import Topology, gpu_names
from prefpad.errors import PrefPadError

CUDA = "CUDA_VISIBLE_DEVICES"
HIP = "HIP_VISIBLE_DEVICES"
ROCR = "ROCR_VISIBLE_DEVICES"
_CPU = -1


@dataclass(frozen=True)
class Visible:
    entries: list[str] | None  # The name of each logical device; None if nothing restricts or counts them.
    source: str  # Where the list came from, as a clause for messages.
    rocm: bool
    notes: list[str]  # What was ignored on the way.


def parse_list(value: str, *, mixed: bool = False) -> tuple[list[str], str | None]:
    """The devices that a visibility variable names, and the fault that cut the list short, if any.

    CUDA's lists hold one kind of name. ROCR's is `mixed`: it may hold both indices and UUIDs.

    >>> parse_list(" 6, 4 ,3")
    (['6', '4', '3'], None)
    >>> parse_list("0,2,-1,1")
    (['0', '2'], "the invalid entry '-1' ends the list")
    """
    words = [word.strip() for word in value.split(",")]
    entries: list[str] = []
    for position, word in enumerate(words):
        first = word if mixed else words[0]
        entry = _parse_entry(word, first[:4] if first.startswith(("GPU-", "MIG-")) else None)
        if entry is None:
            return entries, f"the invalid entry {word!r} ends the list" if any(words[position:]) else None
        if entry in entries:
            return [], f"the repeated entry {word!r} voids the list"
        entries.append(entry)
    return entries, None


def _parse_entry(word: str, prefix: str | None) -> str | None:
    if prefix:
        return word if word.startswith(prefix) else None
    number = re.match("[+-]?[0-9]{1,99}", word)  # CUDA reads the leading number and drops the rest.
    return str(int(number[0])) if number and int(number[0]) >= 0 else None


def find_visible(env: Mapping[str, str], topology: Topology | None, *, keep_absent: bool = False) -> Visible:
    """What a process with this environment would see. `keep_absent` keeps entries that the topology lacks."""
    rocm_variables = [name for name in (HIP, ROCR) if name in env]
    # Schedulers export ROCm's variables on NVIDIA nodes too.
    rocm = bool(rocm_variables) and not (topology and topology.driver)
    notes = [f"{name} is ignored: this machine has an NVIDIA driver." for name in rocm_variables if not rocm]
    variable = HIP if rocm and HIP in env else CUDA
    if variable == HIP and env.get(CUDA, env[HIP]) != env[HIP]:
        notes.append(f"{CUDA}={env[CUDA]!r} is ignored: on ROCm, {HIP} wins.")

    pool = topology
    owner = "this machine"
    if rocm and ROCR in env:  # It applies first, and the other variables index what it leaves.
        entries, fault = parse_list(env[ROCR], mixed=True)
        pool = Topology(len(entries))
        owner = f"{ROCR}={env[ROCR]!r}"
        if fault:
            notes.append(f"In {owner}, {fault}.")
    if variable not in env:
        if pool is None:
            return Visible(None, f"{variable} is not set", rocm, notes)
        count = len(gpu_names(pool))
        source = f"{owner} has {count} GPU{'s' * (count != 1)}"
        return Visible([str(index) for index in range(count)], source, rocm, notes)

    source = f"{variable} is {env[variable]!r}"
    entries, fault = parse_list(env[variable])
    if pool is not None:
        present, absent = _cut_at_absent(entries, pool, owner)
        if absent and keep_absent and pool is topology:
            notes.append(f"{source}; on this machine, {absent}. The list is used as it was given.")
        elif absent:
            entries = present
            fault = absent
    if fault:
        source = f"{source}, where {fault}"
        if entries:
            notes.append(f"{source}.")
    return Visible(entries, source, rocm, notes)


def _cut_at_absent(entries: list[str], topology: Topology, owner: str) -> tuple[list[str], str | None]:
    seen: list[int] = []
    for position, entry in enumerate(entries):
        if entry.startswith("MIG-") or not (entry.isdigit() or topology.uuids):
            return entries, None  # The topology cannot judge names of this kind.
        gpu = _match(entry, topology)
        if gpu is None:
            return entries[:position], f"{entry!r} ends the list, as it matches no single GPU of {owner}"
        if gpu in seen:
            return [], f"{entry!r} voids the list, as it names a GPU twice"
        seen.append(gpu)
    return entries, None


def _match(entry: str, topology: Topology) -> int | None:
    if entry.isdigit():
        return int(entry) if int(entry) < len(gpu_names(topology)) else None
    matches = [gpu for gpu, uuid in enumerate(topology.uuids) if uuid.startswith(entry)]
    return matches[0] if len(matches) == 1 else None


def select(request: list[int], visible: Visible) -> list[str]:
    """The entries of the requested logical devices."""
    if visible.entries is None:
        return [str(index) for index in request]
    if request and not visible.entries:
        raise PrefPadError(f'No GPU is visible: {visible.source}. Run where a GPU is visible, or ask for "cpu".')
    for index in request:
        if index >= len(visible.entries):
            choices = ", ".join(map(str, range(len(visible.entries))))
            raise PrefPadError(
                f"Device {index} is out of range: {visible.source}. "
                f"Devices are positions among the visible GPUs; choose from {choices}."
            )
    chosen = [visible.entries[index] for index in request]
    if len(chosen) > 1 and chosen[0].startswith("MIG-"):
        raise PrefPadError(f"NCCL cannot span MIG devices, and {visible.source}. Ask for one, or use whole GPUs.")
    return chosen


def locate(entries: list[str], env: Mapping[str, str], topology: Topology) -> tuple[list[int], str | None]:
    """Each entry's index in the topology; or no indices, and why they are not known."""
    mixed = len(set(gpu_names(topology))) > 1
    if mixed and env.get("CUDA_DEVICE_ORDER") != "PCI_BUS_ID" and any(entry.isdigit() for entry in entries):
        return [], (
            "the GPUs are of several models, which CUDA numbers fastest first and NVML by PCI bus "
            f"(UUIDs in {CUDA} mean the same to both)"
        )
    gpus = []
    for entry in entries:
        if (gpu := _match(entry, topology)) is None:
            return [], f"{entry!r} is not one of the topology's whole GPUs"
        gpus.append(gpu)
    return gpus, None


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
    forms = 'an index such as 0, "cuda:0", a torch.device, or "cpu"'
    raise PrefPadError(f"{device!r} does not name a device; expected {forms}.")
