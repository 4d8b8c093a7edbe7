"""Kernel launches and host syncs in a training step, on the GPU path.

    python -m tests.simcuda python benchmarks/operations.py [--batch-size 2 --accumulation 8]

The simulated device does the counting. A tiny Llama with LoRA in bf16 takes two steps, and the second is counted from
its start to its end, before it is logged. That is done at two depths, and the difference is divided by the layers
added. The launches of a layer leave out the optimizer's update.
"""

import sys
import tempfile
from argparse import Namespace
from collections import Counter
from importlib import import_module
from typing import Any

import harness
import side
from transformers import TrainerCallback

TINY = {"hidden_size": 64, "intermediate_size": 128, "num_attention_heads": 4, "num_key_value_heads": 2, "head_dim": 16}
SIDES: dict[str, tuple[str, dict[str, Any]]] = {
    "TRL default": ("trl", {}),
    "prefpad, no spare memory": ("prefpad", {"use_spare_memory": False}),
    "prefpad": ("prefpad", {}),
}


class Count(TrainerCallback):
    """What the last step asked of the device."""

    def __init__(self) -> None:
        self.device = import_module("tests.simcuda.state").state
        self.launches = Counter[str]()
        self.syncs = Counter[str]()

    def on_step_begin(self, *args: Any, **kwargs: Any) -> None:
        self.launches = self.device.launches()
        self.syncs = self.device.syncs()

    def on_pre_optimizer_step(self, *args: Any, **kwargs: Any) -> None:
        self.launches = self.device.launches() - self.launches

    def on_step_end(self, *args: Any, **kwargs: Any) -> None:
        self.syncs = self.device.syncs() - self.syncs


def count(args: Namespace, library: str, layers: int, **settings: Any) -> Count:
    numbers = range(2 * args.batch_size * args.accumulation)
    rows = [{"prompt": f"What is {n} and {n}?", "chosen": f" It is {2 * n}.", "rejected": " Less."} for n in numbers]
    job = harness.job(args, library, rows, **settings)
    job |= {"dtype": "bfloat16", "random_weights": True, "config": {**TINY, "num_hidden_layers": layers}}
    with tempfile.TemporaryDirectory() as folder:
        trainer = side.build_trainer(job, folder, side.Clock())
        trainer.add_callback(counter := Count())
        trainer.train()
    return counter


def main() -> None:
    args = harness.parser(__doc__, repeats=False).parse_args()
    results = {}
    if "tests.simcuda.state" not in sys.modules:
        sys.exit("Only the simulated device counts launches: python -m tests.simcuda python benchmarks/operations.py")
    args.dtype = "bfloat16"
    for name, (library, settings) in SIDES.items():
        shallow, deep = (count(args, library, layers, **settings) for layers in (2, 4))
        added = deep.launches - shallow.launches
        launches = (deep.launches.total() - shallow.launches.total()) / 2
        syncs = deep.syncs.total()
        by_operator = {operator: number / 2 for operator, number in added.most_common()}
        results[name] = {"launches for each layer": launches, "host syncs": syncs, "by operator": by_operator}
    harness.save(args, "operations", {"sides": results})
    print(f"{'':26}{'launches for each layer':>24}{'host syncs':>12}")
    for name, found in results.items():
        print(f"{name:26}{found['launches for each layer']:24.0f}{found['host syncs']:12}")


if __name__ == "__main__":
    main()
