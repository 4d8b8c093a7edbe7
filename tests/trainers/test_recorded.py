"""Each method still logs the figures that were recorded for it."""

import json

import pytest

from tests.distributed.launch import finish, start
from tests.trainers.recorded import METHODS, log_of, recorded
from tests.trainers.twins import assert_same_log


def assert_as_recorded(log, method, ranks):
    expected = recorded(method, ranks)
    assert [entry.keys() for entry in log] == [entry.keys() for entry in expected]
    if (method, ranks) == ("reward", 2):  # on uneven ranks, those were means of the ranks' means, not of the pairs
        expected = [{key: entry[key] for key in entry.keys() - {"accuracy", "margin"}} for entry in expected]
    assert_same_log(log, expected)


@pytest.mark.parametrize("method", METHODS)
def test_one_rank(tmp_path, method):
    assert_as_recorded(log_of(method, tmp_path)[1], method, 1)


@pytest.mark.slow
def test_two_ranks(tmp_path):
    finish(start("ddp", ["tests/trainers/recorded.py", tmp_path], tmp_path / "reports"))
    logs = json.loads((tmp_path / "logs.json").read_text())
    assert logs["calls"] == [3, 3]
    for method in METHODS:
        assert_as_recorded(logs[method], method, 2)
