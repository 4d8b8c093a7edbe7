"""On each rank: an unbroken run, and the same run resumed. Both go back to their best step at the end.

resuming.py FOLDER FAMILY:TUNING[:shards][:lost]...
"""

import gc
import os
import shutil
import sys
from pathlib import Path
from unittest.mock import patch

import pytest
import torch
import torch.distributed as dist
from datasets import Dataset

from prefpad import PrefPadError
from prefpad.models.weights import reshard, whole
from tests.distributed.scenarios import VARIANTS
from tests.tiny import text_pairs, tiny_tokenizer
from tests.trainers.test_resume import BEST, BEST_STEP, LAST_STEP, SAVING, STOP, Watch, assert_same
from tests.trainers.twins import build, lora


class WatchShards(Watch):
    def weights_of(self, model):
        reshard(model)
        return {name: whole(weight).clone() for name, weight in model.named_parameters()}


def run(base, output, tuning, checkpoint=None):
    """The weights after each step, and those at the end."""
    watch = WatchShards()
    given = {
        "model": str(base),
        "processing_class": tiny_tokenizer(),
        "peft_config": lora() if tuning == "lora" else None,
        "eval_dataset": Dataset.from_list(text_pairs(2)),
        "callbacks": [watch],
    }
    settings = SAVING | BEST | {"per_device_train_batch_size": 1, "self_check": False}
    trainer = build(output, rows=text_pairs(8), with_=given, max_steps=LAST_STEP, **settings)
    trainer.train(checkpoint)
    trainer.save_model()
    return watch.weights, watch.weights_of(trainer.model)


def check(base, output, tuning):
    unbroken, best = run(base, output, tuning)
    with pytest.raises(AssertionError, match="not close"):
        assert_same(unbroken[BEST_STEP], unbroken[LAST_STEP])
    assert_same(best, unbroken[BEST_STEP])
    if dist.get_rank() == 0:
        shutil.rmtree(output / f"checkpoint-{LAST_STEP}")
    dist.barrier()
    resumed, best = run(base, output, tuning, True)
    assert list(resumed) == [LAST_STEP]
    assert_same(resumed[LAST_STEP], unbroken[LAST_STEP])
    assert_same(best, unbroken[BEST_STEP])


def check_a_lost_weight(base, output, tuning):
    file = output / f"checkpoint-{STOP}" / "pytorch_model_fsdp.bin"
    if dist.get_rank() == 0:
        state = torch.load(file)
        del state[next(name for name in state if ".1." in name)]
        torch.save(state, file)
    dist.barrier()
    with pytest.raises(PrefPadError, match=r"checkpoint-3.*\.1\."):
        run(base, output, tuning, str(file.parent))


def main(folder, *cases):
    for case in cases:
        family, tuning, *variants = case.split(":")
        base = Path(folder, family)
        output = Path(folder, case.replace(":", "-"))
        with patch.dict(os.environ, VARIANTS["shards"] if "shards" in variants else {}):
            check(base, output, tuning)
            if "lost" in variants:
                check_a_lost_weight(base, output, tuning)
    gc.collect()
    dist.barrier()
    dist.destroy_process_group()


if __name__ == "__main__":
    main(*sys.argv[1:])
