"""The longest pair that trains within a fixed amount of GPU memory, for prefpad and for stock TRL.

    python benchmarks/long_pairs.py [--hidden 64 --layers 32 --spare-mib 1.5]

The model has the proportions of Llama 3 8B and random weights, and trains a LoRA in bf16 with activation checkpointing.
The defaults suit the simulated device: start the command with `python -m tests.simcuda` there.
"""

import argparse
import gc
import json
import tempfile
from collections.abc import Callable
from functools import partial

import numpy as np
import torch
import trl.trainer.utils
from datasets import Dataset
from peft import LoraConfig
from tokenizers import Tokenizer, models
from transformers import AutoModelForCausalLM, LlamaConfig, PreTrainedTokenizerFast
from trl import DPOConfig, DPOTrainer

from prefpad import PrefPadDPOConfig, PrefPadDPOTrainer, PrefPadError

VOCABULARY = 64  # logits are computed in tiles of a fixed size, which are small beside a long pair at full scale
SIDES = {
    "TRL": (DPOTrainer, DPOConfig),
    "TRL, offloading": (DPOTrainer, partial(DPOConfig, activation_offloading=True)),
    "prefpad": (PrefPadDPOTrainer, PrefPadDPOConfig),
}
PROMPT_SHARES = {"long prompt": 0.9, "long replies": 0.1}


def pair(tokens: int, share: float) -> dict[str, list[int]]:
    prompt = round(tokens * share)
    parts = np.split(np.random.default_rng(0).integers(2, VOCABULARY, tokens), [prompt, (tokens + prompt) // 2])
    return {f"{name}_ids": ids.tolist() for name, ids in zip(("prompt", "chosen", "rejected"), parts, strict=True)}


def build(args: argparse.Namespace, side: str, folder: str) -> DPOTrainer:
    sizes = {"hidden_size": args.hidden, "intermediate_size": 7 * args.hidden // 2, "num_hidden_layers": args.layers}
    config = LlamaConfig(**sizes, num_attention_heads=4, num_key_value_heads=1, vocab_size=VOCABULARY)
    config.max_position_embeddings = 1 << 20
    words = Tokenizer(models.WordLevel({str(n): n for n in range(VOCABULARY)}, unk_token="2"))
    trainer, settings = SIDES[side]
    return trainer(
        AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16),
        args=settings(folder, max_length=None, bf16=True, pad_to_multiple_of=None, report_to=[]),
        train_dataset=Dataset.from_list([{"prompt": "3", "chosen": "4", "rejected": "5"}]),
        processing_class=PreTrainedTokenizerFast(tokenizer_object=words, pad_token="0", eos_token="1"),
        peft_config=LoraConfig(r=max(args.hidden // 256, 1), target_modules="all-linear", task_type="CAUSAL_LM"),
    )


def peak_of_step(trainer: DPOTrainer, share: float, tokens: int) -> int | None:
    """The bytes that a step takes, or None if they run out."""
    gc.collect()
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    try:
        trainer.training_step(trainer.model, trainer.data_collator([pair(tokens, share)]))
    except (torch.OutOfMemoryError, PrefPadError):
        return None
    return torch.cuda.max_memory_allocated() - before


def longest(peak: Callable[[int], int | None], tokens: int) -> tuple[int, int]:
    """The most tokens that fit, to within 4%, and their peak."""
    fits = (0, 0)
    fails = None
    while fails is None or fails > 1.04 * fits[0] + 1:
        if (found := peak(tokens)) is None:
            fails = tokens
        else:
            fits = tokens, found
        tokens = 2 * tokens if fails is None else (fits[0] + fails) // 2
    return fits


class Side:
    """A trainer under the limit. It is built anew after running out, since TRL's offloading then keeps tensors."""

    def __init__(self, args: argparse.Namespace, name: str, folder: str) -> None:
        self.build = partial(build, args, name, folder)
        self.spare = args.spare_mib * 2**20
        self.trainer: DPOTrainer | None = None

    def peak(self, share: float, tokens: int) -> int | None:
        if self.trainer is None:
            torch.cuda.set_per_process_memory_fraction(1.0)
            self.trainer = self.build()
            self.trainer.model.activation_checkpointing_enable({"use_reentrant": False})
            self.trainer.current_gradient_accumulation_steps = 1
            peak_of_step(self.trainer, 0.5, 8)  # gradients, workspaces and the self-check
            gc.collect()
            torch.cuda.empty_cache()
            allowed = torch.cuda.memory_reserved() + self.spare
            torch.cuda.set_per_process_memory_fraction(allowed / torch.cuda.mem_get_info()[1])
        if (found := peak_of_step(self.trainer, share, tokens)) is None:
            self.trainer = None
        return found


def measure(args: argparse.Namespace, name: str, folder: str) -> None:
    side = Side(args, name, folder)
    state = 2 * args.hidden
    for shape, share in PROMPT_SHARES.items():
        tokens, peak = longest(partial(side.peak, share), int(side.spare / state / 20))
        found = {"tokens": tokens, "hidden states for each token": round(peak / state / max(tokens, 1), 1)}
        print(json.dumps({"side": name, "pair": shape, **found}), flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--hidden", type=int, default=64)
    parser.add_argument("--layers", type=int, default=32)
    parser.add_argument("--spare-mib", type=float, default=1.5, help="The memory beyond weights and gradients.")
    args = parser.parse_args()
    # TRL's tile has 32,768 columns whatever the vocabulary. Left so, it alone would fill a small limit.
    trl.trainer.utils._CHUNKED_LOGPROB_CHUNK_SIZE = VOCABULARY
    for side in SIDES:
        with tempfile.TemporaryDirectory() as folder:
            measure(args, side, folder)


if __name__ == "__main__":
    main()
