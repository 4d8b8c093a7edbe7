"""What the training benchmarks share: picking pairs, running sides in turn, and describing the machine."""

import argparse
import json
import math
import os
import platform
import statistics
import subprocess
import sys
import tempfile
from collections.abc import Callable
from importlib.metadata import version
from pathlib import Path
from typing import Any

import numpy as np
import torch
from architectures import ARCHITECTURES, LLAMA_1B, LLAMA_8B
from contenders import CONTENDERS
from synthetic import Row, Sample, typical_shuffle
from transformers import AutoTokenizer

from prefpad.atomic import atomic_path
from prefpad.collate.sampler import grouped_order
from prefpad.data import open_source
from prefpad.data.counts import RowCounts
from prefpad.encode.encoder import Encoder
from prefpad.encode.settings import EncodeSettings
from prefpad.encode.table import to_row
from prefpad.errors import PrefPadError
from prefpad.trainers.config import has_fast_bf16

Job = dict[str, Any]

# Without these, glibc returns large blocks to the system, and page faults take much of a CPU run.
MALLOC = {"MALLOC_MMAP_MAX_": "0", "MALLOC_TRIM_THRESHOLD_": str(16 << 30)}

# A step's time and memory do not depend on the weights' values, so large models need no download.
SIZES: dict[str, dict[str, Any]] = {
    "own": {},
    "1b": LLAMA_1B,
    "8b": LLAMA_8B,
    **ARCHITECTURES,
}


def parser(description: str | None, *, repeats: bool = True) -> argparse.ArgumentParser:
    found = argparse.ArgumentParser(description=description, formatter_class=argparse.RawDescriptionHelpFormatter)
    found.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    found.add_argument(
        "--random-weights",
        choices=SIZES,
        help="Draw the weights: for the model, at a size of Llama 3, or for another family.",
    )
    found.add_argument("--dtype", default="bfloat16" if has_fast_bf16() else "float32", choices=["bfloat16", "float32"])
    found.add_argument("--batch-size", type=int, default=2)
    found.add_argument("--accumulation", type=int, default=8, help="Micro-batches in an optimizer step.")
    if repeats:
        found.add_argument("--repeats", type=int, default=3)
    else:
        found.set_defaults(repeats=1)
    found.add_argument("--output", type=Path, default=Path("outputs/benchmarks"), help="The folder for JSON and plots.")
    return found


def sample(source: str, model: str, count: int, size: int, *, whole_prompts: bool = False) -> Sample:
    """About `count` pairs of up to 1024 tokens, taken at even quantiles of length.

    They are taken as runs of neighbours in length, so that sorted batches are as tight as over the whole file.
    """
    pairs = list(open_source(source).pairs_only().examples(counts := RowCounts()))
    encoder = Encoder(AutoTokenizer.from_pretrained(model), EncodeSettings(overlong="drop", as_chat=False))
    rows = []
    texts = []
    for pair in pairs:
        for encoded in encoder.encode([pair], counts):
            rows.append(to_row(encoded))
            texts.append({"prompt": pair.prompt, "chosen": pair.replies[0], "rejected": pair.replies[1]})
            texts[-1] |= {name: rows[-1][name] for name in ("length", "tokens")}
    if len(rows) < count:
        raise PrefPadError(f"{source} has {len(rows)} pairs that fit, and {count} are needed. Lower --pairs.")
    lengths, prompts = (np.array([row[name] for row in rows]) for name in ("length", "prompt_key"))
    ranked = np.argsort(lengths, kind="stable")
    if whole_prompts:
        runs = [np.flatnonzero(prompts == key) for key in dict.fromkeys(prompts[ranked].tolist())]
    else:
        runs = np.split(ranked[: len(ranked) // size * size], len(ranked) // size)
    wanted = math.ceil(count * len(runs) / len(rows))
    picked = np.concatenate([runs[int((index + 0.5) * len(runs) / wanted)] for index in range(wanted)])
    picked = picked[: len(picked) // size * size]
    orders = (
        typical_shuffle(picked, lengths, size),
        picked[np.argsort(lengths[picked], kind="stable")],
        picked[grouped_order(prompts[picked], size, seed=0)],
    )
    return Sample(*([texts[index] for index in order] for order in orders))


def model_of(args: argparse.Namespace) -> Job:
    size = args.random_weights
    return {"model": args.model, "dtype": args.dtype, "random_weights": bool(size), "config": SIZES[size or "own"]}


def job(
    args: argparse.Namespace, library: str, rows: list[Row], task: str = "dpo", *, epochs: int = 1, **settings: Any
) -> Job:
    """A side that trains on `rows`. Its `settings` go to the trainer's config, and may divide a step otherwise."""
    steps = {"per_device_train_batch_size": args.batch_size, "gradient_accumulation_steps": args.accumulation}
    rows = [{k: v for k, v in row.items() if k not in ("length", "tokens")} for row in rows]
    described = {"library": library, "task": task, "rows": rows, "epochs": epochs, "settings": steps | settings}
    return {**model_of(args), **described}


def contender_job(args: argparse.Namespace, pairs: Sample, name: str) -> Job:
    found = CONTENDERS[name]
    rows = pairs.by_length if found.sorts else pairs.shuffled
    settings = dict(found.settings)
    if found.library == "prefpad" and args.task == "kto":  # the trainer shuffles, so it has to group too
        settings["group_by_prompt"] = args.group_by_prompt
    elif found.library == "prefpad" and args.group_by_prompt:
        rows = pairs.by_prompt
    if "per_device_train_batch_size" in settings:
        settings["gradient_accumulation_steps"] = args.batch_size * args.accumulation
    epochs = found.epochs if args.task in ("dpo", "kto") else 1  # a later epoch gains only where there is a reference
    described = job(args, found.library, rows, args.task, epochs=epochs, **settings)
    return described | {"sort_examples": found.sorts and args.task == "kto"}


def run_in_turn(
    jobs: dict[str, Job], repeats: int, measure: Callable[[Job], dict[str, float]] | None = None
) -> dict[str, dict[str, list[float]]]:
    """Each side's measurements over the repeats. Every other repeat runs the sides backwards, against drift.

    A side that runs out of GPU memory is left out. Each gets a process of its own, unless `measure` is given.
    """
    results: dict[str, dict[str, list[float]]] = {}
    for repeat in range(repeats):
        for name in reversed(jobs) if repeat % 2 else jobs:
            measured = (measure or run_alone)(jobs[name])
            figures = ", ".join(f"{key} {value:.5g}" for key, value in measured.items())
            print(f"{name}: {figures or 'out of memory'}", file=sys.stderr)
            for key, value in measured.items():
                results.setdefault(name, {}).setdefault(key, []).append(value)
    return results


def spread(values: Any) -> dict[str, float]:
    summary = {"median": statistics.median(values), "min": min(values), "max": max(values)}
    return {name: float(f"{value:.5g}") for name, value in summary.items()}


def show_epochs(sides: dict[str, dict[str, dict[str, float]]], baseline: str) -> None:
    print(f"\n{'':24}{'seconds':>9}{f'{baseline} ÷ this':>30}{'peak MiB':>10}{'slots':>10}{'loss':>9}")
    for name, side in sides.items():
        seconds, memory, slots, loss = (side[key]["median"] for key in ("seconds", "peak_mib", "slots", "loss"))
        speed = sides[baseline]["seconds"]["median"] / seconds
        print(f"{name:24}{seconds:9.1f}{speed:30.2f}{memory:10.0f}{slots:10.0f}{loss:9.4f}")


def machine() -> dict[str, Any]:
    cpuinfo = Path("/proc/cpuinfo")
    names = [line for line in cpuinfo.read_text().splitlines() if "model name" in line] if cpuinfo.exists() else []
    return {
        "cpu": names[0].partition(": ")[2] if names else platform.machine(),
        "cores": os.cpu_count(),
        "gpu": torch.cuda.get_device_name() if torch.cuda.is_available() else None,
        "versions": {name: version(name) for name in ("prefpad", "torch", "transformers", "trl", "peft")},
    }


def save(args: argparse.Namespace, name: str, results: dict[str, Any]) -> dict[str, Any]:
    settings = {
        key: getattr(args, key) for key in ("model", "random_weights", "dtype", "batch_size", "accumulation", "repeats")
    }
    report = {**settings, "machine": machine(), **results}
    with atomic_path(args.output / f"{name}.json") as path:
        path.write_text(json.dumps(report, indent=1) + "\n")
    return report


def run_alone(job: Job, script: str = "side.py") -> dict[str, Any]:
    """What a script measures for a job, in a process of its own. The script hands its function to `side.serve`."""
    with tempfile.TemporaryDirectory() as folder:
        given = Path(folder, "job.json")
        found = Path(folder, "result.json")
        given.write_text(json.dumps(job))
        command = [sys.executable, str(Path(__file__).with_name(script)), str(given), str(found)]
        environment = {**MALLOC, **os.environ, "PREFPAD_CACHE": folder, "HF_HUB_DISABLE_TELEMETRY": "1"}
        done = subprocess.run(command, env=environment, capture_output=True, text=True)
        if done.returncode:
            raise PrefPadError(f"A {job['library']} side ended with status {done.returncode}:\n{done.stderr[-3000:]}")
        return json.loads(found.read_text())
