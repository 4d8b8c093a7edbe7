"""One side of a benchmark, in a process of its own: reads a job as JSON, trains, and writes what it measured.

The adapter starts with random weights and the learning rate is 0, so every side scores the same model, and their mean
losses can be compared. The optimizer still steps.
"""

import gc
import json
import resource
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import experimental
import numpy as np
import synthetic
import torch
from datasets import Dataset
from peft import LoraConfig
from transformers import (
    AutoConfig,
    AutoModelForCausalLM,
    AutoModelForImageTextToText,
    AutoModelForSequenceClassification,
    AutoProcessor,
    AutoTokenizer,
    TrainerCallback,
    TrainingArguments,
)
from trl import DPOConfig, DPOTrainer, KTOConfig, KTOTrainer, RewardConfig, RewardTrainer, SFTConfig, SFTTrainer

from prefpad import (
    PrefPadDPOConfig,
    PrefPadDPOTrainer,
    PrefPadKTOConfig,
    PrefPadKTOTrainer,
    PrefPadRewardConfig,
    PrefPadRewardTrainer,
    PrefPadSFTConfig,
    PrefPadSFTTrainer,
)
from prefpad.models.tokenizers import separate_pad_from_eos

CUDA = torch.cuda.is_available()
CLASSES = {
    **experimental.CLASSES,
    ("dpo", "trl"): (DPOTrainer, DPOConfig),
    ("kto", "trl"): (KTOTrainer, KTOConfig),
    ("reward", "trl"): (RewardTrainer, RewardConfig),
    ("dpo", "prefpad"): (PrefPadDPOTrainer, PrefPadDPOConfig),
    ("kto", "prefpad"): (PrefPadKTOTrainer, PrefPadKTOConfig),
    ("reward", "prefpad"): (PrefPadRewardTrainer, PrefPadRewardConfig),
    ("sft", "trl"): (SFTTrainer, SFTConfig),
    ("sft", "prefpad"): (PrefPadSFTTrainer, PrefPadSFTConfig),
}


class Clock(TrainerCallback):
    """Times each epoch, which holds loading, planning, both passes and the updates."""

    def __init__(self) -> None:
        self.seconds: list[float] = []

    def on_epoch_begin(self, *args: Any, **kwargs: Any) -> None:
        self.start = now()

    def on_epoch_end(self, *args: Any, **kwargs: Any) -> None:
        self.seconds.append(now() - self.start)


def now() -> float:
    if CUDA:
        torch.cuda.synchronize()
    return time.perf_counter()


def build_model(job: dict[str, Any], *, reward: bool) -> Any:
    torch.manual_seed(0)
    builder = AutoModelForSequenceClassification if reward else AutoModelForCausalLM
    builder = AutoModelForImageTextToText if "processor" in job else builder
    overrides = {**job["config"], **({"num_labels": 1} if reward else {})}
    if not job["random_weights"]:
        return builder.from_pretrained(job["model"], dtype=job["dtype"], **overrides)
    overrides.setdefault("initializer_range", 0.02)  # transformers' usual spread, whatever the named model's own
    named = "model_type" in overrides
    config = AutoConfig.for_model(**overrides) if named else AutoConfig.from_pretrained(job["model"], **overrides)
    with torch.device("cuda" if CUDA else "cpu"):
        return builder.from_config(config, dtype=job["dtype"])


def noise(seed: int, width: int, height: int) -> Any:
    from PIL import Image

    return Image.fromarray(np.random.default_rng(seed).integers(256, size=(height, width, 3), dtype=np.uint8))


def build_trainer(job: dict[str, Any], folder: str, clock: Clock) -> Any:
    task = job["task"]
    reward = job["task"] == "reward"
    model = build_model(job, reward=reward)
    tokenizer = AutoTokenizer.from_pretrained(job["model"])
    rows = job["rows"]
    targets = "all-linear"
    if "processor" in job:  # its settings, or None for the synthetic one
        options = job["processor"]
        targets = r".*(text|language)_model.*_proj"
        tokenizer = (
            AutoProcessor.from_pretrained(job["model"], **options) if options else synthetic.processor(job["model"])
        )
        rows = [{**row, "images": [noise(seed, *size) for size in row["images"]]} for seed, row in enumerate(rows)]
    if reward:  # or TRL would read its rewards one token early, and the losses would not compare
        separate_pad_from_eos(tokenizer, model.config.vocab_size)
    trainer_class, config_class = CLASSES[task, job["library"]]
    settings = dict(job["settings"])
    if not hasattr(TrainingArguments, "activation_checkpointing"):  # before transformers 5.23 it has only its old name
        settings.pop("activation_checkpointing", None)
    if job["library"] == "prefpad":
        settings |= {"as_chat": False, **({"framing": "trl"} if reward else {})}  # plain text gets TRL's ids
    config = config_class(
        folder,
        train_sampling_strategy="sequential",
        num_train_epochs=job["epochs"],
        learning_rate=0.0,
        bf16=job["dtype"] == "bfloat16",
        fp16=job["dtype"] == "float16",
        use_cpu=not CUDA,
        dataloader_pin_memory=CUDA,
        logging_steps=1,
        save_strategy="no",
        report_to=[],
        disable_tqdm=True,
        **settings,
    )
    trainer = trainer_class(
        model,
        args=config,
        train_dataset=Dataset.from_list(rows),
        processing_class=tokenizer,
        peft_config=LoraConfig(
            r=16, lora_alpha=32, target_modules=targets, task_type="SEQ_CLS" if reward else "CAUSAL_LM"
        ),
        callbacks=[clock],
    )
    if job.get("sort_examples"):  # TRL shuffles KTO's examples itself. Each takes its KL reply along
        lengths = [len(row["prompt_ids"]) + len(row["completion_ids"]) for row in trainer.train_dataset]
        trainer.train_dataset = trainer.train_dataset.select(np.argsort(lengths, kind="stable"))
    random = torch.Generator().manual_seed(0)
    for name, weight in trainer.model.named_parameters():
        if "lora_" in name:
            weight.data.copy_(0.002 * torch.randn(weight.shape, generator=random))
    return trainer


def warm_up(job: dict[str, Any], folder: str) -> None:
    """On a GPU, one epoch, because cuDNN prepares each new shape once. On a CPU, two short pairs, for imports."""
    rows = job["rows"] if CUDA else job.get("warm_up") or sorted(job["rows"], key=lambda row: len(str(row)))[:2]
    rows = [{**row, "images": []} if "images" in row and not CUDA else row for row in rows]
    build_trainer({**job, "rows": rows, "epochs": 1}, folder, Clock()).train()
    gc.collect()
    if CUDA:
        torch.cuda.reset_peak_memory_stats()


def estimated_peak(trainer: Any) -> float:
    """The bytes that prefpad's plan expected at the peak of a finished run on a GPU.

    The plan covers a pass alone. To it we add the gradients, and what is still allocated: weights and optimizer state.
    """
    gc.collect()
    gradients = sum(weight.nbytes for weight in trainer.model.parameters() if weight.requires_grad)
    return torch.cuda.memory_allocated() + gradients + float(trainer._parts.engines.policy.largest_estimate)


def measure(job: dict[str, Any]) -> dict[str, float]:
    """Nothing, if the side runs out of GPU memory. With several epochs, the last is given too."""
    with tempfile.TemporaryDirectory() as folder:
        try:
            warm_up(job, folder)
            trainer = build_trainer(job, folder, clock := Clock())
            trainer.train()
        except torch.OutOfMemoryError:
            return {}
    steps = [entry for entry in trainer.state.log_history if "loss" in entry]
    pairs = len(job["rows"])
    if job["library"] == "prefpad":
        slots = steps[-1]["tokens/computed"] / job["epochs"]
    else:
        batches = list(trainer.get_train_dataloader())
        slots = sum(ids.numel() for batch in batches for key, ids in batch.items() if key.endswith("input_ids"))
    resident = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)
    return {
        "pairs_per_second": pairs / clock.seconds[0],
        "seconds": clock.seconds[0],
        **({"later_pairs_per_second": pairs / clock.seconds[-1]} if job["epochs"] > 1 else {}),
        "peak_mib": (torch.cuda.max_memory_allocated() if CUDA else resident) / 2**20,
        **({"estimated_mib": estimated_peak(trainer) / 2**20} if CUDA and job["library"] == "prefpad" else {}),
        "slots": slots,
        "loss": float(np.mean([entry["loss"] for entry in steps])),
    }


def serve(run: Callable[[dict[str, Any]], object]) -> None:
    Path(sys.argv[2]).write_text(json.dumps(run(json.loads(Path(sys.argv[1]).read_text()))))


if __name__ == "__main__":
    serve(measure)
