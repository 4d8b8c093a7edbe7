"""Run on two ranks: merged steps beside stock TRL's on the same ranks. It writes what each run logged and did."""

import json
import os
import sys
from pathlib import Path

import torch
from datasets import Dataset
from torch.distributed.fsdp._fully_shard import _fsdp_param_group

from prefpad import PrefPadCollator
from prefpad.engine.memory.plan import Saving
from tests.tiny import text_pairs, tiny_tokenizer
from tests.trainers.test_subclasses import coupled_loss_of_its_own, edits_in_place, overriding
from tests.trainers.twins import build, lora, parts_of, passes_of

STEPS = {"per_device_train_batch_size": 2, "gradient_accumulation_steps": 3, "optim": "sgd", "learning_rate": 0.02}


def with_types(rows, collate=PrefPadCollator(tiny_tokenizer())):  # noqa: B008
    batch = collate(rows)
    return {**batch, "token_type_ids": batch["completion_mask"]}


def rebuilding(stock, self, model, inputs, *args):
    return stock(model, dict(inputs), *args)


def tiling_on_rank_0(trainer):
    """As when only that rank has a long pair."""

    class Tiling(trainer):
        def train(self):
            if hasattr(self, "_parts") and self.accelerator.is_main_process:
                parts_of(self).engines.policy.saving = lambda size: Saving(tiled=True)
            return super().train()

    return Tiling


def evaluated():
    return {"peft_config": lora(), "eval_dataset": Dataset.from_list(text_pairs(7, seed=1))}


# Each is run by both libraries. Of 20 pairs, the last step has two micro-batches and not three.
LIKE_TRL = {
    "merged": lambda: {
        "with_": evaluated(),
        "num_train_epochs": 2,
        "eval_strategy": "epoch",
        "per_device_eval_batch_size": 2,
    },
    "coupled": lambda: {"loss_type": ["aot", "sft"]},
    "reward": lambda: {"task": "reward"},
    "split": lambda: {"subclass": overriding(compute_loss=edits_in_place), "ours": {"max_batch_tokens": 60}},
    "tiled on one rank": lambda: {"with_": {"peft_config": lora()}, "subclass": tiling_on_rank_0},
    "own loss": lambda: {
        "subclass": overriding(compute_loss=coupled_loss_of_its_own),
        "ours": {"max_batch_tokens": 60},
    },
}
# With 13 or 15 pairs the ranks' last batches differ, and the oracle is one process.
LIKE_ONE_PROCESS = {
    "own inputs": lambda: {"rows": text_pairs(13), "family": "gpt2", "with_": {"data_collator": with_types}},
    "own inputs, no filler": lambda: {"rows": text_pairs(15), "family": "gpt2", "with_": {"data_collator": with_types}},
    "rebuilt": lambda: {"rows": text_pairs(13), "subclass": overriding(training_step=rebuilding)},
}


def run(folder, settings, stock=False):
    settings = {"rows": text_pairs(20), "num_train_epochs": 1, **STEPS, **settings}
    ours = settings.pop("ours", {})
    trainer = build(folder, stock=stock, **settings, **({} if stock else ours))
    passes, gathers, gather = passes_of(trainer), [], _fsdp_param_group.foreach_all_gather

    def counting(*args, **kwargs):
        gathers.append(trainer.state.global_step)
        return gather(*args, **kwargs)

    _fsdp_param_group.foreach_all_gather = counting
    trainer.train()
    _fsdp_param_group.foreach_all_gather = gather
    return trainer, {"history": trainer.state.log_history, "passes": list(passes), "gathers": gathers}


def main(folder):
    found = {}
    for name, settings in LIKE_TRL.items():
        found[name] = {"trl": run(folder, settings(), stock=True)[1], "ours": run(folder, settings())[1]}
    for name, settings in LIKE_ONE_PROCESS.items():
        trainer, found[name] = run(folder, settings())
    Path(folder, f"merged{os.environ['RANK']}.json").write_text(json.dumps(found))
    torch.distributed.barrier()
    trainer.end()


if __name__ == "__main__":
    main(sys.argv[1])
