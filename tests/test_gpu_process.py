"""What becomes of a GPU test where no device can be had."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

pytestmark = pytest.mark.slow

TEST = "tests/gpu/test_simulated_device.py::test_the_device_has_random_numbers_of_its_own"


@pytest.mark.parametrize(("flags", "status", "outcome"), [(["--gpu-required"], 1, "1 failed"), ([], 0, "1 skipped")])
@pytest.mark.sweep(2)
def test_without_a_card_or_a_compiler_it_skips_with_the_reason_unless_a_gpu_is_required(
    tmp_path, flags, status, outcome
):
    bare = {"CXX": "no-such-compiler", "XDG_CACHE_HOME": str(tmp_path), "CUDA_VISIBLE_DEVICES": ""}
    command = [sys.executable, "-m", "pytest", "-rs", "-p", "no:cacheprovider", TEST, *flags]
    done = subprocess.run(command, cwd=Path(__file__).parents[1], env=os.environ | bare, capture_output=True, text=True)
    assert done.returncode == status
    assert outcome in done.stdout and "There is no GPU. The simulated device needs a C" in done.stdout
