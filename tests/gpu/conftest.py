import gc

import psutil
import pytest
import torch

from tests import simcuda


def pytest_runtest_setup(item):
    if item.get_closest_marker("real_gpu") and simcuda.is_installed():
        pytest.skip(f"only a real card has {item.get_closest_marker('real_gpu').args[0]}")


@pytest.fixture(autouse=True)
def one_gpu_for_each_process(mocker):
    """With several in sight, transformers would multiply the batch by their number."""
    mocker.patch("transformers.TrainingArguments.n_gpu", property(lambda args: int(not args.use_cpu)))


@pytest.fixture(autouse=True)
def cudnn_attention_is_on():
    """As in a new process. An earlier test's trainer has turned it off."""
    torch.backends.cuda.enable_cudnn_sdp(True)


@pytest.fixture
def simulated():
    """The simulated device's state, for a test of the device itself or of what it counts."""
    if not simcuda.is_installed():
        pytest.skip("needs the simulated device")
    from tests.simcuda.state import state

    return state


@pytest.fixture
def flash():
    if torch.cuda.get_device_capability() < (8, 0):
        pytest.skip("bf16 and variable-length attention need an Ampere GPU or a later one")


@pytest.fixture
def two_gpus(request, monkeypatch):
    if simcuda.is_installed():
        monkeypatch.setattr(request.getfixturevalue("simulated"), "devices", 2)
    if torch.cuda.device_count() < 2:
        pytest.skip("needs 2 GPUs")


@pytest.fixture
def old_card(request, monkeypatch):
    """A card with neither bf16 nor FlashAttention, such as a T4."""
    if simcuda.is_installed():
        monkeypatch.setattr(request.getfixturevalue("simulated"), "capability", (7, 5))
    if torch.cuda.get_device_capability() >= (8, 0):
        pytest.skip("needs a GPU from before Ampere")


@pytest.fixture
def shared_memory(simulated, mocker):
    """The card shares the host's memory. Call it with the bytes that are free, if the page cache counts as free."""
    host = psutil.virtual_memory()

    def share(spare):
        gc.collect()
        total = torch.cuda.memory_allocated() + spare
        simulated.share_host_memory(page_cache=torch.cuda.mem_get_info()[0] - spare // 100)
        mocker.patch("psutil.virtual_memory", lambda: host._replace(available=total - torch.cuda.memory_allocated()))

    yield share
    simulated.share_host_memory(None)


@pytest.fixture
def limit_memory():
    """Call it with the bytes that this process may still allocate, until the test ends."""

    def limit(spare):
        gc.collect()
        torch.cuda.empty_cache()
        allowed = torch.cuda.memory_reserved() + spare
        torch.cuda.set_per_process_memory_fraction(allowed / torch.cuda.mem_get_info()[1])

    yield limit
    torch.cuda.set_per_process_memory_fraction(1.0)
