"""Several trainings in one launch, since a launch is slow. `train` runs the same on a rank and in one process.

scenarios.py FOLDER NAME...
"""

import gc
import json
import os
import shutil
import sys
import time
import weakref
from pathlib import Path
from unittest.mock import patch

import torch
import torch.distributed as dist
from datasets import Dataset
from peft import get_peft_model
from torch.distributed.fsdp import FSDPModule
from torch.distributed.tensor import DTensor
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves
from transformers import AutoConfig, AutoModelForCausalLM, BitsAndBytesConfig

from prefpad import PrefPadError, ranks
from prefpad.engine.memory.plan import Saving
from prefpad.engine.scorer import Scorer
from prefpad.models.weights import local_part
from tests.tiny import FAMILIES, VOCAB, text_pairs, tiny_model, tiny_tokenizer
from tests.tiny_vision import IN_LANGUAGE_MODEL, image_pairs, tiny_processor, tiny_vlm
from tests.trainers.twins import build, lora, parts_of, peak_memory

SIZES = {"hidden_size": 64, "intermediate_size": 128, "head_dim": 16}
LARGE = {"hidden_size": 256, "intermediate_size": 1024, "head_dim": 64, "num_hidden_layers": 16, "vocab_size": 2048}
MIXER = {"linear_key_head_dim": 16, "linear_value_head_dim": 16, "linear_num_key_heads": 2, "linear_num_value_heads": 4}
HEAD = {"target_modules": ["q_proj", "down_proj"], "modules_to_save": ["lm_head"]}
PRECOMPUTE = {"precompute_ref_log_probs": True}

# The saved model, the adapter's settings, whether it is in 4 bits, and the trainer's settings.
SCENARIOS = {
    "head": ("untied", HEAD, False, {}),
    "tied_head": ("tied", HEAD, False, {}),
    "full": ("untied", None, False, {"max_batch_tokens": 40}),
    "tied_full": ("tied", None, False, {"sync_ref_model": True, "ref_model_sync_steps": 1}),
    "full_precomputed": ("untied", None, False, PRECOMPUTE),
    "hybrid": ("hybrid", {}, False, {}),
    "hybrid_qlora": ("hybrid", {}, True, {}),
    "qlora_precomputed": ("untied", {}, True, PRECOMPUTE),
    "lora_precomputed": ("untied", {}, False, PRECOMPUTE),
    "dora": ("untied", {"use_dora": True}, False, {}),
    "continued": ("adapter", None, False, {}),
    "reward": ("untied", {"task": "reward"}, False, {}),
    "t5": ("t5", None, False, {}),
    "images_qlora": ("images", {"target_modules": IN_LANGUAGE_MODEL}, True, {}),
    "images_full": ("images", None, False, {"max_batch_tokens": 40}),
}
# After a "+" in a scenario's name. "resumed" goes on from the scenario's checkpoint.
VARIANTS = {
    "shards": {"FSDP_STATE_DICT_TYPE": "SHARDED_STATE_DICT"},
    "wrapped": {"FSDP_ACTIVATION_CHECKPOINTING": "true"},
}


def save_models(folder):
    hybrid = {**FAMILIES["llama"], **SIZES, **MIXER, "layer_types": ["linear_attention", "full_attention"]}
    models = {
        "untied": tiny_model(**SIZES),
        "tied": tiny_model(**SIZES, tie_word_embeddings=True),
        "t5": tiny_model("t5"),
        "images": tiny_vlm("idefics3"),
        "hybrid": AutoModelForCausalLM.from_config(
            AutoConfig.for_model("qwen3_5_text", **hybrid, vocab_size=VOCAB, initializer_range=0.2)
        ),
    }
    for name, model in models.items():
        model.save_pretrained(folder / name)
    resized = AutoModelForCausalLM.from_pretrained(folder / "untied")
    resized.resize_token_embeddings(VOCAB + 3)
    get_peft_model(resized, lora()).save_pretrained(folder / "adapter")


def trainer_for(folder, output, model, adapter, quantized, settings):
    given = {
        "model": str(folder / model),
        "peft_config": None if adapter is None else lora(**adapter),
        "quantization_config": BitsAndBytesConfig(load_in_4bit=True, bnb_4bit_use_double_quant=True)
        if quantized
        else None,
        "eval_dataset": Dataset.from_list(text_pairs(4, seed=1)),
        "processing_class": tiny_tokenizer("$A </s>", bos_token=None) if model == "t5" else tiny_tokenizer(),
    }
    count = int(os.environ.get("WORLD_SIZE", 1))
    batch = {"per_device_train_batch_size": 2 // count, "per_device_eval_batch_size": 2 // count}
    schedule = {"gradient_accumulation_steps": 2, "num_train_epochs": 1, "learning_rate": 2e-4, "adam_epsilon": 1e-4}
    saving = {"eval_strategy": "steps", "eval_steps": 2, "save_strategy": "steps", "save_steps": 2}
    device = {"use_cpu": not torch.cuda.is_available()}
    task, rows = (adapter or {}).get("task", "dpo"), text_pairs(11)
    if model == "images":  # most rows have none, so the ranks seldom need the tower at the same time
        rows = [*image_pairs(), *({**row, "images": []} for row in image_pairs(seed=1)), image_pairs(seed=2)[3]]
        rows[5:10] = [{**row, "prompt": rows[4]["prompt"]} for row in rows[5:10]]
        given |= {"processing_class": tiny_processor("idefics3"), "eval_dataset": Dataset.from_list(rows[2:6])}
    return build(output, task, rows=rows, with_=given, **{**batch, **schedule, **saving, **device, **settings})


def train(folder, name, output, resume=None):
    """Three steps of two micro-batches. After the second comes an evaluation, and then a checkpoint."""
    trainer = trainer_for(folder, output, *SCENARIOS[name])
    facts, reduced = {"held_at_first": held(trainer.model)}, []

    def note_gradients(model, args):
        trained = [weight for weight in model.parameters() if weight.requires_grad]
        reduced.append(
            all(weight.grad is not None and local_part(weight.grad) is not weight.grad for weight in trained)
        )

    trainer.model.register_forward_pre_hook(note_gradients)
    trainer.train(resume)
    trainer.save_model()
    if (reference := getattr(trainer, "ref_model", None)) is not None:
        facts["reference_held"] = held(reference)
        facts["reference_units"] = sum(isinstance(module, FSDPModule) for module in reference.modules())
    facts |= {"held": held(trainer.model), "packed": parts_of(trainer).engines.packed, "reduced_early": any(reduced)}
    return {**facts, "deepspeed": trainer.is_deepspeed_enabled, "history": trainer.state.log_history}


def held(model):
    weights = list(model.parameters())
    return sum(local_part(p).numel() for p in weights) / sum(getattr(p, "ds_numel", p.numel()) for p in weights)


class Allocations(TorchDispatchMode):
    """The most bytes of tensors alive at once. The profiler would miss those that gloo's threads free."""

    def __init__(self):
        super().__init__()
        self.alive, self.peak = weakref.WeakSet(), 0

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        if DTensor in types:
            return NotImplemented
        result = func(*args, **(kwargs or {}))
        given = {id(storage) for storage in storages((args, kwargs))}
        for storage in storages(result):
            if id(storage) in given or storage in self.alive:
                continue
            self.alive.add(storage)
            # FSDP frees a gathered weight by resizing its storage, so all sizes are read anew. That is slow.
            if storage.nbytes() >= 2**16:
                self.peak = max(self.peak, sum(each.nbytes() for each in list(self.alive)))
        return result


def storages(tree):
    for leaf in tree_leaves(tree):
        if isinstance(leaf, torch.UntypedStorage):
            yield leaf
        elif isinstance(leaf, torch.Tensor) and not leaf.is_meta:
            yield leaf.untyped_storage()


def peak_of(run):
    if torch.cuda.is_available():
        return peak_memory(run, "cuda")
    with Allocations() as allocations:
        run()
    return allocations.peak


def peaks(folder):
    """The most bytes of tensors on this rank while a trainer is made, and the bytes that it keeps."""
    found = {}
    for name, adapter, quantized in (("qlora", {}, True), ("lora", {}, False), ("full", None, False)):
        made = []

        def make(adapter=adapter, quantized=quantized, made=made):
            made.append(trainer_for(folder, folder / "peak", "large", adapter, quantized, {}))

        gc.collect()
        peak = peak_of(make)
        models = [model for model in (made[0].model, made[0].ref_model) if model is not None]
        tensors = [local_part(weight) for model in models for weight in model.parameters()]
        tensors += [module.quant_state.absmax for module in models[0].modules() if hasattr(module, "quant_state")]
        found[name] = {"peak": peak, "kept": sum(tensor.nbytes for tensor in tensors), "held": held(models[0])}
    return found


def waits_outside_of_collectives(folder):
    """Rank 1 stands for a node with a cold cache."""
    done, seen = folder / "done", []
    with patch.object(ranks, "raise_together", lambda message: seen.append(done.exists())), ranks.failing_together():
        if dist.get_rank() == dist.get_world_size() - 1:
            time.sleep(0.5)
            done.touch()
    return seen == [True]


def resuming_from_other_ranks(folder):
    """The error for a checkpoint of the scenario "full", had four ranks written it."""
    checkpoint = shutil.copytree(folder / "two/full/checkpoint-2", folder / f"four{dist.get_rank()}")
    record = checkpoint / "prefpad_run.json"
    record.write_text(record.read_text().replace('"the number of ranks": 2', '"the number of ranks": 4'))
    try:
        train(folder, "full", folder / "refused", str(checkpoint))
    except PrefPadError as error:
        return str(error)


def with_little_memory(folder):
    """Each rank's memory lets it keep another number of layers. The losses, and the numbers that it kept."""
    trainer, kept = trainer_for(folder, folder / "tight", *SCENARIOS["head"]), set()
    runner, run = parts_of(trainer).engines.policy, Scorer.run_inside

    def noting(scorer, *args, saving, **kwargs):
        kept.update([saving.kept] if torch.is_grad_enabled() and trainer.state.global_step else [])
        return run(scorer, *args, saving=saving, **kwargs)

    runner.saving = lambda size: Saving(kept=1 + dist.get_rank())
    with patch.object(Scorer, "run_inside", noting):
        trainer.train()
    return {"kept": sorted(kept), "history": trainer.state.log_history}


def damaged_gather(folder):
    """The error under ZeRO-3 if rank 1 gets a wrong value in rank 0's part of each weight."""
    from deepspeed.runtime.zero import GatheredParameters

    def damaging(self, enter=GatheredParameters.__enter__):
        enter(self)
        self.params[0].data.view(-1)[0] += dist.get_rank()

    trainer = trainer_for(folder, folder / "damaged", *SCENARIOS["head"])
    try:
        with patch.object(GatheredParameters, "__enter__", damaging):
            trainer.train()
    except PrefPadError as error:
        return str(error)


def main(folder, *names):
    folder, found = Path(folder), {}
    for name in names:
        base, _, variant = name.partition("+")
        if name == "peaks":
            found[name] = peaks(folder)
        elif name == "other_ranks":
            found[name] = resuming_from_other_ranks(folder)
        elif name == "little_memory":
            found[name] = with_little_memory(folder)
        elif name == "damaged":
            found[name] = damaged_gather(folder)
        elif name == "waits":
            found[name] = waits_outside_of_collectives(folder)
        else:
            resume = str(folder / "two" / base / "checkpoint-2") if variant == "resumed" else None
            with patch.dict(os.environ, VARIANTS.get(variant, {})):
                found[name] = train(folder, base, folder / "two" / name, resume)
    (folder / f"found{dist.get_rank()}.json").write_text(json.dumps(found))
    gc.collect()
    dist.barrier()
    dist.destroy_process_group()


if __name__ == "__main__":
    main(*sys.argv[1:])
