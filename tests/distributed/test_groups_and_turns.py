"""Groups and SFT on two ranks, against one process at the same global batch."""

import json

import pytest

from tests.distributed.groups_and_turns import CASES, log_of, trainer_for
from tests.distributed.launch import finish, read_reports, start
from tests.distributed.runs import series
from tests.tiny import tiny_model, tiny_tokenizer

pytestmark = pytest.mark.slow


@pytest.mark.parametrize("config", ["fsdp_qlora", "ddp"])
@pytest.mark.extended
def test_two_ranks_equal_one_process(tmp_path, config):
    tiny_model(hidden_size=64, intermediate_size=128, head_dim=16).save_pretrained(tmp_path / "base")
    tiny_tokenizer().save_pretrained(tmp_path / "base")
    finish(start(config, ["tests/distributed/groups_and_turns.py", tmp_path], tmp_path / "reports"))
    for report in read_reports(tmp_path / "reports"):
        assert (report["fsdp"], report["packed"], report["quantized"]) == (config != "ddp", True, 14)
    expected = {name: log_of(trainer_for(name, tmp_path, 4)) for name in CASES}
    for rank in (0, 1):
        found = json.loads((tmp_path / f"logs{rank}.json").read_text())
        for name, alone in expected.items():
            accuracy = {"dpo": "rewards/accuracies", "reward": "accuracy", "sft": "mean_token_accuracy"}[CASES[name][0]]
            for key in ("loss", "grad_norm", "score", accuracy, f"eval_{accuracy}"):
                assert series(alone, key)
                assert series(found[name], key) == pytest.approx(series(alone, key), rel=5e-4, abs=1e-5), (name, key)
