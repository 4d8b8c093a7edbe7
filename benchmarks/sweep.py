"""Four LoRA runs over beta and the learning rate: `prefpad train --sweep` against the same four in stock TRL.

    python benchmarks/sweep.py DATA [--pairs 32 --held-out 8] [--layers 4]

DATA is a file or a Hub name. Each side is timed as a whole command, with empty caches: imports, loading, tokenizing,
one epoch, an evaluation and saving. TRL's four share one process, as prefpad's do, and have its default settings.
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
import time
from itertools import product
from pathlib import Path

import harness
from transformers import AutoTokenizer

from prefpad.errors import PrefPadError, exit_on_error

GRID = {"beta": ["0.1", "0.3"], "learning_rate": ["2e-5", "1e-4"]}

# What a user of TRL would write. It is given each run's flags, and leaves its held-out loss in the run's folder.
STOCK = """
import json, sys
from datasets import Dataset
from transformers import set_seed
from trl import DPOConfig, DPOTrainer, ModelConfig, TrlParser, get_peft_config

print("imported", flush=True)
for flags in json.loads(sys.argv[1]):
    args, model = TrlParser((DPOConfig, ModelConfig)).parse_args_and_config(flags)
    args.model_init_kwargs = {"dtype": model.dtype}
    data = {f"{role}_dataset": Dataset.from_json(f"{role}.jsonl") for role in ("train", "eval")}
    set_seed(args.seed)
    trainer = DPOTrainer(model.model_name_or_path, args=args, peft_config=get_peft_config(model), **data)
    trainer.train()
    trainer.save_model()
    trainer.save_metrics("eval", trainer.evaluate())
"""


def timed(command: list[str], folder: Path) -> dict[str, float]:
    """Each side prints its first line once it has imported its libraries."""
    caches = {name: str(folder / "cache") for name in ("PREFPAD_CACHE", "HF_DATASETS_CACHE")}
    variables = {**harness.MALLOC, **os.environ, **caches}
    start = time.perf_counter()
    with (
        (folder / "errors").open("w") as errors,
        subprocess.Popen(command, cwd=folder, env=variables, stdout=subprocess.PIPE, stderr=errors) as side,
    ):
        moments = [time.perf_counter() for _ in side.stdout or ()]
    end = time.perf_counter()
    if side.returncode:
        raise PrefPadError(f"A side ended with status {side.returncode}:\n{(folder / 'errors').read_text()[-3000:]}")
    return {"whole": end - start, "after imports": end - moments[0]}


def common_flags(args: argparse.Namespace, folder: Path) -> list[str]:
    """It also writes the data, and any model with random weights."""
    for role, count in (("train", args.pairs), ("eval", args.held_out)):
        rows = harness.sample(args.data, args.model, count, args.batch_size).shuffled
        texts = ({name: row[name] for name in ("prompt", "chosen", "rejected")} for row in rows)
        (folder / f"{role}.jsonl").write_text("".join(f"{json.dumps(row)}\n" for row in texts))
    model = str(Path(args.model).resolve()) if Path(args.model).exists() else args.model
    if args.random_weights or args.layers:
        from side import build_model

        job = harness.model_of(args)
        job["config"] = job["config"] | ({"num_hidden_layers": args.layers} if args.layers else {})
        build_model(job, reward=False).save_pretrained(model := str(folder / "model"))
        AutoTokenizer.from_pretrained(args.model).save_pretrained(model)
    settings = {
        "model_name_or_path": model,
        "dtype": args.dtype,
        "bf16": args.dtype == "bfloat16",
        "use_peft": True,
        "lora_target_modules": "all-linear",
        "lora_dropout": 0,
        "num_train_epochs": 1,
        "per_device_train_batch_size": args.batch_size,
        "per_device_eval_batch_size": args.batch_size,
        "gradient_accumulation_steps": args.accumulation,
        "save_strategy": "no",
    }
    return [f"--{name}={value}" for name, value in settings.items()]


def main() -> None:
    parser = harness.parser(__doc__, repeats=False)
    parser.add_argument("data")
    parser.add_argument("--pairs", type=int, default=32)
    parser.add_argument("--held-out", type=int, default=8)
    parser.add_argument("--layers", type=int, help="Keep this many of the model's layers.")
    args = parser.parse_args()
    points = [[f"{key}={value}" for key, value in zip(GRID, point, strict=True)] for point in product(*GRID.values())]
    with tempfile.TemporaryDirectory() as temporary:
        folder = Path(temporary)
        flags = common_flags(args, folder)
        sweeps = [f"--sweep={key}={','.join(values)}" for key, values in GRID.items()]
        data = ["--dataset_name=train.jsonl", "--eval_dataset_name=eval.jsonl", "--as_chat=false", "--output_dir=ours"]
        seconds = {"prefpad": timed([sys.executable, "-m", "prefpad", "train", *flags, *data, *sweeps], folder)}
        runs = [[*flags, *(f"--{pair}" for pair in point), f"--output_dir=trl/{','.join(point)}"] for point in points]
        seconds["TRL"] = timed([sys.executable, "-c", STOCK, json.dumps(runs)], folder)
        losses = {}
        for name in map(",".join, points):
            files = {"TRL": f"trl/{name}/eval_results.json", "prefpad": f"ours/{name}/metrics.jsonl"}
            texts = {side: (folder / file).read_text() for side, file in files.items()}
            texts["prefpad"] = texts["prefpad"].splitlines()[-1]
            losses[name] = {side: json.loads(text)["eval_loss"] for side, text in texts.items()}
    sizes = {"data": Path(args.data).name, "pairs": args.pairs, "held_out": args.held_out, "layers": args.layers}
    harness.save(args, "sweep", {**sizes, "seconds": seconds, "held_out_loss": losses})
    gap = max(abs(found["TRL"] - found["prefpad"]) for found in losses.values())
    for span, stock in seconds["TRL"].items():
        ours = seconds["prefpad"][span]
        print(f"{span}: TRL took {stock:.0f} s and prefpad {ours:.0f} s, which is {stock / ours:.2f} times the speed.")
    print(f"Held-out losses differ by up to {gap:.2g}.")


if __name__ == "__main__":
    with exit_on_error():
        main()
