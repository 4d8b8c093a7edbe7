import pytest
import torch


@pytest.fixture
def flash():
    if torch.cuda.get_device_capability() < (8, 0):
        pytest.skip("bf16 and variable-length attention need an Ampere GPU or a later one")
