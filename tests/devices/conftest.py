"""Cut the tests off from this machine's GPUs, variables and `nccl.conf` files."""

import ctypes
import os
import sys
from functools import partial

import pynvml
import pytest

from prefpad.devices import nccl, topology

NO_DRIVER = pynvml.NVMLError_LibraryNotFound()

# The same isolation for a child process, followed by the real entry point.
_CHILD = """
import pynvml
from prefpad.devices import nccl
def absent():
    raise pynvml.NVMLError_LibraryNotFound()
pynvml.nvmlInit = absent
nccl.USER_CONF = nccl.SYSTEM_CONF = "/dev/null"
from prefpad.cli import main
main()
"""
PREFPAD_ENV = [sys.executable, "-c", _CHILD, "env"]


@pytest.fixture(autouse=True)
def bare_machine(mocker, monkeypatch, tmp_path):
    kept = {name: os.environ[name] for name in ("PATH", "PYTHONPATH", "LD_LIBRARY_PATH") if name in os.environ}
    mocker.patch.dict(os.environ, kept | {"HOME": str(tmp_path)}, clear=True)
    mocker.patch.object(pynvml, "nvmlInit", side_effect=NO_DRIVER)
    monkeypatch.setattr(nccl, "SYSTEM_CONF", str(tmp_path / "system.conf"))
    monkeypatch.setattr(topology, "PCI_DEVICES", tmp_path / "pci")


@pytest.fixture
def install_gpus(mocker):
    """Make NVML answer as a driver would. A GPU's handle is its index."""

    def install(names, *, nvlink=(), p2p=True, driver="580.65.06", iommu=None):
        def status(first, second, capability):
            if ctypes.c_uint(capability).value == pynvml.NVML_P2P_CAPS_INDEX_NVLINK:  # A tuple fails, as in C.
                works = (first, second) in nvlink
            else:
                works = p2p
            return pynvml.NVML_P2P_STATUS_OK if works else pynvml.NVML_P2P_STATUS_NOT_SUPPORTED

        patch = partial(mocker.patch.object, pynvml)
        patch("nvmlInit")
        patch("nvmlShutdown")
        patch("nvmlSystemGetDriverVersion", return_value=driver)
        patch("nvmlDeviceGetCount", return_value=len(names))
        patch("nvmlDeviceGetHandleByIndex", side_effect=int)
        patch("nvmlDeviceGetName", side_effect=names.__getitem__)
        patch("nvmlDeviceGetUUID", side_effect=lambda gpu: f"GPU-{gpu}f00d")
        patch("nvmlDeviceGetP2PStatus", side_effect=status)
        patch("nvmlDeviceGetPciInfo", side_effect=lambda gpu: pynvml.nvmlPciInfo_t(busId=f"00000000:A{gpu}:00.0"))
        for gpu in range(len(names) if iommu else 0):
            group = topology.PCI_DEVICES / f"0000:a{gpu}:00.0" / "iommu_group"
            group.mkdir(parents=True)
            (group / "type").write_text(f"{iommu}\n")

    return install
