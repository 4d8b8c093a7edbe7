"""What `prefpad env` shows with no arguments: devices, links, NCCL's settings, and hints for a hang. Plain text."""

import shutil
from collections.abc import Mapping

from prefpad.devices import nccl
from prefpad.devices.topology import Topology, gpu_names, link, read_topology
from prefpad.devices.visible import find_visible, locate
from prefpad.notices import printable, warn

SHARED_MEMORY = "/dev/shm"
_MIB = 1 << 20
_ENOUGH_SHARED_MEMORY = 1024 * _MIB


def overview(env: Mapping[str, str]) -> str:
    topology = read_topology()
    visible = find_visible(env, topology)
    for note in visible.notes:
        warn(note)
    entries = visible.entries or []
    gpus, unknown = locate(entries, env, topology) if topology else ([], "there is no topology to read")

    if entries:
        devices = _device_table(entries, gpus, topology)
    else:
        devices = ["No GPU is known." if visible.entries is None else "No GPU is visible."]
    sections = {f"Devices: {visible.source}": devices}
    if len(entries) > 1:
        sections["Links"] = _link_table(gpus, topology) if topology and gpus else [f"Not known: {unknown}."]
    settings = nccl.read_settings(env)
    sections["NCCL settings"] = [str(settings[name]) for name in sorted(settings)] or ["None."]
    sections["If a run hangs"] = _hints(topology)
    return printable("\n\n".join("\n  ".join([title, *lines]) for title, lines in sections.items()))


def _device_table(entries: list[str], gpus: list[int], topology: Topology | None) -> list[str]:
    rows = [["logical", "physical"], *([f"cuda:{index}", entry] for index, entry in enumerate(entries))]
    if topology and gpus:
        rows[0] += ["nvidia-smi", "model", "UUID"]
        for row, gpu in zip(rows[1:], gpus, strict=True):
            row += [str(gpu), gpu_names(topology)[gpu], topology.uuids[gpu]]
    return _columns(rows)


def _link_table(gpus: list[int], topology: Topology) -> list[str]:
    labels = [f"cuda:{index}" for index in range(len(gpus))]
    rows = [
        [label, *("-" if first == second else link(topology, first, second) for second in gpus)]
        for label, first in zip(labels, gpus, strict=True)
    ]
    return [*_columns([["", *labels], *rows]), "NVLink and PCIe are peer to peer; host is through host memory."]


def _hints(topology: Topology | None) -> list[str]:
    hints = [
        "- ACS or an IOMMU can hang peer-to-peer traffic over PCIe, even where NVML reports the link as fine.",
        "  Try --p2p nvlink, then --p2p off. `sudo lspci -vvv | grep ACSCtl` shows SrcValid+ where ACS is on.",
    ]
    if topology and topology.iommu:
        hints.append("- An IOMMU translates addresses for the GPUs here, so --p2p auto avoids PCIe peer to peer.")
    try:
        free = shutil.disk_usage(SHARED_MEMORY).free
    except OSError as error:
        hints.append(f"- {SHARED_MEMORY} cannot be read ({error.strerror}). NCCL and data loader workers need it.")
    else:
        hints.append(f"- {SHARED_MEMORY} has {free // _MIB} MiB free. NCCL and data loader workers need room there.")
        if free < _ENOUGH_SHARED_MEMORY:
            hints.append("  That is small. In Docker, raise it with --shm-size=1g or more.")
    return [*hints, "- NCCL_DEBUG=INFO logs the transport that each pair of GPUs uses."]


def _columns(rows: list[list[str]]) -> list[str]:
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return ["  ".join(map(str.ljust, row, widths)).rstrip() for row in rows]
