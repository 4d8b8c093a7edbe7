"""The list parser, with torch's as its oracle."""

import os
from unittest import mock

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from prefpad.devices.visible import CUDA, parse_list

indices = st.builds(
    "{}{}{}".format,
    st.sampled_from(["", "", "", " ", "+", "-", "0"]),
    st.integers(0, 12),
    st.sampled_from(["", "", "", " ", "gpu", ".5", " 1"]),
)
uuids = st.builds("{}-{}".format, st.sampled_from(["GPU", "GPU", "GPU", "MIG"]), st.text("ab1", max_size=2))
junk = st.sampled_from(["", " ", "NoDevFiles", "all", "gpu-a", "x1"])
lists = st.one_of(st.lists(entry, max_size=6) for entry in (indices, uuids, indices | uuids | junk)).map(",".join)


def torch_list(value):
    with mock.patch.dict(os.environ, {CUDA: value}):
        return [str(entry) for entry in torch.cuda._parse_visible_devices()]


@settings(derandomize=True, database=None, deadline=None, max_examples=300)
@given(lists)
def test_generated_lists_parse_as_in_torch(value):
    assert parse_list(value)[0] == torch_list(value)


@pytest.mark.parametrize(
    ("value", "ours", "theirs"),
    [
        pytest.param("GPU-a, GPU-b", ["GPU-a", "GPU-b"], ["GPU-a"], id="spaces around a UUID are dropped"),
        pytest.param(" MIG-a", ["MIG-a"], [], id="spaces before the first UUID too"),
        pytest.param("0,\u0661", ["0"], ["0", "1"], id="only ASCII digits count"),
    ],
)
def test_the_deliberate_differences_from_torch(value, ours, theirs):
    assert (parse_list(value)[0], torch_list(value)) == (ours, theirs)


def test_a_bare_sign_ends_the_list_where_torch_raises():
    assert parse_list("0,+,1")[0] == ["0"]
    with pytest.raises(ValueError, match="invalid literal"):
        torch_list("0,+,1")
