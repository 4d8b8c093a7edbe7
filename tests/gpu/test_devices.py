"""The device helper against a real driver."""

import subprocess
import sys

import pytest

from prefpad.devices.topology import read_topology

pytestmark = [pytest.mark.gpu, pytest.mark.real_gpu("NVIDIA's driver")]

SEEN = "import torch; print([str(torch.cuda.get_device_properties(i).uuid) for i in range(torch.cuda.device_count())])"


@pytest.mark.parametrize("devices", ["0", "cpu"])
def test_a_command_sees_the_card_that_nvml_names(monkeypatch, devices):
    topology = read_topology()
    if topology is None:
        pytest.skip("needs NVIDIA's driver")
    uuid = topology.uuids[-1]
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", uuid)
    command = [sys.executable, "-m", "prefpad", "env", "--devices", devices, "--", sys.executable, "-c", SEEN]
    seen = subprocess.run(command, capture_output=True, text=True, check=True).stdout
    assert seen.strip() == str([uuid.removeprefix("GPU-")] if devices == "0" else [])
