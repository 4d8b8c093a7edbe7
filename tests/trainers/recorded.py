"""What each method logs on one rank or on two. `recorded.json` holds that as commit b01d7e8 gave it.

Run this file to print it anew, alone or under `accelerate launch`, with a folder to work in.
"""

import json
import re
import sys
from pathlib import Path

import torch
from datasets import Dataset
from transformers import TrainerCallback

from tests.tiny import text_pairs
from tests.trainers.twins import build, lora

METHODS = {
    "dpo": ("dpo", {}),
    "kto": ("kto", {}),
    "reward": ("reward", {"center_rewards_coefficient": 0.1}),
    "simpo": ("dpo", {"loss_type": ["simpo"], "beta": 2.0}),
    "cpo": ("dpo", {"loss_type": ["cpo"]}),
    "orpo": ("dpo", {"loss_type": ["orpo"]}),
}
# An epoch's last step is short, and on two ranks uneven.
SETTINGS = {"per_device_train_batch_size": 2, "gradient_accumulation_steps": 2, "per_device_eval_batch_size": 2}
SETTINGS |= {"num_train_epochs": 2, "eval_strategy": "epoch", "optim": "sgd", "learning_rate": 0.02}


def log_of(method, folder):
    task, settings = METHODS[method]
    given = {"peft_config": lora("reward" if task == "reward" else "dpo")}
    given["eval_dataset"] = Dataset.from_list(text_pairs(4, seed=1))
    trainer = build(folder, task, rows=text_pairs(7 if task == "kto" else 11), with_=given, **SETTINGS, **settings)
    trainer.train()
    log = [
        {key: None if re.search("runtime|second|time$", key) else float(f"{value:.7g}") for key, value in entry.items()}
        for entry in trainer.state.log_history
    ]
    return trainer, log


def recorded(method, ranks):
    return json.loads(Path(__file__).with_suffix(".json").read_text())[f"{method} on {ranks}"]


def calls_for_metrics(folder):
    """For each step of four micro-batches, the collective calls from its last backward pass to its end."""
    counts = []

    class Count(TrainerCallback):
        def on_step_end(self, *args, **kwargs):
            counts.append(torch.distributed.group.WORLD._get_sequence_number_for_group() - self.before)

    def backward(loss):
        stock(loss)
        count.before = torch.distributed.group.WORLD._get_sequence_number_for_group()

    steps = {"per_device_train_batch_size": 1, "gradient_accumulation_steps": 4, "num_train_epochs": 1}
    trainer = build(folder, rows=text_pairs(16), with_={"callbacks": [count := Count()]}, **steps)
    stock, trainer.accelerator.backward = trainer.accelerator.backward, backward
    trainer.train()
    del trainer.accelerator.backward
    return counts


if __name__ == "__main__":
    logs = {"calls": calls_for_metrics(sys.argv[1])}
    for name in METHODS:
        last, logs[name] = log_of(name, sys.argv[1])
    if last.is_world_process_zero():
        Path(sys.argv[1], "logs.json").write_text(json.dumps(logs))
    last.accelerator.wait_for_everyone()
    last.end()
