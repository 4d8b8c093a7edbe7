"""NCCL's peer-to-peer variables: what is set already, and what to add.

NCCL skips unsupported links by itself, and a needless variable costs bandwidth. So "auto" acts on two findings only.
"""

import os
import re
from collections.abc import Mapping
from dataclasses import dataclass
from itertools import combinations
from pathlib import Path

from prefpad.devices.topology import Topology, gpu_names, link
from prefpad.devices.visible import locate
from prefpad.notices import say, warn

P2P_DISABLE = "NCCL_P2P_DISABLE"
P2P_LEVEL = "NCCL_P2P_LEVEL"
IB_DISABLE = "NCCL_IB_DISABLE"
MODES: dict[str, dict[str, str]] = {"auto": {}, "keep": {}, "nvlink": {P2P_LEVEL: "NVL"}, "off": {P2P_DISABLE: "1"}}

USER_CONF = "~/.nccl.conf"
SYSTEM_CONF = "/etc/nccl.conf"
_ENVIRONMENT = "the environment"
_RTX_40_DRIVER = "550.40.07"


@dataclass(frozen=True)
class Setting:
    name: str
    value: str
    origin: str

    def __str__(self) -> str:
        return f"{self.name}={self.value} from {self.origin}"


def read_settings(env: Mapping[str, str], *, local: bool = True) -> dict[str, Setting]:
    """The variables that NCCL would see. The first to set one wins: the environment, the user's file, the system's.

    Without `local`, this machine's own two files are left out.
    """
    settings = {name: Setting(name, value, _ENVIRONMENT) for name, value in env.items() if name.startswith("NCCL_")}
    named = env.get("NCCL_CONF_FILE")
    paths = [named or os.path.expanduser(USER_CONF), SYSTEM_CONF] if local else [named]
    for path in filter(None, paths):
        try:
            text = Path(path).read_text(errors="replace")
        except OSError as error:
            if path == named or not isinstance(error, FileNotFoundError):
                warn(f"The NCCL settings in {path} are ignored: {error.strerror}.")
            continue
        for name, value in re.findall(r"^(NCCL_\w+)=(.*)$", text, re.MULTILINE):
            settings.setdefault(name, Setting(name, value, path))
    return settings


def choose(
    p2p: str, entries: list[str], env: Mapping[str, str], topology: Topology | None, settings: Mapping[str, Setting]
) -> dict[str, str]:
    """The variables to add for the GPUs in `entries`. Each comes with a notice that gives its reason."""
    rtx_40 = _rtx_40_finding(topology) if topology and entries else None
    if p2p != "auto":
        added = _as_asked(p2p, settings)
    elif rtx_40:
        added = _on_evidence({P2P_DISABLE: "1", IB_DISABLE: "1"}, rtx_40, settings)
    elif topology and len(entries) > 1 and (iommu := _iommu_finding(entries, env, topology)):
        added = _on_evidence({P2P_LEVEL: "NVL"}, iommu, settings)
    else:
        added = {}
    if rtx_40 and (missing := [name for name in (P2P_DISABLE, IB_DISABLE) if name not in added and name not in env]):
        warn(
            f"accelerate needs {' and '.join(missing)} in the environment for an RTX 40 card on this driver: it "
            f"raises without, and `accelerate launch` sets 1 by itself. Driver {_RTX_40_DRIVER} ends the need."
        )
    return added


def _as_asked(p2p: str, settings: Mapping[str, Setting]) -> dict[str, str]:
    for name, value in MODES[p2p].items():
        old = settings.get(name)
        replaces = f" It replaces {old}." if old and old.value != value else ""
        say(f"{name}={value}, because p2p is {p2p!r}.{replaces}")
    if p2p == "nvlink" and P2P_DISABLE in settings and settings[P2P_DISABLE].value == "1":
        warn(f"{settings[P2P_DISABLE]} turns NVLink off too. Remove it for p2p 'nvlink' to take effect.")
    return dict(MODES[p2p])


def _on_evidence(wanted: dict[str, str], finding: str, settings: Mapping[str, Setting]) -> dict[str, str]:
    added = {}
    for name, value in wanted.items():
        own = settings.get(name)
        # Either peer-to-peer variable is the user's decision about both.
        rival = None if name == IB_DISABLE else settings.get(P2P_DISABLE) or settings.get(P2P_LEVEL)
        if own and own.value == value and own.origin == _ENVIRONMENT:
            continue
        # Repeating a file's value overrides nothing, and accelerate looks at the environment alone.
        if (kept := own or rival) and (kept.name, kept.value) != (name, value):
            warn(f"{kept} is kept, though {name}={value} is advised: {finding}.")
        else:
            say(f"{name}={value}, because {finding}.")
            added[name] = value
    return added


def _rtx_40_finding(topology: Topology) -> str | None:
    """accelerate's rule. It counts every GPU in the machine, visible or not, and matches on the name alone."""
    names = gpu_names(topology)
    card = next((name for name in names if "RTX 40" in name), None)
    if len(names) < 2 or not card or not topology.driver or _version(topology.driver) >= _version(_RTX_40_DRIVER):
        return None
    return (
        f"accelerate requires it with several GPUs, an RTX 40 card ({card}) "
        f"and a driver below {_RTX_40_DRIVER} ({topology.driver})"
    )


def _iommu_finding(entries: list[str], env: Mapping[str, str], topology: Topology) -> str | None:
    if not topology.iommu:
        return None
    gpus, unknown = locate(entries, env, topology)
    if unknown:
        say(f"Every link in the machine is checked, not only those of the chosen GPUs: {unknown}.")
        gpus = list(range(len(gpu_names(topology))))
    for first, second in combinations(gpus, 2):
        if link(topology, first, second) == "PCIe":
            return f"GPUs {first} and {second} are PCIe peers behind an IOMMU, where such traffic can hang"
    return None


def _version(text: str) -> list[int]:
    return [int(part) for part in re.findall("[0-9]+", text)]
