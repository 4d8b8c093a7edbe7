"""Run on two ranks: FSDP2 with 4-bit weights in half precision, beside the same weights unsharded.

gathers.py FOLDER
"""

import json
import os
import sys
from contextlib import nullcontext
from pathlib import Path
from unittest.mock import patch

import torch
import torch.distributed as dist
from transformers import AutoModelForCausalLM, BitsAndBytesConfig

from prefpad import PrefPadError
from tests.simcuda.copies import foreach_copy
from tests.tiny import tiny_model
from tests.trainers.twins import build, logged, lora

IDS = torch.arange(7, 39)[None]


def save_models(folder):
    tiny_model(hidden_size=64, intermediate_size=256, head_dim=16).save_pretrained(folder / "even")
    # Each MLP matrix packs into 3,845 words, which two ranks cannot share equally.
    tiny_model(hidden_size=20, intermediate_size=769, head_dim=16).save_pretrained(folder / "uneven")
    for rank in (0, 1):
        tiny_model(seed=rank).save_pretrained(folder / f"copy{rank}")


def four_bits(dtype):
    kinds = {"bnb_4bit_quant_storage": dtype, "bnb_4bit_compute_dtype": dtype}
    return BitsAndBytesConfig(load_in_4bit=True, bnb_4bit_quant_type="nf4", **kinds)


def loaded(path, dtype=torch.bfloat16):
    return AutoModelForCausalLM.from_pretrained(path, dtype=dtype, quantization_config=four_bits(dtype))


def copying_as_cuda():
    return patch.object(torch, "_foreach_copy_", foreach_copy)


def log_probs(model):
    with torch.no_grad():
        return model(IDS).logits.float().log_softmax(-1)[0, :-1].gather(1, IDS[0, 1:, None]).flatten().tolist()


def train(folder, given):
    """The losses of two steps, and then the log-probs of the sharded base model."""
    settings = {"bf16": True, "max_steps": 2, "per_device_train_batch_size": 2}
    trainer = build(folder / "run", with_={"peft_config": lora(), **given}, **settings)
    trainer.train()
    trainer.model.to("cpu")  # which gives FSDP new shards
    with trainer.model.disable_adapter():
        return {"losses": logged(trainer), "log_probs": log_probs(trainer.model)}


def by_name(path):
    return {"model": str(path), "quantization_config": four_bits(torch.bfloat16)}


def error_of(action):
    try:
        action()
    except PrefPadError as error:
        return str(error)


def damaged_on_rank_1():
    """As if that rank's network flipped one bit of every gather."""
    gather = getattr(dist, "all_gather_single", dist.all_gather_into_tensor)

    def flipping(output_tensor, *args, **kwargs):
        if (work := gather(output_tensor, *args, **kwargs)) is not None:
            work.wait()
        output_tensor.view(torch.uint8)[0] ^= dist.get_rank()
        return work

    return patch.object(dist, gather.__name__, flipping)


def faults(folder):
    """The errors of runs whose gathers are damaged, or whose ranks loaded other weights."""
    found = {}
    with copying_as_cuda(), patch("prefpad.trainers.fsdp.gather_packed_as_bytes"):
        found["as floats"] = error_of(lambda: train(folder, by_name(folder / "even")))
    with damaged_on_rank_1():
        found["policy"] = error_of(lambda: train(folder, {"model": tiny_model()}))
        found["reference"] = error_of(lambda: build(folder / "run", bf16=True))
    found["other files"] = error_of(lambda: train(folder, {"model": str(folder / f"copy{dist.get_rank()}")}))
    return found


def main(folder):
    torch.compiler.set_stance("force_eager")  # or bitsandbytes compiles its fallback for each uneven shape
    found = {}
    for name, rule in {"plain": nullcontext, "as on CUDA": copying_as_cuda}.items():
        with rule():
            found[f"even, {name}"] = train(folder, by_name(folder / "even"))
            found[f"uneven, {name}"] = train(folder, {"model": loaded(folder / "uneven")})
    with copying_as_cuda(), patch.dict(os.environ, FSDP_OFFLOAD_PARAMS="true"):
        found["uneven, offloaded"] = train(folder, by_name(folder / "uneven"))
    found["faults"] = faults(folder)
    (folder / f"found{dist.get_rank()}.json").write_text(json.dumps(found))
    dist.barrier()
    dist.destroy_process_group()


if __name__ == "__main__":
    main(Path(sys.argv[1]))
