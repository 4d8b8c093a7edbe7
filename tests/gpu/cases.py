"""Trainers on the GPU, for the tests beside this file."""

import gc

import numpy as np
import torch
import torch.nn.functional as F
from transformers import BitsAndBytesConfig, TrainerCallback

from tests import simcuda
from tests.tiny import tiny_model
from tests.trainers.twins import build, lora

ON_GPU = {"use_cpu": False, "dataloader_pin_memory": True}
# For each method: the trainer's task, and its settings.
METHODS = {
    "dpo": ("dpo", {}),
    "kto": ("kto", {}),
    "reward": ("reward", {}),
    "simpo": ("dpo", {"loss_type": ["simpo"], "beta": 2.0}),
    "orpo": ("dpo", {"loss_type": ["orpo"]}),
    "cpo": ("dpo", {"loss_type": ["cpo"]}),
    "loss_fn": ("dpo", {}),
    "sft": ("sft", {}),
    "groups": ("dpo", {"group_loss": "plackett_luce"}),
}


def scaled(size):
    """A real allocator rounds to blocks of several MiB, so a test of memory needs wider layers on a real card."""
    return size if simcuda.is_installed() else 16 * size


def sizes(hidden=64, layers=4, vocabulary=1024, **others):
    hidden = scaled(hidden)
    widths = {"hidden_size": hidden, "intermediate_size": 7 * hidden // 2, "head_dim": hidden // 4}
    return {
        **widths,
        "num_hidden_layers": layers,
        "vocab_size": scaled(vocabulary),
        "initializer_range": 0.02,
        **others,
    }


class SecondStep(TrainerCallback):
    """The most memory that the passes of the second step take, when the libraries have made their workspaces."""

    def on_step_begin(self, *args, **kwargs):
        gc.collect()
        torch.cuda.reset_peak_memory_stats()
        self.before = torch.cuda.memory_allocated()

    def on_pre_optimizer_step(self, *args, model, **kwargs):
        gradients = sum(weight.grad.nbytes for weight in model.parameters() if weight.grad is not None)
        self.peak = torch.cuda.max_memory_allocated() - self.before - gradients


def adapter_for(method, **options):
    return lora("reward" if method == "reward" else "dpo", **options)


def trainer_for(folder, method="dpo", *, with_=None, **settings):
    """With LoRA and on the GPU, unless told otherwise."""
    task, own = METHODS[method]
    given = {"peft_config": adapter_for(method), **({"loss_fn": _own_loss} if method == "loss_fn" else {})}
    return build(folder, task, with_=given | (with_ or {}), **{**ON_GPU, **own, **settings})


def quantized(folder, method="dpo", dtype=torch.float32, **sizes):
    """A trainer's arguments for QLoRA."""
    tiny_model(**{"hidden_size": 64, "intermediate_size": 128, "head_dim": 16, **sizes}).save_pretrained(
        folder / "base"
    )
    options = {"bnb_4bit_quant_type": "nf4", "bnb_4bit_use_double_quant": True, "bnb_4bit_compute_dtype": dtype}
    torch.manual_seed(42)
    config = BitsAndBytesConfig(load_in_4bit=True, **options)
    return {"model": str(folder / "base"), "quantization_config": config, "peft_config": adapter_for(method)}


def even_pairs(count, length):
    """Pairs of random ids whose prompt and replies all have that length."""
    ids = np.random.default_rng(0).integers(7, 300, (count, 3, length)).tolist()
    return [dict(zip(("prompt_ids", "chosen_ids", "rejected_ids"), pair, strict=True)) for pair in ids]


def _own_loss(pairs):
    chosen, rejected = (side.logps - side.ref_logps for side in (pairs.chosen, pairs.rejected))
    return F.softplus(0.1 * (rejected - chosen)) / pairs.chosen.lengths, {"length": pairs.chosen.lengths}
