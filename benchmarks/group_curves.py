"""One epoch of a small reward model by pairs and by groups: held-out accuracy against minutes of training.

    python benchmarks/group_curves.py gsm8k-solutions.jsonl [--prompts 400] [--held-out 150] [--layers 8]

The model is the first layers of the named one, with a LoRA. Both sides train on all the pairs of the same prompts, with
about as many in a step, and are evaluated on all the pairs of other prompts. The clock stops during evaluations.
"""

import math
import tempfile
from pathlib import Path
from typing import Any

import harness
import numpy as np
import plots
import side
from curve import StepClock, curve_of
from datasets import Dataset
from peft import LoraConfig
from synthetic import Row
from transformers import AutoTokenizer

from prefpad import PrefPadRewardConfig, PrefPadRewardTrainer, load_pairs
from prefpad.errors import exit_on_error

_PROMPTS_IN_A_STEP = 4
_EVALUATIONS = 5


def train(job: harness.Job, rows: list[Row], held_out: list[Row], steps: int, **settings: Any) -> dict[str, Any]:
    """All held-out rows make one batch, so that each pair counts once in the accuracy."""
    clock = StepClock()
    with tempfile.TemporaryDirectory() as folder:
        settings |= {"num_train_epochs": 1, "eval_strategy": "steps", "eval_steps": math.ceil(steps / _EVALUATIONS)}
        settings |= {"save_strategy": "no", "report_to": [], "disable_tqdm": True, "warmup_steps": steps // 10}
        settings["bf16"] = job["dtype"] == "bfloat16"
        trainer = PrefPadRewardTrainer(
            side.build_model(job, reward=True),
            args=PrefPadRewardConfig(folder, per_device_eval_batch_size=len(held_out), **settings),
            train_dataset=Dataset.from_list(rows),
            eval_dataset=Dataset.from_list(held_out),
            processing_class=AutoTokenizer.from_pretrained(job["model"]),
            peft_config=LoraConfig(r=16, lora_alpha=32, target_modules="all-linear", task_type="SEQ_CLS"),
            callbacks=[clock],
        )
        trainer.train()
        return curve_of(trainer, clock, "eval_accuracy")


def main() -> None:
    parser = harness.parser(__doc__, repeats=False)
    parser.add_argument("data")
    parser.add_argument("--prompts", type=int, default=400)
    parser.add_argument("--held-out", type=int, default=150, help="Prompts to evaluate on.")
    parser.add_argument("--layers", type=int, default=8)
    parser.add_argument("--learning-rate", type=float, default=5e-4)
    args = parser.parse_args()
    by_prompt: dict[str, list[Row]] = {}
    for row in load_pairs(args.data).select_columns(["prompt", "chosen", "rejected"]):
        by_prompt.setdefault(str(row["prompt"]), []).append(row)
    groups = list(by_prompt.values())
    order = np.random.default_rng(0).permutation(len(groups))
    held_out = [row for index in order[: args.held_out] for row in groups[index]]
    trained = [groups[index] for index in order[args.held_out :][: args.prompts]]
    rows = [row for group in trained for row in group]
    steps = math.ceil(len(trained) / _PROMPTS_IN_A_STEP)
    job = harness.model_of(args) | {"config": {"num_hidden_layers": args.layers}}
    sides: dict[str, harness.Job] = {
        "pairs": {"per_device_train_batch_size": math.ceil(len(rows) / steps)},
        "groups": {"per_device_train_batch_size": _PROMPTS_IN_A_STEP, "group_loss": "pairs"},
    }
    curves = {
        name: train(job, rows, held_out, steps, learning_rate=args.learning_rate, **settings)
        for name, settings in sides.items()
    }
    sizes = {"data": Path(args.data).name, "prompts": len(trained), "pairs": len(rows), "held_out": len(held_out)}
    harness.save(args, "group-curves", {**sizes, "layers": args.layers, "sides": curves})
    plots.draw_all(args.output)
    for name, curve in curves.items():
        print(f"By {name}: {curve['accuracy'][-1]:.1%} after {curve['seconds'][-1]:.0f} s.")


if __name__ == "__main__":
    with exit_on_error():
        main()
