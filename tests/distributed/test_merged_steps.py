"""Merged accumulation on two ranks, under DDP and FSDP2."""

import json

import pytest

from tests.distributed import merged_steps
from tests.distributed.launch import finish, start
from tests.distributed.runs import series
from tests.trainers.twins import assert_same_log

pytestmark = pytest.mark.slow
# Balancing changes which pairs share a micro-batch. These figures are taken over its padding, tokens or extremes.
BY_MICRO_BATCH = {"total_flos", "entropy", "logits/chosen", "logits/rejected", "mean_token_accuracy"}
BY_MICRO_BATCH |= {"min_reward", "max_reward"}


@pytest.mark.parametrize("config", ["fsdp", "ddp"])
@pytest.mark.sweep(2)
def test_two_ranks_log_what_trl_or_one_process_does(tmp_path, config):
    finish(start(config, ["tests/distributed/merged_steps.py", tmp_path], tmp_path / "reports"))
    alone = {
        name: merged_steps.run(tmp_path, {**settings(), "per_device_train_batch_size": 4}, stock=True)[1]["history"]
        for name, settings in merged_steps.LIKE_ONE_PROCESS.items()
    }
    for rank in (0, 1):
        found = json.loads((tmp_path / f"merged{rank}.json").read_text())
        for name in merged_steps.LIKE_TRL:
            ours, theirs = (found[name][side]["history"] for side in ("ours", "trl"))
            if name in ("merged", "reward", "tiled on one rank"):
                theirs = [{key: entry[key] for key in entry.keys() - BY_MICRO_BATCH} for entry in theirs]
            assert_same_log(ours, theirs)
        for name, history in alone.items():
            for key in ("loss", "grad_norm", "rewards/margins"):
                assert series(found[name]["history"], key) == pytest.approx(series(history, key), rel=2e-4), name
        ours, theirs = found["merged"]["ours"], found["merged"]["trl"]
        # The second epoch deals other pairs to this rank, and still runs no reference.
        assert [trains for *_, trains in ours["passes"]][-9:] == [False, True] * 2 + [False] * 2 + [True, True, False]
        if config == "fsdp":  # in the last step, of two micro-batches
            assert 0 < 2.5 * ours["gathers"].count(3) <= theirs["gathers"].count(3)
