"""Turn logical devices into environment variables, and apply them while that still has an effect."""

import ctypes
import os
import sys
from collections.abc import Iterable, Mapping
from typing import TYPE_CHECKING, Literal, SupportsIndex

from prefpad.devices import nccl
from prefpad.devices.topology import Topology, read_topology
from prefpad.devices.visible import CUDA, HIP, find_visible, parse_request, select
from prefpad.errors import PrefPadError
from prefpad.notices import warn

if TYPE_CHECKING:
    import torch

    Device = SupportsIndex | str | torch.device

P2P = Literal["auto", "keep", "nvlink", "off"]


def device_env(
    devices: "Device | Iterable[Device]",
    *,
    env: Mapping[str, str] | None = None,
    p2p: P2P = "auto",
    topology: Topology | None = None,
) -> dict[str, str]:
    """The variables that make a process see exactly `devices`, in that order. Nothing is changed.

    >>> device_env([0, 2, 1], env={"CUDA_VISIBLE_DEVICES": "6,4,3"}, topology=Topology(8))
    {'CUDA_VISIBLE_DEVICES': '6,3,4'}

    Args:
        devices: Positions among the GPUs that are visible now: ints, `"cuda:1"`, `torch.device`s or `"0,2,1"`.
            `"cpu"` alone hides every GPU.
        env: The environment to start from; `os.environ` by default.
        p2p: `"auto"` sets NCCL variables only on evidence, and never over the user's own. `"nvlink"` limits
            peer-to-peer traffic to NVLink, `"off"` disables it, and `"keep"` sets no NCCL variable.
        topology: A made-up machine. With one, neither NVML nor this machine's `nccl.conf` files are read.

    Returns:
        Only the variables to add, as in `subprocess.run(command, env=os.environ | result)`.
    """
    request = parse_request(devices)
    if not isinstance(p2p, str) or p2p not in nccl.MODES:
        raise PrefPadError(f"p2p is {p2p!r}; expected one of {', '.join(map(repr, nccl.MODES))}.")
    if topology is not None and not isinstance(topology, Topology):
        raise PrefPadError(f"topology is {topology!r}; expected a Topology, such as Topology(8).")
    local = topology is None
    # A caller's own `env` may be meant for another machine, so this one's GPUs do not overrule its list.
    keep_absent = local and env is not None
    env = os.environ if env is None else _checked(env, "env")
    if local and request:
        topology = read_topology()

    visible = find_visible(env, topology, keep_absent=keep_absent)
    entries = select(request, visible)
    for note in visible.notes if request else []:
        warn(note)
    # On ROCm both variables get the list: HIP's wins, but launchers read CUDA's.
    result = dict.fromkeys([CUDA, HIP] if visible.rocm else [CUDA], ",".join(entries))
    settings = nccl.read_settings(env, local=local)
    return result | nccl.choose(p2p, entries, env, None if visible.rocm else topology, settings)


def apply_device_env(variables: Mapping[str, str]) -> None:
    """Put a result of `device_env` into `os.environ`. Refuses once CUDA is initialised, as it reads them only once."""
    _checked(variables, "variables")
    if _torch_started_cuda() or _driver_started():
        raise PrefPadError(
            "CUDA is already initialised in this process, so new device variables would have no effect. Call "
            "apply_device_env before anything uses CUDA (torch.cuda.is_available() counts), or start the program "
            "with `prefpad env --devices ... -- COMMAND`."
        )
    os.environ.update(variables)


def _checked(variables: Mapping[str, str], argument: str) -> Mapping[str, str]:
    if not isinstance(variables, Mapping):
        raise PrefPadError(f"{argument} is a {type(variables).__name__}; expected a dict of environment variables.")
    for name, value in variables.items():
        if not (isinstance(name, str) and isinstance(value, str) and name) or "=" in name or "\0" in name + value:
            raise PrefPadError(
                f"{argument}[{name!r}] cannot be an environment variable. The name and the value must be text "
                "without NUL, and the name must be neither empty nor hold '='."
            )
    return variables


def _torch_started_cuda() -> bool:
    cuda = sys.modules.get("torch.cuda")
    # In a child forked after initialisation, is_initialized() is False although CUDA cannot start afresh.
    return cuda is not None and bool(cuda.is_initialized() or getattr(cuda, "_is_in_bad_fork", bool)())


def _driver_started() -> bool:
    """Ask the driver too: `torch.cuda.is_available()` and other libraries start it without torch's record of it."""
    if sys.platform != "linux":
        return False
    try:
        driver = ctypes.CDLL("libcuda.so.1", mode=os.RTLD_NOLOAD)
    except OSError:  # Not loaded, so not started.
        return False
    return driver.cuDeviceGetCount(ctypes.byref(ctypes.c_int())) == 0  # It fails until cuInit has run.
