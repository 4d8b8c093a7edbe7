"""KTO on two ranks, in one launch."""

import json

import pytest

from tests.distributed.kto_ranks import quantized
from tests.distributed.launch import finish, read_reports, start
from tests.distributed.runs import series
from tests.tiny import tiny_model, tiny_tokenizer

pytestmark = pytest.mark.slow

KEYS = ("loss", "grad_norm", "kl", "entropy", "rewards/chosen", "rewards/rejected", "logps/chosen")


def assert_same(history, expected):
    for key in KEYS:
        assert series(history, key) == pytest.approx(series(expected, key), rel=2e-4, abs=2e-5), key


def test_ddp_equals_trl_and_fsdp_qlora_equals_one_process_also_when_resumed(tmp_path):
    tiny_model(hidden_size=64, intermediate_size=128, head_dim=16).save_pretrained(tmp_path / "base")
    tiny_tokenizer().save_pretrained(tmp_path / "base")
    finish(start("fsdp_qlora", ["tests/distributed/kto_ranks.py", tmp_path], tmp_path / "reports", promote=False))
    histories = json.loads((tmp_path / "histories.json").read_text())
    for ours, stock in (("live", "stock"), ("precomputed", "stock"), ("apo", "stock apo")):
        assert_same(histories[ours], histories[stock])
    assert max(series(histories["stock"], "kl")) > 0.1

    for report in read_reports(tmp_path / "reports"):
        assert (report["fsdp"], report["packed"], report["quantized"]) == (True, True, 14)
        assert report["held"] == pytest.approx(0.5, abs=0.02)
    alone = quantized(tmp_path, per_device_train_batch_size=4)
    alone.train_dataset = quantized(tmp_path).train_dataset  # with the KL replies that batches of 2 give
    alone.train()
    assert max(series(alone.state.log_history, "kl")[1::2]) > 0.1
    assert_same(histories["sharded"], alone.state.log_history)
    assert_same(histories["resumed"], alone.state.log_history)
