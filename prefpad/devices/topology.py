"""A machine's GPUs and their links, as NVML reported them or as a test made them up."""

import re
from collections.abc import Collection, Sequence
from dataclasses import KW_ONLY, dataclass
from itertools import combinations
from pathlib import Path
from typing import Any, Literal

import pynvml

from prefpad.errors import PrefPadError
from prefpad.notices import repeating, say, warn

PCI_DEVICES = Path("/sys/bus/pci/devices")
_P2P_READ = 0  # pynvml's own constant for this is the tuple (0,), which its C call rejects.

Groups = bool | Sequence[Collection[int]]
Link = Literal["NVLink", "PCIe", "host"]


@dataclass(frozen=True)
class Topology:
    """A machine for `device_env` to use in place of this one. GPUs are numbered from 0 in PCI bus order.

    >>> two_bridges = Topology(4, nvlink=[(0, 1), (2, 3)])
    >>> desktop = Topology(["GeForce RTX 4090"] * 2, driver="535.54.03")

    Args:
        gpus: How many GPUs of one model there are, or the model name of each.
        nvlink: Groups of GPUs that NVLink joins each to each; True for all, False for none.
        pcie_p2p: Groups that can talk peer to peer over PCIe, in the same form.
        iommu: Whether an IOMMU translates the GPUs' addresses.
        driver: The NVIDIA driver's version. Giving one marks the machine as NVIDIA's, so ROCm's variables are ignored.
        uuids: Each GPU's UUID, for an environment that names GPUs that way.
    """

    gpus: int | Sequence[str]
    _: KW_ONLY
    nvlink: Groups = False
    pcie_p2p: Groups = True
    iommu: bool = False
    driver: str | None = None
    uuids: Sequence[str] = ()

    def __post_init__(self) -> None:
        if not (_is_texts(self.gpus) or (type(self.gpus) is int and self.gpus >= 0)):
            raise _bad_field(self, "gpus", "a count, or a list of model names")
        count = len(gpu_names(self))
        for field in ("nvlink", "pcie_p2p"):
            if not _is_groups(getattr(self, field), count):
                raise _bad_field(self, field, f"True, False, or groups of indices below {count}, such as [(0, 1)]")
        if not isinstance(self.iommu, bool):
            raise _bad_field(self, "iommu", "True or False")
        if self.driver is not None and not (isinstance(self.driver, str) and re.match("[0-9]", self.driver)):
            raise _bad_field(self, "driver", 'a version such as "550.54.15"')
        if not _is_texts(self.uuids) or len(self.uuids) not in (0, count):
            raise _bad_field(self, "uuids", f'a list of {count} names such as "GPU-8932f937"')


def gpu_names(topology: Topology) -> list[str]:
    return ["GPU"] * topology.gpus if isinstance(topology.gpus, int) else list(topology.gpus)


def link(topology: Topology, first: int, second: int) -> Link:
    """The best way between two GPUs; "host" is through host memory, with no peer-to-peer access.

    >>> link(Topology(4, nvlink=[(0, 1), (2, 3)]), 1, 2)
    'PCIe'
    """

    def joined(groups: Groups) -> bool:
        return groups if isinstance(groups, bool) else any(first in group and second in group for group in groups)

    if joined(topology.nvlink):
        return "NVLink"
    return "PCIe" if joined(topology.pcie_p2p) else "host"


def _is_texts(value: object) -> bool:
    return isinstance(value, list | tuple) and all(isinstance(item, str) for item in value)


def _is_groups(value: object, count: int) -> bool:
    if not isinstance(value, list | tuple):
        return isinstance(value, bool)
    return all(isinstance(group, Collection) and all(gpu in range(count) for gpu in group) for group in value)


def _bad_field(topology: Topology, field: str, expected: str) -> PrefPadError:
    return PrefPadError(f"Topology: {field} is {getattr(topology, field)!r}; expected {expected}.")


def read_topology() -> Topology | None:
    """This machine's NVIDIA GPUs, or None, with a notice, where NVML cannot tell. It does not initialise CUDA."""
    unchecked = "so devices and links are not checked against the hardware"
    try:
        pynvml.nvmlInit()
    except pynvml.NVMLError as error:
        say(f"No working NVIDIA driver was found ({error}), {unchecked}.")
        return None
    try:
        gpus = _permitted_gpus()
        return Topology(
            [pynvml.nvmlDeviceGetName(gpu) for gpu in gpus],
            nvlink=_peers(gpus, pynvml.NVML_P2P_CAPS_INDEX_NVLINK, "NVLink"),
            pcie_p2p=_peers(gpus, _P2P_READ, "peer-to-peer"),
            iommu=any(_behind_iommu(gpu) for gpu in gpus),
            driver=pynvml.nvmlSystemGetDriverVersion(),
            uuids=[pynvml.nvmlDeviceGetUUID(gpu) for gpu in gpus],
        )
    except pynvml.NVMLError as error:
        warn(f"NVML could not describe the GPUs ({error}), {unchecked}. See what `nvidia-smi` shows.")
        return None
    finally:
        pynvml.nvmlShutdown()


def read_memory() -> list[int | None]:
    """The bytes of each GPU of `read_topology`. None for one that shares the host's memory."""
    pynvml.nvmlInit()
    sizes: list[int | None] = []
    with repeating():
        gpus = _permitted_gpus()
    for gpu in gpus:
        try:
            sizes.append(pynvml.nvmlDeviceGetMemoryInfo(gpu).total)
        except pynvml.NVMLError:
            sizes.append(None)
    pynvml.nvmlShutdown()
    return sizes


def _permitted_gpus() -> list[Any]:
    """NVML also counts the GPUs that this process may not open. CUDA does not, so they are left out."""
    gpus = []
    for index in range(pynvml.nvmlDeviceGetCount()):
        try:
            gpus.append(pynvml.nvmlDeviceGetHandleByIndex(index))
        except pynvml.NVMLError_NoPermission:
            say(f"NVML denies permission for its GPU {index}, so the others are numbered without it.")
    return gpus


def _peers(gpus: list[Any], capability: int, label: str) -> list[tuple[int, int]]:
    pairs = []
    failures = []
    for first, second in combinations(range(len(gpus)), 2):
        try:
            if pynvml.nvmlDeviceGetP2PStatus(gpus[first], gpus[second], capability) == pynvml.NVML_P2P_STATUS_OK:
                pairs.append((first, second))
        except pynvml.NVMLError as error:
            failures.append(error)
    if failures:
        say(f"NVML gave no {label} status for some GPUs ({failures[0]}); they count as having no such link.")
    return pairs


def _behind_iommu(gpu: Any) -> bool:
    """Whether Linux translates this GPU's DMA addresses. A pass-through IOMMU has the type "identity"."""
    try:
        # NVML writes the PCI domain with eight digits and in capitals; sysfs does neither.
        domain, rest = pynvml.nvmlDeviceGetPciInfo(gpu).busId.lower().split(":", 1)
        return (PCI_DEVICES / f"{int(domain, 16):04x}:{rest}/iommu_group/type").read_text().startswith("DMA")
    except (pynvml.NVMLError, OSError):
        return False
